"""The statistics of features that older shards lack, worked out from those of the features that they hold.

Masks have no statistics. A mask is false as often as a feature or an array directly inside it is null.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from headrace.features.defaults import DEFAULT_ITEM, NULL_ITEM, Addition, Upgrade
from headrace.features.feature import FeatureSet, Level
from headrace.features.statistics.accumulator import Accumulator, element_count
from headrace.features.statistics.summary import Distribution, Elements, Statistics
from headrace.kernels.jit import Reals


class LoggedColumn(NamedTuple):
    """A feature's values or an array's lengths."""

    name: str
    is_array: bool
    mask: str | None

    def of(self, statistics: Statistics) -> Distribution:
        return (statistics.arrays if self.is_array else statistics.features).get(self.name, Distribution())


class NullRows(NamedTuple):
    """How to count the rows in which a mask is false: as a column's nulls, or else as all or none."""

    column: LoggedColumn | None = None
    are_all: bool = False

    @classmethod
    def find(cls, upgrade: Upgrade, mask: str) -> Self | None:
        """None if the shard's statistics do not tell."""
        addition = next((each for each in upgrade.additions if mask in each.defaults), None)
        if addition and not addition.defaults[mask]:
            return cls(are_all=True)
        if (stored_mask := addition.mask if addition else mask) is None:
            return cls()
        return next((cls(each) for each in _columns(upgrade.stored, ()) if each.mask == stored_mask), None)


def added_statistics(addition: Addition, stored: FeatureSet, statistics: Statistics) -> Statistics | None:
    """Of the added features and arrays, in rows with these `stored` features. None if that takes the rows."""
    null, default = _all_null(_of_item(addition, NULL_ITEM)), _of_item(addition, DEFAULT_ITEM)
    if not (default.features or default.arrays):
        return Statistics(statistics.rows)
    if (items := _item_count(addition, stored, statistics)) is None:
        return None
    defaults = 0 if default == null else _default_count(addition, stored, statistics, items)
    if defaults is None:
        return None
    merged = Statistics.merge([_repeated(null, items - defaults), _repeated(default, defaults)])
    features = dict(merged.features)
    for feature in addition.features:
        if not (addition.levels and feature.name in features and features[feature.name].bins):
            continue
        elements = None
        if element_count(feature):
            if (counts := _defaults_by_element(addition, stored, statistics, defaults, items)) is None:
                return None
            elements = _elements_of_rows(default.features[feature.name], counts)
        features[feature.name] = replace(features[feature.name], elements=elements)
    return Statistics(statistics.rows, features, merged.arrays)


def _columns(features: FeatureSet, levels: tuple[Level, ...]) -> list[LoggedColumn]:
    """Those that have a cell for each item of the innermost of these arrays."""
    depth, columns = len(levels), []
    for feature in features:
        if feature.levels[:depth] != levels:
            continue
        if len(feature.levels) > depth:
            columns.append(LoggedColumn(feature.levels[depth].name, True, feature.levels[depth].mask))
        elif not feature.is_mask:
            columns.append(LoggedColumn(feature.name, False, feature.mask))
    return columns


def _item_count(addition: Addition, stored: FeatureSet, statistics: Statistics) -> int | None:
    """Padding counts too."""
    if not addition.levels:
        return statistics.rows
    cells = (each.of(statistics) for each in _columns(stored, addition.levels))
    return next((each.count + each.nulls for each in cells), None)


def _default_count(addition: Addition, stored: FeatureSet, statistics: Statistics, items: int) -> int | None:
    if addition.mask is None:
        array = addition.levels[-1] if addition.levels else None
        return statistics.arrays[array.name].count * array.size if array and array.size else items
    for column in _columns(stored, addition.levels):
        cells = column.of(statistics)
        if column.mask == addition.mask:
            return cells.count
        if column.mask and not cells.nulls and addition.mask in stored.masks_around(stored[column.mask]):
            return items
    return None


def _defaults_by_element(
    addition: Addition, stored: FeatureSet, statistics: Statistics, defaults: int, items: int
) -> Reals | None:
    """For each item of a row, in how many rows it has the default. The shard's arrays have fixed sizes."""
    size = math.prod(level.size or 0 for level in addition.levels)
    if defaults == items or not (addition.mask or any(level.mask for level in addition.levels[1:])):
        return np.full(size, defaults / size)
    for column in _columns(stored, addition.levels):
        cells = column.of(statistics)
        if column.mask == addition.mask and cells.elements and not (cells.nans or cells.infinities):
            return cells.elements.counts
    return None


def _elements_of_rows(item: Distribution, counts: Reals) -> Elements:
    """From those of one item's default, and the `counts` of `_defaults_by_element`."""
    inner = item.elements or Elements(np.ones(1), np.full(1, float(item.mean or 0)), np.zeros(1))
    counts = np.outer(counts, inner.counts)
    means = np.where(counts, inner.means, 0).ravel()
    return Elements(counts.ravel(), means, np.zeros_like(means))


def _of_item(addition: Addition, item: int) -> Statistics:
    accumulator = Accumulator(addition.items.features)
    accumulator.add(addition.items, range(item, item + 1))
    return accumulator.result()


def _all_null(statistics: Statistics) -> Statistics:
    return statistics.mapped(lambda each: Distribution(each.count + each.nulls))


def _repeated(statistics: Statistics, times: int) -> Statistics:
    return statistics.mapped(lambda each: each.repeated(times))
