"""Keeps Python's garbage collector from walking all of TensorFlow's objects again and again.

Messages that wait for their turn count as long-lived objects, and every hundred thousand or so set off a
full collection. That took more time than reading and decoding together. Young collections go on as ever.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FULL_COLLECTION_THRESHOLD = 1000

_lock = threading.RLock()  # A collection may close a dropped pass, on the thread that holds this.
_saved_thresholds: list[tuple[int, int, int]] = []


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """Passes overlap in any order. The last to end restores what the first found."""
    with _lock:
        young, middle, full = found = gc.get_threshold()
        _saved_thresholds.append(found)
        gc.set_threshold(young, middle, max(full, _FULL_COLLECTION_THRESHOLD))
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_saved_thresholds.pop())
