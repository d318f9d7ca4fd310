"""Compiles a plan: the reader's fields, each read as the writer's field of the same number encodes it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from headrace.decode.protobuf import kernel as ops
from headrace.decode.protobuf.compatibility import ENCODINGS, check_same_type, mismatch
from headrace.decode.protobuf.kernel import NONE
from headrace.decode.protobuf.nodes import FieldNode, MessageNode
from headrace.decode.protobuf.types import Default, EnumType, Field, MessageType
from headrace.errors import IncompatibleSchema, SchemaError
from headrace.features.batch import Layout
from headrace.features.feature import Feature, LogicalType
from headrace.features.naming import MAX_FEATURES
from headrace.kernels.columns import NO_SLOT
from headrace.kernels.jit import Ints

_MAP_KEY_NUMBER = 1


@dataclass(frozen=True)
class ProtobufPlan:
    code: Ints
    constants: bytes
    field_names: dict[int, str]
    """The field that each row of the code is about."""
    dropped_fields: tuple[str, ...]

    @property
    def time_units(self) -> dict[str, LogicalType]:
        """A Protobuf field cannot change its unit."""
        return {}


def compile_plan(
    writer: MessageType, reader: MessageNode, layout: Layout, inferred: bool, evolves: bool
) -> ProtobufPlan:
    """A reader that `evolves` is the union of many schemas, so presence and oneofs are the writer's."""
    check_same_type(writer, reader.type)
    compiler = _Compiler(layout, inferred, evolves)
    root = compiler.add_row({ops.OP: ops.MESSAGE})
    compiler.field_names[root] = "the message"
    compiler.message(root, reader, writer)
    dropped = (*compiler.dropped, *compiler.dropped_extensions)
    code = np.array(compiler.rows, np.int64)
    return ProtobufPlan(code, bytes(compiler.constants), compiler.field_names, dropped)


