"""Gives the rows of an older shard the features that the dataset has gained since."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from headrace.features.batch import Batch, Column, Layout
from headrace.features.evolve import null_value
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.gather import gather, join_columns

_NULL_ROW, _DEFAULT_ROW = range(2)


def added_by_mask(older: FeatureSet, newer: FeatureSet) -> dict[str | None, list[Feature]]:
    """The added features, by the nearest older mask around them. Where that is false, they are null."""
    by_mask = defaultdict(list)
    for feature in newer:
        if feature.name not in older:
            mask = feature.row_mask
            while mask is not None and mask not in older:
                mask = newer[mask].mask
            by_mask[mask].append(feature)
    return by_mask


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


class Upgrade:
    """Turns batches of one version's features into batches of the next version's."""

    def __init__(self, older: FeatureSet, newer: FeatureSet) -> None:
        self._layout = Layout(newer)
        self._additions = {
            mask: _null_and_default(added) for mask, added in added_by_mask(older, newer).items()
        }

    def __call__(self, batch: Batch) -> Batch:
        parts = [batch]
        for mask, two_rows in self._additions.items():
            is_present = batch.cells(mask) if mask else np.ones(len(batch), np.bool_)
            parts.append(gather([(two_rows, np.where(is_present, _DEFAULT_ROW, _NULL_ROW))]))
        return join_columns(self._layout, parts)


def _null_and_default(added: Sequence[Feature]) -> Batch:
    columns = {each.name: _column(each, [null_value(each), each.default]) for each in added}
    return Batch.from_columns(Layout(FeatureSet(added)), _DEFAULT_ROW + 1, columns)


def _column(feature: Feature, rows: list[Any]) -> Column:
    lengths = (map(len, items_at(rows, 1 + depth)) for depth in range(len(feature.levels)))
    values = [each for row in rows for each in flat_values(feature, row)]
    return Column(np.array(values, object), tuple(np.cumsum([0, *each]) for each in lengths))
