"""The local folder in which one process builds files for an object store."""

import fcntl
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from headrace.shards.stores.local import disk_errors

_PREFIX = "headrace-spool-"


class Spool:
    """Made on first use, and locked while its process lives. Unlocked ones are the remains of killed runs."""

    def __init__(self, parent: Path | None) -> None:
        self._parent = parent
        self._guard = threading.Lock()
        self._held: tuple[Path, int] | None = None

    def folder(self) -> Path:
        with self._guard:
            if self._held is not None and not self._held[0].is_dir():  # A cleaner of /tmp took it.
                self._release()
            if self._held is None:
                parent = self._parent or Path(tempfile.gettempdir())
                with disk_errors(parent):
                    self._held = _claim_folder(parent)
            return self._held[0]

    def close(self) -> None:
        with self._guard:
            self._release()

    def _release(self) -> None:
        if self._held is not None:
            (folder, lock), self._held = self._held, None
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


def _claim_folder(parent: Path) -> tuple[Path, int]:
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is in use, another user's, or just removed.
            lock = _lock(other)
            shutil.rmtree(other, ignore_errors=True)
            os.close(lock)
    # Others must not see the name before the lock is held.
    hidden = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent))
    lock = _lock(hidden)
    return hidden.rename(parent / hidden.name.removeprefix(".")), lock


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
