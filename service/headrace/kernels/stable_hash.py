"""The hash behind splits, samples and hash buckets. It must never change. docs/datasets.md defines it."""

import numpy as np

from headrace.kernels.jit import Bytes, helper
from headrace.kernels.memory import load
from headrace.kernels.varint import shift_right

HASH_BITS = 64

_FNV_BASIS, _FNV_PRIME = 0xCBF29CE484222325 - 2**64, 0x100000001B3
_MIX_FIRST, _MIX_SECOND = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_SHIFT_FIRST, _SHIFT_SECOND, _SHIFT_LAST = 30, 27, 31


@helper
def hash_seed(prefix: Bytes) -> int:
    """For hashes of this prefix followed by a value. Different prefixes give independent hashes."""
    return _absorb(_FNV_BASIS, prefix, 0, len(prefix))


@helper
def stable_hash(seed: int, data: Bytes, start: int, end: int) -> int:
    """FNV-1a, then SplitMix64's finalizer: FNV alone keeps consecutive ids together."""
    bits = _absorb(seed, data, start, end)
    bits = _multiply(bits ^ shift_right(bits, _SHIFT_FIRST), _MIX_FIRST)
    bits = _multiply(bits ^ shift_right(bits, _SHIFT_SECOND), _MIX_SECOND)
    return bits ^ shift_right(bits, _SHIFT_LAST)


@helper
def _absorb(bits: int, data: Bytes, start: int, end: int) -> int:
    for at in range(start, end):
        bits = _multiply(bits ^ load(data, at, np.uint8), _FNV_PRIME)
    return bits


@helper
def _multiply(first: int, second: int) -> int:
    """Modulo 2**64. The compiler may assume that a signed product never overflows."""
    return np.int64(np.uint64(first) * np.uint64(second))  # type: ignore[return-value]
