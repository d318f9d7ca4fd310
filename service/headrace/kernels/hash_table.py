"""A hash table for kernels, from keys to positive numbers. Emptying it takes no time.

A key is (group, first, length): some bytes of the input, or with length 0 the number `first` itself.
"""

import secrets

import numpy as np

from headrace.kernels.jit import Bytes, Ints, helper
from headrace.kernels.memory import load
from headrace.kernels.varint import shift_right

Key = tuple[int, int, int]

ABSENT = 0

# The last row is a header. A row from another generation is free.
_GENERATION, _HASH, _GROUP, _FIRST, _LENGTH, _VALUE = range(6)
_SEED, _USED = _HASH, _VALUE
_COLUMNS = 6

_MULTIPLIER = 0x2545F4914F6CDD1D
_HALF_BITS = 32


def new_table(rows: int) -> Ints:
    """`rows` is a power of two. The seed keeps a producer from choosing keys that collide."""
    table = np.zeros((rows + 1, _COLUMNS), np.int64)
    table[-1, _SEED] = secrets.randbits(2 * _HALF_BITS - 1)
    return table


@helper
def empty(table: Ints) -> None:
    """Call it before first use, too."""
    table[-1, _GENERATION] += 1
    table[-1, _USED] = 0


@helper
def is_crowded(table: Ints) -> bool:
    """Whether half of the rows are in use. Callers stop there, since a full table is searched for ever."""
    return bool(2 * table[-1, _USED] >= len(table))


@helper
def _mix(state: int, value: int) -> int:
    state = (state ^ value) * _MULTIPLIER
    return state ^ shift_right(state, _HALF_BITS)


@helper
def _holds(table: Ints, row: int, data: Bytes, key: Key) -> bool:
    group, first, length = key
    if table[row, _GROUP] != group or table[row, _LENGTH] != length:
        return False
    for index in range(length):
        if load(data, first + index, np.uint8) != load(data, table[row, _FIRST] + index, np.uint8):
            return False
    return bool(length > 0 or table[row, _FIRST] == first)


@helper
def _find(table: Ints, data: Bytes, key: Key) -> tuple[int, int]:
    """Return (the key's row or a free one, its hash)."""
    group, first, length = key
    hashed = _mix(_mix(table[-1, _SEED], group), length if length else first)
    for pos in range(first, first + length):
        hashed = _mix(hashed, load(data, pos, np.uint8))
    last_row = len(table) - 2
    row = _mix(hashed, 0) & last_row
    while table[row, _GENERATION] == table[-1, _GENERATION]:
        if table[row, _HASH] == hashed and _holds(table, row, data, key):
            break
        row = (row + 1) & last_row
    return row, hashed


@helper
def get(table: Ints, data: Bytes, key: Key) -> int:
    row = _find(table, data, key)[0]
    return int(table[row, _VALUE]) if table[row, _GENERATION] == table[-1, _GENERATION] else ABSENT


@helper
def put(table: Ints, data: Bytes, key: Key, value: int) -> int:
    """Return the value that it replaces."""
    row, hashed = _find(table, data, key)
    replaced: int = table[row, _VALUE]
    if table[row, _GENERATION] != table[-1, _GENERATION]:
        replaced = ABSENT
        table[-1, _USED] += 1
    table[row, _GENERATION], table[row, _HASH], table[row, _VALUE] = table[-1, _GENERATION], hashed, value
    table[row, _GROUP], table[row, _FIRST], table[row, _LENGTH] = key
    return replaced
