"""The one in-memory form of decoded messages: a Batch, its layout, and where its rows came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headrace.errors import Fault
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.strings import to_objects
from headrace.kernels import columns
from headrace.kernels.columns import (
    CAPACITY,
    COUNT,
    ITEM_BYTES,
    KIND,
    LEVEL,
    PARENT,
    ROWS,
    SPLITS_SLOT,
    START,
    WIDTH,
    WORD,
)
from headrace.kernels.jit import Bytes, Ints, kernel
from headrace.messages import NO_TIMESTAMP, Messages

SPAN_TYPE = np.dtype((np.int64, 2))

_KINDS = {
    DType.BOOL: columns.BOOL,
    DType.INT32: columns.INT32,
    DType.INT64: columns.INT64,
    DType.FLOAT32: columns.FLOAT32,
    DType.FLOAT64: columns.FLOAT64,
    DType.BYTES: columns.SPAN,
}


class Layout:
    """Gives each feature and array its place in the tables that kernels read (see kernels/columns.py).

    Feature i has slot i. The array `features.levels[i]` is level i + 1.
    """

    def __init__(self, features: FeatureSet) -> None:
        self.features = features
        self.slot_by_source = {feature.source: slot for slot, feature in enumerate(features)}
        self.level_by_source = {level.source: index for index, level in enumerate(features.levels, 1)}
        self.paths = [self.levels_of(feature) for feature in features]
        self.cell_types = [
            SPAN_TYPE if feature.dtype == DType.BYTES else np.dtype(feature.dtype.value)
            for feature in features
        ]
        parents: dict[int, int] = {}
        for path in self.paths:
            parents.update(zip(path, [columns.ROWS, *path], strict=False))
        parent_of = [parents[level] for level in sorted(parents)]

        self.slots = np.zeros((len(features) + len(parent_of), columns.SLOT_COLUMNS), np.int64)
        self.slots[:, KIND] = [_KINDS[feature.dtype] for feature in features] + [columns.SPLIT] * len(parents)
        self.slots[:, LEVEL] = [path[-1] if path else columns.ROWS for path in self.paths] + parent_of
        self.slots[:, WIDTH] = np.take(columns.CELL_BYTES, self.slots[:, KIND])

        self.levels = np.zeros((1 + len(parent_of), columns.LEVEL_COLUMNS), np.int64)
        self.levels[1:, PARENT] = parent_of
        self.levels[1:, SPLITS_SLOT] = range(len(features), len(self.slots))
        np.add.at(self.levels[:, ITEM_BYTES], self.slots[:, LEVEL], self.slots[:, WIDTH])

    def levels_of(self, feature: Feature) -> list[int]:
        return [self.level_by_source[level.source] for level in feature.levels]

    def allocate(self, capacities: Ints) -> tuple[Bytes, Ints, Ints]:
        """Return (arena, slots, levels), empty, with room for so many items at each level."""
        slots, levels = self.slots.copy(), self.levels.copy()
        size_words = _place_slots(slots, levels, np.array(capacities, np.int64))
        return np.zeros(size_words, np.int64).view(np.uint8), slots, levels


@kernel
def _place_slots(slots: Ints, levels: Ints, capacities: Ints) -> int:
    """Return the arena's size in words. Whole words keep every slot aligned.

    A zero word lies before and after each slot. Row splits start with the one before, and the one after lets
    a kernel store a whole word in a narrow cell.
    """
    for level in range(len(levels)):
        levels[level, CAPACITY] = capacities[level]
    words = 1
    for slot in range(len(slots)):
        slots[slot, START] = words * WORD
        words += (levels[slots[slot, LEVEL], CAPACITY] * slots[slot, WIDTH] + WORD - 1) // WORD + 1
    return words


class Column(NamedTuple):
    """A feature's flat values, and the row splits of each array around them, outermost first."""

    values: NDArray[Any]
    row_splits: tuple[Ints, ...] = ()

    def to_list(self) -> list[Any]:
        """One Python value for each row, with arrays as nested lists."""
        nested: list[Any] = self.values.tolist()
        for splits in reversed(self.row_splits):
            nested = [nested[start:end] for start, end in pairwise(splits.tolist())]
        return nested


