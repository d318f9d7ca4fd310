"""The consumer loop: poll, and every so often let each part look at its clock and its jobs."""

import threading
import time
from collections.abc import Collection, Container
from typing import Protocol

from headrace.ingest.end_offsets import EndOffsets
from headrace.ingest.member import Member
from headrace.ingest.topic import ServiceContext
from headrace.ingest.topic_set import TopicSet
from headrace.ingest.watch import ClusterWatch
from headrace.ingest.writer import State
from headrace.kafka.messages import Key

_TICK_SECONDS = 0.05
_REPORT_SECONDS = _FLUSH_SECONDS = 0.5


class Joins(Protocol):
    """They run on a thread of their own, so no call blocks."""

    @property
    def awaited_topics(self) -> Collection[str]:
        """The topics of which they need more committed."""

    def tick(self, partitions: Collection[Key]) -> None:
        """These are this replica's now. Raises what has ended the thread."""

    def finish(self, read_topics: Container[str]) -> bool:
        """Join every row whose window has closed. True once that is done, or needs a topic besides these."""

    def raise_if_any_stopped(self) -> None: ...


class Maintenance(Protocol):
    """Retention and compaction. They run on a thread of their own, so no call blocks."""

    def tick(self, partitions: Collection[Key]) -> None:
        """These are this replica's now. Raises what has ended the thread."""

    def finish(self, read_topics: Collection[str]) -> bool:
        """Maintain these topics' datasets and their joins once more. True once that is done."""


class Loop:
    def __init__(
        self,
        member: Member,
        topics: TopicSet,
        watch: ClusterWatch,
        joins: Joins | None,
        maintenance: Maintenance | None,
        context: ServiceContext,
    ) -> None:
        self.member, self._joins, self._maintenance = member, joins, maintenance
        self._has_ingested_all = False
        self.end_offsets: EndOffsets | None = None
        self._topic_set, self._topics, self._watch, self._clock = topics, topics.open, watch, context.clock
        self._monitor, self._outages, self._stopped = context.monitor, context.outages, context.stopped
        self._reported_at = self._flushed_at = 0.0

    def run(self, stopping: threading.Event, finishing: threading.Event) -> bool:
        """Return False once `stopping` is set, or True at the ends that the topics had at `finishing`."""
        next_tick = 0.0
        while not stopping.is_set():
            self.member.poll(max(0, next_tick - time.monotonic()))
            if time.monotonic() >= next_tick:
                self._tick()
                self._topic_set.tick(self.member, is_finishing=finishing.is_set())
                if finishing.is_set() and self._is_all_done():
                    self._stopped.raise_if_any()
                    if self._joins:
                        self._joins.raise_if_any_stopped()
                    return True
                next_tick = time.monotonic() + _TICK_SECONDS
        return False

    def _tick(self) -> None:
        self._monitor.turn()
        self._watch.check()
        for topic in self._topics.values():
            topic.tick()
        for partition in self.member.partitions.values():
            partition.tick()
        if self._joins:
            self._joins.tick(self.member.partitions.keys())
        if self._maintenance:
            self._maintenance.tick(self.member.partitions.keys())
        self._stopped.raise_if_all()
        self.member.sync_fetch_positions()
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._report()

    @property
    def _read_topics(self) -> set[str]:
        return {name for name, topic in self._topics.items() if not topic.is_stopped}

    def _is_all_done(self) -> bool:
        self._has_ingested_all = self._has_ingested_all or (
            self._is_finished() and self._are_joins_finished()
        )
        return self._has_ingested_all and (
            not self._maintenance or self._maintenance.finish(self._read_topics)
        )

    def _is_finished(self) -> bool:
        if not self._topic_set.is_settled:
            return False
        if not self._topic_set.has_topic_to_read:
            return True
        self.end_offsets = self.end_offsets or EndOffsets(self._topics, self._outages, self._clock)
        return self.end_offsets.are_reached(self.member.partitions, self.member.has_joined)

    def _are_joins_finished(self) -> bool:
        """They wait for labels that have come since the end was fixed, so those must not wait for a roll."""
        if self._joins is None or self._joins.finish(self._read_topics):
            return True
        if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self._flushed_at, awaited = time.monotonic(), self._joins.awaited_topics
            for (topic, _), partition in self.member.partitions.items():
                if topic in awaited and not partition.oldest_commit:
                    partition.commit_now()
        return False

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        partitions = self.member.partitions.values()
        is_reading = self.member.has_joined and all(each.state is not State.RECOVERING for each in partitions)
        if is_reading or not self._topic_set.has_topic_to_read:
            self._outages.started()
        for topic in self._topics.values():
            topic.report()
        for partition in partitions:
            partition.report()
        self._monitor.paused(any(each.is_held_up for each in partitions))
