"""Turns parsed JSON messages into columns, one field at a time.

A schema compiles to nested functions, each of which takes one path's values from the whole batch. So the
loops over messages run inside `map`, `set` and NumPy. Python sees single values only to find a bad one, or to
choose between the branches of a union that share a JSON type.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import eq, is_, is_not
from types import NoneType
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.decode.format import MAX_DROPPED_KEYS
from headrace.decode.json.values import (
    CONVERSION_ERRORS,
    JSON_NAMES,
    NO_MATCH,
    NULL_BRANCH,
    Unreadable,
    accepted_types,
    branch_selector,
    can_convert,
    candidate_branches,
    converter,
    json_type_of,
    non_null_branches,
)
from headrace.decode.types import Array, Branch, Map, Node, Union, is_nullable
from headrace.errors import Fault, Reason
from headrace.features.batch import Column, Layout
from headrace.features.naming import FieldPath
from headrace.kernels.columns import ITEM_BYTES
from headrace.kernels.jit import Ints


class BatchTooLarge(Exception):
    """The columns would pass `limits.decoded_size`."""


class Items(NamedTuple):
    """The JSON values at one path in the schema, from all the messages."""

    values: list[Any]
    positions: Ints
    """Each value's index among the items of its level. An item under a null has no value."""
    rows: Ints
    """For each item of the level, the message that holds it."""
    row_splits: tuple[Ints, ...] = ()

    @classmethod
    def top_level(cls, documents: list[Any]) -> "Items":
        rows = np.arange(len(documents))
        return cls(documents, rows, rows)

    def with_values(self, values: list[Any]) -> "Items":
        return Items(values, self.positions, self.rows, self.row_splits)

    def where(self, wanted: Sequence[bool]) -> "Items":
        if all(wanted):
            return self
        positions = self.positions[np.frombuffer(bytes(wanted), np.bool_)]
        return Items(list(compress(self.values, wanted)), positions, self.rows, self.row_splits)

    def flatten(self) -> "Items":
        """The level below: the items of lists, or the keys of objects."""
        lengths = self.scatter(np.fromiter(map(len, self.values), np.int64, len(self.values)))
        splits = np.concatenate([[0], np.cumsum(lengths)])
        values = list(chain.from_iterable(self.values))
        return Items(
            values, np.arange(len(values)), np.repeat(self.rows, lengths), (*self.row_splits, splits)
        )

    def scatter(self, cells: NDArray[Any]) -> NDArray[Any]:
        """Turn a cell for each value into a cell for each item of the level. Items with no value get zero."""
        if len(cells) == len(self.rows):
            return cells
        scattered = np.full(len(self.rows), b"" if cells.dtype == object else 0, cells.dtype)
        scattered[self.positions] = cells
        return scattered

    def row_of(self, index: int) -> int:
        return int(self.rows[self.positions[index]])


@dataclass
class ColumnBuffer:
    """What the column readers have made of one batch so far."""

    bytes_left: int
    columns: dict[str, Column] = field(default_factory=dict)
    faults: dict[int, Fault] = field(default_factory=dict)
    """By row. The columns are of no use if there is one."""
    extra_keys: dict[str, int] = field(default_factory=dict)
    """Keys that the schema lacks, each with the first row that has it."""
    unknown_keys: dict[int, set[str]] = field(default_factory=dict)
    """By row, those of them that are not null."""

    def put(self, name: str, items: Items, cells: NDArray[Any]) -> None:
        self.columns[name] = Column(items.scatter(cells), items.row_splits)

    def reserve(self, size_bytes: int) -> None:
        self.bytes_left -= size_bytes
        if self.bytes_left < 0:
            raise BatchTooLarge

    def reject(self, items: Items, good: list[bool], problem: Callable[[Any], str]) -> Items:
        """Give a fault to the row of each value that is not good, and return the good values."""
        for index in np.flatnonzero(np.logical_not(good)).tolist():
            if (row := items.row_of(index)) not in self.faults:
                self.faults[row] = Fault(Reason.WRONG_TYPE, problem(items.values[index]))
        return items.where(good)


ColumnReader = Callable[[Items, ColumnBuffer], None]
"""Checks the values at one path, and adds the columns at and under it to the buffer."""
_Splitter = Callable[[Items, ColumnBuffer], list[Items]]
"""Divides a union's values among its branches, and leaves out the nulls."""


def is_selected(node: Node, layout: Layout) -> bool:
    """Whether the layout has any feature at or under the node."""
    return any(feature.source in layout.slot_by_source for feature in node.features())


