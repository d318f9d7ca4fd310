"""Turns the arguments of `read_kafka` and `kafka_dataset` into a range of offsets and a reader schema."""

import logging
import os
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from headrace.config import Config, ConfigSource, load_config
from headrace.decode.advice import left_out_warnings
from headrace.decode.finder import retry_pending
from headrace.decode.framing.advice import likely_framing
from headrace.decode.topic import TopicDecoder
from headrace.errors import ConfigError, HeadraceError
from headrace.features.feature import FeatureSet, ReaderSchema
from headrace.features.splits import Splitter
from headrace.ingest.sample import oldest_ranges, read_ranges
from headrace.kafka.cluster import Cluster
from headrace.kafka.reader import RangeReader
from headrace.pipeline.policy import MAX_BAD_AT_START
from headrace.pipeline.reassembly import Reassembler
from headrace.readers.encoding import Encode
from headrace.readers.live.cache_folder import MEMORY, CacheFolder
from headrace.readers.live.handover import as_snapshot, dataset_schema, position_after
from headrace.readers.live.ranges import Start, Stop, TopicRange
from headrace.readers.live.read_pass import OUTAGE_TIMEOUT_SECONDS, ReadPlan
from headrace.readers.live.reader import new_decoder
from headrace.readers.options import Globs, Selection, Vocabulary, Worker, as_patterns, positive
from headrace.text import did_you_mean

logger = logging.getLogger(__name__)


@dataclass
class LiveOptions:
    """The keyword arguments, which `read_kafka` describes."""

    start: Start
    stop: Stop
    cache: str | os.PathLike[str] | None
    batch_size: int
    features: Globs | None
    label: str | None
    label_vocabulary: Vocabulary | None
    encode: Encode | None
    weight: str | None
    split: str | None
    shard: tuple[int, int] | None

    def __post_init__(self) -> None:
        self.features = as_patterns(self.features)

    def select_from(self, available: FeatureSet) -> Selection:
        return Selection.from_options(
            available, self.features, self.label, self.label_vocabulary, self.encode, self.weight
        )


def plan_reading(source: ConfigSource, topic: str, options: LiveOptions) -> ReadPlan:
    config, worker = load_config(source), Worker.from_option(options.shard)
    batch_size, cache = positive(options.batch_size, "batch_size"), options.cache
    _check_split(config, topic, options.split)
    if cache is not None and options.stop is None:
        raise ConfigError("cache: a stream with stop=None never ends, so it cannot be cached")
    snapshot = as_snapshot(options.start)
    with Cluster(config.kafka) as cluster:
        start = position_after(snapshot, config, cluster, topic, worker) if snapshot else options.start
        topic_range = TopicRange.resolve(cluster, topic, start, options.stop, worker)
    folder = None if cache is None or cache == MEMORY else CacheFolder(cache, config, topic_range)
    decoder = new_decoder(config, topic)

    def plan_with(pinned: ReaderSchema | None, later: Container[str] = ()) -> ReadPlan:
        """The schema is the configured one, the pinned one, the registry's latest or a message's."""
        from_messages = partial(_schema_from_messages, config, topic_range, decoder)
        schema = decoder.propose(pinned) or (folder.schema(from_messages) if folder else from_messages())
        if later:
            schema = replace(
                schema, features=schema.features.subset(n for n in schema.features.names if n not in later)
            )
        if splits := config.topic(topic).splits:
            Splitter(splits, schema.features)  # Refuses a wrong `by` now, and not in the first epoch.
        selection = options.select_from(schema.features)
        for warning in left_out_warnings(decoder, schema):
            logger.warning("%s: %s", topic, warning)
        return ReadPlan(config, topic_range, schema, selection, batch_size, options.split)

    try:
        if pinned := dataset_schema(config, topic_range.topic, snapshot):
            return plan_with(*pinned)
    except HeadraceError as error:  # The store is out of reach, or a feature is newer than the dataset.
        plan = plan_with(None)
        logger.warning("%s: this reader does not use its dataset's schema: %s", topic, error)
        return plan
    return plan_with(None)


def _check_split(config: Config, topic: str, split: str | None) -> None:
    splits = config.topic(topic).splits
    if split is not None and splits is None:
        raise ConfigError(f"split: the config gives topic {topic!r} no `splits`")
    if split is not None and splits and split not in splits.fractions:
        hint = did_you_mean(split, splits.fractions) or f"; it has {', '.join(splits.fractions)}"
        raise ConfigError(f"split: topic {topic!r} has no split {split!r}{hint}")


def _schema_from_messages(config: Config, topic_range: TopicRange, decoder: TopicDecoder) -> ReaderSchema:
    """The schema of the topic's first messages, whatever the range, so that all workers agree."""
    topic, seen = topic_range.topic.name, 0
    if any(each.infers_schema for each in decoder.config.parts):
        ranges = oldest_ranges(topic_range.watermarks)
        sample = read_ranges(config.kafka, topic, decoder.config, ranges, OUTAGE_TIMEOUT_SECONDS)
        if found := retry_pending(partial(decoder.propose, None, sample)):
            return found
    reassembler = Reassembler(config.topic(topic), {}, repeatable=True)
    with RangeReader(
        config.kafka, topic, topic_range.watermarks, timeout_seconds=OUTAGE_TIMEOUT_SECONDS
    ) as reader:
        runs = (run.to_decode for messages in reader for run in reassembler.feed(messages) if run.to_decode)
        for messages in runs:
            # The limit falls on the same message however the polls divide them.
            counted = np.flatnonzero(~messages.is_tombstone).tolist()
            if not (counted := counted[: MAX_BAD_AT_START - seen]):
                continue
            seen, latest = seen + len(counted), messages[: counted[-1] + 1]
            if found := retry_pending(partial(decoder.propose, None, latest)):
                return found
            if seen >= MAX_BAD_AT_START:
                break
    if seen:
        advice = likely_framing(latest, decoder.config)
        raise ConfigError(f"{topic}: none of its first messages has a usable schema. {advice}")
    raise ConfigError(
        f"{topic}: there is no message or registered schema to take features from; set `schema`"
    )
