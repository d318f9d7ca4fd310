"""The one in-memory form of decoded messages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.layout import SPAN_TYPE, Layout
from headrace.kernels.columns import COUNT, LEVEL, PARENT, ROWS, SPLITS_SLOT, START, WORD
from headrace.kernels.jit import Bytes, Ints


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
            values = _cut(self.heap, values)
        return Column(values, tuple(map(self.row_splits, path)) if path else ())


def _cut(heap: bytes, spans: Ints) -> NDArray[np.object_]:
    # Two flat lists, since a list for each span would keep the garbage collector busy.
    starts, ends = spans[:, 0].tolist(), (spans[:, 0] + spans[:, 1]).tolist()
    return np.fromiter([heap[start:end] for start, end in zip(starts, ends, strict=True)], object, len(spans))
