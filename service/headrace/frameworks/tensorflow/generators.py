"""Runs a Python generator inside tf.data, so that failure, garbage collection and exit are all safe.

Python collects garbage on whichever thread allocates. If that destroys an abandoned iterator on the
iterator's own thread, TensorFlow waits for ever. So while a generator is open, automatic collection is
off, and one thread of ours collects instead.
"""

import atexit
import gc
import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Sized
from typing import Any, Self
from weakref import WeakSet

import tensorflow as tf
from cachetools import LRUCache

_CLOSE_SECONDS = 15  # More than any one request to a broker or a registry.
_QUIET_SECONDS = 0.2
_CHECK_SECONDS = 0.1
_IDLE_CHECKS = 10  # TensorFlow also runs Python between two passes, and after the last.
_YOUNG, _MIDDLE, _FULL = range(3)
# Walking all of TensorFlow's objects at Python's usual rate took longer than reading and decoding.
_COLLECTIONS_PER_FULL = 1000


def from_generator(start: Callable[..., Generator[Any, None, None]], signature: Any, args: Any = None) -> Any:
    """Like `tf.data.Dataset.from_generator`, with the guards in this module."""
    return tf.data.Dataset.from_generator(
        lambda *values: GuardedGenerator(start(*values)), output_signature=signature, args=args
    )


class GuardedGenerator:
    """Repeats a failure. A bare generator would next report its end, and a cache would take it as whole."""

    def __init__(self, generator: Generator[Any, None, None]) -> None:
        self._generator = generator
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._closed = _exiting.is_set()
        _open.add(self)
        _collector.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._closed:
            _awaiting_finalize.add(self)
            _called_after_close.set()
            raise StopIteration
        with self._lock:
            if self._failure:
                raise self._failure.with_traceback(None)
            try:
                return next(self._generator)
            except StopIteration:
                raise
            except BaseException as failure:
                self._failure = failure
                raise

    def close(self) -> None:
        self._closed = True
        # The lock is held for ever if `gc.collect` destroyed the iterator on that iterator's own thread.
        if self._lock.acquire(timeout=_CLOSE_SECONDS):
            self._failure = None  # Its traceback refers to this object, and would keep it alive.
            try:
                self._generator.close()
            finally:
                self._lock.release()


class ChunkReader:
    """Gives any chunk of a source by its index, so that tf.data need only hold, and save, the index.

    `read(source, index)` yields that chunk and those after it. It stays open, so asking in order is quick.
    """

    def __init__(self, read: Callable[[Any, int], Generator[Any, None, None]], most_open: int) -> None:
        self._read, self._lock = read, threading.Lock()
        self._waiting: LRUCache[tuple[Hashable, int], GuardedGenerator] = LRUCache(most_open)

    def get(self, source: Hashable, index: int, is_last: bool) -> Any:
        with self._lock:
            waiting = self._waiting.pop((source, index), None)
        chunks = waiting or GuardedGenerator(self._read(source, index))
        chunk = next(chunks)
        if is_last:
            next(chunks, None)  # It makes its last checks, and closes its files.
        else:
            with self._lock:
                self._waiting[source, index + 1] = chunks
        return chunk


class BackgroundCollector:
    """Replaces automatic garbage collection, from `start` until `generators` has been empty for a while."""

    def __init__(self, generators: Sized) -> None:
        self._generators = generators
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()
        os.register_at_fork(after_in_child=self._restore_automatic)

    def start(self) -> None:
        with self._lock:
            if not gc.isenabled() or self._stopped.is_set():
                return
            gc.disable()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="headrace-gc", daemon=True)
                self._thread.start()

    def stop(self, timeout_seconds: float) -> None:
        """Stop at exit. Collection stays off, since TensorFlow's threads may still be running."""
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
                idle_checks = 0 if self._generators else idle_checks + 1
                if idle_checks == _IDLE_CHECKS:
                    self._restore_automatic()
                    return

    def _restore_automatic(self) -> None:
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


_open: WeakSet[GuardedGenerator] = WeakSet()
_collector = BackgroundCollector(_open)
_exiting = threading.Event()
_called_after_close = threading.Event()
_awaiting_finalize: WeakSet[GuardedGenerator] = WeakSet()
"""Closed generators that have reported their end. TensorFlow enters Python once more, to drop each."""


@atexit.register
def _close_all() -> None:
    """A TensorFlow thread that is entering Python when Python shuts down aborts the process."""
    _exiting.set()
    _collector.stop(_CLOSE_SECONDS)
    if _close_open_generators():
        _wait_for_tensorflow()


def _close_open_generators() -> bool:
    """Return whether there were any."""
    generators = list(_open)
    for each in generators:
        each.close()
    return bool(generators)


def _wait_for_tensorflow() -> None:
    """Wait until TensorFlow has dropped every generator that reported its end, and has stopped calling.

    A thread whose prefetch buffer is full never calls again, and TensorFlow gives no sign of that. So a
    quiet period is the only evidence that no call is on its way.
    """
    deadline = time.monotonic() + _CLOSE_SECONDS
    while time.monotonic() < deadline:
        _called_after_close.clear()
        expects_call = bool(_awaiting_finalize)
        if not _called_after_close.wait(_QUIET_SECONDS) and not expects_call:
            return
