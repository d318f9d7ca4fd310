"""Gives each feature and array its place in the tables that kernels read (see kernels/columns.py)."""

import numpy as np

from headrace.features.feature import DType, Feature, FeatureSet
from headrace.kernels import columns
from headrace.kernels.columns import CAPACITY, ITEM_BYTES, KIND, LEVEL, PARENT, SPLITS_SLOT, START, WIDTH
from headrace.kernels.jit import Bytes, Ints

SPAN_TYPE = np.dtype((np.int64, 2))

_KINDS = {
    DType.BOOL: columns.BOOL,
    DType.INT32: columns.INT32,
    DType.INT64: columns.INT64,
    DType.FLOAT32: columns.FLOAT32,
    DType.FLOAT64: columns.FLOAT64,
    DType.BYTES: columns.SPAN,
}


class Layout:
    """Feature i has slot i. The array `features.levels[i]` is level i + 1."""

    def __init__(self, features: FeatureSet) -> None:
        self.features = features
        self.slot_by_source = {feature.source: slot for slot, feature in enumerate(features)}
        self.level_by_source = {level.source: index for index, level in enumerate(features.levels, 1)}
        self.paths = [self.levels_of(feature) for feature in features]
        self.cell_types = [
            SPAN_TYPE if feature.dtype == DType.BYTES else np.dtype(feature.dtype.value)
            for feature in features
        ]
        parents: dict[int, int] = {}
        for path in self.paths:
            parents.update(zip(path, [columns.ROWS, *path], strict=False))
        parent_of = [parents[level] for level in sorted(parents)]

        self.slots = np.zeros((len(features) + len(parent_of), columns.SLOT_COLUMNS), np.int64)
        self.slots[:, KIND] = [_KINDS[feature.dtype] for feature in features] + [columns.SPLIT] * len(parents)
        self.slots[:, LEVEL] = [path[-1] if path else columns.ROWS for path in self.paths] + parent_of
        self.slots[:, WIDTH] = np.take(columns.CELL_BYTES, self.slots[:, KIND])

        self.levels = np.zeros((1 + len(parent_of), columns.LEVEL_COLUMNS), np.int64)
        self.levels[1:, PARENT] = parent_of
        self.levels[1:, SPLITS_SLOT] = range(len(features), len(self.slots))
        np.add.at(self.levels[:, ITEM_BYTES], self.slots[:, LEVEL], self.slots[:, WIDTH])

    def levels_of(self, feature: Feature) -> list[int]:
        return [self.level_by_source[level.source] for level in feature.levels]

    def allocate(self, capacities: Ints) -> tuple[Bytes, Ints, Ints]:
        """Return (arena, slots, levels), empty, with room for so many items at each level."""
        slots, levels = self.slots.copy(), self.levels.copy()
        levels[:, CAPACITY] = capacities
        # Whole words keep every slot aligned. The word before each is the zero that row splits start with.
        words = -(-capacities[slots[:, LEVEL]] * slots[:, WIDTH] // columns.WORD)
        slots[:, START] = (np.cumsum(words + 1) - words) * columns.WORD
        return np.zeros(words.sum() + len(words), np.int64).view(np.uint8), slots, levels
