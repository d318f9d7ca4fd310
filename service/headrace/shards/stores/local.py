"""A folder on a local or network disk. It uses `os`, because obstore's local store never calls fsync."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from headrace.errors import AccessDenied, ConfigError, Outage
from headrace.text import printable

_DENIED_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
_MOVE_TRIES = 3


@contextmanager
def disk_errors(path: Path, expected: type[OSError] | tuple[()] = ()) -> Iterator[None]:
    """Turn an OSError into one of Headrace's errors, unless it is of the `expected` type."""
    try:
        yield
    except expected:
        raise
    except OSError as error:
        name = printable(str(error.filename or path))
        if isinstance(error, NotADirectoryError | FileExistsError):
            raise ConfigError(f"{name}: a file is in the place of a folder") from error
        kind = AccessDenied if error.errno in _DENIED_ERRNOS else Outage
        raise kind("store", f"{name}: {error.strerror}") from error


class LocalStore:
    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().absolute()
        self.location = str(self._root)

    def exists(self, path: str) -> bool:
        with disk_errors(self._root):
            try:
                (self._root / path).stat()  # Path.exists would take some failures for absence.
            except FileNotFoundError:
                return False
        return True

    def read(self, path: str) -> bytes:
        with disk_errors(self._root / path, FileNotFoundError):
            return (self._root / path).read_bytes()

    def open(self, path: str) -> BinaryIO:
        with disk_errors(self._root / path, FileNotFoundError):
            return (self._root / path).open("rb")

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        with self.open(path) as file, disk_errors(self._root / path):
            file.seek(start)
            return file.read(stop - start)

    def files(self, folder: str) -> list[str]:
        found = []
        for item in self._list_folder(folder):
            path = f"{folder}/{item.name}"
            found += self.files(path) if item.is_dir() else [path]
        return sorted(found)

    def folders(self, folder: str) -> list[str]:
        return sorted(item.name for item in self._list_folder(folder) if item.is_dir())

    def local_path(self, path: str) -> Path:
        return self._root / path

    def create(self, path: str, data: bytes, scratch: str) -> bool:
        target, temporary = self._root / path, self._root / scratch
        with disk_errors(target):
            self._make_folder(target.parent)
            self._make_folder(temporary.parent)
            try:
                while not target.exists():
                    if _write_and_link(temporary, data, target):
                        return True
                return False
            except FileExistsError:  # A network disk may have cached the target's absence.
                return False
            finally:
                temporary.unlink(missing_ok=True)

    def workspace(self, path: str) -> Path:
        with disk_errors(self._root):
            (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        return self._root / path

    def stage(self, paths: Iterable[str]) -> None:
        paths = list(paths)
        for path in paths:
            with disk_errors(self._root / path, FileNotFoundError):
                fsync(self._root / path)
        self.sync(paths)

    def move(self, source: str, target: str) -> None:
        with disk_errors(self._root / target):
            for tries_left in reversed(range(_MOVE_TRIES)):
                try:
                    (self._root / target).parent.mkdir(parents=True, exist_ok=True)
                    (self._root / source).rename(self._root / target)
                except FileNotFoundError:
                    if self.exists(source):  # Then it was the target's folder that vanished.
                        if tries_left:
                            continue
                        raise
                return

    def sync(self, paths: Iterable[str]) -> None:
        """Every folder up to the root is synced, since whoever made one may have died before doing so."""
        for folder in dict.fromkeys(folder for path in paths for folder in Path(path).parents):
            with disk_errors(self._root / folder):
                try:
                    fsync(self._root / folder)
                except FileNotFoundError:
                    continue  # The user has expired it.

    def delete(self, path: str) -> None:
        with disk_errors(self._root / path):
            (self._root / path).unlink(missing_ok=True)

    def remove_empty_folders(self, folders: Iterable[str]) -> None:
        inner = {each for folder in map(Path, folders) for each in (folder, *folder.parents)}
        for folder in sorted((each for each in inner if len(each.parts) > 1), reverse=True):
            with suppress(OSError):
                (self._root / folder).rmdir()

    def close(self) -> None:
        """Nothing is held open."""

    def _list_folder(self, folder: str) -> list[os.DirEntry[str]]:
        with disk_errors(self._root / folder):
            try:
                with os.scandir(self._root / folder) as items:
                    return list(items)
            except FileNotFoundError:
                return []

    def _make_folder(self, folder: Path) -> None:
        """Make a folder durably. This may make the root and folders above it, which `sync` does not reach."""
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            fsync(folder.parent)


def _write_and_link(temporary: Path, data: bytes, target: Path) -> bool:
    with temporary.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    try:
        os.link(temporary, target)
    except FileNotFoundError:
        if temporary.exists():
            raise
        return False  # Another writer cleaned up the temporary file.
    return True


def fsync(*paths: Path) -> None:
    """Make files, or the names in folders, survive a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
