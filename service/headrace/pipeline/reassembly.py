"""Puts chunked messages back together, in a stream of any partitions, and keeps the stream's order."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from headrace.chunked.assembler import Assembler, Step
from headrace.chunked.envelope import HEADER
from headrace.chunked.state import ChunkState
from headrace.config import TopicConfig
from headrace.messages import NO_MESSAGES, BadMessages, Messages
from headrace.retry import Clock

Starts = Mapping[int, tuple[int, ChunkState]]
"""For each partition, the next offset and the groups that are open there."""


@dataclass(frozen=True)
class ChunkProgress:
    states: Mapping[int, ChunkState] = field(default_factory=dict)
    """Those that have changed, by partition."""
    merged_pieces: int = 0
    repeated_pieces: int = 0


@dataclass(frozen=True)
class Reassembled:
    """A run of ordinary messages, or all that one piece or one time-out did."""

    consumed: Messages
    """The Kafka messages that it accounts for."""
    to_decode: Messages
    """The same messages, a merged one, or nothing."""
    bad: BadMessages = field(default_factory=BadMessages)
    chunks: ChunkProgress = ChunkProgress()


class Reassembler:
    """Where a partition starts with open groups, feed it from the first of their pieces."""

    def __init__(
        self, config: TopicConfig, starts: Starts, *, repeatable: bool = False, clock: Clock = time
    ) -> None:
        """Groups time out after each batch, so a late piece in that batch still counts.

        With `repeatable`, they time out after each message, so the result does not depend on the batches.
        """
        self._is_repeatable = repeatable
        assembler = partial(Assembler, config, clock.time)
        self._assemblers = defaultdict(assembler, {each: assembler(at[1]) for each, at in starts.items()})
        self._open = {each: len(state.open) for each, (_, state) in starts.items() if state.open}
        self._replay_ends = {each: starts[each][0] for each in self._open}

    @property
    def open_groups(self) -> int:
        return sum(self._open.values())

    @property
    def has_overdue(self) -> bool:
        """Whether `expire` would time a group out."""
        return any(self._assemblers[partition].has_overdue for partition in self._open)

    def feed(self, messages: Messages) -> Iterator[Reassembled]:
        messages = self._replay(messages)
        for part, header in _split_at_pieces(messages):
            if header is None:
                yield Reassembled(part, part)
            else:
                partition = int(part.partitions[0])
                yield self._wrap(partition, part, self._assemblers[partition].add(part, header))
            if self._is_repeatable:
                yield from self._expire_by_timestamps(part)
        if not self._is_repeatable:
            yield from self._expire_by_timestamps(messages)

    def expire(self) -> Iterator[Reassembled]:
        """Time out open groups by the clock alone. Call it only at the end of every partition."""
        for partition in list(self._open):
            yield from self._expire(partition, reached_timestamp_ms=None)

    def rewind(self, partition: int) -> None:
        """After a truncation, offsets come again and the pieces that were held mean nothing."""
        for by_partition in (self._assemblers, self._open, self._replay_ends):
            by_partition.pop(partition, None)

    def _replay(self, messages: Messages) -> Messages:
        """Give open groups their pieces back, and return the messages that are new."""
        for partition, end in list(self._replay_ends.items()):
            is_old = (messages.partitions == partition) & (messages.offsets < end)
            for piece, header in _split_at_pieces(messages[is_old]):
                if header is not None:
                    self._assemblers[partition].restore(piece, header)
            messages = messages[~is_old]
            if partition in messages.partitions:
                del self._replay_ends[partition]
        return messages

    def _expire_by_timestamps(self, messages: Messages) -> Iterator[Reassembled]:
        """A partition's newest message says how late it is there."""
        for partition in list(self._open):
            for newest_ms in messages.timestamps_ms[messages.partitions == partition][-1:].tolist():
                yield from self._expire(partition, newest_ms)

    def _expire(self, partition: int, reached_timestamp_ms: int | None) -> Iterator[Reassembled]:
        for step in self._assemblers[partition].expire(reached_timestamp_ms):
            yield self._wrap(partition, NO_MESSAGES, step)

    def _wrap(self, partition: int, consumed: Messages, step: Step) -> Reassembled:
        if step.state.open:
            self._open[partition] = len(step.state.open)
        else:
            self._open.pop(partition, None)
        chunks = ChunkProgress({partition: step.state}, step.merged, step.repeated)
        return Reassembled(consumed, step.messages, step.bad, chunks)


def _split_at_pieces(messages: Messages) -> Iterator[tuple[Messages, bytes | None]]:
    """Runs of ordinary messages, and each piece alone with its header. A piece is copied, to be held."""
    start = 0
    for index, header in messages.header_values(HEADER):
        if start < index:
            yield messages[start:index], None
        yield messages[[index]].compact(), header
        start = index + 1
    if start < len(messages):
        yield messages[start:], None
