"""Recognizes times, counters and ids, whose values move on although nothing has changed."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.features.feature import Feature, LogicalType
from headrace.features.select import METADATA_PREFIX
from headrace.kernels.jit import Ints

_TIME, _COUNTER, _ID, _POSITION = "time", "counter", "id", "position in Kafka"

_POSITIONS = (f"{METADATA_PREFIX}offset", f"{METADATA_PREFIX}partition")
_TIMES_OF_DAY = (LogicalType.TIME_MILLIS, LogicalType.TIME_MICROS)

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+s?(?![a-z])")
_ID_WORDS = {"id", "ids", "uuid", "guid", "key"}
_TIME_WORDS = {"at", "created", "date", "datetime", "day", "epoch", "time", "timestamp", "ts", "updated"}
_DATE_TEXT = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}|1\d{9}(\d{3})?\Z")
_UUID_TEXT = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\Z", re.IGNORECASE)

_FIRST_YEAR, _LAST_YEAR = 2000, 2050
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (_FIRST_YEAR, _LAST_YEAR))
_YEAR_SECONDS = (_LATEST - _EARLIEST) / (_LAST_YEAR - _FIRST_YEAR)
_UNITS_PER_SECOND = (1, 10**3, 10**6, 10**9)
_YEAR_IN_A_DATE = 10_000  # As in 20260131.

_MOST = 0.9
_MAX_CATEGORIES = 50
"""With no more values than this, a feature such as `store_id` is a category, whatever its name."""
_COUNTER_STEPS, _MIN_CHANGES = 8, 12
_PERIODS = 5
_MAX_UNREPEATED = 0.25


def moving_number(feature: Feature, values: NDArray[Any], series: Ints) -> str | None:
    """What kind of moving number it is, if any. The values are finite, and in the log's order."""
    if feature.source in _POSITIONS:
        return _POSITION
    if feature.time_unit not in (None, *_TIMES_OF_DAY) or _is_epoch_time(feature.name, values):
        return _TIME
    if _is_counter(values, series):
        return _COUNTER
    is_named_id = values.dtype.kind == "i" and _has_id_name(feature.name)
    return _ID if is_named_id and _are_many(len(np.unique(values)), len(values)) else None


def moving_text(values: Sequence[str], counts: Counter[str], series: Ints) -> str | None:
    if _mostly_match(_DATE_TEXT, counts):
        return _TIME
    return _ID if _are_short_lived(values, counts, series) else None


def is_text_id(name: str, counts: Counter[str]) -> bool:
    """Such values may come and go, yet it is a change if one of them takes over."""
    looks_like_id = _has_id_name(name) or _mostly_match(_UUID_TEXT, counts)
    return looks_like_id and _are_many(len(counts), counts.total())


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _has_id_name(name: str) -> bool:
    return not _ID_WORDS.isdisjoint(_words(name)[-1:])


def _are_many(distinct: int, total: int) -> bool:
    return distinct > min(_MAX_CATEGORIES, total / 2)


def _mostly_match(pattern: re.Pattern[str], counts: Counter[str]) -> bool:
    matching = sum(count for value, count in counts.items() if pattern.match(value))
    return matching > _MOST * (counts.total() - counts[""])


def _is_epoch_time(name: str, values: NDArray[Any]) -> bool:
    if not len(values := values[values > 0]):  # Zero and -1 often stand for "never".
        return False
    low, high = np.quantile(values, [(1 - _MOST) / 2, (1 + _MOST) / 2], method="nearest").tolist()
    has_time_name = not _TIME_WORDS.isdisjoint(_words(name))
    if has_time_name and low >= _FIRST_YEAR * _YEAR_IN_A_DATE and high < _LAST_YEAR * _YEAR_IN_A_DATE:
        return True
    return any(
        low >= _EARLIEST * unit and high < _LATEST * unit
        for unit in _UNITS_PER_SECOND
        if has_time_name or high - low < _YEAR_SECONDS * unit  # A size in bytes may be as large, but varies.
    )


def _places(series: Ints) -> tuple[Ints, Ints]:
    """For each value, its place in its series and the length of that series."""
    _, firsts, lengths = np.unique(series, return_index=True, return_counts=True)
    return np.arange(len(series)) - np.repeat(firsts, lengths), np.repeat(lengths, lengths)


def _is_counter(values: NDArray[Any], series: Ints) -> bool:
    """Each value is compared with ones well after it, since neighbours are often a little out of order."""
    places, lengths = _places(series)

    def rises(steps: Ints, min_changes: int) -> bool:
        earlier = np.flatnonzero((steps > 0) & (places + steps < lengths))
        before, after = values[earlier], values[earlier + steps[earlier]]
        changes = int((after != before).sum())
        return (
            changes >= max(min_changes, len(earlier) / 2) and int((after > before).sum()) >= _MOST * changes
        )

    # A cycle can rise over a fixed step, but not also from each value to its opposite in the series.
    return rises(np.maximum(lengths // _COUNTER_STEPS, 1), _MIN_CHANGES) and rises(
        lengths - 1 - 2 * places, 1
    )


def _are_short_lived(values: Sequence[str], counts: Counter[str], series: Ints) -> bool:
    """Whether values repeat for a while and are then replaced, as sessions are. Once is not enough."""
    if sum(count == 1 for count in counts.values()) > _MAX_UNREPEATED * len(values):
        return False
    places, lengths = _places(series)
    periods, texts = places * _PERIODS // lengths, np.array(values, object)
    first, middle, last = (texts[periods == each].tolist() for each in range(0, _PERIODS, 2))
    return all(
        sum(map(set(earlier).__contains__, later)) < (1 - _MOST) * len(later)
        for earlier, later in ((first, middle), (middle, last))
    )
