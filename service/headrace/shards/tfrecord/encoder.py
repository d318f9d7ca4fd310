"""Writes rows of a Batch as `tf.train.Example`s in TFRecord frames.

A protobuf states each length before the bytes that it counts. Writing from the end of the buffer towards
its start learns every length just before it is needed, so one pass is enough.
"""

from typing import NamedTuple

import numpy as np

from headrace.features.batch import Batch, Layout
from headrace.features.feature import FeatureSet
from headrace.kernels.columns import (
    BOOL,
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
    SPLITS_SLOT,
    START,
    WORD,
    first_item,
    get_span,
)
from headrace.kernels.crc32c import CRC_BYTES, HEADER_BYTES, LENGTH_BYTES, masked_crc, two_masked_crcs
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import copy, load, store
from headrace.kernels.varint import (
    MAX_VARINT_BYTES,
    MORE,
    WORD_PAYLOAD,
    varint_as_word,
    varint_size,
    write_varint,
)

# Columns of the entry table, which has a row for each key of an Example.
# A single number has a *prefix*: all the bytes of its entry before the number's own, made in advance.
_SLOT, _MASK_SLOT, _KEY_END, _KEY_BYTES, _PREFIX_BYTES = range(5)

# Protobuf tags. Example.features, a map's entry, its key and every list's values are all field 1.
FIELD_1, MAP_VALUE = 0x0A, 0x12
BYTES_LIST, FLOAT_LIST, INT64_LIST = 0x0A, 0x12, 0x1A

_FLOAT_BYTES = 4
_BYTE_BITS = 8
_SHORT_HEADER = 2
_LONGEST_HEADER = 1 + MAX_VARINT_BYTES
_HEADERS_PER_ENTRY = 5
_BLOCK = 32
_SCALAR_HEADER_BYTES = 3 * _SHORT_HEADER
_SHORT_KEY_BYTES = MORE - 1 - _SHORT_HEADER - _SCALAR_HEADER_BYTES - MAX_VARINT_BYTES
"""With a key no longer than this, each length in a single number's entry takes one byte."""
_EACH_LENGTH = int.from_bytes(bytes([0, 0, 0, 1, 0, 1, 0, 1]), "little")
"""What each byte of an integer adds to the last word of its prefix."""

_NO_ORIGINALS = np.empty((0, 2), np.int64)
_FRAMED_AT_ONCE = 16

_Columns = tuple[Bytes, Ints, Ints, Bytes]
"""A batch's arena, slots, levels and heap."""


class Records(NamedTuple):
    data: Bytes
    """Whole TFRecord frames. It is a view of the encoder's buffer, good until the next `encode`."""
    bounds: Ints
    """Record i is `data[bounds[i] : bounds[i + 1]]`."""


class ExampleEncoder:
    """Takes a dataset's features, so no int32. It reuses a buffer, so each thread needs its own."""

    def __init__(self, layout: Layout) -> None:
        keys = bytearray(_BLOCK)  # Keys are copied in whole blocks, which may reach back before the first.
        entries, slots = [], slots_by_key(layout)
        for name, mask in stored_keys(layout.features):
            key, slot = name.encode(), slots[name]
            kind, level = layout.slots[slot, [KIND, LEVEL]]
            has_prefix = level == ROWS and kind in (FLOAT32, INT64) and len(key) <= _SHORT_KEY_BYTES
            prefix = _prefix(key, kind) if has_prefix else b""
            keys += prefix or key
            entries.append((slot, slots[mask] if mask else NO_SLOT, len(keys), len(key), len(prefix)))
        self._keys = as_bytes(keys)
        self._entries = np.array(entries, np.int64).reshape(-1, _PREFIX_BYTES + 1)
        self._ranges = np.zeros((len(layout.levels), 2), np.int64)
        self._buffer = np.empty(0, np.uint8)

    def encode(self, batch: Batch, rows: Ints | None = None) -> Records:
        """Encode all the rows, or the distinct ones given, in that order."""
        rows = np.arange(len(batch)) if rows is None else np.ascontiguousarray(rows, np.int64)
        room = _most_bytes(batch.arena, batch.slots, batch.levels, self._entries)
        originals = _NO_ORIGINALS if batch.originals is None else batch.originals
        room += 0 if batch.originals is None else len(batch.heap)
        if room > len(self._buffer):
            self._buffer = np.empty(room, np.uint8)
        bounds = np.empty(len(rows) + 1, np.int64)
        columns = (batch.arena, batch.slots, batch.levels, as_bytes(batch.heap))
        _encode(columns, originals, self._entries, self._keys, self._ranges, rows, self._buffer, bounds)
        return Records(self._buffer[bounds[0] :], bounds - bounds[0])


def _prefix(key: bytes, kind: int) -> bytes:
    """An integer's lengths are as they would be if it had no bytes."""
    list_tag, size = (FLOAT_LIST, _FLOAT_BYTES) if kind == FLOAT32 else (INT64_LIST, 0)
    value = bytes([MAP_VALUE, 2 * _SHORT_HEADER + size, list_tag, _SHORT_HEADER + size, FIELD_1, size])
    return bytes([FIELD_1, _SHORT_HEADER + len(key) + len(value) + size, FIELD_1, len(key)]) + key + value


