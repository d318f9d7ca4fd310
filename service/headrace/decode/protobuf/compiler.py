"""Compiles a plan: the reader's fields, each read as the writer's field of the same number encodes it."""

import numpy as np
from google.protobuf.descriptor import Descriptor, EnumDescriptor
from google.protobuf.descriptor import FieldDescriptor as Field

from headrace.decode.protobuf import plan
from headrace.decode.protobuf.descriptors import name_in_package
from headrace.decode.protobuf.plan import NONE, ProtobufPlan
from headrace.decode.protobuf.sites import Scope, Site, as_int64, is_map_entry, is_repeated
from headrace.errors import IncompatibleSchema, SchemaError
from headrace.features.feature import Feature
from headrace.features.layout import Layout
from headrace.features.places import MAX_FEATURES
from headrace.kernels import wire
from headrace.kernels.columns import NO_SLOT

# For each type: its name, the family within which it may change, its operation and its wire type.
_TYPES = {
    Field.TYPE_BOOL: ("bool", int, plan.BOOL, wire.VARINT),
    Field.TYPE_INT32: ("int32", int, plan.INT32, wire.VARINT),
    Field.TYPE_UINT32: ("uint32", int, plan.UINT32, wire.VARINT),
    Field.TYPE_SINT32: ("sint32", int, plan.SINT32, wire.VARINT),
    Field.TYPE_FIXED32: ("fixed32", int, plan.UINT32, wire.FIXED32),
    Field.TYPE_SFIXED32: ("sfixed32", int, plan.INT32, wire.FIXED32),
    Field.TYPE_INT64: ("int64", int, plan.INT64, wire.VARINT),
    Field.TYPE_UINT64: ("uint64", int, plan.UINT64, wire.VARINT),
    Field.TYPE_SINT64: ("sint64", int, plan.SINT64, wire.VARINT),
    Field.TYPE_FIXED64: ("fixed64", int, plan.UINT64, wire.FIXED64),
    Field.TYPE_SFIXED64: ("sfixed64", int, plan.INT64, wire.FIXED64),
    Field.TYPE_ENUM: ("enum", int, plan.INT32, wire.VARINT),
    Field.TYPE_FLOAT: ("float", float, plan.FLOAT, wire.FIXED32),
    Field.TYPE_DOUBLE: ("double", float, plan.DOUBLE, wire.FIXED64),
    Field.TYPE_STRING: ("string", bytes, plan.TEXT, wire.DELIMITED),
    Field.TYPE_BYTES: ("bytes", bytes, plan.TEXT, wire.DELIMITED),
    Field.TYPE_MESSAGE: ("message", bytes, plan.CAPTURE, wire.DELIMITED),
    Field.TYPE_GROUP: ("group", bytes, plan.CAPTURE, wire.START_GROUP),
}
_MAP_KEY_NUMBER = 1
_REMEDY = "Exclude the feature, or give the changed field a new number"


def compile_plan(writer: Descriptor, reader: Descriptor, layout: Layout, inferred: bool) -> ProtobufPlan:
    if name_in_package(writer) != name_in_package(reader):
        raise IncompatibleSchema(
            f"the message's type is {writer.full_name}, and the dataset holds {reader.full_name}. "
            "`message_type` chooses the type of a new dataset"
        )
    compiler = _Compiler(layout, inferred)
    root = compiler.add_row({plan.OP: plan.MESSAGE})
    compiler.names[root] = "the message"
    compiler.message(root, Scope(reader), writer)
    code = np.array(compiler.rows, np.int64)
    return ProtobufPlan(code, bytes(compiler.constants), compiler.names, tuple(compiler.dropped))


