"""Finds the records in a TFRecord stream, and checks both checksums of each."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from headrace.config.service import Compression
from headrace.errors import DamagedFile, HeadraceError
from headrace.kernels.crc32c import CRC_BYTES, HEADER_BYTES, LENGTH_BYTES, masked_crc
from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.memory import load
from headrace.shards.tfrecord.compression import BrokenStream, Readable, decompressed
from headrace.text import byte_size, printable

FRAME_BYTES = HEADER_BYTES + CRC_BYTES
MAX_RECORD_BYTES = 2**31

# What the kernel gives in place of the size that it needs next.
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
    """One or more sound records. Record i is framed by data[bounds[i] : bounds[i + 1]]."""

    data: bytes
    bounds: Ints
    offset: int

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def offsets(self) -> Ints:
        """Where each record's header lies in the uncompressed file."""
        return self.bounds[:-1] + self.offset

    def payloads(self) -> list[bytes]:
        data = self.data
        starts, ends = (self.bounds[:-1] + HEADER_BYTES).tolist(), (self.bounds[1:] - CRC_BYTES).tolist()
        return [data[start:end] for start, end in zip(starts, ends, strict=True)]


def scan(stream: Readable, name: str, compression: Compression = "none") -> Iterator[Block]:
    """Yield the records that precede any damage, then raise DamagedRecord.

    Memory holds one piece of the stream, or one record if that is longer.
    """
    return _blocks(decompressed(stream, compression), name, 0)


def scan_file(path: str, compression: Compression, offset: int = 0) -> Generator[Block, None, None]:
    """Scan a local file, from the record at this uncompressed offset."""
    try:
        with Path(path).open("rb", buffering=0) as file:
            sought = file.seek(offset) if offset and compression == "none" else 0
            yield from _blocks(_skip(decompressed(file, compression), offset - sought), path, offset)
    except OSError as error:
        kind = MissingFile if isinstance(error, FileNotFoundError) else UnreadableFile
        raise kind(f"cannot read {printable(path)}: {error.strerror}") from error


def _skip(pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
    for piece in pieces:
        if size < len(piece):
            yield piece[size:]
            break
        size -= len(piece)
    yield from pieces


def _blocks(pieces: Iterator[bytes], name: str, offset: int) -> Iterator[Block]:
    held: list[bytes] = []
    held_bytes, needed_bytes = 0, HEADER_BYTES
    try:
        for piece in pieces:
            held.append(piece)
            held_bytes += len(piece)
            if held_bytes < needed_bytes:
                continue
            data = b"".join(held)
            bounds = np.empty(len(data) // FRAME_BYTES + 1, np.int64)
            count, needed_bytes = _find_records(as_bytes(data), bounds)
            used = int(bounds[count])
            held, held_bytes = [data[used:]], len(data) - used
            if count:
                yield Block(data, bounds[: count + 1], offset)
            offset += used
            if needed_bytes < 0:
                raise DamagedRecord(name, offset, _describe(needed_bytes, data, offset))
    except BrokenStream as error:
        raise DamagedRecord(name, offset, str(error)) from error
    if held_bytes:
        part = "header" if held_bytes < HEADER_BYTES else "payload"
        raise DamagedRecord(name, offset, f"the file ends inside the record's {part}")


def _describe(status: int, data: bytes, offset: int) -> str:
    looks_like = _SIGNATURES.get(data[:2]) if status == _BAD_LENGTH and offset == 0 else None
    return _PROBLEMS[status] + (f"; the file looks compressed with {looks_like}" if looks_like else "")


@kernel
def _find_records(data: Bytes, bounds: Ints) -> tuple[int, int]:
    """Return (sound records, bytes that the next one needs). The size is negative for damage."""
    count = start = bounds[0] = 0
    while len(data) - start >= HEADER_BYTES:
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
