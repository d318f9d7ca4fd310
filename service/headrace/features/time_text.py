"""Reads the ISO 8601 dates and times that are written as text, RFC 3339's among them."""

import numpy as np

from headrace.features.feature import LogicalType
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import load

INVALID = -(2**63)
INFINITY = 2**63 - 1
"""PostgreSQL's `infinity`, as PostgreSQL and DuckDB hold it themselves."""

_DATE, _TIME, _TIMESTAMP = range(3)
_KINDS = {LogicalType.DATE: _DATE, LogicalType.TIME_MILLIS: _TIME, LogicalType.TIME_MICROS: _TIME}

_ZERO, _NINE, _PLUS, _MINUS, _COLON, _POINT, _T, _SPACE, _Z = b"09+-:.T Z"
_LOWER_T, _LOWER_Z = b"tz"
_INFINITY_WORD = int.from_bytes(b"infinity", "little")
_WORD_BYTES = 8
_FAILED = -1

_MICROS, _NANOS = 10**6, 10**9
_NANOS_PER_MICRO = _NANOS // _MICROS
_DAY_MICROS = 24 * 60 * 60 * _MICROS
_HOUR_DIGITS, _YEAR_DIGITS, _MAX_YEAR_DIGITS = 2, 4, 6
_MAX_YEAR = 290_000  # Microseconds fill an int64 soon after.
_DAYS_BEFORE_MONTH = (0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365)
_FEBRUARY, _DECEMBER = 2, 12
_DAYS_TO_1970 = 719_162
_SIXTY = 60
_MICROS_PER_MILLI = 1000
_DATE_BYTES = len("2026-01-31")


def kind_of(unit: LogicalType) -> int:
    """What `read_time` takes to read a date, a time of day or a timestamp."""
    return _KINDS.get(unit, _TIMESTAMP)


def read_times(heap: bytes | Bytes, spans: Ints, unit: LogicalType) -> Ints:
    """Days for a date, and otherwise microseconds in UTC. Text that is no such time gives INVALID."""
    numbers = np.empty(len(spans), np.int64)
    _read_times(as_bytes(heap), np.array(spans, np.int64, order="C"), kind_of(unit), numbers)
    return numbers


