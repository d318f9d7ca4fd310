"""Envelopes in Avro."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.avro.files import read_schema_files, reader_file
from headrace.decode.avro.format import AvroReader
from headrace.decode.avro.plan import AvroPlan
from headrace.decode.avro.schema import parse_schema, render
from headrace.decode.decimals import scaled_decimals
from headrace.decode.envelope.dialect import ROW_NAME, RowSchema, check_event_fields, row_owners, row_type
from headrace.decode.envelope.logical_types import (
    check_nano_time,
    is_variable_decimal,
    make_plain,
    name_times,
    only_type,
    paired_values,
    substitute,
    text_time_unit,
)
from headrace.decode.format import SKIP, Bodies, BodyDecoder, Format, Plan, Reader, Rows, SchemaSource
from headrace.decode.types import NO_DEFAULT, NULL, STRING, Field, Node, Record, Type, Union
from headrace.errors import Fault, Reason
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, Feature, FeatureSet, LogicalType
from headrace.features.time_text import INVALID, read_times
from headrace.kernels.jit import Ints

_DECIMAL_PARTS = {"scale": DType.INT64, "value": DType.BYTES}
_TEXT = "text"


class AvroDialect:
    def __init__(self, config: TopicConfig, rows: Format) -> None:
        self._config, self.rows = config, rows

    def configured(self) -> SchemaSource | None:
        if not self._config.schema_paths:
            return None
        return reader_file(read_schema_files(self._config.schema_paths), self._config.message_type).source

    def written(self, writer: SchemaSource) -> Type:
        """A row's type as the writer has it."""
        schema = name_times(parse_schema(writer))
        if self._config.envelope != "debezium":
            return schema
        if not isinstance(writer, RowSchema):
            return row_type(schema)
        if isinstance(schema, Record) and ROW_NAME not in (schema.short_name, *schema.aliases):
            schema.aliases = (*schema.aliases, ROW_NAME)
        return schema

    def plain(self, writer: SchemaSource) -> SchemaSource:
        return SchemaSource(render(make_plain(self.written(writer)), annotated=True))

    def text(self, reader: Reader) -> str:
        return reader.source.text  # Its own text leaves out which numbers are times.

    def decoder(self, reader: Reader, layout: Layout, limits: Limits, inferred: bool) -> "_RowDecoder":
        return _RowDecoder(self, reader, layout, limits, inferred)

    def event_decoder(self, layout: Layout, limits: Limits) -> "_EventDecoder":
        return _EventDecoder(layout, limits)

    def for_deletes(self, plan: Plan) -> Plan:
        return plan


class _EventDecoder:
    def __init__(self, layout: Layout, limits: Limits) -> None:
        self._layout, self._limits = layout, limits
        self.decode = AvroReader(NULL).decoder(layout, limits, inferred=False).decode  # It runs any plan.

    def compile(self, writer: SchemaSource | None) -> AvroPlan:
        assert writer is not None, "the config demands `schema` where the framing names none"
        written = parse_schema(writer)
        row, event = row_type(written), only_type(written)
        assert isinstance(event, Record)
        types = {field.name: only_type(field.type) for field in event.fields}
        check_event_fields(event.full_name, types, has_rows=types["before"] is row)
        # A record inside itself is kept whole as bytes, and the alias lets the row pass for that record.
        reader = Record(event.full_name, (row.full_name,))
        for name, kind in (("before", reader), ("after", reader), ("op", STRING)):
            reader.fields.append(Field(name, Union([NULL, kind], ["null", kind.kind])))
        plan = AvroReader(reader).decoder(self._layout, self._limits, inferred=True).compile(writer)
        return replace(
            plan, field_names=[each.removeprefix(f"{row.full_name}.") for each in plan.field_names]
        )


@dataclass(frozen=True)
class _RowPlan:
    inner: Plan
    decimals: frozenset[str]
    """The sources of the features that are written as a scale and an integer."""
    texts: dict[str, LogicalType]
    """Those of the times that are written as text, with the units that they are read in."""

    @property
    def dropped_fields(self) -> Collection[str]:
        return self.inner.dropped_fields

    @property
    def time_units(self) -> Mapping[str, LogicalType]:
        return {**self.inner.time_units, **self.texts}


