"""The little that the commit protocol asks of a store."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Protocol


class Store(Protocol):
    """Paths are relative to `location`. Every method may be called from any thread.

    A failure is an Outage, after which the call may or may not have taken effect.
    """

    location: str

    def exists(self, path: str) -> bool: ...

    def read(self, path: str) -> bytes:
        """Raises FileNotFoundError."""

    def open(self, path: str) -> BinaryIO:
        """For files too long to read whole. Raises FileNotFoundError."""

    def files(self, folder: str) -> list[str]:
        """The paths of all files under a folder, at any depth, sorted."""

    def folders(self, folder: str) -> list[str]:
        """The names of the folders directly inside a folder, sorted."""

    def local_path(self, path: str) -> Path | None:
        """Where other programs can open a file, if the store is a local disk."""

    def create(self, path: str, data: bytes, scratch: str) -> bool:
        """Create a whole file if there is none. False can also mean that a retry met its own first try.

        A store that cannot do so in one step builds it at `scratch`, which a crash may leave behind.
        """

    def workspace(self, path: str) -> Path:
        """The local file in which to build what `stage` will store at this path."""

    def stage(self, paths: Iterable[str]) -> None:
        """Make finished workspace files durable. Raises FileNotFoundError if one has been deleted."""

    def move(self, source: str, target: str) -> None:
        """The target appears whole. A source that somebody else has moved is no error."""

    def sync(self, paths: Iterable[str]) -> None:
        """Make the names of these files survive a power cut, whoever created or moved them."""

    def delete(self, path: str) -> None:
        """A file that is already gone is no error."""

    def close(self) -> None: ...
