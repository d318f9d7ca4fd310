"""Gathers the statistics of rows, from one Batch after another."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, Feature, FeatureSet, Level
from headrace.features.statistics import kernel
from headrace.features.statistics.summary import Distribution, Elements, Statistics
from headrace.kernels.columns import FLOAT32, FLOAT64, KIND, NO_SLOT, SPLITS_SLOT
from headrace.kernels.jit import Ints

MAX_ELEMENTS = 4096
"""A larger shape, such as an image's, would swell every log entry, so it gets no statistics per element."""


class Accumulator:
    """Running statistics for each feature. Masks get none of their own: they are used to count the nulls."""

    def __init__(self, features: FeatureSet) -> None:
        self._plan = _plan(features)
        self._rows = 0
        table = self._plan.table
        self._counts = np.zeros((len(table), kernel.COUNT_COLUMNS), np.int64)
        self._counts[:, [kernel.EXACT_MIN, kernel.EXACT_MAX]] = np.iinfo(np.int64).max, np.iinfo(np.int64).min
        self._reals = np.zeros((len(table), kernel.REAL_COLUMNS))
        self._reals[:, [kernel.MIN, kernel.MAX]] = math.inf, -math.inf
        self._elements = np.zeros((kernel.ELEMENT_ROWS, table[:, kernel.ELEMENTS].sum()))
        self._elements[kernel.ORIGIN] = math.nan

    def add(self, batch: Batch, rows: range | Ints | None = None) -> None:
        """Add all of a batch's rows, or those given. It must have this accumulator's features."""
        rows = range(len(batch)) if rows is None else rows
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop, rows.step)
        else:
            rows = np.array(rows, np.int64)
        if len(batch.slots) != self._plan.slot_count:
            raise ValueError("the batch has other features than the accumulator")
        tables, totals = (batch.arena, batch.slots, batch.levels), (self._counts, self._reals, self._elements)
        scratch = np.empty(kernel.STAGE_SIZE), np.empty(kernel.BINS, np.int64)
        if not kernel.add_rows(tables, self._plan.table, rows, totals, *scratch):
            raise IndexError(f"some rows are outside a batch of {len(batch)}")
        self._rows += len(rows)

    def result(self) -> Statistics:
        plan = self._plan
        columns = list(map(self._distribution, range(len(plan.table))))
        features = dict(zip(plan.feature_names, columns, strict=False))
        return Statistics(
            self._rows, features, dict(zip(plan.array_names, columns[len(features) :], strict=True))
        )

    def _distribution(self, column: int) -> Distribution:
        counts, (low, high, total, squares) = self._counts[column].tolist(), self._reals[column].tolist()
        finite = sum(counts[: kernel.BINS])
        nulls, infinities = counts[kernel.NULLS], counts[kernel.INFINITIES]
        gaps = (nulls, counts[kernel.CELLS] - finite - nulls - infinities, infinities)
        if not finite:
            return Distribution(*gaps)
        exponent, first, position = counts[kernel.EXPONENT], counts[kernel.FIRST_BIN], total / finite
        width = 2.0**exponent
        mean = min(max((first + position) * width, low), high)
        deviation = math.sqrt(max(squares / finite - position**2, 0)) * width
        bins = tuple(counts[: math.floor(high / width) - first + 1])
        if self._plan.kinds[column] not in (FLOAT32, FLOAT64):
            low = int(low) if abs(low) <= kernel.EXACT_AS_FLOAT else counts[kernel.EXACT_MIN]
            high = int(high) if abs(high) <= kernel.EXACT_AS_FLOAT else counts[kernel.EXACT_MAX]
        return Distribution(*gaps, low, high, mean, deviation, bins, self._element_moments(column))

    def _element_moments(self, column: int) -> Elements | None:
        first, size = self._plan.table[column, [kernel.FIRST_ELEMENT, kernel.ELEMENTS]]
        if not size:
            return None
        origins, gaps, sums, squares = self._elements[:, first : first + size]
        counts = self._counts[column, kernel.CELLS] // size - gaps
        with np.errstate(all="ignore"):
            distances = sums / np.maximum(counts, 1)
            variances = np.maximum(squares / np.maximum(counts, 1) - distances**2, 0)
            return Elements(counts, np.nan_to_num(origins) + distances, variances)


def element_count(feature: Feature) -> int:
    """How many of a row's values have statistics of their own."""
    size = math.prod(feature.shape) if feature.shape and feature.dtype != DType.BYTES else 0
    return size if size <= MAX_ELEMENTS else 0


class _ColumnPlan:
    """The kernel's columns: the features that are not masks, then the arrays."""

    def __init__(self, features: FeatureSet) -> None:
        layout = Layout(features)
        values = [feature for feature in features if not feature.is_mask]
        if any(feature.dtype in (DType.BOOL, DType.INT32) for feature in values):
            raise ValueError("statistics take a dataset's features, whose integers are int64")
        outer = {
            level: feature.levels[:depth]
            for feature in features
            for depth, level in enumerate(feature.levels)
        }
        rows, first_element = [], 0
        for feature in values:
            size = element_count(feature)
            mask = _mask(features, feature.mask, feature.levels)
            rows.append((features.index(feature.name), *mask, first_element, size))
            first_element += size
        for index, level in enumerate(features.levels, 1):
            rows.append((layout.levels[index, SPLITS_SLOT], *_mask(features, level.mask, outer[level]), 0, 0))
        self.table = np.array(rows, np.int64).reshape(-1, kernel.ELEMENTS + 1)
        self.kinds = layout.slots[self.table[:, kernel.SLOT], KIND].tolist()
        self.slot_count = len(layout.slots)
        self.feature_names = [feature.name for feature in values]
        self.array_names = [level.name for level in features.levels]


_plan = lru_cache(maxsize=64)(_ColumnPlan)


def _mask(features: FeatureSet, own_mask: str | None, arrays: Sequence[Level]) -> tuple[int, int]:
    """Return (slot, span) of the mask that marks nulls. An outer mask applies through fixed-size arrays."""
    mask, span = own_mask, 1
    for array in reversed(arrays):
        if mask is not None or array.size is None:
            break
        mask, span = array.mask, span * array.size
    return (NO_SLOT, 1) if mask is None else (features.index(mask), span)
