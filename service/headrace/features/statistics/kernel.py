"""Adds rows of a Batch to running totals.

A *column* is a feature's values, or the lengths of its bytes or of an array. Its cells are first staged as
float64, with NaN for a null, so that every later loop is one that the compiler can vectorize.

A histogram's bins are a power of two wide and start at multiples of that width. The width is the least
that covers the values with BINS bins. So it follows from the minimum and maximum alone, and a wider
histogram takes in a narrower one exactly.

Sums are of positions in the histogram, which lie in [0, BINS). They cannot overflow, and lose nothing to a
large mean.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.kernels.columns import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    KIND,
    LEVEL,
    NO_SLOT,
    PARENT,
    ROWS,
    SPAN,
    START,
    WORD,
    first_item,
)
from headrace.kernels.jit import Bytes, Ints, helper, kernel
from headrace.kernels.memory import load

Reals = NDArray[np.float64]
Tables = tuple[Bytes, Ints, Ints]
"""A Batch's arena, slots and levels."""
Totals = tuple[Ints, Reals, Reals]
"""One column's counts, reals and elements."""
Scratch = tuple[Reals, NDArray[np.uint32], Ints]
"""Staged values, their bins, and counts in lanes."""

BINS = 16
STAGE_SIZE = 1024
LANES = 4

# The plan has a row for each column. One cell of the mask covers MASK_SPAN cells of the column.
SLOT, MASK_SLOT, MASK_SPAN, FIRST_ELEMENT, ELEMENTS = range(5)

# A column's counts start with its bins. Cells that are null, NaN or infinite are UNBINNED.
UNBINNED, NULLS, INFINITIES, EXACT_MIN, EXACT_MAX, EXPONENT, FIRST_BIN, NEXT_ELEMENT = range(BINS, BINS + 8)
COUNT_COLUMNS = NEXT_ELEMENT + 1

MIN, MAX, SUM, SQUARES = range(4)
REAL_COLUMNS = SQUARES + 1

# Each element of a fixed shape has sums of its distance from its first value, the ORIGIN.
ORIGIN, ELEMENT_COUNT, ELEMENT_SUM, ELEMENT_SQUARES = range(4)
ELEMENT_ROWS = ELEMENT_SQUARES + 1

_NARROWEST_EXPONENT = -1022
_SIGNIFICANT_BITS = 53
_BIN_BITS = BINS.bit_length()
_HALF_WORD = WORD // 2


