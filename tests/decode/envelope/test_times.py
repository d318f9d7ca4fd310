from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.features.feature import LogicalType
from headrace.features.time_text import INFINITY, INVALID, read_times

pytestmark = pytest.mark.kernels

EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
ZONES = st.integers(-18 * 60, 18 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))


def read(text, unit=LogicalType.TIMESTAMP_MICROS):
    return read_times(b"9" + text.encode() + b"9", np.array([[1, len(text.encode())]]), unit).item()


@given(st.datetimes(timezones=ZONES))
def test_times_match_python(moment):
    micros = (moment - EPOCH) // MICROSECOND
    assert read(moment.isoformat()) == micros
    assert read(moment.timetz().isoformat(), LogicalType.TIME_MICROS) == micros % (86_400 * 10**6)
    assert read(f"{moment.date()}Z", LogicalType.DATE) == (moment.date() - date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("text", "by_numpy"),
    [
        ("+12345-02-28T01:02Z", "12345-02-28T01:02"),
        ("-0044-03-15T12:00:00Z", "-0044-03-15T12:00:00"),
        ("0000-02-29T00:00:00", "0000-02-29"),
        ("1969-12-31T23:59:59.999999999Z", "1969-12-31T23:59:59.999999"),
        ("2026-01-31T12:00:00-0230", "2026-01-31T14:30:00"),
        ("2026-01-31 12:00:00.5+02", "2026-01-31T10:00:00.5"),
        ("1883-01-01T00:00:00-04:56:02", "1883-01-01T04:56:02"),
    ],
)
def test_forms_that_python_does_not_write(text, by_numpy):
    assert read(text) == np.datetime64(by_numpy, "us").astype(np.int64)


def test_infinity():
    assert (read("infinity"), read("-infinity")) == (INFINITY, -INFINITY)


def test_text_that_is_no_time():
    good = "2026-01-31T12:00:00Z"
    changes = [
        ("01-31", "02-29"),
        ("-01", "-13"),
        ("31", "00"),
        ("T12", "T25"),
        (":00Z", ":60Z"),
        ("Z", ".Z"),
    ]
    changes += [("2026", "999999"), ("2026", "26"), ("Z", "Zé"), ("Z", "+2"), ("T", "x")]
    texts = [good.replace(*change) for change in changes] + [good[:size] for size in (0, 4, 10, 11, 12, 14)]
    assert [text for text in texts if read(text) != INVALID] == []
