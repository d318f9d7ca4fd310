"""Change events in Protobuf, whose decimals and times have types of their own that the format reads."""

from functools import cached_property
from typing import Any

from google.protobuf.descriptor import Descriptor

from headrace.config import Limits, TopicConfig
from headrace.decode.envelope.dialect import RowSchema, check_event_fields
from headrace.decode.format import BodyDecoder, Format, Plan, Reader, SchemaSource
from headrace.decode.protobuf.descriptors import ProtoFiles
from headrace.decode.protobuf.format import ProtobufFormat, ProtobufReader
from headrace.features.batch import Layout

_EVENT = """syntax = "proto2";
message Event {{ optional bytes before = {}; optional bytes after = {}; optional bytes op = {}; }}"""
_EVENT_FIELDS = ("before", "after", "op")


class ProtobufDialect:
    def __init__(self, config: TopicConfig, rows: Format) -> None:
        self._whole = ProtobufFormat(config)

    @cached_property
    def _configured(self) -> ProtobufReader | None:
        return self._whole.configured()

    def configured(self) -> SchemaSource | None:
        return self._configured.files.source(self._configured.message_type) if self._configured else None

    def event_type(self, writer: SchemaSource) -> tuple[ProtoFiles, Descriptor]:
        """The configured files supply an import that a writer's schema has no reference for."""
        files = ProtoFiles.from_source(writer, self._configured.files if self._configured else None)
        indexes = writer.message_indexes
        event = files.by_indexes(indexes) if indexes else self._whole.infer(writer, None).message_type
        rows = {field.message_type for field in event.fields if field.name in ("before", "after")}
        check_event_fields(event.full_name, list(event.fields_by_name), len(rows) == 1 and None not in rows)
        return files, event

    def plain(self, writer: SchemaSource) -> SchemaSource:
        if isinstance(writer, RowSchema):
            return writer.original
        files, event = self.event_type(writer)
        row = event.fields_by_name["after"].message_type
        assert row is not None
        return files.source(row)

    def text(self, reader: Reader) -> str:
        return reader.text

    def decoder(self, reader: Reader, layout: Layout, limits: Limits, inferred: bool) -> "_RowDecoder":
        return _RowDecoder(self, reader.decoder(layout, limits, inferred))

    def event_decoder(self, layout: Layout, limits: Limits) -> "_EventDecoder":
        return _EventDecoder(self, layout, limits)

    def for_deletes(self, plan: Plan) -> Plan:
        return plan


class _RowDecoder:
    def __init__(self, dialect: ProtobufDialect, decoder: BodyDecoder[Any]) -> None:
        self._dialect, self._decoder, self.decode = dialect, decoder, decoder.decode

    def compile(self, writer: SchemaSource | None) -> Any:
        return self._decoder.compile(writer and self._dialect.plain(writer))


class _EventDecoder:
    """A nested message is written as bytes are."""

    def __init__(self, dialect: ProtobufDialect, layout: Layout, limits: Limits) -> None:
        self._dialect, self._layout, self._limits = dialect, layout, limits
        self.decode = self._decoder(1, 2, 3).decode  # It runs any plan.

    def compile(self, writer: SchemaSource | None) -> Any:
        assert writer is not None, "the config demands `schema` where the framing names none"
        fields = self._dialect.event_type(writer)[1].fields_by_name
        return self._decoder(*(fields[name].number for name in _EVENT_FIELDS)).compile(None)

    def _decoder(self, *numbers: int) -> BodyDecoder[Any]:
        files = ProtoFiles.from_source(SchemaSource(_EVENT.format(*numbers)))
        return ProtobufReader(files, files.by_name("Event")).decoder(
            self._layout, self._limits, inferred=False
        )
