"""One assigned partition: it recovers, then reads and commits until something fails, then recovers again."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from functools import partial
from itertools import islice

from confluent_kafka import Message

from headrace.errors import Outage
from headrace.ingest.intake import Intake
from headrace.ingest.outages import Backoff
from headrace.ingest.recovery import Recovered, recover
from headrace.ingest.topic import Topic
from headrace.messages import estimated_bytes
from headrace.monitor.topic import Progress, Shard
from headrace.shards.log.entry import Entry
from headrace.shards.writer.commit import Conflict
from headrace.shards.writer.pending import PendingRange
from headrace.text import counted

# A trickle of messages is gathered for a moment, so that many partitions cost little more than one.
_WORTHWHILE_BYTES = 2**18
_GATHER_SECONDS = 0.25

logger = logging.getLogger(__name__)


class Partition:
    """Its methods are for the loop's thread, and none blocks. The store is reached through its lane."""

    def __init__(self, topic: Topic, index: int) -> None:
        self.topic, self.index, self.key = topic, index, (topic.name, index)
        self.intake: Intake | None = None
        """None while it is recovering."""
        self.committed_offset = 0
        self.in_step = False
        """Whether the consumer was sent to `fetch_offset`, and nothing it gave since has been dropped."""
        self._lane, self._backoff = topic.lanes[index], Backoff()
        self._outages = topic.around.outages
        self._released = threading.Event()
        self._worked_at = 0.0
        self._commits: deque[Future[Entry]] = deque()
        self._stragglers: list[Future[Entry]] = []
        """Commits that were under way when the intake was dropped. They end before the recovery begins."""
        self._recovery: Future[Recovered] | None = None

    def __str__(self) -> str:
        return f"{self.topic.name}[{self.index}]"

    @property
    def fetch_offset(self) -> int | None:
        """Where the consumer should be, or None if the partition should be paused."""
        return None if self.intake is None or self.intake.is_waiting else self.intake.fetch_offset

    @property
    def is_held_up(self) -> bool:
        """Paused for the store or the registry, as opposed to the moment that any recovery takes."""
        return self.intake.is_waiting if self.intake else self._backoff.is_slowing

    @property
    def is_committing(self) -> bool:
        return bool(self._commits)

    def receive(self, messages: list[Message]) -> None:
        if self.in_step and self.intake:
            self.intake.receive(messages)
            if estimated_bytes(self.intake.inbox) >= _WORTHWHILE_BYTES:
                self._work(self.intake)

    def reach_end(self, end_offset: int) -> None:
        if self.in_step and self.intake:
            self.intake.reach_end(end_offset)

    def tick(self) -> None:
        self.collect_commits()
        if self.intake is None:
            self._go_on_recovering()
            return
        if not self.intake.inbox or time.monotonic() - self._worked_at >= _GATHER_SECONDS:
            self._work(self.intake)
        if self.intake and not self.intake.rolled and (self.intake.open.is_due or self.intake.open.is_full):
            self.commit_now()

    def commit_now(self) -> None:
        if self.intake and not self.topic.probation.holds(self.index):
            try:
                self.intake.roll()
            except (Conflict, Outage) as failure:
                self._fail(failure)
            self._start_commits()

    def collect_commits(self) -> None:
        while self.intake and self._commits and self._commits[0].done():
            self.intake.rolled.popleft()
            try:
                self._committed(self._commits.popleft().result())
            except (Conflict, Outage) as failure:
                self._fail(failure)

    def restart(self) -> None:
        """Commit what was read, and then recover, which finds out why Kafka has refused the offset."""
        if self.intake:
            self._work(self.intake)
        self.commit_now()
        self._drop_intake()

    def release(self) -> None:
        """Drop what is not committed. A commit that is under way may still land, which the log allows."""
        self._released.set()
        self._commits.clear()  # So that the ranges whose commit has not begun are discarded too.
        self._drop_intake()
        self.topic.probation.forget(self.index)
        self.topic.around.hints.forget(self.key)
        self.topic.monitor.released(self.index)

    def report(self) -> None:
        marks = self.topic.watch.watermarks.get(self.index)
        end_offset = marks.high if marks else None
        if self.intake is not None:
            ranges = [*self.intake.rolled, self.intake.open]
            since = None if ranges[0].is_empty else time.time() - ranges[0].age_seconds
            records = sum(each.records for each in ranges)
            progress = Progress(ranges[-1].next_offset, self.committed_offset, end_offset, records, since)
        else:
            known_offset = self.committed_offset
            progress = Progress(known_offset, known_offset, end_offset if known_offset else None)
        self.topic.monitor.progress(self.index, progress)

    def _go_on_recovering(self) -> None:
        if self._recovery is None:
            attempt = partial(self._outages.outlast, self._recover, self._released, self._backoff)
            self._recovery = self._lane.submit(attempt)
        elif self._recovery.done():
            recovery, self._recovery = self._recovery, None
            self._collect_stragglers()
            try:
                self._begin(*recovery.result())
            except (Conflict, Outage) as failure:
                self._fail(failure)

    def _collect_stragglers(self) -> None:
        stragglers, self._stragglers = self._stragglers, []
        for commit in stragglers:
            if commit.exception() is None:
                self._committed(commit.result())

    def _recover(self) -> Recovered:
        with self.topic.around.store_turns:
            return recover(self.topic, self.index)

    def _begin(self, entry: Entry, earliest_offset: int) -> None:
        self._outages.answered("store")
        self._note(entry)
        self.intake = Intake(self.topic, self.index, entry, earliest_offset)
        self.topic.monitor.data_lost(max(0, earliest_offset - entry.needed_offset))
        logger.info("%s: reading from offset %d", self, self.intake.fetch_offset)
        self.report()

    def _work(self, intake: Intake) -> None:
        if intake.inbox:
            self._worked_at = time.monotonic()
        try:
            intake.work()
        except (Conflict, Outage) as failure:
            self._start_commits()  # The ranges before the failure are whole, and may be all that fits.
            self._fail(failure)
        self.in_step &= not intake.is_waiting
        self._start_commits()

    def _start_commits(self) -> None:
        if self.intake and not self.topic.probation.holds(self.index):
            for closed in islice(self.intake.rolled, len(self._commits), None):
                self._commits.append(
                    self._lane.submit(partial(self._commit, closed, self.intake.received_at))
                )

    def _commit(self, closed: PendingRange, read_at: float) -> Entry:
        try:
            self.topic.watch.vouch_for(read_at)
        except BaseException:
            closed.discard()
            raise
        with self.topic.around.store_turns, self.topic.monitor.stage("commit"):
            return self.topic.writer.log(self.index).commit(closed)

    def _committed(self, entry: Entry) -> None:
        self._backoff.reset()
        self._outages.answered("store")
        self._note(entry)
        self.topic.monitor.committed(self.index, [Shard(s.path, s.count, s.size) for s in entry.shards])
        counts = [counted(entry.records, "record")]
        if entry.dead_letters:
            counts.append(counted(entry.dead_letters.count, "dead letter"))
        logger.info("%s: committed %s, up to offset %d", self, " and ".join(counts), entry.next_offset)

    def _note(self, entry: Entry) -> None:
        self.committed_offset = entry.next_offset
        self.topic.around.hints.note(self.key, entry.next_offset, entry.hint)

    def _fail(self, failure: Conflict | Outage) -> None:
        self._drop_intake()
        self._backoff.lengthen()
        if isinstance(failure, Outage):
            self._outages.failed(failure)
        else:
            logger.info("%s: %s; recovering", self, failure)

    def _drop_intake(self) -> None:
        if self.intake is not None:
            # Ranges that were handed to the lane are its to clean up.
            for unused in [*islice(self.intake.rolled, len(self._commits), None), self.intake.open]:
                unused.discard()
        self.intake, self.in_step = None, False
        self._stragglers += self._commits
        self._commits.clear()