class _Compiler:
    def __init__(self, layout: Layout, inferred: bool, evolves: bool) -> None:
        self.rows: list[list[int]] = []
        self.constants = bytearray()
        self.field_names: dict[int, str] = {}
        self.dropped: list[str] = []
        self.dropped_extensions: list[str] = []
        self._layout, self._inferred, self._evolves = layout, inferred, evolves
        self._enums: dict[tuple[EnumType, EnumType], dict[int, int]] = {}

    def add_row(self, cells: dict[int, int]) -> int:
        self.rows.append([cells.get(column, NONE) for column in range(ops.PLAN_COLUMNS)])
        return len(self.rows) - 1

    def message(
        self, row: int, message: MessageNode, writer: MessageType, holder: FieldNode | None = None
    ) -> None:
        """`holder` is the field that has this message."""
        children = {node.field.number: node for node in message.children()}
        self._note_dropped(message, (each for each in writer.fields.values() if each.number not in children))
        if self._evolves and not message.type.is_map_entry:
            self._refuse_renumbered(children, writer)
        oneofs = {number: self._oneof(node, writer) for number, node in children.items()}
        nodes = self._needed_fields(message, children, oneofs)
        first = len(self.rows)
        oneof_rows = {oneofs[node.field.number]: first + index for index, node in enumerate(nodes)}
        oneof_rows[None] = NONE
        for node in nodes:
            self.add_row({ops.PARENT: row, ops.ONEOF: oneof_rows[oneofs[node.field.number]]})
        self._set(row, {ops.FIRST: first, ops.LAST: len(self.rows)})
        self._defaults(message, writer)
        self._set(row, {ops.LAST_DEFAULT: len(self.rows)})
        for index, node in enumerate(nodes):
            written = writer.fields.get(node.field.number, node.field)
            is_key = message.type.is_map_entry and node.field.number == _MAP_KEY_NUMBER
            # A map needs its key and a decimal its parts, whichever of their features are selected.
            whole = holder if holder and (is_key or self._slot(holder.decimal) != NO_SLOT) else node
            self._field(first + index, node, written, whole)
            self._set(first + index, {ops.ROLE: ops.MAP_KEY} if is_key else {})

    def _oneof(self, node: FieldNode, writer: MessageType) -> str | None:
        field = writer.fields.get(node.field.number) if self._evolves else node.field
        return field.oneof if field else None

    def _needed_fields(
        self, message: MessageNode, children: dict[int, FieldNode], oneofs: dict[int, str | None]
    ) -> list[FieldNode]:
        """The selected fields, and those that can override one: the rest of its oneof or its map entry."""
        selected = {
            oneofs[number] or number
            for number, node in children.items()
            if message.type.is_map_entry or node.has_any(self._layout.slot_by_source)
        }
        return [children[number] for number in sorted(children) if (oneofs[number] or number) in selected]

    def _field(self, row: int, node: FieldNode, written: Field, whole: FieldNode) -> None:
        """`whole` is what must be excluded for this field not to be read."""
        read, inner = node.field, node.inner
        if problem := mismatch(node, written, lossless=self._evolves):
            self._refuse_if_selected(f"{node.name} (field {read.number}) {problem}", whole)
            read, inner = written, None  # It only has to be recognized.
        self.field_names[row] = node.name
        cells = {
            ops.NUMBER: read.number,
            ops.OP: ops.BOOL if read.type == FieldDescriptor.TYPE_BOOL else ENCODINGS[written.type].op,
            ops.WIRE_TYPE: ENCODINGS[written.type].wire_type,
            ops.SLOT: self._slot(node.value),
            ops.MASK_SLOT: self._slot(node.mask),
            ops.LEVEL: self._layout.level_by_source.get(node.array, NONE) if node.array else NONE,
            ops.ROLE: ops.MAP_ENTRY if inner and inner.type.is_map_entry else ops.FIELD,
        }
        self._set(row, cells)
        if read.enum:
            self._set(row, self._enum(read.enum, self._spelling(read.enum, written)))
        elif inner and node.has_any(self._layout.slot_by_source):
            self._set(row, {ops.OP: ops.MESSAGE})
            self.message(row, inner, written.message or inner.type, node)

    def _refuse_renumbered(self, children: dict[int, FieldNode], writer: MessageType) -> None:
        """A name that moves to another number would lose its values, or mix them with another field's."""
        by_name = {node.field.name: node for node in children.values()}
        for number, written in writer.fields.items():
            if (node := by_name.get(written.name)) and node.field.number != number:
                problem = f"{node.name} is written as field {number} and read as field {node.field.number}"
                self._refuse_if_selected(problem, node, children.get(number, node))

    def _refuse_if_selected(self, problem: str, *nodes: FieldNode) -> None:
        globs = dict.fromkeys(
            f"`{node.name}`" if feature.source == node.name else f"`{node.name}.*`"
            for node in nodes
            for feature in node.contents()
            if feature and feature.source in self._layout.slot_by_source
        )
        if globs:
            raise IncompatibleSchema(f"{problem}. Exclude {' and '.join(globs)} with `features.exclude`")

    def _spelling(self, reader: EnumType, written: Field) -> EnumType:
        return written.enum if self._inferred and written.enum else reader

    def _enum(self, reader: EnumType, writer: EnumType) -> dict[int, int]:
        if (reader, writer) not in self._enums:
            first = len(self.rows)
            for number, symbol in sorted((reader.symbols | writer.symbols).items()):
                self.add_row({ops.NUMBER: number, **self._text(symbol.encode())})
            op = ops.CLOSED_ENUM if writer.is_closed else ops.OPEN_ENUM
            self._enums[reader, writer] = {ops.OP: op, ops.FIRST: first, ops.LAST: len(self.rows)}
        return self._enums[reader, writer]

    def _defaults(self, message: MessageNode, writer: MessageType) -> None:
        for node in message.children():
            read, written = node.field, writer.fields.get(node.field.number)
            if node.array:
                continue
            if node.inner:
                if not node.mask:  # A map's value, which is always there.
                    self._defaults(node.inner, (written and written.message) or node.inner.type)
            elif self._evolves and written and not (written.has_presence or written.is_repeated):
                # This writer leaves a zero out, so an absent field is a zero that is present.
                self._default(node.mask, True, ops.BOOL)
                if read.enum:
                    self._default(node.value, self._spelling(read.enum, written).symbol(0), ops.TEXT)
            else:
                self._default(node.value, node.default, ENCODINGS[read.type].op)

    def _default(self, feature: Feature | None, default: Default, op: int) -> None:
        if (slot := self._slot(feature)) == NO_SLOT or default is None or default == b"":
            return
        if isinstance(default, bytes):
            cells = {ops.OP: ops.TEXT, **self._text(default)}
        elif op in (ops.FLOAT, ops.DOUBLE):
            cells = {ops.OP: ops.DOUBLE, ops.NUMBER: int(np.float64(default).view(np.int64))}
        else:
            cells = {ops.OP: op, ops.NUMBER: int(default)}
        if cells.get(ops.NUMBER) != 0:
            self.add_row({ops.SLOT: slot, **cells})

    def _note_dropped(self, message: MessageNode, lacking: Iterable[Field]) -> None:
        for field in lacking:
            if not field.is_extension:
                self.dropped.append(message.path.qualify(field.name))
            elif len(self.dropped_extensions) < MAX_FEATURES:
                self.dropped_extensions.append(message.path.qualify(field.name))
        if len(self.dropped) > MAX_FEATURES:
            raise SchemaError(f"the schema expands past the limit of {MAX_FEATURES:,} features")

    def _text(self, text: bytes) -> dict[int, int]:
        self.constants += text
        return {ops.FIRST: len(self.constants) - len(text), ops.LAST: len(self.constants)}

    def _slot(self, feature: Feature | None) -> int:
        return NO_SLOT if feature is None else self._layout.slot_by_source.get(feature.source, NO_SLOT)

    def _set(self, row: int, cells: dict[int, int]) -> None:
        for column, value in cells.items():
            self.rows[row][column] = value
