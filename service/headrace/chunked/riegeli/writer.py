"""Writes records to a Riegeli file, uncompressed."""

from typing import BinaryIO

from headrace.chunked.riegeli import layout
from headrace.chunked.riegeli.highway import highway_hash
from headrace.chunked.wire import varint

_GROUP_BYTES = 2**20


class RiegeliWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._group_begin = 0
        self._records: list[bytes] = []
        self._held_bytes = 0
        self._write_group(layout.SIGNATURE_GROUP, b"")

    def write(self, record: bytes) -> int:
        """Return the record's position, by which a reader finds it."""
        if self._held_bytes + len(record) > _GROUP_BYTES:
            self.flush()
        self._records.append(record)
        self._held_bytes += len(record)
        return self._group_begin + len(self._records) - 1

    def flush(self) -> None:
        if not self._records:
            return
        sizes = b"".join(varint(len(record)) for record in self._records)
        data = b"".join([bytes([layout.UNCOMPRESSED]), varint(len(sizes)), sizes, *self._records])
        self._write_group(layout.RECORDS_GROUP, data)
        self._records, self._held_bytes = [], 0

    def _write_group(self, kind: int, data: bytes) -> None:
        """Uncompressed, a group has more bytes than records, so it never needs padding."""
        header = layout.GroupHeader(len(data), highway_hash(data), kind, len(self._records), self._held_bytes)
        begin, end = self._group_begin, header.end(self._group_begin)
        unwritten = memoryview(header.pack() + data)
        for start, size, is_block_header in layout.runs(begin, end):
            if is_block_header:
                self._file.write(layout.block_header(start, begin, end))
            else:
                self._file.write(unwritten[:size])
                unwritten = unwritten[size:]
        self._group_begin = end
