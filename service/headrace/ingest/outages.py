"""Reports a broker, registry or store that is not answering, and retries beside the consumer loop."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from headrace.errors import AccessDenied, Outage, SchemaPending, ServiceName
from headrace.executors import WorkerPool
from headrace.monitor.monitor import Monitor
from headrace.retry import Retry

_Result = TypeVar("_Result")

_REMINDER_SECONDS = 60

logger = logging.getLogger(__name__)


class Cancelled(Exception):
    """The service is stopping, so nobody needs the job's result any more."""


class Outages:
    """The service's OutageListener. Safe from any thread."""

    def __init__(self, monitor: Monitor, stopping: threading.Event) -> None:
        self._monitor, self._stopping = monitor, stopping
        self._is_starting, self._is_group_refusing = True, False
        self._logged_at: dict[ServiceName, float] = {}
        self._lock, self._this_thread = threading.Lock(), threading.local()

    @property
    def is_starting(self) -> bool:
        """While it holds, refused credentials are a mistake in the config and not an outage."""
        return self._is_starting

    def started(self) -> None:
        self._is_starting = False

    def failed(self, error: Outage) -> None:
        if self._is_starting and isinstance(error, AccessDenied):
            raise error
        if isinstance(error, SchemaPending):
            self.answered(error.service)
            return
        with self._lock:
            self._monitor.outage(error)
            now, logged_at = time.monotonic(), self._logged_at.get(error.service)
            if logged_at is None or now - logged_at > _REMINDER_SECONDS:
                self._logged_at[error.service] = now
                logger.warning("Waiting, because %s", error)

    def answered(self, service: ServiceName) -> None:
        if service == "broker" and self._is_group_refusing:
            return
        with self._lock:
            if self._logged_at.pop(service, None) is not None:
                self._monitor.recovered(service)
                logger.info("The %s is back", service)

    def group_refused(self, error: Outage) -> None:
        """Until the group is joined, other answers from the broker do not end this outage."""
        self._is_group_refusing = True
        self.failed(error)

    def group_joined(self) -> None:
        self._is_group_refusing = False

    def raise_if_stopping(self) -> None:
        if self._stopping.is_set():
            raise Cancelled

    @contextmanager
    def single_attempts(self) -> Iterator[None]:
        """Within it, `retry` on this thread raises an Outage, for a caller that retries the whole job."""
        self._this_thread.tries_once = True
        try:
            yield
        finally:
            self._this_thread.tries_once = False

    def retry(self, attempt: Callable[[], _Result]) -> _Result:
        """Try on this thread until there is an answer. Raises Cancelled if the service stops first."""
        if getattr(self._this_thread, "tries_once", False):
            self.raise_if_stopping()
            return attempt()
        retry = Retry(attempt, self)
        while not self._stopping.wait(retry.backoff.seconds_left):
            if retry.try_once():
                return retry.result
        raise Cancelled


class BackgroundRetry:
    """Attempts on a pool. It holds no thread between them, so an outage cannot use up the workers."""

    def __init__(self, job: Callable[[], None], outages: Outages, workers: WorkerPool) -> None:
        self._retry, self._workers = Retry(job, outages), workers
        self._running: Future[bool] | None = workers.submit(self._retry.try_once)

    def poll(self) -> bool:
        """Start the next attempt when it is due, and return whether one has worked. It does not block."""
        if self._running is not None and self._running.done():
            if self._running.result():
                return True
            self._running = None
        if self._running is None and not self._retry.backoff.seconds_left:
            self._running = self._workers.submit(self._retry.try_once)
        return False
