"""A topic as a tf.data.Dataset."""

import os
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from headrace.config import Config, ConfigSource, load_config
from headrace.decode.registry import Registry
from headrace.decode.topic import TopicDecoder
from headrace.errors import ConfigError, HeadraceError
from headrace.features.feature import ReaderSchema
from headrace.features.layout import Layout
from headrace.features.splits import Splitter
from headrace.kafka.cluster import Cluster
from headrace.text import did_you_mean
from headrace.training.elements import finished, private_session, without_auto_sharding
from headrace.training.generators import from_generator
from headrace.training.live.cache import CacheFolder
from headrace.training.live.extent import Extent, Start, Stop
from headrace.training.live.reading import Plan
from headrace.training.live.schema import schema_from_messages
from headrace.training.live.source import Source
from headrace.training.packing import Packed, Packer
from headrace.training.selection import Globs, Selection, Vocabulary, Worker, positive
from headrace.training.tensors import unpack

_MEMORY = "memory"

resumable: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()
"""The source behind each dataset that reads Kafka on every pass."""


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
    split: str | None = None,
    shard: tuple[int, int] | None = None,
) -> Any:
    """Batches of `{name: tensor}`, or of `(features, label)`, decoded straight from Kafka.

    `stop="end"` is the topic's end now, and gives the same batches every epoch. `stop=None` follows the
    topic for ever. `cache` is "memory" or a folder, which is filled before this returns.
    """
    settings, worker = load_config(config), Worker.from_option(shard)
    batch_size = positive(batch_size, "batch_size")
    _check_split(settings, topic, split)
    if cache is not None and stop is None:
        raise ConfigError("cache: a stream with stop=None never ends, so it cannot be cached")
    with Cluster(settings.kafka) as cluster:
        extent = Extent.resolve(cluster, topic, start, stop, worker)
    folder = None if cache is None or cache == _MEMORY else CacheFolder(cache, settings, extent)
    registry = Registry(settings.schema_registry) if settings.schema_registry else None
    reader = _reader_schema(settings, extent, registry, folder)
    selection = Selection.from_options(reader.features, features, label, label_vocabulary)
    packer = Packer(Layout(reader.features), selection.names)
    source = Source(Plan(settings, extent, packer, batch_size, selection.label_mask, split), reader, registry)

    blocks = from_generator(source.blocks, _block_spec(packer))
    if cache is not None:
        blocks = blocks.cache(folder.prefix(source, partial(_fill, source)) if folder else "")
    dataset = finished(blocks.unbatch(), partial(unpack, packer), selection)
    if shard is not None:
        dataset = without_auto_sharding(dataset)
    if cache is None:
        resumable[dataset] = source
    return dataset


def _check_split(settings: Config, topic: str, split: str | None) -> None:
    splits = settings.topic(topic).splits
    if split is not None and splits is None:
        raise ConfigError(f"split: the config gives topic {topic!r} no `splits`")
    if split is not None and splits and split not in splits.fractions:
        hint = did_you_mean(split, splits.fractions) or f"; it has {', '.join(splits.fractions)}"
        raise ConfigError(f"split: topic {topic!r} has no split {split!r}{hint}")


def _reader_schema(
    settings: Config, extent: Extent, registry: Registry | None, folder: CacheFolder | None
) -> ReaderSchema:
    topic_config = settings.topic(extent.topic.name)
    decoder = TopicDecoder(extent.topic.name, topic_config, registry)
    from_messages = partial(schema_from_messages, settings, extent, decoder)
    reader = decoder.propose(None) or (folder.schema(from_messages) if folder else from_messages())
    if topic_config.splits:
        # Refuses a wrong `by` now, and not in the first epoch.
        Splitter(topic_config.splits, reader.features)
    return reader


def _block_spec(packer: Packer) -> Any:
    return tf.TensorSpec([None, packer.strings_per_batch], tf.string)


def _fill(source: Source, prefix: str) -> dict[str, int]:
    """Write a whole file cache. A failure is raised as itself, not wrapped by TensorFlow."""
    failures = []

    def blocks() -> Generator[Packed, None, None]:
        try:
            yield from source.blocks()
        except HeadraceError as failure:
            failures.append(failure)

    with private_session() as session, suppress(tf.errors.OutOfRangeError):
        cached = from_generator(blocks, _block_spec(source.plan.packer)).cache(prefix)
        step = tf.compat.v1.data.make_one_shot_iterator(cached).get_next().op
        while True:  # One block at a time, so that Ctrl-C gets through.
            session.run(step)
    if source.skipped is None:
        raise failures[0] if failures else HeadraceError("the cache was not filled to its end")
    return source.skipped
