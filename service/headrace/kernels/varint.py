"""Base-128 varints, as Avro and Protobuf write them."""

import numpy as np

from headrace.kernels.jit import Bytes, helper
from headrace.kernels.memory import load, store

MAX_VARINT_BYTES = 10
BITS_PER_BYTE = 7
MORE = 0x80
PAYLOAD = 0x7F

# What a read gives in place of the next position when it fails.
CUT_SHORT = -1
TOO_LONG = -2


@helper
def read_varint(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    """Return (the 64 bits as a signed value, next position). The position is negative on failure."""
    bits = 0
    for index in range(MAX_VARINT_BYTES):
        if pos + index >= end:
            return 0, CUT_SHORT
        byte = np.int64(load(data, pos + index, np.uint8))
        bits |= (byte & PAYLOAD) << (BITS_PER_BYTE * index)  # type: ignore[assignment]
        if byte < MORE:
            overflows = index == MAX_VARINT_BYTES - 1 and byte > 1  # The tenth byte has room for one bit.
            return bits, TOO_LONG if overflows else pos + index + 1
    return 0, TOO_LONG


@helper
def shift_right(bits: int, count: int) -> int:
    """A shift that treats the value as unsigned."""
    return np.int64(np.uint64(bits) >> np.uint64(count))  # type: ignore[return-value]


@helper
def unzigzag(bits: int) -> int:
    return shift_right(bits, 1) ^ -(bits & 1)


@helper
def read_zigzag(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    bits, pos = read_varint(data, pos, end)
    return unzigzag(bits), pos


@helper
def varint_size(bits: int) -> int:
    size = 1
    while bits & ~PAYLOAD:
        bits = shift_right(bits, BITS_PER_BYTE)
        size += 1
    return size


@helper
def write_varint(out: Bytes, pos: int, bits: int) -> int:
    """Return the next position."""
    while bits & ~PAYLOAD:
        store(out, pos, np.uint8(bits | MORE))
        bits = shift_right(bits, BITS_PER_BYTE)
        pos += 1
    store(out, pos, np.uint8(bits))
    return pos + 1
