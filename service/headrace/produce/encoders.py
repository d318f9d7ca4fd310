"""Turns the contents of one input file into a topic's bodies."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
from fastavro.read import SchemaResolutionError
from fastavro.schema import SchemaParseException
from google.protobuf.message import Message

from headrace import chunked
from headrace.config import TopicConfig
from headrace.decode.avro.files import read_schema_files, reader_file, sources_by_fingerprint
from headrace.decode.avro.schema import definitions, fingerprint, load_json, parse_schema, render
from headrace.decode.format import SchemaSource
from headrace.decode.types import Array, Type, branch_types
from headrace.errors import ConfigError, Fault, Reason
from headrace.produce import avro_json
from headrace.produce.containers import ContainerFile, without_defaults, write
from headrace.produce.framing import BodySchema
from headrace.produce.lines import LineEncoder, line_encoder, parse_line
from headrace.produce.subject import GlueSubject, Subject

_NESTING_KEYS = ("type", "items", "values", "fields")


class Encoded(NamedTuple):
    writer: BodySchema
    body: bytes
    value: Callable[[], Any]
    """Gives the record as Python values, from which `--key` can take a field."""


class AvroEncoder:
    """Encodes JSON Lines and container files for an Avro topic."""

    def __init__(self, config: TopicConfig, subject: Subject | GlueSubject | None) -> None:
        self._config, self._subject = config, subject
        self._decimals = avro_json.DecimalTexts()

    def lines(self, lines: Sequence[bytes]) -> Iterator[Encoded]:
        return map(self._line, lines)

    def _line(self, line: bytes) -> Encoded:
        writer, schema = self._topic_schema
        value = avro_json.parse_json(line)
        return Encoded(writer, avro_json.encode(schema, value, self._decimals), lambda: value)

    def takes_arrays(self) -> bool:
        return any(isinstance(each, Array) for each in branch_types(self._topic_schema[1]))

    def container(self, file: io.BufferedReader) -> Iterator[Encoded]:
        records = ContainerFile(file)
        writer, convert = BodySchema(records.source), None
        if not self._is_known_to_readers(records.schema):
            writer, convert = self._topic_schema[0], self._converter(records.schema)
        for body, value in records:
            yield Encoded(writer, convert(body) if convert else body, lambda value=value: value)  # type: ignore[misc]

    @cached_property
    def _topic_schema(self) -> tuple[BodySchema, Type]:
        if self._config.schema_paths:
            file = reader_file(read_schema_files(self._config.schema_paths), self._config.message_type)
            return BodySchema(SchemaSource(_inline_references(file.source))), file.schema
        if self._subject and self._subject.latest:
            return BodySchema(self._subject.latest), parse_schema(self._subject.latest)
        other_way = f", or register one under {self._subject.name}" if self._subject else ""
        raise ConfigError(f"JSON Lines need an Avro schema: set the topic's `schema`{other_way}")

    def _is_known_to_readers(self, schema: Type) -> bool:
        """Some framings carry no schema and register none, so their readers know only certain ones."""
        if self._config.framing in ("none", "length-prefixed", "glue"):
            return _same_encoding(schema, self._topic_schema[1])
        if self._config.framing == "single-object":
            known = sources_by_fingerprint(self._config.schema_paths).get(fingerprint(schema))
            return known is not None and _same_encoding(schema, parse_schema(known))
        return True

    def _converter(self, schema: Type) -> Callable[[bytes], bytes]:
        written, target = without_defaults(schema), self._topic_schema[1]
        try:
            reading, writing = fastavro.parse_schema(json.loads(render(target))), without_defaults(target)
        except SchemaParseException as error:
            raise Fault(
                Reason.INCOMPATIBLE_SCHEMA, f"it cannot be converted to the topic's schema: {error}"
            ) from None

        def convert(body: bytes) -> bytes:
            try:
                value = fastavro.schemaless_reader(
                    io.BytesIO(body), written, reading, return_record_name=True
                )
                return write(writing, value)
            except (SchemaResolutionError, ValueError, TypeError) as error:
                raise Fault(
                    Reason.INCOMPATIBLE_SCHEMA, f"the topic's schema cannot read it: {error}"
                ) from None

        return convert


class NonAvroEncoder:
    """Encodes JSON Lines and protobuf files for a Protobuf, JSON or Example topic."""

    def __init__(self, config: TopicConfig, subject: Subject | GlueSubject | None) -> None:
        self._format = config.format
        latest = subject.latest if subject and not config.schema_paths else None
        self._lines: LineEncoder = line_encoder(config, latest)
        indexes = self._lines.source.message_indexes if self._lines.source else ()
        self.writer = BodySchema(latest or self._lines.source, self._lines.schema_type, indexes)

    def lines(self, lines: Sequence[bytes]) -> Iterator[Encoded]:
        for line, body in zip(lines, self._lines.encode(lines), strict=True):
            yield Encoded(self.writer, body, partial(parse_line, line))

    def takes_arrays(self) -> bool:
        return self._lines.takes_arrays

    def container(self, file: io.BufferedReader) -> Iterator[Encoded]:
        raise Fault(Reason.WRONG_TYPE, f"this is an Avro container, and the topic's format is {self._format}")

    def protobuf(self, path: Path) -> Message:
        message: Message = self._lines.message()
        path.stat()  # `chunked.read` would fall back on a file with the other suffix.
        if path.suffix == ".pb" and path.with_suffix(".cpb").exists():
            raise Fault(Reason.MALFORMED, "a .cpb file beside it has the same name; move one of them")
        return chunked.read(path.with_suffix(""), message)


def _same_encoding(one: Type, other: Type) -> bool:
    """A fingerprint would not do: it leaves out a decimal's scale."""
    return bool(without_defaults(one) == without_defaults(other))


def _inline_references(source: SchemaSource) -> str:
    """The schema with its references written in place. Unlike `render`, it keeps logical types and docs."""
    schema = load_json(source.text)
    referenced = {
        name: node | {"name": name, "namespace": name.rpartition(".")[0]}
        for name, node, _ in definitions([load_json(text) for _, text in source.references])
    }
    own = {name for name, _, _ in definitions(schema)}
    inlined: set[str] = set()

    def inline(node: Any, namespace: str) -> Any:
        if isinstance(node, list):
            return [inline(each, namespace) for each in node]
        if isinstance(node, str):
            name = next(
                (each for each in (f"{namespace}.{node}", node) if each in own or each in referenced), ""
            )
            return inline(referenced[name], namespace) if name and name not in own | inlined else node
        if not isinstance(node, dict):
            return node
        name, definition, _ = next(definitions(node, namespace), ("", None, ""))
        if definition is node:
            if name in inlined:
                return name
            inlined.add(name)
            namespace = name.rpartition(".")[0]
        return node | {key: inline(node[key], namespace) for key in _NESTING_KEYS if key in node}

    return json.dumps(inline(schema, ""))
