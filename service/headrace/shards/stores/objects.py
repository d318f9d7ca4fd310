"""A store under a prefix in S3, Google Cloud Storage or Azure Blob Storage, and its local spool folder."""

import fcntl
import io
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import obstore
from obstore.exceptions import AlreadyExistsError, PreconditionError
from obstore.store import AzureStore

from headrace.config.values import MIB
from headrace.errors import Outage
from headrace.shards.stores.client import connect, may_have_succeeded, says_no_such_file, store_errors
from headrace.shards.stores.local import disk_errors
from headrace.shards.stores.relay import claim_threads, relayed

# Files travel in pieces, so that each request fits its time-out and memory does not follow a file's size.
_UPLOAD_PIECE_BYTES = 8 * MIB
_UPLOADS_AT_ONCE = 2
_DOWNLOAD_PIECE_BYTES = 4 * MIB
_READ_BUFFER_BYTES = 16 * 1024

_CREATE_DELAYS_SECONDS = (0, 0.1, 0.2, 0.4)

_SPOOL_PREFIX = "headrace-spool-"


class ObjectStore:
    def __init__(self, url: str, options: Mapping[str, str], spool_dir: Path | None = None) -> None:
        self.location = url.rstrip("/")
        self._options = options
        self._connected = connect(self.location, options)
        self._spool = Spool(spool_dir)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, dict(self._options))

    @property
    def _client(self) -> Any:
        claim_threads()
        return self._connected

    def exists(self, path: str) -> bool:
        try:
            self._size(path)
        except FileNotFoundError:
            return False
        return True

    @relayed
    def read(self, path: str) -> bytes:
        with self._reading(path):
            return bytes(obstore.get(self._client, path).bytes())

    def open(self, path: str) -> BinaryIO:
        return self._open(path, self._size(path))

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        starts = range(start, stop, _DOWNLOAD_PIECE_BYTES)
        return b"".join(self._fetch(path, each, min(each + _DOWNLOAD_PIECE_BYTES, stop)) for each in starts)

    @relayed
    def files(self, folder: str) -> list[str]:
        with store_errors(self._options):
            return sorted(item["path"] for page in obstore.list(self._client, folder) for item in page)

    @relayed
    def folders(self, folder: str) -> list[str]:
        with store_errors(self._options):
            prefixes = obstore.list_with_delimiter(self._client, folder or None)["common_prefixes"]
        return sorted(prefix.rpartition("/")[2] for prefix in prefixes)

    def local_path(self, path: str) -> None:
        return None

    def create(self, path: str, data: bytes, scratch: str) -> bool:
        for delay_seconds in _CREATE_DELAYS_SECONDS:
            time.sleep(delay_seconds)
            with store_errors(self._options), suppress(AlreadyExistsError, PreconditionError):
                obstore.put(self._client, path, data, mode="create", use_multipart=False)
                return True
            # obstore takes any 409 for a file that exists. S3 sends one to say "try again".
            if self.exists(path):
                return False
        raise Outage("store", f"it will not create {self.location}/{path}, yet has no such file")

    def workspace(self, path: str) -> Path:
        return self._spool.folder() / path.replace("/", "-")

    def stage(self, paths: Iterable[str]) -> None:
        for path in paths:
            spooled = self.workspace(path)
            with disk_errors(spooled, FileNotFoundError):
                size = spooled.stat().st_size
            try:
                self._upload(spooled, path)
            except Outage as error:
                if not (may_have_succeeded(error) and self._has_size(path, size)):
                    raise
            with disk_errors(spooled):
                spooled.unlink(missing_ok=True)

    def move(self, source: str, target: str) -> None:
        try:
            size = self._size(source)
        except FileNotFoundError:
            return
        try:
            self._copy(source, target, size)
        except Outage:
            if self.exists(source):  # Stores differ in how they report a missing source, so ask.
                raise
            return
        # S3 can answer 200 and then fail, which obstore notices for only two kinds of error.
        if not self._has_size(target, size):
            raise Outage("store", f"it accepted a copy to {self.location}/{target}, but did not make it")
        self.delete(source)

    def sync(self, paths: Iterable[str]) -> None:
        """What an object store has acknowledged is durable."""

    def delete(self, path: str) -> None:
        try:
            with store_errors(self._options), suppress(FileNotFoundError):
                obstore.delete(self._client, path)
        except Outage as error:
            if not may_have_succeeded(error) or self.exists(path):
                raise

    def remove_empty_folders(self, folders: Iterable[str]) -> None:
        """An object store has none."""

    def close(self) -> None:
        self._spool.close()

    def _copy(self, source: str, target: str, size: int) -> None:
        if not isinstance(self._client, AzureStore):
            with store_errors(self._options):
                obstore.copy(self._client, source, target)
            return
        # Azure's copy shows an empty file until it is done, and for good if it fails. An upload is atomic.
        folder = self._spool.folder()
        with disk_errors(folder), tempfile.NamedTemporaryFile(dir=folder) as local:
            shutil.copyfileobj(self._open(source, size), local, _DOWNLOAD_PIECE_BYTES)
            local.flush()
            self._upload(Path(local.name), target)

    def _upload(self, local: Path, path: str) -> None:
        with store_errors(self._options):
            obstore.put(
                self._client, path, local, chunk_size=_UPLOAD_PIECE_BYTES, max_concurrency=_UPLOADS_AT_ONCE
            )

    def _open(self, path: str, size: int) -> BinaryIO:
        return io.BufferedReader(_Download(partial(self._fetch, path), size), _READ_BUFFER_BYTES)

    @relayed
    def _fetch(self, path: str, start: int, end: int) -> Any:
        """obstore's Bytes, which is a buffer that can be pickled."""
        with self._reading(path):
            piece = obstore.get_range(self._client, path, start=start, end=end)
        if len(piece) != end - start:  # obstore checks the range in the header, and not the body.
            raise Outage("store", f"it sent {len(piece):,} of {end - start:,} bytes asked of {path}")
        return piece

    def _has_size(self, path: str, size: int) -> bool:
        try:
            return self._size(path) == size
        except FileNotFoundError:
            return False

    @relayed
    def _size(self, path: str) -> int:
        with suppress(FileNotFoundError), store_errors(self._options, FileNotFoundError):
            return obstore.head(self._client, path)["size"]
        with self._reading(path):  # Only a GET's answer says what was not found.
            return obstore.get(self._client, path).meta["size"]

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """Lets FileNotFoundError through only if the store itself says that this file is absent."""
        try:
            with store_errors(self._options, FileNotFoundError):
                yield
        except FileNotFoundError as error:
            if not says_no_such_file(error):
                with store_errors(self._options):
                    folder = obstore.list_with_delimiter(self._client, path.rpartition("/")[0] or None)
                if any(item["path"] == path for item in folder["objects"]):
                    raise Outage(
                        "store", f"it lists {self.location}/{path}, yet answers 404 for it"
                    ) from None
            raise


