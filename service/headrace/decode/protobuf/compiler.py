"""Compiles a plan: the reader's fields, each read as the writer's field of the same number encodes it."""

from dataclasses import dataclass

import numpy as np
from google.protobuf.descriptor import Descriptor, EnumDescriptor
from google.protobuf.descriptor import FieldDescriptor as Field

from headrace.decode.protobuf import kernel as ops
from headrace.decode.protobuf.descriptors import name_in_package
from headrace.decode.protobuf.kernel import NONE
from headrace.decode.protobuf.nodes import FieldNode, MessageNode, as_int64, is_map_entry, is_repeated
from headrace.errors import IncompatibleSchema, SchemaError
from headrace.features.batch import Layout
from headrace.features.feature import Feature, LogicalType
from headrace.features.naming import MAX_FEATURES
from headrace.kernels import wire
from headrace.kernels.columns import NO_SLOT
from headrace.kernels.jit import Ints

# For each type: its name, the family within which it may change, its operation and its wire type.
_TYPES = {
    Field.TYPE_BOOL: ("bool", int, ops.BOOL, wire.VARINT),
    Field.TYPE_INT32: ("int32", int, ops.INT32, wire.VARINT),
    Field.TYPE_UINT32: ("uint32", int, ops.UINT32, wire.VARINT),
    Field.TYPE_SINT32: ("sint32", int, ops.SINT32, wire.VARINT),
    Field.TYPE_FIXED32: ("fixed32", int, ops.UINT32, wire.FIXED32),
    Field.TYPE_SFIXED32: ("sfixed32", int, ops.INT32, wire.FIXED32),
    Field.TYPE_INT64: ("int64", int, ops.INT64, wire.VARINT),
    Field.TYPE_UINT64: ("uint64", int, ops.UINT64, wire.VARINT),
    Field.TYPE_SINT64: ("sint64", int, ops.SINT64, wire.VARINT),
    Field.TYPE_FIXED64: ("fixed64", int, ops.UINT64, wire.FIXED64),
    Field.TYPE_SFIXED64: ("sfixed64", int, ops.INT64, wire.FIXED64),
    Field.TYPE_ENUM: ("enum", int, ops.INT32, wire.VARINT),
    Field.TYPE_FLOAT: ("float", float, ops.FLOAT, wire.FIXED32),
    Field.TYPE_DOUBLE: ("double", float, ops.DOUBLE, wire.FIXED64),
    Field.TYPE_STRING: ("string", bytes, ops.TEXT, wire.DELIMITED),
    Field.TYPE_BYTES: ("bytes", bytes, ops.TEXT, wire.DELIMITED),
    Field.TYPE_MESSAGE: ("message", bytes, ops.CAPTURE, wire.DELIMITED),
    Field.TYPE_GROUP: ("group", bytes, ops.CAPTURE, wire.START_GROUP),
}
_MAP_KEY_NUMBER = 1
_REMEDY = "Exclude the feature, or give the changed field a new number"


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


def compile_plan(writer: Descriptor, reader: Descriptor, layout: Layout, inferred: bool) -> ProtobufPlan:
    if name_in_package(writer) != name_in_package(reader):
        raise IncompatibleSchema(
            f"the message's type is {writer.full_name}, and the dataset holds {reader.full_name}. "
            "`message_type` chooses the type of a new dataset"
        )
    compiler = _Compiler(layout, inferred)
    root = compiler.add_row({ops.OP: ops.MESSAGE})
    compiler.field_names[root] = "the message"
    compiler.message(root, MessageNode(reader), writer)
    code = np.array(compiler.rows, np.int64)
    return ProtobufPlan(code, bytes(compiler.constants), compiler.field_names, tuple(compiler.dropped))


