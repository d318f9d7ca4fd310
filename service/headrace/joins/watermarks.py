"""Decides when a join's other datasets are complete, from samples of their topics' high watermarks.

Nothing rests on the times in those datasets. So an idle partition holds nothing up, and one that lags holds
up every row that it might have a label for.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from headrace.config import Config
from headrace.features.row_time import MS_PER_SECOND
from headrace.joins.inputs import InputDataset
from headrace.joins.matching import within_ms
from headrace.joins.plan import Readiness
from headrace.kafka.cluster import Cluster, TopicOffsets
from headrace.kafka.epochs import LeaderEpochs, UnknownEpoch
from headrace.retry import Clock

_MOST_SAMPLES = 16


@dataclass
class Sample:
    number: int
    time_ms: int
    row_seqs: dict[int, int]
    """Where the rows' logs ended just before. So all those rows were in Kafka before the sample."""
    offsets: dict[str, TopicOffsets]
    end_seqs: dict[str, dict[int, int]] = field(default_factory=dict)
    """By dataset, where its logs ended when it was first seen to hold all of the sample."""


class Watermarks:
    """For one join, all of whose inputs are ready."""

    def __init__(
        self, name: str, config: Config, inputs: Mapping[str, InputDataset], cluster: Cluster, clock: Clock
    ) -> None:
        self._config, self._join = config, config.joins[name]
        self._inputs, self._cluster, self._clock = inputs, cluster, clock
        self.topics = list(dict.fromkeys(map(config.root_topic, self._join.others)))
        self.lateness_ms = round(self._join.lateness_seconds * MS_PER_SECOND)
        self._within_ms = {name: within_ms(each) for name, each in self._join.labels.items()}
        self.wait_ms = max(self._within_ms.values(), default=0) + self.lateness_ms
        self._samples: list[Sample] = []
        """Those that some dataset has yet to reach, oldest first."""
        self._numbers = count()
        self._reached: dict[str, int] = {}
        """By topic, the number of the newest sample that its dataset holds all of."""
        self._closed_ms = self._sampled_at_ms = 0
        self._row_seqs: dict[int, int] = {}

    @property
    def awaited(self) -> Sequence[Sample]:
        return self._samples

    def readiness(self, partition: int) -> Readiness:
        return Readiness(self._closed_ms, self._row_seqs.get(partition, 0))

    def readiness_at_best(self, partition: int) -> Readiness:
        """If a sample were taken now, and the other datasets held all of it."""
        return Readiness(self._now_ms() - self.wait_ms, self._inputs[self._join.rows].end_seq(partition))

    def sample(self) -> Sample:
        row_seqs, time_ms = self._inputs[self._join.rows].end_seqs(), self._now_ms()
        offsets = {name: self._cluster.high_watermarks(self._cluster.topic(name)) for name in self.topics}
        if len(self._samples) >= _MOST_SAMPLES:
            del self._samples[1::2]
        self._samples.append(Sample(next(self._numbers), time_ms, row_seqs, offsets))
        return self._samples[-1]

    def check(self) -> None:
        """See which samples the datasets have reached."""
        for index, sample in reversed(list(enumerate(self._samples))):
            complete_ms = {name: self._complete_through_ms(name, sample) for name in self._join.others}
            if min(complete_ms.values()) == -math.inf:
                continue
            closed_ms = min(
                min(sample.time_ms - self.lateness_ms, each) - self._within_ms.get(name, 0)
                for name, each in complete_ms.items()
            )
            if (closed_ms, sample.time_ms) >= (self._closed_ms, self._sampled_at_ms):
                self._closed_ms, self._sampled_at_ms = int(closed_ms), sample.time_ms
                self._row_seqs = sample.row_seqs
            if min(complete_ms.values()) == math.inf:
                del self._samples[: index + 1]
                return

    def behind(self, sample: Sample) -> list[str]:
        """The topics whose datasets have reached neither it nor a later one."""
        return [name for name in self.topics if self._reached.get(name, -1) < sample.number]

    def held_by_transactions(self, sample: Sample) -> list[str]:
        """The topics that cannot be read as far as the sample, until a transaction ends."""
        held = []
        for name in self.behind(sample):
            sampled = sample.offsets[name].watermarks
            readable = self._cluster.watermarks(name, sampled)
            held += [name] if any(readable[each].high < marks.high for each, marks in sampled.items()) else []
        return held

    def _complete_through_ms(self, name: str, sample: Sample) -> float:
        """The dataset has every row of the sample that is due by then."""
        source = self._inputs[name]
        if name in sample.end_seqs:
            return math.inf
        if name in self._config.joins:
            through_ms = self._joined_through_ms(source, self._config.joins[name].rows, sample)
        else:
            through_ms = math.inf if self._has_reached(source, sample.offsets[name]) else -math.inf
        if through_ms == math.inf:
            sample.end_seqs[name] = source.end_seqs()
            self._reached[name] = max(sample.number, self._reached.get(name, -1))
        return through_ms

    def _joined_through_ms(self, joined: InputDataset, rows: str, sample: Sample) -> float:
        if (through_ms := self._complete_through_ms(rows, sample)) == -math.inf:
            return through_ms
        for partition, end_seq in sample.end_seqs.get(rows, self._inputs[rows].end_seqs()).items():
            if (position := joined.join_position(partition)).next_seq < end_seq:
                first_ms = self._inputs[rows].first_time_ms(partition, range(position.open_seq, end_seq))
                through_ms = min(
                    through_ms, first_ms - 1, position.cutoff_ms if position.is_open else math.inf
                )
        return through_ms

    def _has_reached(self, source: InputDataset, offsets: TopicOffsets) -> bool:
        is_truncated = (self._is_truncated(source, offsets, each) for each in offsets.watermarks)
        return source.has_reached(offsets) and not any(is_truncated)

    def _is_truncated(self, source: InputDataset, offsets: TopicOffsets, partition: int) -> bool:
        """Then the log's offsets are those of other messages, until its writer has gone back."""
        entry = source.newest_entry(partition)
        epochs = LeaderEpochs.of(entry.leader_epochs if entry else ())
        with suppress(UnknownEpoch):
            is_new_leader = offsets.leader_epochs[partition] > epochs.epoch
            return is_new_leader and self._cluster.find_truncation(offsets, partition, epochs) is not None
        return False

    def _now_ms(self) -> int:
        return int(self._clock.time() * MS_PER_SECOND)
