"""Parses serialized Examples into tensors, and gives older ones the features that were added later."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from headrace.errors import ConfigError
from headrace.features.defaults import Addition, Upgrade, flat_values, items_at
from headrace.features.evolve import null_value
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.frameworks.tensorflow.tensors import Tensor, Tensors, shaped
from headrace.readers.stored.query import ShardQuery, StoreOptions
from headrace.shards.dataset import Dataset
from headrace.shards.stores.location import Location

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
    """Describe a dataset's shards to `tf.io.parse_example`, to read them with TensorFlow alone.

    Args:
        dataset: `<output.path>/<topic>`, as a folder or an object store's URL.
        snapshot: A value from `snapshot()`. Gives the features that the dataset had then.
        options: The object store's settings, as in the config's `output.options`.

    Returns:
        The `features` argument for `tf.io.parse_example`. It gives the features as they are stored: a
        nullable scalar is ragged, of length 0 or 1, other masks are int64, and a float64 is its eight bytes.

    Raises:
        HeadraceError: `snapshot` is not a snapshot, or the dataset cannot be read or holds Parquet.
    """
    stored = ShardQuery(dataset, options, snapshot).stored
    if stored.format != "tfrecord":
        raise ConfigError(
            f"feature_spec: {stored.location} holds Parquet, not Examples. Read it with shard_dataset"
        )
    features, additions = stored.features, _latest_additions(stored)
    keys = (each for each in features if each.name not in features.implied_masks)
    return {each.name: _public_spec(each, additions.get(each.name)) for each in keys}


def _latest_additions(stored: Dataset) -> dict[str, Addition]:
    """For each feature that some version lacks, what it is in the newest such version."""
    versions = (number for number, each in stored.versions.items() if each.reader)
    upgrades = (stored.upgrade(number, stored.features) for number in versions)
    return {name: each for upgrade in upgrades for each in upgrade.additions for name in each.defaults}


def _public_spec(feature: Feature, addition: Addition | None) -> Any:
    dtype = _STORED_TYPES[feature.dtype]
    if _is_dense(feature):
        default = addition.defaults[feature.name] if addition else feature.default
        for level in reversed(addition.levels if addition else feature.levels[: feature.default_depth]):
            default = None if default is None else [default] * (level.size or 0)
        stored_default = None if default is None else _stored_values(feature, default)
        return tf.io.FixedLenFeature(feature.shape, dtype, stored_default)
    # Older records have the lengths of an inner array and none of this feature's values to go with them.
    inner = () if addition and addition.levels[1:] else feature.levels[1:]
    lengths = [tf.io.RaggedFeature.RowLengths(level.lengths_name) for level in inner]
    return tf.io.RaggedFeature(dtype, partitions=lengths, row_splits_dtype=tf.int64)


def _is_dense(feature: Feature) -> bool:
    return feature.shape is not None and not feature.omitted_when_null


def parse(features: FeatureSet, names: Iterable[str], records: Tensor) -> Tensors:
    """Parse the named features, and no others, from a vector of serialized Examples."""
    names = list(names)
    stored = stored_features(features, names)
    parsed = tf.io.parse_example(records, _flat_spec(stored))
    tensors = {}
    for feature in stored:
        if _is_dense(feature):
            tensors[feature.name] = _from_stored(feature.dtype, parsed[feature.name])
        elif feature.levels:
            values = _from_stored(feature.dtype, parsed[feature.name].values)
            tensors[feature.name] = shaped(feature, values, _row_splits(feature, parsed))
    nullable = sorted((each for each in stored if each.omitted_when_null), key=_dtype)
    for _, same_type in groupby(nullable, _dtype):
        tensors |= _with_masks(list(same_type), parsed)
    return {name: tensors[name] for name in names}


def stored_features(features: FeatureSet, names: Iterable[str]) -> list[Feature]:
    """Those whose keys give the named ones. A mask that an Example does not store comes from its value."""
    owners = {each.mask: each for each in features if each.omitted_when_null}
    return list(dict.fromkeys(owners.get(name, features[name]) for name in names))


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


def _with_masks(same_type: list[Feature], parsed: Tensors) -> Tensors:
    """Nullable scalars of one type go through the same few ops together, since a schema may have hundreds."""
    splits = tf.stack([parsed[feature.name].row_splits for feature in same_type])
    ends = splits[:, 1:]
    present = ends > splits[:, :-1]
    places = (ends + tf.cumsum(splits[:, -1:], exclusive=True)) * tf.cast(present, tf.int64)
    values = _from_stored(
        same_type[0].dtype, tf.concat([parsed[feature.name].values for feature in same_type], 0)
    )
    zero_first = tf.concat([tf.zeros([1], values.dtype), values], 0)
    dense = tf.gather(zero_first, places)
    tensors = {}
    for feature, value, mask in zip(
        same_type, tf.unstack(dense, len(same_type)), tf.unstack(present), strict=True
    ):
        tensors[feature.name], tensors[str(feature.mask)] = value, mask
    return tensors


def _from_stored(dtype: DType, values: Tensor) -> Tensor:
    if dtype == DType.BOOL:
        return tf.cast(values, tf.bool)
    if dtype == DType.FLOAT64:
        doubles = tf.io.decode_raw(values, tf.float64, fixed_length=np.float64().itemsize)
        return tf.squeeze(doubles, -1)
    return values


class DefaultsSuffix(NamedTuple):
    """A serialized Example that holds the defaults of features that an older shard lacks.

    Serialized Examples merge when they are concatenated, so it is appended to each of the shard's records.
    """

    mask: str | None
    """The older mask around the added features."""
    where_present: bytes
    where_null: bytes


def defaults_suffixes(upgrade: Upgrade, keys: Sequence[Feature]) -> list[DefaultsSuffix] | None:
    """What gives a shard's records these `stored_features`, or None if no suffix can."""
    older, newer, names = upgrade.stored, upgrade.wanted, {each.name for each in keys}
    own_masks = {each.mask for each in keys if each.omitted_when_null and each.name in older}
    suffixes = []
    for addition in upgrade.additions:
        added = [each for each in addition.features if each.name in names]
        if added and addition.levels:
            return None  # Each record would need as many values as its array has items.
        if addition.mask and own_masks.intersection(addition.defaults):
            return None  # Inside a null record the field was stored as zero, which would read as present.
        if added:
            suffixes.append(_suffix(newer, addition, added))
    for mask in sorted(names & older.implied_masks):  # Its value has been removed.
        suffixes.append(DefaultsSuffix(mask, _example(newer, {mask: True}), _example(newer, {mask: False})))
    return suffixes


