"""Tracks which batches a call of Keras's `fit` has trained on, and which iterators belong to that call."""

from collections import deque
from collections.abc import Generator
from itertools import count

import numpy as np
import tensorflow as tf

from headrace.errors import HeadraceError
from headrace.frameworks.tensorflow.tensors import Tensor
from headrace.readers.batcher import ReadyBatches
from headrace.readers.live.reader import LiveReader
from headrace.readers.position import Cursors, PositionTracker

_NO_FIT = 0


class FitProgress:
    """The passes that one call of `fit` reads, in order, and how far training has got through them."""

    def __init__(self, fit_id: int, batch_size: int, first_passes: list[Cursors]) -> None:
        self.fit_id = fit_id
        self.passes_done = 0
        self._batch_size, self._first_passes = batch_size, first_passes
        self._trackers: deque[PositionTracker] = deque()

    def take_first_passes(self) -> list[Cursors]:
        """Where the passes of the fit's first iterator start. Later calls return an empty list."""
        passes, self._first_passes = self._first_passes, []
        return passes

    def begin_pass(self, cursors: Cursors) -> PositionTracker:
        self._trackers.append(tracker := PositionTracker(cursors))
        return tracker

    def advance(self, batches: int) -> int:
        """Move forward by `batches`, or by all the batches read if those are fewer. Return the number moved.

        It leaves a pass only for a batch of the next one, so that the end of a pass can be saved.
        """
        moved = 0
        while self._trackers:
            rows = self._trackers[0].advance((batches - moved) * self._batch_size)
            moved += -(-rows // self._batch_size)
            if moved == batches or len(self._trackers) == 1 or not self._trackers[0].has_ended:
                break
            self._trackers.popleft()
            self.passes_done += 1
        return moved

    def cursors(self) -> Cursors | None:
        """The position after the last trained batch, or None until a pass has begun."""
        if not self._trackers:
            return None
        self._trackers[0].advance(0)
        return self._trackers[0].cursors()


class ResumableReader:
    """A live reader whose passes a fit can start at a saved position, and track.

    The iterator of an earlier fit may still be prefetching, and under `repeat` it begins new passes. These
    must not take the position that is meant for the current fit, or count as its progress. So an iterator
    belongs for life to the fit that was running when it began its first pass.
    """

    def __init__(self, reader: LiveReader) -> None:
        self.plan, self._reader = reader.plan, reader
        self.is_validating = False
        """While it is set, a new iterator belongs to no fit."""
        self._fit: FitProgress | None = None
        self._fit_ids = count(_NO_FIT + 1)

    def track(self, first_passes: list[Cursors]) -> FitProgress:
        """Begin a fit, whose first iterator makes the given passes. This ends an earlier fit that raised."""
        self._fit = FitProgress(next(self._fit_ids), self.plan.batch_size, first_passes)
        self.is_validating = False
        return self._fit

    def untrack(self) -> None:
        self._fit = None

    def iterator_fit_id(self) -> Tensor:
        """In a dataset's function, the id of the fit that the calling iterator belongs to."""

        def of_new_iterator() -> np.int64:
            return np.int64(_NO_FIT if self.is_validating else self._current_fit_id())

        return _first_in_iterator(tf.numpy_function(of_new_iterator, [], tf.int64))

    def read(self, fit_id: int = _NO_FIT) -> Generator[ReadyBatches, None, None]:
        """Read the range for an iterator of the given fit."""
        fit = self._fit
        if fit and fit.fit_id == fit_id:
            for cursors in fit.take_first_passes() or [self.plan.topic_range.starts]:
                yield from self._reader.read(cursors, fit.begin_pass(cursors))
        else:
            yield from self._reader.read()
        if fit_id not in (_NO_FIT, self._current_fit_id()):
            # If it ended normally, a `repeat` that is still prefetching would read the range again.
            raise HeadraceError("this iterator belongs to a call of fit that has ended")

    def _current_fit_id(self) -> int:
        fit = self._fit
        return fit.fit_id if fit else _NO_FIT


def _first_in_iterator(value: Tensor) -> Tensor:
    """In a dataset's function, the first int64 `value` that the calling iterator computed.

    A table with no shared name is private to its op. tf.data creates a function's ops once for each
    outermost iterator, and keeps them through all of that iterator's repeats.
    """
    table, key = (
        tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64),
        tf.zeros([], tf.int64),
    )
    first = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=key, default_value=value)
    insert = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=key, values=first)
    with tf.control_dependencies([insert]):
        return tf.identity(first)
