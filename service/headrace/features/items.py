"""Which items of a decoded batch a feature takes, once keys are looked up and arrays are shaped."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.features.batch import Batch
from headrace.features.feature import DType
from headrace.features.strings import copy_spans
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel

ABSENT = -1
"""In place of an item's index, for padding or for a key that a map lacks."""


class Items:
    """Some of the items at one level of a batch, in runs.

    Run i takes `taken[i]` items from `firsts[i]` on, and is then padded to `lengths[i]`.
    """

    def __init__(self, firsts: Ints, taken: Ints, lengths: Ints, are_all: bool = False) -> None:
        """`are_all` says that they are just the level's own items."""
        self._firsts, self._taken, self._lengths, self.are_all = firsts, taken, lengths, are_all
        self.splits = np.concatenate([[0], np.cumsum(lengths)])
        self.count = int(self.splits[-1])

    @classmethod
    def all(cls, count: int) -> "Items":
        counts = np.array([count])
        return cls(np.zeros(1, np.int64), counts, counts, are_all=True)

    @classmethod
    def at(cls, indexes: Ints) -> "Items":
        return cls(np.maximum(indexes, 0), (indexes != ABSENT).astype(np.int64), np.ones_like(indexes))

    @cached_property
    def is_there(self) -> NDArray[np.bool_]:
        """False for padding, and for a key that is missing."""
        runs = np.stack([self._taken, self._lengths - self._taken], axis=1)
        return np.repeat(np.tile([True, False], len(runs)), runs.ravel())

    def take(self, cells: NDArray[Any]) -> NDArray[Any]:
        """Of a value for each of the level's items. Those that are not there are zero."""
        if self.are_all:
            return cells
        taken = np.zeros((self.count, *cells.shape[1:]), cells.dtype)
        self.copy(cells, taken)
        return taken

    def copy(self, cells: NDArray[Any], zeros: NDArray[Any]) -> None:
        """As `take`, into an array of the same type."""
        if self.are_all:
            zeros[:] = cells
            return
        width = cells.itemsize * int(np.prod(cells.shape[1:]))
        spans = np.stack([self._firsts, self._taken], axis=1) * width
        copy_spans(_raw(zeros), self.splits * width, as_bytes(_raw(cells)), spans)

    def arrays(self, splits: Ints) -> tuple[Ints, Ints]:
        """Return (first item, length) of the array that each holds, given the row splits of that array."""
        return self.take(splits[:-1]), self.take(np.diff(splits))

    def entries(self, batch: Batch, key_feature: str, key: bytes) -> "Items":
        """In the map that each holds, the last entry with this key."""
        feature, cells = batch.features[key_feature], batch.cells(key_feature)
        firsts, lengths = self.arrays(batch.row_splits(batch.layout.levels_of(feature)[-1]))
        heap, spans = as_bytes(batch.heap), cells
        if feature.dtype != DType.BYTES:
            heap, starts = as_bytes(_raw(cells)), np.arange(len(cells)) * cells.itemsize
            spans = np.stack([starts, np.full_like(starts, cells.itemsize)], axis=1)
        found = np.empty(self.count, np.int64)
        _find_last(firsts, lengths, heap, spans, as_bytes(key), found)
        return Items.at(found)


def _raw(cells: NDArray[Any]) -> Bytes:
    return cells.reshape(-1).view(np.uint8)


@helper
def _is_key(heap: Bytes, start: int, length: int, key: Bytes) -> bool:
    if length != len(key) or not 0 <= start <= len(heap) - length:
        return False
    same = 0
    while same < length and heap[start + same] == key[same]:
        same += 1
    return same == length


@kernel
def _find_last(firsts: Ints, lengths: Ints, heap: Bytes, spans: Ints, key: Bytes, found: Ints) -> None:
    for index in range(len(found)):
        found[index] = ABSENT
        for entry in range(min(firsts[index] + lengths[index], len(spans)) - 1, firsts[index] - 1, -1):
            if _is_key(heap, spans[entry, 0], spans[entry, 1], key):
                found[index] = entry
                break
