"""The kernel that checks Examples against their keys and reads them into columns.

It also finds which are canonical: they hold just the stored keys, encoded as Headrace itself would but for
their order. Those can go into a shard as they came.

A SequenceExample is an Example with a second map, whose values are lists of Features, one for each step.
"""

from typing import NamedTuple

import numpy as np

from headrace.decode.driver import (
    BATCH_FULL,
    FINISHED,
    FIRST_FAULT,
    NEEDS_CAPACITY,
    STATUS,
    WHERE,
    BatchArrays,
)
from headrace.decode.format import SKIP
from headrace.kernels import columns, hash_table, wire
from headrace.kernels.columns import (
    CAPACITY,
    COUNT,
    FLOAT32,
    ITEM_BYTES,
    KIND,
    LEVEL,
    NO_SLOT,
    PARENT,
    ROWS,
    WIDTH,
)
from headrace.kernels.jit import Bytes, Ints, helper, kernel
from headrace.kernels.memory import clear, copy, load, store
from headrace.kernels.varint import CUT_SHORT, MORE, read_varint, shift_right

# The key table has a row for each declared key, then spare rows for undeclared ones as they are met. The
# last three columns say which message held the key last, and where its entry is.
NAME_START, NAME_BYTES, MAP, LIST_NUMBER, SLOT, MASK_SLOT, _BODY, _ENTRY_START, _ENTRY_END = range(9)
KEY_COLUMNS = 9
NO_KEY = -1

# Field numbers. Every other field of an Example is number 1.
CONTEXT, FEATURE_LISTS = 1, 2
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3
_ONLY_FIELD, _MAP_KEY, _MAP_VALUE = 1, 1, 2
_NO_LIST = 0

# The caller sets the first three. _HOLDER is the row or the step whose values are being read.
KEYS_KNOWN, EVOLVES, READS_FEATURE_LISTS = range(3)
_BATCH_BYTES, _MESSAGE_BYTES, _CANONICAL, _VALUES, _ATTEMPT = range(3, 8)
_HOLDER, _FOUND_LIST, _FULL_LEVEL, _NEW_KEYS, _NEW_KEYS_HASH = range(8, 13)
COUNTERS = 13

# A status is also one of the wire format's negative positions.
_OK = FINISHED
WRONG_LIST, NO_VALUE, SEVERAL_VALUES, TOO_LARGE, NEW_KEYS = range(FIRST_FAULT, FIRST_FAULT + 5)

_LIST_NUMBERS = 4
_HASH_MULTIPLIER, _HASH_SHIFT = 0x2545F4914F6CDD1D, 32
_MISSING = 1 << _HASH_SHIFT  # No map and list number give this kind of new key.

_NOT_CANONICAL = -1
_MAX_LENGTH_BYTES = 5  # Protobuf libraries refuse a length that is padded further.


class _Context(NamedTuple):
    """What the kernel's helpers share while they read a batch."""

    data: Bytes
    arena: Bytes
    slots: Ints
    levels: Ints
    keys: Ints
    table: Ints
    open_groups: Ints
    counters: Ints
    declared: int
    limit_bytes: int


@helper
def _expect(ctx: _Context, condition: bool) -> None:
    """The message stays canonical only if the condition holds."""
    ctx.counters[_CANONICAL] &= condition


@helper
def _field(ctx: _Context, pos: int, end: int) -> tuple[int, int, int, int]:
    """Return (number, wire type, where the contents start, next position)."""
    number, wire_type, start = wire.read_tag(ctx.data, pos, end)
    _expect(ctx, start == pos + 1 and wire_type == wire.DELIMITED)
    if start < 0:
        return 0, 0, 0, start
    if wire_type == wire.DELIMITED:
        length_at = start
        start, pos = wire.read_delimited(ctx.data, length_at, end)
        _expect(ctx, start - length_at <= _MAX_LENGTH_BYTES)
    else:
        pos = wire.skip_field(ctx.data, start, end, number, wire_type, ctx.open_groups)
    return number if pos >= 0 else 0, wire_type, start, pos


