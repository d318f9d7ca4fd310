"""Compiles a reader schema into the tables of program.py."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import ByteSize

from headrace.config import Limits
from headrace.decode.format import Bodies
from headrace.decode.json import program as ops
from headrace.decode.json import scanner
from headrace.decode.json.program import NONE, NOTHING, NULL_TOKEN, WRONG, Program
from headrace.decode.json.tape import Tape
from headrace.decode.json.values import json_type_of, non_null_branches
from headrace.decode.times import unit_ratio
from headrace.decode.types import (
    Array,
    Branch,
    Enum,
    Field,
    Fixed,
    Map,
    Named,
    Node,
    Primitive,
    Type,
    Union,
    decimal_of,
    is_nullable,
)
from headrace.features import time_text
from headrace.features.batch import Layout
from headrace.features.feature import LogicalType
from headrace.kernels.columns import NO_SLOT

NO_SIZE_LIMIT = Limits(decoded_size=ByteSize(sys.maxsize))

_NUMBERS = (scanner.INTEGER, scanner.BIG_INTEGER, scanner.FLOAT)
_OWN_KINDS: dict[type, tuple[int, ...]] = {
    bool: (scanner.BOOLEAN,),
    int: (scanner.INTEGER, scanner.BIG_INTEGER),
    float: (scanner.FLOAT,),
    str: (scanner.STRING,),
    list: (scanner.ARRAY,),
    dict: (scanner.OBJECT,),
    object: (),
}
_LEAF_OPS = {
    "boolean": ops.BOOLEAN,
    "int": ops.INT,
    "long": ops.LONG,
    "float": ops.DOUBLE,
    "double": ops.DOUBLE,
    "string": ops.STRING,
    "bytes": ops.BYTES,
    "fixed": ops.BYTES,
    "enum": ops.ENUM,
}
# A writer's schema may have had a narrower number in a union than the reader's has.
_NARROWER = {"long": ("int",), "float": ("int", "long"), "double": ("int", "long", "float")}


class Options(NamedTuple):
    open_enums: bool = False
    """Whether a symbol that the schema lacks is kept as written."""
    verbatim: bool = False
    """Whether a value with no type is kept as written, and not as compact text."""
    avro_encoding: bool = False
    """Whether Avro's JSON encoding wins where a value could also be plain JSON."""
    blanks: Mapping[str, Any] = {}
    """What stands for each of these top-level fields, where a partial row has no value for it."""


@dataclass(frozen=True)
class CompiledReader:
    program: Program
    constants: Tape
    """Each batch's tape starts with it."""
    place_nodes: list[Node]
    step_nodes: list[Node]


def scale_of(multiplier: int, divisor: int) -> int:
    return multiplier if divisor == 1 else -divisor


def compile_reader(reader: Node, layout: Layout, options: Options) -> CompiledReader:
    return _Compiler(layout, options).finish(reader)


