"""What a config's joins have yet to read, which `retain` must leave."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from headrace.config import Config
from headrace.features.row_time import MS_PER_SECOND
from headrace.joins.inputs import END_OF_TIME_MS, InputDataset
from headrace.kafka.cluster import Cluster, TopicOffsets
from headrace.retry import Clock
from headrace.shards.log.entry import Shard


class _Sample(NamedTuple):
    time_ms: int
    offsets: TopicOffsets


class JoinHolds:
    def __init__(self, config: Config, cluster: Cluster, clock: Clock) -> None:
        self._config, self._cluster, self._clock = config, cluster, clock
        self._awaited: dict[str, _Sample] = {}
        self._stored_through_ms: dict[str, int] = {}
        """By topic, a time at which Kafka had nothing that its dataset lacks now."""

    def start(self) -> None:
        """A run that is to end will reach these samples, though a busy topic is always ahead of it."""
        for name, join in self._config.joins.items():
            if any(self._config.row_settings(each).retain_seconds for each in self._labels_of(name)):
                topic = self._config.root_topic(join.rows)
                self._awaited[topic] = self._sample(topic)

    def needed_of(self, name: str) -> Callable[[Shard], bool]:
        """Whether a join may still need a shard of this dataset."""
        joins = self._config.joins
        as_rows = [self._opened(each) for each, join in joins.items() if join.rows == name]
        as_labels = (each for each in joins if name in self._labels_of(each))
        earliest_ms = min(map(self._earliest_unjoined_ms, as_labels), default=END_OF_TIME_MS)

        def is_needed(shard: Shard) -> bool:
            is_unjoined = any(shard.seq >= each.join_position(shard.partition).next_seq for each in as_rows)
            return is_unjoined or (shard.max_timestamp_ms or 0) >= earliest_ms

        return is_needed

    def _labels_of(self, join: str) -> Iterator[str]:
        """A join that serves as a label counts as lacking whatever its own rows and labels lack."""

        def with_inputs(name: str) -> Iterator[str]:
            yield name
            if name in self._config.joins:
                yield from with_inputs(self._config.joins[name].rows)
                yield from self._labels_of(name)

        return (each for label in self._config.joins[join].labels for each in with_inputs(label))

    def _earliest_unjoined_ms(self, name: str) -> int:
        """Rows move towards the join, so they are looked for in that order."""
        join = self._config.joins[name]
        if join.rows in self._config.joins:
            unstored_ms = self._earliest_unjoined_ms(join.rows)
        else:
            unstored_ms = self._stored_through(join.rows) - round(join.lateness_seconds * MS_PER_SECOND)
        rows, joined = self._opened(join.rows), self._opened(name)
        waiting_ms = (
            rows.first_time_ms(each, range(joined.join_position(each).next_seq, end_seq))
            for each, end_seq in (rows.end_seqs() if rows.is_ready else {}).items()
        )
        return min([unstored_ms, *waiting_ms])

    def _stored_through(self, topic: str) -> int:
        """In a backfill, the labels are old before their rows are even stored."""
        now, stored = self._sample(topic), self._opened(topic)
        for sample in (self._awaited.setdefault(topic, now), now):
            if stored.is_ready and stored.has_reached(sample.offsets):
                self._stored_through_ms[topic], self._awaited[topic] = sample.time_ms, now
        return self._stored_through_ms.get(topic, 0)

    def _sample(self, topic: str) -> _Sample:
        time_ms = int(self._clock.time() * MS_PER_SECOND)
        return _Sample(time_ms, self._cluster.high_watermarks(self._cluster.topic(topic)))

    def _opened(self, name: str) -> InputDataset:
        dataset = InputDataset(name, self._config)
        dataset.refresh()
        return dataset