class _Download(io.RawIOBase):
    """Reads by ranges, because one long request would time out under a slow reader.

    It reads far ahead until a seek follows a read, and from then on little more than is asked for.
    """

    def __init__(self, fetch: Callable[[int, int], Any], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._has_read = self._has_sought = False
        self._ahead = memoryview(b"")
        """Fetched bytes, from the position on."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise ValueError(f"cannot seek to {origin + offset}")
        if origin + offset != self._position:
            self._position, self._ahead, self._has_sought = origin + offset, memoryview(b""), self._has_read
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._ahead and self._position < self._size:
            # The margin is for the BufferedReader around this, which follows a long read with a short one.
            wanted = len(buffer) + _READ_BUFFER_BYTES if self._has_sought else _DOWNLOAD_PIECE_BYTES
            end = min(self._position + min(wanted, _DOWNLOAD_PIECE_BYTES), self._size)
            self._ahead, self._has_read = memoryview(self._fetch(self._position, end)), True
        piece, self._ahead = self._ahead[: len(buffer)], self._ahead[len(buffer) :]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_DOWNLOAD_PIECE_BYTES), b""))


class Spool:
    """The local folder in which one process builds files before it uploads them.

    It is made on first use, and locked while the process lives. An unlocked one was left by a killed run.
    """

    def __init__(self, parent: Path | None) -> None:
        self._parent = parent
        self._thread_lock = threading.Lock()
        self._held: tuple[Path, int] | None = None

    def folder(self) -> Path:
        with self._thread_lock:
            if self._held is not None and not self._held[0].is_dir():  # A /tmp cleaner removed it.
                self._release()
            if self._held is None:
                parent = self._parent or Path(tempfile.gettempdir())
                with disk_errors(parent):
                    self._held = _new_spool_folder(parent)
            return self._held[0]

    def close(self) -> None:
        with self._thread_lock:
            self._release()

    def _release(self) -> None:
        if self._held is not None:
            (folder, lock), self._held = self._held, None
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


def _new_spool_folder(parent: Path) -> tuple[Path, int]:
    """Delete the spool folders of dead processes. Return a new one, and the descriptor that locks it."""
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f"{_SPOOL_PREFIX}*"):
        with suppress(OSError):  # It is in use, another user's, or just removed.
            lock = _lock_folder(other)
            shutil.rmtree(other, ignore_errors=True)
            os.close(lock)
    # Others must not see the name before the lock is held.
    hidden = Path(tempfile.mkdtemp(prefix=f".{_SPOOL_PREFIX}", dir=parent))
    lock = _lock_folder(hidden)
    return hidden.rename(parent / hidden.name.removeprefix(".")), lock


def _lock_folder(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
