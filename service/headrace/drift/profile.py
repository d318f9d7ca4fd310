"""Describes the distribution of each feature in a sample."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.decode.formats import typed_features
from headrace.drift.baseline import PERCENTILES, ArrayProfile, Categories, Numbers, Profile, Share
from headrace.drift.moving import is_text_id, moving_number, moving_text
from headrace.drift.sample import MAX_ROWS, Sample, spread
from headrace.errors import SchemaError
from headrace.features.feature import DType, Feature, LogicalType, ReaderSchema
from headrace.features.strings import to_objects
from headrace.kernels.columns import COUNT, ROWS
from headrace.kernels.jit import Ints
from headrace.text import counted

_MAX_VALUE_BYTES = 100
_DIGEST_BYTES = 4

_MAX_LISTED = 1000
_MAX_UNREPEATED = 0.1
_MIN_LISTED_COUNT = 10
"""A rarer value that tops a sample owes much of its count to chance."""
_MIN_LISTED_ID_SHARE = 0.05
_MIN_DISTINCT_LENGTHS = 10
"""With fewer, the values are codes or ids, and `order-999` is soon `order-1000`."""

_QUARTILES = slice(PERCENTILES // 4, PERCENTILES, PERCENTILES // 4)
_MAX_GROUPS = 20


def profile_features(schema: ReaderSchema, sample: Sample) -> dict[str, Profile]:
    """Every feature but the masks, in schema order, with the count of every category."""
    try:
        features = typed_features(schema)
    except SchemaError:  # The shards can be read without it. Booleans then pass for numbers.
        features = schema.features
    profiler = _Profiler(sample)
    return {each.name: profiler.profile(each) for each in features if not each.is_mask}


def for_baseline(name: str, profile: Profile) -> Profile:
    """Leave out the values whose counts say nothing about later data. They are users' text, too."""
    if (categories := profile.categories) is None:
        return profile
    counts, total = Counter(categories.counts), categories.total
    unrepeated = sum(count == 1 for count in counts.values())
    if profile.moving:
        least = total + 1.0
    elif profile.type == "bytes" and is_text_id(name, counts):
        least = max(_MIN_LISTED_COUNT, _MIN_LISTED_ID_SHARE * total)
    elif len(counts) > _MAX_LISTED or unrepeated > _MAX_UNREPEATED * total:
        least = _MIN_LISTED_COUNT
    else:
        return replace(profile, byte_lengths=None)  # The counts say more.
    listed = {value: count for value, count in counts.items() if count >= least}
    max_unlisted = max((count for count in counts.values() if count < least), default=0)
    lengths = profile.byte_lengths
    return replace(
        profile,
        categories=replace(categories, counts=listed, max_unlisted=max_unlisted),
        byte_lengths=lengths if lengths and len(set(lengths.percentiles)) >= _MIN_DISTINCT_LENGTHS else None,
    )


def category_name(value: bytes) -> str:
    """The value as text. A long or binary one is shortened, and a digest keeps it apart from others."""
    try:
        text = value.decode()
    except UnicodeDecodeError:
        start = f"<{counted(len(value), 'byte')}>"
    else:
        if len(value) <= _MAX_VALUE_BYTES:
            return text
        start = value[:_MAX_VALUE_BYTES].decode(errors="ignore") + "..."
    return f"{start} #{hashlib.blake2b(value, digest_size=_DIGEST_BYTES).hexdigest()}"


