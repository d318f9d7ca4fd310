"""Turns a decimal of any width into the nearest float64.

One float64 would round twice, so the integer and the power of ten are each held as the sum of two.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from headrace.kernels.jit import Bytes, helper
from headrace.kernels.memory import load

_BYTE_VALUES = 256.0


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
    high, low = float(load(data, start, np.int8)), 0.0
    for pos in range(start + 1, end):
        if math.isinf(high * _BYTE_VALUES):
            return high * _BYTE_VALUES
        high, carry = _exact_sum(high * _BYTE_VALUES, float(load(data, pos, np.uint8)))
        high, low = _exact_sum(high, low * _BYTE_VALUES + carry)
    quotient = high / power
    remainder: float = _multiply_add(-quotient, power, high) + low - quotient * power_rest
    return quotient + remainder / power
