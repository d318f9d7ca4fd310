"""Makes one Batch from chosen rows of others."""

from collections.abc import Sequence

import numpy as np

from headrace.features.batch import Batch
from headrace.kernels.columns import (
    KIND,
    LEVEL,
    PARENT,
    SPAN,
    SPLIT,
    WIDTH,
    WORD,
    cell,
    get_span,
    put_span,
)
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import copy

_PADDING = -1
_HALF_WORD = WORD // 2


def gather(parts: Sequence[tuple[Batch, Ints]]) -> Batch:
    """The rows of each part in turn. The batches share a layout, and the result keeps only its own bytes."""
    picks = [_Pick(batch, rows) for batch, rows in parts]
    counts = np.array([[len(items) for items in pick.items] for pick in picks], np.int64)
    result = Batch.blank(parts[0][0].layout, counts.sum(axis=0))
    for level in range(1, len(result.levels)):
        np.cumsum(np.concatenate([pick.lengths[level] for pick in picks]), out=result.row_splits(level)[1:])

    heap = np.empty(sum(pick.heap_bytes() for pick in picks), np.uint8)
    heap_used = 0
    for pick, firsts in zip(picks, np.cumsum(counts, axis=0) - counts, strict=True):
        source = (pick.batch.arena, pick.batch.slots, as_bytes(pick.batch.heap))
        for level, items in enumerate(pick.items):
            target = (result.arena, result.slots, heap)
            heap_used = _copy_items(target, firsts[level], heap_used, source, level, items)
    result.heap = heap.tobytes()
    return result


class _Pick:
    """The items at every level that some rows hold. A null array with a fixed size holds padding."""

    def __init__(self, batch: Batch, rows: Ints) -> None:
        self.batch = batch
        self.items = [np.array(rows, np.int64)]
        self.lengths: dict[int, Ints] = {}
        for level, array in enumerate(batch.features.levels, 1):
            splits, parents = batch.row_splits(level), self.items[batch.levels[level, PARENT]]
            firsts = splits[parents]
            written = np.where(parents == _PADDING, 0, splits[parents + 1] - firsts)
            lengths = written if array.size is None else np.full(len(parents), array.size)
            items = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
            items[np.repeat(written != lengths, lengths)] = _PADDING
            self.items.append(items)
            self.lengths[level] = lengths

    def heap_bytes(self) -> int:
        arena, slots = self.batch.arena, self.batch.slots
        return sum(_span_bytes(arena, slots, level, items) for level, items in enumerate(self.items))


@kernel
def _span_bytes(arena: Bytes, slots: Ints, level: int, items: Ints) -> int:
    total = 0
    for slot in range(len(slots)):
        if slots[slot, LEVEL] == level and slots[slot, KIND] == SPAN:
            for item in items:
                total += 0 if item == _PADDING else get_span(arena, slots, slot, item)[1]
    return total


@helper
def _copy_cells(arena: Bytes, at: int, source: Bytes, source_at: int, items: Ints, width: int) -> None:
    for index in range(len(items)):
        if items[index] != _PADDING:
            copy(arena, at + index * width, source, source_at + items[index] * width, width)


@kernel
def _copy_items(
    target: tuple[Bytes, Ints, Bytes],
    first: int,
    heap_used: int,
    source: tuple[Bytes, Ints, Bytes],
    level: int,
    items: Ints,
) -> int:
    """Copy one level's cells, and return how much of the heap is then in use."""
    arena, slots, heap = target
    source_arena, source_slots, source_heap = source
    for slot in range(len(slots)):
        if slots[slot, LEVEL] != level or slots[slot, KIND] == SPLIT:
            continue
        at, source_at = cell(slots, slot, first), cell(source_slots, slot, 0)
        if slots[slot, KIND] == SPAN:
            for index in range(len(items)):
                if items[index] != _PADDING:
                    start, length = get_span(source_arena, source_slots, slot, items[index])
                    copy(heap, heap_used, source_heap, start, length)
                    put_span(arena, slots, slot, first + index, heap_used, length)
                    heap_used += length
        # A constant width turns each copy into one instruction.
        elif slots[slot, WIDTH] == WORD:
            _copy_cells(arena, at, source_arena, source_at, items, WORD)
        elif slots[slot, WIDTH] == _HALF_WORD:
            _copy_cells(arena, at, source_arena, source_at, items, _HALF_WORD)
        else:
            _copy_cells(arena, at, source_arena, source_at, items, 1)
    return heap_used