@intrinsic  # type: ignore[untyped-decorator]
def _add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    """Lets the compiler vectorize one sum, where `fastmath` would also let it assume there is no NaN."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc", "contract"))

    return types.float64(types.float64, types.float64), generate


@helper
def _power_of_two(exponent: int) -> float:
    return math.ldexp(1.0, np.int32(exponent))


@helper
def _bin_of(value: float, exponent: int) -> int:
    return math.floor(value * _power_of_two(-exponent))


@kernel
def bin_grid(low: float, high: float, whole: bool) -> tuple[int, int, int]:
    """Return (exponent, first, last): the bins are 2**exponent wide, and bin i starts at i times that."""
    magnitude = max(abs(low), abs(high))
    exponent = 0 if whole else _NARROWEST_EXPONENT
    if magnitude:
        exponent = max(exponent, math.frexp(magnitude)[1] - _SIGNIFICANT_BITS)
    half_range = high / 2 - low / 2
    if half_range:
        exponent = max(exponent, math.frexp(half_range)[1] - _BIN_BITS)
    while _bin_of(high, exponent) - _bin_of(low, exponent) >= BINS:
        exponent += 1
    return exponent, _bin_of(low, exponent), _bin_of(high, exponent)


@helper
def _stage_cells(arena: Bytes, start: int, kind: int, items: Any, staged: Reals) -> None:
    if kind == FLOAT32:
        for index, item in enumerate(items):
            staged[index] = load(arena, start + item * _HALF_WORD, np.float32)
    elif kind == FLOAT64:
        for index, item in enumerate(items):
            staged[index] = load(arena, start + item * WORD, np.float64)
    elif kind == INT64:
        for index, item in enumerate(items):
            staged[index] = load(arena, start + item * WORD, np.int64)
    else:
        for index, item in enumerate(items):
            staged[index] = _small_integer(arena, start, kind, item)


@helper
def _small_integer(arena: Bytes, start: int, kind: int, item: int) -> Any:
    if kind == SPAN:
        return load(arena, start + (2 * item + 1) * WORD, np.int64)
    if kind == INT32:
        return load(arena, start + item * _HALF_WORD, np.int32)
    if kind == BOOL:
        return load(arena, start + item, np.uint8)
    return load(arena, start + item * WORD, np.int64) - load(arena, start + (item - 1) * WORD, np.int64)


@helper
def _blank_nulls(arena: Bytes, mask_start: int, span: int, items: Any, staged: Reals) -> int:
    nulls = 0
    for index, item in enumerate(items):
        null = load(arena, mask_start + (item if span == 1 else item // span), np.uint8) == 0
        staged[index] = np.nan if null else staged[index]
        nulls += null
    return nulls


@helper
def _note_exact_range(arena: Bytes, start: int, items: Any, staged: Reals, counts: Ints) -> None:
    """Float64 would round a 64-bit id."""
    low, high = counts[EXACT_MIN], counts[EXACT_MAX]
    for index, item in enumerate(items):
        if not math.isnan(staged[index]):
            value = load(arena, start + item * WORD, np.int64)
            low, high = min(low, value), max(high, value)
    counts[EXACT_MIN], counts[EXACT_MAX] = low, high


@helper
def _stage(tables: Tables, plan: Ints, items: Any, staged: Reals, counts: Ints) -> None:
    """`items` is an array of indexes, or a range."""
    arena, slots, _ = tables
    start, kind = slots[plan[SLOT], START], slots[plan[SLOT], KIND]
    _stage_cells(arena, start, kind, items, staged)
    if plan[MASK_SLOT] != NO_SLOT:
        counts[NULLS] += _blank_nulls(arena, slots[plan[MASK_SLOT], START], plan[MASK_SPAN], items, staged)
    if kind == INT64:
        _note_exact_range(arena, start, items, staged, counts)


@helper
def _any_outside(staged: Reals, low: float, high: float) -> bool:
    outside = 0
    for index in range(len(staged)):
        outside += (staged[index] < low) | (staged[index] > high)
    return outside > 0


@helper
def _widen_range(staged: Reals, counts: Ints, reals: Reals) -> None:
    low, high = reals[MIN], reals[MAX]
    for index in range(len(staged)):
        value = staged[index]
        if math.isinf(value):
            counts[INFINITIES] += 1
            staged[index] = np.nan
        else:
            low, high = value if value < low else low, value if value > high else high
    reals[MIN], reals[MAX] = low, high


@helper
def _move_to_grid(counts: Ints, reals: Reals, exponent: int, first: int, spare: Ints) -> None:
    doublings = max(exponent - counts[EXPONENT], 0)
    binned = 0
    for index in range(BINS):
        spare[index], counts[index] = counts[index], 0
    for index in range(BINS):
        moved = ((counts[FIRST_BIN] + index) >> min(doublings, _SIGNIFICANT_BITS + 1)) - first
        counts[min(max(moved, 0), BINS - 1)] += spare[index]
        binned += spare[index]
    ratio = _power_of_two(-doublings)
    shift = counts[FIRST_BIN] * ratio - first
    reals[SQUARES] = ratio * ratio * reals[SQUARES] + 2 * ratio * shift * reals[SUM] + binned * shift * shift
    reals[SUM] = ratio * reals[SUM] + binned * shift
    counts[EXPONENT], counts[FIRST_BIN] = exponent, first


@helper
def _add_positions(staged: Reals, counts: Ints, reals: Reals, bins: NDArray[np.uint32]) -> None:
    scale, first = _power_of_two(-counts[EXPONENT]), float(counts[FIRST_BIN])
    total = squares = 0.0
    for index in range(len(staged)):
        scaled = staged[index] * scale
        missing = math.isnan(scaled)
        position = 0.0 if missing else scaled - first
        total = _add_in_any_order(total, position)
        squares = _add_in_any_order(squares, position * position)
        bins[index] = np.int32(UNBINNED if missing else np.floor(scaled) - first)
    reals[SUM] += total
    reals[SQUARES] += squares


@helper
def _count_bins(bins: NDArray[np.uint32], counts: Ints, lanes: Ints) -> None:
    """Neighbours count in different lanes, or a run of equal values would wait on one counter."""
    for lane in range(LANES):
        for index in range(UNBINNED + 1):
            lanes[lane, index] = 0
    for group in range(len(bins) // LANES):
        for lane in range(LANES):
            lanes[lane, bins[np.uint64(group * LANES + lane)]] += 1
    for index in range(len(bins) - len(bins) % LANES, len(bins)):
        counts[bins[index]] += 1
    for lane in range(LANES):
        for index in range(UNBINNED + 1):
            counts[index] += lanes[lane, index]


@helper
def _add_element_run(values: Reals, elements: Reals, first: int) -> None:
    origins, counts = elements[ORIGIN][first:], elements[ELEMENT_COUNT][first:]
    sums, squares = elements[ELEMENT_SUM][first:], elements[ELEMENT_SQUARES][first:]
    for index in range(len(values)):
        value = values[index]
        origin = origins[index] = value if math.isnan(origins[index]) else origins[index]
        distance = 0.0 if math.isnan(value) else value - origin
        counts[index] += 0.0 if math.isnan(value) else 1.0
        sums[index] += distance
        squares[index] += distance * distance


@helper
def _add_elements(staged: Reals, plan: Ints, counts: Ints, elements: Reals) -> None:
    done = 0
    while done < len(staged):
        element = counts[NEXT_ELEMENT]
        run = min(plan[ELEMENTS] - element, len(staged) - done)
        _add_element_run(staged[done : done + run], elements, plan[FIRST_ELEMENT] + element)
        counts[NEXT_ELEMENT] = 0 if element + run == plan[ELEMENTS] else element + run
        done += run


@kernel
def _add_staged(size: int, whole: bool, plan: Ints, totals: Totals, scratch: Scratch) -> None:
    counts, reals, elements = totals
    staged, bins, lanes = scratch[0][:size], scratch[1][:size], scratch[2]
    if _any_outside(staged, reals[MIN], reals[MAX]):
        _widen_range(staged, counts, reals)
        if reals[MIN] <= reals[MAX]:
            exponent, first, _ = bin_grid(reals[MIN], reals[MAX], whole)
            _move_to_grid(counts, reals, exponent, first, lanes[0])
    _add_positions(staged, counts, reals, bins)
    _count_bins(bins, counts, lanes)
    if plan[ELEMENTS]:
        _add_elements(staged, plan, counts, elements)


@helper
def _first_descendant(tables: Tables, level: int, row: int) -> int:
    """The first item of a level that belongs to this row or a later one."""
    arena, slots, levels = tables
    item, reached = row, ROWS
    while reached != level:
        child = level
        while levels[child, PARENT] != reached:
            child = levels[child, PARENT]
        item, reached = first_item(arena, slots, levels, child, item), child
    return item


@helper
def _end_of_run(rows: Ints, index: int) -> int:
    index += 1
    while index < len(rows) and rows[index] == rows[index - 1] + 1:
        index += 1
    return index


@helper
def _add_items(tables: Tables, plan: Ints, rows: Ints, whole: bool, totals: Totals, scratch: Scratch) -> None:
    """Consecutive rows hold consecutive items."""
    level = tables[1][plan[SLOT], LEVEL]
    index = filled = 0
    while index < len(rows):
        item = _first_descendant(tables, level, rows[index])
        index = _end_of_run(rows, index)
        end = _first_descendant(tables, level, rows[index - 1] + 1)
        while item < end:
            size = min(end - item, STAGE_SIZE - filled)
            _stage(tables, plan, range(item, item + size), scratch[0][filled:], totals[0])
            item, filled = item + size, filled + size
            if filled == STAGE_SIZE:
                _add_staged(filled, whole, plan, totals, scratch)
                filled = 0
    _add_staged(filled, whole, plan, totals, scratch)


@kernel
def add_rows(tables: Tables, plans: Ints, rows: Ints, all_totals: Totals, scratch: Scratch) -> None:
    """The caller has checked that the rows are in the batch."""
    slots = tables[1]
    for column in range(len(plans)):
        plan, totals = plans[column], (all_totals[0][column], all_totals[1][column], all_totals[2])
        whole = slots[plan[SLOT], KIND] != FLOAT32 and slots[plan[SLOT], KIND] != FLOAT64
        if slots[plan[SLOT], LEVEL] != ROWS:
            _add_items(tables, plan, rows, whole, totals, scratch)
            continue
        for first in range(0, len(rows), STAGE_SIZE):
            some = rows[first : first + STAGE_SIZE]
            _stage(tables, plan, some, scratch[0], totals[0])
            _add_staged(len(some), whole, plan, totals, scratch)
