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
    cell,
    first_item,
    get_span,
)
from headrace.kernels.crc32c import CRC_BYTES, HEADER_BYTES, LENGTH_BYTES, masked_crc
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import copy, load, store
from headrace.kernels.varint import MAX_VARINT_BYTES, MORE, PAYLOAD, varint_size, write_varint

# Columns of the entry table, which has a row for each key of an Example.
_SLOT, _MASK_SLOT, _KEY_END, _KEY_BYTES = range(4)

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


def _header_word(*last_bytes: int) -> int:
    return int.from_bytes(bytes(last_bytes).rjust(WORD, b"\0"), "little")


# The headers before a number, as they would be if it had no bytes, and what each of its bytes adds to them.
_FLOAT_TAGS = _header_word(MAP_VALUE, 2 * _SHORT_HEADER, FLOAT_LIST, _SHORT_HEADER, FIELD_1, 0)
_INT64_TAGS = _header_word(MAP_VALUE, 2 * _SHORT_HEADER, INT64_LIST, _SHORT_HEADER, FIELD_1, 0)
_EACH_LENGTH = _header_word(0, 1, 0, 1, 0, 1)

_NO_ORIGINALS = np.empty((0, 2), np.int64)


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
            keys += name.encode()
            entries.append((slots[name], slots[mask] if mask else NO_SLOT, len(keys), len(name.encode())))
        self._keys = as_bytes(keys)
        self._entries = np.array(entries, np.int64).reshape(-1, _KEY_BYTES + 1)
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
    if value & ~PAYLOAD == 0:
        store(out, pos - 1, np.uint8(value))
        return pos - 1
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
def _prepend_key(out: Bytes, end: int, keys: Bytes, key_end: int, length: int) -> int:
    """Whole blocks copy faster than an exact length. What they spill is overwritten next."""
    for done in range(0, length, _BLOCK):
        copy(out, end - done - _BLOCK, keys, key_end - done - _BLOCK, _BLOCK)
    return _prepend_header(out, end - length, FIELD_1, end)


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
def _prepend_scalar(out: Bytes, end: int, arena: Bytes, slots: Ints, slot: int, row: int) -> int:
    """Write a map's value that holds one number. Its three headers are short, and go in one store."""
    if slots[slot, KIND] == FLOAT32:
        pos, tags = end - _FLOAT_BYTES, _FLOAT_TAGS
        copy(out, pos, arena, slots[slot, START] + row * _FLOAT_BYTES, _FLOAT_BYTES)
    else:
        pos, tags = (
            _prepend_varint(out, end, load(arena, slots[slot, START] + row * WORD, np.int64)),
            _INT64_TAGS,
        )
    store(out, pos - WORD, np.int64(tags + (end - pos) * _EACH_LENGTH))
    return pos - _SCALAR_HEADER_BYTES


@helper
def _find_items(arena: Bytes, slots: Ints, levels: Ints, row: int, ranges: Ints) -> None:
    """Set `ranges` to the items that one row holds at each level."""
    ranges[ROWS, 0], ranges[ROWS, 1] = row, row + 1
    for level in range(1, len(levels)):
        for edge in range(2):
            ranges[level, edge] = first_item(arena, slots, levels, level, ranges[levels[level, PARENT], edge])


@helper
def _frame(out: Bytes, start: int, end: int) -> int:
    header = start - HEADER_BYTES
    store(out, end, np.uint32(masked_crc(out, start, end)))
    store(out, header, np.int64(end - start))
    store(out, header + LENGTH_BYTES, np.uint32(masked_crc(out, header, header + LENGTH_BYTES)))
    return header


@kernel
def _encode(
    columns: tuple[Bytes, Ints, Ints, Bytes],
    originals: Ints,
    entries: Ints,
    keys: Bytes,
    ranges: Ints,
    rows: Ints,
    out: Bytes,
    bounds: Ints,
) -> None:
    arena, slots, levels, heap = columns
    bounds[len(rows)] = len(out)
    for index in range(len(rows) - 1, -1, -1):
        row = rows[index]
        pos = example_end = bounds[index + 1] - CRC_BYTES
        if len(originals) and originals[row, 1] >= 0:
            start, length = originals[row, 0], originals[row, 1]
            copy(out, pos - length, heap, start, length)
            bounds[index] = _frame(out, pos - length, example_end)
            continue
        _find_items(arena, slots, levels, row, ranges)
        for entry in range(len(entries) - 1, -1, -1):
            slot, mask_slot, end = entries[entry, _SLOT], entries[entry, _MASK_SLOT], pos
            if mask_slot != NO_SLOT and not load(arena, cell(slots, mask_slot, row), np.uint8):
                continue
            level, kind = slots[slot, LEVEL], slots[slot, KIND]
            if level == ROWS and (kind == FLOAT32 or kind == INT64):  # noqa: SIM109
                pos = _prepend_scalar(out, pos, arena, slots, slot, row)
            else:
                pos = _prepend_list(out, pos, arena, slots, heap, slot, ranges[level, 0], ranges[level, 1])
                pos = _prepend_header(out, pos, MAP_VALUE, end)
            pos = _prepend_key(out, pos, keys, entries[entry, _KEY_END], entries[entry, _KEY_BYTES])
            pos = _prepend_header(out, pos, FIELD_1, end)
        bounds[index] = _frame(out, _prepend_header(out, pos, FIELD_1, example_end), example_end)
