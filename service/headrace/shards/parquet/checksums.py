"""Checksums for every byte of a Parquet shard, which can be checked for just the part that is read.

Parquet's own leave out the page headers and the footer, and a damaged footer can make pyarrow abort the
process. These lie just before the footer, where other readers never look:

    the row groups | a CRC-32 for each block of them | a CRC-32 of those and of the footer | the footer
"""

import os
from typing import BinaryIO

from isal import isal_zlib

BLOCK_BYTES = 64 * 1024

_CRC_BYTES = 4
_LENGTH, _END_BYTES = slice(-8, -4), 8  # A file ends with its metadata's length and "PAR1".


class Checksummer:
    """Follows the bytes of a file as they are written."""

    def __init__(self) -> None:
        self._table = bytearray()
        self._crc = self._block_bytes = 0

    def add(self, data: memoryview) -> None:
        rest = data
        while rest:
            piece, rest = rest[: BLOCK_BYTES - self._block_bytes], rest[BLOCK_BYTES - self._block_bytes :]
            self._crc, self._block_bytes = isal_zlib.crc32(piece, self._crc), self._block_bytes + len(piece)
            if self._block_bytes == BLOCK_BYTES:
                self._end_block()

    def finish(self, footer: bytes) -> bytes:
        """Return the checksums, followed by the footer."""
        if self._block_bytes:
            self._end_block()
        return b"".join([self._table, _crc(self._table + footer), footer])

    def _end_block(self) -> None:
        self._table += self._crc.to_bytes(_CRC_BYTES, "little")
        self._crc = self._block_bytes = 0


class CheckedFile:
    """Gives only bytes that match their checksums, and raises ValueError for others."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)
        tail = self._unchecked(max(0, self.size - BLOCK_BYTES), self.size)
        end_bytes = footer_bytes(tail)
        table_end = self.size - end_bytes - _CRC_BYTES
        if table_end <= 0:
            raise ValueError("its footer fails its checksum")
        table_bytes = _CRC_BYTES * -(-table_end // (BLOCK_BYTES + _CRC_BYTES))
        self._body_bytes = table_end - table_bytes
        if len(tail) < self.size - self._body_bytes:
            tail = self._unchecked(max(0, self._body_bytes), self.size)
        tail = tail[self._body_bytes - self.size :]
        self._table, self.footer = tail[:table_bytes], tail[-end_bytes:]
        if _crc(self._table + self.footer) != tail[table_bytes:-end_bytes]:
            raise ValueError("its footer fails its checksum")

    def read(self, start: int, stop: int) -> memoryview:
        first = start - start % BLOCK_BYTES
        blocks = memoryview(self._unchecked(first, min(stop + -stop % BLOCK_BYTES, self._body_bytes)))
        for at in range(first, stop, BLOCK_BYTES):
            entry = at // BLOCK_BYTES * _CRC_BYTES
            if _crc(blocks[at - first :][:BLOCK_BYTES]) != self._table[entry : entry + _CRC_BYTES]:
                raise ValueError(f"the block at byte {at:,} fails its checksum")
        return blocks[start - first : stop - first]

    def _unchecked(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)


def footer_bytes(tail: bytes) -> int:
    return int.from_bytes(tail[_LENGTH], "little") + _END_BYTES


def _crc(data: bytes | bytearray | memoryview) -> bytes:
    return isal_zlib.crc32(data).to_bytes(_CRC_BYTES, "little")
