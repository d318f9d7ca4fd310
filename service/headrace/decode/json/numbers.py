"""Kernel helpers that turn decimal text into the nearest float64, and a float64 into its shortest digits.

Reading follows Eisel and Lemire, and leaves the few numbers that they cannot decide to the C library.
Writing follows Giulietti's Schubfach. Both multiply by the first 128 bits of a power of ten.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numba.extending import intrinsic

from headrace.kernels.columns import WORD
from headrace.kernels.jit import Bytes, helper
from headrace.kernels.memory import load, store

NO_NUMBER, WHOLE, BIG_WHOLE, FRACTIONAL = range(4)
"""How a number is written. A WHOLE one fits an int64."""

WORK_BYTES = 832
"""So many bytes at the start of the text are overwritten, to hand a number to the C library."""

ZERO, PLUS, MINUS, POINT, LETTER_E = b"0+-.e"
LOWER_CASE = 0x20
BASE, BYTE_BITS = 10, 8

_U = np.uint64
_WORD_BITS = 64
_FRACTION_BITS, _EXPONENT_BIAS, _INFINITE_EXPONENT = 52, 1023, 2047
_HIDDEN_BIT = 1 << _FRACTION_BITS
_MOST_DIGITS = 19  # In a uint64.
_WHOLE_POWERS = np.array([10**exponent for exponent in range(_MOST_DIGITS + 1)], np.uint64)
# Dividing is exact up to 2**53, but that limit would part floats of 16 digits unpredictably.
_FEW_DIGITS = _U(10**14)
_JOINS = (
    (_U(10), _U(8), _U(0x00FF00FF00FF00FF)),
    (_U(10**2), _U(16), _U(0x0000FFFF0000FFFF)),
    (_U(10**4), _U(32), _U(0x00000000FFFFFFFF)),
)
_INT64_LIMIT = _U(2**63 - 1)
_NEAR_CARRY = _U(2**64 - 2)
_HUGE_EXPONENT = 10**12
_DECIDING_DIGITS = 800  # No float64, and no midpoint of two, has more than 768.
_EXACT_POWERS = np.array([float(10**exponent) for exponent in range(23)])
_LEAST_POWER, _MOST_POWER, _LAST_EXACT_POWER = -343, 324, 55
# Logarithms, as multiples of 2**-_LOG_BITS.
_LOG_BITS, _LOG2_OF_10, _LOG10_OF_2, _LOG10_OF_4_THIRDS = 22, 13_933_176, 1_262_611, 524_031


def in_each_byte(byte: int) -> np.uint64:
    return np.uint64(int.from_bytes(bytes([byte]) * WORD))


HIGH_BITS, _ZEROS, _TEN_TO_HIGH_BIT = map(in_each_byte, (0x80, ZERO, 0x80 - BASE))


def _first_bits(exponent: int) -> tuple[int, int]:
    """The first 128 bits of a power of ten, rounded down, as two words."""
    scaled = (10 ** max(exponent, 0) << 2048) // 10 ** max(-exponent, 0)
    high, low = divmod(scaled >> (scaled.bit_length() - 2 * _WORD_BITS), 2**_WORD_BITS)
    return high, low


_POWERS = np.array([_first_bits(each) for each in range(_LEAST_POWER, _MOST_POWER + 1)], np.uint64)


def _upper_product(_: Any, first: Any, second: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        wide = ir.IntType(2 * _WORD_BITS)
        product = builder.mul(*(builder.zext(each, wide) for each in args))
        return builder.trunc(builder.lshr(product, wide(_WORD_BITS)), args[0].type)

    return types.uint64(types.uint64, types.uint64), generate


_high_word = intrinsic(_upper_product)
_strtod = types.ExternalFunction("strtod", types.float64(types.uintp, types.uintp))


@helper
def byte_at(text: Bytes, pos: int) -> int:
    return int(np.int64(load(text, pos, np.uint8)))


@helper
def put_byte(text: Bytes, pos: int, byte: int) -> int:
    store(text, pos, np.uint8(byte))
    return pos + 1


@helper
def as_bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


@helper
def from_bits(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))


@helper
def is_digit(byte: int) -> bool:
    return ZERO <= byte < ZERO + BASE


@helper
def digit_count(number: int) -> int:
    count = 1
    while number >= BASE:
        number, count = number // BASE, count + 1
    return count


@helper
def put_digits(text: Bytes, pos: int, number: int, count: int) -> int:
    """Write the last `count` digits of a number that is not negative."""
    for at in range(pos + count - 1, pos - 1, -1):
        put_byte(text, at, ZERO + number % BASE)
        number //= BASE
    return pos + count


@helper
def put_exponent(text: Bytes, pos: int, exponent: int) -> int:
    pos = put_byte(text, pos, LETTER_E)
    if exponent < 0:
        pos = put_byte(text, pos, MINUS)
    return put_digits(text, pos, abs(exponent), digit_count(abs(exponent)))


@helper
def _times_power(factor: Any, high: Any, low: Any) -> tuple[Any, Any]:
    """The first two words of a product of three."""
    carried = _high_word(factor, low)
    middle = factor * high + carried
    return _high_word(factor, high) + _U(middle < carried), middle


@helper
def _nearest(digits: Any, exponent: int) -> float:
    """digits * 10**exponent, or NaN if it is too near the middle of two float64, or is not a normal one."""
    if digits < _FEW_DIGITS and abs(exponent) < len(_EXACT_POWERS):
        power: float = _EXACT_POWERS[abs(exponent)]
        return float(digits) / power if exponent < 0 else float(digits) * power
    if digits == _U(0) or not _LEAST_POWER <= exponent <= _MOST_POWER:
        return math.nan
    shift, row = leading_zeros(digits), exponent - _LEAST_POWER
    high, low = _times_power(digits << shift, _POWERS[row, 0], _POWERS[row, 1])
    top_bit = high >> _U(_WORD_BITS - 1)
    spare_bits = _U(_WORD_BITS - _FRACTION_BITS - 2) + top_bit
    half = _U(1) << (spare_bits - _U(1))
    rest = high & (half + half - _U(1))
    if (rest == half and low == _U(0)) or (rest == half - _U(1) and low >= _NEAR_CARRY):
        return math.nan
    biased = (exponent * _LOG2_OF_10 >> _LOG_BITS) + _EXPONENT_BIAS + _WORD_BITS - 1
    biased += int(np.int64(top_bit) - np.int64(shift))
    if not 0 < biased < _INFINITE_EXPONENT:
        return math.nan
    rounded = int(np.int64(high >> spare_bits)) + int(rest >= half)
    return from_bits((biased << _FRACTION_BITS) + (rounded - _HIDDEN_BIT))  # A carry raises the exponent.


@helper
def _nearest_slowly(text: Bytes, start: int, end: int, exponent: int) -> float:
    """The copy has no decimal point, since the C library's depends on the locale."""
    count, has_more = 0, False
    for pos in range(start, end):
        byte = byte_at(text, pos)
        if byte == POINT or (byte == ZERO and count == 0):
            continue
        if count < _DECIDING_DIGITS:
            count = put_byte(text, count, byte)
        else:
            exponent, has_more = exponent + 1, has_more or byte != ZERO
    count = put_byte(text, count, ZERO + int(has_more))
    put_byte(text, put_exponent(text, count, exponent - 1), 0)
    return float(_strtod(text.ctypes.data, _U(0)))


