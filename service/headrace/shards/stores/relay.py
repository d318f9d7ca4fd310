"""Lets a forked process, such as a DataLoader's worker, read from an object store.

obstore's first request starts threads that it cannot start again. A forked process lacks them, so each of its
requests would wait for ever. It passes its requests to a new Python process instead, the *relay*.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from headrace.errors import HeadraceError, Outage

_Store = TypeVar("_Store")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_requesting_pid: int | None = None
"""The process that has obstore's threads."""


def claim_threads() -> None:
    """Call it before each request."""
    global _requesting_pid
    if _lacks_threads():
        raise HeadraceError(
            "a process that was forked after an object store was used can only read from one. "
            'Start it with multiprocessing\'s "spawn" method'
        )
    _requesting_pid = os.getpid()


def relayed(
    method: Callable[Concatenate[_Store, _Arguments], _Result],
) -> Callable[Concatenate[_Store, _Arguments], _Result]:
    """Run a store's method in the relay if need be. The store and the result must be picklable."""

    @wraps(method)
    def call(store: _Store, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not _lacks_threads():
            return method(store, *args, **kwargs)
        request = pickle.dumps(store), method.__name__, args, kwargs
        return cast(_Result, _relay_of(os.getpid()).ask(request))

    return call


def _lacks_threads() -> bool:
    return _requesting_pid not in (None, os.getpid())


class _Relay:
    """Starts at the first request, and exits when this process does, which closes its input."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, request: Any) -> Any:
        with self._lock:
            # It is put back only after a whole answer, so an interrupted request cannot answer the next.
            process, self._process = self._process or _start(), None
            assert process.stdin and process.stdout
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                result, failure = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                raise Outage("store", "the process that reads it for this forked one has ended") from None
            self._process = process
        if failure:
            raise failure
        return result


@cache
def _relay_of(_pid: int) -> _Relay:
    """A process that is forked from this one must not share its pipes."""
    return _Relay()


def _start() -> "subprocess.Popen[bytes]":
    # multiprocessing would refuse, since a DataLoader's workers are daemons.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the program, which may handle it and read on.
    )


def _serve() -> None:
    answer: tuple[Any, Exception | None]
    unpickled = cache(pickle.loads)  # So that each store keeps its connections.
    with suppress(EOFError, BrokenPipeError):
        while True:
            store, name, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                answer = getattr(unpickled(store), name)(*args, **kwargs), None
            except (HeadraceError, OSError) as failure:
                answer = None, failure
            with open(sys.stdout.fileno(), "wb", closefd=False) as answers:
                pickle.dump(answer, answers)
