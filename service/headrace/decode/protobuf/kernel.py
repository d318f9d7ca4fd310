"""The layout of a plan, and the kernel that runs it over a batch of Protobuf bodies.

Each field is written to its column as it is met. That is wrong only where a later field changes an earlier
one: another member of a oneof, a map key that comes again, more of a message that is kept as bytes. The
first pass notes those by their position, and such a message is rolled back and read again with the notes.
"""

from typing import NamedTuple

import numpy as np

from headrace.decode.driver import BATCH_FULL, FINISHED, NEEDS_CAPACITY, STATUS, WHERE, BatchArrays
from headrace.decode.format import SKIP
from headrace.kernels import columns, hash_table, wire
from headrace.kernels.columns import CAPACITY, COUNT, FLOAT32, FLOAT64, ITEM_BYTES, KIND, NO_SLOT, ROWS
from headrace.kernels.jit import Bytes, Ints, helper, kernel
from headrace.kernels.memory import copy, load, store
from headrace.kernels.varint import CUT_SHORT, read_varint, shift_right, unzigzag

# A plan has a row for each field at each path. FIRST up to LAST are the rows of a message's fields or of an
# enum's symbols, sorted by NUMBER, and a message's defaults follow its fields up to LAST_DEFAULT. In the row
# of a symbol or a default they are text in the constants; a default that is a number is held in NUMBER.
NUMBER, OP, WIRE_TYPE, SLOT, MASK_SLOT, LEVEL, ONEOF, ROLE, PARENT, FIRST, LAST, LAST_DEFAULT = range(12)
PLAN_COLUMNS = 12
ROOT = 0
NONE = -1

BOOL, INT32, UINT32, SINT32, INT64, UINT64, SINT64, FLOAT, DOUBLE = range(9)
OPEN_ENUM, CLOSED_ENUM, TEXT, CAPTURE, MESSAGE = range(9, 14)
FIELD, MAP_ENTRY, MAP_KEY = range(3)

# The counters, which carry over from one call of the kernel to the next.
_BATCH_BYTES, _MESSAGE_BYTES, EXTRA_BYTES, _SERIALS, _PASS, _NOTES = range(6)
COUNTERS = 6

# No type is inside itself in a plan, so a row of state for each of its rows stands in for a stack. Each
# message that is entered gets a new SERIAL, and state is stale unless its OWNER is the parent's.
_OWNER, _SERIAL, _ITEM, _START, _END, _RESUME, _KEY, _KEY_BYTES, _UNKNOWN_SYMBOL, _MAP = range(10)
_SIZE, _CURSOR = _END, _ITEM  # Of a capture.
_CASE_OWNER, _CASE, _CASE_START, _CASE_FROM = range(10, 14)  # In the row of a oneof's first member.
STATE_COLUMNS = 14

# Kinds of note. The hash table's other groups are maps, by the serial of their first entry.
_SUPERSEDED, _LAST_CASE_AT, _CAPTURED_BYTES = -1, -2, -3

# A status is also one of the driver's, or one of the wire format's negative positions.
_OK = FINISHED
TOO_LARGE, NEEDS_TABLE = -10, -11

_FIRST_PASS, _SECOND_PASS = range(2)

_LOW_32_BITS = 0xFFFFFFFF
_DECIMAL_BASE, _ZERO, _MINUS = 10, ord("0"), ord("-")


class _Context(NamedTuple):
    """What the kernel's helpers share while they read one body."""

    plan: Ints
    constants: int
    data: Bytes
    arena: Bytes
    slots: Ints
    levels: Ints
    state: Ints
    table: Ints
    extra: Bytes
    """Bytes that no message holds in one piece. They will follow `data` in the heap."""
    open_groups: Ints
    counters: Ints
    limit_bytes: int


