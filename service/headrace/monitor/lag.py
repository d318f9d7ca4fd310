"""Tells a topic that is falling behind from one that is catching up."""

from collections import deque
from typing import Literal, NamedTuple

TREND_SECONDS = 30
# The ends are fetched every few seconds, and between two fetches even a growing lag falls.
_PEAK_SECONDS = 5
# A burst makes the lag jump too. So does an assignment.
_LASTING_SECONDS = 10
# A backlog smaller than both of these is the ordinary distance between producer and consumer.
_TOLERATED_SECONDS = 5
_TOLERATED_MESSAGES = 1000


class LagSample(NamedTuple):
    time: float
    messages: int
    """The running total of those read."""
    lag: int


class Backlog(NamedTuple):
    trend: Literal["unread", "growing", "shrinking", "unclear"]
    messages: int
    change_per_second: float = 0


class LagHistory:
    """Of one topic. One thread may add while others read."""

    def __init__(self) -> None:
        self._samples: deque[LagSample] = deque()

    def add(self, sample: LagSample) -> None:
        self._samples.append(sample)
        while abs(sample.time - self._samples[0].time) > TREND_SECONDS:
            self._samples.popleft()

    def clear(self) -> None:
        self._samples.clear()

    def backlog(self) -> Backlog | None:
        """None while the lag is ordinary, or has only just appeared."""
        samples = self._samples.copy()
        if not samples or (last := samples[-1]).lag <= _TOLERATED_MESSAGES:
            return None
        first = next(each for each in samples if each.lag > _TOLERATED_MESSAGES)
        if (seconds := last.time - first.time) < _PEAK_SECONDS:
            return None
        read_rate = (last.messages - first.messages) / seconds
        tolerated = max(_TOLERATED_MESSAGES, read_rate * _TOLERATED_SECONDS)
        if last.lag <= tolerated:
            return None
        peak = max(reversed(samples), key=lambda each: each.lag)
        if read_rate and last.time - peak.time >= _PEAK_SECONDS:
            return Backlog("shrinking", last.lag, (last.lag - peak.lag) / (last.time - peak.time))
        ordinary = (each.time for each in reversed(samples) if each.lag <= tolerated)
        if last.time - next(ordinary, first.time) < _LASTING_SECONDS:
            return Backlog("unclear", last.lag)
        return Backlog("growing" if read_rate else "unread", last.lag, max(0, last.lag - first.lag) / seconds)