@dataclass
class Batch:
    """Columns in one arena, so that a kernel reaches any number of features in one call.

    Bytes features are spans of `heap`, which is often the messages themselves.
    """

    layout: Layout
    arena: Bytes
    slots: Ints
    levels: Ints
    heap: bytes = b""
    originals: Ints | None = None
    """For each row, the span of the heap that is already its Example, or a negative length if none is."""

    @classmethod
    def blank(cls, layout: Layout, counts: Ints | None = None) -> Self:
        """Zeros, with so many items at each level. By default it has no rows."""
        counts = np.zeros(len(layout.levels), np.int64) if counts is None else counts
        batch = cls(layout, *layout.allocate(counts))
        batch.levels[:, COUNT] = counts
        return batch

    @classmethod
    def from_columns(cls, layout: Layout, rows: int, columns: Mapping[str, Column]) -> Self:
        """Values are cast to each feature's type. A feature that is left out stays zero."""
        splits = {
            level: row_splits
            for name, column in columns.items()
            for level, row_splits in zip(
                layout.levels_of(layout.features[name]), column.row_splits, strict=True
            )
        }
        items = [splits[level][-1] if level in splits else 0 for level in range(1, len(layout.levels))]
        batch = cls.blank(layout, np.array([rows, *items], np.int64))
        for level, row_splits in splits.items():
            batch.row_splits(level)[:] = row_splits
        batch.assign({name: column.values for name, column in columns.items()})
        return batch

    @property
    def features(self) -> FeatureSet:
        return self.layout.features

    def __len__(self) -> int:
        return int(self.levels[ROWS, COUNT])

    def __getitem__(self, name: str) -> Column:
        return self._column(self.features.index(name))

    def columns(self) -> dict[str, Column]:
        return {name: self._column(slot) for slot, name in enumerate(self.features.names)}

    def select(self, layout: Layout) -> "Batch":
        """Some of the features, with the masks around them. It copies nothing."""
        levels = [ROWS, *(self.layout.level_by_source[each.source] for each in layout.features.levels)]
        slots = [*map(self.features.index, layout.features.names), *self.levels[levels[1:], SPLITS_SLOT]]
        selected = Batch(layout, self.arena, layout.slots.copy(), layout.levels.copy(), self.heap)
        selected.slots[:, START] = self.slots[slots, START]
        selected.levels[:, COUNT] = selected.levels[:, CAPACITY] = self.levels[levels, COUNT]
        return selected

    def rows(self) -> Iterator[dict[str, Any]]:
        """For showing samples. It is far too slow for anything else."""
        lists = {name: column.to_list() for name, column in self.columns().items()}
        return ({name: values[row] for name, values in lists.items()} for row in range(len(self)))

    def cells(self, name: str) -> NDArray[Any]:
        """A writable view of a feature's values. For bytes it holds (start, length) pairs."""
        return self._cells(self.features.index(name))

    def row_splits(self, level: int) -> Ints:
        start = self.slots[self.levels[level, SPLITS_SLOT], START]
        end = start + WORD * self.levels[self.levels[level, PARENT], COUNT]
        return self.arena[start - WORD : end].view(np.int64)

    def nulls(self, feature: Feature) -> NDArray[np.bool_]:
        """Which of a feature's flat values stand for a null, the padding of a null array included."""
        if feature.mask is not None:
            return ~self.cells(feature.mask)
        nulls = np.zeros(len(self), np.bool_)
        for array, level in zip(feature.levels, self.layout.levels_of(feature), strict=True):
            nulls = nulls if array.mask is None else ~self.cells(array.mask)
            nulls = np.repeat(nulls, np.diff(self.row_splits(level)))
        return nulls

    def fill_nulls(self, feature: Feature, padding: NDArray[np.bool_] | None = None) -> None:
        """`padding` marks further values to fill."""
        cells, nulls = self.cells(feature.name), self.nulls(feature)
        nulls = nulls if padding is None else nulls | padding
        if feature.dtype == DType.BYTES:
            filler = str(feature.fill).encode()
            cells[nulls] = len(self.heap), len(filler)
            self.heap += filler
        else:
            cells[nulls] = np.array(feature.fill).astype(cells.dtype)

    def assign(self, values_by_name: Mapping[str, Any]) -> None:
        """Overwrite features' flat values. Bytes are added to the heap."""
        pieces, heap_size = [self.heap], len(self.heap)
        for name, values in values_by_name.items():
            cells = self.cells(name)
            if self.features[name].dtype == DType.BYTES:
                cells[:, 1] = sizes = np.fromiter(map(len, values), np.int64, len(values))
                cells[:, 0] = heap_size + np.cumsum(sizes) - sizes
                pieces.append(b"".join(values))
                heap_size += len(pieces[-1])
            else:
                with np.errstate(over="ignore"):  # A double beyond float32 becomes infinite, as in kernels.
                    cells[:] = values
        self.heap = b"".join(pieces)

    def _cells(self, slot: int) -> NDArray[Any]:
        count = self.levels.item(self.slots.item(slot, LEVEL), COUNT)
        return np.ndarray(count, self.layout.cell_types[slot], self.arena, self.slots.item(slot, START))

    def _column(self, slot: int) -> Column:
        values, path = self._cells(slot), self.layout.paths[slot]
        if self.layout.cell_types[slot] == SPAN_TYPE:
            values = to_objects(self.heap, values)
        return Column(values, tuple(map(self.row_splits, path)) if path else ())


@dataclass
class Decoded:
    """Every message gives rows, or is a fault or a tombstone. A container may also be good and give none."""

    messages: Messages
    batch: Batch
    row_messages: Ints
    """For each row, the index of its message. It never goes down."""
    faults: dict[int, Fault]
    """By message index, in order."""
    schema_ids: list[str]
    """The writer schemas in this batch: a registry id, a GUID or a fingerprint."""
    message_schemas: Ints
    """For each good message, its index into `schema_ids`."""
    dropped: Mapping[str, Ints] = field(default_factory=dict)
    """By row step, the index of the message of each row that it has dropped, in order."""
    own_times_ms: Ints | None = None
    """Under `time`, each row's. It is NO_TIMESTAMP where the feature is null or absurd."""

    def times_ms(self, rows: Ints | slice = slice(None)) -> Ints:
        """The rows' own times, or else those of their messages."""
        kafka_ms = self.messages.timestamps_ms[self.row_messages[rows]]
        if self.own_times_ms is None:
            return kafka_ms
        return np.where(self.own_times_ms[rows] == NO_TIMESTAMP, kafka_ms, self.own_times_ms[rows])

    def fallback_times_ms(self, rows: Ints | slice = slice(None)) -> Ints:
        """Kafka's times, for those of the rows that `time` gives none."""
        if self.own_times_ms is None:
            return np.empty(0, np.int64)
        lacking = np.flatnonzero(self.own_times_ms[rows] == NO_TIMESTAMP)
        return self.messages.timestamps_ms[self.row_messages[rows][lacking]]
