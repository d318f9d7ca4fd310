"""Where a bounded run ends: when every partition's log has reached what the topic held at the start."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from headrace.ingest.hints import Key
from headrace.ingest.jobs import Lane
from headrace.ingest.member import Member
from headrace.ingest.partition import Partition
from headrace.ingest.recovery import check_not_past_end
from headrace.ingest.topic import Surroundings, Topic
from headrace.kafka.cluster import Watermarks

_Result = TypeVar("_Result")

_LOG_CHECK_SECONDS = 0.5
# How long other replicas get to commit a good message, when this one has found only bad ones.
_BENEFIT_OF_DOUBT_SECONDS = 30


class FinishLine:
    """A replica that is done stays in the group until all are, so that it takes over from one that dies."""

    def __init__(self, around: Surroundings, topics: dict[str, Topic]) -> None:
        self.progress = (0, 0)
        """Offsets read, and in all."""
        self._around, self._topics = around, topics
        self._lane = Lane("finish line")
        self._marks = self._in_background(self._find_marks)
        self._first_seen: dict[Key, int] = {}
        self._logged: dict[Key, int] = {}
        """What other replicas have committed."""
        self._log_check: Future[None] | None = None
        self._checked_at = 0.0
        self._doubted_since: dict[str, float] = {}

    def is_reached(self, member: Member) -> bool:
        if not (self._marks.done() and member.has_joined):
            return False
        marks, owned = self._marks.result(), member.partitions
        ends = {key: each.high for key, each in marks.items()}
        unfinished = [key for key in ends if key in owned and not _finish(owned[key], ends[key])]
        awaited = [key for key in ends if key not in owned and self._logged.get(key, -1) < ends[key]]
        self._check_logs(awaited)
        self._measure(marks, owned)
        for topic in self._topics.values():
            mine = [owned[key] for key in unfinished if key[0] == topic.name]
            if mine and all(_has_only_bad(each, ends[each.key]) for each in mine):
                self._doubt(topic, any(key[0] == topic.name for key in awaited))
        return not unfinished and not awaited

    def _find_marks(self) -> dict[Key, Watermarks]:
        return {
            (name, index): marks
            for name, topic in self._topics.items()
            for index, marks in topic.watch.look().items()
        }

    def _check_logs(self, keys: list[Key]) -> None:
        if self._log_check is not None and self._log_check.done():
            self._log_check.result()
            self._log_check, self._checked_at = None, time.monotonic()
        if keys and self._log_check is None and time.monotonic() - self._checked_at > _LOG_CHECK_SECONDS:
            self._log_check = self._in_background(partial(self._read_logs, keys))

    def _read_logs(self, keys: list[Key]) -> None:
        for name, index in keys:
            topic, marks = self._topics[name], self._marks.result()[name, index]
            # Through the partition's lane, since a log takes one call at a time.
            offset = topic.lanes[index].submit(topic.writer.log(index).committed_offset).result()
            if offset is not None and offset > marks.high:
                check_not_past_end(f"{name}[{index}]", offset, topic.watch.look_at(index))
            if offset is not None or marks.low == marks.high:
                self._logged[name, index] = marks.high if offset is None else offset

    def _measure(self, marks: dict[Key, Watermarks], owned: dict[Key, Partition]) -> None:
        read = total = 0
        for key, (low, high) in marks.items():
            intake = owned[key].intake if key in owned else None
            offset = intake.open.next_offset if intake else self._logged.get(key)
            if offset is not None:
                self._first_seen.setdefault(key, owned[key].committed_offset if intake else offset)
            first = min(self._first_seen.get(key, low), high)
            read += min(max(first, offset or 0), high) - first
            total += high - first
        self.progress = read, total

    def _doubt(self, topic: Topic, others_are_reading: bool) -> None:
        since = self._doubted_since.setdefault(topic.name, time.monotonic())
        # A replica that has finished may have committed since this one last looked at the dataset.
        if topic.was_new_at > since + (_BENEFIT_OF_DOUBT_SECONDS if others_are_reading else 0):
            raise topic.probation.verdict()

    def _in_background(self, job: Callable[[], _Result]) -> Future[_Result]:
        return self._lane.submit(partial(self._around.outages.outlast, job, self._around.stopping))


def _finish(partition: Partition, end_offset: int) -> bool:
    """Commit a partition that has been read to its end. True once that is done."""
    if partition.intake is None or not partition.intake.has_read_to(end_offset):
        return False
    if partition.committed_offset < end_offset and not partition.is_committing:
        partition.commit_now()
    return partition.committed_offset >= end_offset


def _has_only_bad(partition: Partition, end_offset: int) -> bool:
    intake = partition.intake
    return bool(
        intake and intake.has_read_to(end_offset) and partition.topic.probation.holds(partition.index)
    )
