"""Resolves a writer schema against the reader's, by the rules of the Avro specification, into a plan."""

import re
import struct
from collections.abc import Iterable

from headrace.decode.avro import kernel as ops
from headrace.decode.avro.encoding import encode_default
from headrace.decode.avro.plan import AvroPlan, PlanBuilder
from headrace.decode.avro.schema import describe
from headrace.decode.resolution import best_match, exclusion, pair_fields
from headrace.decode.times import INT32_UNITS
from headrace.decode.types import (
    NO_DEFAULT,
    Array,
    Branch,
    Enum,
    Field,
    Map,
    Named,
    Node,
    Primitive,
    Record,
    Type,
    Union,
    branch_types,
    decimal_of,
)
from headrace.errors import IncompatibleSchema, OtherType, SchemaError
from headrace.features.batch import Layout
from headrace.features.feature import LogicalType
from headrace.features.naming import FieldPath
from headrace.kernels.columns import FLOAT32, FLOAT64, KIND, NO_SLOT
from headrace.kernels.decimal import power_of_ten

MAX_DECIMAL_SCALE = 300

_COPIED_KINDS = {"float": FLOAT32, "double": FLOAT64}


def paths_containing(names: Iterable[str]) -> set[str]:
    """Every dotted path that has one of these features at or under it."""
    return {name[: cut.start()] for name in names for cut in re.finditer(r"^|[.-]|$", name)}


