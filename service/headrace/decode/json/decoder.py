"""The BodyDecoder for JSON."""

import sys
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from pydantic import ByteSize

from headrace.config import Limits
from headrace.decode.driver import too_large
from headrace.decode.extension import share_no_field
from headrace.decode.format import (
    SKIP,
    Bodies,
    DroppedKeys,
    Rows,
    SchemaSource,
)
from headrace.decode.json.columns import (
    BatchTooLarge,
    ColumnBuffer,
    ColumnCompiler,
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
    Field,
    Map,
    Node,
    Primitive,
    Record,
    Type,
    is_nullable,
)
from headrace.errors import Fault, IncompatibleSchema, OtherType
from headrace.features.batch import Batch, Layout
from headrace.features.evolve import default_to_json
from headrace.features.feature import FeatureSet, LogicalType
from headrace.features.naming import FieldPath
from headrace.kernels.columns import ITEM_BYTES, ROWS
from headrace.kernels.jit import Ints

# Parsed JSON takes many times the memory of its text, so only this much is parsed at a time.
_TEXT_BYTES_AT_ONCE = 4 * 2**20


class JsonDecoder:
    """`on_unknown_keys` gets the text of each otherwise good message that has a value for a key that the
    reader lacks. If it returns a Fault, the message is bad. If not, those keys are ignored from then on.
    """

    def __init__(
        self,
        reader: Type,
        layout: Layout,
        limits: Limits,
        open_enums: bool,
        tells_types_by_name: bool,
        on_unknown_keys: Callable[[bytes], Fault | None] | None = None,
    ) -> None:
        self._on_unknown_keys = on_unknown_keys
        self._ignored: set[str] = set()
        self._tells_types_by_name = tells_types_by_name
        self._reader, self._layout, self._limits = reader, layout, limits
        self._read = ColumnCompiler(layout, open_enums).compile(Node(reader))

    def compile(self, writer: SchemaSource | None) -> DroppedKeys:
        if writer is None:
            return DroppedKeys()
        written = SchemaDocuments.from_source(writer).parse()
        if self._tells_types_by_name:
            check_same_type(self._reader, written, by_name=True)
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
        while (buffer := self._columns(documents, bodies, indexes)).faults or self._ask(
            buffer, bodies, indexes
        ):
            faults |= {int(indexes[row]): fault for row, fault in buffer.faults.items()}
            good = np.isin(np.arange(len(indexes)), list(buffer.faults), invert=True)
            indexes, documents = indexes[good], list(compress(documents, good))
        for name, row in buffer.extra_keys.items():
            plans[bodies.plans[indexes[row]]].add(name)
        return Rows(Batch.from_columns(self._layout, len(documents), buffer.columns), faults, count)

    def _ask(self, buffer: ColumnBuffer, bodies: Bodies, indexes: Ints) -> bool:
        """Whether `on_unknown_keys` refused any message."""
        for row, names in sorted(buffer.unknown_keys.items()):
            if self._on_unknown_keys and not names <= self._ignored:
                text = bodies.data[bodies.starts[indexes[row]] : bodies.ends[indexes[row]]]
                if fault := self._on_unknown_keys(text):
                    buffer.faults[row] = fault
                else:
                    self._ignored |= names
        return bool(buffer.faults)

    def _columns(self, documents: list[Any], bodies: Bodies, indexes: Ints) -> ColumnBuffer:
        buffer = ColumnBuffer(self._limits.decoded_size)
        buffer.reserve(int((bodies.ends - bodies.starts)[indexes].sum()))  # Their strings take no more.
        buffer.reserve(len(documents) * int(self._layout.levels[ROWS, ITEM_BYTES]))
        self._read(Items.top_level(documents), buffer)
        return buffer


def field_defaults(fields: Sequence[tuple[Field, Node]]) -> dict[str, Any]:
    """What each feature of these fields holds where a message lacks them, as `Feature.default` has it."""
    fields = [each for each in fields if each[0].json_default is not None]
    layout = Layout(FeatureSet(feature for _, node in fields for feature in node.features()))
    buffer = ColumnBuffer(Limits().decoded_size)
    for field, node in fields:
        ColumnCompiler(layout).compile(node)(Items.top_level([field.json_default]), buffer)
    if buffer.faults:
        return {}
    (row,) = Batch.from_columns(layout, 1, buffer.columns).rows()
    return {name: default_to_json(row[name]) for name in buffer.columns}


def message_checker(reader: Type, features: FeatureSet) -> Callable[[bytes], None]:
    """A function that raises the Fault that a message would get."""
    limits = Limits(decoded_size=ByteSize(sys.maxsize))
    decoder = JsonDecoder(reader, Layout(features), limits, open_enums=False, tells_types_by_name=False)
    plans = [decoder.compile(None)]

    def check(text: bytes) -> None:
        if faults := decoder.decode(Bodies.join([text]), plans).faults:
            raise Fault(faults[0].reason, faults[0].detail)  # A shared one would collect tracebacks.

    return check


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


def check_same_type(ours: Type, theirs: Type, by_name: bool) -> None:
    """Titles are free text, so they tell types apart only `by_name`, or where no field is shared either."""
    if not (isinstance(ours, Record) and isinstance(theirs, Record)):
        return
    names = {ours.short_name, theirs.short_name}
    if len(names - {UNTITLED}) > 1 and (by_name or share_no_field(ours, theirs)):
        raise OtherType(
            f"the message is a {theirs.full_name}, and the dataset holds {ours.full_name}; "
            "`other_types` says whether to skip such messages, or to keep them as dead letters"
        )
