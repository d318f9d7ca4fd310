"""A RecordReader's saved state: JSON, followed by its CRC-32."""

import zlib
from typing import Self

import msgspec

from headrace.config.service import Compression
from headrace.errors import HeadraceError

VERSION = 1

_CHECKSUM_BYTES = 4


class BadState(HeadraceError, ValueError):
    def __str__(self) -> str:
        return f"cannot restore this state: {self.args[0]}"


class Place(msgspec.Struct, frozen=True):
    """An open file, and the last record given from it. Reading that again shows the file is the same."""

    name: bytes
    last_offset: int | None
    last_crc: int | None


class Progress(msgspec.Struct, frozen=True):
    """How many names were taken from a list, and a checksum of those names."""

    taken: int
    names_crc: int


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION


class ReaderState(_Versioned, frozen=True):
    compression: Compression
    produced: int
    completed: int
    progress: Progress | None
    place: Place | None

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
            if version > VERSION:
                raise BadState(f"it has version {version} and this release reads {VERSION}; upgrade Headrace")
            return msgspec.json.decode(body, type=cls)
        except msgspec.DecodeError as error:
            raise BadState(f"it did not come from serialize_state() ({error})") from error


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")
