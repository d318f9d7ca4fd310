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
from numba.extending import intrinsic, overload

from headrace.kernels.columns import (
    COUNT,
    FLOAT32,
    FLOAT64,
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
from headrace.kernels.jit import Bytes, Ints, Reals, helper, kernel
from headrace.kernels.memory import load

Tables = tuple[Bytes, Ints, Ints]
"""A Batch's arena, slots and levels."""
Totals = tuple[Ints, Reals, Reals]
"""One column's counts, reals and elements."""

BINS = 16

# Bins are counted in the bytes of two words, which vectorizes, as counting in an array would not.
_BYTE_BITS, _BYTE_MASK = 8, 0xFF
_BLOCK = 224
"""The most whole vectors that a byte can count."""

STAGE_SIZE = 4 * _BLOCK

EXACT_AS_FLOAT = 2.0**52
"""Beyond this, an integer's minimum and maximum are in EXACT_MIN and EXACT_MAX."""

# The plan has a row for each column. One cell of the mask covers MASK_SPAN cells of the column.
SLOT, MASK_SLOT, MASK_SPAN, FIRST_ELEMENT, ELEMENTS = range(5)

# A column's counts start with its bins. CELLS counts what is null, NaN or infinite too.
CELLS, NULLS, INFINITIES, EXACT_MIN, EXACT_MAX, EXPONENT, FIRST_BIN, ORIGINS_SET = range(BINS, BINS + 8)
COUNT_COLUMNS = ORIGINS_SET + 1

MIN, MAX, SUM, SQUARES = range(4)
REAL_COLUMNS = SQUARES + 1

# Each element of a fixed shape has sums of its distance from its first value, the ORIGIN.
ORIGIN, ELEMENT_GAPS, ELEMENT_SUM, ELEMENT_SQUARES = range(4)
ELEMENT_ROWS = ELEMENT_SQUARES + 1

_NARROWEST_EXPONENT = -1022
_SIGNIFICANT_BITS = 53
_BIN_BITS = BINS.bit_length()
_HALF_WORD = WORD // 2
_WORD_BITS = WORD * _BYTE_BITS
_SMALLEST, _LARGEST = -(2**63), 2**63 - 1


@intrinsic  # type: ignore[untyped-decorator]
def _add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    """Lets the compiler vectorize one sum, where `fastmath` would also let it assume there is no NaN."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc", "contract"))

    return types.float64(types.float64, types.float64), generate


@helper
def _power_of_two(exponent: int) -> float:
    return math.ldexp(1.0, np.int32(exponent))  # type: ignore[arg-type]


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


def _item(items: int | Ints, index: int) -> int:
    """Items are given by their indexes, or by the first of some that are consecutive."""
    raise NotImplementedError


@overload(_item, inline="always")
def _compile_item(items, index):  # type: ignore[no-untyped-def]
    if isinstance(items, types.Integer):
        return lambda items, index: items + index
    return lambda items, index: items[index]


@helper
def _stage_cells(arena: Bytes, start: int, kind: int, items: int | Ints, staged: Reals) -> None:
    if kind == FLOAT32:
        for index in range(len(staged)):
            staged[index] = load(arena, start + _item(items, index) * _HALF_WORD, np.float32)
    elif kind == FLOAT64:
        for index in range(len(staged)):
            staged[index] = load(arena, start + _item(items, index) * WORD, np.float64)
    elif kind == INT64:
        for index in range(len(staged)):
            staged[index] = load(arena, start + _item(items, index) * WORD, np.int64)
    elif kind == SPAN:
        for index in range(len(staged)):
            staged[index] = load(arena, start + (2 * _item(items, index) + 1) * WORD, np.int64)
    else:
        for index in range(len(staged)):
            end = start + _item(items, index) * WORD
            staged[index] = load(arena, end, np.int64) - load(arena, end - WORD, np.int64)


@helper
def _blank_nulls(arena: Bytes, mask_start: int, span: int, items: int | Ints, staged: Reals) -> int:
    nulls = 0
    cell, cell_end = 0, 0
    for index in range(len(staged)):
        item = _item(items, index)
        if span == 1:
            cell = item
        elif item >= cell_end:  # Only consecutive items share a cell of the mask.
            cell = item // span
            cell_end = (cell + 1) * span
        null = load(arena, mask_start + cell, np.uint8) == 0
        staged[index] = np.nan if null else staged[index]
        nulls += null
    return nulls


@helper
def _note_exact_range(arena: Bytes, start: int, items: int | Ints, staged: Reals, counts: Ints) -> None:
    """Float64 would round a 64-bit id."""
    low, high = counts[EXACT_MIN], counts[EXACT_MAX]
    for index in range(len(staged)):
        value, null = load(arena, start + _item(items, index) * WORD, np.int64), math.isnan(staged[index])
        low, high = min(low, _LARGEST if null else value), max(high, _SMALLEST if null else value)
    counts[EXACT_MIN], counts[EXACT_MAX] = low, high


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
def _add_block(block: Reals, scale: float, counts: Ints, reals: Reals) -> int:
    """Return how many values were finite."""
    first = float(counts[FIRST_BIN])
    total = squares = 0.0
    lower = upper = finite = 0
    for index in range(len(block)):
        scaled = block[index] * scale
        position = 0.0 if math.isnan(scaled) else scaled - first
        total = _add_in_any_order(total, position)
        squares = _add_in_any_order(squares, position * position)
        bin_index = np.floor(scaled) - first
        one: Any = 1 << (np.int32(0.0 if math.isnan(scaled) else bin_index) * _BYTE_BITS & _WORD_BITS - 1)
        lower += one if bin_index < WORD else 0
        upper += one if bin_index >= WORD else 0
    reals[SUM] += total
    reals[SQUARES] += squares
    for index in range(BINS):
        count = ((lower if index < WORD else upper) >> (index % WORD * _BYTE_BITS)) & _BYTE_MASK
        counts[index] += count
        finite += count
    return finite


@helper
def _note_gaps_and_origins(values: Reals, origins: Reals, gaps: Reals) -> int:
    """Return how many origins were set."""
    newly_set = 0
    for index in range(len(values)):
        unset, gap = math.isnan(origins[index]), math.isnan(values[index])
        origins[index] = values[index] if unset else origins[index]
        gaps[index] += gap
        newly_set += unset & ~gap
    return newly_set


@helper
def _add_distances(values: Reals, origins: Reals, sums: Reals, squares: Reals) -> None:
    for index in range(len(values)):
        distance = values[index] - origins[index]
        distance = 0.0 if math.isnan(distance) else distance
        sums[index] += distance
        squares[index] += distance * distance


@helper
def _add_elements(staged: Reals, has_gaps: bool, plan: Ints, counts: Ints, elements: Reals) -> None:
    done, element = 0, counts[CELLS] % plan[ELEMENTS]
    while done < len(staged):
        values, at = staged[done : done + plan[ELEMENTS] - element], plan[FIRST_ELEMENT] + element
        origins = elements[ORIGIN, at:]
        if has_gaps or counts[ORIGINS_SET] < plan[ELEMENTS]:
            counts[ORIGINS_SET] += _note_gaps_and_origins(values, origins, elements[ELEMENT_GAPS, at:])
        _add_distances(values, origins, elements[ELEMENT_SUM, at:], elements[ELEMENT_SQUARES, at:])
        done, element = done + len(values), 0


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
    end = index + 1
    while end < len(rows) and rows[end] == rows[end - 1] + 1:
        end += 1
    return end


@helper
def _stage(tables: Tables, plan: Ints, items: int | Ints, staged: Reals, counts: Ints) -> None:
    arena, slots, _ = tables
    start, kind = slots[plan[SLOT], START], slots[plan[SLOT], KIND]
    _stage_cells(arena, start, kind, items, staged)
    if plan[MASK_SLOT] != NO_SLOT:
        counts[NULLS] += _blank_nulls(arena, slots[plan[MASK_SLOT], START], plan[MASK_SPAN], items, staged)
    if kind == INT64 and _any_outside(staged, -EXACT_AS_FLOAT, EXACT_AS_FLOAT):
        _note_exact_range(arena, start, items, staged, counts)


@helper
def _add_staged(staged: Reals, whole: bool, plan: Ints, totals: Totals, spare: Ints) -> None:
    counts, reals, elements = totals
    if _any_outside(staged, reals[MIN], reals[MAX]):
        _widen_range(staged, counts, reals)
        if reals[MIN] <= reals[MAX]:
            exponent, first, _ = bin_grid(reals[MIN], reals[MAX], whole)
            _move_to_grid(counts, reals, exponent, first, spare)
    scale, finite = _power_of_two(-counts[EXPONENT]), 0
    for start in range(0, len(staged), _BLOCK):
        finite += _add_block(staged[start : start + _BLOCK], scale, counts, reals)
    if plan[ELEMENTS]:
        _add_elements(staged, finite < len(staged), plan, counts, elements)
    counts[CELLS] += len(staged)


@kernel
def add_rows(tables: Tables, plans: Ints, rows: Ints, all_totals: Totals, stage: Reals, spare: Ints) -> bool:
    """Return False, having added nothing, if some row is not in the batch."""
    for row in rows:
        if not 0 <= row < tables[2][ROWS, COUNT]:
            return False
    for column in range(len(plans)):
        plan, counts = plans[column], all_totals[0][column]
        totals = (counts, all_totals[1][column], all_totals[2])
        kind, level = tables[1][plan[SLOT], KIND], tables[1][plan[SLOT], LEVEL]
        taken = item = end = filled = 0
        while taken < len(rows) or item < end:
            if level == ROWS:
                filled = min(len(rows) - taken, STAGE_SIZE)
                _stage(tables, plan, rows[taken:], stage[:filled], counts)
                taken += filled
            else:
                if item == end:  # Consecutive rows hold consecutive items.
                    item = _first_descendant(tables, level, rows[taken])
                    taken = _end_of_run(rows, taken)
                    end = _first_descendant(tables, level, rows[taken - 1] + 1)
                size = min(end - item, STAGE_SIZE - filled)
                _stage(tables, plan, item, stage[filled : filled + size], counts)
                item, filled = item + size, filled + size
            if filled == STAGE_SIZE or (taken == len(rows) and item == end):
                _add_staged(stage[:filled], kind != FLOAT32 and kind != FLOAT64, plan, totals, spare)
                filled = 0
    return True
