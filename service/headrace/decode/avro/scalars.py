"""Reads a run of scalar fields, nullable or not, in one tight loop.

It stops at anything unusual, such as a fault or a number of nine bytes, and leaves that to the plan's own
instruction. A table has a row for each instruction, with all that the loop needs to know of it.
"""

import numpy as np

from headrace.kernels.columns import FLOAT32, FLOAT64, KIND, NO_SLOT, START, WIDTH, WORD
from headrace.kernels.jit import Bytes, Ints, helper
from headrace.kernels.memory import load, store
from headrace.kernels.varint import MORE, PAYLOAD, unzigzag, varint_in_word

SCALAR_COLUMNS = 6
_FORM, _CELLS, _CELL_BYTES, _CELL_BITS, _NULL_BYTE, _MASKS = range(SCALAR_COLUMNS)

NOT_SCALAR, FORM_FLOAT, FORM_DOUBLE, _NARROWED_DOUBLE, FORM_BOOLEAN, FORM_INT, FORM_LONG, FORM_BYTES = range(
    8
)
_PLAIN_FLOAT = -1
"""One that is wanted and never null, which is the commonest field of all."""

OPTIONAL_STEP = 2
"""A nullable scalar is two instructions."""

_SECOND_BRANCH = 2  # A union's index 1, as Avro writes it.
_NEVER_NULL = _ALL_BITS = -1
_READ_AHEAD_BYTES = 1 + WORD
_FLOAT_BYTES = 4
_BYTE_BITS, _BYTE_MASK = 8, 0xFF
_MAX_INT_BITS = 2**32 - 1


@helper
def describe_scalar(scalars: Ints, pc: int, form: int, slots: Ints, slot: int) -> None:
    """A value that is not wanted is stored as no bits at the start of the arena."""
    start = width = 0
    if slot != NO_SLOT:
        kind, start, width = slots[slot, KIND], slots[slot, START], slots[slot, WIDTH]
        if form == FORM_DOUBLE and kind == FLOAT32:
            form = _NARROWED_DOUBLE
        elif (kind == FLOAT32) != (form == FORM_FLOAT) or (kind == FLOAT64) != (form == FORM_DOUBLE):
            form = NOT_SCALAR
        elif form == FORM_FLOAT:
            form = _PLAIN_FLOAT
    scalars[pc, _FORM], scalars[pc, _CELLS], scalars[pc, _CELL_BYTES] = form, start, width
    scalars[pc, _CELL_BITS] = _ALL_BITS if width >= WORD else (1 << width * _BYTE_BITS) - 1
    scalars[pc, _NULL_BYTE] = _NEVER_NULL


@helper
def describe_null(scalars: Ints, pc: int, null_index: int, slots: Ints, mask_slot: int) -> None:
    if scalars[pc, _FORM] == _PLAIN_FLOAT:
        scalars[pc, _FORM] = FORM_FLOAT
    scalars[pc, _NULL_BYTE] = null_index * _SECOND_BRANCH
    scalars[pc, _MASKS] = 0 if mask_slot == NO_SLOT else slots[mask_slot, START]


@helper
def _value_in_word(form: int, word: int, is_nullable: bool) -> tuple[bool, int, int]:
    """Return (whether it is usual, the cell's bits, the value's size)."""
    if form == FORM_FLOAT:
        return True, word, _FLOAT_BYTES
    if form >= FORM_INT:
        if (form == FORM_BYTES or not is_nullable) and not word & MORE:
            return True, unzigzag(word & PAYLOAD), 1
        bits, size = varint_in_word(word)
        return size <= WORD and (form != FORM_INT or bits <= _MAX_INT_BITS), unzigzag(bits), size
    if form == FORM_DOUBLE:
        return True, word, WORD
    if form == _NARROWED_DOUBLE:
        return True, np.float32(np.int64(word).view(np.float64)).view(np.int32), WORD  # type: ignore[return-value]
    return word & _BYTE_MASK <= 1, word & _BYTE_MASK, 1


@helper
def _read_scalar(
    scalars: Ints,
    row: np.uint64,
    data: Bytes,
    pos: int,
    end: int,
    arena: Bytes,
    item: int,
    present: int,
    is_nullable: bool,
) -> tuple[bool, int]:
    """Return (whether it was read, next position). Later cells are still zero, so a whole word is stored."""
    form, at = scalars[row, _FORM], scalars[row, _CELLS] + item * scalars[row, _CELL_BYTES]
    is_usual, bits, size = _value_in_word(form, load(data, pos, np.int64) & present, is_nullable)
    pos += size & present
    if not is_usual or pos > end:
        return False, pos
    if form == FORM_BYTES:
        if not 0 <= bits <= end - pos:
            return False, pos
        store(arena, at, np.int64(pos & present & scalars[row, _CELL_BITS]))
        at, pos = at + (WORD & scalars[row, _CELL_BITS]), pos + bits
    store(arena, at, np.int64(bits & scalars[row, _CELL_BITS]))
    return True, pos


@helper
def read_scalars(
    scalars: Ints, pc: int, data: Bytes, pos: int, end: int, arena: Bytes, item: int
) -> tuple[int, int]:
    """Return the instruction and the position at which it stopped.

    Nulls come at random, so a branch on them is often mispredicted. Instead a null is read as a value is,
    with `present` to mask both the value and its size.
    """
    end = min(end, len(data) - _READ_AHEAD_BYTES)
    row = np.uint64(pc)  # Numba looks at the sign of any other index.
    while True:
        while scalars[row, _FORM] == _PLAIN_FLOAT and pos + _FLOAT_BYTES <= end:
            store(arena, scalars[row, _CELLS] + item * _FLOAT_BYTES, load(data, pos, np.int32))
            row, pos = row + np.uint64(1), pos + _FLOAT_BYTES
        if scalars[row, _FORM] <= NOT_SCALAR or pos > end:
            break
        if scalars[row, _NULL_BYTE] == _NEVER_NULL:
            was_read, after = _read_scalar(scalars, row, data, pos, end, arena, item, _ALL_BITS, False)
            if not was_read:
                break
            row, pos = row + np.uint64(1), after
        else:
            branch = load(data, pos, np.uint8) ^ scalars[row, _NULL_BYTE]
            if branch & ~_SECOND_BRANCH:
                break
            is_present = branch >> 1
            was_read, after = _read_scalar(scalars, row, data, pos + 1, end, arena, item, -is_present, True)
            if not was_read:
                break
            if scalars[row, _MASKS]:
                store(arena, scalars[row, _MASKS] + item, np.uint8(is_present))
            row, pos = row + np.uint64(OPTIONAL_STEP), after
    return np.int64(row), pos  # type: ignore[return-value]
