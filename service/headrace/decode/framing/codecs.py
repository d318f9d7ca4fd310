"""The codecs of an Avro container. Each stops at a limit, however well its input compresses."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from typing import Any

import cramjam
import numpy as np

_CRC_BYTES = 4
_XZ_MEMORY_BYTES = 2**28

Codec = Callable[[bytes, int], bytes | None]
"""Takes a block and the most bytes to give, and returns None if there are more. Raises one of DAMAGE."""

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, cramjam.DecompressionError)


def _streamed(decompressor: Callable[[], Any]) -> Codec:
    def decompress(block: bytes, most: int) -> bytes | None:
        stream = decompressor()
        content: bytes = stream.decompress(block, most + 1)
        if len(content) <= most and not stream.eof:
            raise EOFError("the stream is cut short")
        return content if len(content) <= most else None

    return decompress


def _snappy(block: bytes, most: int) -> bytes | None:
    compressed, crc = block[:-_CRC_BYTES], block[-_CRC_BYTES:]
    if cramjam.snappy.decompress_raw_len(compressed) > most:
        return None
    content = bytes(cramjam.snappy.decompress_raw(compressed))
    if zlib.crc32(content) != int.from_bytes(crc):
        raise OSError("the checksum is wrong")
    return content


def _zstandard(block: bytes, most: int) -> bytes | None:
    room = np.empty(most, np.uint8)  # Pages that are never written cost nothing.
    try:
        return room[: cramjam.zstd.decompress_into(block, room.data)].tobytes()
    except cramjam.DecompressionError as error:
        if "whole buffer" in str(error):
            return None
        raise


CODECS: dict[bytes, Codec] = {
    b"null": lambda block, most: block if len(block) <= most else None,
    b"deflate": _streamed(lambda: zlib.decompressobj(-zlib.MAX_WBITS)),
    b"bzip2": _streamed(bz2.BZ2Decompressor),
    b"xz": _streamed(lambda: lzma.LZMADecompressor(memlimit=_XZ_MEMORY_BYTES)),
    b"snappy": _snappy,
    b"zstandard": _zstandard,
}
