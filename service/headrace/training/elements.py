"""The last steps, which both datasets share."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from headrace.training.selection import Selection
from headrace.training.tensors import Tensor, Tensors

_HASH_BUCKETS = 2**63 - 1


def finished(
    batches: Any, to_tensors: Callable[[Tensor], Tensors], selection: Selection, **mapping: Any
) -> Any:
    """Turn each batch into `{name: tensor}`, or with a label into `({name: tensor}, label)`."""
    numbered = _Vocabulary(selection.vocabulary) if selection.vocabulary else None

    def element(batch: Tensor) -> Any:
        tensors = to_tensors(batch)
        inputs = {name: tensors[name] for name in selection.inputs}
        if selection.label is None:
            return inputs
        label = tensors[selection.label.name]
        return inputs, tf.ragged.map_flat_values(numbered, label) if numbered else label

    return batches.map(plain(element), **mapping).prefetch(tf.data.AUTOTUNE)


def with_cardinality(dataset: Any, count: int) -> Any:
    """Not `assert_cardinality`, which fails on each tf.data service worker that gets part of the files.

    A choice that includes an endless dataset counts as endless, although this one never chooses it, and
    ends with the other. Taking from what is endless gives a known number.
    """
    endless = dataset.take(1).apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    always_first = tf.data.Dataset.from_tensors(tf.constant(0, tf.int64)).repeat()
    return tf.data.Dataset.choose_from_datasets([dataset, endless], always_first).take(count)


def without_auto_sharding(dataset: Any) -> Any:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def plain(function: Callable[..., Any]) -> Any:
    """AutoGraph would spend seconds rewriting code that has no control flow on tensors."""
    return tf.autograph.experimental.do_not_convert(function)


def private_session() -> Any:
    """A graph of one's own, for work that must be done now whether or not the caller is eager."""
    return tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto(device_count={"GPU": 0}))


class _Vocabulary:
    """A search among sorted hashes. A lookup table would have to be initialized in graph mode."""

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
