"""A TFRecord file is compressed whole, as one gzip or zlib stream.

In a merged file each piece starts a deflate block that refers to nothing before it, and so inflates alone.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO, Literal, Protocol

from isal import isal_zlib

from headrace.config.service import Compression
from headrace.errors import ConfigError

StreamCompression = Compression | Literal["deflate"]

SUFFIXES: dict[Compression, str] = {"none": ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zz"}
TENSORFLOW_NAMES: dict[Compression, str] = {"none": "", "gzip": "GZIP", "zlib": "ZLIB"}
PIECE_BYTES = 256 * 1024

_GZIP_WRAPPER = 16
_WINDOW_BITS = {"gzip": isal_zlib.MAX_WBITS + _GZIP_WRAPPER, "zlib": isal_zlib.MAX_WBITS}
_WINDOW_BITS["deflate"] = -isal_zlib.MAX_WBITS
_EMPTY_LAST_BLOCK = b"\x03\x00"
_SPAN_READ_BYTES = 2 * 2**20
_COMPRESSED_PIECE_BYTES = 64 * 1024


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class BrokenStream(Exception):
    """Compressed data that cannot be read further. The scanner adds the file and the offset."""


def named_compression(compression_type: str | None) -> Compression:
    """The compression that TensorFlow calls by this name. The config's names are accepted too."""
    for compression, name in TENSORFLOW_NAMES.items():
        if str(compression_type).lower() in (compression, name.lower()):
            return compression
    raise ConfigError(f'compression_type must be "", "GZIP" or "ZLIB", not {compression_type!r}')


def piece_stream(file: BinaryIO, span: range, compression: Compression) -> tuple[Readable, StreamCompression]:
    """These bytes of a merged file as a stream of their own, and its compression."""
    if compression == "none":
        return _Span(file, span, b""), "none"
    return _Span(file, span, _EMPTY_LAST_BLOCK), "deflate"


class _Span:
    def __init__(self, file: BinaryIO, span: range, ending: bytes) -> None:
        self._file, self._unread, self._ending, self._buffer = file, span, ending, io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if (data := self._buffer.read(size)) or not self._unread:
            return data
        wanted, self._unread = self._unread[:_SPAN_READ_BYTES], self._unread[_SPAN_READ_BYTES:]
        self._file.seek(wanted.start)
        self._buffer = io.BytesIO(self._file.read(len(wanted)) + (b"" if self._unread else self._ending))
        return self._buffer.read(size)


def decompressed(stream: Readable, compression: StreamCompression) -> Iterator[bytes]:
    """A stream's contents in pieces of at most PIECE_BYTES, however far it expands."""
    if compression == "none":
        while piece := stream.read(PIECE_BYTES):
            yield piece
        return
    try:
        yield from _inflate(stream, compression)
    except isal_zlib.error as error:  # type: ignore[misc]  # The stubs call the class an instance.
        raise BrokenStream(f"the data is not valid {compression} ({error})") from error


def _inflate(stream: Readable, compression: StreamCompression) -> Iterator[bytes]:
    pending = b""
    while pending := pending or stream.read(_COMPRESSED_PIECE_BYTES):  # Streams may follow one another.
        inflater = isal_zlib.decompressobj(_WINDOW_BITS[compression])
        while not inflater.eof:
            pending = pending or stream.read(_COMPRESSED_PIECE_BYTES)
            if piece := inflater.decompress(pending, PIECE_BYTES):
                yield piece
            elif not pending and not inflater.eof:
                raise BrokenStream(f"the {compression} stream is cut short")
            pending = inflater.unconsumed_tail
        pending = inflater.unused_data
