"""Where things are in a Riegeli file: groups, and the block headers that interrupt them every 64 KiB."""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

from headrace.chunked.riegeli.highway import highway_hash

BLOCK_BYTES = 2**16
BLOCK_HEADER_BYTES = 24
GROUP_HEADER_BYTES = 40

SIGNATURE_GROUP = ord("s")
RECORDS_GROUP = ord("r")
TRANSPOSED_GROUP = ord("t")
UNCOMPRESSED = 0

_HASH = struct.Struct("<Q")
_BLOCK_FIELDS = struct.Struct("<QQ")
_GROUP_FIELDS = struct.Struct("<QQQQ")
_KIND_BITS = 8


def _hashed(fields: bytes) -> bytes:
    return _HASH.pack(highway_hash(fields)) + fields


class GroupHeader(NamedTuple):
    data_size: int
    data_hash: int
    kind: int
    record_count: int
    decoded_size: int

    def pack(self) -> bytes:
        kind_and_count = self.record_count << _KIND_BITS | self.kind
        return _hashed(_GROUP_FIELDS.pack(self.data_size, self.data_hash, kind_and_count, self.decoded_size))

    @classmethod
    def unpack(cls, packed: bytes | bytearray) -> Self | None:
        """None if the header fails its hash."""
        data_size, data_hash, kind_and_count, decoded_size = _GROUP_FIELDS.unpack_from(packed, _HASH.size)
        record_count, kind = divmod(kind_and_count, 1 << _KIND_BITS)
        header = cls(data_size, data_hash, kind, record_count, decoded_size)
        return header if header.pack() == packed else None

    def end(self, begin: int) -> int:
        """Where the next group begins. Padding gives each record a position of its own."""
        last_record = begin + self.record_count
        if 0 < last_record % BLOCK_BYTES <= BLOCK_HEADER_BYTES:
            last_record += BLOCK_HEADER_BYTES + 1 - last_record % BLOCK_BYTES
        return max(advance(begin, GROUP_HEADER_BYTES + self.data_size), last_record)


def block_header(at: int, group_begin: int, group_end: int) -> bytes:
    return _hashed(_BLOCK_FIELDS.pack(at - group_begin, group_end - at))


def advance(position: int, size: int) -> int:
    """The position after `size` more bytes of content, with the block headers among them."""
    usable = BLOCK_BYTES - BLOCK_HEADER_BYTES
    interruptions = (size + (position + usable - 1) % BLOCK_BYTES) // usable
    return position + size + interruptions * BLOCK_HEADER_BYTES


def runs(position: int, end: int) -> Iterator[tuple[int, int, bool]]:
    """Cut the file up to `end` into block headers and content. Yield (start, size, is a block header)."""
    while position < end:
        is_header = position % BLOCK_BYTES == 0
        size = BLOCK_HEADER_BYTES if is_header else min(end - position, -position % BLOCK_BYTES)
        yield position, size, is_header
        position += size
