"""Envelopes in JSON."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.avro.files import read_schema_files, reader_file
from headrace.decode.avro.schema import render
from headrace.decode.envelope.connect_schema import parse_connect_schema
from headrace.decode.envelope.dialect import ROW_NAME, RowSchema, row_type
from headrace.decode.envelope.json_values import Spellings, refuse_empty_deletes, zero_columns
from headrace.decode.envelope.logical_types import (
    check_nano_time,
    make_plain,
    name_times,
    only_type,
    paired_values,
    text_time_unit,
)
from headrace.decode.envelope.unwrap import why_no_schema
from headrace.decode.format import (
    SKIP,
    Bodies,
    BodyDecoder,
    Format,
    Reader,
    Rows,
    SchemaSource,
    check_schema_size,
    read_schema_text,
)
from headrace.decode.json.decoder import JsonDecoder, JsonPlan
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.program import FILLS_BLANKS, UNWRAPS
from headrace.decode.json.render import render_json_schema
from headrace.decode.types import (
    Field,
    Node,
    Record,
    Type,
    Union,
    Untyped,
    decimal_of,
    descendants,
    features_of,
)
from headrace.features.batch import Layout

# An object with no `properties` is kept as JSON text, here as it is written.
_EVENT = (
    '{"properties": {"before": {"type": "object"}, "after": {"type": "object"}, "op": {"type": "string"}}}'
)


class _Written:
    """A row's type as a writer has it, from a schema in any of the three languages."""

    def __init__(self, source: SchemaSource, is_changes: bool) -> None:
        check_schema_size([source.text])
        if schema := parse_connect_schema(source.text):
            self._is_avro = True
        else:
            documents = SchemaDocuments.from_source(source)
            self._is_avro, schema = documents.is_avro, documents.parse()
        if is_changes and not isinstance(source, RowSchema):
            schema = row_type(schema)
        if is_changes and isinstance(schema, Record):
            schema.full_name = ROW_NAME  # Whatever a `schema` calls it, it is no other type.
        features_of(schema, count_nulls=self._is_avro)  # It holds the schema to the limits.
        self.schema = name_times(schema)

    def plain(self, kept: Collection[Type] = ()) -> SchemaSource:
        """It uses up `schema`."""
        if not self._is_avro:
            return SchemaSource(msgspec.json.encode(render_json_schema(self.schema)).decode())
        return _in_avro(make_plain(self.schema, kept))


def _in_avro(schema: Type) -> SchemaSource:
    if not isinstance(schema, Record | Union):  # Alone, it could be taken for a JSON Schema.
        schema = Union([schema], [schema.kind])
    return SchemaSource(render(schema, annotated=True))


def _fits_avro(part: Type | Field) -> bool:
    """Whether a part of a JSON Schema gives the same features in Avro's language."""
    if isinstance(part, Field):
        return part.name.isprintable() and part.name != "" and not part.feature_name and not part.feature_name
    return only_type(part) is not None if isinstance(part, Union) else not isinstance(part, Untyped)


class JsonDialect:
    def __init__(self, config: TopicConfig, rows: Format) -> None:
        self._config, self._is_changes = config, config.envelope == "debezium"

    def configured(self) -> SchemaSource | None:
        if not (paths := self._config.schema_paths):
            return None
        if paths[-1].is_file() and parse_connect_schema(text := read_schema_text(paths[-1])):
            return SchemaSource(text)
        documents = SchemaDocuments.from_paths(paths, self._config.message_type)
        if documents.is_avro:  # The documents leave out Connect's names.
            return _in_avro(reader_file(read_schema_files(paths), self._config.message_type).schema)
        schema = documents.parse()
        if self._config.uses_registry or not all(map(_fits_avro, descendants(schema))):
            return documents.describing(schema).source
        # A JSON Schema has no words for the decimals, times and bytes that Connect's schemas may add to it.
        for number, part in enumerate(descendants(schema)):
            if isinstance(part, Record) and part is not schema:
                part.full_name = f"Object{number}"
        return _in_avro(schema)

    def plain(self, writer: SchemaSource) -> SchemaSource:
        return _Written(writer, self._is_changes).plain()

    def text(self, reader: Reader) -> str:
        return reader.text

    def decoder(self, reader: Reader, layout: Layout, limits: Limits, inferred: bool) -> "_RowDecoder":
        return _RowDecoder(reader, layout, limits, inferred, self._is_changes)

    def event_decoder(self, layout: Layout, limits: Limits) -> "_EventDecoder":
        return _EventDecoder(layout, limits)

    def for_deletes(self, plan: JsonPlan) -> JsonPlan:
        settings = plan.settings.copy()
        settings[FILLS_BLANKS] = True
        return replace(plan, settings=settings, rewrites=(*plan.rewrites, refuse_empty_deletes))


class _EventDecoder(JsonDecoder):
    def __init__(self, layout: Layout, limits: Limits) -> None:
        event = SchemaDocuments(False, _EVENT).parse()
        super().__init__(event, layout, limits, open_enums=False, tells_types_by_name=False, verbatim=True)

    def compile(self, writer: SchemaSource | None) -> JsonPlan:
        return super().compile(None)


class _RowDecoder:
    def __init__(
        self, reader: Reader, layout: Layout, limits: Limits, inferred: bool, is_changes: bool
    ) -> None:
        self._layout, self._is_changes = layout, is_changes
        self._decoder: BodyDecoder[JsonPlan] = reader.decoder(layout, limits, inferred)
        documents = SchemaDocuments.from_source(reader.source)
        # A reader that came from Connect's schemas has times and decimals whose spelling only they give.
        self._read, self._needs_schema = documents.parse(), documents.is_avro
        self._zeros = zero_columns(self._read) if is_changes else {}
        self._bare_plan = replace(self._decoder.compile(None), blanks=self._zeros)
        """For the messages that carry no schema."""

    def compile(self, writer: SchemaSource | None) -> JsonPlan:
        if writer is None:
            return self._bare_plan
        written, kept = _Written(writer, self._is_changes), set()
        for node, theirs in paired_values(Node(self._read), written.schema):
            if node.path.name in self._layout.slot_by_source:
                check_nano_time(node, theirs)
            is_bytes = theirs.kind == "bytes" and not decimal_of(theirs)
            if node.type.kind in ("string", "untyped") and (is_bytes or text_time_unit(theirs)):
                kept.add(theirs)  # The reader asks for text.
        spellings = Spellings(written.schema, kept)
        plan = self._decoder.compile(written.plain(kept))
        plan.settings[UNWRAPS] = False  # The schema is only rendered in Avro's language.
        return replace(plan, rewrites=(spellings.rewrite,), blanks=self._zeros)

    def decode(self, bodies: Bodies, plans: Sequence[JsonPlan]) -> Rows:
        bare = [index for index, plan in enumerate(plans) if plan.dropped is self._bare_plan.dropped]
        if not (bare and self._needs_schema):
            return self._decoder.decode(bodies, plans)
        is_bare = np.isin(bodies.plans, bare)
        rows = self._decoder.decode(replace(bodies, plans=np.where(is_bare, SKIP, bodies.plans)), plans)
        for body in np.flatnonzero(is_bare[: rows.bodies_read]).tolist():
            rows.faults[body] = why_no_schema(bodies.data[bodies.starts[body] : bodies.ends[body]])
        return rows