def stored_keys(features: FeatureSet) -> list[tuple[str, str | None]]:
    """Each key of an Example in order, with the mask that leaves it out where it is false."""
    values = [each for each in features if each.name not in features.implied_masks]
    inner = {level for each in features for level in each.levels[1:]}
    return [
        *((each.name, each.mask if each.omitted_when_null else None) for each in values),
        *((level.lengths_name, None) for level in features.levels if level in inner),
    ]


def slots_by_key(layout: Layout) -> dict[str, int]:
    """The slot of each feature, and of the lengths of each inner array."""
    return {name: slot for slot, name in enumerate(layout.features.names)} | {
        array.lengths_name: int(layout.levels[level, SPLITS_SLOT])
        for level, array in enumerate(layout.features.levels, 1)
        if layout.levels[level, PARENT] != ROWS
    }


@kernel
def _most_bytes(arena: Bytes, slots: Ints, levels: Ints, entries: Ints) -> int:
    rows = levels[ROWS, COUNT]
    total: int = _BLOCK + rows * (HEADER_BYTES + _LONGEST_HEADER + CRC_BYTES)
    for entry in range(len(entries)):
        slot = entries[entry, _SLOT]
        values = levels[slots[slot, LEVEL], COUNT]
        total += rows * (entries[entry, _KEY_BYTES] + _HEADERS_PER_ENTRY * _LONGEST_HEADER)
        total += values * (_FLOAT_BYTES if slots[slot, KIND] == FLOAT32 else _LONGEST_HEADER)
        if slots[slot, KIND] == SPAN:
            for item in range(values):
                total += get_span(arena, slots, slot, item)[1]
    return total


@helper
def _prepend_varint(out: Bytes, pos: int, value: int) -> int:
    """It may spill over the bytes before it, which are written next."""
    if value & ~WORD_PAYLOAD == 0:
        word, size = varint_as_word(value)
        store(out, pos - WORD, np.int64(word << (WORD - size) * _BYTE_BITS))
        return pos - size
    pos -= varint_size(value)
    write_varint(out, pos, value)
    return pos


@helper
def _prepend_header(out: Bytes, pos: int, tag: int, end: int) -> int:
    """Make the bytes from `pos` to `end` a length-delimited field."""
    length = end - pos
    if length < MORE:
        store(out, pos - _SHORT_HEADER, np.uint16(tag | length << _BYTE_BITS))
        return pos - _SHORT_HEADER
    pos = _prepend_varint(out, pos, length) - 1
    store(out, pos, np.uint8(tag))
    return pos


@helper
def _prepend_bytes(out: Bytes, end: int, source: Bytes, start: int, length: int) -> int:
    copy(out, end - length, source, start, length)
    return _prepend_header(out, end - length, FIELD_1, end)


@helper
def _prepend_blocks(out: Bytes, end: int, keys: Bytes, key_end: int, length: int) -> int:
    """Whole blocks copy faster than an exact length. What they spill is overwritten next."""
    copy(out, end - _BLOCK, keys, key_end - _BLOCK, _BLOCK)
    done = _BLOCK
    while done < length:
        done += _BLOCK
        copy(out, end - done, keys, key_end - done, _BLOCK)
    return end - length


@helper
def _prepend_floats(out: Bytes, end: int, arena: Bytes, at: int, count: int) -> int:
    if count == 1:
        return _prepend_bytes(out, end, arena, at, _FLOAT_BYTES)
    return _prepend_bytes(out, end, arena, at, count * _FLOAT_BYTES) if count else end


@helper
def _integer(arena: Bytes, kind: int, start: int, item: int) -> int:
    """A value, a mask or an array's length."""
    if kind == BOOL:
        return int(load(arena, start + item, np.uint8))
    value: int = load(arena, start + item * WORD, np.int64)
    return value if kind == INT64 else value - load(arena, start + (item - 1) * WORD, np.int64)


@helper
def _prepend_list(
    out: Bytes, end: int, arena: Bytes, slots: Ints, heap: Bytes, slot: int, first: int, last: int
) -> int:
    """Write the Feature that holds items `first` up to `last` of a slot."""
    kind, start, pos = slots[slot, KIND], slots[slot, START], end
    if kind == FLOAT32:
        pos = _prepend_floats(out, end, arena, start + first * _FLOAT_BYTES, last - first)
        return _prepend_header(out, pos, FLOAT_LIST, end)
    if kind == SPAN:
        for item in range(last - 1, first - 1, -1):
            at, length = get_span(arena, slots, slot, item)
            pos = _prepend_bytes(out, pos, heap, at, length)
        return _prepend_header(out, pos, BYTES_LIST, end)
    if kind == FLOAT64:
        for item in range(last - 1, first - 1, -1):
            pos = _prepend_bytes(out, pos, arena, start + item * WORD, WORD)
        return _prepend_header(out, pos, BYTES_LIST, end)
    for item in range(last - 1, first - 1, -1):
        pos = _prepend_varint(out, pos, _integer(arena, kind, start, item))
    pos = _prepend_header(out, pos, FIELD_1, end) if first < last else pos
    return _prepend_header(out, pos, INT64_LIST, end)


