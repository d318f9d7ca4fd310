"""Runs a generator on a thread of its own. The consumer waits in Python, so signal handlers still run."""

import atexit
import threading
from collections import deque
from collections.abc import Generator, Sized
from contextlib import closing
from typing import Any, Generic, TypeVar
from weakref import WeakSet

_Group = TypeVar("_Group", bound=Sized)

_GROUPS_AHEAD = 2
_CLOSE_SECONDS = 1
_EXIT_SECONDS = 15  # More than any one request to a broker or a registry.
# A signal that the system delivers to another thread does not interrupt a wait, so waits are short.
_WAIT_SECONDS = 0.1


def read_ahead(groups: Generator[_Group, None, None]) -> Generator[_Group, None, None]:
    """Yield the groups that are not empty. Closing this stops the thread at its next group."""
    thread = _ReadAhead(groups)
    try:
        thread.start()
        while (group := thread.take()) is not None:
            yield group
    finally:
        thread.stop(_CLOSE_SECONDS)


class _ReadAhead(threading.Thread, Generic[_Group]):
    def __init__(self, groups: Generator[_Group, None, None]) -> None:
        super().__init__(name="headrace-read-ahead", daemon=True)
        self._groups = groups
        self._ready: deque[_Group] = deque()
        self._changed = threading.Condition()
        self._has_ended = self._is_unwanted = False
        self._failure: BaseException | None = None
        _threads.add(self)

    def run(self) -> None:
        try:
            with closing(self._groups):
                for group in self._groups:
                    if not self._put(group):
                        break
        except BaseException as failure:
            self._failure = failure
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def take(self) -> _Group | None:
        """The next group, or None at the end. A failure is raised after the groups that came before it."""
        with self._changed:
            while not (self._ready or self._has_ended):
                self._changed.wait(_WAIT_SECONDS)
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
        if self._failure:
            raise self._failure
        return None

    def stop(self, timeout_seconds: float) -> None:
        if not self.is_alive():  # In a forked child it is not, and its lock may be held for ever.
            return
        with self._changed:
            self._is_unwanted = True
            self._changed.notify_all()
        if threading.current_thread() is not self:  # The garbage collector runs on any thread.
            self.join(timeout_seconds)

    def _put(self, group: _Group) -> bool:
        with self._changed:
            if len(group):
                self._changed.wait_for(lambda: self._is_unwanted or len(self._ready) < _GROUPS_AHEAD)
                self._ready.append(group)
                self._changed.notify_all()
            return not self._is_unwanted


_threads: WeakSet[_ReadAhead[Any]] = WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside a native library when Python shuts down can abort the process."""
    for thread in list(_threads):
        thread.stop(_EXIT_SECONDS)
