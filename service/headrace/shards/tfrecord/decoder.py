"""Reads the Examples in a dataset's TFRecord shards back into Batches. It is the inverse of encoder.py.

It relies on what the writer guarantees: each key appears at most once, and numbers are packed. So it is
several times quicker than decode/example/, which takes any Example. It still checks every bound.
"""

from collections.abc import Generator
from typing import BinaryIO, NamedTuple

import numpy as np

from headrace.config import Compression
from headrace.errors import DamagedFile
from headrace.features.batch import Batch, Layout
from headrace.features.feature import FeatureSet
from headrace.kernels import wire
from headrace.kernels.columns import (
    BOOL,
    CAPACITY,
    COUNT,
    FLOAT32,
    FLOAT64,
    ITEM_BYTES,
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
    put_span,
)
from headrace.kernels.crc32c import CRC_BYTES, HEADER_BYTES, crc32c
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import copy, load, store
from headrace.kernels.varint import MORE, read_varint
from headrace.shards.tfrecord.encoder import (
    BYTES_LIST,
    FIELD_1,
    FLOAT_LIST,
    INT64_LIST,
    MAP_VALUE,
    slots_by_key,
    stored_keys,
)
from headrace.shards.tfrecord.scan import scan_shard
from headrace.text import printable

# Columns of the key table. The slots are NO_SLOT for what is not wanted.
_NAME_START, _NAME_BYTES, _SLOT, _MASK_SLOT = range(4)
_NO_KEY = _BAD = -1

_SHORT_HEADER = 2
_BYTE_BITS, _BYTE_MASK = 8, 0xFF
_BLOCK_BYTES = 2 * 2**20
_MARGIN = 1.125


class TFRecordReader:
    """A ShardReader (shards/format.py)."""

    def __init__(self, stored: FeatureSet, wanted: FeatureSet, compression: Compression) -> None:
        self._layout, self._compression = Layout(wanted), compression
        self._keys, self._names = _key_table(stored, self._layout)
        self._index = np.full(1 << (2 * len(self._keys)).bit_length(), _NO_KEY)
        _index_keys(self._keys, self._names, self._index)
        self._required = np.setdiff1d(self._keys[self._keys[:, _MASK_SLOT] == NO_SLOT, _SLOT], [NO_SLOT])
        self._has_bytes = bool((self._layout.slots[:, KIND] == SPAN).any())
        self._items_per_row = np.zeros(len(self._layout.levels))
        # A null takes no room in a record, so a block of them can decode to far more than its size.
        self._max_rows = 1 + _BLOCK_BYTES // max(1, int(self._layout.levels[ROWS, ITEM_BYTES]))

    def read(
        self, file: BinaryIO, name: str, skip: int = 0, span: range | None = None
    ) -> Generator[Batch, None, None]:
        for block in scan_shard(file, span, name, self._compression, _BLOCK_BYTES):
            for first in range(skip, len(block), self._max_rows):
                bounds = block.bounds[first : first + self._max_rows + 1]
                if (batch := self._decode(block.data, bounds)) is None:
                    raise DamagedFile(
                        f"{printable(name)} is damaged after offset {block.offset}: "
                        "its records do not hold the features that the dataset lists"
                    )
                yield batch
            skip = max(skip - len(block), 0)

    def _decode(self, data: bytes, bounds: Ints) -> Batch | None:
        rows, slots = len(bounds) - 1, self._layout.slots
        counts = (self._items_per_row * rows * _MARGIN).astype(np.int64)
        counts[ROWS] = rows
        while True:  # A second try, with the exact room, if an array holds more than was expected.
            batch = Batch(self._layout, *self._layout.allocate(counts), data if self._has_bytes else b"")
            filled = np.zeros(len(slots), np.int64)
            columns = batch.arena, batch.slots, batch.levels, filled
            if not _read_records(as_bytes(data), bounds, self._keys, self._names, self._index, columns):
                return None
            counts[1:] = 0
            np.maximum.at(counts, slots[:, LEVEL], filled)
            if (counts <= batch.levels[:, CAPACITY]).all():
                break
        batch.levels[:, COUNT], self._items_per_row = counts, counts / rows
        is_whole = (filled[self._required] == counts[slots[self._required, LEVEL]]).all()
        return batch if is_whole and _finish_arrays(batch) else None


