"""How kernels find their way around a Batch.

A Batch is one zeroed byte arena, described by two tables. A *level* is the rows (level 0) or the items of
one array. A *slot* is a column of equal cells, one for each item of its level: a feature's values, or the
row splits of an array within that level. Since the arena starts as zeros, a null needs no writing.
"""

import numpy as np

from headrace.kernels.jit import Bytes, Ints, helper
from headrace.kernels.memory import clear, load, store

# Columns of the slot table.
START, KIND, LEVEL, WIDTH = range(4)
SLOT_COLUMNS = 4

# Columns of the level table. MARK is what COUNT was before the current message.
COUNT, CAPACITY, PARENT, SPLITS_SLOT, ITEM_BYTES, MARK = range(6)
LEVEL_COLUMNS = 6

# Kinds of cell. A SPAN is the start and length of some bytes in the heap. A SPLIT is an array's length
# while decoding and its end afterwards; the cell before a slot's first is always zero.
BOOL, INT32, INT64, FLOAT32, FLOAT64, SPAN, SPLIT = range(7)
WORD = 8
CELL_BYTES = (1, 4, WORD, 4, WORD, 2 * WORD, WORD)

ROWS = 0
NO_SLOT = -1


@helper
def cell(slots: Ints, slot: int, item: int) -> int:
    """The position in the arena of one item's cell."""
    position: int = slots[slot, START] + item * slots[slot, WIDTH]
    return position


@helper
def put_real(arena: Bytes, slots: Ints, slot: int, item: int, value: float) -> None:
    if slots[slot, KIND] == FLOAT32:
        store(arena, cell(slots, slot, item), np.float32(value))
    else:
        store(arena, cell(slots, slot, item), np.float64(value))


@helper
def put_integer(arena: Bytes, slots: Ints, slot: int, item: int, value: int) -> None:
    kind = slots[slot, KIND]
    if kind == INT64:
        store(arena, cell(slots, slot, item), np.int64(value))
    elif kind == BOOL:
        store(arena, cell(slots, slot, item), np.uint8(value))
    elif kind == INT32:
        store(arena, cell(slots, slot, item), np.int32(value))
    else:
        put_real(arena, slots, slot, item, float(value))


@helper
def put_span(arena: Bytes, slots: Ints, slot: int, item: int, start: int, length: int) -> None:
    store(arena, cell(slots, slot, item), np.int64(start))
    store(arena, cell(slots, slot, item) + WORD, np.int64(length))


@helper
def get_span(arena: Bytes, slots: Ints, slot: int, item: int) -> tuple[int, int]:
    """Return (start, length)."""
    position = cell(slots, slot, item)
    return load(arena, position, np.int64), load(arena, position + WORD, np.int64)


@helper
def first_item(arena: Bytes, slots: Ints, levels: Ints, level: int, parent_item: int) -> int:
    """In a finished Batch, where the array that belongs to `parent_item` starts."""
    first: int = load(arena, cell(slots, levels[level, SPLITS_SLOT], parent_item - 1), np.int64)
    return first


@helper
def add_items(arena: Bytes, slots: Ints, levels: Ints, level: int, parent_item: int, count: int) -> int:
    """Lengthen an array, and return the index of its first new item. The caller has checked CAPACITY."""
    length_at = cell(slots, levels[level, SPLITS_SLOT], parent_item)
    store(arena, length_at, np.int64(load(arena, length_at, np.int64) + count))
    first: int = levels[level, COUNT]
    levels[level, COUNT] = first + count
    return first


@helper
def mark(levels: Ints) -> None:
    for level in range(len(levels)):
        levels[level, MARK] = levels[level, COUNT]


@helper
def roll_back(arena: Bytes, slots: Ints, levels: Ints) -> None:
    """Undo all that was written since `mark`."""
    for slot in range(len(slots)):
        level = slots[slot, LEVEL]
        written = levels[level, COUNT] - levels[level, MARK]
        clear(arena, cell(slots, slot, levels[level, MARK]), written * slots[slot, WIDTH])
    for level in range(len(levels)):
        levels[level, COUNT] = levels[level, MARK]
