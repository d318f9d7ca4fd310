"""Turns the contents of one input file into a topic's bodies."""

import io
import json
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
from fastavro.read import SchemaResolutionError
from fastavro.schema import SchemaParseException
from google.protobuf.message import Message

from headrace import chunked
from headrace.config import TopicConfig
from headrace.decode.avro.files import read_schema_files, reader_file, sources_by_fingerprint
from headrace.decode.avro.parse import parse_schema
from headrace.decode.avro.render import fingerprint, render
from headrace.decode.avro.schema import Type
from headrace.decode.format import SchemaSource
from headrace.decode.lines import LineEncoder, line_encoder
from headrace.errors import ConfigError, Fault, Reason
from headrace.produce import avro_json, containers
from headrace.produce.avro_schemas import standalone, without_defaults
from headrace.produce.framing import Writer
from headrace.produce.subject import Subject


class Encoded(NamedTuple):
    writer: Writer
    body: bytes
    value: Any
    """The record as Python values, where a key may be wanted from it."""


class AvroEncoder:
    def __init__(self, config: TopicConfig, subject: Subject | None) -> None:
        self._config, self._subject = config, subject

    def line(self, line: bytes) -> Encoded:
        writer, schema = self._topics_own
        value = avro_json.parse_json(line)
        return Encoded(writer, avro_json.encode(schema, value), value)

    def container(self, file: io.BufferedReader) -> Iterator[Encoded]:
        records = containers.ContainerFile(file)
        writer, convert = Writer(records.source), None
        if not self._readers_will_know(records.schema):
            writer, convert = self._topics_own[0], self._converter(records.schema)
        for body, value in records:
            yield Encoded(writer, convert(body) if convert else body, value)

    @cached_property
    def _topics_own(self) -> tuple[Writer, Type]:
        if self._config.schema_paths:
            file = reader_file(read_schema_files(self._config.schema_paths), self._config.message_type)
            return Writer(SchemaSource(standalone(file.source))), file.schema
        if self._subject and self._subject.latest:
            return Writer(self._subject.latest), parse_schema(self._subject.latest)
        other_way = f", or register one under {self._subject.name}" if self._subject else ""
        raise ConfigError(f"JSON Lines need an Avro schema: set the topic's `schema`{other_way}")

    def _readers_will_know(self, schema: Type) -> bool:
        """Two framings carry no schema, so their readers know only those in the config."""
        if self._config.framing == "none":
            return _same_encoding(schema, self._topics_own[1])
        if self._config.framing == "single-object":
            known = sources_by_fingerprint(self._config.schema_paths).get(fingerprint(schema))
            return known is not None and _same_encoding(schema, parse_schema(known))
        return True

    def _converter(self, schema: Type) -> Callable[[bytes], bytes]:
        written, target = without_defaults(schema), self._topics_own[1]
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
                return containers.write(writing, value)
            except (SchemaResolutionError, ValueError, TypeError) as error:
                raise Fault(
                    Reason.INCOMPATIBLE_SCHEMA, f"the topic's schema cannot read it: {error}"
                ) from None

        return convert


class OtherEncoder:
    """For Protobuf, JSON and Examples."""

    def __init__(self, config: TopicConfig, subject: Subject | None) -> None:
        self._format = config.format
        latest = subject.latest if subject and not config.schema_paths else None
        self._lines: LineEncoder = line_encoder(config, latest)
        self.writer = Writer(latest or self._lines.source, self._lines.schema_type, self._lines.indexes)

    def line(self, line: bytes) -> Encoded:
        return Encoded(self.writer, self._lines.encode(line), json.loads(line))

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
