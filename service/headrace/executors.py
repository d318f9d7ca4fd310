"""Runs slow calls beside the consumer loop, which must go on polling."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _Worker(threading.Thread):
    """It lives only while its pool has jobs."""


def is_any_job_running() -> bool:
    return any(isinstance(thread, _Worker) for thread in threading.enumerate())


class WorkerPool:
    """A bounded pool. Unlike an executor's, its threads cannot keep the process from exiting."""

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._spare_threads = name, threads
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if self._spare_threads:
                self._spare_threads -= 1
                _Worker(target=self._work, name=self._name, daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._spare_threads += 1
                    return
                job, future = self._jobs.popleft()
            _run(job, future)


class SerialExecutor:
    """Runs jobs one after another, on shared workers or else on a thread of its own."""

    def __init__(self, name: str, workers: WorkerPool | None = None) -> None:
        self._workers = workers or WorkerPool(name, 1)
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if len(self._jobs) == 1:
                self._workers.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        """One job at a time, so that executors take turns."""
        _run(*self._jobs[0])
        with self._lock:
            self._jobs.popleft()
            if self._jobs:
                self._workers.submit(self._run_next)


def _run(job: Callable[[], _Result], future: Future[_Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:  # Raised again in the thread that takes the result.
            future.set_exception(error)