@helper
def _read_number(data: Bytes, pos: int, end: int, op: int, wire_type: int) -> tuple[int, int]:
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
def _put_number(ctx: _Context, op: int, slot: int, item: int, bits: int) -> None:
    if op == FLOAT:
        real = float(np.int32(bits).view(np.float32))
    elif op == DOUBLE:
        real = float(np.int64(bits).view(np.float64))
    elif op == UINT64 and bits < 0 and ctx.slots[slot, KIND] in (FLOAT32, FLOAT64):
        real = 2.0 * (shift_right(bits, 1) | bits & 1)
    else:
        columns.put_integer(ctx.arena, ctx.slots, slot, item, bits)
        return
    columns.put_real(ctx.arena, ctx.slots, slot, item, real)


@helper
def _put_text(ctx: _Context, slot: int, item: int, start: int, end: int) -> None:
    columns.put_span(ctx.arena, ctx.slots, slot, item, start, end - start)
    ctx.counters[_MESSAGE_BYTES] += end - start


@helper
def _write_digits(ctx: _Context, number: int) -> tuple[int, int]:
    """Write an enum number that has no symbol as decimal text. Return its start and end in the heap."""
    start = ctx.counters[EXTRA_BYTES]
    end, rest = start + (number < 0) + 1, abs(number) // _DECIMAL_BASE
    while rest:
        end, rest = end + 1, rest // _DECIMAL_BASE
    store(ctx.extra, start, np.uint8(_MINUS))
    rest = abs(number)
    for pos in range(end - 1, start + (number < 0) - 1, -1):
        store(ctx.extra, pos, np.uint8(_ZERO + rest % _DECIMAL_BASE))
        rest //= _DECIMAL_BASE
    ctx.counters[EXTRA_BYTES] = end
    return len(ctx.data) + start, len(ctx.data) + end


@helper
def _find(plan: Ints, parent: int, number: int) -> int:
    """Numbers mostly count up in steps of one, so the first guess is mostly right."""
    low, high = plan[parent, FIRST], plan[parent, LAST]
    row: int = low if low == high else min(max(low + number - plan[low, NUMBER], low), high - 1)
    while low < high:
        if plan[row, NUMBER] == number:
            return row
        low, high = (row + 1, high) if plan[row, NUMBER] < number else (low, row)
        row = (low + high) // 2
    return NONE


@helper
def _note(ctx: _Context, kind: int, at: int, value: int) -> None:
    hash_table.put(ctx.table, ctx.data, (kind, at, 0), value)
    ctx.counters[_NOTES] += 1


@helper
def _noted(ctx: _Context, kind: int, at: int) -> int:
    if ctx.counters[_PASS] == _FIRST_PASS:
        return hash_table.ABSENT
    return hash_table.get(ctx.table, ctx.data, (kind, at, 0))


@helper
def _is_first(ctx: _Context, row: int) -> bool:
    """Whether this is the field's first occurrence in its message."""
    owner = ctx.state[ctx.plan[row, PARENT], _SERIAL]
    first: bool = ctx.state[row, _OWNER] != owner
    ctx.state[row, _OWNER] = owner
    return first


@helper
def _capture(ctx: _Context, row: int, at: int, item: int, start: int, end: int) -> None:
    """The occurrences of a message, end to end, are the encoding of the merged message."""
    state, size = ctx.state[row], end - start
    if _is_first(ctx, row) or ctx.plan[row, LEVEL] != NONE:
        total, extra = _noted(ctx, _CAPTURED_BYTES, at), ctx.counters[EXTRA_BYTES]
        state[_START], state[_SIZE], state[_CURSOR] = at, 0, extra if total else NONE
        ctx.counters[EXTRA_BYTES] += total
        first = len(ctx.data) + extra if total else start
        _put_text(ctx, ctx.plan[row, SLOT], item, first, first + max(total, size))
    elif ctx.counters[_PASS] == _FIRST_PASS:
        _note(ctx, _CAPTURED_BYTES, state[_START], state[_SIZE] + size)
    state[_SIZE] += size
    if state[_CURSOR] != NONE:
        copy(ctx.extra, state[_CURSOR], ctx.data, start, size)
        state[_CURSOR] += size


