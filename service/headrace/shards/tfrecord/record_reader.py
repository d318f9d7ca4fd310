"""Reads records in order, and can save and restore its place."""

import os
import queue
import threading
import zlib
from typing import Self

from headrace.config.service import Compression
from headrace.errors import HeadraceError
from headrace.shards.tfrecord.arguments import PathName, Paths, listed_paths, path_name, whole_number
from headrace.shards.tfrecord.compression import named_compression
from headrace.shards.tfrecord.reader_state import BadState, Place, Progress, ReaderState
from headrace.shards.tfrecord.scan import UnreadableFile, scan_file
from headrace.text import counted, printable

NameQueue = queue.Queue[PathName | None] | queue.SimpleQueue[PathName | None]


class EndOfFiles(HeadraceError, EOFError):
    """Every file has been read."""


class RecordReader:
    """Reads TFRecord files in order, with the keys, counters and verbs of TensorFlow's reader ops.

    `files` is a list of names, or a queue that another thread feeds and ends with None.
    A key is `<name>:<offset>`. Several threads may read at once.
    """

    def __init__(self, files: Paths | NameQueue, *, compression_type: str | None = "") -> None:
        self._names = _Queued(files) if isinstance(files, queue.Queue | queue.SimpleQueue) else _Listed(files)
        self._compression = named_compression(compression_type)
        self._file: _OpenFile | None = None
        self._produced = self._completed = 0
        self._lock = threading.Lock()

    def read(self) -> tuple[str, bytes]:
        """The next key and record. Raises EOFError after the last."""
        (key,), (value,) = self._read_up_to(1)
        return key, value

    def read_up_to(self, num_records: int) -> tuple[list[str], list[bytes]]:
        """The next keys and records, all from one file. Raises EOFError after the last."""
        return self._read_up_to(whole_number("num_records", num_records, least=0))

    def num_records_produced(self) -> int:
        return self._produced

    def num_work_units_completed(self) -> int:
        """How many files a read has met the end of."""
        return self._completed

    def reset(self) -> None:
        """Zero the counters and drop the rest of the open file. The next read takes the next name."""
        with self._lock:
            self._file, self._produced, self._completed = None, 0, 0

    def serialize_state(self) -> bytes:
        """The counters and the place. Names that wait in a queue are not part of it."""
        with self._lock:
            place = self._file.place() if self._file else None
            progress = self._names.progress()
            return ReaderState(self._compression, self._produced, self._completed, progress, place).to_bytes()

    def restore_state(self, state: bytes) -> None:
        """Go on from a saved state. One that does not fit raises ValueError and changes nothing."""
        saved = ReaderState.from_bytes(state)
        if saved.compression != self._compression:
            raise BadState(f"it was saved under compression {saved.compression}, not {self._compression}")
        file = _OpenFile.at(saved.place, self._compression) if saved.place else None
        with self._lock:
            self._names.restore(saved.progress)
            self._file, self._produced, self._completed = file, saved.produced, saved.completed

    def _read_up_to(self, most: int) -> tuple[list[str], list[bytes]]:
        keys: list[str] = []
        values: list[bytes] = []
        with self._lock:
            while most and not values:
                file = self._file = self._file or _OpenFile(self._names.take(), self._compression)
                keys, values = file.read_up_to(most)
                self._produced += len(values)
                if file.ended:
                    self._file = None
                    self._completed += 1
        return keys, values


class _Listed:
    def __init__(self, files: Paths) -> None:
        self._names, self._taken = listed_paths(files), 0

    def take(self) -> str:
        if self._taken == len(self._names):
            raise EndOfFiles("every file has been read")
        self._taken += 1
        return self._names[self._taken - 1]

    def progress(self) -> Progress:
        return self._progress_after(self._taken)

    def restore(self, progress: Progress | None) -> None:
        if progress is None:
            raise BadState("it was saved by a reader of a queue, and this one reads a list")
        if progress != self._progress_after(progress.taken):
            raise BadState(f"this reader's list does not begin with its {counted(progress.taken, 'file')}")
        self._taken = progress.taken

    def _progress_after(self, taken: int) -> Progress:
        names = self._names[:taken]
        return Progress(len(names), zlib.crc32(os.fsencode("\0".join(names))))


class _Queued:
    def __init__(self, names: NameQueue) -> None:
        self._names = names

    def take(self) -> str:
        if (name := self._names.get()) is None:
            self._names.put(None)  # For later reads, and for other readers of this queue.
            raise EndOfFiles("the queue of files has ended")
        return path_name(name)

    def progress(self) -> None:
        return None

    def restore(self, progress: Progress | None) -> None:
        if progress is not None:
            raise BadState("it was saved by a reader of a list, and this one reads a queue")


class _OpenFile:
    def __init__(self, name: str, compression: Compression, offset: int = 0) -> None:
        self.ended = False
        self._name = name
        self._blocks = scan_file(name, compression, offset)
        self._offsets: list[int] = []
        self._values: list[bytes] = []
        self._given = 0
        self._failure: Exception | None = None
        self._load_block()
        if isinstance(self._failure, UnreadableFile):
            raise self._failure

    @classmethod
    def at(cls, place: Place, compression: Compression) -> Self:
        name = os.fsdecode(place.name)
        try:
            file = cls(name, compression, place.last_offset or 0)
        except UnreadableFile as error:
            raise BadState(str(error)) from error
        if place.last_offset is not None and file._values:
            file._given = 1
        if file.place() != place:
            raise BadState(f"{printable(name)} has changed since it was saved")
        return file

    def place(self) -> Place:
        if not self._given:
            return Place(os.fsencode(self._name), None, None)
        last = self._given - 1
        return Place(os.fsencode(self._name), self._offsets[last], zlib.crc32(self._values[last]))

    def read_up_to(self, most: int) -> tuple[list[str], list[bytes]]:
        """Damage is raised only once the records before it have been given, and then every time."""
        keys: list[str] = []
        values: list[bytes] = []
        while len(values) < most and (self._given < len(self._values) or self._load_block()):
            span = slice(self._given, min(self._given + most - len(values), len(self._values)))
            keys += [f"{self._name}:{offset}" for offset in self._offsets[span]]
            values += self._values[span]
            self._given = span.stop
        if self._failure and not values:
            raise self._failure
        self.ended = len(values) < most and not self._failure
        return keys, values

    def _load_block(self) -> bool:
        if self._failure:
            return False
        try:
            block = next(self._blocks, None)
        except HeadraceError as error:
            self._failure = error
            return False
        except BaseException:
            # The scan is over, and would pass for the end of the file.
            self._failure = HeadraceError(f"reading {printable(self._name)} was interrupted; restore a state")
            raise
        if block:
            self._offsets, self._values, self._given = block.offsets().tolist(), block.payloads(), 0
        return block is not None
