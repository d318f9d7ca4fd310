"""Reads records from a Riegeli file by position, checking every hash on the way."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import cramjam
import numpy as np

from headrace.chunked.riegeli import layout
from headrace.chunked.riegeli.highway import highway_hash
from headrace.errors import DamagedFile
from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.varint import MAX_VARINT_BYTES, read_varint
from headrace.text import byte_size

_SIGNATURE = bytes.fromhex(
    "83af70d10d884a3f 0000000000000000 4000000000000000 91bac23c9287e1a9"
    "0000000000000000 e19f13c0e9b1c372 7300000000000000 0000000000000000"
)

# Merging follows paths, so it may go back and forth between groups.
_CACHE_BYTES = 32 * 2**20

_MAX_DECODED_BYTES = 4 * 2**30

_DECOMPRESSORS: dict[int, Callable[[Any, Any], int]] = {
    ord("b"): cramjam.brotli.decompress_into,
    ord("z"): cramjam.zstd.decompress_into,
    ord("s"): cramjam.snappy.decompress_raw_into,
}


class _Group(NamedTuple):
    begin: int
    header: layout.GroupHeader


class RiegeliReader:
    """Opening reads only the groups' headers. A group's data is read when one of its records is asked for."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._size = file.seek(0, os.SEEK_END)
        self._check_signature()
        self._groups = [group for group in self._scan() if group.header.record_count]
        self._decoded: dict[_Group, list[memoryview]] = {}
        self._decoded_bytes = 0

    def __len__(self) -> int:
        return sum(group.header.record_count for group in self._groups)

    def last(self) -> memoryview:
        if not self._groups:
            raise DamagedFile(f"{self._name} is cut short: it has no records")
        return self._records(self._groups[-1])[-1]

    def at(self, position: int) -> memoryview:
        if following := bisect_right(self._groups, position, key=lambda group: group.begin):
            group = self._groups[following - 1]
            if position - group.begin < group.header.record_count:
                return self._records(group)[position - group.begin]
        raise DamagedFile(f"{self._name} has no record at position {position:,}")

    def _check_signature(self) -> None:
        self._file.seek(0)
        if not _SIGNATURE.startswith(self._file.read(len(_SIGNATURE))):
            raise DamagedFile(f"{self._name} is not a chunked protobuf: it lacks the Riegeli signature")

    def _scan(self) -> Iterator[_Group]:
        begin = 0
        while begin < self._size:
            self._check_not_truncated(begin, layout.advance(begin, layout.GROUP_HEADER_BYTES))
            header = layout.GroupHeader.unpack(self._content(begin, layout.GROUP_HEADER_BYTES))
            if header is None:
                raise self._damaged(begin, "has a header that fails its hash")
            self._check_not_truncated(begin, header.end(begin))
            yield _Group(begin, header)
            begin = header.end(begin)

    def _check_not_truncated(self, begin: int, end: int) -> None:
        if end > self._size:
            raise DamagedFile(
                f"{self._name} is cut short: it ends at byte {self._size:,}, in the group at byte {begin:,}"
            )

    def _records(self, group: _Group) -> list[memoryview]:
        if group not in self._decoded:
            if self._decoded_bytes > _CACHE_BYTES:
                self._decoded, self._decoded_bytes = {}, 0
            self._decoded[group] = self._decode(group)
            self._decoded_bytes += group.header.decoded_size
        return self._decoded[group]

    def _decode(self, group: _Group) -> list[memoryview]:
        begin, header = group
        content = self._content(begin, layout.GROUP_HEADER_BYTES + header.data_size, header.end(begin))
        data = memoryview(content)[layout.GROUP_HEADER_BYTES :]
        if highway_hash(data) != header.data_hash:
            raise self._damaged(begin, "fails its hash")
        try:
            return _decode_records(header, data)
        except _BadGroup as problem:
            raise DamagedFile(f"{self._name} cannot be read: the group at byte {begin:,} {problem}") from None

    def _content(self, begin: int, size: int, group_end: int | None = None) -> bytearray:
        """Read a group's first bytes without the block headers, which are checked if `group_end` is given."""
        content = bytearray()
        self._file.seek(begin)
        for start, run_size, is_block_header in layout.runs(begin, layout.advance(begin, size)):
            run = self._file.read(run_size)
            if not is_block_header:
                content += run
            elif group_end is not None and run != layout.block_header(start, begin, group_end):
                raise self._damaged(begin, f"has a wrong block header at byte {start:,}")
        return content

    def _damaged(self, begin: int, problem: str) -> DamagedFile:
        return DamagedFile(f"{self._name} is damaged: the group at byte {begin:,} {problem}")


class _BadGroup(Exception):
    """A group that cannot be decoded. Its text completes the sentence "the group at byte N ..."."""


def _decode_records(header: layout.GroupHeader, data: memoryview) -> list[memoryview]:
    if header.kind != layout.RECORDS_GROUP:
        transposed = header.kind == layout.TRANSPOSED_GROUP
        raise _BadGroup("is transposed, which is not supported" if transposed else "is of an unknown type")
    if header.decoded_size > _MAX_DECODED_BYTES:
        raise _BadGroup(f"is larger than the limit of {byte_size(_MAX_DECODED_BYTES)}")
    (stored_sizes_bytes,), sections = _take_varints(data[1:], 1)
    sizes_section = _decompress(
        data[0], sections[:stored_sizes_bytes], header.record_count * MAX_VARINT_BYTES
    )
    sizes, surplus = _take_varints(sizes_section, header.record_count)
    values = _decompress(data[0], sections[stored_sizes_bytes:], header.decoded_size)
    if surplus or not sum(sizes) == len(values) == header.decoded_size:
        raise _BadGroup("has records whose sizes do not add up")
    return [values[start:end] for start, end in pairwise(np.cumsum([0, *sizes]))]


def _decompress(compression: int, section: memoryview, max_size: int) -> memoryview:
    if compression == layout.UNCOMPRESSED:
        return section
    if compression not in _DECOMPRESSORS:
        raise _BadGroup(f"has the unknown compression {compression:#04x}")
    (size,), stream = _take_varints(section, 1)
    if size > max_size:
        raise _BadGroup("has a section that is larger than its header allows")
    decompressed = np.empty(size, np.uint8)  # Takes memory only as it is filled.
    try:
        if not size or _DECOMPRESSORS[compression](stream, decompressed) == size:
            return decompressed.data
    except cramjam.DecompressionError as error:
        raise _BadGroup(f"does not decompress: {error}") from None
    raise _BadGroup("decompresses to less than it says")


def _take_varints(data: memoryview, count: int) -> tuple[list[int], memoryview]:
    """Return `count` varints from the start of the data, and the data that follows them."""
    if count <= len(data):
        sizes = np.empty(count, np.int64)
        if (end := _read_sizes(as_bytes(data), sizes)) >= 0:
            return sizes.tolist(), data[end:]
    raise _BadGroup("has a size that cannot be read")


@kernel
def _read_sizes(data: Bytes, sizes: Ints) -> int:
    """Return the next position, which is negative on failure."""
    pos = 0
    for index in range(len(sizes)):
        size, pos = read_varint(data, pos, len(data))
        if pos < 0 or size < 0:
            return -1
        sizes[index] = size
    return pos
