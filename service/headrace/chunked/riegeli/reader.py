"""Reads records from a Riegeli file by position, checking every hash on the way."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from headrace.chunked.riegeli import layout
from headrace.chunked.riegeli.group import BadGroup, decode_records
from headrace.chunked.riegeli.highway import highway_hash
from headrace.errors import DamagedFile

_SIGNATURE = bytes.fromhex(
    "83af70d10d884a3f 0000000000000000 4000000000000000 91bac23c9287e1a9"
    "0000000000000000 e19f13c0e9b1c372 7300000000000000 0000000000000000"
)

# Merging follows paths, so it may go back and forth between groups.
_KEPT_BYTES = 32 * 2**20


class _Group(NamedTuple):
    begin: int
    header: layout.GroupHeader


class RecordReader:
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
            self._require(begin, layout.advance(begin, layout.GROUP_HEADER_BYTES))
            header = layout.GroupHeader.unpack(self._content(begin, layout.GROUP_HEADER_BYTES))
            if header is None:
                raise self._damaged(begin, "has a header that fails its hash")
            self._require(begin, header.end(begin))
            yield _Group(begin, header)
            begin = header.end(begin)

    def _require(self, begin: int, end: int) -> None:
        if end > self._size:
            raise DamagedFile(
                f"{self._name} is cut short: it ends at byte {self._size:,}, in the group at byte {begin:,}"
            )

    def _records(self, group: _Group) -> list[memoryview]:
        if group not in self._decoded:
            if self._decoded_bytes > _KEPT_BYTES:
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
            return decode_records(header, data)
        except BadGroup as problem:
            raise DamagedFile(f"{self._name} cannot be read: the group at byte {begin:,} {problem}") from None

    def _content(self, begin: int, size: int, group_end: int | None = None) -> bytearray:
        """A group's first bytes, without block headers. Those are checked if the group's end is known."""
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
