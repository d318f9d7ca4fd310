"""Puts a topic's framing around a body."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace.chunked.wire import varint
from headrace.config import TopicConfig
from headrace.decode.avro.encoding import encode_long
from headrace.decode.avro.schema import fingerprint, parse_schema
from headrace.decode.format import SchemaSource
from headrace.decode.framing import apicurio, confluent, glue, single_object
from headrace.decode.framing.unframed import ByteReader
from headrace.decode.glue_registry import type_paths
from headrace.errors import ConfigError
from headrace.messages import Headers
from headrace.produce.containers import ContainerWrapper
from headrace.produce.subject import GlueSubject, Subject

Framer = Callable[[bytes], tuple[bytes, Headers]]


@dataclass(frozen=True)
class BodySchema:
    """The schema that some bodies were encoded with. Examples need none."""

    source: SchemaSource | None
    schema_type: str = "AVRO"
    message_indexes: tuple[int, ...] = ()
    """Which type in a Protobuf file."""


def framer(config: TopicConfig, writer: BodySchema, subject: Subject | GlueSubject | None) -> Framer:
    """Returns a function from a body to its value and headers. Registers the schema if it needs an id."""
    if config.framing == "none":
        return _with_prefix(b"")
    if config.framing == "length-prefixed":
        return lambda body: (varint(len(body)) + body, [])
    assert writer.source is not None
    if config.framing == "single-object":
        return _with_prefix(single_object.MARKER + fingerprint(parse_schema(writer.source)))
    if config.framing == "container":
        wrap = ContainerWrapper(writer.source.text)
        return lambda body: (wrap(body), [])
    if isinstance(subject, GlueSubject):
        return _glue(subject, writer)
    if config.framing == "glue":
        raise ConfigError("framing glue cannot be written here, since Headrace registers no schema in Glue")
    assert subject is not None
    schema_id = subject.id_of(writer.source, writer.schema_type)
    if config.framing == "confluent":
        return _confluent(schema_id, writer, config)
    if config.apicurio.id_in == "value":
        return _with_prefix(apicurio.MAGIC + schema_id.to_bytes(config.apicurio.id_bytes))
    headers: Headers = [(apicurio.id_header(config.apicurio), schema_id.to_bytes(apicurio.HEADER_ID_BYTES))]
    return lambda body: (body, headers)


def _confluent(schema_id: int, writer: BodySchema, config: TopicConfig) -> Framer:
    prefix = bytes([confluent.ID_MAGIC]) + schema_id.to_bytes(confluent.ID_BYTES)
    if writer.message_indexes:
        path = () if writer.message_indexes == (0,) else writer.message_indexes
        prefix += b"".join(map(encode_long, (len(path), *path)))  # They are zigzag varints, as Avro's are.
    if config.format == "avro" and writer.source and parse_schema(writer.source).kind == "bytes":
        # Confluent's serializers leave the length out when the whole schema is `bytes`.
        return lambda body: (prefix + ByteReader(body, "the value").sized(), [])
    return _with_prefix(prefix)


def _glue(subject: GlueSubject, writer: BodySchema) -> Framer:
    prefix = glue.HEADER_VERSION + glue.UNCOMPRESSED + subject.version_id.bytes
    if writer.message_indexes:
        prefix += varint(type_paths(subject.latest.text).index(writer.message_indexes))
    return _with_prefix(prefix)


def _with_prefix(prefix: bytes) -> Framer:
    return lambda body: (prefix + body, [])