class _Compiler:
    def __init__(self, layout: Layout, options: Options) -> None:
        self._layout, self._options = layout, options
        self._places: list[list[int]] = []
        self._steps: list[list[int]] = []
        self._place_nodes: list[Node] = []
        self._step_nodes: list[Node] = []
        self._candidates: list[int] = []
        self._names: list[tuple[int, bytes, int]] = []
        self._constants = Tape.empty()
        self._values: list[tuple[list[int], int, bytes]] = []
        """Each (row, column) that is to hold the token of some JSON."""

    def finish(self, reader: Node) -> CompiledReader:
        self._fill_place(self._add_places([reader]))
        names = self._constants.name_table(self._names)
        texts = list(dict.fromkeys([b"null", *(text for _, _, text in self._values)]))
        constants, faults = self._constants.scan(Bodies.join(texts), NO_SIZE_LIMIT, splits_rows=False)
        readable = (text for index, text in enumerate(texts) if index not in faults)
        tokens = dict(zip(readable, constants.roots.tolist(), strict=True))
        for row, column, text in self._values:
            row[column] = tokens.get(text, row[column])  # A default that is nested too deep is none.
        program = Program(
            np.array(self._places, np.int64),
            np.array(self._steps, np.int64).reshape(-1, ops.STEP_COLUMNS),
            np.array(self._candidates, np.int64),
            names,
        )
        return CompiledReader(program, constants, self._place_nodes, self._step_nodes)

    def _add_places(self, nodes: list[Node]) -> int:
        """Return the first. They are in a row, so that the kernel can predict the next key."""
        self._place_nodes += nodes
        self._places += ([NONE] * ops.PLACE_COLUMNS for _ in nodes)
        return len(self._places) - len(nodes)

    def _add_step(self, node: Node, op: int, columns: Mapping[int, int]) -> int:
        given = {ops.OP: op, ops.HAS_FEATURES: columns.get(ops.SLOT, NO_SLOT) != NO_SLOT, **columns}
        self._steps.append([given.get(column, NONE) for column in range(ops.STEP_COLUMNS)])
        self._step_nodes.append(node)
        return len(self._steps) - 1

    def _set_value(self, row: list[int], column: int, value: Any) -> int:
        """Return the size of its text."""
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
        self._values.append((row, column, text))
        return len(text)

    def _fill_place(self, place: int) -> bool:
        """Return whether it gives any selected feature."""
        node, row = self._place_nodes[place], self._places[place]
        branches = non_null_branches(node)
        steps = [self._branch(branch) for branch in branches]
        is_encoded = self._options.avro_encoding
        for kind in range(scanner.FIRST_UNREADABLE + 1):
            candidates = [steps[index] for index in _candidates([each.node.type for each in branches], kind)]
            if kind == scanner.STRING and is_encoded:
                candidates = [self._as_encoded(step) for step in candidates]
            row[kind] = (
                self._choice(node, candidates) if len(candidates) > 1 else next(iter(candidates), WRONG)
            )
            if kind == scanner.OBJECT and candidates and isinstance(node.type, Union) and not is_encoded:
                row[ops.OBJECT_CHOICE] = self._choice(node, candidates)
        has_mask = any(self._steps[step][ops.MASK] != NO_SLOT for step in steps)
        has_values = any(self._steps[step][ops.HAS_FEATURES] for step in steps)
        if is_nullable(node.type) and (has_mask or not has_values):  # With no mask, it would pass for a zero.
            row[scanner.NULL] = NOTHING
        elif len(steps) > 1:
            row[scanner.NULL] = WRONG
        if len(steps) == 1 and has_mask and not has_values:
            row[ops.UNCHECKED] = self._add_step(
                node, ops.VERBATIM, {ops.MASK: self._steps[steps[0]][ops.MASK]}
            )
            # Though it has no field yet, its keys are worth reporting.
            is_empty = branches[0].node.is_expanded_record and not branches[0].node.fields
            self._steps[steps[0]][ops.HAS_FEATURES] = is_empty
        row[ops.IS_READ], row[ops.NAMES_BRANCHES] = has_mask or has_values, isinstance(node.type, Union)
        if isinstance(node.type, Union):
            self._name_branches(place, branches, steps)
        return has_mask or has_values

    def _choice(self, node: Node, steps: list[int]) -> int:
        self._candidates += steps
        first = len(self._candidates) - len(steps)
        return self._add_step(
            node, ops.CHOOSE, {ops.FIRST: first, ops.LENGTH: len(steps), ops.HAS_FEATURES: True}
        )

    def _name_branches(self, place: int, branches: list[Branch], steps: list[int]) -> None:
        """A later name replaces an equal one, so each branch's own names come last."""
        others, own = [], []
        for branch, step in zip(branches, steps, strict=True):
            schema, step = branch.node.type, self._as_encoded(step)
            short_names = [schema.short_name] if isinstance(schema, Named) else _NARROWER.get(schema.kind, ())
            others += [(name, step) for name in short_names]
            own.append((schema.full_name if isinstance(schema, Named) else schema.kind, step))
        self._names += ((~place, _encode(name), step) for name, step in [*reversed(others), *own])

    def _as_encoded(self, step: int) -> int:
        """The step for the same value in Avro's JSON encoding, which writes a decimal as its bytes."""
        node = self._step_nodes[step]
        if not decimal_of(node.type):
            return step
        columns = {column: self._steps[step][column] for column in (ops.SLOT, ops.MASK)}
        columns |= {ops.KIND_BITS: 1 << scanner.STRING, ops.LENGTH: _size(node.type)}
        return self._add_step(node, ops.DECIMAL_BYTES, columns)

    def _branch(self, branch: Branch) -> int:
        node = branch.node
        if isinstance(node.type, Array | Map):
            step = self._collection(node)
        else:
            step = self._record(node) if node.is_expanded_record else self._leaf(node)
        row = self._steps[step]
        row[ops.MASK] = self._slot(branch.mask.source) if branch.mask else NO_SLOT
        row[ops.KIND_BITS] = sum(1 << kind for kind in {*_kinds(node.type), *_quoted_kinds(node.type)})
        if json_type_of(node.type) in (str, int, float):
            row[ops.KIND_BITS] |= 1 << scanner.NOT_UTF8 | 1 << scanner.OUT_OF_RANGE
        return step

    def _collection(self, node: Node) -> int:
        is_map = isinstance(node.type, Map)
        items, key_slot = (
            self._add_places([node.items()]),
            self._slot(node.keys().path.name) if is_map else NO_SLOT,
        )
        is_read = self._fill_place(items) or key_slot != NO_SLOT
        level = self._layout.level_by_source[node.path.level_name] if is_read else NO_SLOT
        columns = {ops.LEVEL: level, ops.FIRST: items, ops.KEY_SLOT: key_slot}
        return self._add_step(node, ops.MAP if is_map else ops.ARRAY, columns)

    def _record(self, node: Node) -> int:
        first = self._add_places([node.child(field) for field in node.fields])
        step = self._add_step(node, ops.RECORD, {ops.FIRST: first, ops.LENGTH: len(node.fields)})
        row = self._steps[step]
        for place, field in enumerate(node.fields, first):
            row[ops.HAS_FEATURES] |= self._fill_place(place)
            self._describe_field(place, field, is_top_level=not node.ancestors)
            self._names.append((step, _encode(field.name), place))
        if (extra := node.extra()) and self._steps[rest := self._collection(extra)][ops.HAS_FEATURES]:
            row[ops.OTHER], row[ops.HAS_FEATURES], self._steps[rest][ops.OTHER] = rest, True, step
        return step

    def _describe_field(self, place: int, field: Field, is_top_level: bool) -> None:
        row, key = self._places[place], _encode(field.name)
        row[ops.KEY_START], row[ops.KEY_LENGTH] = self._constants.append(key), len(key)
        row[ops.DEFAULT], row[ops.DEFAULT_BYTES] = NULL_TOKEN, 0
        if field.json_default is not None:
            size = self._set_value(row, ops.DEFAULT, field.json_default)
            # A long default can make a short message decode to a great size.
            row[ops.DEFAULT_BYTES] = size if isinstance(field.json_default, str | list | dict) else 0
        if field.constants:
            self._set_value(row, ops.CONSTANTS, field.constants)
        if is_top_level and field.name in self._options.blanks:
            self._set_value(row, ops.BLANK, self._options.blanks[field.name])

    def _leaf(self, node: Node) -> int:
        schema, slot = node.type, self._slot(node.path.name)
        op = _LEAF_OPS.get(schema.kind, ops.VERBATIM if self._options.verbatim else ops.JSON_TEXT)
        op = (
            ops.DOUBLE
            if decimal_of(schema)
            else ops.STRING
            if op == ops.ENUM and self._options.open_enums
            else op
        )
        step = self._add_step(node, op, {ops.SLOT: slot, ops.LENGTH: _size(schema)})
        row = self._steps[step]
        if op == ops.ENUM and isinstance(schema, Enum):
            self._names += ((step, _encode(symbol), 0) for symbol in schema.symbols)
            if schema.default is not None:
                self._set_value(row, ops.OTHER, schema.default)
        if op in (ops.INT, ops.LONG) and (unit := self._time_unit(schema, slot)):
            text_unit = unit if unit == LogicalType.DATE else LogicalType.TIMESTAMP_MICROS
            row[ops.CLOCK], row[ops.TEXT_SCALE] = (
                time_text.kind_of(unit),
                scale_of(*unit_ratio(text_unit, unit)),
            )
            if isinstance(schema, Primitive) and schema.is_time_text:
                row[ops.TEXT_ONLY] = True
        return step

    def _time_unit(self, schema: Type, slot: int) -> LogicalType | None:
        features = self._layout.features
        stored = None if slot == NO_SLOT else features[features.names[slot]].time_unit
        return stored or (schema.time if isinstance(schema, Primitive) else None)

    def _slot(self, source: str) -> int:
        return self._layout.slot_by_source.get(source, NO_SLOT)


def _encode(name: str) -> bytes:
    return name.encode(errors="replace")


def _size(schema: Type) -> int:
    return schema.size if isinstance(schema, Fixed) else NONE


def _kinds(schema: Type) -> tuple[int, ...]:
    """A number may be written as 5, and an integer as 5.0."""
    json_type = json_type_of(schema)
    if json_type is object:
        return tuple(range(scanner.FIRST_UNREADABLE))
    return _NUMBERS if json_type in (int, float) else _OWN_KINDS[json_type]


def _quoted_kinds(schema: Type) -> tuple[int, ...]:
    return (scanner.STRING,) if json_type_of(schema) in (int, float) else ()


def _candidates(branches: list[Type], kind: int) -> list[int]:
    """The branches that might take a kind of token, with those of just that type first.

    A number takes a string only if no other branch does.
    """
    found = [index for index, branch in enumerate(branches) if kind in _kinds(branch)]
    found = found or [index for index, branch in enumerate(branches) if kind in _quoted_kinds(branch)]
    return sorted(found, key=lambda index: kind not in _OWN_KINDS[json_type_of(branches[index])])
