"""Turns decimals that each have their own scale into the nearest float64."""

import decimal
import math
from fractions import Fraction

import numpy as np

from headrace.kernels.decimal import read_decimal
from headrace.kernels.jit import Bytes, Ints, Reals, as_bytes, kernel

# Within these, nothing in the kernel overflows or underflows, and its relative error is far below _MARGIN.
_KERNEL_SCALE = 100
_KERNEL_BYTES = 64
_MARGIN = 2.0**-90

# A float64 is decided by at most 768 digits. The bounds keep a huge integer or scale as quick as a small one.
_KEPT_BITS = 4096
_MAX_SCALE = 2**40
_CONTEXT = decimal.Context(prec=1300, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])


def _power_of_ten(scale: int) -> tuple[float, float]:
    power = Fraction(10) ** scale
    return float(power), float(power - Fraction(float(power)))


_POWERS = np.array([_power_of_ten(scale) for scale in range(-_KERNEL_SCALE, _KERNEL_SCALE + 1)])


def scaled_decimals(heap: bytes | Bytes, spans: Ints, scales: Ints) -> Reals:
    """Each (start, length) in the heap is a big-endian, two's-complement integer, divided by 10**scale.

    No bytes mean zero. A number beyond the range of a float64 is infinite.
    """
    data, numbers = as_bytes(heap), np.empty(len(scales), np.float64)
    spans, scales = np.array(spans, np.int64, order="C").reshape(-1, 2), np.array(scales, np.int64)
    _read_decimals(data, spans, scales, _POWERS, numbers)
    for index in np.flatnonzero(np.isnan(numbers)).tolist():
        start, length = spans[index]
        numbers[index] = _rounded_slowly(data[start : start + length].tobytes(), int(scales[index]))
    return numbers


@kernel
def _read_decimals(data: Bytes, spans: Ints, scales: Ints, powers: Reals, numbers: Reals) -> None:
    """Leaves NaN for a number that is outside its range, or too near the middle of two float64 to tell."""
    for index in range(len(numbers)):
        start, length, scale = spans[index, 0], spans[index, 1], scales[index]
        numbers[index] = math.nan
        if length <= _KERNEL_BYTES and -_KERNEL_SCALE <= scale <= _KERNEL_SCALE:
            power, rest = powers[scale + _KERNEL_SCALE, 0], powers[scale + _KERNEL_SCALE, 1]
            number = read_decimal(data, start, start + length, power, rest + power * _MARGIN)
            if number == read_decimal(data, start, start + length, power, rest - power * _MARGIN):
                numbers[index] = number


def _rounded_slowly(encoded: bytes, scale: int) -> float:
    unscaled = int.from_bytes(encoded, signed=True)
    dropped_bits = max(unscaled.bit_length() - _KEPT_BITS, 0)
    number = _CONTEXT.multiply(unscaled >> dropped_bits, _CONTEXT.power(2, dropped_bits))
    return float(_CONTEXT.scaleb(number, -max(-_MAX_SCALE, min(scale, _MAX_SCALE))))
