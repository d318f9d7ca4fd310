"""Apicurio's framings: an id of 4 or 8 bytes before the body, or of 8 in a header."""

import numpy as np

from headrace.config import ApicurioConfig, TopicConfig
from headrace.decode.format import SKIP
from headrace.decode.framing.unframed import ByteReader, Unframed, WriterKey, strip_prefixes
from headrace.errors import Fault, Reason
from headrace.messages import Messages

MAGIC = b"\x00"
HEADER_ID_BYTES = 8


def id_header(config: ApicurioConfig, part: str = "value") -> str:
    return f"apicurio.{part}.{config.id_kind}Id"


def unframe_apicurio(unframed: Unframed, messages: Messages, config: TopicConfig) -> None:
    apicurio, plans = config.apicurio, unframed.bodies.plans
    if apicurio.id_in == "value":
        sizes = np.full(len(plans), len(MAGIC) + apicurio.id_bytes)
        strip_prefixes(unframed, sizes, lambda prefix: _parse_prefix(prefix, apicurio), [MAGIC])
        return
    members: dict[tuple[bytes | None, bytes | None], list[int]] = {}
    name, encoding_name = id_header(apicurio, config.part), f"apicurio.{config.part}.encoding"
    for index in np.flatnonzero(plans != SKIP).tolist():
        headers = dict(messages.headers[index] or ())  # Where a name repeats, the last one counts.
        members.setdefault((headers.get(name), headers.get(encoding_name)), []).append(index)
    for (schema_id, encoding), indexes in members.items():
        try:
            plans[indexes] = unframed.index_of(_parse_headers(schema_id or b"", encoding, config))
        except Fault as fault:
            plans[indexes] = SKIP
            unframed.faults |= dict.fromkeys(indexes, fault.with_traceback(None))


def _parse_prefix(prefix: bytes, config: ApicurioConfig) -> WriterKey:
    cursor = ByteReader(prefix, "the registry prefix")
    if cursor.take(len(MAGIC)) != MAGIC:
        raise Fault(Reason.WRONG_FRAMING, "the first byte is not Apicurio's magic byte")
    return _key(cursor.take(config.id_bytes), config)


def _parse_headers(schema_id: bytes, encoding: bytes | None, config: TopicConfig) -> WriterKey:
    if encoding == b"JSON":
        raise Fault(Reason.WRONG_FRAMING, "the body is in Avro's JSON encoding, and only binary is read")
    if len(schema_id) != HEADER_ID_BYTES:
        name = id_header(config.apicurio, config.part)
        raise Fault(Reason.WRONG_FRAMING, f"there is no {name} header of {HEADER_ID_BYTES} bytes")
    return _key(schema_id, config.apicurio)


def _key(schema_id: bytes, config: ApicurioConfig) -> WriterKey:
    # Apicurio's Confluent-compatible API looks schemas up by content id.
    return WriterKey("id" if config.id_kind == "content" else "global-id", int.from_bytes(schema_id))
