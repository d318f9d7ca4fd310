"""What is passed around while parsed messages are turned into columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import Fault
from headrace.features.batch import Column
from headrace.kernels.jit import Ints


class OutOfRoom(Exception):
    """The columns would pass `limits.decoded_size`."""


class Items(NamedTuple):
    """The JSON values at one place in the schema, from all the messages."""

    values: list[Any]
    positions: Ints
    """Where each value stands among the items of its level. Under a null there is none."""
    rows: Ints
    """For every item of the level, the message that holds it."""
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

    def inside(self) -> "Items":
        """The level below: the items of lists, or the keys of objects."""
        lengths = self.spread(np.fromiter(map(len, self.values), np.int64, len(self.values)))
        splits = np.concatenate([[0], np.cumsum(lengths)])
        values = list(chain.from_iterable(self.values))
        return Items(
            values, np.arange(len(values)), np.repeat(self.rows, lengths), (*self.row_splits, splits)
        )

    def spread(self, cells: NDArray[Any]) -> NDArray[Any]:
        """From a cell for each value to one for each item of the level."""
        if len(cells) == len(self.rows):
            return cells
        every = np.full(len(self.rows), b"" if cells.dtype == object else 0, cells.dtype)
        every[self.positions] = cells
        return every

    def row_of(self, index: int) -> int:
        return int(self.rows[self.positions[index]])


@dataclass
class Gathering:
    room_bytes: int
    columns: dict[str, Column] = field(default_factory=dict)
    faults: dict[int, Fault] = field(default_factory=dict)
    """By row. The columns are of no use if there is one."""
    extra_keys: dict[str, int] = field(default_factory=dict)
    """Keys that the schema lacks, each with the first row that has it."""

    def put(self, name: str, items: Items, cells: NDArray[Any]) -> None:
        self.columns[name] = Column(items.spread(cells), items.row_splits)

    def spend(self, size_bytes: int) -> None:
        self.room_bytes -= size_bytes
        if self.room_bytes < 0:
            raise OutOfRoom
