"""Resolves a writer schema against the reader's once, into a plan."""

import re
import struct
from collections.abc import Iterable

from headrace.decode.avro import kernel as ops
from headrace.decode.avro.defaults import encode_default
from headrace.decode.avro.features import Branch, branches
from headrace.decode.avro.matching import best_branch, pair_fields
from headrace.decode.avro.plan import Assembler, AvroPlan
from headrace.decode.avro.schema import (
    NO_DEFAULT,
    Array,
    Enum,
    Field,
    Map,
    Named,
    Record,
    Type,
    Union,
    decimal_of,
    describe,
)
from headrace.errors import IncompatibleSchema, SchemaError
from headrace.features.layout import Layout
from headrace.features.places import Place
from headrace.kernels.columns import FLOAT32, FLOAT64, KIND, NO_SLOT
from headrace.kernels.decimal import power_of_ten

MAX_DECIMAL_SCALE = 300

Enclosing = tuple[Record, ...]

_COPIED_KINDS = {"float": FLOAT32, "double": FLOAT64}


def places_holding(names: Iterable[str]) -> set[str]:
    """The path of every place that has one of these features at or under it."""
    return {name[: cut.start()] for name in names for cut in re.finditer(r"^|[.-]|$", name)}


class Compiler:
    """Makes one plan. With `open_enums`, a symbol that the reader lacks is kept as written."""

    def __init__(self, layout: Layout, wanted_places: set[str], open_enums: bool = False) -> None:
        self._layout = layout
        self._wanted = wanted_places
        self._open_enums = open_enums
        self._asm = Assembler()
        self._dropped: dict[str, None] = {}
        self._unsized_bytes = False

    def message(self, written: Type, read: Type, unsized_bytes: bool = False) -> AvroPlan:
        """With `unsized_bytes`, a schema that is just `bytes` is written with no length."""
        self._unsized_bytes = unsized_bytes and written.kind == "bytes"
        self._value(written, read, Place(), ())
        return self._asm.finish(tuple(self._dropped))

    def defaults(self, fields: Iterable[tuple[Field, Place, Enclosing]]) -> AvroPlan:
        """A plan that reads an empty body as these fields' defaults."""
        for field, place, enclosing in fields:
            self._default(field, place, enclosing)
        return self._asm.finish(())

    def _slot(self, source: str) -> int:
        return self._layout.slot_by_source.get(source, NO_SLOT)

    def _mask_slot(self, branch: Branch) -> int:
        return NO_SLOT if branch.mask is None else self._slot(branch.mask.source)

    def _value(self, written: Type, read: Type, place: Place, enclosing: Enclosing) -> None:
        self._asm.note = place.name
        if place.path not in self._wanted:
            return self._asm.skip(written)
        choices = branches(read, place)
        self._asm.count_work(len(choices) * (len(written.branches) if isinstance(written, Union) else 1))
        if isinstance(written, Union):
            return self._union(written, read, choices, place, enclosing)
        return self._branch(written, _choose(written, read, choices, place), enclosing)

    def _branch(self, written: Type, choice: Branch, enclosing: Enclosing) -> None:
        if self._mask_slot(choice) != NO_SLOT:
            self._asm.emit(ops.SET_MASK, self._mask_slot(choice))
        self._matched(written, choice.schema, choice.place, enclosing)

    def _union(
        self, written: Union, read: Type, choices: list[Branch], place: Place, enclosing: Enclosing
    ) -> None:
        """A branch that cannot be read fails only the messages that take it, unless none can be."""
        if self._optional(written, choices, enclosing):
            return
        refusals = []
        for branch in self._asm.union(written):
            start = self._asm.here
            try:
                self._branch(branch, _choose(branch, read, choices, place), enclosing)
            except IncompatibleSchema as refusal:
                self._refuse_from(start, refusal)
                refusals.append(refusal)
        if refusals and len(refusals) == len(written.branches):
            raise refusals[-1]

    def _optional(self, written: Union, choices: list[Branch], enclosing: Enclosing) -> bool:
        """Emit the commonest union, null or one type, as a single instruction. Return whether it is that."""
        kinds = [branch.kind for branch in written.branches]
        if len(kinds) != 2 or "null" not in kinds:
            return False
        null_index = kinds.index("null")
        other = written.branches[1 - null_index]
        choice = best_branch(other, choices)
        if choice is None or best_branch(written.branches[null_index], choices) is None:
            return False
        optional = self._asm.emit(ops.OPTIONAL, self._mask_slot(choice), null_index)
        try:
            self._matched(other, choice.schema, choice.place, enclosing)
        except IncompatibleSchema as refusal:
            self._refuse_from(optional + 1, refusal)
        self._asm.link(optional, self._asm.here)
        return True

    def _refuse_from(self, start: int, refusal: IncompatibleSchema) -> None:
        self._asm.discard_from(start)
        self._asm.refuse(self._asm.emit(ops.REFUSE), str(refusal))

    def _matched(self, written: Type, read: Type, place: Place, enclosing: Enclosing) -> None:
        """Neither type is a union, and the reader's can read the writer's."""
        slot = self._slot(place.name)
        match written, read:
            case Record(), Record() if read not in enclosing:
                self._record(written, read, place, (*enclosing, read))
            case Array(), Array() if place.level_name in self._layout.level_by_source:
                with self._asm.array(written, self._layout.level_by_source[place.level_name]):
                    self._item(written.items, read.items, place.items(), enclosing)
            case Map(), Map() if place.level_name in self._layout.level_by_source:
                with self._asm.array(written, self._layout.level_by_source[place.level_name]):
                    self._asm.emit(ops.BYTES, self._slot(place.items().field("key").name), ops.SIZED)
                    self._value(written.values, read.values, place.items().field("value"), enclosing)
            case _ if self._unsized_bytes:
                self._bytes(written, read, slot, ops.REST)
            case _ if slot == NO_SLOT or written.kind in ("null", "array", "map"):
                self._asm.skip(written)
            case Record(), _:
                self._asm.emit(ops.START_CAPTURE)
                self._asm.skip(written)
                self._asm.emit(ops.END_CAPTURE, slot)
            case Enum(), Enum():
                self._enum(written, read, place)
            case _ if decimal_of(read):
                self._bytes(written, read, slot, self._asm.extent(written))
            case _:
                self._asm.scalar(written, slot)

    def _item(self, written: Type, read: Type, place: Place, enclosing: Enclosing) -> None:
        slot = self._slot(place.name)
        is_plain_float = written.kind in _COPIED_KINDS and read.kind in (written.kind, "double")
        if is_plain_float and self._layout.slots[slot, KIND] == _COPIED_KINDS[written.kind]:
            self._asm.emit(ops.COPY_ITEMS, slot)
        else:
            self._value(written, read, place, enclosing)

    def _record(self, written: Record, read: Record, place: Place, enclosing: Enclosing) -> None:
        self._asm.count_work(len(written.fields) + len(read.fields))
        pairs = pair_fields(written, read)
        for field in written.fields:
            if reader_field := pairs.get(field.name):
                self._value(field.type, reader_field.type, place.field(reader_field.name), enclosing)
            else:
                self._asm.note = place.field(field.name).name
                self._dropped[self._asm.note] = None
                self._asm.skip(field.type)
        filled = set(pairs.values())
        for field in read.fields:
            if field not in filled and place.field(field.name).path in self._wanted:
                self._default(field, place.field(field.name), enclosing)

    def _default(self, field: Field, place: Place, enclosing: Enclosing) -> None:
        encoded = encode_default(field)
        if encoded is None:
            problem = "no default" if field.default is NO_DEFAULT else "a default that does not fit its type"
            raise IncompatibleSchema(
                f"the writer lacks the field {place.name}, which has {problem} in the reader schema; "
                "give it a default or an alias there, or exclude it"
            )
        self._asm.count_work(len(encoded) // 8)
        if field.default is not None:  # A null is the zeros that are there already.
            self._asm.emit(ops.ENTER_DEFAULT, size=len(encoded), argument=self._asm.constant(encoded))
            self._value(field.type, field.type, place, enclosing)
            self._asm.emit(ops.LEAVE_DEFAULT)

    def _enum(self, written: Enum, read: Enum, place: Place) -> None:
        self._asm.count_work(len(written.symbols) // 8)
        known = set(written.symbols if self._open_enums else read.symbols)
        symbols = [symbol if symbol in known else read.default for symbol in written.symbols]
        table = b"".join(map(self._symbol_span, symbols))
        instruction = self._asm.emit(
            ops.ENUM, self._slot(place.name), len(symbols), self._asm.constant(table)
        )
        if None in symbols:
            unknown = ", ".join([symbol for symbol in written.symbols if symbol not in known][:5])
            remedy = "add it, or a default, to the reader's enum"
            self._asm.refuse(
                instruction, f"{place.name} has a symbol that the reader lacks ({unknown}); {remedy}"
            )

    def _symbol_span(self, symbol: str | None) -> bytes:
        text = (symbol or "").encode()
        return struct.pack("<2q", self._asm.constant(text) if symbol else ops.NO_SYMBOL, len(text))

    def _bytes(self, written: Type, read: Type, slot: int, extent: int) -> None:
        decimal = decimal_of(written)
        if decimal is None or decimal_of(read) is None or slot == NO_SLOT:
            self._asm.emit(ops.BYTES, slot, extent)
        elif decimal.scale > MAX_DECIMAL_SCALE:
            raise SchemaError(f"{self._asm.note} has a decimal scale past the limit of {MAX_DECIMAL_SCALE}")
        else:
            power = struct.pack("<2d", *power_of_ten(decimal.scale))
            self._asm.emit(ops.DECIMAL, slot, extent, self._asm.constant(power))


def _choose(written: Type, read: Type, choices: list[Branch], place: Place) -> Branch:
    if choice := best_branch(written, choices):
        return choice
    renamed = isinstance(written, Named) and any(written.kind == each.schema.kind for each in choices)
    remedy = "add an alias to the reader schema if it was renamed" if renamed else "exclude the field"
    raise IncompatibleSchema(
        f"{place.path or 'the message'} is written as {describe(written)}, which cannot be read as "
        f"{describe(read)}; {remedy}, or write to a new dataset with a reader schema that fits"
    )
