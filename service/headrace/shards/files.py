"""Finds the files of a dataset's view, though changes may be moving them."""

from collections.abc import Callable, Generator, Iterable, Sized
from contextlib import closing, suppress
from functools import partial
from typing import BinaryIO, TypeVar

from headrace.errors import DamagedFile, HeadraceError, ShardRemoved
from headrace.shards.log import paths
from headrace.shards.log.change import Totals
from headrace.shards.log.changes import ChangeLog, Changes
from headrace.shards.log.entry import File, Shard
from headrace.shards.stores.store import Store

F = TypeVar("F", bound=File)
_Part = TypeVar("_Part", bound=Sized)
_Result = TypeVar("_Result")

# A file moves twice, into place and out of it, and either may strike while an object store is sending it.
_TRIES_PER_FILE = 3


class RowsRemoved(ShardRemoved):
    """A change has taken rows out of a shard since the dataset was opened."""

    def __init__(self, message: str, remaining: Shard | None = None) -> None:
        super().__init__(message)
        self.remaining = remaining
        """The shard as it is now, if any of it is left."""


class DatasetFiles:
    """In an object store, it reads later changes only once a file is missing. Any thread may use it."""

    def __init__(self, store: Store, change: int, totals: Totals) -> None:
        self._store, self._later = store, Changes(change, totals)
        self._is_local = store.local_path("") is not None

    def totals_now(self) -> Totals:
        return self._refresh().totals

    def open(self, file: File) -> BinaryIO:
        """The file that holds it, which may hold other shards too. Raises FileNotFoundError."""
        return _at_any_place(file, self._store.open)

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        """Raises FileNotFoundError."""
        return _at_any_place(file, partial(self._store.read_range, start=start, stop=stop))

    def has(self, file: File) -> bool:
        """Whether any of it can still be read."""
        while not any(map(self._store.exists, _places(current := self._current(file)))):
            self._refresh()
            if self._current(file) == current:
                return False
        return True

    def kept(self, files: Iterable[F]) -> list[F]:
        """Those that the user has not deleted."""
        files = list(files)
        folders = {file.path.partition("/")[0] for file in files}
        present = {path for folder in folders for path in self._store.files(folder)}
        self._check_changes_of(present)
        if all(file.stored_path in present for file in files):
            return files
        # A change is committed before it moves anything, so these are all that the listing can have met.
        later, found = self._refresh(), dict[str, bool]()

        def is_kept(file: File) -> bool:
            if file.stored_path in present or file.path in later.dropped:
                return True
            current = self._current(file)
            if current.is_from_change and current.stored_path not in found:
                found[current.stored_path] = self.has(current) or file.path in self._later.dropped
            return found.get(current.stored_path, False)

        return list(filter(is_kept, files))

    def read(
        self, shard: Shard, skip: int, read: Callable[[Shard, int], Generator[_Part, None, None]]
    ) -> Generator[_Part, None, None]:
        """Yield what `read(shard, skip)` does, wherever the shard moves meanwhile. Raises ShardRemoved."""
        missed: list[Shard] = []
        while True:
            current = self._current(shard)
            self._check_rows(shard, current, is_gone=missed.count(current) == _TRIES_PER_FILE)
            try:
                with closing(read(current, skip)) as parts:
                    for part in parts:
                        self._notice_erasure(shard)
                        skip += len(part)
                        yield part
            except FileNotFoundError:
                missed.append(current)
                self._refresh()
            except OSError as error:
                raise HeadraceError(
                    f"{self.place(current)} cannot be read: {error.strerror or error}"
                ) from None
            else:
                return

    def place(self, file: File) -> str:
        return f"{self._store.location}/{file.stored_path}"

    def _check_changes_of(self, present: Iterable[str]) -> None:
        """Without its change, a merged file's shards would pass for expired, and its name be used again."""
        places = map(paths.committed_by, filter(paths.is_from_change, present))
        newest = max((place[1] for place in places if place), default=0)
        if newest > self._later.number and newest > (last := self._refresh().number):
            raise ChangeLog(self._store).missing(last + 1)

    def _notice_erasure(self, shard: Shard) -> None:
        """On a disk, a file that is open can be read on after it has been deleted."""
        if self._is_local and self._store.exists(paths.change(self._later.number + 1)):
            self._refresh()
        self._check_rows(shard, self._current(shard), is_gone=False)

    def _check_rows(self, shard: Shard, current: Shard, is_gone: bool) -> None:
        """Rows that are past their age can be read for as long as their file is in _retired/."""
        cause = self._later.dropped.get(shard.path)
        if cause == "erasure" or current.count != shard.count or (cause and is_gone):
            remover = "`retain`" if cause == "retention" else "`headrace erase`"
            message = f"{remover} has removed rows of {self.place(shard)} since the dataset was opened"
            raise RowsRemoved(message, None if cause else current)
        if is_gone:
            raise ShardRemoved(f"{self.place(current)} has been removed since the dataset was opened")

    def _current(self, file: F) -> F:
        return self._later.shards.get(file.path, file)  # type: ignore[return-value]  # A shard's is a shard.

    def _refresh(self) -> Changes:
        later = self._later.followed_by(ChangeLog(self._store).after(self._later.number))
        if later.number > self._later.number:  # Another thread may have got further.
            self._later = later
        return later


def check_size(place: str, size: int, file: File) -> None:
    if size != file.size:
        raise DamagedFile(f"{place} has {size:,} bytes, and the log says {file.size:,}")


def check_count(place: str, rows: int, file: File, is_end: bool) -> None:
    if rows > file.count:
        raise DamagedFile(f"{place} has more records than the log's {file.count:,}")
    if is_end and rows < file.count:
        raise DamagedFile(f"{place} has {rows:,} records, and the log says {file.count:,}")


def _places(file: File) -> list[str]:
    """In the order in which a file moves, so that one that is moving is not missed in all of them."""
    staged = [file.staged, file.stored_path] if file.is_from_change else []
    return [file.stored_path, *staged, paths.retired(file.stored_path)]


def _at_any_place(file: File, use: Callable[[str], _Result]) -> _Result:
    for path in _places(file):
        with suppress(FileNotFoundError):
            return use(path)
    raise FileNotFoundError(file.stored_path)
