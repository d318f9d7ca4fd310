"""Regroups rows, however they arrive, into packed batches of one size."""

import numpy as np

from headrace.features.batch import Batch
from headrace.features.gather import gather
from headrace.kernels.jit import Ints
from headrace.training.packing import Packed, Packer


class Batcher:
    def __init__(self, packer: Packer, batch_size: int) -> None:
        self._packer, self._batch_size = packer, batch_size
        self._parts: list[tuple[Batch, Ints]] = []
        self._rows = 0
        self.nothing: Packed = np.empty((0, packer.strings_per_batch), object)

    def add(self, batch: Batch, rows: Ints) -> None:
        if 0 < len(rows) < len(batch) // 2:  # Or a few rows would keep many messages in memory.
            batch, rows = gather([(batch, rows)]), np.arange(len(rows))
        if len(rows):
            self._parts.append((batch, rows))
            self._rows += len(rows)

    def full_batches(self) -> Packed:
        """Call it after each `add`."""
        if len(self._parts) < 2 or self._rows < 2 * self._batch_size:
            return self._take(np.arange(0, self._rows + 1, self._batch_size))
        # Only the first batch straddles the parts, so only its rows need to be copied together.
        *earlier, (batch, rows) = self._parts
        lacking = self._batch_size - (self._rows - len(rows))
        first = self._packer.pack(gather([*earlier, (batch, rows[:lacking])]))
        self._parts, self._rows = [(batch, rows[lacking:])], len(rows) - lacking
        return np.concatenate([first, self.full_batches()])

    def remainder(self) -> Packed:
        """The short last batch, once the full ones are taken."""
        return self._take(np.unique([0, self._rows]))

    def _take(self, bounds: Ints) -> Packed:
        if len(bounds) == 1:
            return self.nothing
        batch, rows = self._parts[0]
        if len(self._parts) > 1 or rows[-1] - rows[0] >= len(rows):
            batch, rows = gather(self._parts), np.arange(self._rows)
        left = rows[bounds[-1] :]
        self._parts, self._rows = [(batch, left)] if len(left) else [], len(left)
        return self._packer.pack(batch, bounds + rows[0])
