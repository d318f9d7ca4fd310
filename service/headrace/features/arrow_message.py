"""Writes a Batch as a record batch in Arrow's IPC format, which pyarrow opens without a copy.

That takes one call for all the columns, where making each array from Python costs more than decoding it.
A *node* is Arrow's word for a column's values, or for one of the lists around them.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.features.batch import Batch
from headrace.kernels.columns import COUNT, LEVEL, NO_SLOT, ROWS, START, WIDTH, WORD
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import copy, load, store

# How a node's cells are written.
AS_THEY_ARE, AS_BITS, AS_INT32, AS_LISTS, AS_BYTES = range(5)

_FORM, _SLOT, _MASK_SLOT = range(3)

_MAX_OFFSET = 2**31 - 1
_INT32_BYTES = 4
_PAIR_BYTES = 2 * WORD
_BYTE_BITS = 8
_SHORT_BYTES = 16
_TOP_BYTE = 56
_FLAGS_TO_BITS = 0x0102040810204080
_FLAGS_TO_COUNT = 0x0101010101010101

# The header is a FlatBuffer, laid out by Arrow's Message.fbs. Only these places in it vary.
_BODY_BYTES_AT, _ROWS_AT, _NODES_AT = 32, 64, 80
_CONTINUATION, _VERSION_5, _RECORD_BATCH = -1, 4, 3


class Node(NamedTuple):
    form: int
    slot: int
    mask_slot: int


class TooLarge(Exception):
    """A node has more bytes or items than Arrow's offsets can count."""

    def __init__(self, node: int) -> None:
        self.node = node


class MessageWriter:
    """The nodes are in the order of the schema, each list before its items. Threads can share it."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = np.array(nodes, np.int64).reshape(-1, len(Node._fields))
        buffers = sum(3 if node.form == AS_BYTES else 2 for node in nodes)
        self._header = as_bytes(_header(len(nodes), buffers))

    def write(self, batch: Batch) -> tuple[Any, Ints]:
        """Return the message and, for each node of bytes, the highest byte in it."""
        size_bytes, too_large = _most_bytes(batch.arena, batch.slots, batch.levels, self._nodes)
        if too_large >= 0:
            raise TooLarge(too_large)
        message, highest = (
            pa.allocate_buffer(len(self._header) + size_bytes),
            np.zeros(len(self._nodes), np.int64),
        )
        out = np.frombuffer(message, np.uint8)
        heap = as_bytes(batch.heap)
        _write(batch.arena, batch.slots, batch.levels, heap, self._nodes, self._header, out, highest)
        return message, highest


def _header(nodes: int, buffers: int) -> bytes:
    """Each table follows its vtable, which gives its own size, the table's, and where each field is."""
    message_vtable = struct.pack("<6H", 12, 20, 16, 18, 4, 8)
    message = struct.pack("<iIqhBx", 12, 28, 0, _VERSION_5, _RECORD_BATCH)
    batch_vtable = struct.pack("<5H2x", 10, 20, 8, 4, 16)
    batch = struct.pack("<iIqI", 12, 16, 0, 12 + nodes * _PAIR_BYTES)
    vectors = struct.pack(f"<I{nodes * _PAIR_BYTES}x4xI{buffers * _PAIR_BYTES}x", nodes, buffers)
    flatbuffer = struct.pack("<I", 16) + message_vtable + message + batch_vtable + batch + vectors
    return struct.pack("<iI", _CONTINUATION, len(flatbuffer)) + flatbuffer


@helper
def _in_words(size_bytes: int) -> int:
    return (size_bytes + WORD - 1) & -WORD


@helper
def _bitmap_bytes(count: int) -> int:
    return (count + _BYTE_BITS - 1) // _BYTE_BITS


@kernel
def _most_bytes(arena: Bytes, slots: Ints, levels: Ints, nodes: Ints) -> tuple[int, int]:
    """Return (the room that the body needs, a node that is too large or else -1)."""
    total = _SHORT_BYTES
    for node in range(len(nodes)):
        form, slot = nodes[node, _FORM], nodes[node, _SLOT]
        start, count, last_offset = slots[slot, START], levels[slots[slot, LEVEL], COUNT], 0
        if form == AS_BYTES:
            for item in range(count):
                last_offset += load(arena, start + item * _PAIR_BYTES + WORD, np.int64)
            total += _in_words(last_offset)
        elif form == AS_LISTS:
            last_offset = load(arena, start + (count - 1) * WORD, np.int64)
        if last_offset > _MAX_OFFSET:
            return 0, node
        width = slots[slot, WIDTH] if form == AS_THEY_ARE else _INT32_BYTES
        total += _in_words(_bitmap_bytes(count)) + _in_words((count + 1) * width)
    return total, -1