def _key_table(stored: FeatureSet, layout: Layout) -> tuple[Ints, Bytes]:
    """A row for every stored key, in the order in which the encoder writes them, and their names."""
    names, rows, slots = bytearray(), [], slots_by_key(layout)
    for key, mask in stored_keys(stored):
        mask_slot = slots.get(mask, NO_SLOT) if mask else NO_SLOT
        rows.append((len(names), len(key.encode()), slots.get(key, NO_SLOT), mask_slot))
        names += key.encode()
    return np.array(rows, np.int64).reshape(-1, _MASK_SLOT + 1), as_bytes(names)


def _finish_arrays(batch: Batch) -> bool:
    """Turn lengths into row splits. False if they disagree with the values or with a shape."""
    for level, array in enumerate(batch.features.levels, 1):
        splits, count = batch.row_splits(level), batch.levels[level, COUNT]
        shortest, longest = (0, count) if array.size is None else (array.size, array.size)
        if ((splits[1:] < shortest) | (splits[1:] > longest)).any():
            return False
        if np.cumsum(splits, out=splits)[-1] != count:
            return False
    return True


class _Columns(NamedTuple):
    arena: Bytes
    slots: Ints
    levels: Ints
    filled: Ints
    """How many values each slot has been given. Those past its level's CAPACITY are only counted."""


@kernel
def _index_keys(keys: Ints, names: Bytes, index: Ints) -> None:
    """Fill a hash table, whose size is a power of two, with the rows of the key table."""
    for key in range(len(keys)):
        start = keys[key, _NAME_START]
        place = crc32c(names, start, start + keys[key, _NAME_BYTES])
        while index[place & (len(index) - 1)] != _NO_KEY:
            place += 1
        index[place & (len(index) - 1)] = key


@helper
def _is_key(data: Bytes, start: int, length: int, keys: Ints, names: Bytes, key: int) -> bool:
    if keys[key, _NAME_BYTES] != length:
        return False
    name, difference = keys[key, _NAME_START], 0
    if length < WORD:
        for at in range(length):
            difference |= load(data, start + at, np.int8) ^ load(names, name + at, np.int8)
        return difference == 0
    at = length - WORD
    while at > 0:
        difference |= load(data, start + at, np.int64) ^ load(names, name + at, np.int64)
        at -= WORD
    return difference == 0 and bool(load(data, start, np.int64) == load(names, name, np.int64))


@helper
def _look_up(data: Bytes, start: int, end: int, keys: Ints, names: Bytes, index: Ints) -> int:
    place = crc32c(data, start, end)
    while True:
        key: int = index[place & (len(index) - 1)]
        if key == _NO_KEY or _is_key(data, start, end - start, keys, names, key):
            return key
        place += 1


@helper
def _field(data: Bytes, pos: int, end: int, tag: int) -> tuple[int, int]:
    """Return where the contents of the expected field start and end. The end is negative on failure."""
    if pos < 0 or pos + _SHORT_HEADER > end:
        return _BAD, _BAD
    header = np.int64(load(data, pos, np.uint16))
    if header & _BYTE_MASK != tag:
        return _BAD, _BAD
    stop = pos + _SHORT_HEADER + (header >> _BYTE_BITS)
    if header >> _BYTE_BITS < MORE:
        return pos + _SHORT_HEADER, stop if stop <= end else _BAD  # type: ignore[return-value]
    return wire.read_delimited(data, pos + 1, end)


@helper
def _read_floats(data: Bytes, pos: int, end: int, out: _Columns, slot: int, item: int, room: int) -> int:
    """Like the next two, it writes a list's values from `item` on, and returns their number, or _BAD."""
    pos, end = _field(data, pos, end, FLOAT_LIST)
    if pos == end:
        return 0 if end >= 0 else _BAD
    pos, end = _field(data, pos, end, FIELD_1)
    if end < 0 or (end - pos) % wire.FIXED32_BYTES:
        return _BAD
    count, at = (end - pos) // wire.FIXED32_BYTES, out.slots[slot, START] + item * wire.FIXED32_BYTES
    if count == 1 and room > 0:  # A constant size makes the copy one instruction.
        copy(out.arena, at, data, pos, wire.FIXED32_BYTES)
    elif count <= room:
        copy(out.arena, at, data, pos, end - pos)
    return count