@helper
def _delimited_field(ctx: _Context, pos: int, end: int) -> tuple[int, int, int]:
    """As `_field`, where only messages and strings are known. Any other field gets the number 0."""
    number, wire_type, start, pos = _field(ctx, pos, end)
    return number if wire_type == wire.DELIMITED else 0, start, pos


@helper
def _key_named(ctx: _Context, in_map: int, start: int, length: int) -> int:
    name = (in_map, start if length else 0, length)
    key = hash_table.get(ctx.table, ctx.data, name) - 1
    if key == NO_KEY and ctx.counters[KEYS_KNOWN] < len(ctx.keys):
        key = ctx.counters[KEYS_KNOWN]
        ctx.counters[KEYS_KNOWN] += 1
        ctx.keys[key, NAME_START], ctx.keys[key, NAME_BYTES] = start, length
        hash_table.put(ctx.table, ctx.data, name, key + 1)
    return key


@helper
def _next_inside(ctx: _Context, number: int, pos: int, end: int) -> tuple[int, int]:
    """Return where the next message with this number starts and ends, or two equal positions if none does."""
    while 0 <= pos < end:
        found, start, pos = _delimited_field(ctx, pos, end)
        if found == number:
            return start, pos
    return pos, pos


@helper
def _first_list(ctx: _Context, pos: int, end: int) -> int:
    """The number of the first list in a Feature."""
    while 0 <= pos < end:
        number, _, pos = _delimited_field(ctx, pos, end)
        if BYTES_LIST <= number <= INT64_LIST:
            return number
    return _NO_LIST


@helper
def _entry_type(ctx: _Context, in_map: int, pos: int, end: int) -> int:
    """The number of the first list in an entry."""
    found = int(_NO_LIST)
    while 0 <= pos < end and found == _NO_LIST:
        inner, pos = _next_inside(ctx, _MAP_VALUE, pos, end)
        while 0 <= inner < pos and found == _NO_LIST:
            start, inner = (inner, pos) if in_map == CONTEXT else _next_inside(ctx, _ONLY_FIELD, inner, pos)
            found = _first_list(ctx, start, inner)
    return found


@helper
def _note_new_key(ctx: _Context, kind: int, name_start: int, name_end: int) -> None:
    """Messages with the same new keys, in any order, end with the same hash."""
    hashed = kind
    for pos in range(name_start, name_end):
        hashed = (hashed ^ load(ctx.data, pos, np.uint8)) * _HASH_MULTIPLIER
        hashed ^= shift_right(hashed, _HASH_SHIFT)
    ctx.counters[_NEW_KEYS] += 1
    ctx.counters[_NEW_KEYS_HASH] += hashed


@helper
def _note_entry(ctx: _Context, in_map: int, start: int, end: int) -> int:
    """Of several entries with one key, the last counts."""
    pos, name_start, name_end, parts = start, 0, 0, 0
    while 0 <= pos < end:
        number, contents, pos = _delimited_field(ctx, pos, end)
        parts += 1
        _expect(ctx, number == parts)
        if number == _MAP_KEY:
            name_start, name_end = contents, pos
    if pos < 0:
        return pos
    key = _key_named(ctx, in_map, name_start, name_end - name_start)
    if key != NO_KEY and ctx.keys[key, SLOT] != NO_SLOT:
        _expect(ctx, parts == _MAP_VALUE and ctx.keys[key, _BODY] != ctx.counters[_ATTEMPT])
        ctx.keys[key, _BODY] = ctx.counters[_ATTEMPT]
        ctx.keys[key, _ENTRY_START], ctx.keys[key, _ENTRY_END] = start, end
        return pos
    _expect(ctx, False)
    if ctx.counters[EVOLVES] and not 0 <= key < ctx.declared and name_start < name_end:
        list_number = _entry_type(ctx, in_map, start, end)
        if list_number != _NO_LIST:  # Otherwise it has no values, and no type to give a feature.
            _note_new_key(ctx, (in_map * _LIST_NUMBERS + list_number) << _HASH_SHIFT, name_start, name_end)
    return pos