@helper
def _is_cleared_later(ctx: _Context, row: int, at: int) -> bool:
    """Only the last run of one member of a oneof counts."""
    oneof, owner = ctx.state[ctx.plan[row, ONEOF]], ctx.state[ctx.plan[row, PARENT], _SERIAL]
    if oneof[_CASE_OWNER] != owner:
        oneof[_CASE_OWNER], oneof[_CASE_START] = owner, at
        oneof[_CASE_FROM] = _noted(ctx, _LAST_CASE_AT, at)
    elif oneof[_CASE] != row and ctx.counters[_PASS] == _FIRST_PASS:
        _note(ctx, _LAST_CASE_AT, oneof[_CASE_START], at)
        ctx.state[row, _OWNER] = NONE
    oneof[_CASE] = row
    return bool(at < oneof[_CASE_FROM])


@helper
def _add_items(ctx: _Context, level: int, parent_item: int, count: int) -> tuple[int, int]:
    """Return (status, the first new item or else the capacity that is needed)."""
    ctx.counters[_MESSAGE_BYTES] += count * ctx.levels[level, ITEM_BYTES]
    if ctx.counters[_MESSAGE_BYTES] > ctx.limit_bytes:
        return TOO_LARGE, 0
    if ctx.levels[level, COUNT] + count > ctx.levels[level, CAPACITY]:
        return NEEDS_CAPACITY, ctx.levels[level, COUNT] + count
    return _OK, columns.add_items(ctx.arena, ctx.slots, ctx.levels, level, parent_item, count)


@helper
def _begin_message(ctx: _Context, row: int, at: int, item: int) -> None:
    plan, state = ctx.plan, ctx.state[row]
    ctx.counters[_SERIALS] += 1
    state[_SERIAL], state[_ITEM], state[_START] = ctx.counters[_SERIALS], item, at
    state[_KEY] = state[_KEY_BYTES] = state[_UNKNOWN_SYMBOL] = 0
    for default in range(plan[row, LAST], plan[row, LAST_DEFAULT]):
        slot = plan[default, SLOT]
        if plan[default, OP] == TEXT:
            _put_text(
                ctx, slot, item, ctx.constants + plan[default, FIRST], ctx.constants + plan[default, LAST]
            )
        else:
            _put_number(ctx, plan[default, OP], slot, item, plan[default, NUMBER])


@helper
def _end_map_entry(ctx: _Context, row: int) -> None:
    """An entry supersedes an earlier one with its key, unless its value is outside a closed enum."""
    state = ctx.state[row]
    superseded = state[_START]
    if not state[_UNKNOWN_SYMBOL]:
        key = (state[_MAP], state[_KEY], state[_KEY_BYTES])
        superseded = hash_table.put(ctx.table, ctx.data, key, state[_START] + 1) - 1
    if superseded >= 0:
        _note(ctx, _SUPERSEDED, superseded, 1)


@helper
def _put_value(ctx: _Context, row: int, at: int, item: int, bits: int, symbol: int, end: int) -> None:
    """For text, `bits` is where it starts."""
    op, slot = ctx.plan[row, OP], ctx.plan[row, SLOT]
    if ctx.plan[row, ROLE] == MAP_KEY:
        entry = ctx.state[ctx.plan[row, PARENT]]
        entry[_KEY], entry[_KEY_BYTES] = (bits if bits < end else 0, end - bits) if op == TEXT else (bits, 0)
    if slot == NO_SLOT:
        return
    if op < OPEN_ENUM:
        _put_number(ctx, op, slot, item, bits)
    elif op == TEXT:
        _put_text(ctx, slot, item, bits, end)
    elif op == CAPTURE:
        _capture(ctx, row, at, item, bits, end)
    elif symbol == NONE:
        start, end = _write_digits(ctx, bits)
        _put_text(ctx, slot, item, start, end)
    else:
        _put_text(
            ctx, slot, item, ctx.constants + ctx.plan[symbol, FIRST], ctx.constants + ctx.plan[symbol, LAST]
        )


