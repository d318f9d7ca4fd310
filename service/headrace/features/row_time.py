"""A row's own time, from the feature that `time` names."""

from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from headrace.errors import ConfigError
from headrace.features.batch import Batch
from headrace.features.feature import DType, Feature, FeatureSet, LogicalType
from headrace.kernels.jit import Ints
from headrace.messages import NO_TIMESTAMP
from headrace.text import did_you_mean

MS_PER_SECOND = 1000
HOUR_MS = 3600 * MS_PER_SECOND
DAY_MS = 24 * HOUR_MS

# Zero, and seconds given as milliseconds, fall in 1970. Microseconds fall thousands of years ahead.
EARLIEST_MS = int(datetime(1971, 1, 1, tzinfo=UTC).timestamp()) * MS_PER_SECOND
_LATEST_MS = int(datetime(2200, 1, 1, tzinfo=UTC).timestamp()) * MS_PER_SECOND

# What a value is multiplied and divided by to give milliseconds, by the last word of its logical type.
_UNITS = {"seconds": (MS_PER_SECOND, 1), "millis": (1, 1), "micros": (1, 10**3), "nanos": (1, 10**6)}
_DAYS = DAY_MS, 1


def is_believable(times_ms: Ints) -> NDArray[np.bool_]:
    return (times_ms >= EARLIEST_MS) & (times_ms < _LATEST_MS)


def time_span(times_ms: Ints) -> tuple[int, ...]:
    """The least and the greatest believable time, or nothing."""
    least, greatest = int(times_ms.min()), int(times_ms.max())
    if least >= EARLIEST_MS and greatest < _LATEST_MS:
        return least, greatest
    believable = times_ms[is_believable(times_ms)]
    return time_span(believable) if len(believable) else ()


def time_feature(features: FeatureSet, name: str) -> Feature:
    if name not in features:
        hint = did_you_mean(name, features.names) or "; name one that `features` keeps"
        raise ConfigError(f"time: there is no feature {name!r}{hint}")
    feature = features[name]
    is_number = feature.dtype in (DType.INT64, DType.FLOAT64) and not feature.levels
    if not is_number or feature.logical_type == LogicalType.BOOLEAN or not _units(feature):
        override = {DType.BYTES: "timestamp", DType.FLOAT32: "float64"}.get(feature.dtype)
        remedy = f"; give it the override `dtype: {override}`" if override and not feature.levels else ""
        kind = feature.logical_type if is_number else feature.type_text
        raise ConfigError(f"time: {name!r} is {kind}, and not a timestamp{remedy}")
    return feature


def own_times_ms(batch: Batch, feature: Feature) -> Ints:
    """NO_TIMESTAMP where the value is null, or is before 1971 or after 2199."""
    values, times_ms = batch.cells(feature.name), np.full(len(batch), NO_TIMESTAMP)
    for multiplier, divisor in _units(feature):
        earliest, latest = (each * divisor // multiplier for each in (EARLIEST_MS, _LATEST_MS))
        rows = np.flatnonzero((values >= earliest) & (values < latest))
        scaled = values[rows] * multiplier
        times_ms[rows] = scaled // divisor if feature.dtype == DType.INT64 else np.round(scaled / divisor)
    if feature.mask:
        times_ms[~batch.cells(feature.mask)] = NO_TIMESTAMP
    return times_ms


def _units(feature: Feature) -> list[tuple[int, int]]:
    """A plain number may be in any unit, since it is a believable time in at most one."""
    if (unit := feature.time_unit) is None:
        return list(_UNITS.values())
    if unit == LogicalType.DATE:
        return [_DAYS]
    return [_UNITS[unit.rpartition("-")[2]]] if "timestamp" in unit else []