class _Compiler:
    def __init__(self, layout: Layout, inferred: bool) -> None:
        self.rows: list[list[int]] = []
        self.constants = bytearray()
        self.names: dict[int, str] = {}
        self.dropped: list[str] = []
        self._layout, self._inferred = layout, inferred
        self._enums: dict[tuple[EnumDescriptor, EnumDescriptor], dict[int, int]] = {}

    def add_row(self, cells: dict[int, int]) -> int:
        self.rows.append([cells.get(column, NONE) for column in range(plan.PLAN_COLUMNS)])
        return len(self.rows) - 1

    def message(self, row: int, scope: Scope, writer: Descriptor) -> None:
        self._note_dropped(scope, writer)
        sites = sorted(self._needed_sites(scope), key=lambda site: site.field.number)
        first = len(self.rows)
        oneofs = {site.field.containing_oneof: first + index for index, site in enumerate(sites)} | {
            None: NONE
        }
        for site in sites:
            self.add_row({plan.PARENT: row, plan.ONEOF: oneofs[site.field.containing_oneof]})
        self._set(row, {plan.FIRST: first, plan.LAST: len(self.rows)})
        self._defaults(scope)
        self._set(row, {plan.LAST_DEFAULT: len(self.rows)})
        for index, site in enumerate(sites):
            self._field(first + index, site, writer.fields_by_number.get(site.field.number, site.field))

    def _needed_sites(self, scope: Scope) -> list[Site]:
        """Besides the chosen fields, those that can undo one: the rest of its oneof or its map entry."""
        sites = list(scope.sites())
        if is_map_entry(scope.type):
            return sites
        chosen = {site.field.containing_oneof or site.field for site in sites if self._is_chosen(site)}
        return [site for site in sites if (site.field.containing_oneof or site.field) in chosen]

    def _is_chosen(self, site: Site) -> bool:
        return any(each and each.source in self._layout.slot_by_source for each in site.features())

    def _field(self, row: int, site: Site, written: Field) -> None:
        read = site.field
        if self._is_chosen(site) or self._role(read) == plan.MAP_KEY:
            _check_readable(site, written)
        elif _TYPES[written.type][1] != _TYPES[read.type][1]:
            read = written  # It only has to be recognized.
        op, wire_type = _TYPES[written.type][2:]
        self.names[row] = site.name
        cells = {
            plan.NUMBER: read.number,
            plan.OP: plan.BOOL if read.type == Field.TYPE_BOOL else op,
            plan.WIRE_TYPE: wire_type,
            plan.SLOT: self._slot(site.value),
            plan.MASK_SLOT: self._slot(site.mask),
            plan.LEVEL: self._layout.level_by_source[site.array] if site.array else NONE,
            plan.ROLE: self._role(read),
        }
        self._set(row, cells)
        if read.enum_type:
            self._set(row, self._enum(read.enum_type, written.enum_type if self._inferred else None))
        elif site.inner and self._is_chosen(site):
            self._set(row, {plan.OP: plan.MESSAGE})
            self.message(row, site.inner, written.message_type or site.inner.type)

    @staticmethod
    def _role(field: Field) -> int:
        if is_map_entry(field.message_type):
            return plan.MAP_ENTRY
        is_key = is_map_entry(field.containing_type) and field.number == _MAP_KEY_NUMBER
        return plan.MAP_KEY if is_key else plan.FIELD

    def _enum(self, reader: EnumDescriptor, writer: EnumDescriptor | None) -> dict[int, int]:
        """Of several names for one number, the first counts."""
        writer = writer or reader
        if (reader, writer) not in self._enums:
            symbols = {
                each.number: each.name for enum in (reader, writer) for each in list(enum.values)[::-1]
            }
            first = len(self.rows)
            for number, symbol in sorted(symbols.items()):
                self.add_row({plan.NUMBER: number, **self._text(symbol.encode())})
            op = plan.CLOSED_ENUM if writer.is_closed else plan.OPEN_ENUM
            self._enums[reader, writer] = {plan.OP: op, plan.FIRST: first, plan.LAST: len(self.rows)}
        return self._enums[reader, writer]

    def _defaults(self, scope: Scope) -> None:
        for site in scope.sites():
            if site.inner and not site.mask and not site.array:  # A map's value, which is always there.
                self._defaults(site.inner)
            slot = self._slot(site.value)
            if slot != NO_SLOT and (default := site.default) not in (None, b""):
                cells = self._text(default) if isinstance(default, bytes) else _number(default, site.field)
                if cells.get(plan.NUMBER) != 0:
                    self.add_row({plan.OP: plan.TEXT, plan.SLOT: slot, **cells})

    def _note_dropped(self, scope: Scope, writer: Descriptor) -> None:
        prefix = f"{scope.place.path}." if scope.place.path else ""
        lacking = [field for field in writer.fields if field.number not in scope.type.fields_by_number]
        self.dropped += [prefix + field.name for field in lacking]
        if len(self.dropped) > MAX_FEATURES:
            raise SchemaError(f"the schema expands past the limit of {MAX_FEATURES:,} features")

    def _text(self, text: bytes) -> dict[int, int]:
        self.constants += text
        return {plan.FIRST: len(self.constants) - len(text), plan.LAST: len(self.constants)}

    def _slot(self, feature: Feature | None) -> int:
        return NO_SLOT if feature is None else self._layout.slot_by_source.get(feature.source, NO_SLOT)

    def _set(self, row: int, cells: dict[int, int]) -> None:
        for column, value in cells.items():
            self.rows[row][column] = value


def _number(default: int | float | None, field: Field) -> dict[int, int]:
    if field.type in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE):
        return {plan.OP: plan.DOUBLE, plan.NUMBER: int(np.float64(default).view(np.int64))}
    return {plan.OP: _TYPES[field.type][2], plan.NUMBER: as_int64(int(default or 0))}


def _check_readable(site: Site, written: Field) -> None:
    read = site.field
    (_, family, op, wire_type), read_family = _TYPES[written.type], _TYPES[read.type][1]
    types = {written.type, read.type}
    if (
        family != read_family
        or (Field.TYPE_STRING in types and (written.message_type or read.message_type))
        or (read.enum_type and (wire_type != wire.VARINT or op in (plan.SINT32, plan.SINT64)))
        or (family is not bytes and is_repeated(written) and not is_repeated(read))
    ):
        raise IncompatibleSchema(
            f"{site.name} (field {read.number}) is written as {_describe(written)} "
            f"and read as {_describe(read)}. {_REMEDY}"
        )


def _describe(field: Field) -> str:
    return ("repeated " if is_repeated(field) else "") + _TYPES[field.type][0]