@helper
def _note_map(ctx: _Context, in_map: int, pos: int, end: int) -> int:
    while 0 <= pos < end:
        number, entry_start, pos = _delimited_field(ctx, pos, end)
        _expect(ctx, number == _ONLY_FIELD)
        if number == _ONLY_FIELD:
            pos = _note_entry(ctx, in_map, entry_start, pos)
    return min(pos, _OK)


@helper
def _note_entries(ctx: _Context, start: int, end: int) -> int:
    pos = start
    while 0 <= pos < end:
        number, inner, pos = _delimited_field(ctx, pos, end)
        _expect(ctx, number == CONTEXT and pos == end)
        if number in (CONTEXT, FEATURE_LISTS):
            status = _note_map(ctx, number, inner, pos)
            if status != _OK and (number == CONTEXT or ctx.counters[READS_FEATURE_LISTS]):
                return status
    return min(pos, _OK)


@helper
def _add_items(ctx: _Context, level: int, holder: int, count: int) -> tuple[int, int]:
    """Return (status, the first of so many new items or else the capacity that is needed)."""
    if level == ROWS:
        return _OK, holder
    ctx.counters[_MESSAGE_BYTES] += count * ctx.levels[level, ITEM_BYTES]
    if ctx.counters[_MESSAGE_BYTES] > ctx.limit_bytes:
        return TOO_LARGE, 0
    if ctx.levels[level, COUNT] + count > ctx.levels[level, CAPACITY]:
        ctx.counters[_FULL_LEVEL] = level
        return NEEDS_CAPACITY, ctx.levels[level, COUNT] + count
    return _OK, columns.add_items(ctx.arena, ctx.slots, ctx.levels, level, holder, count)


@helper
def _count_values(data: Bytes, list_number: int, start: int, end: int) -> int:
    if list_number == BYTES_LIST:
        return 1
    if list_number == FLOAT_LIST:
        return CUT_SHORT if (end - start) % wire.FIXED32_BYTES else (end - start) // wire.FIXED32_BYTES
    count = 0
    for pos in range(start, end):
        count += load(data, pos, np.uint8) < MORE
    return CUT_SHORT if start < end and load(data, end - 1, np.uint8) >= MORE else count


@helper
def _read_values(ctx: _Context, list_number: int, slot: int, pos: int, end: int) -> tuple[int, int]:
    """A string, or numbers end to end. Return (status, amount)."""
    count = _count_values(ctx.data, list_number, pos, end)
    _expect(ctx, count > 0)
    if count <= 0:
        return count, 0
    ctx.counters[_VALUES] += count
    status, first = _add_items(ctx, ctx.slots[slot, LEVEL], ctx.counters[_HOLDER], count)
    if status != _OK or (count > 1 and ctx.slots[slot, LEVEL] == ROWS):
        return status, first
    if list_number == BYTES_LIST:
        columns.put_span(ctx.arena, ctx.slots, slot, first, pos, end - pos)
    elif list_number == INT64_LIST:
        for item in range(first, first + count):
            value, pos = read_varint(ctx.data, pos, end)
            if pos < 0:
                return pos, 0
            columns.put_integer(ctx.arena, ctx.slots, slot, item, value)
    elif ctx.slots[slot, KIND] == FLOAT32:
        copy(ctx.arena, columns.cell(ctx.slots, slot, first), ctx.data, pos, end - pos)
    else:
        for index in range(count):
            real = load(ctx.data, pos + index * wire.FIXED32_BYTES, np.float32)
            columns.put_real(ctx.arena, ctx.slots, slot, first + index, real)
    return _OK, 0


