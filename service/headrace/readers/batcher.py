"""Regroups rows, however they arrive, into batches of one size."""

from typing import NamedTuple

import numpy as np

from headrace.features.batch import Batch
from headrace.features.gather import gather
from headrace.kernels.jit import Ints


class BatchSlices(NamedTuple):
    """Several batches, without a copy: batch i is rows `bounds[i]` up to `bounds[i + 1]`."""

    batch: Batch
    bounds: Ints


ReadyBatches = list[BatchSlices]
"""The batches that became ready together, which may be none."""


class Batcher:
    """Collects rows until they fill a batch, and copies them only where they are not already adjacent."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._parts: list[tuple[Batch, Ints]] = []
        self._rows = 0

    def add(self, batch: Batch, rows: Ints) -> None:
        if 0 < len(rows) < len(batch) // 2:  # Or a few rows would keep many messages in memory.
            batch, rows = gather([(batch, rows)]), np.arange(len(rows))
        if len(rows):
            self._parts.append((batch, rows))
            self._rows += len(rows)

    def full_batches(self) -> list[BatchSlices]:
        """Take every batch that is full. Call it after each `add`."""
        if len(self._parts) < 2 or self._rows < 2 * self._batch_size:
            return self._take(np.arange(0, self._rows + 1, self._batch_size))
        # Only the first batch straddles the parts, so only its rows need to be copied together.
        *earlier, (batch, rows) = self._parts
        missing = self._batch_size - (self._rows - len(rows))
        first = gather([*earlier, (batch, rows[:missing])])
        self._parts, self._rows = [(batch, rows[missing:])], len(rows) - missing
        return [BatchSlices(first, np.array([0, len(first)])), *self.full_batches()]

    def remainder(self) -> list[BatchSlices]:
        """The short last batch, once the full ones are taken."""
        return self._take(np.unique([0, self._rows]))

    def _take(self, bounds: Ints) -> list[BatchSlices]:
        if len(bounds) == 1:
            return []
        batch, rows = self._parts[0]
        if len(self._parts) > 1 or rows[-1] - rows[0] >= len(rows):
            batch, rows = gather(self._parts), np.arange(self._rows)
        left = rows[bounds[-1] :]
        self._parts, self._rows = [(batch, left)] if len(left) else [], len(left)
        return [BatchSlices(batch, bounds + rows[0])]
