"""The interface that the commit protocol needs from a store."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Protocol


class Store(Protocol):
    """Paths are relative to `location`. Every method may be called from any thread.

    A failure is an Outage, after which the call may or may not have taken effect.
    """

    location: str

    def __hash__(self) -> int: ...

    def exists(self, path: str) -> bool: ...

    def read(self, path: str) -> bytes:
        """Return a file's contents. Raises FileNotFoundError."""

    def open(self, path: str) -> BinaryIO:
        """Open a file that is too long to read whole. It can seek. Raises FileNotFoundError."""

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        """Part of a file whose size is known. Raises FileNotFoundError."""

    def files(self, folder: str) -> list[str]:
        """The paths of all files under a folder, at any depth, sorted."""

    def folders(self, folder: str) -> list[str]:
        """The names of the folders directly inside a folder, sorted."""

    def local_path(self, path: str) -> Path | None:
        """Where other programs can open a file, if the store is a local disk."""

    def create(self, path: str, data: bytes, scratch: str) -> bool:
        """Create a file atomically, or return False if it exists, even from an earlier try of this call.

        A store that cannot do so in one step builds it at `scratch`, which a crash may leave behind.
        """

    def workspace(self, path: str) -> Path:
        """The local file in which to build what `stage` will store at this path."""

    def stage(self, paths: Iterable[str]) -> None:
        """Make finished workspace files durable. Raises FileNotFoundError if one has been deleted."""

    def move(self, source: str, target: str) -> None:
        """Move a file so that the target appears whole. It is no error if another writer has moved it."""

    def sync(self, paths: Iterable[str]) -> None:
        """Make the names of these files survive a power cut, whoever created or moved them."""

    def delete(self, path: str) -> None:
        """Delete a file. It is no error if it is already gone."""

    def remove_empty_folders(self, folders: Iterable[str]) -> None:
        """Those of these that are empty, and then those around them, short of the dataset's own folders."""

    def close(self) -> None: ...