@helper
def _read_value(ctx: _Context, row: int, pos: int, end: int) -> tuple[int, int, int]:
    """Return (a number, or where the contents start; where they end; next position)."""
    op, wire_type = ctx.plan[row, OP], ctx.plan[row, WIRE_TYPE]
    if op < TEXT:
        bits, pos = _read_number(ctx.data, pos, end, op, wire_type)
        return bits, pos, pos
    if wire_type == wire.DELIMITED:
        start, pos = wire.read_delimited(ctx.data, pos, end)
        return start, pos, pos
    fields_end, after = wire.skip_group(ctx.data, pos, end, ctx.plan[row, NUMBER], ctx.open_groups)
    return pos, fields_end, after


@helper
def _store_field(ctx: _Context, node: int, row: int, at: int, bits: int, end: int) -> tuple[int, int, bool]:
    """Write a value to its column. Return (status, amount, whether it is a message to be entered)."""
    field, item, symbol = ctx.plan[row], ctx.state[node, _ITEM], int(NONE)
    if field[OP] in (OPEN_ENUM, CLOSED_ENUM):
        symbol = _find(ctx.plan, row, bits)
        ctx.state[node, _UNKNOWN_SYMBOL] = symbol == NONE and field[OP] == CLOSED_ENUM
        if ctx.state[node, _UNKNOWN_SYMBOL]:
            return _OK, 0, False
    if field[ONEOF] != NONE and _is_cleared_later(ctx, row, at):
        return _OK, 0, False
    if field[ROLE] == MAP_ENTRY and _noted(ctx, _SUPERSEDED, at):
        return _OK, 0, False
    if field[LEVEL] != NONE:
        status, item = _add_items(ctx, field[LEVEL], item, 1)
        if status != _OK:
            return status, item, False
    if field[MASK_SLOT] != NO_SLOT:
        store(ctx.arena, columns.cell(ctx.slots, field[MASK_SLOT], item), np.uint8(True))
    if field[OP] != MESSAGE:
        _put_value(ctx, row, at, item, bits, symbol, end)
        return _OK, 0, False
    is_first = _is_first(ctx, row)
    if is_first or field[LEVEL] != NONE:  # Otherwise this occurrence merges into the last.
        _begin_message(ctx, row, at, item)
    if is_first:
        ctx.state[row, _MAP] = ctx.state[row, _SERIAL]
    return _OK, 0, True