class AvroCompiler:
    """Makes one plan. If `lenient`, it takes any change that a feature can hold, such as a new symbol.

    Throughout, `written` is a type in the writer's schema, and `read` is the reader's node for it.
    """

    def __init__(self, layout: Layout, selected_paths: set[str], lenient: bool = False) -> None:
        self._layout = layout
        self._selected_paths = selected_paths
        self._lenient = lenient
        self._builder = PlanBuilder()
        self._dropped: dict[str, None] = {}
        self._time_units: dict[str, LogicalType] = {}
        self._units = layout.features.time_units
        self._unsized_bytes = False

    def message(self, writer: Type, reader: Type, unsized_bytes: bool = False) -> AvroPlan:
        """With `unsized_bytes`, a schema that is just `bytes` is written with no length."""
        self._unsized_bytes = unsized_bytes and writer.kind == "bytes"
        self._value(writer, Node(reader))
        return self._builder.finish(tuple(self._dropped), self._time_units)

    def defaults(self, fields: Iterable[tuple[Field, Node]]) -> AvroPlan:
        """A plan that reads an empty body as these fields' defaults."""
        for field, node in fields:
            self._default(field, node)
        return self._builder.finish((), {})

    def _slot(self, source: str) -> int:
        return self._layout.slot_by_source.get(source, NO_SLOT)

    def _mask_slot(self, branch: Branch) -> int:
        return NO_SLOT if branch.mask is None else self._slot(branch.mask.source)

    def _best_branch(self, written: Type, choices: list[Branch]) -> Branch | None:
        index = best_match(written, [choice.node.type for choice in choices], self._lenient)
        return None if index is None else choices[index]

    def _value(self, written: Type, read: Node) -> None:
        self._builder.field_name = read.path.name
        if read.path.dotted not in self._selected_paths:
            return self._builder.skip(written)
        choices = read.branches()
        self._builder.count_work(len(choices) * len(branch_types(written)))
        if isinstance(written, Union):
            return self._union(written, read, choices)
        return self._branch(written, read, choices)

    def _branch(self, written: Type, read: Node, choices: list[Branch]) -> None:
        choice = self._best_branch(written, choices)
        if choice is None:
            raise _mismatch(written, read)
        if self._mask_slot(choice) != NO_SLOT:
            self._builder.emit(ops.SET_MASK, self._mask_slot(choice))
        self._matched(written, choice.node)

    def _union(self, written: Union, read: Node, choices: list[Branch]) -> None:
        """A branch that cannot be read fails only the messages that take it, unless none can be."""
        if self._optional(written, choices):
            return
        errors = []
        for branch in self._builder.union(written):
            start = self._builder.next_index
            try:
                self._branch(branch, read, choices)
            except IncompatibleSchema as error:
                self._fail_from(start, error)
                errors.append(error)
        if errors and len(errors) == len(written.branches):
            raise errors[-1]

    def _optional(self, written: Union, choices: list[Branch]) -> bool:
        """Emit the commonest union, null or one type, as a single instruction. Return whether it is that."""
        kinds = [branch.kind for branch in written.branches]
        if len(kinds) != 2 or "null" not in kinds:
            return False
        null_index = kinds.index("null")
        other = written.branches[1 - null_index]
        choice = self._best_branch(other, choices)
        if choice is None or self._best_branch(written.branches[null_index], choices) is None:
            return False
        optional = self._builder.emit(ops.OPTIONAL, self._mask_slot(choice), null_index)
        try:
            self._matched(other, choice.node)
        except IncompatibleSchema as error:
            self._fail_from(optional + 1, error)
        self._builder.set_jump(optional, self._builder.next_index)
        return True

    def _fail_from(self, start: int, error: IncompatibleSchema) -> None:
        """Replace the instructions from `start` on with one that fails the message."""
        self._builder.discard_from(start)
        self._builder.set_error(self._builder.emit(ops.FAIL), error)

    def _matched(self, written: Type, read: Node) -> None:
        """Neither type is a union, and the reader's can read the writer's."""
        slot, level = self._slot(read.path.name), self._layout.level_by_source.get(read.path.level_name)
        if isinstance(written, Primitive) and written.time:
            self._time_units[read.path.name] = written.time
        elif written.kind == "long" and self._units.get(read.path.name) in INT32_UNITS:
            raise _mismatch(written, read)
        match written, read.type:
            case Record(), Record() if read.is_expanded_record:
                self._record(written, read)
            case Array(), Array() if level is not None:
                with self._builder.array(written, level):
                    self._item(written.items, read.items())
            case Map(), Map() if level is not None:
                with self._builder.array(written, level):
                    self._builder.emit(ops.BYTES, self._slot(read.keys().path.name), ops.SIZED)
                    self._value(written.values, read.items())
            case _ if self._unsized_bytes:
                self._bytes(written, read.type, slot, ops.REST)
            case _ if slot == NO_SLOT or written.kind in ("null", "array", "map"):
                self._builder.skip(written)
            case Record(), _:
                self._builder.emit(ops.START_CAPTURE)
                self._builder.skip(written)
                self._builder.emit(ops.END_CAPTURE, slot)
            case Enum(), _:
                self._enum(written, read.type if isinstance(read.type, Enum) else written, read.path)
            case _ if decimal_of(written):
                self._bytes(written, read.type, slot, self._builder.extent(written))
            case _:
                self._builder.scalar(written, slot)

    def _item(self, written: Type, read: Node) -> None:
        slot = self._slot(read.path.name)
        is_plain_float = written.kind in _COPIED_KINDS and read.type.kind in (written.kind, "double")
        if is_plain_float and self._layout.slots[slot, KIND] == _COPIED_KINDS[written.kind]:
            self._builder.emit(ops.COPY_ITEMS, slot)
        else:
            self._value(written, read)

    def _record(self, written: Record, read: Node) -> None:
        self._builder.count_work(len(written.fields) + len(read.fields))
        pairs = pair_fields(written.fields, read.fields)
        for field in written.fields:
            if reader_field := pairs.get(field.name):
                self._value(field.type, read.child(reader_field))
            else:
                self._builder.field_name = read.path.field(field.name).name
                self._dropped[self._builder.field_name] = None
                self._builder.skip(field.type)
        filled = set(pairs.values())
        for field in read.fields:
            if field not in filled and (child := read.child(field)).path.dotted in self._selected_paths:
                self._default(field, child)

    def _default(self, field: Field, read: Node) -> None:
        encoded = encode_default(field)
        if encoded is None:
            problem = "no default" if field.default is NO_DEFAULT else "a default that does not fit its type"
            raise IncompatibleSchema(
                f"the writer lacks the field {read.path.name}, which has {problem} in the reader schema; "
                f"set `evolve: true`, {exclusion(read)}, or give it a default or an alias in `schema`"
            )
        self._builder.count_work(len(encoded) // 8)
        if field.default is not None:  # A null is the zeros that are there already.
            self._builder.emit(ops.ENTER_DEFAULT, size=len(encoded), argument=self._builder.constant(encoded))
            self._value(field.type, read)
            self._builder.emit(ops.LEAVE_DEFAULT)

    def _enum(self, written: Enum, read: Enum, path: FieldPath) -> None:
        self._builder.count_work(len(written.symbols) // 8)
        known = set(written.symbols if self._lenient else read.symbols)
        symbols = [symbol if symbol in known else read.default for symbol in written.symbols]
        table = b"".join(map(self._symbol_span, symbols))
        instruction = self._builder.emit(
            ops.ENUM, self._slot(path.name), len(symbols), self._builder.constant(table)
        )
        if None in symbols:
            unknown = ", ".join([symbol for symbol in written.symbols if symbol not in known][:5])
            remedy = "set `evolve: true`, or add it, or a default, to the reader's enum"
            problem = f"{path.name} has a symbol that the reader lacks ({unknown}); {remedy}"
            self._builder.set_error(instruction, IncompatibleSchema(problem))

    def _symbol_span(self, symbol: str | None) -> bytes:
        text = (symbol or "").encode()
        return struct.pack("<2q", self._builder.constant(text) if symbol else ops.NO_SYMBOL, len(text))

    def _bytes(self, written: Type, read: Type, slot: int, extent: int) -> None:
        decimal = decimal_of(written)
        is_number = decimal_of(read) is not None or read.kind in _COPIED_KINDS
        if decimal is None or not is_number or slot == NO_SLOT:
            self._builder.emit(ops.BYTES, slot, extent)
        elif decimal.scale > MAX_DECIMAL_SCALE:
            raise SchemaError(
                f"{self._builder.field_name} has a decimal scale past the limit of {MAX_DECIMAL_SCALE}"
            )
        else:
            power = struct.pack("<2d", *power_of_ten(decimal.scale))
            self._builder.emit(ops.DECIMAL, slot, extent, self._builder.constant(power))


def _mismatch(written: Type, read: Node) -> IncompatibleSchema:
    theirs, ours = describe(written), describe(read.type)
    is_renamed = isinstance(written, Named) and written.kind in (
        each.kind for each in branch_types(read.type)
    )
    if not read.path.dotted and is_renamed:
        return OtherType(
            f"the message is written as {theirs}, which cannot be read as {ours}; if it was renamed, give "
            "`schema` the old type with the new name as an alias. If it is another type, set `other_types`"
        )
    remedies = [exclusion(read)] if read.path.dotted else []
    if read.path.dotted and (written.kind == "null" or (is_renamed and written.kind == "record")):
        remedies.insert(0, "set `evolve: true`")
    if is_renamed:
        remedies.append("add an alias to the reader schema if it was renamed")
    return IncompatibleSchema(
        f"{read.path.dotted or 'the message'} is written as {theirs}, which cannot be read as {ours}; "
        + "".join(f"{each}, or " for each in remedies)
        + "write to a new output.path with a `schema` that fits"
    )