class _Compiler:
    def __init__(self, layout: Layout, inferred: bool) -> None:
        self.rows: list[list[int]] = []
        self.constants = bytearray()
        self.field_names: dict[int, str] = {}
        self.dropped: list[str] = []
        self._layout, self._inferred = layout, inferred
        self._enums: dict[tuple[EnumDescriptor, EnumDescriptor], dict[int, int]] = {}

    def add_row(self, cells: dict[int, int]) -> int:
        self.rows.append([cells.get(column, NONE) for column in range(ops.PLAN_COLUMNS)])
        return len(self.rows) - 1

    def message(self, row: int, message: MessageNode, writer: Descriptor) -> None:
        self._note_dropped(message, writer)
        nodes = sorted(self._needed_fields(message), key=lambda node: node.field.number)
        first = len(self.rows)
        oneofs = {node.field.containing_oneof: first + index for index, node in enumerate(nodes)}
        oneofs[None] = NONE
        for node in nodes:
            self.add_row({ops.PARENT: row, ops.ONEOF: oneofs[node.field.containing_oneof]})
        self._set(row, {ops.FIRST: first, ops.LAST: len(self.rows)})
        self._defaults(message)
        self._set(row, {ops.LAST_DEFAULT: len(self.rows)})
        for index, node in enumerate(nodes):
            self._field(first + index, node, writer.fields_by_number.get(node.field.number, node.field))

    def _needed_fields(self, message: MessageNode) -> list[FieldNode]:
        """The selected fields, and those that can override one: the rest of its oneof or its map entry."""
        nodes = list(message.children())
        if is_map_entry(message.type):
            return nodes
        selected = {node.field.containing_oneof or node.field for node in nodes if self._is_selected(node)}
        return [node for node in nodes if (node.field.containing_oneof or node.field) in selected]

    def _is_selected(self, node: FieldNode) -> bool:
        return any(each and each.source in self._layout.slot_by_source for each in node.features())

    def _field(self, row: int, node: FieldNode, written: Field) -> None:
        read = node.field
        if self._is_selected(node) or self._role(read) == ops.MAP_KEY:
            _check_readable(node, written)
        elif _TYPES[written.type][1] != _TYPES[read.type][1]:
            read = written  # It only has to be recognized.
        op, wire_type = _TYPES[written.type][2:]
        self.field_names[row] = node.name
        cells = {
            ops.NUMBER: read.number,
            ops.OP: ops.BOOL if read.type == Field.TYPE_BOOL else op,
            ops.WIRE_TYPE: wire_type,
            ops.SLOT: self._slot(node.value),
            ops.MASK_SLOT: self._slot(node.mask),
            ops.LEVEL: self._layout.level_by_source[node.array] if node.array else NONE,
            ops.ROLE: self._role(read),
        }
        self._set(row, cells)
        if read.enum_type:
            self._set(row, self._enum(read.enum_type, written.enum_type if self._inferred else None))
        elif node.inner and self._is_selected(node):
            self._set(row, {ops.OP: ops.MESSAGE})
            self.message(row, node.inner, written.message_type or node.inner.type)

    @staticmethod
    def _role(field: Field) -> int:
        if is_map_entry(field.message_type):
            return ops.MAP_ENTRY
        is_key = is_map_entry(field.containing_type) and field.number == _MAP_KEY_NUMBER
        return ops.MAP_KEY if is_key else ops.FIELD

    def _enum(self, reader: EnumDescriptor, writer: EnumDescriptor | None) -> dict[int, int]:
        """Of several names for one number, the first counts."""
        writer = writer or reader
        if (reader, writer) not in self._enums:
            symbols = {
                each.number: each.name for enum in (reader, writer) for each in list(enum.values)[::-1]
            }
            first = len(self.rows)
            for number, symbol in sorted(symbols.items()):
                self.add_row({ops.NUMBER: number, **self._text(symbol.encode())})
            op = ops.CLOSED_ENUM if writer.is_closed else ops.OPEN_ENUM
            self._enums[reader, writer] = {ops.OP: op, ops.FIRST: first, ops.LAST: len(self.rows)}
        return self._enums[reader, writer]

    def _defaults(self, message: MessageNode) -> None:
        for node in message.children():
            if node.inner and not node.mask and not node.array:  # A map's value, which is always there.
                self._defaults(node.inner)
            slot = self._slot(node.value)
            if slot != NO_SLOT and (default := node.default) not in (None, b""):
                cells = self._text(default) if isinstance(default, bytes) else _number(default, node.field)
                if cells.get(ops.NUMBER) != 0:
                    self.add_row({ops.OP: ops.TEXT, ops.SLOT: slot, **cells})

    def _note_dropped(self, message: MessageNode, writer: Descriptor) -> None:
        lacking = [field for field in writer.fields if field.number not in message.type.fields_by_number]
        self.dropped += [message.path.qualify(field.name) for field in lacking]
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


def _number(default: int | float | None, field: Field) -> dict[int, int]:
    if field.type in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE):
        return {ops.OP: ops.DOUBLE, ops.NUMBER: int(np.float64(default).view(np.int64))}
    return {ops.OP: _TYPES[field.type][2], ops.NUMBER: as_int64(int(default or 0))}


def _check_readable(node: FieldNode, written: Field) -> None:
    read = node.field
    (_, family, op, wire_type), read_family = _TYPES[written.type], _TYPES[read.type][1]
    types = {written.type, read.type}
    if (
        family != read_family
        or (Field.TYPE_STRING in types and (written.message_type or read.message_type))
        or (read.enum_type and (wire_type != wire.VARINT or op in (ops.SINT32, ops.SINT64)))
        or (family is not bytes and is_repeated(written) and not is_repeated(read))
    ):
        raise IncompatibleSchema(
            f"{node.name} (field {read.number}) is written as {_describe(written)} "
            f"and read as {_describe(read)}. {_REMEDY}"
        )


def _describe(field: Field) -> str:
    return ("repeated " if is_repeated(field) else "") + _TYPES[field.type][0]