class _Profiler:
    def __init__(self, sample: Sample) -> None:
        self._sample, self._batch = sample, sample.batch
        self._items, self._array = cache(self._choose_items), cache(self._profile_array)

    def profile(self, feature: Feature) -> Profile:
        path = tuple(self._batch.layout.levels_of(feature))
        items, rows = self._items(path)
        is_null = self._batch.nulls(feature)[items]
        nulls = self._share(is_null, rows)
        cells, rows = self._batch.cells(feature.name)[items[~is_null]], rows[~is_null]
        arrays = tuple(self._array(path[: depth + 1]) for depth in range(len(path)))
        if feature.shape:  # A null array is padded with nulls, which are counted already.
            arrays = tuple(replace(each, nulls=None) for each in arrays)
        if feature.logical_type == LogicalType.BOOLEAN:
            values = np.where(cells, "true", "false").tolist()
            categories = self._categories(values, Counter(values), rows)
            return Profile(type="boolean", nulls=nulls, categories=categories, arrays=arrays)
        describe = self._bytes if feature.dtype == DType.BYTES else self._number
        return replace(describe(feature, cells, rows), nulls=nulls, arrays=arrays)

    def _bytes(self, feature: Feature, spans: Ints, rows: Ints) -> Profile:
        values = list(map(cache(category_name), to_objects(self._batch.heap, spans)))
        counts = Counter(values)
        return Profile(
            type="bytes",
            moving=moving_text(values, counts, self._sample.series[rows]),
            categories=self._categories(values, counts, rows),
            byte_lengths=self._numbers(spans[:, 1], rows),
        )

    def _number(self, feature: Feature, values: NDArray[Any], rows: Ints) -> Profile:
        is_finite, is_float = np.isfinite(values), values.dtype.kind == "f"
        return Profile(
            type="float32" if feature.dtype == DType.FLOAT32 else "float64" if is_float else "int64",
            moving=moving_number(feature, values[is_finite], self._sample.series[rows[is_finite]]),
            nans=self._share(np.isnan(values), rows) if is_float else None,
            infinities=self._share(np.isinf(values), rows) if is_float else None,
            numbers=self._numbers(values[is_finite], rows[is_finite]),
        )

    def _profile_array(self, path: tuple[int, ...]) -> ArrayProfile:
        batch, level = self._batch, path[-1]
        (items, rows), mask = self._items(path[:-1]), batch.features.levels[level - 1].mask
        is_there = batch.cells(mask)[items] if mask else np.ones(len(items), np.bool_)
        lengths = np.diff(batch.row_splits(level))[items]
        return ArrayProfile(self._share(~is_there, rows), self._numbers(lengths[is_there], rows[is_there]))

    def _choose_items(self, path: tuple[int, ...]) -> tuple[Ints, Ints]:
        """Return some or all of the items inside these arrays, and the row of each."""
        rows = items = spread(int(self._batch.levels[path[-1] if path else ROWS, COUNT]), MAX_ROWS)
        for level in reversed(path):
            rows = np.searchsorted(self._batch.row_splits(level), rows, "right") - 1
        return items, rows

    def _share(self, is_counted: NDArray[np.bool_], rows: Ints) -> Share | None:
        return Share(self._size(is_counted, rows), float(is_counted.mean())) if len(rows) else None

    def _numbers(self, values: NDArray[Any], rows: Ints) -> Numbers | None:
        if not len(values):
            return None
        ranks = -(-np.arange(PERCENTILES + 1) * len(values) // PERCENTILES)
        percentiles = np.sort(values)[np.maximum(ranks - 1, 0)]
        quartiles = percentiles[_QUARTILES]
        # From both sides, so that a value that many rows share is a group of its own.
        groups = np.searchsorted(quartiles, values, "left") + np.searchsorted(quartiles, values, "right")
        return Numbers(self._size(groups, rows), percentiles.tolist())

    def _categories(self, values: Sequence[str], counts: Counter[str], rows: Ints) -> Categories | None:
        if not values:
            return None
        ranked = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
        ranks = {value: rank for rank, (value, _) in enumerate(ranked[:_MAX_GROUPS])}
        groups = np.array([ranks.get(value, _MAX_GROUPS) for value in values])
        return Categories(self._size(groups, rows), len(values), dict(ranked))

    def _size(self, groups: NDArray[Any], rows: Ints) -> int:
        """How many independent values these are worth. `groups` sorts them into a few kinds."""
        per_row = np.bincount(rows)
        size = len(rows) ** 2 / int(per_row @ per_row)  # Kish's formula, as if a row's items were alike.
        if self._sample.share_read < 1:
            size = min(size, _size_by_blocks(groups, self._sample.blocks[rows], self._sample.share_read))
        return max(round(size), 1)


def _size_by_blocks(groups: NDArray[Any], blocks: Ints, share_read: float) -> float:
    """The size of a plain random sample that would be as precise as these blocks are.

    Neighbouring rows are often alike. The differences between successive blocks show how far that goes.
    """
    blocks = np.unique(blocks, return_inverse=True)[1]
    table = np.zeros((blocks.max() + 1, int(groups.max()) + 1))
    np.add.at(table, (blocks, groups.astype(np.int64)), 1)
    shares = table.sum(axis=0) / len(groups)
    surpluses = (table - np.outer(table.sum(axis=1), shares)) / len(groups)
    variance = (1 - share_read) * np.square(surpluses - np.roll(surpluses, 1, axis=0)).sum() / 2
    return float(shares @ (1 - shares) / variance) if variance else len(groups)
