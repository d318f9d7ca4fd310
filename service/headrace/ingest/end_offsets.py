"""Where a bounded run ends: when every partition's log has reached what the topic held at the start."""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from headrace.errors import HeadraceError
from headrace.executors import SerialExecutor
from headrace.ingest.outages import Outages
from headrace.ingest.partition import Partition
from headrace.ingest.topic import Topic
from headrace.kafka.cluster import TopicOffsets, Watermarks
from headrace.kafka.epochs import LeaderEpochs, UnknownEpoch
from headrace.kafka.messages import Key
from headrace.retry import Clock

_LOG_CHECK_SECONDS = 0.5
# How long other replicas get to commit a good message, when this one has found only bad ones.
_ALL_BAD_WAIT_SECONDS = 30


class EndOffsets:
    """A replica that is done stays in the group until all are, so that it takes over from one that dies."""

    def __init__(self, topics: Mapping[str, Topic], outages: Outages, clock: Clock) -> None:
        self.progress = (0, 0)
        """Offsets read, and in all."""
        self._topics, self._outages, self._clock = topics, outages, clock
        self._executor = SerialExecutor("end offsets")
        self._begun_at = clock.monotonic()
        self._goals: dict[str, TopicOffsets] = {}
        self._first_seen: dict[Key, int] = {}
        self._logged: dict[Key, int] = {}
        """What other replicas have committed."""
        self._log_check: Future[dict[str, HeadraceError]] | None = None
        self._checked_at = 0.0
        self._all_bad_since: dict[str, float] = {}

    def are_reached(self, owned: Mapping[Key, Partition], has_joined: bool) -> bool:
        """Topics that have stopped are not waited for."""
        if (marks := self._find_marks()) is None or not has_joined:
            return False
        ends = {key: each.high for key, each in marks.items()}
        unfinished: defaultdict[str, list[Key]] = defaultdict(list)
        for key in ends:
            if key in owned and not _finish(owned[key], ends[key]):
                unfinished[key[0]].append(key)
        awaited = [key for key in ends if key not in owned and self._logged.get(key, -1) < ends[key]]
        self._check_logs(awaited)
        self._measure(marks, owned)
        for name, keys in unfinished.items():
            topic = self._topics[name]
            if all(owned[key].has_read_to(ends[key]) and topic.guard.blocks(key[1]) for key in keys):
                self._check_all_bad(topic, any(key[0] == name for key in awaited))
        return not unfinished and not awaited

    def _find_marks(self) -> dict[Key, Watermarks] | None:
        """None until the broker has answered for every partition. A truncation brings an end nearer."""
        topics = [topic for topic in self._topics.values() if not topic.is_stopped]
        for topic in topics:
            if (offsets := topic.watch.offsets(since=self._begun_at)) and not offsets.outage:
                self._goals.setdefault(topic.name, offsets)
        if any(topic.name not in self._goals for topic in topics):
            return None
        return {
            (topic.name, index): marks
            if marks.high <= topic.watch.watermarks[index].high
            else topic.watch.watermarks[index]
            for topic in topics
            for index, marks in self._goals[topic.name].watermarks.items()
        }

    def _check_logs(self, keys: list[Key]) -> None:
        if self._log_check is not None and self._log_check.done():
            for name, error in self._log_check.result().items():
                self._topics[name].stop(error)
            self._log_check, self._checked_at = None, self._clock.monotonic()
        if (
            keys
            and self._log_check is None
            and self._clock.monotonic() - self._checked_at > _LOG_CHECK_SECONDS
        ):
            self._log_check = self._executor.submit(partial(self._read_logs, keys))

    def _read_logs(self, keys: list[Key]) -> dict[str, HeadraceError]:
        errors = {}
        for name, index in keys:
            try:
                self._outages.retry(partial(self._read_log, name, index))
            except HeadraceError as error:
                errors[name] = error
        return errors

    def _read_log(self, name: str, index: int) -> None:
        """A log that Kafka has fallen behind does not count: its owner will rewind it, or stop."""
        topic, offsets = self._topics[name], self._goals[name]
        if topic.is_stopped:
            return
        marks = offsets.watermarks[index]
        log = topic.sink.log(index)  # Read through the partition's executor: a log takes one call at a time.
        offset, spans = (
            topic.executor(index).submit(lambda: (log.committed_offset(), log.leader_epochs())).result()
        )
        if offset is None:
            if marks.low == marks.high:
                self._logged[name, index] = marks.high
            return
        if offset > marks.high:
            offsets = topic.watch.ask_again(offsets, index)
        is_in_kafka = offset <= offsets.watermarks[index].high
        with suppress(UnknownEpoch):
            is_in_kafka &= topic.watch.find_truncation(offsets, index, LeaderEpochs.of(spans)) is None
        if is_in_kafka:
            self._logged[name, index] = offset

    def _measure(self, marks: dict[Key, Watermarks], owned: Mapping[Key, Partition]) -> None:
        read = total = 0
        for key, (low, high) in marks.items():
            if key in owned and (offset := owned[key].read_offset) is not None:
                self._first_seen.setdefault(key, owned[key].committed_offset)
            elif (offset := self._logged.get(key)) is not None:
                self._first_seen.setdefault(key, offset)
            first = min(self._first_seen.get(key, low), high)
            read += min(max(first, offset or 0), high) - first
            total += high - first
        self.progress = read, total

    def _check_all_bad(self, topic: Topic, others_are_reading: bool) -> None:
        since = self._all_bad_since.setdefault(topic.name, self._clock.monotonic())
        # A replica that has finished may have committed since this one last looked at the dataset.
        if topic.was_new_at > since + (_ALL_BAD_WAIT_SECONDS if others_are_reading else 0):
            topic.stop(topic.guard.error())


def _finish(partition: Partition, end_offset: int) -> bool:
    """Commit a partition that has been read to its end. True once that is done."""
    if not partition.has_read_to(end_offset):
        return False
    if partition.committed_offset < end_offset and not partition.oldest_commit:
        partition.commit_now()
    return partition.committed_offset >= end_offset