def _suffix(features: FeatureSet, addition: Addition, added: list[Feature]) -> DefaultsSuffix:
    defaults = {
        each.name: addition.defaults[each.name]
        for each in added
        if not each.omitted_when_null or addition.defaults.get(str(each.mask), True)
    }
    nulls = {each.name: null_value(each) for each in added if not each.omitted_when_null}
    return DefaultsSuffix(addition.mask, _example(features, defaults), _example(features, nulls))


def _stored_values(feature: Feature, value: Any) -> list[Any]:
    """The flat list that an Example holds, for one row's value in the form of `Feature.default`."""
    flat = flat_values(feature, value)
    return [struct.pack("<d", each) for each in flat] if feature.dtype == DType.FLOAT64 else flat


def _example(features: FeatureSet, values: Mapping[str, Any]) -> bytes:
    example = tf.train.Example()
    entries = example.features.feature
    for name, value in values.items():
        feature = features[name]
        _list_in(entries[name], feature.dtype).value[:] = _stored_values(feature, value)
        for depth, level in enumerate(feature.levels[1:], 1):
            entries[level.lengths_name].int64_list.value[:] = list(map(len, items_at(value, depth)))
    return bytes(example.SerializeToString(deterministic=True))


def _list_in(entry: Any, dtype: DType) -> Any:
    if dtype in (DType.BYTES, DType.FLOAT64):
        return entry.bytes_list
    return entry.float_list if dtype == DType.FLOAT32 else entry.int64_list
