"""The Format, Reader and BodyDecoder for JSON."""

import sys
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.driver import too_large
from headrace.decode.extension import Dialect, allow_nulls, extend_type, new_fields, share_no_field
from headrace.decode.format import (
    SKIP,
    Bodies,
    DroppedKeys,
    Rows,
    SchemaSource,
    null_default,
    null_in_older_rows,
)
from headrace.decode.json.columns import (
    BatchTooLarge,
    ColumnBuffer,
    ColumnCompiler,
    ColumnReader,
    Items,
    is_selected,
)
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.json_schema import UNTITLED
from headrace.decode.json.parsing import parse_bodies
from headrace.decode.json.values import JSON_NAMES, json_type_of, non_null_branches
from headrace.decode.resolution import exclusion
from headrace.decode.types import (
    Array,
    Map,
    Node,
    Primitive,
    Record,
    Type,
    Union,
    descendants,
    features_of,
    is_nullable,
)
from headrace.errors import IncompatibleSchema, OtherType, SchemaError
from headrace.features.batch import Batch, Layout
from headrace.features.evolve import default_to_json
from headrace.features.feature import FeatureSet, LogicalType
from headrace.features.naming import FieldPath
from headrace.kernels.columns import ITEM_BYTES, ROWS
from headrace.kernels.jit import Ints

# Parsed JSON takes many times the memory of its text, so only this much is parsed at a time.
_TEXT_BYTES_AT_ONCE = 4 * 2**20


class JsonDecoder:
    def __init__(
        self, reader: Type, layout: Layout, limits: Limits, open_enums: bool, tells_types_by_name: bool
    ) -> None:
        self._tells_types_by_name = tells_types_by_name
        self._reader, self._layout, self._limits = reader, layout, limits
        self._read = ColumnCompiler(layout, open_enums).compile(Node(reader))

    def compile(self, writer: SchemaSource | None) -> DroppedKeys:
        if writer is None:
            return DroppedKeys()
        written = SchemaDocuments.from_source(writer).parse()
        if self._tells_types_by_name:
            _check_same_type(self._reader, written, by_name=True)
        return _Resolver(self._layout).plan(written, self._reader)

    def decode(self, bodies: Bodies, plans: Sequence[DroppedKeys]) -> Rows:
        sizes = np.cumsum(np.where(bodies.plans == SKIP, 0, bodies.ends - bodies.starts))
        max_bytes = min(_TEXT_BYTES_AT_ONCE, self._limits.decoded_size)
        count = min(len(bodies), max(1, int(np.searchsorted(sizes, max_bytes, side="right"))))
        while True:
            try:
                return self._decode_first(count, bodies, plans)
            except BatchTooLarge:
                if count == 1:
                    return Rows(Batch.blank(self._layout), {0: too_large(self._limits)}, 1)
                count //= 2

    def _decode_first(self, count: int, bodies: Bodies, plans: Sequence[DroppedKeys]) -> Rows:
        wanted = np.flatnonzero(bodies.plans[:count] != SKIP)
        indexes, documents, faults = parse_bodies(bodies, wanted, self._limits)
        while (buffer := self._columns(documents, bodies, indexes)).faults:
            faults |= {int(indexes[row]): fault for row, fault in buffer.faults.items()}
            good = np.isin(np.arange(len(indexes)), list(buffer.faults), invert=True)
            indexes, documents = indexes[good], list(compress(documents, good))
        for name, row in buffer.extra_keys.items():
            plans[bodies.plans[indexes[row]]].add(name)
        return Rows(Batch.from_columns(self._layout, len(documents), buffer.columns), faults, count)

    def _columns(self, documents: list[Any], bodies: Bodies, indexes: Ints) -> ColumnBuffer:
        buffer = ColumnBuffer(self._limits.decoded_size)
        buffer.reserve(int((bodies.ends - bodies.starts)[indexes].sum()))  # Their strings take no more.
        buffer.reserve(len(documents) * int(self._layout.levels[ROWS, ITEM_BYTES]))
        self._read(Items.top_level(documents), buffer)
        return buffer


