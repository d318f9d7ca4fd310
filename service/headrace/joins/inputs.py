"""A dataset that a join reads, followed as it grows, with the time of each of its rows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from headrace.config import Config
from headrace.decode.formats import typed_features
from headrace.errors import NoDataset
from headrace.features.batch import Batch
from headrace.features.feature import FeatureSet
from headrace.features.row_time import is_believable, own_times_ms
from headrace.kafka.cluster import TopicOffsets
from headrace.kernels.jit import Ints
from headrace.messages import NO_TIMESTAMP
from headrace.shards.dataset import Dataset
from headrace.shards.files import RowsRemoved
from headrace.shards.log.entry import Entry, JoinPosition, Shard
from headrace.shards.reader import DatasetReader
from headrace.shards.row_times import RowTimes

END_OF_TIME_MS = 2**62


class Span(NamedTuple):
    """Of time, with both ends."""

    first_ms: int
    last_ms: int


NO_SPAN = Span(END_OF_TIME_MS, NO_TIMESTAMP)


class InputDataset:
    """For the joins' thread. Until it `is_ready`, only `refresh` may be called."""

    dataset: Dataset
    features: FeatureSet
    """With their logical types."""

    def __init__(self, name: str, config: Config, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called for each batch that is read, and raises if the service is stopping."""
        self.name, self._output, self._check = name, config.required_output(), check
        self._time = config.topic(config.root_topic(name)).time
        self._read_spans: dict[str, Span] = {}
        self.is_ready = False
        self.shards: list[Shard] = []
        """In the order found, which within a partition is the log's. A change starts the list afresh."""
        self._spans = np.empty((0, len(Span._fields)), np.int64)
        self._known: dict[int, int] = {}
        self._newest: dict[int, Entry] = {}
        self._version: int | None = None

    @property
    def spans(self) -> Ints:
        """For each shard, a span that holds the times of its rows. Finding one may take reading the shard."""
        if new := self.shards[len(self._spans) :]:
            self._spans = np.concatenate([self._spans, list(map(self.span, new))])
        return self._spans

    def refresh(self) -> None:
        """Read what has been committed since."""
        with suppress(NoDataset):
            location = self._output.dataset_location(self.name)
            dataset = self.dataset.later() if self.is_ready else Dataset(location, self._output.options)
            if dataset.versions[dataset.position.features_version].reader:
                self._adopt(dataset)

    def newest_entry(self, partition: int) -> Entry | None:
        if (seq := self.dataset.position.seqs.get(partition)) is None:
            return None
        if partition not in self._newest or self._newest[partition].seq != seq:
            self._newest[partition] = self.dataset.entry(partition, seq)
        return self._newest[partition]

    def has_reached(self, offsets: TopicOffsets) -> bool:
        """Whether its logs go as far as these high watermarks of its topic."""
        for partition, (_, high) in offsets.watermarks.items():
            entry = self.newest_entry(partition)
            if (entry.next_offset if entry else 0) < high or (
                entry and offsets.topic.replaces(entry.topic_id)
            ):
                return False
        return True

    def join_position(self, partition: int) -> JoinPosition:
        """If it is a join."""
        entry = self.newest_entry(partition) if self.is_ready else None
        return (entry and entry.joined) or JoinPosition()

    def check_not_erased(self) -> None:
        """Raises RowsRemoved if what was read since the last `refresh` may hold rows that are now erased."""
        if self.dataset.files.totals_now().erased.last_change != self.dataset.totals.erased.last_change:
            raise RowsRemoved(f"rows of {self.name} have been erased")

    def partition_shards(self, partition: int) -> tuple[Shard, ...]:
        return log.shards if (log := self.dataset.partitions.get(partition)) else ()

    def end_seq(self, partition: int) -> int:
        """The entry after the last that has rows."""
        return shards[-1].seq + 1 if (shards := self.partition_shards(partition)) else 0

    def end_seqs(self) -> dict[int, int]:
        """For each partition that has rows."""
        return {each: seq for each in self.dataset.partitions if (seq := self.end_seq(each))}

    def first_time_ms(self, partition: int, seqs: range) -> int:
        """No row of these entries has an earlier time."""
        shards = takewhile(lambda each: each.seq >= seqs.start, reversed(self.partition_shards(partition)))
        return joined_span(self.span(each) for each in shards if each.seq in seqs).first_ms

    def has_times(self, shard: Shard) -> bool:
        return self._predates_time(shard) or self._times.are_stored(shard)

    def span(self, shard: Shard) -> Span:
        is_timed = shard.min_timestamp_ms is not None and shard.max_timestamp_ms is not None
        logged = Span(shard.min_timestamp_ms or 0, shard.max_timestamp_ms or 0) if is_timed else NO_SPAN
        if not self._predates_time(shard):
            return logged
        # Its entry has Kafka's times, and its statistics may hold absurd ones, so only its rows can tell.
        if shard.path not in self._read_spans and self.dataset.has(shard):
            spans = [span_of(times_ms) for _, times_ms in self.read(self.reader(()), shard)]
            self._read_spans[shard.path] = joined_span(spans)
        return self._read_spans.get(shard.path, logged)

    def reader(self, names: Iterable[str]) -> DatasetReader:
        """For `read`, until the features change."""
        own_time = [self._time] if self._time and self._time in self.features else []
        return DatasetReader(self.dataset, [*names, *self._times.names, *own_time])

    def read(self, reader: DatasetReader, shard: Shard) -> Iterator[tuple[Batch, Ints]]:
        """With each row's time, or NO_TIMESTAMP if it has none. Raises ShardRemoved."""
        reader.use_view(self.dataset)
        stored_ms = self._times.reader(shard) if self._times.are_stored(shard) else None
        with closing(reader.read(shard)) as batches:
            for batch in batches:
                self._check()
                times_ms = stored_ms(batch) if stored_ms else np.full(len(batch), NO_TIMESTAMP)
                if self._time and self._predates_time(shard):
                    own_ms = own_times_ms(batch, self.features[self._time])
                    times_ms = np.where(own_ms == NO_TIMESTAMP, times_ms, own_ms)
                yield batch, np.where(is_believable(times_ms), times_ms, NO_TIMESTAMP)

    def _predates_time(self, shard: Shard) -> bool:
        """Whether it holds the feature that `time` names, and was written before `time` named it."""
        version = self.dataset.versions[shard.features_version]
        holds_it = self._time is not None and self._time in self.dataset.features_at(version.number)
        return holds_it and self._time in self.features and version.steps.get("time") != self._time

    def _adopt(self, dataset: Dataset) -> None:
        if (version := dataset.position.features_version) != self._version:
            self.features = typed_features(dataset.schema)
        if self.is_ready and dataset.change != self.dataset.change:
            self.shards, self._spans, self._known = [], self._spans[:0], {}
        if version != self._version or not self._known:
            self._times = RowTimes(dataset)
        self.dataset, self._version, self.is_ready = dataset, version, True
        for partition, log in dataset.partitions.items():
            self.shards += log.shards[self._known.get(partition, 0) :]
            self._known[partition] = len(log.shards)


def span_of(times_ms: Ints) -> Span:
    known_ms = times_ms[times_ms != NO_TIMESTAMP]
    return Span(int(known_ms.min()), int(known_ms.max())) if len(known_ms) else NO_SPAN


def joined_span(spans: Iterable[Span]) -> Span:
    firsts_ms, lasts_ms = zip(NO_SPAN, *spans, strict=True)
    return Span(min(firsts_ms), max(lasts_ms))
