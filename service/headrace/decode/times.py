"""Converts times from a writer's unit to the dataset's."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import IncompatibleSchema
from headrace.features.batch import Batch
from headrace.features.feature import DType, Feature, FeatureSet, LogicalType
from headrace.kernels.jit import Ints

INT32_UNITS = (LogicalType.DATE, LogicalType.TIME_MILLIS)
"""Avro and Arrow both hold these in 32 bits."""

_NANOS = {"date": 86_400 * 10**9, "seconds": 10**9, "millis": 10**6, "micros": 10**3, "nanos": 1}
_TIMES_OF_DAY = (LogicalType.TIME_MILLIS, LogicalType.TIME_MICROS)
_MAX_INT32, _MAX_INT64 = 2**31 - 1, 2**63 - 1


class UnitChange(NamedTuple):
    """One of the two numbers is 1."""

    feature: Feature
    multiplier: int
    divisor: int

    def apply(self, batch: Batch, is_written_so: NDArray[np.bool_]) -> Ints:
        """Convert the chosen rows, rounding down. Return the rows whose time the new unit cannot hold."""
        rows = np.arange(len(batch))
        for level in batch.layout.levels_of(self.feature):
            rows = np.repeat(rows, np.diff(batch.row_splits(level)))
        cells, chosen = batch.cells(self.feature.name), np.flatnonzero(is_written_so[rows])
        values = cells[chosen]
        if self.feature.dtype != DType.INT64:
            cells[chosen] = values.astype(np.float64) * self.multiplier / self.divisor
            return rows[:0]
        cells[chosen] = values * self.multiplier // self.divisor
        most = _MAX_INT32 if self.feature.time_unit in INT32_UNITS else _MAX_INT64
        limit = min(most * self.divisor // self.multiplier, _MAX_INT64)
        return rows[chosen[(values > limit) | (values < -limit)]]


def unit_changes(written: Mapping[str, LogicalType], features: FeatureSet) -> list[UnitChange]:
    """`written` is by source. Raises IncompatibleSchema."""
    changes = []
    for feature in features if written else ():
        theirs, ours = written.get(feature.source), feature.time_unit
        if theirs is None or ours is None:
            continue
        if (theirs in _TIMES_OF_DAY) != (ours in _TIMES_OF_DAY):
            raise IncompatibleSchema(
                f"{feature.source} is written as {theirs}, which cannot be read as {ours}; "
                f"add `{feature.source}` to features.exclude, or write to a new output.path"
            )
        if (ratio := unit_ratio(theirs, ours)) != (1, 1):
            changes.append(UnitChange(feature, *ratio))
    return changes


def unit_ratio(written: LogicalType, read: LogicalType) -> tuple[int, int]:
    """Return (multiplier, divisor)."""
    source, target = (_NANOS[unit.rpartition("-")[2]] for unit in (written, read))
    return max(1, source // target), max(1, target // source)
