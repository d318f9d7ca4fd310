"""Tries again after an outage, with growing delays. The service and the live readers share it."""

import logging
import random
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from headrace.errors import HeadraceError, Outage, SchemaPending, ServiceName

_Result = TypeVar("_Result")

_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 10
_PENDING_DELAY_SECONDS = 1

logger = logging.getLogger(__name__)


class Clock(Protocol):
    """The `time` module, or a test's replacement for it."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...


class Backoff:
    def __init__(self, clock: Clock = time) -> None:
        self._clock = clock
        self._delay_seconds = self._due_at = 0.0

    @property
    def has_failed(self) -> bool:
        """Since the last reset."""
        return self._delay_seconds > 0

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._due_at - self._clock.monotonic())

    def lengthen(self, longest_seconds: float = _LONGEST_DELAY_SECONDS) -> None:
        """The jitter keeps two writers from fencing each other in step."""
        doubled = max(2 * self._delay_seconds, _FIRST_DELAY_SECONDS)
        self._delay_seconds = min(doubled, longest_seconds)
        self._due_at = self._clock.monotonic() + self._delay_seconds * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._delay_seconds = self._due_at = 0


class OutageListener(Protocol):
    def failed(self, error: Outage) -> None:
        """It may raise, which ends the retrying."""

    def answered(self, service: ServiceName) -> None: ...


class Retry(Generic[_Result]):
    """Attempts at one job. Between two, the caller waits for `backoff.seconds_left` in its own way."""

    result: _Result

    def __init__(self, attempt: Callable[[], _Result], listener: OutageListener, clock: Clock = time) -> None:
        self.backoff = Backoff(clock)
        self._attempt, self._listener = attempt, listener
        self._failed_services: set[ServiceName] = set()

    def try_once(self) -> bool:
        """Return whether `result` is set."""
        try:
            self.result = self._attempt()
        except Outage as error:
            self._listener.failed(error)
            self._failed_services.add(error.service)
            is_pending = isinstance(error, SchemaPending)
            self.backoff.lengthen(_PENDING_DELAY_SECONDS if is_pending else _LONGEST_DELAY_SECONDS)
            return False
        for service in self._failed_services:
            self._listener.answered(service)
        return True


class OutageTimeout:
    """A reader's listener: it warns once, and raises if the outage lasts. With None it waits for ever."""

    def __init__(self, topic: str, seconds: float | None) -> None:
        self._topic, self.seconds = topic, seconds
        self._down_since: float | None = None

    def failed(self, error: HeadraceError) -> None:
        now = time.monotonic()
        if self._down_since is None:
            self._down_since = now
            logger.warning("%s: %s; waiting for it", self._topic, error)
        if self.seconds is not None and now - self._down_since >= self.seconds:
            raise error

    def answered(self, service: ServiceName) -> None:
        self._down_since = None
