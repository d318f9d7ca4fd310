"""Runs slow calls beside the consumer loop, which must go on polling."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Lane:
    """Runs jobs one after another. Unlike an executor's, its thread cannot keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._working = False

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                self._working = bool(self._jobs)
                if not self._working:
                    return
                job, future = self._jobs.popleft()
            try:
                future.set_result(job())
            except BaseException as error:  # Raised again in the thread that takes the result.
                future.set_exception(error)
