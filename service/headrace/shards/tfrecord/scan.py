"""Finds the records in a TFRecord stream, and checks both checksums of each."""

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from headrace.config.service import Compression
from headrace.errors import DamagedFile, HeadraceError
from headrace.kernels.crc32c import CRC_BYTES, HEADER_BYTES, LENGTH_BYTES, masked_crc
from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.memory import load
from headrace.shards.tfrecord.compression import (
    PIECE_BYTES,
    BrokenStream,
    Readable,
    StreamCompression,
    decompressed,
    piece_stream,
)
from headrace.text import byte_size, printable

FRAME_BYTES = HEADER_BYTES + CRC_BYTES
MAX_RECORD_BYTES = 2**31

_BLOCK_RECORDS = 8192

# On damage, the kernel returns one of these in place of the size that it needs next.
_BAD_LENGTH = -1
_BAD_PAYLOAD = -2
_TOO_LONG = -3
_PROBLEMS = {
    _BAD_LENGTH: "the record's length fails its checksum",
    _BAD_PAYLOAD: "the record's payload fails its checksum",
    _TOO_LONG: f"the record is longer than the limit of {byte_size(MAX_RECORD_BYTES)}",
}
_SIGNATURES = {b"\x1f\x8b": "gzip", b"\x78\x01": "zlib", b"\x78\x5e": "zlib", b"\x78\x9c": "zlib"}


class DamagedRecord(DamagedFile):
    """The offset is that of the first record that cannot be read, in uncompressed bytes."""

    def __init__(self, name: str, offset: int, problem: str) -> None:
        super().__init__(name, offset, problem)
        self.name, self.offset, self.problem = name, offset, problem

    def __str__(self) -> str:
        return f"{printable(self.name)} is damaged at offset {self.offset}: {self.problem}"


class UnreadableFile(HeadraceError, OSError):
    """A file that the system will not open or read."""


class MissingFile(UnreadableFile, FileNotFoundError):
    """A name or a pattern that no file has."""


@dataclass(frozen=True)
class Block:
    """Valid records. Record i is framed by data[bounds[i] : bounds[i + 1]]."""

    data: bytes
    bounds: Ints
    offset: int

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def framed(self) -> memoryview:
        """The records as a file holds them."""
        return memoryview(self.data)[self.bounds[0] : self.bounds[-1]]

    def split(self, count: int) -> tuple["Block", "Block"]:
        """So many records, and the rest. Either may be empty."""
        return replace(self, bounds=self.bounds[: count + 1]), replace(self, bounds=self.bounds[count:])

    def offsets(self) -> Ints:
        """Where each record's header lies in the uncompressed file."""
        return self.bounds[:-1] + self.offset

    def payloads(self) -> list[bytes]:
        data = self.data
        starts, ends = (self.bounds[:-1] + HEADER_BYTES).tolist(), (self.bounds[1:] - CRC_BYTES).tolist()
        return [data[start:end] for start, end in zip(starts, ends, strict=True)]


def scan(
    stream: Readable, name: str, compression: Compression = "none", block_bytes: int = 0
) -> Iterator[Block]:
    """Yield the records that precede any damage, then raise DamagedRecord.

    Memory holds one piece of the stream, or `block_bytes` or one record if that is longer.
    """
    return _blocks(_StreamWindow(stream, compression, block_bytes), name, 0)


def scan_shard(
    file: BinaryIO, span: range | None, name: str, compression: Compression, block_bytes: int = 0
) -> Iterator[Block]:
    """As `scan`, of a whole file or of the piece at these bytes of a merged one."""
    if span is None:
        return scan(file, name, compression, block_bytes)
    window = _StreamWindow(*piece_stream(file, span, compression), block_bytes)
    return _blocks(window, name, 0)


def scan_file(path: str, compression: Compression, offset: int = 0) -> Generator[Block, None, None]:
    """Scan a local file, from the record at this uncompressed offset."""
    try:
        with Path(path).open("rb") as file:
            direct = compression == "none" and file.seekable()
            yield from _blocks(
                _FileWindow(file) if direct else _StreamWindow(file, compression), path, offset
            )
    except OSError as error:
        kind = MissingFile if isinstance(error, FileNotFoundError) else UnreadableFile
        raise kind(f"cannot read {printable(path)}: {error.strerror}") from error


class _StreamWindow:
    def __init__(self, stream: Readable, compression: StreamCompression, block_bytes: int = 0) -> None:
        self._pieces, self._block_bytes = decompressed(stream, compression), block_bytes
        self._data, self._offset = b"", 0

    def read(self, offset: int, min_size: int) -> bytes:
        """Return the bytes from `offset`, which must not go back: at least `min_size`, except at the end."""
        held = [self._data[offset - self._offset :]]
        reached = self._offset + len(self._data)
        while reached < offset + max(min_size, self._block_bytes) and (piece := next(self._pieces, b"")):
            held.append(piece[max(offset - reached, 0) :])
            reached += len(piece)
        self._data, self._offset = b"".join(held), offset
        return self._data


class _FileWindow:
    """Reads a seekable file. Reading an unfinished record again is cheaper than joining pieces."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, offset: int, min_size: int) -> bytes:
        left = os.fstat(self._file.fileno()).st_size - self._file.seek(offset)
        return self._file.read(max(min(max(min_size, PIECE_BYTES), left), 0))


def _blocks(window: _StreamWindow | _FileWindow, name: str, offset: int) -> Iterator[Block]:
    needed_bytes = HEADER_BYTES
    bounds = np.empty(_BLOCK_RECORDS + 1, np.int64)
    try:
        while len(data := window.read(offset, needed_bytes)) >= needed_bytes:
            count, needed_bytes = _find_records(as_bytes(data), bounds)
            if count:
                yield Block(data, bounds[: count + 1].copy(), offset)
            offset += int(bounds[count])
            if needed_bytes < 0:
                raise DamagedRecord(name, offset, _describe_damage(needed_bytes, data, offset))
    except BrokenStream as error:
        raise DamagedRecord(name, offset, str(error)) from error
    if data:
        part = "header" if len(data) < HEADER_BYTES else "payload"
        raise DamagedRecord(name, offset, f"the file ends inside the record's {part}")


def _describe_damage(status: int, data: bytes, offset: int) -> str:
    looks_like = _SIGNATURES.get(data[:2]) if status == _BAD_LENGTH and offset == 0 else None
    return _PROBLEMS[status] + (f"; the file looks compressed with {looks_like}" if looks_like else "")


@kernel
def _find_records(data: Bytes, bounds: Ints) -> tuple[int, int]:
    """Return (valid records, bytes that the next one needs). The size is negative for damage."""
    count = start = bounds[0] = 0
    while len(data) - start >= HEADER_BYTES and count + 1 < len(bounds):
        if masked_crc(data, start, start + LENGTH_BYTES) != load(data, start + LENGTH_BYTES, np.uint32):
            return count, _BAD_LENGTH
        length = load(data, start, np.int64)
        if not 0 <= length <= MAX_RECORD_BYTES:
            return count, _TOO_LONG
        if len(data) - start < FRAME_BYTES + length:
            return count, FRAME_BYTES + length
        end = start + HEADER_BYTES + length
        if masked_crc(data, start + HEADER_BYTES, end) != load(data, end, np.uint32):
            return count, _BAD_PAYLOAD
        count += 1
        start = bounds[count] = end + CRC_BYTES
    return count, HEADER_BYTES
