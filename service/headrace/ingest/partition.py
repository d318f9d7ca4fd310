"""One assigned partition, as a state machine.

    RECOVERING -> READING <-> AWAITING_DECODER, AWAITING_COMMIT or CONFIRMING_END

A store's failure, another writer's fence or a truncation leads from any state back to RECOVERING, which
drops all that is not committed. Any other error stops the topic, and so every partition of it.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import islice

from headrace.errors import Conflict, HeadraceError, Outage
from headrace.ingest.outages import Outages
from headrace.ingest.recovery import Recovered, recover
from headrace.ingest.topic import Topic
from headrace.ingest.writer import RangeWriter, State
from headrace.kafka.epochs import LeaderEpochs
from headrace.kafka.group import GroupOffsets
from headrace.messages import Messages
from headrace.monitor.state import Progress, ShardStatus
from headrace.retry import Backoff, Clock
from headrace.sink import Commit, OffsetRange, Sink
from headrace.text import counted

# A trickle of messages is gathered for a moment, so that many partitions cost little more than one.
_WORTHWHILE_BYTES = 2**18
_GATHER_SECONDS = 0.25

logger = logging.getLogger(__name__)


class Partition:
    """Its methods are for the loop's thread. It reaches the store through the topic's executor for it."""

    def __init__(
        self,
        topic: Topic,
        index: int,
        sink: Sink,
        group_offsets: GroupOffsets,
        outages: Outages,
        clock: Clock,
    ) -> None:
        self.key = topic.name, index
        self._topic, self._index, self._executor = topic, index, topic.executor(index)
        self._sink, self._log = sink, sink.log(index)
        self._group_offsets, self._outages, self._clock = group_offsets, outages, clock
        self._state = State.RECOVERING
        self._writer: RangeWriter | None = None
        self._backoff = Backoff(clock)
        self._is_positioned = self._store_has_failed = False
        self._committed_offset = 0
        self._written_at = 0.0
        self._commits: deque[Future[Commit]] = deque()
        self._earlier_commits: list[Future[Commit]] = []
        """Those that were under way when the writer was dropped. They end before the recovery begins."""
        self._read_epochs: LeaderEpochs | None = None
        """How far the dropped writer had got."""
        self._hint: Future[str | None] | None = None
        self._asked_at = 0.0
        self._recovery: Future[Recovered] | None = None

    def __str__(self) -> str:
        return f"{self._topic.name}[{self._index}]"

    @property
    def state(self) -> State:
        return State.STOPPED if self._topic.is_stopped else self._state

    @property
    def is_positioned(self) -> bool:
        """Whether the consumer was sent to `fetch_position`, and nothing it gave since has been dropped."""
        return self._is_positioned and self.state is State.READING

    @property
    def fetch_position(self) -> tuple[int, int]:
        """The offset and the leader epoch to seek to, while it is READING."""
        assert self._writer is not None
        return self._writer.fetch_offset, self._writer.epochs.epoch_for(self._writer.fetch_offset)

    @property
    def read_offset(self) -> int | None:
        """None until it has recovered."""
        return self._writer.open.next_offset if self._writer else None

    @property
    def committed_offset(self) -> int:
        return self._committed_offset

    @property
    def is_held_up(self) -> bool:
        """Whether it is paused, not counting the moment that any recovery takes."""
        if self.state is State.RECOVERING:
            return self._backoff.has_failed
        return self.state not in (State.READING, State.STOPPED)

    @property
    def held_bytes(self) -> int:
        """The size of the messages that it keeps while it waits."""
        return self._writer.batch_bytes if self._writer and self._state is not State.READING else 0

    @property
    def oldest_commit(self) -> Future[Commit] | None:
        """Of those that are under way."""
        return self._commits[0] if self._commits else None

    @property
    def store_has_failed(self) -> bool:
        """Whether an outage was what last made it drop messages."""
        return self._store_has_failed

    def has_read_to(self, offset: int) -> bool:
        return self._writer is not None and self._writer.has_read_to(offset)

    def on_seek(self) -> None:
        self._is_positioned = True

    def on_position_lost(self) -> None:
        self._is_positioned = False

    def on_messages(self, messages: Messages) -> None:
        if not (self.is_positioned and self._writer):
            return
        if messages.offsets[0] < self._writer.fetch_offset:
            self.on_position_lost()  # The consumer has gone back by itself.
        elif not self._writer.continues_with(messages):
            self.restart()
        else:
            self._writer.receive(messages)
            if self._writer.inbox_bytes >= _WORTHWHILE_BYTES:
                self._write(self._writer)

    def on_end(self, end_offset: int, epoch_at_end: Callable[[], int]) -> None:
        if self.is_positioned and self._writer:
            self._writer.reach_end(end_offset, epoch_at_end)

    def tick(self) -> None:
        self.collect_commits()
        if self.state is State.STOPPED:
            self.commit_now()
            if not self._commits:
                self._enter_recovery()
        elif self._writer is None:
            self._advance_recovery()
        else:
            self._advance_writer(self._writer)

    def commit_now(self) -> None:
        if self._writer and not self._topic.guard.blocks(self._index):
            try:
                self._writer.roll()
            except HeadraceError as failure:
                self._fail(failure)
            self._start_commits()

    def collect_commits(self) -> None:
        while self._writer and self._commits and self._commits[0].done():
            self._writer.rolled.popleft()
            try:
                self._on_commit(self._commits.popleft().result())
            except HeadraceError as failure:
                self._fail(failure)

    def restart(self) -> None:
        """Commit what was read, and then recover, which finds out why Kafka cannot go on from there."""
        if self._writer and self.state is not State.STOPPED:
            self._write(self._writer)
        self.commit_now()
        self._enter_recovery()

    def abandon(self) -> None:
        """Drop what is not committed, and recover. A commit that is under way may still land."""
        for closed in self._writer.rolled if self._writer else ():
            closed.discard()
        self._enter_recovery()

    def release(self) -> None:
        if self._recovery is not None:
            self._recovery.cancel()  # It would fence the next owner.
        self.abandon()
        self._topic.guard.forget(self._index)
        self._group_offsets.forget(self.key)
        self._topic.monitor.released(self._index)

    def report(self) -> None:
        marks = self._topic.watch.watermarks.get(self._index)
        end_offset, committed = marks.high if marks else None, self._committed_offset
        if self._writer is not None:
            ranges = [*self._writer.rolled, self._writer.open]
            since = None if ranges[0].is_empty else self._clock.time() - ranges[0].age_seconds
            records = sum(each.records for each in ranges)
            progress = Progress(ranges[-1].next_offset, committed, end_offset, records, since)
        else:
            progress = Progress(committed, committed, end_offset if committed else None)
        end_age_seconds = self._topic.watch.watermarks_age_seconds(self._index)
        self._topic.monitor.progress(self._index, progress, end_age_seconds)

    def _enter_recovery(self) -> None:
        if self._writer is not None:
            # Ranges that were handed to the executor are its to clean up.
            for unused in [*islice(self._writer.rolled, len(self._commits), None), self._writer.open]:
                unused.discard()
            self._read_epochs = self._writer.epochs
        self._state, self._writer, self._is_positioned = State.RECOVERING, None, False
        self._earlier_commits += self._commits
        self._commits.clear()

    def _advance_recovery(self) -> None:
        try:
            if self._recovery is None:
                self._start_recovery()
            elif self._recovery.done():
                recovery, self._recovery = self._recovery, None
                self._collect_earlier_commits()
                self._enter_reading(recovery.result())
        except HeadraceError as failure:
            self._fail(failure)

    def _start_recovery(self) -> None:
        """The broker's answers are awaited here and not on a worker, since all partitions share them."""
        if self._backoff.seconds_left:
            return
        if self._hint is None:
            # The hint is read first: one committed after the log was read would seem to be ahead of it.
            self._asked_at, self._hint = self._clock.monotonic(), self._group_offsets.fetch_metadata(self.key)
        offsets = self._topic.watch.offsets(since=self._asked_at)
        if self._hint.done() and offsets and self._index in offsets.watermarks:
            hint, self._hint = self._hint, None
            known = offsets, hint.result(), self._read_epochs
            self._recovery = self._executor.submit(
                partial(recover, self._topic, self._index, self._log, *known)
            )

    def _collect_earlier_commits(self) -> None:
        earlier, self._earlier_commits = self._earlier_commits, []
        for commit in earlier:
            if commit.exception() is None:
                self._on_commit(commit.result())

    def _enter_reading(self, recovered: Recovered) -> None:
        self._note_committed(recovered.fence)
        first = self._sink.begin(recovered.fence)
        self._writer = RangeWriter(self._topic, self._index, first, recovered, self._clock)
        self._state, self._read_epochs, self._store_has_failed = State.READING, None, False
        logger.info("%s: reading from offset %d", self, self._writer.fetch_offset)
        self.report()

    def _advance_writer(self, writer: RangeWriter) -> None:
        if not writer.inbox_bytes or self._clock.monotonic() - self._written_at >= _GATHER_SECONDS:
            self._write(writer)
        if self._writer and not writer.rolled and (writer.open.is_due or writer.open.is_full):
            self.commit_now()

    def _write(self, writer: RangeWriter) -> None:
        if writer.inbox_bytes:
            self._written_at = self._clock.monotonic()
        try:
            self._state = writer.write()
        except (Conflict, Outage) as failure:
            self._start_commits()  # The ranges before the failure are whole, and may be all that fits.
            self._fail(failure)
        except HeadraceError as error:
            self._topic.stop(error)  # The writer stays, so that what precedes a bad message is committed.
        self._is_positioned &= self._state is State.READING
        self._start_commits()

    def _start_commits(self) -> None:
        if self._writer and not self._topic.guard.blocks(self._index):
            for closed in islice(self._writer.rolled, len(self._commits), None):
                commit = partial(self._commit, closed, self._clock.monotonic())
                self._commits.append(self._executor.submit(commit))

    def _commit(self, closed: OffsetRange, closed_at: float) -> Commit:
        """On a worker."""
        try:
            self._topic.watch.check_before_commit(
                self._index, LeaderEpochs.of(closed.leader_epochs), closed_at
            )
        except BaseException:
            closed.discard()
            raise
        with self._topic.monitor.stage("commit"):
            return self._log.commit(closed)

    def _on_commit(self, commit: Commit) -> None:
        self._backoff.reset()
        self._note_committed(commit)
        shards = [ShardStatus(each.path, each.count, each.size) for each in commit.shards]
        self._topic.monitor.committed(self._index, shards)
        counts = [counted(sum(each.count for each in commit.shards), "record")]
        if commit.dead_letters:
            counts.append(counted(commit.dead_letters.count, "dead letter"))
        logger.info("%s: committed %s, up to offset %d", self, " and ".join(counts), commit.next_offset)

    def _note_committed(self, commit: Commit) -> None:
        self._outages.answered("store")
        self._committed_offset = commit.next_offset
        self._group_offsets.update(self.key, commit.next_offset, commit.hint)

    def _fail(self, failure: HeadraceError) -> None:
        self._enter_recovery()
        self._backoff.lengthen()
        self._store_has_failed = isinstance(failure, Outage)
        if isinstance(failure, Outage):
            self._outages.failed(failure)
        elif isinstance(failure, Conflict):
            logger.info("%s: %s; recovering", self, failure)
        else:
            self._topic.stop(failure)
