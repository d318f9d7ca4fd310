"""Divides a topic's rows between ranks that train in lock step.

Every rank reads every partition, in batches that are as many times too large as there are ranks. It keeps one
row of each *round*, which is a run of one row for each rank. In a bounded range all ranks see the same order.
A stream's order differs between them, so there a round is consecutive rows of one partition.
"""

import logging
from collections import defaultdict, deque
from functools import partial

import numpy as np

from headrace.features.batch import Batch
from headrace.features.gather import gather
from headrace.kernels.jit import Ints
from headrace.readers.batcher import Batcher, BatchSlices, ReadyBatches
from headrace.readers.options import Worker
from headrace.readers.position import Cursors, OffsetSpan, PositionTracker
from headrace.text import counted

logger = logging.getLogger(__name__)


def own_batches(ready: ReadyBatches, rank: Worker) -> ReadyBatches:
    """A rank's part of each batch. A last batch that has no row for some rank is left out by all."""
    if rank.total == 1:
        return ready
    own = []
    for batch, bounds in ready:
        rows = np.arange(bounds[0], bounds[-1])
        if len(rows) < rank.total:
            logger.warning("leaving out %s, so that all ranks take equal steps", counted(len(rows), "record"))
        else:
            rows = rows[rank.number :: rank.total]
            own.append(BatchSlices(gather([(batch, rows)]), rows.searchsorted(bounds)))
    return own


class RoundTracker:
    """Puts a stream's rows in rounds, and tracks the position, which always lies between rounds.

    A row waits until its round is whole. So the same messages give every rank the same number of batches,
    and no rank starts a step that another cannot. The reading thread calls `append` and `whole_rounds`.
    """

    def __init__(self, cursors: Cursors, ranks: int) -> None:
        self._trackers = {each: PositionTracker({each: cursor}) for each, cursor in cursors.items()}
        self._waiting: defaultdict[int, Batcher] = defaultdict(partial(Batcher, ranks))
        self._runs: deque[tuple[int, int]] = deque()
        """The partition and the length of each run of rows that is on its way to the consumer."""

    def append(self, span: OffsetSpan) -> None:
        for partition in {*np.unique(span.partitions).tolist(), *span.chunks}:
            tracker = self._trackers.setdefault(partition, PositionTracker({}))
            tracker.append(_of_partition(span, partition))
            tracker.advance(0)  # Or a partition that gives no rows would keep all its spans.

    def whole_rounds(self, batch: Batch, rows: Ints, partitions: Ints) -> list[tuple[Batch, Ints]]:
        """Take rows and the partition of each, and return the rows whose rounds are now whole."""
        whole = []
        for partition in np.unique(partitions).tolist():
            self._waiting[partition].add(batch, rows[partitions == partition])
            for rounds, bounds in self._waiting[partition].full_batches():
                whole.append((rounds, np.arange(bounds[0], bounds[-1])))
                self._runs.append((partition, int(bounds[-1] - bounds[0])))
        return whole

    def advance(self, rows: int) -> int:
        left = rows
        while left:
            partition, length = self._runs.popleft()
            if length > left:
                self._runs.appendleft((partition, length - left))
            left -= self._trackers[partition].advance(min(length, left))
        return rows

    def cursors(self) -> Cursors:
        trackers = list(self._trackers.values())  # The reading thread may add one.
        return {partition: cursor for each in trackers for partition, cursor in each.cursors().items()}


def _of_partition(span: OffsetSpan, partition: int) -> OffsetSpan:
    messages = np.flatnonzero(span.partitions == partition)
    rows = np.flatnonzero(np.isin(span.row_messages, messages))
    return OffsetSpan(
        span.partitions[messages],
        span.offsets[messages],
        span.epochs[messages],
        messages.searchsorted(span.row_messages[rows]),
        np.flatnonzero(np.isin(rows, span.kept)),
        {partition: span.chunks[partition]} if partition in span.chunks else {},
    )
