"""The Kafka header that marks a message as one piece of a larger value. docs/chunked.md specifies it."""

import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from headrace.errors import Fault, Reason

HEADER = "headrace-chunk"
VERSION = 1
GROUP_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")

_FINGERPRINT_BYTES = 8
_NUMBER = r"(\d{1,18})"
_VERSION_FIELD = re.compile(rf"v={_NUMBER}\b".encode())
_FIELDS = re.compile(
    rf"v={VERSION} id=({GROUP_ID.pattern}) piece={_NUMBER} pieces={_NUMBER} size={_NUMBER} manifest={_NUMBER}"
    r" crc32=([0-9a-f]{8})".encode()
)


@dataclass(frozen=True)
class Group:
    """The header fields that all pieces of one value share. Its body is the pieces' values, in order."""

    id: str
    piece_count: int
    body_size: int
    manifest_size: int
    crc32: int

    @classmethod
    def of(cls, group_id: str, body: Sequence[bytes], manifest_size: int, piece_size: int) -> Self:
        crc32 = 0
        for part in body:
            crc32 = zlib.crc32(part, crc32)
        size = sum(map(len, body))
        return cls(group_id, max(1, -(-size // piece_size)), size, manifest_size, crc32)

    @property
    def fingerprint(self) -> str:
        """A hash of every field, so that another value under a used id is not mistaken for a repeat."""
        return hashlib.blake2b(self.header(0), digest_size=_FINGERPRINT_BYTES).hexdigest()

    def header(self, index: int) -> bytes:
        return (
            f"v={VERSION} id={self.id} piece={index} pieces={self.piece_count} size={self.body_size}"
            f" manifest={self.manifest_size} crc32={self.crc32:08x}"
        ).encode()

    def join(self, pieces: Iterable[bytes]) -> bytes:
        body = b"".join(pieces)
        if len(body) != self.body_size:
            detail = f"the pieces of group {self.id} hold {len(body):,} bytes, not {self.body_size:,}"
            raise Fault(Reason.MALFORMED, detail)
        if zlib.crc32(body) != self.crc32:
            raise Fault(Reason.MALFORMED, f"the pieces of group {self.id} fail their checksum")
        return body


def parse_header(header: bytes) -> tuple[Group, int]:
    """Return a piece's group and its index in that group. Raises a Fault."""
    if (version := _VERSION_FIELD.match(header)) and int(version[1]) > VERSION:
        detail = f"the {HEADER} header has version {int(version[1])}, which needs a newer Headrace"
        raise Fault(Reason.WRONG_FRAMING, detail)
    if not (fields := _FIELDS.fullmatch(header)):
        raise Fault(Reason.MALFORMED, f"the {HEADER} header cannot be read")
    group_id, *numbers, crc32 = fields.groups()
    index, piece_count, body_size, manifest_size = map(int, numbers)
    if index >= piece_count or manifest_size > body_size:
        raise Fault(Reason.MALFORMED, f"the numbers in the {HEADER} header contradict each other")
    return Group(group_id.decode(), piece_count, body_size, manifest_size, int(crc32, 16)), index


def cut(body: Iterable[bytes], piece_size: int) -> Iterator[bytes]:
    """Cut the joined parts of a body into pieces of `piece_size` bytes. The last may be shorter."""
    piece = bytearray()
    for part in body:
        rest = memoryview(part)
        while len(rest) > (room := piece_size - len(piece)):
            yield bytes(piece + rest[:room])
            piece, rest = bytearray(), rest[room:]
        piece += rest
    yield bytes(piece)