@helper
def _read_list(ctx: _Context, key: int, pos: int, end: int) -> tuple[int, int]:
    list_number = ctx.keys[key, LIST_NUMBER]
    unpacked = wire.VARINT if list_number == INT64_LIST else wire.FIXED32
    while 0 <= pos < end:
        number, wire_type, start, pos = _field(ctx, pos, end)
        is_unpacked = wire_type == unpacked and list_number != BYTES_LIST
        _expect(ctx, number == _ONLY_FIELD and (pos == end or list_number == BYTES_LIST))
        if number == _ONLY_FIELD and (wire_type == wire.DELIMITED or is_unpacked):
            status, amount = _read_values(ctx, list_number, ctx.keys[key, SLOT], start, pos)
            if status != _OK:
                return status, amount
    return min(pos, _OK), 0


@helper
def _clear_values(ctx: _Context, slot: int) -> None:
    """A Feature is a oneof, so a list of another type clears what came before."""
    level, holder, count = ctx.slots[slot, LEVEL], ctx.counters[_HOLDER], ctx.counters[_VALUES]
    if level == ROWS:
        clear(ctx.arena, columns.cell(ctx.slots, slot, holder), ctx.slots[slot, WIDTH])
    else:
        columns.add_items(ctx.arena, ctx.slots, ctx.levels, level, holder, -count)
    ctx.counters[_VALUES] = 0


@helper
def _begin_feature(ctx: _Context, holder: int) -> None:
    ctx.counters[_HOLDER], ctx.counters[_VALUES], ctx.counters[_FOUND_LIST] = holder, 0, _NO_LIST


@helper
def _has_wrong_list(ctx: _Context, key: int) -> bool:
    return ctx.counters[_FOUND_LIST] not in (_NO_LIST, ctx.keys[key, LIST_NUMBER])


@helper
def _read_feature(ctx: _Context, key: int, pos: int, end: int) -> tuple[int, int]:
    """One occurrence of a Feature. Any others merge with it."""
    while 0 <= pos < end:
        number, start, pos = _delimited_field(ctx, pos, end)
        is_expected = number == ctx.keys[key, LIST_NUMBER]
        _expect(ctx, is_expected and pos == end and ctx.counters[_FOUND_LIST] == _NO_LIST)
        if BYTES_LIST <= number <= INT64_LIST:
            ctx.counters[_FOUND_LIST] = number
            if not is_expected:
                _clear_values(ctx, ctx.keys[key, SLOT])
                continue
            status, amount = _read_list(ctx, key, start, pos)
            if status != _OK:
                return status, amount
    return min(pos, _OK), 0


@helper
def _read_steps(ctx: _Context, key: int, pos: int, end: int) -> tuple[int, int]:
    """One occurrence of a FeatureList."""
    steps = ctx.levels[ctx.slots[ctx.keys[key, SLOT], LEVEL], PARENT]
    while 0 <= pos < end:
        number, start, pos = _delimited_field(ctx, pos, end)
        if number != _ONLY_FIELD:
            continue
        status, amount = _add_items(ctx, steps, ctx.levels[ROWS, COUNT] - 1, 1)
        if status == _OK:
            _begin_feature(ctx, amount)
            status, amount = _read_feature(ctx, key, start, pos)
        if status != _OK or _has_wrong_list(ctx, key):
            return status, amount
    return min(pos, _OK), 0


@helper
def _read_entry(ctx: _Context, key: int) -> tuple[int, int]:
    pos, end, is_steps = ctx.keys[key, _ENTRY_START], ctx.keys[key, _ENTRY_END], ctx.keys[key, MAP] != CONTEXT
    while pos < end and not (is_steps and _has_wrong_list(ctx, key)):
        number, start, pos = _delimited_field(ctx, pos, end)
        if number == _MAP_VALUE:
            status, amount = (
                _read_steps(ctx, key, start, pos) if is_steps else _read_feature(ctx, key, start, pos)
            )
            if status != _OK:
                return status, amount
    _expect(ctx, ctx.counters[_FOUND_LIST] != _NO_LIST)
    return WRONG_LIST if _has_wrong_list(ctx, key) else _OK, 0