@helper
def _eight_digits(word: Any) -> Any:
    """The number that has a digit in each byte. Each step joins the neighbours of the step before."""
    for multiplier, width, mask in _JOINS:
        word = (word * multiplier + (word >> width)) & mask
    return word


@helper
def _read_digits(text: Bytes, pos: int, digits: Any, overflows: bool) -> tuple[Any, bool, int]:
    """It takes a word at a time, since a loop over bytes would mispredict the end of most numbers."""
    while True:
        word = load(text, pos, np.uint64) ^ _ZEROS
        count = trailing_zeros(((word + _TEN_TO_HIGH_BIT) | word) & HIGH_BITS) // _U(BYTE_BITS)
        overflows |= digits >= _WHOLE_POWERS[_U(_MOST_DIGITS) - count]
        # A shift by a whole word is undefined, so it is done in two halves.
        half_shift = (_U(WORD) - count) * _U(BYTE_BITS // 2)
        digits = digits * _WHOLE_POWERS[count] + _eight_digits(word << half_shift << half_shift)
        if count < _U(WORD):
            return digits, overflows, pos + int(np.int64(count))
        pos += WORD


@helper
def _read_exponent(text: Bytes, pos: int) -> tuple[int, int]:
    sign, exponent = byte_at(text, pos), 0
    pos += int(sign == MINUS) + int(sign == PLUS)
    while is_digit(byte_at(text, pos)):
        exponent, pos = min(exponent * BASE + byte_at(text, pos) - ZERO, _HUGE_EXPONENT), pos + 1
    return -exponent if sign == MINUS else exponent, pos


@helper
def read_number(text: Bytes, pos: int) -> tuple[int, int, int]:
    """Return (its form, its value, where it ends or goes wrong). A word of other text must follow it.

    The value of a WHOLE number is itself, and that of any other is the bits of a float64.
    """
    is_negative = byte_at(text, pos) == MINUS
    start = pos + int(is_negative)
    digits, overflows, pos = _read_digits(text, start, _U(0), False)
    if pos == start or (pos > start + 1 and byte_at(text, start) == ZERO):
        return NO_NUMBER, 0, start
    whole_end, exponent = pos, 0
    if byte_at(text, pos) == POINT:
        digits, overflows, pos = _read_digits(text, pos + 1, digits, overflows)
        exponent = whole_end + 1 - pos
    digits_end = pos
    if byte_at(text, pos) | LOWER_CASE == LETTER_E and is_digit(byte_at(text, pos - 1)):
        written, pos = _read_exponent(text, pos + 1)
        exponent += written
    if not is_digit(byte_at(text, pos - 1)):
        return NO_NUMBER, 0, pos
    if pos == whole_end and not overflows and digits <= _INT64_LIMIT + _U(is_negative):
        return WHOLE, int(np.int64(_U(0) - digits if is_negative else digits)), pos
    number = math.nan if overflows else _nearest(digits, exponent)
    if math.isnan(number):
        number = _nearest_slowly(text, start, digits_end, exponent)
    return BIG_WHOLE if pos == whole_end else FRACTIONAL, as_bits(-number if is_negative else number), pos


@helper
def _scaled_to_odd(factor: int, exponent: int) -> int:
    """factor * 10**exponent without its last 128 bits. It is odd if it is inexact."""
    row, is_inexact = exponent - _LEAST_POWER, not 0 <= exponent <= _LAST_EXACT_POWER
    high, low = _times_power(_U(factor), _POWERS[row, 0], _POWERS[row, 1] + _U(is_inexact))
    return int(np.int64(high | _U(low > _U(1))))


@helper
def shortest_digits(number: float) -> tuple[int, int]:
    """Return the (digits, exponent) that read back as a positive, finite number. Zeros may end the digits."""
    biased, fraction = as_bits(number) >> _FRACTION_BITS, as_bits(number) & (_HIDDEN_BIT - 1)
    significand = fraction + (_HIDDEN_BIT if biased else 0)
    binary = max(biased, 1) - _EXPONENT_BIAS - _FRACTION_BITS
    is_lopsided, is_odd = int(fraction == 0 and biased > 1), significand & 1
    exponent = (binary * _LOG10_OF_2 - is_lopsided * _LOG10_OF_4_THIRDS) >> _LOG_BITS
    shift = binary + (-exponent * _LOG2_OF_10 >> _LOG_BITS) + 1
    # These three are in quarters of the last digit. Whatever is within the bounds reads back as the number.
    lower = _scaled_to_odd((4 * significand - 2 + is_lopsided) << shift, -exponent) + is_odd
    exact = _scaled_to_odd(4 * significand << shift, -exponent)
    upper = _scaled_to_odd((4 * significand + 2) << shift, -exponent) - is_odd
    digits = exact // 4
    for unit in (BASE, 1):
        below = digits // unit * unit
        fits_below, fits_above = lower <= 4 * below, 4 * (below + unit) <= upper
        if digits >= unit and fits_below != fits_above:
            return below if fits_below else below + unit, exponent
    middle = 4 * digits + 2
    return digits + int(exact > middle or (exact == middle and digits & 1 == 1)), exponent
