"""The 64-bit HighwayHash, under Riegeli's key."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.jit import Bytes, as_bytes, helper, kernel
from headrace.kernels.memory import load

Words = NDArray[np.uint64]

_LANES = 4
_WORD_BYTES = 8
_PACKET_BYTES = _LANES * _WORD_BYTES
_HALF_PACKET_BYTES = _PACKET_BYTES // 2
_HALF_WORD_BYTES = _WORD_BYTES // 2
_FINAL_ROUNDS = 4
_BYTE_BITS = 8
_BYTE_MASK = np.uint64(0xFF)
_HALF_BITS = np.uint64(32)
_HALF_MASK = np.uint64(0xFFFFFFFF)

# The state is four rows of four lanes. These are where the rows start.
_V0, _V1, _MUL0, _MUL1 = range(0, _LANES * _LANES, _LANES)

# For each byte of a pair of lanes, the byte that the zipper takes it from.
_ZIPPER = np.array([3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7])


def _initial_state() -> Words:
    key = np.frombuffer(b"Riegeli/records\n" * 2, "<u8")
    mul0 = np.array(
        [0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], np.uint64
    )
    mul1 = np.array(
        [0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], np.uint64
    )
    return np.concatenate([mul0 ^ key, mul1 ^ (key << _HALF_BITS | key >> _HALF_BITS), mul0, mul1])


_INITIAL_STATE = _initial_state()


def highway_hash(data: bytes | bytearray | memoryview) -> int:
    tail = bytes(data[len(data) - len(data) % _PACKET_BYTES :])
    return int(_hash(_INITIAL_STATE.copy(), as_bytes(data), as_bytes(_last_packet(tail))))


def _last_packet(tail: bytes) -> bytearray:
    """Spread what is left after the whole packets over one more."""
    packet = bytearray(_PACKET_BYTES)
    odd = len(tail) % _HALF_WORD_BYTES
    whole = len(tail) - odd
    packet[:whole] = tail[:whole]
    if len(tail) >= _HALF_PACKET_BYTES:
        packet[-_HALF_WORD_BYTES:] = tail[-_HALF_WORD_BYTES:]
    elif odd:
        samples = (tail[whole], tail[whole + odd // 2], tail[-1])
        packet[_HALF_PACKET_BYTES : _HALF_PACKET_BYTES + len(samples)] = samples
    return packet


@helper
def _zipped(low: Any, high: Any, first_byte: int) -> Any:
    word = np.uint64(0)
    for index in range(_WORD_BYTES):
        source = _ZIPPER[first_byte + index]
        byte = (low if source < _WORD_BYTES else high) >> np.uint64(source % _WORD_BYTES * _BYTE_BITS)
        word |= (byte & _BYTE_MASK) << np.uint64(index * _BYTE_BITS)
    return word


@helper
def _add_zipped(state: Words, target: int, source: int) -> None:
    low, high = state[source], state[source + 1]
    state[target] += _zipped(low, high, 0)
    state[target + 1] += _zipped(low, high, _WORD_BYTES)


@helper
def _absorb(state: Words, words: tuple[Any, ...]) -> None:
    for lane in range(_LANES):
        state[_V1 + lane] += state[_MUL0 + lane] + words[lane]
        state[_MUL0 + lane] ^= (state[_V1 + lane] & _HALF_MASK) * (state[_V0 + lane] >> _HALF_BITS)
        state[_V0 + lane] += state[_MUL1 + lane]
        state[_MUL1 + lane] ^= (state[_V0 + lane] & _HALF_MASK) * (state[_V1 + lane] >> _HALF_BITS)
    for pair in range(0, _LANES, 2):
        _add_zipped(state, _V0 + pair, _V1 + pair)
        _add_zipped(state, _V1 + pair, _V0 + pair)


@helper
def _word(data: Bytes, at: int, lane: int) -> Any:
    return load(data, at + lane * _WORD_BYTES, np.uint64)


@helper
def _packet(data: Bytes, at: int) -> tuple[Any, ...]:
    return _word(data, at, 0), _word(data, at, 1), _word(data, at, 2), _word(data, at, 3)


@helper
def _rotate_half(half: Any, count: Any) -> Any:
    return (half << count | half >> (_HALF_BITS - count)) & _HALF_MASK


@helper
def _mix_in_size(state: Words, size: Any) -> None:
    for lane in range(_LANES):
        state[_V0 + lane] += (size << _HALF_BITS) + size
        high, low = state[_V1 + lane] >> _HALF_BITS, state[_V1 + lane] & _HALF_MASK
        state[_V1 + lane] = _rotate_half(high, size) << _HALF_BITS | _rotate_half(low, size)


@helper
def _swapped(state: Words, lane: int) -> Any:
    return state[_V0 + lane] << _HALF_BITS | state[_V0 + lane] >> _HALF_BITS


@kernel
def _hash(state: Words, data: Bytes, last_packet: Bytes) -> Any:
    tail_size = len(data) % _PACKET_BYTES
    for at in range(0, len(data) - tail_size, _PACKET_BYTES):
        _absorb(state, _packet(data, at))
    if tail_size:
        _mix_in_size(state, np.uint64(tail_size))
        _absorb(state, _packet(last_packet, 0))
    for _ in range(_FINAL_ROUNDS):
        _absorb(state, (_swapped(state, 2), _swapped(state, 3), _swapped(state, 0), _swapped(state, 1)))
    return state[_V0] + state[_V1] + state[_MUL0] + state[_MUL1]
