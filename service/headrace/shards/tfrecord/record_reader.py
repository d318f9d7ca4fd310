"""Reads records in order, and can save and restore its position."""

import os
import queue
import threading
import zlib
from typing import Self

import msgspec

from headrace.config.service import Compression
from headrace.errors import HeadraceError
from headrace.shards.tfrecord.compression import named_compression
from headrace.shards.tfrecord.record_input import PathName, Paths, listed_paths, path_name, whole_number
from headrace.shards.tfrecord.scan import UnreadableFile, scan_file
from headrace.text import counted, printable

NameQueue = queue.Queue[PathName | None] | queue.SimpleQueue[PathName | None]

_STATE_VERSION = 1
_CHECKSUM_BYTES = 4


class EndOfFiles(HeadraceError, EOFError):
    """Every file has been read."""


class BadState(HeadraceError, ValueError):
    def __str__(self) -> str:
        return f"cannot restore this state: {self.args[0]}"


class _FilePosition(msgspec.Struct, frozen=True):
    """The open file and the last record returned from it, whose CRC shows that the file has not changed."""

    name: bytes
    last_offset: int | None
    last_crc: int | None


class _ListPosition(msgspec.Struct, frozen=True):
    """How many names were taken from a list, and a checksum of those names."""

    taken: int
    names_crc: int


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    version: int = _STATE_VERSION


class _ReaderState(_Versioned, frozen=True):
    """What `serialize_state` saves: JSON, followed by its CRC-32."""

    compression: Compression
    produced: int
    completed: int
    list_position: _ListPosition | None = msgspec.field(name="progress")
    file_position: _FilePosition | None = msgspec.field(name="place")

    def to_bytes(self) -> bytes:
        body = msgspec.json.encode(self)
        return body + _checksum(body)

    @classmethod
    def from_bytes(cls, state: bytes) -> Self:
        if not isinstance(state, bytes | bytearray | memoryview):
            raise BadState(f"it is {type(state).__name__}, not bytes")
        body, checksum = state[:-_CHECKSUM_BYTES], state[-_CHECKSUM_BYTES:]
        if checksum != _checksum(body):
            raise BadState("it is damaged, or did not come from serialize_state()")
        try:
            version = msgspec.json.decode(body, type=_Versioned).version
            if version > _STATE_VERSION:
                raise BadState(
                    f"it has version {version} and this release reads {_STATE_VERSION}; upgrade Headrace"
                )
            return msgspec.json.decode(body, type=cls)
        except msgspec.DecodeError as error:
            raise BadState(f"it did not come from serialize_state() ({error})") from error


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


class RecordReader:
    """Reads local TFRecord files in order, with the keys, counters and methods of TensorFlow's reader ops.

    It checks every CRC and needs no TensorFlow. Several threads may read at once.

    Args:
        files: A file's name, a list of names, or a `queue.Queue` or `queue.SimpleQueue` of names. A read
            waits for the queue's next name, and None ends the queue.
        compression_type: "", "GZIP" or "ZLIB", for all the files.

    Raises:
        ValueError: An argument is invalid.
    """

    def __init__(self, files: Paths | NameQueue, *, compression_type: str | None = "") -> None:
        self._names = (
            _FileQueue(files) if isinstance(files, queue.Queue | queue.SimpleQueue) else _FileList(files)
        )
        self._compression = named_compression(compression_type)
        self._file: _OpenFile | None = None
        self._produced = self._completed = 0
        self._lock = threading.Lock()

    def read(self) -> tuple[str, bytes]:
        """Read the next record.

        Returns:
            The key and the record. A key is `<file>:<offset>`, with the offset in the uncompressed stream.

        Raises:
            EOFError: Every file has been read.
            FileNotFoundError: A file is missing. The next read goes on with the next file.
            HeadraceError: A file is damaged. Every read raises this until `reset` or `restore_state`.
        """
        (key,), (value,) = self._read_up_to(1)
        return key, value

    def read_up_to(self, num_records: int) -> tuple[list[str], list[bytes]]:
        """Read the next records, all from one file.

        Args:
            num_records: The most records to return. There are fewer at the end of a file, or before damage.

        Returns:
            A list of keys and a list of records, each as `read` gives it.

        Raises:
            EOFError: Every file has been read.
            HeadraceError: A file is missing or damaged, as for `read`, or `num_records` is invalid.
        """
        return self._read_up_to(whole_number("num_records", num_records, least=0))

    def num_records_produced(self) -> int:
        """Return how many records have been read."""
        return self._produced

    def num_work_units_completed(self) -> int:
        """Return how many files have been finished. A file counts once a read has met its end."""
        return self._completed

    def reset(self) -> None:
        """Zero the counters and drop the rest of the open file. The next read takes the next name."""
        with self._lock:
            self._file, self._produced, self._completed = None, 0, 0

    def serialize_state(self) -> bytes:
        """Save the counters and the position. Names that still wait in a queue are not saved.

        Returns:
            Bytes for `restore_state`, which later releases also accept.
        """
        with self._lock:
            in_list, in_file = self._names.position(), self._file.position() if self._file else None
            state = _ReaderState(self._compression, self._produced, self._completed, in_list, in_file)
            return state.to_bytes()

    def restore_state(self, state: bytes) -> None:
        """Go on from a saved position. A compressed file is decompressed again up to that point.

        Args:
            state: The result of `serialize_state`. This reader must have the same compression, and its list
                must start with the files that had been taken. A state from a queue needs a queue.

        Raises:
            ValueError: The state is damaged or does not fit, or its last record has changed on disk. The
                reader is left as it was.
        """
        saved = _ReaderState.from_bytes(state)
        if saved.compression != self._compression:
            raise BadState(f"it was saved under compression {saved.compression}, not {self._compression}")
        file = _OpenFile.restore(saved.file_position, self._compression) if saved.file_position else None
        with self._lock:
            self._names.restore(saved.list_position)
            self._file, self._produced, self._completed = file, saved.produced, saved.completed

    def _read_up_to(self, limit: int) -> tuple[list[str], list[bytes]]:
        keys: list[str] = []
        values: list[bytes] = []
        with self._lock:
            while limit and not values:
                file = self._file = self._file or _OpenFile(self._names.take(), self._compression)
                keys, values = file.read_up_to(limit)
                self._produced += len(values)
                if file.ended:
                    self._file = None
                    self._completed += 1
        return keys, values


