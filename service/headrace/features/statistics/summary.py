"""The statistics of some rows, in a form that merges and is small enough for the commit log."""

import base64
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.features.statistics.kernel import bin_grid
from headrace.kernels.jit import Reals


class Histogram(NamedTuple):
    """Bin i counts the values from `edges[i]` up to, but not including, `edges[i + 1]`."""

    counts: tuple[int, ...]
    edges: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Elements:
    """The moments of each element of a fixed shape, flat. With no finite value, all three are zero."""

    counts: Reals
    means: Reals
    variances: Reals

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elements) and self.to_json() == other.to_json()

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        counts, means, variances = parts[0].counts, parts[0].means, parts[0].variances
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                counts = counts + part.counts
                share, gap = part.counts / np.maximum(counts, 1), part.means - means
                means = means + share * gap
                variances = (1 - share) * (variances + share * gap**2) + share * part.variances
        return cls(counts, means, variances)

    def to_json(self) -> list[Any]:
        """Base64 is half as long as decimals, and can hold infinity. Equal counts are given once."""
        counts = self.counts[:1] if (self.counts == self.counts[0]).all() else self.counts
        moments = np.array([self.means, self.variances], "<f8")
        return [counts.astype(np.int64).tolist(), base64.b64encode(moments.tobytes()).decode()]

    @classmethod
    def from_json(cls, stored: list[Any]) -> Self:
        means, variances = np.frombuffer(base64.b64decode(stored[1]), "<f8").reshape(2, -1)
        return cls(np.broadcast_to(np.array(stored[0], np.float64), means.shape), means, variances)


@dataclass(frozen=True)
class Distribution:
    """The statistics of one column of numbers.

    From `min` on, the fields describe the finite values, and are None or empty if there are none.
    """

    nulls: int = 0
    nans: int = 0
    infinities: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    """Kept in place of the variance, which can overflow."""
    bins: tuple[int, ...] = ()
    elements: Elements | None = None

    @property
    def count(self) -> int:
        """How many values are not null."""
        return sum(self.bins) + self.nans + self.infinities

    @property
    def null_ratio(self) -> float:
        return self.nulls / (self.nulls + self.count) if self.nulls else 0.0

    @property
    def variance(self) -> float | None:
        return None if self.std is None else self.std * self.std

    @property
    def histogram(self) -> Histogram | None:
        if self.min is None or self.max is None:
            return None
        exponent, first, last = _grid(self.min, self.max)
        return Histogram(self.bins, tuple(index * 2.0**exponent for index in range(first, last + 2)))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        gaps = (
            sum(part.nulls for part in parts),
            sum(part.nans for part in parts),
            sum(part.infinities for part in parts),
        )
        filled: list[Any] = [part for part in parts if part.bins]
        if not filled:
            return cls(*gaps)
        low, high = min(part.min for part in filled), max(part.max for part in filled)
        elements = Elements.merge([part.elements for part in filled]) if filled[0].elements else None
        return cls(*gaps, low, high, *_moments(filled, low, high), _bins(filled, low, high), elements)

    def repeated(self, times: int) -> "Distribution":
        if not times:
            return Distribution()
        return replace(
            self,
            nulls=self.nulls * times,
            nans=self.nans * times,
            infinities=self.infinities * times,
            bins=tuple(count * times for count in self.bins),
            elements=self.elements and replace(self.elements, counts=self.elements.counts * times),
        )

    def to_json(self) -> list[Any]:
        """The fields in order, without the empty ones at the end."""
        stored: list[Any] = [self.nulls, self.nans, self.infinities]
        if self.bins:
            stored += [self.min, self.max, self.mean, self.std, list(self.bins)]
        return [*stored, self.elements.to_json()] if self.elements else stored

    @classmethod
    def from_json(cls, stored: list[Any]) -> Self:
        match stored:
            case [nulls, nans, infinities, low, high, mean, std, bins, *rest]:
                elements = Elements.from_json(rest[0]) if rest else None
                return cls(nulls, nans, infinities, low, high, mean, std, tuple(bins), elements)
        return cls(*stored)


def _grid(low: float, high: float) -> tuple[int, int, int]:
    return bin_grid(float(low), float(high), isinstance(low, int))


def _moments(parts: list[Any], low: float, high: float) -> tuple[float, float]:
    """The pooled mean and standard deviation, in steps that cannot overflow."""
    sizes = [sum(part.bins) for part in parts]
    total = sum(sizes)
    half_mean = math.fsum(size / total * part.mean / 2 for size, part in zip(sizes, parts, strict=True))
    mean = float(min(max(2 * half_mean, low), high))
    terms = []
    for size, part in zip(sizes, parts, strict=True):
        weight = math.sqrt(size / total)
        terms += [weight * part.std, weight * part.mean - weight * mean]
    return mean, min(math.hypot(*terms), sys.float_info.max)


def _bins(parts: list[Any], low: float, high: float) -> tuple[int, ...]:
    exponent, first, last = _grid(low, high)
    bins = [0] * (last - first + 1)
    for part in parts:
        part_exponent, part_first, _ = _grid(part.min, part.max)
        for index, count in enumerate(part.bins, part_first):
            # A tiny negative value can underflow to zero on a wide grid, and so miss the bin below.
            bins[max((index >> (exponent - part_exponent)) - first, 0)] += count
    return tuple(bins)


@dataclass(frozen=True)
class Statistics:
    rows: int = 0
    features: Mapping[str, Distribution] = field(default_factory=dict)
    """By name. For bytes, the numbers are their lengths."""
    arrays: Mapping[str, Distribution] = field(default_factory=dict)
    """The lengths of each array, once for all the features inside it."""

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """Parts may differ in their features. Each is described by the parts that have it."""
        parts = list(parts)
        return cls(
            sum(part.rows for part in parts),
            _merge_by_name(part.features for part in parts),
            _merge_by_name(part.arrays for part in parts),
        )

    def mapped(self, change: Callable[[Distribution], Distribution]) -> "Statistics":
        features, arrays = (
            {name: change(each) for name, each in table.items()} for table in (self.features, self.arrays)
        )
        return Statistics(self.rows, features, arrays)

    def to_json(self) -> dict[str, Any]:
        """The file that holds it carries the format version."""
        return {
            "rows": self.rows,
            "features": {name: each.to_json() for name, each in self.features.items()},
            "arrays": {name: each.to_json() for name, each in self.arrays.items()},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            stored["rows"],
            {name: Distribution.from_json(each) for name, each in stored["features"].items()},
            {name: Distribution.from_json(each) for name, each in stored["arrays"].items()},
        )


def _merge_by_name(tables: Iterable[Mapping[str, Distribution]]) -> dict[str, Distribution]:
    by_name = defaultdict(list)
    for table in tables:
        for name, distribution in table.items():
            by_name[name].append(distribution)
    return {name: Distribution.merge(parts) for name, parts in by_name.items()}
