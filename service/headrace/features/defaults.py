"""Gives the rows of an older shard the features that the dataset has now."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from headrace.features.batch import Batch, Column, Layout
from headrace.features.evolve import null_value
from headrace.features.feature import DType, Feature, FeatureSet, Level
from headrace.features.gather import gather, join_columns

NULL_ITEM, DEFAULT_ITEM = range(2)

_Place = tuple[int, ...]
"""An index into each of the arrays that a shard lacks, outermost first."""


@dataclass(frozen=True)
class Addition:
    """Features that a shard lacks, and that lie inside the same arrays and mask of that shard.

    An *item* is one of the innermost of those arrays, or a row if there are none. Each item has one of two
    values: the default, or null if the mask is false or the item is padding.
    """

    levels: tuple[Level, ...]
    """As the shard has them."""
    mask: str | None
    """The shard's nearest mask around the features, within the item."""
    features: list[Feature]
    defaults: dict[str, Any]
    """By name, for one item, in the form of `Feature.default`."""

    @cached_property
    def items(self) -> Batch:
        """The rows NULL_ITEM and DEFAULT_ITEM, without the shard's arrays and masks."""
        features = list(map(self._within_item, self.features))
        columns = {
            each.name: _column(each, [null_value(each), self.defaults[each.name]]) for each in features
        }
        return Batch.from_columns(Layout(FeatureSet(features)), DEFAULT_ITEM + 1, columns)

    def values(self, stored: Batch) -> Batch:
        """A row for each of the batch's items."""
        is_null = stored.nulls(replace(self.features[0], levels=self.levels, mask=self.mask))
        return gather([(self.items, np.where(is_null, NULL_ITEM, DEFAULT_ITEM))])

    def _within_item(self, feature: Feature) -> Feature:
        def added(mask: str | None) -> str | None:
            return mask if mask in self.defaults else None

        levels = tuple(replace(each, mask=added(each.mask)) for each in feature.levels[len(self.levels) :])
        return replace(feature, levels=levels, mask=added(feature.mask))


class FeatureHistory:
    """What a dataset's earlier features say of its shards, even once those features have been removed."""

    def __init__(self, versions: Iterable[FeatureSet]) -> None:
        self.first_features: dict[str, Feature] = {}
        """By array, a feature that came with it. Its default has the array's lengths for older shards."""
        self._features_under: dict[str, set[str]] = defaultdict(set)
        self._arrays_under: dict[str, set[str]] = defaultdict(set)
        for features in versions:
            for feature in features:
                self._note(features, feature)

    def covers_any(self, mask: str, features: FeatureSet) -> bool:
        """Whether the mask has ever been around one of these features or their arrays."""
        arrays = self._arrays_under.get(mask, set())
        return any(name in features for name in self._features_under.get(mask, ())) or (
            bool(arrays) and any(level.name in arrays for level in features.levels)
        )

    def _note(self, features: FeatureSet, feature: Feature) -> None:
        for mask in features.masks_around(feature):
            self._features_under[mask].add(feature.name)
            self._arrays_under[mask].update(
                level.name for level in feature.levels[len(features[mask].levels) :]
            )
        if feature.default is not None:
            for level in feature.levels[feature.default_depth :]:
                self.first_features.setdefault(level.name, feature)


class Upgrade:
    """Turns batches of a shard's features into batches of the wanted ones, which are of a later version."""

    def __init__(self, stored: FeatureSet, wanted: FeatureSet, history: FeatureHistory) -> None:
        self.stored, self.wanted, self._history = stored, wanted, history
        self._stored_levels = {level.name: level for level in stored.levels}
        by_place = defaultdict(list)
        for feature in wanted:
            if feature.name not in stored:
                by_place[self._surroundings(feature)].append(feature)
        self.additions = [
            Addition(levels, mask, added, {each.name: self._value(each, len(levels), ()) for each in added})
            for (levels, mask), added in by_place.items()
        ]

    @cached_property
    def needed(self) -> FeatureSet:
        """What to read from the shard. For an array's lengths that may be a feature that is not wanted."""
        names = [name for name in self.wanted.names if name in self.stored]
        known = {level for name in names for level in self.stored[name].levels}
        for addition in self.additions:
            if not known.issuperset(addition.levels):
                inside = (each for each in self.stored if addition.levels[-1] in each.levels)
                cheapest = min(inside, key=lambda each: (len(each.levels), each.dtype == DType.BYTES))
                names.append(cheapest.name)
                known.update(cheapest.levels)
        return self.stored.subset(names)

    def __call__(self, batch: Batch) -> Batch:
        """The batch has the `needed` features."""
        if self._layout is None:
            return batch
        return join_columns(self._layout, [batch, *(each.values(batch) for each in self.additions)])

    @cached_property
    def _layout(self) -> Layout | None:
        return None if self.needed == self.wanted else Layout(self.wanted)

    def _surroundings(self, feature: Feature) -> tuple[tuple[Level, ...], str | None]:
        """The shard's arrays around a feature that it lacks, and its nearest mask inside them."""
        names = (level.name for level in feature.levels)
        levels = tuple(self._stored_levels[name] for name in names if name in self._stored_levels)
        mask = _mask_at(feature, len(levels))
        while mask is not None and mask not in self.stored:
            mask = self.wanted[mask].mask
        return levels, mask

    def _value(self, feature: Feature, item_depth: int, place: _Place) -> Any:
        """Part of a feature's value for one item, where the shard's own masks are true."""
        depth = item_depth + len(place)
        mask = _mask_at(feature, depth)
        if mask and mask not in self.stored and not self._value(self.wanted[mask], item_depth, place):
            return null_value(feature, depth)
        if depth < len(feature.levels):
            first = self._history.first_features.get(feature.levels[depth].name, feature)
            length = len(_default_at(first, item_depth, place))
            return [self._value(feature, item_depth, (*place, index)) for index in range(length)]
        if feature.is_mask and self._history.covers_any(feature.name, self.stored):
            return True
        return _default_at(feature, item_depth, place)


def _mask_at(feature: Feature, depth: int) -> str | None:
    return feature.levels[depth].mask if depth < len(feature.levels) else feature.mask


def _default_at(feature: Feature, item_depth: int, place: _Place) -> Any:
    """Null where the default says nothing, as when it is for a whole array that the shard has."""
    value = feature.default if feature.default_depth >= item_depth else None
    for index in place[max(feature.default_depth - item_depth, 0) :]:
        value = value[index] if value is not None and index < len(value) else None
    return null_value(feature, item_depth + len(place)) if value is None else value


def items_at(value: Any, depth: int) -> list[Any]:
    """The items that lie so deep in nested lists."""
    items = [value]
    for _ in range(depth):
        items = list(chain.from_iterable(items))
    return items


def flat_values(feature: Feature, value: Any) -> list[Any]:
    """Of one row's value in the form of `Feature.default`."""
    flat = items_at(value, len(feature.levels))
    if feature.dtype == DType.BYTES:
        return [each.encode("latin-1") for each in flat]
    return list(map(float if feature.dtype in (DType.FLOAT32, DType.FLOAT64) else int, flat))


def _column(feature: Feature, rows: Sequence[Any]) -> Column:
    lengths = (map(len, items_at(rows, 1 + depth)) for depth in range(len(feature.levels)))
    values = [each for row in rows for each in flat_values(feature, row)]
    return Column(np.array(values, object), tuple(np.cumsum([0, *each]) for each in lengths))
