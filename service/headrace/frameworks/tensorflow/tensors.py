"""The form of a feature's tensor, and the tf.data steps that both datasets share."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from headrace.features.feature import DType, Feature
from headrace.readers.options import Selection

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

_HASH_BUCKETS = 2**63 - 1


def shaped(feature: Feature, values: Tensor, row_splits: Sequence[Tensor]) -> Tensor:
    """Dense where every array around the feature has a fixed size, and otherwise ragged throughout."""
    if feature.shape is None:
        return tf.RaggedTensor.from_nested_row_splits(values, row_splits, validate=False)
    return tf.reshape(values, [-1, *feature.shape]) if feature.shape else values


def to_model_inputs(
    batches: Any, to_tensors: Callable[[Tensor], Tensors], selection: Selection, **map_options: Any
) -> Any:
    """Turn each batch into `{name: tensor}`, `({name: tensor}, label)` or that with a weight."""
    vocabulary = _Vocabulary(selection.vocabulary) if selection.vocabulary else None

    def element(batch: Tensor) -> Any:
        tensors = to_tensors(batch)
        inputs = {name: tensors[name] for name in selection.inputs}
        if selection.label is None:
            return inputs
        label = tensors[selection.label.name]
        label = tf.ragged.map_flat_values(vocabulary, label) if vocabulary else label
        if selection.weight is None:
            return inputs, label
        return inputs, label, tf.cast(tensors[selection.weight.name], tf.float32)

    return batches.map(no_autograph(element), **map_options)


def with_cardinality(dataset: Any, count: int) -> Any:
    """Declare a dataset's length.

    `assert_cardinality` would fail on each tf.data service worker that gets only part of the files. Instead,
    `choose_from_datasets` counts as endless if one of its inputs is, even one that it never chooses, and it
    still ends when the chosen input does. `take(count)` of an endless dataset has a known length.
    """
    endless = dataset.take(1).apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    always_first = tf.data.Dataset.from_tensors(tf.constant(0, tf.int64)).repeat()
    return tf.data.Dataset.choose_from_datasets([dataset, endless], always_first).take(count)


def without_auto_sharding(dataset: Any) -> Any:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def no_autograph(function: Callable[..., Any]) -> Any:
    """AutoGraph would spend seconds rewriting code that has no control flow on tensors."""
    return tf.autograph.experimental.do_not_convert(function)


def private_session() -> Any:
    """A session with its own graph, for work that must run now whether or not the caller is eager."""
    return tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto(device_count={"GPU": 0}))


class _Vocabulary:
    """Numbers labels by searching sorted hashes. A lookup table would need initializing in graph mode."""

    def __init__(self, numbers: dict[bytes, int]) -> None:
        words = tf.constant(list(numbers))
        hashes = tf.strings.to_hash_bucket_fast(words, _HASH_BUCKETS)
        order = tf.argsort(hashes)
        self._words, self._hashes = tf.gather(words, order), tf.gather(hashes, order)
        self._numbers = tf.gather(tf.constant(list(numbers.values()), tf.int64), order)

    def __call__(self, labels: Tensor) -> Tensor:
        flat = tf.reshape(labels, [-1])
        places = tf.searchsorted(self._hashes[:-1], tf.strings.to_hash_bucket_fast(flat, _HASH_BUCKETS))
        unknown = tf.gather(flat, tf.where(tf.not_equal(tf.gather(self._words, places), flat))[:, 0])
        check = tf.debugging.Assert(
            tf.equal(tf.size(unknown), 0), ["label_vocabulary lacks the label", unknown[:1]]
        )
        with tf.control_dependencies([check]):
            numbers = tf.reshape(tf.gather(self._numbers, places), tf.shape(labels))
        return tf.ensure_shape(numbers, labels.shape)
