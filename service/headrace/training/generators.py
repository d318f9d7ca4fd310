"""Puts a Python generator behind tf.data, so that failure and exit are both safe."""

import atexit
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Self
from weakref import WeakSet

import tensorflow as tf

from headrace.training.collector import Collector

_EXIT_GRACE_SECONDS = 0.2
_CLOSE_SECONDS = 15  # More than any one request to a broker or a registry.


def from_generator(start: Callable[..., Generator[Any, None, None]], signature: Any, args: Any = None) -> Any:
    return tf.data.Dataset.from_generator(
        lambda *values: _Guarded(start(*values)), output_signature=signature, args=args
    )


class _Guarded:
    """A failure sticks. A bare generator would next say it is finished, and a cache would believe it."""

    def __init__(self, generator: Generator[Any, None, None]) -> None:
        self._generator = generator
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._closed = _exiting.is_set()
        _open.add(self)
        _collector.take_over()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._closed:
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
        # Held for ever if a call of `gc.collect` destroyed the iterator on that iterator's own thread.
        if self._lock.acquire(timeout=_CLOSE_SECONDS):
            try:
                self._generator.close()
            finally:
                self._lock.release()


_open: WeakSet[_Guarded] = WeakSet()
_collector = Collector(_open)
_exiting = threading.Event()


@atexit.register
def _close_all() -> None:
    """A TensorFlow thread that enters Python after it has shut down aborts the process."""
    _exiting.set()
    _collector.stop(_CLOSE_SECONDS)
    unfinished = list(_open)
    for each in unfinished:
        each.close()
    if unfinished:
        time.sleep(_EXIT_GRACE_SECONDS)  # A prefetching thread comes back once more, to finalize.