@helper
def _is_set(arena: Bytes, at: int, width: int) -> bool:
    bits = 0
    for index in range(width):
        bits |= load(arena, at + index, np.uint8)
    return bits != 0


@helper
def _write_bits(out: Bytes, at: int, arena: Bytes, start: int, width: int, count: int) -> int:
    """Return how many are set. Flags of one byte go eight at a time."""
    ones, whole_bytes = 0, count // _BYTE_BITS if width == 1 else 0
    for index in range(whole_bytes):
        flags = load(arena, start + index * WORD, np.int64)
        store(out, at + index, np.uint8(flags * _FLAGS_TO_BITS >> _TOP_BYTE))
        ones += flags * _FLAGS_TO_COUNT >> _TOP_BYTE
    bits = 0
    for item in range(whole_bytes * _BYTE_BITS, count):
        place, is_set = item % _BYTE_BITS, _is_set(arena, start + item * width, width)
        bits = (bits if place else 0) | is_set << place
        store(out, at + item // _BYTE_BITS, np.uint8(bits))
        ones += is_set
    return ones


@helper
def _write_int32s(out: Bytes, at: int, arena: Bytes, start: int, width: int, count: int) -> None:
    for item in range(count):
        store(out, at + item * _INT32_BYTES, load(arena, start + item * width, np.int32))


@helper
def _write_bytes(
    out: Bytes, offsets_at: int, at: int, arena: Bytes, start: int, count: int, heap: Bytes
) -> int:
    """Return their size. A short value is copied with what follows it, which the next one overwrites."""
    size = 0
    for item in range(count):
        store(out, offsets_at + item * _INT32_BYTES, np.int32(size))
        first = load(arena, start + item * _PAIR_BYTES, np.int64)
        length = load(arena, start + item * _PAIR_BYTES + WORD, np.int64)
        if length <= _SHORT_BYTES and 0 <= first <= len(heap) - _SHORT_BYTES:
            copy(out, at + size, heap, first, _SHORT_BYTES)
        else:
            copy(out, at + size, heap, first, length)
        size += length
    store(out, offsets_at + count * _INT32_BYTES, np.int32(size))
    return size


@helper
def _highest_byte(data: Bytes, start: int, size: int) -> int:
    highest = np.uint8(0)
    for index in range(size):
        highest = max(highest, load(data, start + index, np.uint8))
    return int(highest)


@helper
def _put_pair(out: Bytes, at: int, first: int, second: int) -> None:
    store(out, at, np.int64(first))
    store(out, at + WORD, np.int64(second))


@helper
def _note_buffer(out: Bytes, entry: int, body: int, at: int, size: int) -> tuple[int, int]:
    """Return where the next buffer's entry in the header is, and where that buffer starts."""
    _put_pair(out, entry, at - body, size)
    return entry + _PAIR_BYTES, at + _in_words(size)


@kernel
def _write(
    arena: Bytes,
    slots: Ints,
    levels: Ints,
    heap: Bytes,
    nodes: Ints,
    header: Bytes,
    out: Bytes,
    highest: Ints,
) -> None:
    copy(out, 0, header, 0, len(header))
    at = body = len(header)
    entry = _NODES_AT + len(nodes) * _PAIR_BYTES + WORD
    for node in range(len(nodes)):
        form, slot, mask_slot = nodes[node, _FORM], nodes[node, _SLOT], nodes[node, _MASK_SLOT]
        start, width, count = slots[slot, START], slots[slot, WIDTH], levels[slots[slot, LEVEL], COUNT]
        nulls = (
            0
            if mask_slot == NO_SLOT
            else count - _write_bits(out, at, arena, slots[mask_slot, START], 1, count)
        )
        _put_pair(out, _NODES_AT + node * _PAIR_BYTES, count, nulls)
        entry, at = _note_buffer(out, entry, body, at, _bitmap_bytes(count) if nulls else 0)
        if form == AS_THEY_ARE:
            size = count * width
            copy(out, at, arena, start, size)
        elif form == AS_BITS:
            size = _bitmap_bytes(count)
            _write_bits(out, at, arena, start, width, count)
        elif form == AS_BYTES:
            offsets_at = at
            entry, at = _note_buffer(out, entry, body, at, (count + 1) * _INT32_BYTES)
            size = _write_bytes(out, offsets_at, at, arena, start, count, heap)
            highest[node] = _highest_byte(out, at, size)
        else:
            zeros = int(form == AS_LISTS)  # Row splits start with the zero before their slot.
            size = (zeros + count) * _INT32_BYTES
            _write_int32s(out, at, arena, start - zeros * WORD, width, zeros + count)
        entry, at = _note_buffer(out, entry, body, at, size)
    store(out, _ROWS_AT, np.int64(levels[ROWS, COUNT]))
    store(out, _BODY_BYTES_AT, np.int64(at - body))