@helper
def _read_other(
    ctx: _Context, node: int, row: int, number: int, wire_type: int, pos: int, end: int
) -> tuple[int, int, int, int]:
    """A packed field, or an unknown one. Return (status, amount, next position, where packed values end)."""
    if (
        row == NONE
        or wire_type != wire.DELIMITED
        or ctx.plan[row, LEVEL] == NONE
        or ctx.plan[row, OP] >= TEXT
    ):
        pos = wire.skip_field(ctx.data, pos, end, number, wire_type, ctx.open_groups)
        return min(pos, _OK), 0, pos, 0
    start, end = wire.read_delimited(ctx.data, pos, end)
    slot, size = ctx.plan[row, SLOT], end - start
    if end < 0 or ctx.plan[row, OP] != FLOAT or ctx.slots[slot, KIND] != FLOAT32 or size % wire.FIXED32_BYTES:
        return min(end, _OK), 0, start, end
    status, first = _add_items(ctx, ctx.plan[row, LEVEL], ctx.state[node, _ITEM], size // wire.FIXED32_BYTES)
    if status == _OK:  # Packed floats are written just as their column holds them.
        copy(ctx.arena, columns.cell(ctx.slots, slot, first), ctx.data, start, size)
    return status, first, end, 0


@helper
def _read_fields(ctx: _Context, pos: int, end: int, row_item: int) -> tuple[int, int, int]:
    """One pass over a message. Return (status, the plan's row that it is about, amount)."""
    plan, state = ctx.plan, ctx.state
    node, row, packed_end = int(ROOT), int(ROOT), pos
    state[ROOT, _END] = end
    _begin_message(ctx, ROOT, pos, row_item)
    while True:
        if hash_table.is_crowded(ctx.table):
            return NEEDS_TABLE, node, 0
        at = pos
        if pos >= packed_end:
            if pos == end and node == ROOT:
                return _OK if ctx.counters[_MESSAGE_BYTES] <= ctx.limit_bytes else TOO_LARGE, ROOT, 0
            if pos == end:
                if plan[node, ROLE] == MAP_ENTRY and ctx.counters[_PASS] == _FIRST_PASS:
                    _end_map_entry(ctx, node)
                pos, node = state[node, _RESUME], plan[node, PARENT]
                end = state[node, _END]
                continue
            number, wire_type, pos = wire.read_tag(ctx.data, pos, end)
            if pos < 0:
                return pos, node, 0
            row = _find(plan, node, number)
            if row == NONE or wire_type != plan[row, WIRE_TYPE]:
                status, amount, pos, packed_end = _read_other(ctx, node, row, number, wire_type, pos, end)
                if status != _OK:
                    return status, node if row == NONE else row, amount
                continue
        bits, value_end, pos = _read_value(ctx, row, pos, packed_end if at < packed_end else end)
        if pos < 0:
            return pos, row, 0
        status, item, entered = _store_field(ctx, node, row, at, bits, value_end)
        if status != _OK:
            return status, row, item
        if entered:
            state[row, _END], state[row, _RESUME] = value_end, pos
            node, pos, end = row, bits, value_end


@helper
def _read_body(ctx: _Context, start: int, end: int) -> tuple[int, int, int]:
    counters, levels, extra = ctx.counters, ctx.levels, ctx.counters[EXTRA_BYTES]
    hash_table.empty(ctx.table)
    counters[_PASS], counters[_NOTES] = _FIRST_PASS, 0
    columns.mark(levels)
    while True:
        counters[_MESSAGE_BYTES] = levels[ROWS, ITEM_BYTES]
        levels[ROWS, COUNT] += 1
        status, row, amount = _read_fields(ctx, start, end, levels[ROWS, COUNT] - 1)
        if status == _OK and (counters[_NOTES] == 0 or counters[_PASS] == _SECOND_PASS):
            counters[_BATCH_BYTES] += counters[_MESSAGE_BYTES]
            return status, row, amount
        columns.roll_back(ctx.arena, ctx.slots, levels)
        counters[EXTRA_BYTES], counters[_PASS] = extra, _SECOND_PASS
        if status != _OK:
            return status, row, amount


@kernel
def decode_bodies(
    program: tuple[Ints, Ints],
    bodies: tuple[Bytes, Ints, Ints, Ints],
    batch: BatchArrays,
    scratch: tuple[Ints, Ints, Bytes, Ints, Ints],
    first_body: int,
    failures: Ints,
    limit_bytes: int,
) -> tuple[int, int, int, int]:
    """A driver's Step, which may also return NEEDS_TABLE. A fault's `where` is a row of the body's plan."""
    code, plan_starts = program
    data, starts, ends, plans = bodies
    arena, slots, levels = batch
    for body in range(first_body, len(starts)):
        if scratch[-1][_BATCH_BYTES] >= limit_bytes:
            return BATCH_FULL, body, 0, 0
        if plans[body] == SKIP:
            continue
        first_row, constants = plan_starts[plans[body]]
        ctx = _Context(code[first_row:], constants, data, arena, slots, levels, *scratch, limit_bytes)
        status, row, amount = _read_body(ctx, starts[body], ends[body])
        if status in (NEEDS_CAPACITY, NEEDS_TABLE):
            return status, body, ctx.plan[row, LEVEL], amount
        if status != _OK:
            failures[body, STATUS], failures[body, WHERE] = status, row
    return FINISHED, len(starts), 0, 0
