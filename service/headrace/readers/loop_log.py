"""Tells the copies of a Reader, in a data loader's worker processes, which epoch each loop is.

A loader may give its workers fresh copies for every loop, and tells neither them nor the original how many
loops there have been. So each copy appends a line to one file when it begins a loop, and catches up with the
loops that it has missed. The order of the lines decides, so no copy waits for another or holds a lock.
"""

import fcntl
import json
import os
import tempfile
import weakref
from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from headrace.readers.options import Worker


class Restored(NamedTuple):
    """A saved state that a copy has loaded."""

    extent: dict[str, Any]
    position: dict[str, Any]
    loader: Worker


@dataclass
class Event:
    """A loop, a state that was loaded, or a loop that began at such a state."""

    loop: str | None
    restored: Restored | None
    workers: set[int] = field(default_factory=set)


class LoopLog:
    """`trainer` is the id of the process that the loops are for. Each trainer has events of its own."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:  # It has no name, so a killed program leaves nothing behind.
            self._own(os.dup(file.fileno()))
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        self._read_bytes = self._seen = 0
        self._follow(os.getpid())

    def __getstate__(self) -> dict[str, Any] | None:
        """Only a process that is being started shares the file. Any other copy is a reader of its own."""
        return vars(self) | {"_file": DupFd(self._file)} if get_spawning_popen() else {"_file": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_file"] is None:
            LoopLog.__init__(self)
        else:
            vars(self).update(state)
            self._own(state["_file"].detach())

    def missed(self) -> list[Event]:
        """In the trainer, what its workers have done since it last read or loaded a state."""
        self._read(os.getpid())
        return self._events[self._seen :]

    def add(self, trainer: int, loop: str | None, worker: int, restored: Restored | None) -> list[Event]:
        """Return the earlier events that this copy has missed.

        `loop` is the same for all the workers of a loop. A later loop may use it again.
        """
        line = [trainer, os.getpid(), loop, worker, restored]
        os.write(self._file, json.dumps(line).encode() + b"\n")
        own = self._read(trainer)
        missed, self._seen = self._events[self._seen : own], own + 1
        return missed

    def _own(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file)

    def _follow(self, trainer: int) -> None:
        self._trainer, self._seen = trainer, 0
        self._events: list[Event] = []
        self._latest: dict[str | None, int] = {}

    def _read(self, trainer: int) -> int:
        """Take in the new lines, and return the number of the event that this process's own belongs to."""
        if trainer != self._trainer:
            self._follow(trainer)
        new = os.pread(self._file, os.fstat(self._file).st_size - self._read_bytes, self._read_bytes)
        *lines, unfinished = new.split(b"\n")
        self._read_bytes += len(new) - len(unfinished)
        own = len(self._events)
        for its_trainer, process, loop, worker, restored in map(json.loads, lines):
            if its_trainer == trainer:
                number = self._join(loop, worker, restored)
                own = number if process == os.getpid() else own
        return own

    def _join(self, loop: str | None, worker: int, restored: list[Any] | None) -> int:
        latest = self._latest.get(loop)
        if latest is None or worker in self._events[latest].workers:
            latest = self._latest[loop] = len(self._events)
            self._events.append(Event(loop, _as_restored(*restored) if restored else None))
        self._events[latest].workers.add(worker)
        return latest


def _as_restored(extent: dict[str, Any], position: dict[str, Any], loader: list[int]) -> Restored:
    return Restored(extent, position, Worker(*loader))
