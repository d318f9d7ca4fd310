"""The statistics of a dataset's last few minutes, for the metrics and the status page."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace.features.batch import Batch
from headrace.features.feature import FeatureSet
from headrace.features.statistics.accumulator import Accumulator
from headrace.features.statistics.described import FeatureStatistics, describe
from headrace.features.statistics.summary import Statistics

PERIOD_SECONDS = 60
PERIODS = 5
# Enough that a feature which one row in a few hundred has is not taken for always null.
_SAMPLE_ROWS_PER_PERIOD = 2000
_LEAST_SAMPLE_ROWS_PER_BATCH = 32


class Window(NamedTuple):
    rows: int
    sampled_rows: int
    features: dict[str, FeatureStatistics]


class _Period(NamedTuple):
    number: int
    rows: int
    sample: Statistics


class RecentStatistics:
    """Looks at random rows of each batch. One thread may add while others read."""

    def __init__(self, features: FeatureSet, clock: Callable[[], float] = time.monotonic) -> None:
        self.features, self._clock = features, clock
        self.added_at: float | None = None
        self._random = np.random.default_rng(0)
        self._lock = threading.Lock()
        self._ended: deque[_Period] = deque(maxlen=PERIODS - 1)
        self._period, self._rows, self._rows_before = self._period_now(), 0, 0
        self._sample, self._given = Accumulator(features), Statistics()

    def add(self, batch: Batch) -> None:
        size = len(batch)
        with self._lock:
            self._count(size)
            # The period before foretells this one's rows, so that the sample is spread over all of it.
            wanted = size * _SAMPLE_ROWS_PER_PERIOD // max(self._rows, self._rows_before, 1)
            wanted = max(wanted, _LEAST_SAMPLE_ROWS_PER_BATCH)
            self._sample.add(batch, self._random.integers(size, size=wanted) if size > wanted else None)

    def add_statistics(self, statistics: Statistics) -> None:
        """For rows whose statistics have been gathered already."""
        with self._lock:
            self._count(statistics.rows)
            self._given = Statistics.merge([self._given, statistics])

    def read(self) -> dict[str, tuple[float, float | None]]:
        """(null ratio, mean) by feature, or nothing if no row is recent. Only finite numbers have a mean."""
        window = self._window(self._period_now())
        return {name: (each.null_ratio, each.mean) for name, each in window.features.items()}

    def latest(self) -> Window:
        """The minutes up to the last row, however long ago that was."""
        return self._window(self._period)

    def _window(self, last_period: int) -> Window:
        with self._lock:
            periods = [*self._ended, self._current()]
        periods = [each for each in periods if each.number > last_period - PERIODS]
        sample = Statistics.merge(each.sample for each in periods)
        described = describe(sample, self.features) if sample.rows else {}
        return Window(sum(each.rows for each in periods), sample.rows, described)

    def _current(self) -> _Period:
        return _Period(self._period, self._rows, self._given if self._given.rows else self._sample.result())

    def _period_now(self) -> int:
        return int(self._clock() // PERIOD_SECONDS)

    def _count(self, rows: int) -> None:
        if (period := self._period_now()) != self._period:
            self._ended.append(self._current())
            self._rows_before = self._rows if period == self._period + 1 else 0
            self._period, self._rows = period, 0
            self._sample, self._given = Accumulator(self.features), Statistics()
        self._rows += rows
        self.added_at = self._clock()
