"""Room for a decoding kernel to write a Batch whose size it cannot know beforehand."""

import numpy as np

from headrace.features.batch import Batch
from headrace.features.layout import Layout
from headrace.kernels.columns import CAPACITY, COUNT, ITEM_BYTES, LEVEL, ROWS, START, WIDTH
from headrace.kernels.jit import Bytes, Ints, kernel
from headrace.kernels.memory import copy

_GROWTH = 2
_HEADROOM = 1.125
_SPARE_ITEMS = 16
_MOST_GUESSED_BYTES = 2**28


class BatchBuilder:
    """A kernel that runs out of CAPACITY rolls its message back, and is called again after `grow`."""

    def __init__(self, layout: Layout, capacities: Ints) -> None:
        self._layout = layout
        self.arena, self.slots, self.levels = layout.allocate(capacities)
        self._grown_at_row = -1

    def grow(self, level: int, needed_items: int) -> None:
        """Other levels grow along with it, or a schema of many arrays would start again once for each."""
        capacities = np.maximum(self.levels[:, CAPACITY], _GROWTH * self.levels[:, COUNT])
        if self._grown_at_row == self.levels[ROWS, COUNT]:
            # One message has outgrown two arrays. It was rolled back, so the counts say nothing of the rest.
            affordable = _MOST_GUESSED_BYTES // max(1, self.levels[1:, ITEM_BYTES].sum())
            capacities = np.maximum(capacities, min(_GROWTH * needed_items, affordable))
        self._grown_at_row = self.levels[ROWS, COUNT]
        capacities[ROWS] = self.levels[ROWS, CAPACITY]
        capacities[level] = max(needed_items, _GROWTH * self.levels[level, CAPACITY])
        arena, slots, levels = self._layout.allocate(capacities)
        levels[:, COUNT] = self.levels[:, COUNT]
        _copy_slots(arena, slots, self.arena, self.slots, levels)
        self.arena, self.slots, self.levels = arena, slots, levels

    def finish(self, heap: bytes) -> Batch:
        batch = Batch(self._layout, self.arena, self.slots, self.levels, heap)
        for level in range(1, len(self.levels)):
            lengths = batch.row_splits(level)
            np.cumsum(lengths, out=lengths)
        return batch


class SizeGuess:
    """Expects each level to hold as many items per byte of input as it did last time."""

    def __init__(self, layout: Layout) -> None:
        self._items_per_byte = np.zeros(len(layout.levels))

    def capacities(self, rows: int, input_bytes: int) -> Ints:
        capacities = (self._items_per_byte * input_bytes * _HEADROOM).astype(np.int64) + _SPARE_ITEMS
        capacities[ROWS] = rows
        return capacities

    def learn(self, batch: Batch, input_bytes: int) -> None:
        # Capped, so that one message of a million empty items does not set the size of every later batch.
        self._items_per_byte = np.minimum(batch.levels[:, COUNT] / max(input_bytes, 1), 1)


@kernel
def _copy_slots(arena: Bytes, slots: Ints, old_arena: Bytes, old_slots: Ints, levels: Ints) -> None:
    for slot in range(len(slots)):
        size = levels[slots[slot, LEVEL], COUNT] * slots[slot, WIDTH]
        copy(arena, slots[slot, START], old_arena, old_slots[slot, START], size)
