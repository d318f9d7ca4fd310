"""Kernel helpers that read one token into one feature. With NO_SLOT, they only check it."""

import math

import numpy as np

from headrace.decode.driver import FINISHED, FIRST_FAULT, BatchArrays
from headrace.decode.json import program as ops
from headrace.decode.json import scanner
from headrace.decode.json.numbers import from_bits
from headrace.decode.json.program import (
    CLOCK,
    LENGTH,
    MASK,
    NONE,
    OP,
    OTHER,
    SLOT,
    TEXT_ONLY,
    TEXT_SCALE,
    Program,
)
from headrace.decode.json.scanner import BROKEN, END, FIRST_UNREADABLE, KIND, SIZE, START, VALUE
from headrace.decode.json.strings import json_room, latin1_length
from headrace.decode.json.tape import look_up
from headrace.features import time_text
from headrace.kernels import columns
from headrace.kernels.columns import FLOAT32, FLOAT64, NO_SLOT, cell, put_integer, put_real, put_span
from headrace.kernels.jit import Bytes, Ints, helper
from headrace.kernels.memory import store

OK = FINISHED
WRONG_KIND, NO_BRANCH, DOES_NOT_FIT, NOT_A_TIME, TIME_OVERFLOW, TOO_LARGE, UNREADABLE = range(
    FIRST_FAULT, FIRST_FAULT + 7
)
"""To UNREADABLE is added the token's kind."""

_FIRST_INEXACT_DOUBLE = 2.0**53
_MAX_INT64 = 2**63 - 1


@helper
def unsigned(index: int) -> int:
    """Numba checks a signed index for a minus at each use, which shows in the innermost loops."""
    return np.uint64(index)  # type: ignore[return-value]


@helper
def _holds_reals(slots: Ints, slot: int) -> bool:
    return slot != NO_SLOT and slots[slot, columns.KIND] in (FLOAT32, FLOAT64)


