"""Turns a decimal of any width into the nearest float64.

One float64 would round twice, so the integer and the power of ten are each held as the sum of two.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from headrace.kernels.jit import Bytes, helper
from headrace.kernels.memory import load

_BYTE_VALUES = 256.0
# Later bytes only scale the result, since an integer that overflows may have a quotient that does not.
_ENOUGH_DIGITS = 2.0**512


def _fused(_: Any, first: Any, second: Any, addend: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return types.float64(types.float64, types.float64, types.float64), generate


_multiply_add = intrinsic(_fused)


def power_of_ten(scale: int) -> tuple[float, float]:
    """The nearest float64, and what that misses by."""
    power = 10**scale
    return float(power), float(power - int(float(power)))


@helper
def _exact_sum(first: float, second: float) -> tuple[float, float]:
    total = first + second
    second_part = total - first
    return total, (first - (total - second_part)) + (second - second_part)


@helper
def read_decimal(data: Bytes, start: int, end: int, power: float, power_rest: float) -> float:
    """A signed big-endian integer, divided by a `power_of_ten`."""
    if start == end:
        return 0.0
    high, low, pos = float(load(data, start, np.int8)), 0.0, start + 1
    while pos < end and abs(high) < _ENOUGH_DIGITS:
        high, carry = _exact_sum(high * _BYTE_VALUES, float(load(data, pos, np.uint8)))
        high, low = _exact_sum(high, low * _BYTE_VALUES + carry)
        pos += 1
    quotient = high / power
    remainder: float = _multiply_add(-quotient, power, high) + low - quotient * power_rest
    number = quotient + remainder / power
    for _ in range(pos, end):
        number *= _BYTE_VALUES
    return number
