"""Turns RFC 3339 text into the number that an Avro date, time or timestamp holds, as the decoder does."""

import re

import numpy as np

from headrace.decode.times import unit_ratio
from headrace.features.feature import LogicalType
from headrace.features.time_text import INFINITY, INVALID, read_times

_PAST_MICROS = re.compile(r"\.\d{6}(\d{1,3})")
_NANO_DIGITS = 3


def time_number(text: str, unit: LogicalType) -> int:
    """With no offset it is in UTC, and digits past the unit are dropped. Raises ValueError."""
    encoded = text.encode()
    number = int(read_times(encoded, np.array([[0, len(encoded)]]), unit)[0])
    if number == INVALID:
        raise ValueError("it is not a time")
    if unit == LogicalType.DATE or abs(number) == INFINITY:
        return number
    multiplier, divisor = unit_ratio(LogicalType.TIMESTAMP_MICROS, unit)
    nanos = _PAST_MICROS.search(text) if multiplier > 1 else None
    return number * multiplier // divisor + (int(nanos[1].ljust(_NANO_DIGITS, "0")) if nanos else 0)


def time_example(unit: LogicalType) -> str:
    kind = unit.partition("-")[0]
    return {"date": "2026-01-31", "time": "12:00:00"}.get(kind, "2026-01-31T12:00:00Z")