@helper
def _put_scaled(batch: BatchArrays, slot: int, item: int, value: int, scale: int) -> int:
    """A time is rounded down, as decode/times.py does it."""
    arena, slots, _ = batch
    multiplier, divisor = max(scale, 1), max(-scale, 1)
    if _holds_reals(slots, slot):
        number = float(np.float32(value)) if slots[slot, columns.KIND] == FLOAT32 else float(value)
        put_real(arena, slots, slot, item, number * multiplier / divisor)
    elif multiplier > 1 and not -(_MAX_INT64 // multiplier) <= value <= _MAX_INT64 // multiplier:
        return TIME_OVERFLOW
    else:
        put_integer(arena, slots, slot, item, value * multiplier if divisor == 1 else value // divisor)
    return OK


@helper
def _read_integer(
    op: int, kind: int, value: int, batch: BatchArrays, slot: int, item: int, scale: int
) -> int:
    """JSON counts 5.0 as an integer. From 2^53 on, it may have been rounded, so only a float can take it."""
    arena, slots, _ = batch
    if kind != scanner.INTEGER:
        number = from_bits(value)
        if op == ops.LONG and _FIRST_INEXACT_DOUBLE <= abs(number) < math.inf and _holds_reals(slots, slot):
            put_real(arena, slots, slot, item, number * max(scale, 1) / max(-scale, 1))
            return OK
        if not abs(number) < _FIRST_INEXACT_DOUBLE or number != int(number):
            return DOES_NOT_FIT
        value = int(number)
    if op == ops.INT and value != np.int32(value):
        return DOES_NOT_FIT
    return OK if slot == NO_SLOT else _put_scaled(batch, slot, item, value, scale)


@helper
def _read_time(text: Bytes, start: int, end: int, clock: int, scale: int) -> tuple[int, int]:
    """Return (status, the time in the dataset's unit). The scale is from days, or from microseconds."""
    value, nanos = time_text.read_time(text, start, end, clock)
    if value == time_text.INVALID:
        return NOT_A_TIME, 0
    if abs(value) == time_text.INFINITY:
        return OK, value
    if scale > 1:
        return OK if abs(value) < _MAX_INT64 // scale else TIME_OVERFLOW, value * scale + nanos
    return OK, value // abs(scale)


@helper
def read_number(
    steps: Ints,
    step: int,
    text: Bytes,
    tokens: Ints,
    token: int,
    batch: BatchArrays,
    slot: int,
    item: int,
    scale: int,
) -> int:
    """A string may hold the number, or a time."""
    kind, value = tokens[token, KIND], tokens[token, VALUE]
    is_text_only = steps[step, TEXT_ONLY] != NONE
    if is_text_only and kind != scanner.STRING:
        return NOT_A_TIME
    if kind == scanner.STRING:
        start, end = tokens[token, START], tokens[token, END]
        kind, value, pos = scanner.read_scalar(text, start)
        if is_text_only or pos != end or kind in (BROKEN, scanner.NULL, scanner.BOOLEAN):
            if steps[step, CLOCK] == NONE:
                return WRONG_KIND
            status, value = _read_time(text, start, end, steps[step, CLOCK], steps[step, TEXT_SCALE])
            if status != OK:
                return status
            kind, scale = scanner.INTEGER, 1
        elif kind >= FIRST_UNREADABLE:
            return UNREADABLE + kind
    if steps[step, OP] != ops.DOUBLE:
        return _read_integer(steps[step, OP], kind, value, batch, slot, item, scale)
    number = float(value) if kind == scanner.INTEGER else from_bits(value)
    if kind == scanner.BIG_INTEGER and math.isinf(number):
        return DOES_NOT_FIT
    if slot != NO_SLOT:
        put_real(batch[0], batch[1], slot, item, number)
    return OK


@helper
def read_span(
    program: Program,
    step: int,
    text: Bytes,
    tokens: Ints,
    token: int,
    batch: BatchArrays,
    slot: int,
    item: int,
) -> int:
    """For BYTES and JSON_TEXT, the cell is what strings.py takes once the batch is read."""
    steps = program.steps
    op, start, end = steps[step, OP], tokens[token, START], tokens[token, END]
    length = end - start
    if op == ops.ENUM and look_up(program.names, text, tokens, token, step) < 0:
        default = steps[step, OTHER]
        if default == NONE:
            return DOES_NOT_FIT
        start, length = tokens[default, START], tokens[default, END] - tokens[default, START]
    elif op in (ops.BYTES, ops.DECIMAL_BYTES):
        characters = latin1_length(text, start, end)
        if characters < 0 or steps[step, LENGTH] not in (NONE, characters):
            return DOES_NOT_FIT
    elif op == ops.JSON_TEXT and slot != NO_SLOT:
        start, (length, greatest_kind) = token, json_room(tokens, token)
        if greatest_kind >= FIRST_UNREADABLE:
            return UNREADABLE + greatest_kind
    if slot != NO_SLOT and op != ops.DECIMAL_BYTES:
        put_span(batch[0], batch[1], slot, item, start, length)
    return OK


@helper
def read_plainly(
    steps: Ints, step: int, tokens: Ints, token: int, batch: BatchArrays, item: int, scales: Ints
) -> bool:
    """Read a value that needs no conversion, and return whether it was one. Most are."""
    arena, slots, _ = batch
    row, kind, value = steps[unsigned(step)], tokens[token, KIND], tokens[token, VALUE]
    op, slot, mask = row[OP], unsigned(row[SLOT]), row[MASK]
    if row[SLOT] == NO_SLOT:
        return False
    if op == ops.DOUBLE and kind == scanner.FLOAT:
        put_real(arena, slots, slot, item, from_bits(value))
    elif op == ops.STRING:
        put_span(arena, slots, slot, item, tokens[token, START], tokens[token, END] - tokens[token, START])
    elif op == ops.BOOLEAN:
        put_integer(arena, slots, slot, item, value)
    elif kind == scanner.INTEGER and (op == ops.LONG or (op == ops.INT and value == np.int32(value))):
        if scales[slot] != 1 or slots[slot, columns.KIND] != columns.INT64 or row[TEXT_ONLY] != NONE:
            return False
        store(arena, cell(slots, slot, item), np.int64(value))
    else:
        return False
    if mask != NO_SLOT:
        store(arena, cell(slots, unsigned(mask), item), np.uint8(True))
    return True


@helper
def _as_real(tokens: Ints, token: int) -> float:
    is_integer = tokens[token, KIND] in (scanner.INTEGER, scanner.BOOLEAN)
    return float(tokens[token, VALUE]) if is_integer else from_bits(tokens[token, VALUE])


@helper
def _are_equal(text: Bytes, tokens: Ints, one: int, other: int) -> bool:
    """For scalars, and for the counts of containers. As in Python, 1 is equal to 1.0 and to true."""
    kind, other_kind = tokens[one, KIND], tokens[other, KIND]
    if kind != other_kind:
        is_number = min(kind, other_kind) > scanner.NULL and max(kind, other_kind) <= scanner.BOOLEAN
        return is_number and _as_real(tokens, one) == _as_real(tokens, other)
    if kind != scanner.STRING:
        return bool(tokens[one, VALUE] == tokens[other, VALUE])
    length = tokens[one, END] - tokens[one, START]
    if length != tokens[other, END] - tokens[other, START]:
        return False
    return scanner.same_bytes(text, tokens[one, START], tokens[other, START], length)


@helper
def is_among(text: Bytes, tokens: Ints, token: int, array: int) -> bool:
    each = array + 1
    while each < array + tokens[array, SIZE]:
        size, alike = tokens[each, SIZE], 0
        while (
            size == tokens[token, SIZE]
            and alike < size
            and _are_equal(text, tokens, token + alike, each + alike)
        ):
            alike += 1
        if alike == size:
            return True
        each += size
    return False
