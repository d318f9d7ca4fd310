"""Base-128 varints, as Avro and Protobuf write them."""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from headrace.kernels.jit import Bytes, helper
from headrace.kernels.memory import load, store

MAX_VARINT_BYTES = 10
BITS_PER_BYTE = 7
MORE = 0x80
PAYLOAD = 0x7F
WORD_PAYLOAD = 2**56 - 1
"""The bits that a varint of eight bytes can hold."""

_WORD_BYTES = _BYTE_BITS = 8
_WORD_BITS = 64
_EVERY_MORE = ~0x7F7F7F7F7F7F7F7F
# The low half of each pair of bytes, of each four, and of the word, when the half's payloads have no gaps.
_ONE_PAYLOAD, _TWO_PAYLOADS, _FOUR_PAYLOADS = 0x007F007F007F007F, 0x00003FFF00003FFF, 0x000000000FFFFFFF

# What a read gives in place of the next position when it fails.
CUT_SHORT = -1
TOO_LONG = -2


@helper
def shift_right(bits: int, count: int) -> int:
    """A shift that treats the value as unsigned."""
    return np.int64(np.uint64(bits) >> np.uint64(count))  # type: ignore[return-value]


@helper
def _join_payloads(word: int) -> int:
    """Close the gaps between the bytes' seven bits: within pairs, then fours, then the whole word."""
    word &= ~_EVERY_MORE
    word = word & _ONE_PAYLOAD | (word & ~_ONE_PAYLOAD) >> 1
    word = word & _TWO_PAYLOADS | (word & ~_TWO_PAYLOADS) >> 2
    return word & _FOUR_PAYLOADS | (word & ~_FOUR_PAYLOADS) >> 4


@helper
def varint_in_word(word: int) -> tuple[int, int]:
    """Return (the bits, the size) of the varint that a word starts with. The size is 9 if it is longer.

    It has no branch, where a loop would mispredict its last turn.
    """
    last_bytes = ~word & _EVERY_MORE
    size = trailing_zeros(last_bytes) // _BYTE_BITS + 1
    return _join_payloads(word & (last_bytes ^ (last_bytes - 1))), size


@helper
def read_varint(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    """Return (the 64 bits as a signed value, next position). The position is negative on failure."""
    if pos < end and load(data, pos, np.uint8) < MORE:
        return np.int64(load(data, pos, np.uint8)), pos + 1  # type: ignore[return-value]
    if pos + _WORD_BYTES <= len(data):
        bits, size = varint_in_word(load(data, pos, np.int64))
        if size <= _WORD_BYTES:
            return bits, pos + size if pos + size <= end else CUT_SHORT
    bits = shift = 0
    while pos < end:
        byte = np.int64(load(data, pos, np.uint8))
        bits |= (byte & PAYLOAD) << shift  # type: ignore[assignment]
        pos, shift = pos + 1, shift + BITS_PER_BYTE
        if shift == MAX_VARINT_BYTES * BITS_PER_BYTE and byte > 1:  # The tenth byte has room for one bit.
            return 0, TOO_LONG
        if byte < MORE:
            return bits, pos
    return 0, CUT_SHORT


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
def varint_as_word(bits: int) -> tuple[int, int]:
    """Undoes `varint_in_word`, for bits within WORD_PAYLOAD."""
    size = (_WORD_BITS - 1 - leading_zeros(bits | 1)) // BITS_PER_BYTE + 1
    bits = bits & _FOUR_PAYLOADS | (bits & ~_FOUR_PAYLOADS) << 4
    bits = bits & _TWO_PAYLOADS | (bits & ~_TWO_PAYLOADS) << 2
    bits = bits & _ONE_PAYLOAD | (bits & ~_ONE_PAYLOAD) << 1
    return bits | _EVERY_MORE & (1 << (size - 1) * _BYTE_BITS) - 1, size


@helper
def write_varint(out: Bytes, pos: int, bits: int) -> int:
    """Return the next position."""
    while bits & ~PAYLOAD:
        store(out, pos, np.uint8(bits | MORE))
        bits = shift_right(bits, BITS_PER_BYTE)
        pos += 1
    store(out, pos, np.uint8(bits))
    return pos + 1