@helper
def _prepend_number(
    out: Bytes,
    end: int,
    arena: Bytes,
    kind: int,
    start: int,
    row: int,
    keys: Bytes,
    key_end: int,
    length: int,
) -> int:
    """Write the whole entry of a single number. Its prefix has `length` bytes."""
    if kind == FLOAT32:
        copy(out, end - _FLOAT_BYTES, arena, start + row * _FLOAT_BYTES, _FLOAT_BYTES)
        return _prepend_blocks(out, end - _FLOAT_BYTES, keys, key_end, length)
    number = _prepend_varint(out, end, load(arena, start + row * WORD, np.int64))
    pos = _prepend_blocks(out, number, keys, key_end, length)
    store(out, number - WORD, np.int64(load(keys, key_end - WORD, np.int64) + (end - number) * _EACH_LENGTH))
    store(out, pos + 1, np.uint8(end - pos - _SHORT_HEADER))
    return pos


@helper
def _find_items(arena: Bytes, slots: Ints, levels: Ints, row: int, ranges: Ints) -> None:
    """Set `ranges` to the items that one row holds at each level."""
    ranges[ROWS, 0], ranges[ROWS, 1] = row, row + 1
    for level in range(1, len(levels)):
        for edge in range(2):
            ranges[level, edge] = first_item(arena, slots, levels, level, ranges[levels[level, PARENT], edge])


@helper
def _frame_two(out: Bytes, first: int, second: int, end: int) -> None:
    """Fill in the frames around two adjacent Examples. `first` may equal `second`, for just one."""
    start, other_start, other_end = first + HEADER_BYTES, second + HEADER_BYTES, end - CRC_BYTES
    first_end = second - CRC_BYTES if first < second else other_end
    crc, other_crc = two_masked_crcs(out, start, first_end, other_start, other_end)
    _frame(out, first, first_end, crc)
    _frame(out, second, other_end, other_crc)


@helper
def _frame(out: Bytes, header: int, end: int, crc: int) -> None:
    store(out, end, np.uint32(crc))
    store(out, header, np.int64(end - header - HEADER_BYTES))
    store(out, header + LENGTH_BYTES, np.uint32(masked_crc(out, header, header + LENGTH_BYTES)))


@helper
def _prepend_example(
    out: Bytes, example_end: int, columns: _Columns, entries: Ints, keys: Bytes, ranges: Ints, row: int
) -> int:
    arena, slots, levels, heap = columns
    _find_items(arena, slots, levels, row, ranges)
    pos = example_end
    for index in range(len(entries) - 1, -1, -1):
        entry, end = np.uint64(index), pos  # Numba looks at the sign of any other index.
        slot, mask_slot = np.uint64(entries[entry, _SLOT]), entries[entry, _MASK_SLOT]
        key_end, prefix_bytes = entries[entry, _KEY_END], entries[entry, _PREFIX_BYTES]
        is_present = (
            1 if mask_slot == NO_SLOT else load(arena, slots[np.uint64(mask_slot), START] + row, np.uint8)
        )
        if prefix_bytes:
            kind, start = slots[slot, KIND], slots[slot, START]
            pos = _prepend_number(out, end, arena, kind, start, row, keys, key_end, prefix_bytes)
            pos = end - (
                (end - pos) & -is_present
            )  # Taking a null back is quicker than a mispredicted branch.
        elif is_present:
            level = slots[slot, LEVEL]
            pos = _prepend_list(
                out, pos, arena, slots, heap, entries[entry, _SLOT], ranges[level, 0], ranges[level, 1]
            )
            value = _prepend_header(out, pos, MAP_VALUE, end)
            pos = _prepend_blocks(out, value, keys, key_end, entries[entry, _KEY_BYTES])
            pos = _prepend_header(out, _prepend_header(out, pos, FIELD_1, value), FIELD_1, end)
    return _prepend_header(out, pos, FIELD_1, example_end)


@kernel
def _encode(
    columns: _Columns,
    originals: Ints,
    entries: Ints,
    keys: Bytes,
    ranges: Ints,
    rows: Ints,
    out: Bytes,
    bounds: Ints,
) -> None:
    heap = columns[-1]
    bounds[len(rows)] = len(out)
    for last in range(len(rows), 0, -_FRAMED_AT_ONCE):
        first = max(0, last - _FRAMED_AT_ONCE)
        for index in range(last - 1, first - 1, -1):
            row, end = rows[index], bounds[index + 1] - CRC_BYTES
            if len(originals) and originals[row, 1] >= 0:
                pos = end - originals[row, 1]
                copy(out, pos, heap, originals[row, 0], end - pos)
            else:
                pos = _prepend_example(out, end, columns, entries, keys, ranges, row)
            bounds[index] = pos - HEADER_BYTES
        for index in range(first, last, 2):
            _frame_two(out, bounds[index], bounds[min(index + 1, last - 1)], bounds[min(index + 2, last)])
