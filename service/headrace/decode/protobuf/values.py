"""The kernel's working set, and how one Protobuf value is read and written to its cell."""

from typing import NamedTuple

import numpy as np

from headrace.decode.protobuf.plan import (
    BOOL,
    CLOSED_ENUM,
    DOUBLE,
    FLOAT,
    INT32,
    OPEN_ENUM,
    SINT32,
    SINT64,
    UINT32,
    UINT64,
)
from headrace.kernels import columns, wire
from headrace.kernels.columns import FLOAT32, FLOAT64, KIND
from headrace.kernels.jit import Bytes, Ints, helper
from headrace.kernels.memory import load, store
from headrace.kernels.varint import CUT_SHORT, read_varint, shift_right, unzigzag

BATCH_BYTES, MESSAGE_BYTES, MADE_BYTES, SERIALS, PASS, NOTES = range(6)
COUNTERS = 6

_LOW_32_BITS = 0xFFFFFFFF
_DECIMAL_BASE, _ZERO, _MINUS = 10, ord("0"), ord("-")


class Job(NamedTuple):
    plan: Ints
    constants: int
    data: Bytes
    arena: Bytes
    slots: Ints
    levels: Ints
    state: Ints
    table: Ints
    made: Bytes
    """Bytes that no message holds in one piece. They will follow `data` in the heap."""
    open_groups: Ints
    counters: Ints
    limit_bytes: int


@helper
def read_number(data: Bytes, pos: int, end: int, op: int, wire_type: int) -> tuple[int, int]:
    """Return (the value, or the bits of a real number; next position)."""
    if wire_type == wire.VARINT:
        bits, pos = read_varint(data, pos, end)
    elif wire_type == wire.FIXED32 and end - pos >= wire.FIXED32_BYTES:
        bits, pos = load(data, pos, np.int32), pos + wire.FIXED32_BYTES
    elif wire_type == wire.FIXED64 and end - pos >= wire.FIXED64_BYTES:
        bits, pos = load(data, pos, np.int64), pos + wire.FIXED64_BYTES
    else:
        return 0, CUT_SHORT
    if op in (INT32, OPEN_ENUM, CLOSED_ENUM):
        return int(np.int32(bits)), pos
    if op in (UINT32, SINT32):
        bits &= _LOW_32_BITS
    return unzigzag(bits) if op in (SINT32, SINT64) else int(bits != 0) if op == BOOL else bits, pos


@helper
def put_number(job: Job, op: int, slot: int, item: int, bits: int) -> None:
    if op == FLOAT:
        real = float(np.int32(bits).view(np.float32))
    elif op == DOUBLE:
        real = float(np.int64(bits).view(np.float64))
    elif op == UINT64 and bits < 0 and job.slots[slot, KIND] in (FLOAT32, FLOAT64):
        real = 2.0 * (shift_right(bits, 1) | bits & 1)
    else:
        columns.put_integer(job.arena, job.slots, slot, item, bits)
        return
    columns.put_real(job.arena, job.slots, slot, item, real)


@helper
def put_text(job: Job, slot: int, item: int, start: int, end: int) -> None:
    columns.put_span(job.arena, job.slots, slot, item, start, end - start)
    job.counters[MESSAGE_BYTES] += end - start


@helper
def make_digits(job: Job, number: int) -> tuple[int, int]:
    """Spell a number that has no symbol, and return where in the heap it starts and ends."""
    start = job.counters[MADE_BYTES]
    end, rest = start + (number < 0) + 1, abs(number) // _DECIMAL_BASE
    while rest:
        end, rest = end + 1, rest // _DECIMAL_BASE
    store(job.made, start, np.uint8(_MINUS))
    rest = abs(number)
    for pos in range(end - 1, start + (number < 0) - 1, -1):
        store(job.made, pos, np.uint8(_ZERO + rest % _DECIMAL_BASE))
        rest //= _DECIMAL_BASE
    job.counters[MADE_BYTES] = end
    return len(job.data) + start, len(job.data) + end
