"""What has happened lately, so that a problem ends once its cause has."""

from collections import deque
from typing import NamedTuple

_STEPS_PER_WINDOW = 30


class Share(NamedTuple):
    since: float
    part: int
    total: int

    @property
    def ratio(self) -> float:
        return self.part / max(self.total, self.part, 1)


class RecentShare:
    """Counts things, and the part of them that went wrong. One thread may add while others read.

    It looks back `seconds`. While that gives under `least_total` things, it goes on, to `longest_seconds`.
    """

    def __init__(self, seconds: float, least_total: int = 0, longest_seconds: float = 0) -> None:
        self._seconds, self._least_total = seconds, least_total
        self._longest_seconds = max(seconds, longest_seconds)
        self._steps: deque[Share] = deque()
        self._total = 0
        self.last_part_at = 0.0

    def add(self, now: float, *, total: int = 0, part: int = 0) -> None:
        steps = self._steps
        self._total += total
        if part:
            self.last_part_at = now
        if steps and abs(now - steps[-1].since) < self._seconds / _STEPS_PER_WINDOW:
            steps[-1] = Share(steps[-1].since, steps[-1].part + part, steps[-1].total + total)
            return
        steps.append(Share(now, part, total))
        while not self._reaches(now - steps[0].since, self._total - steps[0].total):
            self._total -= steps.popleft().total

    def read(self, now: float) -> Share:
        share = Share(now, 0, 0)
        for step in reversed(self._steps.copy()):
            if not self._reaches(now - step.since, share.total):
                break
            share = Share(step.since, share.part + step.part, share.total + step.total)
        return share

    def _reaches(self, age_seconds: float, newer_total: int) -> bool:
        is_too_few = newer_total < self._least_total
        return age_seconds < (self._longest_seconds if is_too_few else self._seconds)