class _Resolver:
    """Checks a writer's schema against the reader's, and notes in a plan how they differ.

    A JSON message can be read without its writer's schema. But a writer whose every message would be bad has
    to follow `on_schema_error`, and not drain into the dead letters.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._dropped: list[str] = []
        self._time_units: dict[str, LogicalType] = {}

    def plan(self, writer: Type, reader: Type) -> DroppedKeys:
        """Raises IncompatibleSchema."""
        self._value(Node(writer), Node(reader))
        plan = DroppedKeys(self._dropped)
        plan.time_units = self._time_units
        return plan

    def _value(self, writer: Node, reader: Node) -> None:
        # Only the reader's paths matter. The writer's start again here, so its extra depth is no error.
        written = [branch.node for branch in non_null_branches(writer._replace(path=FieldPath()))]
        if not written or not is_selected(reader, self._layout):
            return
        read = [branch.node for branch in non_null_branches(reader)]
        if not any(_can_read(one.type, other.type) for one in written for other in read):
            remedy = f"{exclusion(reader)}, or " if reader.path.dotted else ""
            raise IncompatibleSchema(
                f"{reader.path.name} is written as {_describe(written)} and read as {_describe(read)}; "
                f"{remedy}write to a new output.path with a `schema` that fits"
            )
        match written, read:
            case [one], [other] if one.is_expanded_record and other.is_expanded_record:
                self._record(one, other)
            case [one], [other] if one.type.kind == other.type.kind and isinstance(one.type, Array | Map):
                self._value(one.items(), other.items())
            case [Node(Primitive(time=LogicalType() as unit))], [other]:
                self._time_units[other.path.name] = unit

    def _record(self, writer: Node, reader: Node) -> None:
        written = {field.name: field for field in writer.fields}
        for field in reader.fields:
            child = reader.child(field)
            if field.name in written:
                self._value(writer.child(written.pop(field.name)), child)
            elif (
                field.json_default is None
                and not is_nullable(field.type)
                and is_selected(child, self._layout)
            ):
                raise IncompatibleSchema(
                    f"{child.path.name} is required, and the writer lacks it; "
                    f"set `evolve: true`, or {exclusion(child)}"
                )
        self._dropped += [reader.path.field(name).name for name in written]


def _can_read(written: Type, read: Type) -> bool:
    json_types = json_type_of(written), json_type_of(read)
    return object in json_types or json_types[0] is json_types[1] or json_types == (int, float)


def _describe(nodes: list[Node]) -> str:
    return " or ".join(dict.fromkeys(JSON_NAMES[json_type_of(node.type)] for node in nodes))


def _check_same_type(ours: Type, theirs: Type, by_name: bool) -> None:
    """Titles are free text, so they tell types apart only `by_name`, or where no field is shared either."""
    if not (isinstance(ours, Record) and isinstance(theirs, Record)):
        return
    names = {ours.short_name, theirs.short_name}
    if len(names - {UNTITLED}) > 1 and (by_name or share_no_field(ours, theirs)):
        raise OtherType(
            f"the message is a {theirs.full_name}, and the dataset holds {ours.full_name}; "
            "`other_types` says whether to skip such messages, or to keep them as dead letters"
        )


def _widen_integers(schema: Type) -> Type:
    """A dataset stores an int as an int64. Only in a union of several types does its range matter."""
    several = (each for each in descendants(schema) if isinstance(each, Union))
    deciding = {
        branch for each in several if len(each.branches) > 1 + is_nullable(each) for branch in each.branches
    }
    for each in descendants(schema):
        if isinstance(each, Primitive) and each.kind == "int" and not each.time and each not in deciding:
            each.kind = "long"
    return schema


class JsonReader:
    def __init__(self, documents: SchemaDocuments, tells_types_by_name: bool = False) -> None:
        self.documents, self._tells_types_by_name = documents, tells_types_by_name
        self._schema = documents.parse()
        # The JSON Schema parser has its own limit on steps, which covers the nulls.
        self.features = features_of(self._schema, count_nulls=documents.is_avro)
        _check_array_names(self._schema)
        self.text, self.source = documents.to_text(), documents.source

    def extended(self, writer: SchemaSource) -> Self:
        ours, theirs = self.documents.parse(), SchemaDocuments.from_source(writer).parse()
        _check_same_type(ours, theirs, self._tells_types_by_name)
        dialect: Dialect = "avro-for-json" if self.documents.is_avro else "json-schema"
        before = self.documents.describing(ours)
        extend_type(ours, theirs, dialect, adds_top_level_types=not self._tells_types_by_name)
        after = self.documents.describing(ours)
        return self if after == before else type(self)(after, self._tells_types_by_name)

    def with_nulls(self, existing: Collection[str], wanted: Collection[str]) -> Self:
        if not allow_nulls(ours := self.documents.parse(), existing, wanted):
            return self
        return type(self)(self.documents.describing(ours), self._tells_types_by_name)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """Older rows read as messages that lack the new keys. A new branch of a union is null in them."""
        defaults = {each.name: null_default(each) for each in null_in_older_rows(self.features, existing)}
        fields = [
            each for each in new_fields(Node(self._schema), existing) if each[0].json_default is not None
        ]
        layout = Layout(FeatureSet(feature for _, node in fields for feature in node.features()))
        buffer = ColumnBuffer(Limits().decoded_size)
        for field, node in fields:
            ColumnCompiler(layout).compile(node)(Items.top_level([field.json_default]), buffer)
        if not buffer.faults:
            (row,) = Batch.from_columns(layout, 1, buffer.columns).rows()
            defaults |= {name: default_to_json(row[name]) for name in buffer.columns}
        return defaults

    def check(self, document: Any) -> None:
        """Raise the Fault that a message with this parsed value would get."""
        buffer = ColumnBuffer(sys.maxsize)
        self._read_all(Items.top_level([document]), buffer)
        if buffer.faults:
            raise buffer.faults[0]

    @cached_property
    def _read_all(self) -> ColumnReader:
        return ColumnCompiler(Layout(self.features)).compile(Node(self._schema))

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> JsonDecoder:
        schema = _widen_integers(self.documents.parse()) if inferred else self._schema
        return JsonDecoder(schema, layout, limits, inferred, self._tells_types_by_name)


def _check_array_names(schema: Type) -> None:
    """Keys may hold dots and hyphens, so two arrays can get one name while their features do not."""
    seen: dict[str, list[str]] = {}
    for name, keys in _arrays(Node(schema), []):
        if name in seen:
            raise SchemaError(f"the arrays at {seen[name]} and {keys} would both be named {name!r}")
        seen[name] = keys


def _arrays(node: Node, keys: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields the name of each array and map, with the keys that lead to it."""
    for _, branch, _ in node.branches():
        if isinstance(branch.type, Array | Map):
            yield branch.path.level_name, keys
            yield from _arrays(branch.items(), keys)
        for field in branch.fields:
            yield from _arrays(branch.child(field), [*keys, field.name])


class JsonFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> JsonReader | None:
        paths = self._config.schema_paths
        return self._reader(SchemaDocuments.from_paths(paths, self._config.message_type)) if paths else None

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> JsonReader:
        assert writer is not None, "the config demands `schema` where the framing names none"
        return self._reader(SchemaDocuments.from_source(writer))

    def reader(self, text: str) -> JsonReader:
        return self._reader(SchemaDocuments.from_text(text))

    def _reader(self, documents: SchemaDocuments) -> JsonReader:
        return JsonReader(documents, tells_types_by_name=self._config.other_types is not None)
