"""Builds each feature's tensor in the graph, in the one form that every reader gives."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from headrace.features.feature import DType, Feature
from headrace.kernels import columns
from headrace.training.packing import Packer

Tensor = Any
"""A tf.Tensor or a tf.RaggedTensor."""
Tensors = dict[str, Tensor]

TYPES = {
    DType.BOOL: tf.bool,
    DType.INT32: tf.int32,
    DType.INT64: tf.int64,
    DType.FLOAT32: tf.float32,
    DType.FLOAT64: tf.float64,
    DType.BYTES: tf.string,
}

_PACKED_TYPES = {
    columns.BOOL: tf.bool,
    columns.INT32: tf.int32,
    columns.INT64: tf.int64,
    columns.FLOAT32: tf.float32,
    columns.FLOAT64: tf.float64,
    columns.SPAN: tf.int64,
    columns.SPLIT: tf.int64,
}


def shaped(feature: Feature, values: Tensor, row_splits: Sequence[Tensor]) -> Tensor:
    """Dense where every array around the feature has a fixed size, and otherwise ragged throughout."""
    if feature.shape is None:
        return tf.RaggedTensor.from_nested_row_splits(values, row_splits, validate=False)
    return tf.reshape(values, [-1, *feature.shape]) if feature.shape else values


def unpack(packer: Packer, strings: Tensor) -> Tensors:
    """The tensors of one row of `packer.pack(...)`."""
    if not packer.features:
        return {}
    header, *groups, text = tf.unstack(strings, packer.strings_per_batch)
    group_sizes = [len(slots) for slots in packer.slots_by_kind.values()]
    lengths = tf.split(_numbers(header, tf.int64), group_sizes)
    by_slot: dict[int, Tensor] = {}
    for (kind, slots), group, sizes in zip(packer.slots_by_kind.items(), groups, lengths, strict=True):
        values = _numbers(group, _PACKED_TYPES[kind])
        if kind == columns.SPAN:
            values = tf.strings.substr(text, tf.cumsum(values, exclusive=True), values)
            values.set_shape([None])
        by_slot.update(zip(slots, tf.split(values, sizes, num=len(slots)), strict=True))

    layout = packer.layout
    return {
        feature.name: shaped(
            feature,
            by_slot[layout.features.index(feature.name)],
            [by_slot[layout.levels[level, columns.SPLITS_SLOT]] for level in layout.levels_of(feature)],
        )
        for feature in packer.features
    }


def _numbers(raw: Tensor, dtype: Any) -> Tensor:
    numbers = tf.io.decode_raw(raw, dtype)
    numbers.set_shape([None])
    return numbers
