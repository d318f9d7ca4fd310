"""A whole Avro container file in each message: the schema, then any number of records in blocks."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import cramjam
import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.format import MAX_SCHEMA_BYTES, SKIP, Bodies
from headrace.decode.framing.unframed import ByteReader, Unframed, WriterKey
from headrace.errors import Fault, Reason
from headrace.messages import Messages
from headrace.text import byte_size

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


MAGIC = b"Obj\x01"

_SYNC_BYTES = 16
_MOST_RECORDS = 2**62


class _Container(NamedTuple):
    schema: bytes
    record_count: int
    records: bytes


def unframe_containers(unframed: Unframed, messages: Messages, config: TopicConfig) -> None:
    plans, counts = unframed.bodies.plans, unframed.bodies.record_counts
    contents: list[bytes] = []
    expanded_bytes = 0
    misframed = Fault(Reason.WRONG_FRAMING, "it does not start with Obj, as an Avro container does")
    for index, value in enumerate(messages.values):
        contents.append(b"")
        if value is None or plans[index] == SKIP:
            continue
        if len(value) >= len(MAGIC) and not value.startswith(MAGIC):
            unframed.reject(index, misframed)
            continue
        try:
            schema, counts[index], contents[index] = _open(value, config.limits)
            plans[index] = unframed.index_of(WriterKey("inline", schema))
        except Fault as fault:
            unframed.reject(index, fault.with_traceback(None))
        expanded_bytes += len(contents[index])
        if expanded_bytes >= config.limits.message_size:
            break
    unframed.bodies = Bodies.join(contents)
    unframed.bodies.plans, unframed.bodies.record_counts = plans[: len(contents)], counts[: len(contents)]


def _open(value: bytes, limits: Limits) -> _Container:
    cursor = ByteReader(value, "the container")
    cursor.take(len(MAGIC))
    schema, codec = _read_header(cursor)
    sync = cursor.take(_SYNC_BYTES)
    blocks, total_count, room = [], 0, int(limits.message_size)
    while not cursor.at_end:
        count, block = cursor.long(), cursor.sized()
        if cursor.take(_SYNC_BYTES) != sync or count < 0:
            raise Fault(Reason.MALFORMED, "a container block has a wrong sync marker or a negative count")
        try:
            content = codec(block, room)
        except DAMAGE as error:
            raise Fault(Reason.MALFORMED, f"a container block does not decompress: {error}") from None
        if content is None:
            limit = byte_size(limits.message_size)
            raise Fault(Reason.OVER_LIMIT, f"it decompresses to more than limits.message_size, {limit}")
        blocks.append(content)
        total_count += count
        room -= len(content)
    return _Container(schema, min(total_count, _MOST_RECORDS), b"".join(blocks))


def _read_header(cursor: ByteReader) -> tuple[bytes, Codec]:
    metadata = {}
    while count := cursor.long():
        if count < 0:
            cursor.long()  # The block's size in bytes.
        for _ in range(abs(count)):
            key = cursor.sized()
            metadata[key] = cursor.sized()
    schema, codec = metadata.get(b"avro.schema"), CODECS.get(metadata.get(b"avro.codec", b"null"))
    if schema is None or codec is None:
        raise Fault(Reason.MALFORMED, "the container's header lacks a schema, or has an unknown codec")
    if len(schema) > MAX_SCHEMA_BYTES:
        raise Fault(Reason.OVER_LIMIT, f"its schema is past the limit of {byte_size(MAX_SCHEMA_BYTES)}")
    return schema, codec
