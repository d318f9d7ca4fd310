"""A prefix in S3, Google Cloud Storage or Azure Blob Storage."""

import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import obstore
from obstore.exceptions import AlreadyExistsError, PreconditionError

from headrace.config.values import MIB
from headrace.errors import Outage
from headrace.shards.stores.client import connect, store_errors
from headrace.shards.stores.local import disk_errors
from headrace.shards.stores.spool import Spool

# Files travel in pieces, so that each request fits its time-out and memory does not follow a file's size.
_UPLOAD_PIECE_BYTES = 8 * MIB
_UPLOADS_AT_ONCE = 2
_DOWNLOAD_PIECE_BYTES = 4 * MIB


class ObjectStore:
    def __init__(self, url: str, options: Mapping[str, str], spool_dir: Path | None = None) -> None:
        self.location = url.rstrip("/")
        self._options = options
        self._client = connect(self.location, options)
        self._spool = Spool(spool_dir)

    def exists(self, path: str) -> bool:
        try:
            self._size(path)
        except FileNotFoundError:
            return False
        return True

    def read(self, path: str) -> bytes:
        with store_errors(self._options, FileNotFoundError):
            return bytes(obstore.get(self._client, path).bytes())

    def open(self, path: str) -> BinaryIO:
        def fetch(start: int, end: int) -> memoryview:
            with store_errors(self._options, FileNotFoundError):
                return memoryview(obstore.get_range(self._client, path, start=start, end=end))

        return io.BufferedReader(_Download(fetch, self._size(path)), _DOWNLOAD_PIECE_BYTES)

    def files(self, folder: str) -> list[str]:
        with store_errors(self._options):
            return sorted(item["path"] for page in obstore.list(self._client, folder) for item in page)

    def folders(self, folder: str) -> list[str]:
        with store_errors(self._options):
            prefixes = obstore.list_with_delimiter(self._client, folder or None)["common_prefixes"]
        return sorted(prefix.rpartition("/")[2] for prefix in prefixes)

    def local_path(self, path: str) -> None:
        return None

    def create(self, path: str, data: bytes, scratch: str) -> bool:
        with store_errors(self._options):
            try:
                obstore.put(self._client, path, data, mode="create", use_multipart=False)
            except (AlreadyExistsError, PreconditionError):
                return False
        return True

    def workspace(self, path: str) -> Path:
        return self._spool.folder() / path.replace("/", "-")

    def stage(self, paths: Iterable[str]) -> None:
        for path in paths:
            spooled = self.workspace(path)
            with disk_errors(spooled, FileNotFoundError):
                spooled.stat()
            with store_errors(self._options):
                obstore.put(
                    self._client,
                    path,
                    spooled,
                    chunk_size=_UPLOAD_PIECE_BYTES,
                    max_concurrency=_UPLOADS_AT_ONCE,
                )
            with disk_errors(spooled):
                spooled.unlink(missing_ok=True)

    def move(self, source: str, target: str) -> None:
        try:
            with store_errors(self._options):
                obstore.copy(self._client, source, target)
        except Outage:
            if self.exists(source):  # Stores differ in how they report a missing source, so ask.
                raise
        self.delete(source)

    def sync(self, paths: Iterable[str]) -> None:
        """What an object store has acknowledged is durable."""

    def delete(self, path: str) -> None:
        with store_errors(self._options):
            try:
                obstore.delete(self._client, path)
            except FileNotFoundError:
                return

    def close(self) -> None:
        self._spool.close()

    def _size(self, path: str) -> int:
        with store_errors(self._options, FileNotFoundError):
            return obstore.head(self._client, path)["size"]


class _Download(io.RawIOBase):
    """Reads by ranges, because one long request would time out under a slow reader."""

    def __init__(self, fetch: Callable[[int, int], memoryview], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if end == self._position:
            return 0
        piece = self._fetch(self._position, end)
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_DOWNLOAD_PIECE_BYTES), b""))
