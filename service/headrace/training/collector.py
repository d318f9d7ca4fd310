"""Keeps Python's garbage collector off TensorFlow's threads while they run our generators.

A collection runs on whichever thread allocates. If it destroys an abandoned iterator on that iterator's
own thread, TensorFlow waits for ever. So automatic collection is off meanwhile, and one thread does it.
"""

import gc
import os
import threading
from collections.abc import Sized

_CHECK_SECONDS = 0.1
_IDLE_CHECKS = 10  # TensorFlow also runs Python between two passes, and after the last.
_YOUNG, _MIDDLE, _FULL = range(3)
# Walking all of TensorFlow's objects at Python's usual rate took longer than reading and decoding.
_COLLECTIONS_PER_FULL = 1000


class Collector:
    """Stands in for automatic collection from `take_over` until `readers` has been empty for a while."""

    def __init__(self, readers: Sized) -> None:
        self._readers = readers
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()
        os.register_at_fork(after_in_child=self._hand_back)

    def take_over(self) -> None:
        with self._lock:
            if not gc.isenabled() or self._stopped.is_set():
                return
            gc.disable()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="headrace-gc", daemon=True)
                self._thread.start()

    def stop(self, timeout_seconds: float) -> None:
        """For exit. Collection stays off, since TensorFlow's threads may still be running."""
        self._stopped.set()
        if thread := self._thread:
            thread.join(timeout_seconds)

    def _run(self) -> None:
        idle_checks = collections = 0
        while not self._stopped.wait(_CHECK_SECONDS):
            if _is_due(_YOUNG):
                collections += 1
                gc.collect(_generation(collections))
            with self._lock:
                idle_checks = 0 if self._readers else idle_checks + 1
                if idle_checks == _IDLE_CHECKS:
                    self._hand_back()
                    return

    def _hand_back(self) -> None:
        if self._thread:
            self._thread = None
            gc.enable()


def _is_due(generation: int) -> bool:
    return 0 < gc.get_threshold()[generation] < gc.get_count()[generation]


def _generation(collections: int) -> int:
    """Python's own count is often far past its threshold, and would start every pass with a full one."""
    if collections % _COLLECTIONS_PER_FULL == 0:
        return _FULL
    return _MIDDLE if _is_due(_MIDDLE) else _YOUNG
