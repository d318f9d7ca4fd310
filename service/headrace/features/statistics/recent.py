"""Each feature's null ratio and mean over the last few minutes, for metrics."""

import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from headrace.features.batch import Batch
from headrace.features.feature import FeatureSet
from headrace.features.statistics.accumulator import Accumulator
from headrace.features.statistics.described import describe
from headrace.features.statistics.summary import Statistics

SAMPLE_ROWS = 32
PERIOD_SECONDS = 60
PERIODS = 5


class Recent:
    """Looks at a few random rows of each batch. One thread may add while another reads."""

    def __init__(self, features: FeatureSet, clock: Callable[[], float] = time.monotonic) -> None:
        self._features, self._clock = features, clock
        self._random = np.random.default_rng(0)
        self._lock = threading.Lock()
        self._ended: deque[Statistics] = deque(maxlen=PERIODS - 1)
        self._current, self._period = Accumulator(features), self._period_now()

    def add(self, batch: Batch) -> None:
        size = len(batch)
        rows = self._random.integers(size, size=SAMPLE_ROWS) if size > SAMPLE_ROWS else None
        with self._lock:
            self._advance()
            self._current.add(batch, rows)

    def read(self) -> dict[str, tuple[float, float | None]]:
        """(null ratio, mean) by feature, or nothing if no row is recent. Only finite numbers have a mean."""
        with self._lock:
            self._advance()
            periods = [*self._ended, self._current.result()]
        window = Statistics.merge(periods)
        described = describe(window, self._features) if window.rows else {}
        return {name: (each.null_ratio, each.mean) for name, each in described.items()}

    def _period_now(self) -> int:
        return int(self._clock() // PERIOD_SECONDS)

    def _advance(self) -> None:
        if passed := self._period_now() - self._period:
            self._ended.append(self._current.result())
            self._ended.extend([Statistics()] * min(passed - 1, PERIODS))
            self._current, self._period = Accumulator(self._features), self._period + passed
