"""Makes one Batch from chosen rows of others, or from their columns."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType
from headrace.kernels.columns import (
    COUNT,
    KIND,
    LEVEL,
    PARENT,
    ROWS,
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

_Columns = tuple[Bytes, Ints]
"""A batch's arena and slots."""

_PADDING = -1
_HALF_WORD, _SPAN_BYTES = WORD // 2, WORD * 2


class _Runs(NamedTuple):
    firsts: Ints
    lengths: Ints
    is_written: NDArray[np.bool_]
    """False for a run that is padding."""


def gather(parts: Sequence[tuple[Batch, Ints]]) -> Batch:
    """The rows of each part in turn. The batches share a layout, and the result keeps only its own bytes."""
    picks = [_Pick(batch, rows) for batch, rows in parts]
    result = _copy_cells(picks)
    heap = np.empty(sum(_span_bytes(*pick.place_in(result)) for pick in picks), np.uint8)
    heap_used = 0
    for pick in picks:
        heap_used = _copy_bytes(heap, heap_used, as_bytes(pick.batch.heap), *pick.place_in(result))
    result.heap = heap.tobytes()
    return result


def reorder(batch: Batch, rows: Ints) -> Batch:
    """As `gather` of one part, but quicker, since the result shares the batch's bytes."""
    result = _copy_cells([_Pick(batch, rows)])
    result.heap = batch.heap
    return result


def null_rows(layout: Layout, count: int) -> Batch:
    """Zeros, with false masks and with arrays that are empty or padded."""
    one = Batch.blank(layout, np.array([1] + [0] * len(layout.features.levels)))
    return gather([(one, np.zeros(count, np.int64))])


def join_columns(layout: Layout, parts: Sequence[Batch]) -> Batch:
    """Between them the parts have each feature of the layout once, and perhaps others.

    The first has the result's rows. Another's rows may stand for the items of an array.
    """
    arrays = {
        each.name: (part, level) for part in parts for level, each in enumerate(part.features.levels, 1)
    }
    sources = [(parts[0], ROWS), *(arrays[each.name] for each in layout.features.levels)]
    result = Batch.blank(layout, np.array([part.levels[level, COUNT] for part, level in sources]))
    for level, (part, source_level) in enumerate(sources[1:], 1):
        result.row_splits(level)[:] = part.row_splits(source_level)
    for part in parts:
        for feature in (each for each in part.features if each.name in layout.features):
            cells = result.cells(feature.name)
            cells[:] = part.cells(feature.name)
            if feature.dtype == DType.BYTES:
                cells[:, 0] += len(result.heap)
        result.heap += part.heap
    return result


class _Pick:
    """The items that some rows hold. Below the rows they are *runs*, one for each item of the level above.

    A null array with a fixed size gets padding, for which nothing is copied.
    """

    def __init__(self, batch: Batch, rows: Ints) -> None:
        self.batch, self.rows = batch, np.array(rows, np.int64)
        self.runs: dict[int, _Runs] = {}
        for level, array in enumerate(batch.features.levels, 1):
            splits, parents = batch.row_splits(level), self._items(batch.levels[level, PARENT])
            firsts = splits[parents]
            written = np.where(parents == _PADDING, 0, splits[parents + 1] - firsts)
            lengths = written if array.size is None else np.full(len(parents), array.size)
            self.runs[level] = _Runs(firsts, lengths, written == lengths)
        self.counts = np.array([len(rows), *(runs.lengths.sum() for runs in self.runs.values())], np.int64)
        self.firsts = np.zeros_like(self.counts)
        """Where its items start in the result, at each level."""

    def place_in(self, result: Batch) -> tuple[Bytes, Ints, Ints, Ints]:
        return result.arena, result.slots, self.firsts, self.counts

    def _items(self, level: int) -> Ints:
        if level == ROWS:
            return self.rows
        firsts, lengths, is_written = self.runs[level]
        items = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        return np.where(np.repeat(is_written, lengths), items, _PADDING)


