"""Statistics as users see them: one object for each feature."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.statistics.summary import Distribution, Histogram, Statistics
from headrace.kernels.jit import Reals


@dataclass(frozen=True)
class Lengths:
    """Statistics of the lengths of arrays, or of bytes values. Nulls have no length."""

    count: int
    nulls: int
    min: float | None
    max: float | None
    mean: float | None
    variance: float | None
    histogram: Histogram | None = field(repr=False)


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """The statistics of one feature's values.

    `count` leaves out nulls. The fields from `min` to `histogram` also leave out NaN and infinities.
    """

    name: str
    count: int
    nulls: int
    null_ratio: float
    nans: int
    infinities: int
    min: float | None
    max: float | None
    mean: float | None
    variance: float | None
    histogram: Histogram | None = field(repr=False)
    element_mean: Reals | None = field(repr=False)
    element_variance: Reals | None = field(repr=False)
    lengths: tuple[Lengths, ...]
    """The lengths of each array around the feature, outermost first."""
    byte_lengths: Lengths | None

    @property
    def normalization(self) -> dict[str, Any]:
        """The arguments of `keras.layers.Normalization`: for each element, if the shape is fixed."""
        if self.mean is None:
            raise HeadraceError(f"the feature {self.name!r} has no finite numbers to normalize by")
        if self.element_mean is None or self.element_variance is None:
            return {"axis": None, "mean": self.mean, "variance": self.variance}
        return {
            "axis": tuple(range(-self.element_mean.ndim, 0)),
            "mean": np.where(np.isnan(self.element_mean), self.mean, self.element_mean),
            "variance": np.where(np.isnan(self.element_variance), self.variance or 0, self.element_variance),
        }


def describe(statistics: Statistics, features: FeatureSet) -> dict[str, FeatureStatistics]:
    """Return the statistics of every feature but the masks, in schema order."""
    return {feature.name: _describe(statistics, feature) for feature in features if not feature.is_mask}


def _describe(statistics: Statistics, feature: Feature) -> FeatureStatistics:
    values = statistics.features.get(feature.name, Distribution())
    arrays = [statistics.arrays.get(level.name, Distribution()) for level in feature.levels]
    numbers = Distribution() if feature.dtype == DType.BYTES else values
    return FeatureStatistics(
        name=feature.name,
        count=values.count,
        nulls=values.nulls,
        null_ratio=_null_ratio(feature, values, arrays),
        nans=values.nans,
        infinities=values.infinities,
        min=numbers.min,
        max=numbers.max,
        mean=numbers.mean,
        variance=numbers.variance,
        histogram=numbers.histogram,
        element_mean=_element_moment(feature, values, "means"),
        element_variance=_element_moment(feature, values, "variances"),
        lengths=tuple(map(_lengths, arrays)),
        byte_lengths=_lengths(values) if feature.dtype == DType.BYTES else None,
    )


def _null_ratio(feature: Feature, values: Distribution, arrays: list[Distribution]) -> float:
    """Count null variable-length arrays too: they hold no values, but they are missing data."""
    unpadded = [array for level, array in zip(feature.levels, arrays, strict=True) if level.size is None]
    if not unpadded:
        return values.null_ratio
    return 1 - math.prod(1 - each.null_ratio for each in (*unpadded, values))


def _element_moment(feature: Feature, values: Distribution, moment: str) -> Reals | None:
    if values.elements is None or feature.shape is None:
        return None
    return np.where(values.elements.counts, getattr(values.elements, moment), np.nan).reshape(feature.shape)


def _lengths(sizes: Distribution) -> Lengths:
    return Lengths(
        sizes.count, sizes.nulls, sizes.min, sizes.max, sizes.mean, sizes.variance, sizes.histogram
    )