def read_millis(heap: bytes, spans: Ints) -> Ints:
    """Timestamps, rounded down. A date alone is its midnight in UTC, and `infinity` too is INVALID."""
    micros = read_times(heap, spans, LogicalType.TIMESTAMP_MICROS)
    if len(dates := np.flatnonzero(spans[:, 1] == _DATE_BYTES)):
        days = read_times(heap, spans[dates], LogicalType.DATE)
        micros[dates] = np.where(days == INVALID, INVALID, days * _DAY_MICROS)
    return np.where((micros > -INFINITY) & (micros < INFINITY), micros // _MICROS_PER_MILLI, INVALID)


@helper
def _peek(data: Bytes, pos: int, end: int) -> int:
    """Zero at the end and after a failure, so that one check at the end of the text is enough."""
    return int(load(data, pos, np.uint8)) if 0 <= pos < end else 0


@helper
def _is_digit(data: Bytes, pos: int, end: int) -> bool:
    return _ZERO <= _peek(data, pos, end) <= _NINE


@helper
def _digits(data: Bytes, pos: int, end: int, least: int, most: int) -> tuple[int, int]:
    number, start = 0, pos
    while pos - start < most and _is_digit(data, pos, end):
        number, pos = number * 10 + _peek(data, pos, end) - _ZERO, pos + 1
    return number, pos if pos - start >= least else _FAILED


@helper
def _pair_after(data: Bytes, pos: int, end: int, separator: int) -> tuple[int, int]:
    return _digits(data, pos + 1 if _peek(data, pos, end) == separator else _FAILED, end, 2, 2)


@helper
def _sign(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    byte = _peek(data, pos, end)
    return -1 if byte == _MINUS else 1, pos + int(byte == _MINUS) + int(byte == _PLUS)


@helper
def _days_before(year: int, month: int) -> int:
    """From 1970 to the first of the month. Month 13 is the end of the year."""
    leap_years_through = year if month > _FEBRUARY else year - 1
    leap_days = leap_years_through // 4 - leap_years_through // 100 + leap_years_through // 400
    return (year - 1) * _DAYS_BEFORE_MONTH[-1] + leap_days + _DAYS_BEFORE_MONTH[month - 1] - _DAYS_TO_1970


@helper
def _date(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    sign, pos = _sign(data, pos, end)
    year, pos = _digits(data, pos, end, _YEAR_DIGITS, _MAX_YEAR_DIGITS)
    month, pos = _pair_after(data, pos, end, _MINUS)
    day, pos = _pair_after(data, pos, end, _MINUS)
    if year > _MAX_YEAR or not 1 <= month <= _DECEMBER or day == 0:
        return 0, _FAILED
    days = _days_before(sign * year, month) + day - 1
    return days, pos if days < _days_before(sign * year, month + 1) else _FAILED


@helper
def _fraction(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    """Digits past the ninth are dropped."""
    nanos, place, start = 0, _NANOS, pos
    while _is_digit(data, pos, end):
        place //= 10
        nanos, pos = nanos + (_peek(data, pos, end) - _ZERO) * place, pos + 1
    return nanos, pos if pos > start else _FAILED


@helper
def _clock(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    """Hours, then perhaps minutes, seconds and a fraction, as nanoseconds. A leap second is the next one."""
    seconds, pos = _digits(data, pos, end, 2, 2)
    fraction = 0
    for is_seconds in (False, True):
        part = 0
        if _peek(data, pos, end) == _COLON:
            part, pos = _pair_after(data, pos, end, _COLON)
        may_leap = is_seconds and seconds % _SIXTY == _SIXTY - 1
        seconds, pos = seconds * _SIXTY + part, pos if part < _SIXTY + may_leap else _FAILED
    if _peek(data, pos, end) == _POINT:
        fraction, pos = _fraction(data, pos + 1, end)
        fraction = 0 if part == _SIXTY else fraction
    nanos = seconds * _NANOS + fraction
    return nanos, pos if nanos // _NANOS_PER_MICRO <= _DAY_MICROS else _FAILED


@helper
def _offset(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    sign, after_sign = _sign(data, pos, end)
    if after_sign == pos:
        return 0, pos + int(_peek(data, pos, end) in (_Z, _LOWER_Z))
    nanos, pos = _clock(data, after_sign, end)
    if pos == after_sign + _HOUR_DIGITS and _is_digit(data, pos, end):  # As strftime's %z writes it: +0200.
        minutes, pos = _digits(data, pos, end, 2, 2)
        nanos, pos = nanos + minutes * _SIXTY * _NANOS, pos if minutes < _SIXTY else _FAILED
    return sign * (nanos // _NANOS_PER_MICRO), pos


@helper
def read_time(data: Bytes, pos: int, end: int, kind: int) -> tuple[int, int]:
    """Return (what `read_times` gives, the nanoseconds after that)."""
    sign, word = _sign(data, pos, end)
    if kind == _TIMESTAMP and end - word == _WORD_BYTES and load(data, word, np.int64) == _INFINITY_WORD:
        return sign * INFINITY, 0
    days, nanos = 0, 0
    if kind != _TIME:
        days, pos = _date(data, pos, end)
    if kind == _TIMESTAMP:
        separator = _peek(data, pos, end)
        pos = pos + 1 if separator in (_T, _LOWER_T, _SPACE) else _FAILED
    if kind != _DATE:
        nanos, pos = _clock(data, pos, end)
    offset, pos = _offset(data, pos, end)
    if pos != end:
        return INVALID, 0
    micros, rest = divmod(nanos, _NANOS_PER_MICRO)
    if kind == _TIME:
        return (micros - offset) % _DAY_MICROS, rest
    return days if kind == _DATE else days * _DAY_MICROS + micros - offset, rest


@kernel
def _read_times(data: Bytes, spans: Ints, kind: int, numbers: Ints) -> None:
    for index in range(len(spans)):
        numbers[index] = read_time(data, spans[index, 0], spans[index, 0] + spans[index, 1], kind)[0]
