"""Puts a bounded range's messages in an order that does not depend on how they were fetched.

A message's rank is how far through its partition's range it lies, from 0 to 1; ties go to the lower
partition. So every part of the result holds the partitions in proportion to their sizes.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from headrace.kafka.epochs import LeaderEpochs, epoch_spans
from headrace.messages import NO_EPOCH, Messages


class PartitionBuffer:
    """One partition's range, and its messages that have arrived before their turn."""

    def __init__(self, start: int, stop: int | None, position: int, epoch: int = NO_EPOCH) -> None:
        self.start, self.stop = start, stop
        self.position = position
        """Every message below this offset has arrived."""
        self.epochs = LeaderEpochs().at(position, epoch)
        self.waiting_bytes = 0
        self._waiting: deque[Messages] = deque()

    @property
    def finished(self) -> bool:
        return self.stop is not None and self.position >= self.stop

    def advance(self, offset: int) -> None:
        self.position = max(self.position, offset)

    def add(self, run: Messages) -> None:
        first = run.offsets.searchsorted(self.position)
        self._hold(run[first : None if self.stop is None else run.offsets.searchsorted(self.stop)])
        self.advance(run.next_offset)
        self.epochs = self.epochs.plus(epoch_spans(run))

    def rewind(self, offset: int, epoch: int) -> None:
        """Drop what Kafka has lost. A bounded range ends there, since later messages were never in it."""
        for run in self.take_below(math.inf):
            self._hold(run[: run.offsets.searchsorted(offset)])
        self.position = offset if self.stop is None else self.stop
        self.epochs = self.epochs.at(offset, epoch)

    def next_rank(self) -> float:
        """No message that is still to come ranks lower."""
        return math.inf if self.stop is None or self.finished else self._rank(self.position)

    def ranks(self, run: Messages) -> NDArray[np.float64]:
        return (run.offsets - self.start) / self._length

    def take_below(self, rank: float) -> list[Messages]:
        taken = []
        cut = math.inf if rank == math.inf or not self._waiting else self._first_offset_at(rank)
        while self._waiting and self._waiting[0].offsets[0] < cut:
            run = self._waiting.popleft()
            if run.next_offset > cut:
                count = run.offsets.searchsorted(cut)
                self._waiting.appendleft(_trimmed(run[count:]))
                run = run[:count]
            self.waiting_bytes -= run.memory_bytes
            taken.append(run)
        return taken

    def _hold(self, run: Messages) -> None:
        if run:
            self._waiting.append(_trimmed(run))
            self.waiting_bytes += run.memory_bytes

    @property
    def _length(self) -> int:
        return 1 if self.stop is None else max(1, self.stop - self.start)

    def _rank(self, offset: int) -> float:
        return (offset - self.start) / self._length

    def _first_offset_at(self, rank: float) -> int:
        # Rounding may put the estimate one off, and the cut must agree exactly with the ranks.
        estimate = self.start + int(rank * self._length)
        return next(offset for offset in range(estimate - 1, estimate + 3) if self._rank(offset) >= rank)


def _trimmed(run: Messages) -> Messages:
    """A few messages must not keep a large buffer in memory. Copying at each halving takes linear time."""
    return run.compact() if 2 * run.value_bytes < len(run.data) else run


def take_in_turn(buffers: Collection[PartitionBuffer]) -> Messages:
    """The messages that nothing still to come can precede. Give the buffers in order of partition."""
    lowest_to_come = min(buffer.next_rank() for buffer in buffers)
    taken = [(buffer, run) for buffer in buffers for run in buffer.take_below(lowest_to_come)]
    merged = Messages.concat(run for _, run in taken)
    if not taken or taken[0][0] is taken[-1][0]:
        return merged
    return merged[np.concatenate([buffer.ranks(run) for buffer, run in taken]).argsort(kind="stable")]


def take_all(buffers: Iterable[PartitionBuffer]) -> Messages:
    return Messages.concat(run for buffer in buffers for run in buffer.take_below(math.inf))
