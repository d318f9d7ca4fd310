"""Drives one partition's messages through the pipeline, into ranges that are ready to commit."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum, auto

from headrace.ingest.recovery import Recovered
from headrace.ingest.topic import DecoderBusy, Topic
from headrace.kafka.epochs import EpochSpan, LeaderEpochs, epoch_spans
from headrace.messages import Messages
from headrace.pipeline.pipeline import Output, Pipeline
from headrace.pipeline.policy import ErrorPolicy
from headrace.pipeline.reassembly import Reassembler
from headrace.retry import Clock
from headrace.sink import OffsetRange

# Small ranges may queue up behind a commit, so that `roll.records` does not pause at every shard.
_MOST_ROLLED_RANGES = 8
_MOST_ROLLED_BYTES = 16 * 2**20


class State(Enum):
    """What a partition is doing. It is fetched only while it is READING."""

    RECOVERING = auto()
    """Finding where its log ends: after its assignment, a failed commit or a truncation."""
    READING = auto()
    AWAITING_DECODER = auto()
    """The topic is fetching or pinning a schema, or has used up its share of this tick."""
    AWAITING_COMMIT = auto()
    """The open range is full, and so is the queue of those that are being committed."""
    CONFIRMING_END = auto()
    """A chunk group is overdue. It times out only if Kafka says again that the partition has no more."""
    STOPPED = auto()
    """Its topic has stopped. It commits what it holds."""


class RangeWriter:
    """Lasts from one recovery to the next. Whenever it has returned, the open range can be committed."""

    def __init__(
        self, topic: Topic, partition: int, first: OffsetRange, recovered: Recovered, clock: Clock
    ) -> None:
        self._partition, self._guard, self._monitor = partition, topic.guard, topic.monitor
        self.open = first
        self.rolled: deque[OffsetRange] = deque()
        """Closed ranges, oldest first. Each stays until its commit has been seen to end."""
        self._rolled_epochs = recovered.epochs
        self._spans: list[EpochSpan] = []
        """Of what has been received since."""
        self._record_losses(recovered)
        next_offset, chunks = self.open.next_offset, self.open.chunk_state
        self.fetch_offset = next_offset if chunks.replay_from is None else chunks.replay_from
        """The next offset to take from the consumer."""
        reassembler = Reassembler(topic.config, {partition: (next_offset, chunks)}, clock=clock)
        self._pipeline = Pipeline(
            reassembler, topic.decode, ErrorPolicy(topic.name, topic.config), topic.guard
        )
        self._inbox: list[Messages] = []
        self.inbox_bytes = self.batch_bytes = 0
        """The memory of the messages that are yet to enter the pipeline, and of those that last did."""
        self._output: Output | None = None
        self._written = 0
        """How many of the output's messages are in ranges."""
        self._at_end = self._end_just_reported = False
        topic.guard.forget(partition)

    @property
    def epochs(self) -> LeaderEpochs:
        """Of all that has been received."""
        return self._rolled_epochs.plus(self._spans)

    def has_read_to(self, offset: int) -> bool:
        if self.open.chunk_state.open and not self._at_end and self.fetch_offset <= offset:
            return False  # Chunk groups that are overdue time out only at the partition's end.
        return self.open.next_offset >= offset

    def continues_with(self, messages: Messages) -> bool:
        """False if they are from another log than the messages before them."""
        span = epoch_spans(messages)[0]
        is_same_epoch = bool(self._spans) and self._spans[-1].epoch == span.epoch
        return is_same_epoch or self.epochs.is_followed_by(span)

    def receive(self, messages: Messages) -> None:
        for span in epoch_spans(messages):
            self._note_epoch(span)
        self._inbox.append(messages)
        self.inbox_bytes += messages.memory_bytes
        self.fetch_offset, self._at_end = messages.next_offset, False

    def reach_end(self, end_offset: int, epoch_at_end: Callable[[], int]) -> None:
        """Transaction markers and compaction leave offsets that no message has."""
        if end_offset > self.fetch_offset:
            self._note_epoch(EpochSpan(epoch_at_end(), self.fetch_offset, end_offset))
        if end_offset >= self.fetch_offset:
            self.fetch_offset, self._at_end, self._end_just_reported = end_offset, True, True

    def write(self) -> State:
        """Write what has been received, as far as it can. The next call goes on from the same message."""
        while (state := self._drain_pipeline()) is State.READING and self._inbox:
            self._pipeline.feed(Messages.concat(self._inbox))
            self._inbox, self.inbox_bytes, self.batch_bytes = [], 0, self.inbox_bytes
        if state is State.READING and self._at_end:
            state = self._write_to_end()
        # Messages may come during a pause. The seek that ends it makes Kafka report the end anew.
        self._at_end &= state is State.READING
        return state

    def roll(self) -> None:
        if not self.open.is_empty:
            end = self.open.next_offset
            below = [span for span in self._spans if span.first_offset < end]
            self._rolled_epochs = self._rolled_epochs.plus(
                span._replace(next_offset=min(span.next_offset, end)) for span in below
            )
            self._spans = [span for span in self._spans if span.next_offset > end]
            closed, self.open = self.open, self.open.roll(self._rolled_epochs.spans)
            self.rolled.append(closed)

    def _record_losses(self, recovered: Recovered) -> None:
        if expired := recovered.expired:
            self.open.record_gap(expired.start, expired.stop)
            surviving = self.open.chunk_state.surviving(range(expired.stop, self.open.next_offset))
            self.open.advance(expired.stop, surviving)
        if truncated := recovered.truncated:  # These offsets now hold other messages, still to be read.
            self.open.record_gap(truncated.start, truncated.stop)
        self._monitor.data_lost(len(expired) + len(truncated))
        self.roll()

    def _note_epoch(self, span: EpochSpan) -> None:
        if span.next_offset <= self._rolled_epochs.next_offset:
            return  # Unfinished chunked messages are read again.
        if self._spans and self._spans[-1].epoch == span.epoch:
            span = span._replace(first_offset=self._spans.pop().first_offset)
        self._spans.append(span)

    def _write_to_end(self) -> State:
        if not self._end_just_reported and self._pipeline.reassembler.has_overdue:
            return State.CONFIRMING_END  # A broker out of reach is as silent as an idle partition.
        self._end_just_reported = False
        self._pipeline.feed_end()
        if (state := self._drain_pipeline()) is State.READING:
            self.open.advance(self.fetch_offset)
        return state

    def _drain_pipeline(self) -> State:
        try:
            while output := self._output or self._next_output():
                if not self._make_room():
                    return State.AWAITING_COMMIT
                with self._monitor.stage("write") if output.decoded else nullcontext():
                    self._written = write_output(self.open, output, self._written, self._pipeline.policy)
                if self._written == len(output.messages):
                    self._output = None
        except DecoderBusy:
            return State.AWAITING_DECODER
        return State.READING

    def _next_output(self) -> Output | None:
        self._output, self._written = self._pipeline.next_output(), 0
        if self._output and self._output.bad:
            bad, policy = self._output.bad, self._pipeline.policy
            self._monitor.bad_messages(bad, [each for each in bad.reasons if policy.action(each) == "skip"])
        return self._output

    def _make_room(self) -> bool:
        if self.open.is_full and self._may_queue_another():
            self.roll()
        return not self.open.is_full

    def _may_queue_another(self) -> bool:
        if self._guard.blocks(self._partition):
            return True  # Nothing is committed until more has been read, and the guard's limit is low.
        queued_bytes = sum(each.size_bytes for each in self.rolled)
        return len(self.rolled) < _MOST_ROLLED_RANGES and queued_bytes < _MOST_ROLLED_BYTES


