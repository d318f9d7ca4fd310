"""A TFRecord file is compressed whole, as one gzip or zlib stream."""

from collections.abc import Iterator
from typing import Protocol

from isal import isal_zlib

from headrace.config.service import Compression
from headrace.errors import ConfigError

SUFFIXES: dict[Compression, str] = {"none": ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zz"}
TENSORFLOW_NAMES: dict[Compression, str] = {"none": "", "gzip": "GZIP", "zlib": "ZLIB"}
PIECE_BYTES = 256 * 1024

_GZIP_WRAPPER = 16
_WINDOW_BITS = {"gzip": isal_zlib.MAX_WBITS + _GZIP_WRAPPER, "zlib": isal_zlib.MAX_WBITS}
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


def decompressed(stream: Readable, compression: Compression) -> Iterator[bytes]:
    """A stream's contents in pieces of at most PIECE_BYTES, however far it expands."""
    if compression == "none":
        while piece := stream.read(PIECE_BYTES):
            yield piece
        return
    try:
        yield from _inflate(stream, compression)
    except isal_zlib.error as error:  # type: ignore[misc]  # The stubs call the class an instance.
        raise BrokenStream(f"the data is not valid {compression} ({error})") from error


def _inflate(stream: Readable, compression: Compression) -> Iterator[bytes]:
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