def _copy_cells(picks: Sequence[_Pick]) -> Batch:
    """The result has no heap, and its spans are still those of each pick's own."""
    for earlier, pick in pairwise(picks):
        pick.firsts = earlier.firsts + earlier.counts
    result = Batch.blank(picks[0].batch.layout, picks[-1].firsts + picks[-1].counts)
    for level in range(1, len(result.levels)):
        lengths = np.concatenate([pick.runs[level].lengths for pick in picks])
        np.cumsum(lengths, out=result.row_splits(level)[1:])
    for pick in picks:
        target, source = (result.arena, result.slots), (pick.batch.arena, pick.batch.slots)
        _copy_rows(target, pick.firsts[ROWS], source, pick.rows)
        for level, runs in pick.runs.items():
            _copy_runs(target, pick.firsts[level], source, level, runs)
    return result


@helper
def _are_adjacent(rows: Ints) -> bool:
    for index in range(1, len(rows)):
        if rows[index] != rows[0] + index:
            return False
    return len(rows) > 0


@helper
def _copy_each(arena: Bytes, at: int, source: Bytes, source_at: int, rows: Ints, width: int) -> None:
    for index in range(len(rows)):
        copy(arena, at + index * width, source, source_at + rows[index] * width, width)


@kernel
def _copy_rows(target: _Columns, first: int, source: _Columns, rows: Ints) -> None:
    (arena, slots), (source_arena, source_slots) = target, source
    are_adjacent = _are_adjacent(rows)
    for slot in range(len(slots)):
        if slots[slot, LEVEL] != ROWS or slots[slot, KIND] == SPLIT:
            continue
        at, source_at, width = cell(slots, slot, first), cell(source_slots, slot, 0), slots[slot, WIDTH]
        if are_adjacent:
            copy(arena, at, source_arena, source_at + rows[0] * width, len(rows) * width)
        # A constant width turns each copy into one instruction.
        elif width == _SPAN_BYTES:
            _copy_each(arena, at, source_arena, source_at, rows, _SPAN_BYTES)
        elif width == WORD:
            _copy_each(arena, at, source_arena, source_at, rows, WORD)
        elif width == _HALF_WORD:
            _copy_each(arena, at, source_arena, source_at, rows, _HALF_WORD)
        else:
            _copy_each(arena, at, source_arena, source_at, rows, 1)


@kernel
def _copy_runs(target: _Columns, first: int, source: _Columns, level: int, runs: _Runs) -> None:
    (arena, slots), (source_arena, source_slots) = target, source
    firsts, lengths, is_written = runs
    for slot in range(len(slots)):
        if slots[slot, LEVEL] != level or slots[slot, KIND] == SPLIT:
            continue
        at = cell(slots, slot, first)
        for run in range(len(firsts)):
            size = lengths[run] * slots[slot, WIDTH]
            if is_written[run]:
                copy(arena, at, source_arena, cell(source_slots, slot, firsts[run]), size)
            at += size


@kernel
def _span_bytes(arena: Bytes, slots: Ints, firsts: Ints, counts: Ints) -> int:
    total = 0
    for slot in range(len(slots)):
        if slots[slot, KIND] == SPAN:
            level = slots[slot, LEVEL]
            for item in range(firsts[level], firsts[level] + counts[level]):
                total += get_span(arena, slots, slot, item)[1]
    return total


@kernel
def _copy_bytes(
    heap: Bytes, heap_used: int, source_heap: Bytes, arena: Bytes, slots: Ints, firsts: Ints, counts: Ints
) -> int:
    """Move these items' spans to the new heap, and return how much of it is then in use."""
    for slot in range(len(slots)):
        if slots[slot, KIND] == SPAN:
            level = slots[slot, LEVEL]
            for item in range(firsts[level], firsts[level] + counts[level]):
                start, length = get_span(arena, slots, slot, item)
                copy(heap, heap_used, source_heap, start, length)
                put_span(arena, slots, slot, item, heap_used, length)
                heap_used += length
    return heap_used