def write_output(target: OffsetRange, output: Output, start: int, policy: ErrorPolicy) -> int:
    """Account for the output's messages from `start` until the range may be full. Return where it stopped.

    A chunk and the state that it leads to go in together, so that no commit can part them.
    """
    stop, bad = len(output.messages), output.bad
    if output.decoded:
        stop = target.write_rows(output.decoded, start, stop)
    messages = output.messages[start:stop]
    if bad and output.decoded:
        first, last = output.messages.offsets.searchsorted(bad.messages.offsets).searchsorted((start, stop))
        bad = bad[first:last]
    if bad:
        dead_letters, skipped = policy.divide(bad)
        for reason, count in skipped.items():
            target.count_skipped(reason.value, count)
        target.write_dead_letters(dead_letters)
    if output.decoded:
        target.count_skipped("tombstones", int(messages.is_tombstone.sum()))
        for step, dropped in output.decoded.dropped.items():
            target.count_skipped(step, int(dropped.searchsorted(stop) - dropped.searchsorted(start)))
    if messages:
        target.advance(messages.next_offset)
    if stop == len(output.messages):
        target.count_skipped("merged-chunks", output.chunks.merged_pieces)
        target.count_skipped("repeated-chunks", output.chunks.repeated_pieces)
        target.advance(target.next_offset, *output.chunks.states.values())
    return stop
