"""A topic as a tf.data.Dataset."""

import os
from collections.abc import Generator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from headrace.config import ConfigSource
from headrace.errors import HeadraceError
from headrace.frameworks.tensorflow.fits import ResumableReader
from headrace.frameworks.tensorflow.packing import Packer
from headrace.frameworks.tensorflow.reader_dataset import packed_dataset, unpacked
from headrace.frameworks.tensorflow.tensors import (
    no_autograph,
    private_session,
    without_auto_sharding,
)
from headrace.readers.batcher import ReadyBatches
from headrace.readers.encoding import Encode
from headrace.readers.live.cache_folder import MEMORY, PREFIX, CacheFolder
from headrace.readers.live.opening import LiveOptions, plan_reading
from headrace.readers.live.ranges import Start, Stop
from headrace.readers.live.reader import LiveReader
from headrace.readers.options import Globs, Vocabulary

resumable: WeakKeyDictionary[Any, ResumableReader] = WeakKeyDictionary()
"""The reader behind each dataset that has no cache, for ResumeCallback."""


def kafka_dataset(
    config: ConfigSource,
    topic: str,
    *,
    start: Start = "earliest",
    stop: Stop = "end",
    cache: str | os.PathLike[str] | None = None,
    batch_size: int = 256,
    features: Globs | None = None,
    label: str | None = None,
    label_vocabulary: Vocabulary | None = None,
    encode: Encode | None = None,
    weight: str | None = None,
    split: str | None = None,
    shard: tuple[int, int] | None = None,
) -> Any:
    """Read a topic straight from Kafka. It joins no consumer group and commits no offsets.

    A time is a `datetime`, a `date` or ISO 8601 text, in UTC unless it has a zone.

    Args:
        config: The path of a config file, or a dict of the same form. It needs no `output`.
        topic: A topic in that config.
        start: "earliest", "latest" (which needs `stop=None`), a time, `{partition: offset}`, a `Position`,
            or a value from `snapshot()`, to go on from where those shards end.
        stop: "end" (the topic's end at this call), a time, `{partition: offset}`, or None to follow the
            topic for ever. With a stop, every epoch gives the same batches.
        cache: Where to keep decoded batches between epochs: "memory", or a local folder, which is filled
            before this returns. It needs a stop.
        batch_size: The number of records in every batch except the last.
        features: A glob or a list of globs that selects features. The default is all of them.
        label: The name of the feature to use as the label. Records whose label is null are skipped.
        label_vocabulary: Turns a string label into an integer. A list numbers its words from 0, and a dict
            gives each word's number.
        encode: Turns string or integer features into int64, by name. A list numbers its words from 1, and
            gives 0 for any other. An integer gives that many hash buckets, from 0. A null is always 0.
        weight: The name of a numeric feature, which makes each batch `(features, label, weight)`. It is
            float32, and needs a label.
        split: The name of the split to read. The default is every record.
        shard: `(index, count)`, to read only this worker's partitions.

    Returns:
        A `tf.data.Dataset` of `{name: tensor}` batches, of `(features, label)` if `label` is given, or of
        `(features, label, weight)`. An error during a pass arrives as a `tf.errors.OpError`.

    Raises:
        HeadraceError: An argument or the config is wrong, the topic or its schema cannot be found, or
            filling the cache folder failed.
    """
    options = LiveOptions(
        start, stop, cache, batch_size, features, label, label_vocabulary, encode, weight, split, shard
    )
    plan = plan_reading(config, topic, options)
    reader, selection = LiveReader(plan), plan.selection
    packer = Packer(plan.layout, selection.names, selection.encoders)

    if cache is None:
        tracked = ResumableReader(reader)
        packed = _tracked_dataset(tracked, packer)
    else:
        prefix = "" if cache == MEMORY else _cache_prefix(cache, reader, packer)
        packed = packed_dataset(reader.read, packer).cache(prefix)
    dataset = unpacked(packed, packer, selection)
    if shard is not None:
        dataset = without_auto_sharding(dataset)
    if cache is None:
        resumable[dataset] = tracked
    return dataset


def _tracked_dataset(reader: ResumableReader, packer: Packer) -> Any:
    """Each pass first looks up which fit its iterator belongs to."""
    read = no_autograph(lambda _: packed_dataset(reader.read, packer, [reader.iterator_fit_id()]))
    return tf.data.Dataset.from_tensors(0).flat_map(read)


def _cache_prefix(cache: str | os.PathLike[str], reader: LiveReader, packer: Packer) -> str:
    """The prefix of the reader's file cache, which this fills if need be."""
    plan, selection = reader.plan, reader.plan.selection
    folder = CacheFolder(cache, plan.config, plan.topic_range)
    contents: list[Any] = [plan.batch_size, selection.names, selection.label_mask, plan.split]
    entry = folder.entry(plan.schema, [*contents, *sorted(selection.encode_and_weight().items())])
    if not folder.has(entry):
        with folder.staging() as staging:
            entry = folder.publish(staging, entry, _fill_cache(reader, packer, str(staging / PREFIX)))
    return str(entry / PREFIX)


def _fill_cache(reader: LiveReader, packer: Packer, prefix: str) -> dict[str, int]:
    """Write a whole file cache. A failure is raised as itself, not wrapped by TensorFlow."""
    failures = []

    def read() -> Generator[ReadyBatches, None, None]:
        try:
            yield from reader.read()
        except HeadraceError as failure:
            failures.append(failure)

    with private_session() as session, suppress(tf.errors.OutOfRangeError):
        cached = packed_dataset(read, packer).cache(prefix)
        step = tf.compat.v1.data.make_one_shot_iterator(cached).get_next().op
        while True:  # One element at a time, so that Ctrl-C gets through.
            session.run(step)
    if reader.skipped is None:
        raise failures[0] if failures else HeadraceError("the cache was not filled to its end")
    return reader.skipped