@helper
def _read_key(ctx: _Context, key: int) -> tuple[int, int]:
    slot, mask_slot = ctx.keys[key, SLOT], ctx.keys[key, MASK_SLOT]
    is_present = ctx.keys[key, _BODY] == ctx.counters[_ATTEMPT]
    _begin_feature(ctx, ctx.levels[ROWS, COUNT] - 1)
    status, amount = _read_entry(ctx, key) if is_present else (_OK, 0)
    count = ctx.counters[_VALUES]
    if status != _OK or ctx.slots[slot, LEVEL] != ROWS:
        _expect(ctx, is_present)
        return status, amount
    if mask_slot == NO_SLOT and count == 0:
        return NO_VALUE, 0
    if mask_slot != NO_SLOT:
        _expect(ctx, is_present == (count == 1))
        store(
            ctx.arena, columns.cell(ctx.slots, mask_slot, ctx.levels[ROWS, COUNT] - 1), np.uint8(count == 1)
        )
    return SEVERAL_VALUES if count > 1 else _OK, 0


@helper
def _read_body(ctx: _Context, start: int, end: int) -> tuple[int, int, int]:
    """Return (status, the key that it is about or the hash of the new keys, amount)."""
    ctx.counters[_ATTEMPT] += 1
    ctx.counters[_NEW_KEYS] = ctx.counters[_NEW_KEYS_HASH] = 0
    ctx.counters[_CANONICAL], ctx.counters[_MESSAGE_BYTES] = True, ctx.levels[ROWS, ITEM_BYTES] + end - start
    status = TOO_LARGE if ctx.counters[_MESSAGE_BYTES] > ctx.limit_bytes else _note_entries(ctx, start, end)
    if status != _OK:
        return status, NO_KEY, 0
    for key in range(ctx.declared):
        if ctx.keys[key, SLOT] != NO_SLOT:
            status, amount = _read_key(ctx, key)
            if status == NO_VALUE and ctx.counters[EVOLVES]:  # What is new is that it can be null.
                name_start = ctx.keys[key, NAME_START]
                _note_new_key(ctx, _MISSING, name_start, name_start + ctx.keys[key, NAME_BYTES])
            elif status != _OK:
                return status, key, amount
    return (NEW_KEYS, ctx.counters[_NEW_KEYS_HASH], 0) if ctx.counters[_NEW_KEYS] else (_OK, NO_KEY, 0)


@kernel
def index_keys(data: Bytes, keys: Ints, declared: int, table: Ints) -> None:
    hash_table.empty(table)
    for key in range(declared):
        hash_table.put(table, data, (keys[key, MAP], keys[key, NAME_START], keys[key, NAME_BYTES]), key + 1)


@kernel
def decode_bodies(
    bodies: tuple[Bytes, Ints, Ints, Ints],
    batch: BatchArrays,
    scratch: tuple[Ints, Ints, Ints, Ints],
    originals: Ints,
    declared: int,
    first_body: int,
    failures: Ints,
    limit_bytes: int,
) -> tuple[int, int, int, int]:
    """A driver's Step. A fault's `where` is a key or NO_KEY, and for NEW_KEYS their hash."""
    data, starts, ends, plans = bodies
    ctx = _Context(data, *batch, *scratch, declared, limit_bytes)
    for body in range(first_body, len(starts)):
        if ctx.counters[_BATCH_BYTES] >= limit_bytes:
            return BATCH_FULL, body, 0, 0
        if plans[body] == SKIP:
            continue
        columns.mark(ctx.levels)
        row = ctx.levels[ROWS, COUNT]
        ctx.levels[ROWS, COUNT] += 1
        status, key, amount = _read_body(ctx, starts[body], ends[body])
        if status != _OK:
            columns.roll_back(ctx.arena, ctx.slots, ctx.levels)
            if status == NEEDS_CAPACITY:
                return status, body, ctx.counters[_FULL_LEVEL], amount
            failures[body, STATUS], failures[body, WHERE] = status, key
            continue
        ctx.counters[_BATCH_BYTES] += ctx.counters[_MESSAGE_BYTES]
        originals[row, 0] = starts[body]
        originals[row, 1] = ends[body] - starts[body] if ctx.counters[_CANONICAL] else _NOT_CANONICAL
    return FINISHED, len(starts), 0, 0
