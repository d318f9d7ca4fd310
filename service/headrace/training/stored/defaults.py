"""What an older shard lacks, spelt as the part of an Example that would have held it."""

import struct
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import tensorflow as tf

from headrace.features.feature import DType, Feature, FeatureSet
from headrace.training.selection import row_mask


class Addition(NamedTuple):
    """Serialized Examples merge when they are joined, so one of these is appended to each older record."""

    mask: str | None
    """The older mask around the added features."""
    where_present: bytes
    where_null: bytes


def additions(older: FeatureSet, newer: FeatureSet) -> list[Addition]:
    by_mask = defaultdict(list)
    for feature in newer:
        if feature.name not in older:
            mask = row_mask(feature)
            while mask is not None and mask not in older:
                mask = newer[mask].mask
            by_mask[mask].append(feature)
    return [
        Addition(
            mask,
            _example(newer, {each.name: each.default for each in added}),
            _example(newer, {each.name: _null(each) for each in added} | ({mask: False} if mask else {})),
        )
        for mask, added in by_mask.items()
    ]


def stored_values(feature: Feature, value: Any) -> list[Any]:
    """The flat list that an Example holds, for one row's value in the spelling of `Feature.default`."""
    flat = _items(value, len(feature.levels))
    match feature.dtype:
        case DType.BYTES:
            return [each.encode("latin-1") for each in flat]
        case DType.FLOAT64:
            return [struct.pack("<d", float(each)) for each in flat]
        case DType.FLOAT32:
            return list(map(float, flat))
    return list(map(int, flat))


def _null(feature: Feature) -> Any:
    value: Any = feature.fill or 0
    if feature.dtype == DType.BYTES:
        value = str(feature.fill or "").encode().decode("latin-1")
    for level in reversed(feature.levels):
        value = [value] * (level.size or 0)
    return value


def _items(value: Any, depth: int) -> list[Any]:
    items = [value]
    for _ in range(depth):
        items = list(chain.from_iterable(items))
    return items


def _example(features: FeatureSet, values: Mapping[str, Any]) -> bytes:
    example = tf.train.Example()
    entries = example.features.feature
    for name, value in values.items():
        feature = features[name]
        is_omitted = feature.omitted_when_null and not values.get(str(feature.mask), True)
        if is_omitted or name in features.implied_masks:
            continue
        _list_in(entries[name], feature.dtype).value[:] = stored_values(feature, value)
        for depth, level in enumerate(feature.levels[1:], 1):
            entries[level.lengths_name].int64_list.value[:] = list(map(len, _items(value, depth)))
    return bytes(example.SerializeToString(deterministic=True))


def _list_in(entry: Any, dtype: DType) -> Any:
    if dtype in (DType.BYTES, DType.FLOAT64):
        return entry.bytes_list
    return entry.float_list if dtype == DType.FLOAT32 else entry.int64_list