class _RowDecoder:
    """Each decimal and time has spare slots, for what a writer may give in its place.

    Each writer's plan is compiled against a reader that has the writer's types there, and fills those slots.
    """

    def __init__(
        self, dialect: AvroDialect, reader: Reader, layout: Layout, limits: Limits, inferred: bool
    ) -> None:
        self._dialect, self._reader, self._limits, self._inferred = dialect, reader, limits, inferred
        self._layout = layout
        spares = [each for feature in layout.features for each in self._spares(feature)]
        self._wide = Layout(FeatureSet([*layout.features, *spares]))
        self._decoder = reader.decoder(self._wide, limits, inferred)

    def _spares(self, feature: Feature) -> Iterator[Feature]:
        if feature.source in self._reader.features:
            own = self._reader.features[feature.source]
            # In an array of floats, which may be long, the spare slots would take most of the memory.
            is_number = own.exact or (own.dtype in (DType.FLOAT32, DType.FLOAT64) and not own.levels)
            parts = _DECIMAL_PARTS if is_number else {}
            if own.logical_type and own.logical_type.is_time:
                parts = {_TEXT: DType.BYTES}
            for part, dtype in parts.items():
                name = _spare_name(feature.source, part)
                yield Feature(name, name, dtype, feature.levels, feature.mask)

    def compile(self, writer: SchemaSource | None) -> _RowPlan:
        if writer is None:
            return _RowPlan(self._decoder.compile(None), frozenset(), {})
        written, read = self._dialect.written(writer), parse_schema(self._reader.source)
        decimals, texts, as_written, sources = set(), {}, {}, {}
        for node, theirs in paired_values(Node(read), written):
            source = node.path.name
            if source in self._layout.slot_by_source:
                check_nano_time(node, theirs)
            if (unit := text_time_unit(theirs)) and _spare_name(source, _TEXT) in self._wide.features:
                texts[source] = unit
                sources[_spare_name(source, _TEXT)] = source
            elif is_variable_decimal(theirs) and _spare_name(source, "scale") in self._wide.features:
                decimals.add(source)
                sources |= {_spare_name(source, part): node.path.qualify(part) for part in _DECIMAL_PARTS}
            else:
                continue
            as_written[node.type], sources[source] = (theirs, NO_DEFAULT), _spare_name(source, "")
        decoder = self._decoder
        if as_written:
            decoder = self._decoder_for(substitute(read, lambda each, _: as_written.get(each)), sources)
        plan = decoder.compile(SchemaSource(render(written, annotated=True)))
        return _RowPlan(plan, frozenset(decimals), texts)

    def _decoder_for(self, read: Type, sources: Mapping[str, str]) -> BodyDecoder[Any]:
        """It has the same slots, of which some take other `sources`."""
        features = (
            replace(each, source=sources.get(each.source, each.source)) for each in self._wide.features
        )
        reader = self._dialect.rows.reader(render(read, annotated=True))
        return reader.decoder(Layout(FeatureSet(features)), self._limits, self._inferred)

    def decode(self, bodies: Bodies, plans: Sequence[_RowPlan]) -> Rows:
        inner_plans, faults = [plan.inner for plan in plans], dict[int, Fault]()
        while True:
            rows = self._decoder.decode(bodies, inner_plans)
            if not (unreadable := self._read_texts(rows, bodies, plans)):
                break
            faults |= unreadable
            bodies = replace(bodies, plans=bodies.plans.copy())
            bodies.plans[list(unreadable)] = SKIP
        batch = rows.batch
        for source in frozenset().union(*(plan.decimals for plan in plans)):
            spans, scales = (batch.cells(_spare_name(source, part)) for part in ("value", "scale"))
            written = _written(spans)
            with np.errstate(over="ignore"):
                _cells(batch, source)[written] = scaled_decimals(batch.heap, spans[written], scales[written])
        faults = {index: fault for index, fault in faults.items() if index < rows.bodies_read}
        return Rows(batch.select(self._layout), rows.faults | faults, rows.bodies_read)

    def _read_texts(self, rows: Rows, bodies: Bodies, plans: Sequence[_RowPlan]) -> dict[int, Fault]:
        """Return the faults of the bodies that hold a text which is no time."""
        batch, faults = rows.batch, dict[int, Fault]()
        times = dict.fromkeys(each for plan in plans for each in plan.texts.items())
        owners = row_owners(bodies, rows.bodies_read, rows.faults) if times else bodies.plans
        for source, unit in times:
            spare = batch.features[_spare_name(source, _TEXT)]
            spans, item_owners = batch.cells(spare.name), owners
            for level in batch.layout.levels_of(spare):
                item_owners = np.repeat(item_owners, np.diff(batch.row_splits(level)))
            has_unit = np.array([plan.texts.get(source) == unit for plan in plans])
            written = _written(spans)
            written = written[has_unit[bodies.plans[item_owners[written]]]]
            _cells(batch, source)[written] = numbers = read_times(batch.heap, spans[written], unit)
            for owner in item_owners[written[numbers == INVALID]].tolist():
                faults.setdefault(owner, Fault(Reason.WRONG_TYPE, f"{source} is not a time in ISO 8601"))
        return faults


def _spare_name(source: str, part: str) -> str:
    return f"{source}\0{part}"  # No field's name has that character.


def _written(spans: Ints) -> Ints:
    """The items that are not null. Even an empty value starts after its length."""
    return np.flatnonzero(spans[:, 0])


def _cells(batch: Batch, source: str) -> Any:
    return batch.cells(batch.features.names[batch.layout.slot_by_source[source]])