class _FileList:
    def __init__(self, files: Paths) -> None:
        self._names, self._taken = listed_paths(files), 0

    def take(self) -> str:
        if self._taken == len(self._names):
            raise EndOfFiles("every file has been read")
        self._taken += 1
        return self._names[self._taken - 1]

    def position(self) -> _ListPosition:
        return self._position_after(self._taken)

    def restore(self, position: _ListPosition | None) -> None:
        if position is None:
            raise BadState("it was saved by a reader of a queue, and this one reads a list")
        if position != self._position_after(position.taken):
            raise BadState(f"this reader's list does not begin with its {counted(position.taken, 'file')}")
        self._taken = position.taken

    def _position_after(self, taken: int) -> _ListPosition:
        names = self._names[:taken]
        return _ListPosition(len(names), zlib.crc32(os.fsencode("\0".join(names))))


class _FileQueue:
    def __init__(self, names: NameQueue) -> None:
        self._names = names

    def take(self) -> str:
        if (name := self._names.get()) is None:
            self._names.put(None)  # For later reads, and for other readers of this queue.
            raise EndOfFiles("the queue of files has ended")
        return path_name(name)

    def position(self) -> None:
        return None

    def restore(self, position: _ListPosition | None) -> None:
        if position is not None:
            raise BadState("it was saved by a reader of a list, and this one reads a queue")


class _OpenFile:
    def __init__(self, name: str, compression: Compression, offset: int = 0) -> None:
        self.ended = False
        self._name = name
        self._blocks = scan_file(name, compression, offset)
        self._offsets: list[int] = []
        self._values: list[bytes] = []
        self._returned = 0
        self._failure: Exception | None = None
        self._load_block()
        if isinstance(self._failure, UnreadableFile):
            raise self._failure

    @classmethod
    def restore(cls, position: _FilePosition, compression: Compression) -> Self:
        name = os.fsdecode(position.name)
        try:
            file = cls(name, compression, position.last_offset or 0)
        except UnreadableFile as error:
            raise BadState(str(error)) from error
        if position.last_offset is not None and file._values:
            file._returned = 1
        if file.position() != position:
            raise BadState(f"{printable(name)} has changed since it was saved")
        return file

    def position(self) -> _FilePosition:
        if not self._returned:
            return _FilePosition(os.fsencode(self._name), None, None)
        last = self._returned - 1
        return _FilePosition(os.fsencode(self._name), self._offsets[last], zlib.crc32(self._values[last]))

    def read_up_to(self, limit: int) -> tuple[list[str], list[bytes]]:
        """Return the records before any damage first. After them, every call raises it."""
        keys: list[str] = []
        values: list[bytes] = []
        while len(values) < limit and (self._returned < len(self._values) or self._load_block()):
            span = slice(self._returned, min(self._returned + limit - len(values), len(self._values)))
            keys += [f"{self._name}:{offset}" for offset in self._offsets[span]]
            values += self._values[span]
            self._returned = span.stop
        if self._failure and not values:
            raise self._failure
        self.ended = len(values) < limit and not self._failure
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
            # The generator has ended, so the next call would mistake this for the end of the file.
            self._failure = HeadraceError(f"reading {printable(self._name)} was interrupted; restore a state")
            raise
        if block:
            self._offsets, self._values, self._returned = block.offsets().tolist(), block.payloads(), 0
        return block is not None