class ColumnCompiler:
    """With `open_enums`, a symbol that the schema lacks is kept as written."""

    def __init__(self, layout: Layout, open_enums: bool = False) -> None:
        self._layout, self._open_enums = layout, open_enums

    def compile(self, node: Node) -> ColumnReader:
        """Values that give no selected feature are not checked."""
        if not is_selected(node, self._layout):
            return lambda _items, _buffer: None
        match node.type:
            case Union([_]):
                return self.compile(node.branches()[0].node)
            case Union():
                return self._union(node)
            case Array():
                read = self._array(node)
            case Map():
                read = self._map(node)
            case _:
                read = self._record(node) if node.is_expanded_record else self._leaf(node)
        types, expected = accepted_types(node.type), JSON_NAMES.get(json_type_of(node.type), "any value")
        path = node.path
        return lambda items, buffer: read(_check_types(items, types, expected, path, buffer), buffer)

    def _leaf(self, node: Node) -> ColumnReader:
        name = self._feature_name(node.path.name)
        convert, expected = converter(node.type, self._open_enums)
        problem = f"{node.path.name} is not {expected}"
        assert name is not None

        def read(items: Items, buffer: ColumnBuffer) -> None:
            try:
                buffer.put(name, items, convert(items.values))
            except CONVERSION_ERRORS:
                buffer.reject(items, [can_convert(convert, each) for each in items.values], lambda _: problem)

        return read

    def _record(self, node: Node) -> ColumnReader:
        known = {field.name for field in node.fields}
        fields = [
            (field.name, field.json_default, _default_bytes(field.json_default), self.compile(child))
            for field in node.fields
            if is_selected(child := node.child(field), self._layout)
        ]

        def read(items: Items, buffer: ColumnBuffer) -> None:
            if not known.issuperset(chain.from_iterable(items.values)):
                _note_extra_keys(items, known, node.path, buffer)
            for key, default, default_bytes, read_field in fields:
                values = list(map(dict.get, items.values, repeat(key), repeat(default)))
                if default_bytes:
                    buffer.reserve(default_bytes * sum(map(is_, values, repeat(default))))
                read_field(items.with_values(values), buffer)

        return read

    def _array(self, node: Node) -> ColumnReader:
        item_bytes, read_items = self._item_bytes(node.path), self.compile(node.items())

        def read(items: Items, buffer: ColumnBuffer) -> None:
            inner = items.flatten()
            buffer.reserve(len(inner.values) * item_bytes)
            read_items(inner, buffer)

        return read

    def _map(self, node: Node) -> ColumnReader:
        item_bytes = self._item_bytes(node.path)
        read_keys, read_values = self.compile(node.keys()), self.compile(node.items())

        def read(items: Items, buffer: ColumnBuffer) -> None:
            keys = items.flatten()
            buffer.reserve(len(keys.values) * item_bytes)
            read_keys(keys, buffer)
            read_values(keys.with_values(list(chain.from_iterable(map(dict.values, items.values)))), buffer)

        return read

    def _union(self, node: Node) -> ColumnReader:
        branches = non_null_branches(node)
        readers = [
            (self._feature_name(branch.mask.source) if branch.mask else None, self.compile(branch.node))
            for branch in branches
        ]
        split = _split_nulls if len(branches) == 1 else self._splitter(node, branches)

        def read(items: Items, buffer: ColumnBuffer) -> None:
            for (mask, read_branch), part in zip(readers, split(items, buffer), strict=True):
                if mask is not None:
                    buffer.put(mask, part, np.ones(len(part.values), np.bool_))
                read_branch(part, buffer)

        return read

    def _splitter(self, union: Node, branches: list[Branch]) -> _Splitter:
        nodes = [branch.node for branch in branches]
        candidates = candidate_branches(nodes)
        types = frozenset(candidates.keys() | {NoneType} if is_nullable(union.type) else candidates)
        expected = " or ".join(branch.name for branch in branches)
        problem = f"{union.path.name} fits no branch of its union: {expected}"
        firsts = {json_type: indexes[0] for json_type, indexes in candidates.items()}
        is_ambiguous = any(len(indexes) > 1 for indexes in candidates.values())
        select = branch_selector(nodes, self._open_enums) if is_ambiguous else None

        def split(items: Items, buffer: ColumnBuffer) -> list[Items]:
            items = _check_types(items, types, expected, union.path, buffer)
            if select:
                choices = list(map(select, items.values))
                buffer.reject(items, [choice != NO_MATCH for choice in choices], lambda _: problem)
            else:
                choices = list(map(firsts.get, map(type, items.values), repeat(NULL_BRANCH)))
            return [items.where(list(map(eq, choices, repeat(index)))) for index in range(len(nodes))]

        return split

    def _feature_name(self, source: str) -> str | None:
        slot = self._layout.slot_by_source.get(source)
        return None if slot is None else self._layout.features.names[slot]

    def _item_bytes(self, path: FieldPath) -> int:
        return int(self._layout.levels[self._layout.level_by_source[path.level_name], ITEM_BYTES])


def _check_types(
    items: Items, types: frozenset[type], expected: str, path: FieldPath, buffer: ColumnBuffer
) -> Items:
    if types.issuperset(map(type, items.values)):
        return items

    def problem(value: Any) -> str:
        if isinstance(value, Unreadable):
            return value.problem.format(path.name)
        found = "missing or null" if value is None else f"of type {JSON_NAMES[type(value)]}"
        return f"{path.name} is {found}, and the schema says {expected}"

    return buffer.reject(items, [type(value) in types for value in items.values], problem)


def _split_nulls(items: Items, _: ColumnBuffer) -> list[Items]:
    return [items.where(list(map(is_not, items.values, repeat(None))))]


def _default_bytes(default: Any) -> int:
    """A long default can make a short message decode to a great size."""
    return len(msgspec.json.encode(default)) if default and isinstance(default, str | list | dict) else 0


def _note_extra_keys(items: Items, known: Collection[str], path: FieldPath, buffer: ColumnBuffer) -> None:
    extra = set().union(*items.values).difference(known)
    for index, record in enumerate(items.values):
        if names := {path.qualify(key) for key in extra.intersection(record) if record[key] is not None}:
            buffer.unknown_keys.setdefault(items.row_of(index), set()).update(names)
    for index, record in enumerate(items.values):
        for key in sorted(extra.intersection(record)):
            if len(buffer.extra_keys) == MAX_DROPPED_KEYS:
                return
            buffer.extra_keys.setdefault(path.qualify(key), items.row_of(index))
            extra.remove(key)
        if not extra:
            return