@helper
def _read_integers(data: Bytes, pos: int, end: int, out: _Columns, slot: int, item: int, room: int) -> int:
    pos, end = _field(data, pos, end, INT64_LIST)
    if pos != end:
        pos, end = _field(data, pos, end, FIELD_1)
    count = 0
    while 0 <= pos < end:
        value, pos = read_varint(data, pos, end)
        if count < room and out.slots[slot, KIND] == BOOL:
            store(out.arena, cell(out.slots, slot, item + count), np.uint8(value != 0))
        elif count < room:
            store(out.arena, cell(out.slots, slot, item + count), np.int64(value))
        count += 1
    return count if pos == end and end >= 0 else _BAD


@helper
def _read_strings(data: Bytes, pos: int, end: int, out: _Columns, slot: int, item: int, room: int) -> int:
    """A float64 is stored as its eight bytes."""
    pos, end = _field(data, pos, end, BYTES_LIST)
    count, is_double = 0, out.slots[slot, KIND] == FLOAT64
    while 0 <= pos < end:
        start, pos = _field(data, pos, end, FIELD_1)
        if pos < 0 or (is_double and pos - start != WORD):
            return _BAD
        if count < room and is_double:
            copy(out.arena, cell(out.slots, slot, item + count), data, start, WORD)
        elif count < room:
            put_span(out.arena, out.slots, slot, item + count, start, pos - start)
        count += 1
    return count if end >= 0 else _BAD


@helper
def _read_value(data: Bytes, pos: int, end: int, out: _Columns, slot: int, row: int) -> bool:
    pos, end = _field(data, pos, end, MAP_VALUE)
    kind, level = out.slots[slot, KIND], out.slots[slot, LEVEL]
    item = row if level == ROWS else out.filled[slot]
    room = 1 if level == ROWS else out.levels[level, CAPACITY] - item
    if kind == FLOAT32:
        count = _read_floats(data, pos, end, out, slot, item, room)
    elif kind == SPAN or kind == FLOAT64:  # noqa: SIM109
        count = _read_strings(data, pos, end, out, slot, item, room)
    else:
        count = _read_integers(data, pos, end, out, slot, item, room)
    out.filled[slot] += count
    if level == ROWS:
        return count == 1
    if out.levels[level, PARENT] == ROWS:  # Only inner arrays have a key for their lengths.
        store(out.arena, cell(out.slots, out.levels[level, SPLITS_SLOT], row), np.int64(count))
    return count != _BAD


@kernel
def _read_records(
    data: Bytes, bounds: Ints, keys: Ints, names: Bytes, index: Ints, columns: tuple[Bytes, Ints, Ints, Ints]
) -> bool:
    """False if a record is not one of the dataset's Examples."""
    out = _Columns(*columns)
    for row in range(len(bounds) - 1):
        pos, end = _field(data, bounds[row] + HEADER_BYTES, bounds[row + 1] - CRC_BYTES, FIELD_1)
        if end < 0 and bounds[row + 1] - bounds[row] > HEADER_BYTES + CRC_BYTES:
            return False
        key = 0
        while pos < end:
            entry, pos = _field(data, pos, end, FIELD_1)
            name, value = _field(data, entry, pos, FIELD_1)
            if value < 0:
                return False
            if key == len(keys) or not _is_key(data, name, value - name, keys, names, key):
                key = _look_up(data, name, value, keys, names, index)
            if key == _NO_KEY:
                return False
            if keys[key, _MASK_SLOT] != NO_SLOT:
                store(out.arena, out.slots[keys[key, _MASK_SLOT], START] + row, np.uint8(True))
            if keys[key, _SLOT] != NO_SLOT and not _read_value(data, value, pos, out, keys[key, _SLOT], row):
                return False
            key += 1
    return True
