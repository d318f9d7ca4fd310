"""The Format, Reader and BodyDecoder for JSON."""

import sys
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.driver import too_large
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
from headrace.decode.json.parsing import parse_bodies
from headrace.decode.json.values import JSON_NAMES, json_type_of, non_null_branches
from headrace.decode.types import Array, Field, Map, Node, Type, features_of, is_nullable
from headrace.errors import IncompatibleSchema, SchemaError
from headrace.features.batch import Batch, Layout
from headrace.features.evolve import default_to_json
from headrace.features.naming import FieldPath
from headrace.kernels.columns import ITEM_BYTES, ROWS
from headrace.kernels.jit import Ints

# Parsed JSON takes many times the memory of its text, so only this much is parsed at a time.
_TEXT_BYTES_AT_ONCE = 4 * 2**20
_REMEDY = "Exclude the feature, or set `schema` to one that reads both"


class JsonDecoder:
    def __init__(self, reader: Type, layout: Layout, limits: Limits, open_enums: bool) -> None:
        self._reader, self._layout, self._limits = reader, layout, limits
        self._read = ColumnCompiler(layout, open_enums).compile(Node(reader))

    def compile(self, writer: SchemaSource | None) -> DroppedKeys:
        if writer is None:
            return DroppedKeys()
        written = SchemaDocuments.from_source(writer).parse()
        return DroppedKeys(_resolve(Node(written), Node(self._reader), self._layout))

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


def _resolve(writer: Node, reader: Node, layout: Layout) -> Iterator[str]:
    """Yields the writer's fields that the reader lacks. Raises IncompatibleSchema.

    A JSON message can be read without its writer's schema. But a writer whose every message would be bad has
    to follow `on_schema_error`, and not drain into the dead letters.
    """
    # Only the reader's paths matter. The writer's start again here, so its extra depth is no error.
    written = [branch.node for branch in non_null_branches(writer._replace(path=FieldPath()))]
    if not written or not is_selected(reader, layout):
        return
    read = [branch.node for branch in non_null_branches(reader)]
    if not any(_can_read(one.type, other.type) for one in written for other in read):
        raise IncompatibleSchema(
            f"{reader.path.name} is written as {_describe(written)} and read as {_describe(read)}. {_REMEDY}"
        )
    match written, read:
        case [one], [other] if one.is_expanded_record and other.is_expanded_record:
            yield from _resolve_record(one, other, layout)
        case [one], [other] if one.type.kind == other.type.kind and isinstance(one.type, Array | Map):
            yield from _resolve(one.items(), other.items(), layout)


def _resolve_record(writer: Node, reader: Node, layout: Layout) -> Iterator[str]:
    written = {field.name: field for field in writer.fields}
    for field in reader.fields:
        child = reader.child(field)
        if field.name in written:
            yield from _resolve(writer.child(written.pop(field.name)), child, layout)
        elif field.json_default is None and not is_nullable(field.type) and is_selected(child, layout):
            raise IncompatibleSchema(f"{child.path.name} is required, and the writer lacks it. {_REMEDY}")
    yield from (reader.path.field(name).name for name in written)


def _can_read(written: Type, read: Type) -> bool:
    json_types = json_type_of(written), json_type_of(read)
    return object in json_types or json_types[0] is json_types[1] or json_types == (int, float)


def _describe(nodes: list[Node]) -> str:
    return " or ".join(dict.fromkeys(JSON_NAMES[json_type_of(node.type)] for node in nodes))


class JsonReader:
    def __init__(self, documents: SchemaDocuments) -> None:
        self.documents = documents
        self._schema = documents.parse()
        # The JSON Schema parser has its own limit on steps, which covers the nulls.
        self.features = features_of(self._schema, count_nulls=documents.is_avro)
        _check_array_names(self._schema)
        self.text = documents.to_text()

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """Older rows read as messages that lack the new keys. A new branch of a union is null in them."""
        defaults = {each.name: null_default(each) for each in null_in_older_rows(self.features, existing)}
        layout, buffer = Layout(self.features), ColumnBuffer(Limits().decoded_size)
        for field, node in _new_fields(Node(self._schema), existing):
            if field.json_default is not None:
                ColumnCompiler(layout).compile(node)(Items.top_level([field.json_default]), buffer)
        if not buffer.faults:
            (row,) = Batch.from_columns(layout, 1, buffer.columns).rows()
            defaults |= {name: default_to_json(row[name]) for name in buffer.columns}
        return {name: default for name, default in defaults.items() if name not in existing}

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
        return JsonDecoder(self._schema, layout, limits, open_enums=inferred)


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


def _new_fields(node: Node, existing: Collection[str]) -> Iterator[tuple[Field, Node]]:
    """The outermost fields, outside any array, that give no existing feature."""
    for _, record, mask in node.branches():
        for field in record.fields if mask is None or mask.name in existing else ():
            child = record.child(field)
            if any(feature.name in existing for feature in child.features()):
                yield from _new_fields(child, existing)
            else:
                yield field, child


class JsonFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> JsonReader | None:
        paths = self._config.schema_paths
        return JsonReader(SchemaDocuments.from_paths(paths, self._config.message_type)) if paths else None

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> JsonReader:
        assert writer is not None, "the config demands `schema` where the framing names none"
        return JsonReader(SchemaDocuments.from_source(writer))

    def reader(self, text: str) -> JsonReader:
        return JsonReader(SchemaDocuments.from_text(text))
