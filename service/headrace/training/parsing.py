"""Turns serialized Examples back into the tensors that they were made from."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from headrace.features.feature import DType, Feature, FeatureSet
from headrace.shards.dataset import Dataset
from headrace.shards.stores.location import Location
from headrace.training.snapshot import Snapshot, StoreOptions
from headrace.training.stored.defaults import stored_values
from headrace.training.tensors import Tensor, Tensors, shaped

_STORED_TYPES = {
    DType.BOOL: tf.int64,
    DType.INT64: tf.int64,
    DType.FLOAT32: tf.float32,
    DType.FLOAT64: tf.string,
    DType.BYTES: tf.string,
}


def feature_spec(
    dataset: Location, *, snapshot: str | None = None, options: StoreOptions = None
) -> dict[str, Any]:
    """The `features` argument with which `tf.io.parse_example` reads the dataset's shards.

    A nullable scalar is ragged, of length 0 or 1. Masks are int64, and a float64 is its eight bytes.
    """
    at = None if snapshot is None else Snapshot.from_text(snapshot, "snapshot").log
    features = Dataset(dataset, options, at).features
    return {each.name: _public_spec(each) for each in features if each.name not in features.implied_masks}


def _public_spec(feature: Feature) -> Any:
    dtype = _STORED_TYPES[feature.dtype]
    if _is_dense(feature):
        default = None if feature.default is None else stored_values(feature, feature.default)
        return tf.io.FixedLenFeature(feature.shape, dtype, default)
    lengths = [tf.io.RaggedFeature.RowLengths(level.lengths_name) for level in feature.levels[1:]]
    return tf.io.RaggedFeature(dtype, partitions=lengths, row_splits_dtype=tf.int64)


def _is_dense(feature: Feature) -> bool:
    return feature.shape is not None and not feature.omitted_when_null


def parse(features: FeatureSet, names: Iterable[str], records: Tensor) -> Tensors:
    """Only the named features are parsed."""
    names = list(names)
    owners = {each.mask: each for each in features if each.omitted_when_null}
    stored = list(dict.fromkeys(owners.get(name, features[name]) for name in names))
    parsed = tf.io.parse_example(records, _flat_spec(stored))
    tensors = {}
    for feature in stored:
        if _is_dense(feature):
            tensors[feature.name] = _restored(feature.dtype, parsed[feature.name])
        elif feature.levels:
            values = _restored(feature.dtype, parsed[feature.name].values)
            tensors[feature.name] = shaped(feature, values, _row_splits(feature, parsed))
    nullable = sorted((each for each in stored if each.omitted_when_null), key=_dtype)
    for _, alike in groupby(nullable, _dtype):
        tensors |= _with_masks(list(alike), parsed)
    return {name: tensors[name] for name in names}


def _dtype(feature: Feature) -> DType:
    return feature.dtype


def _flat_spec(stored: list[Feature]) -> dict[str, Any]:
    """An array's lengths are parsed once, however many features lie inside it."""
    spec = {}
    for feature in stored:
        dtype = _STORED_TYPES[feature.dtype]
        if _is_dense(feature):
            spec[feature.name] = tf.io.FixedLenFeature(feature.shape, dtype)
            continue
        spec[feature.name] = tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
        for level in feature.levels[1:]:
            spec[level.lengths_name] = tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64)
    return spec


def _row_splits(feature: Feature, parsed: Tensors) -> list[Tensor]:
    lengths = [parsed[level.lengths_name] for level in feature.levels[1:]]
    outermost = lengths[0] if lengths else parsed[feature.name]
    return [outermost.row_splits, *(tf.pad(tf.cumsum(each.values), [[1, 0]]) for each in lengths)]


def _with_masks(alike: list[Feature], parsed: Tensors) -> Tensors:
    """Nullable scalars of one type go through the same few ops together, since a schema may have hundreds."""
    splits = tf.stack([parsed[feature.name].row_splits for feature in alike])
    ends = splits[:, 1:]
    present = ends > splits[:, :-1]
    places = (ends + tf.cumsum(splits[:, -1:], exclusive=True)) * tf.cast(present, tf.int64)
    values = _restored(alike[0].dtype, tf.concat([parsed[feature.name].values for feature in alike], 0))
    zero_first = tf.concat([tf.zeros([1], values.dtype), values], 0)
    dense = tf.gather(zero_first, places)
    tensors = {}
    for feature, value, mask in zip(alike, tf.unstack(dense, len(alike)), tf.unstack(present), strict=True):
        tensors[feature.name], tensors[str(feature.mask)] = value, mask
    return tensors


def _restored(dtype: DType, values: Tensor) -> Tensor:
    if dtype == DType.BOOL:
        return tf.cast(values, tf.bool)
    if dtype == DType.FLOAT64:
        doubles = tf.io.decode_raw(values, tf.float64, fixed_length=np.float64().itemsize)
        return tf.squeeze(doubles, -1)
    return values
