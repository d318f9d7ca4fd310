"""Tells the user that a command is slow because it is compiling kernels."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _PlainLine(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up now, since a spinner or a progress bar replaces sys.stderr to keep lines above itself.
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def announcing_compiles() -> Iterator[None]:
    """Show the compiler's log record as a plain line on standard error, and nowhere else."""
    log, handler = logging.getLogger("headrace.kernels.compiler"), _PlainLine()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True
