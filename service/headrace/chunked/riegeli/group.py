"""Turns the data of one group into its records."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import cramjam
import numpy as np

from headrace.chunked.riegeli import layout
from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.varint import MAX_VARINT_BYTES, read_varint
from headrace.text import byte_size

MAX_DECODED_BYTES = 4 * 2**30

_DECOMPRESSORS: dict[int, Callable[[Any, Any], int]] = {
    ord("b"): cramjam.brotli.decompress_into,
    ord("z"): cramjam.zstd.decompress_into,
    ord("s"): cramjam.snappy.decompress_raw_into,
}


class BadGroup(Exception):
    """Ends a sentence that starts with the group's place in the file."""


def decode_records(header: layout.GroupHeader, data: memoryview) -> list[memoryview]:
    if header.kind != layout.RECORDS_GROUP:
        transposed = header.kind == layout.TRANSPOSED_GROUP
        raise BadGroup("is transposed, which is not supported" if transposed else "is of an unknown type")
    if header.decoded_size > MAX_DECODED_BYTES:
        raise BadGroup(f"is larger than the limit of {byte_size(MAX_DECODED_BYTES)}")
    (stored_sizes_bytes,), sections = _take_varints(data[1:], 1)
    sizes_section = _decompress(
        data[0], sections[:stored_sizes_bytes], header.record_count * MAX_VARINT_BYTES
    )
    sizes, surplus = _take_varints(sizes_section, header.record_count)
    values = _decompress(data[0], sections[stored_sizes_bytes:], header.decoded_size)
    if surplus or not sum(sizes) == len(values) == header.decoded_size:
        raise BadGroup("has records whose sizes do not add up")
    return [values[start:end] for start, end in pairwise(np.cumsum([0, *sizes]))]


def _decompress(compression: int, section: memoryview, max_size: int) -> memoryview:
    if compression == layout.UNCOMPRESSED:
        return section
    if compression not in _DECOMPRESSORS:
        raise BadGroup(f"has the unknown compression {compression:#04x}")
    (size,), stream = _take_varints(section, 1)
    if size > max_size:
        raise BadGroup("has a section that is larger than its header allows")
    decompressed = np.empty(size, np.uint8)  # Takes memory only as it is filled.
    try:
        if not size or _DECOMPRESSORS[compression](stream, decompressed) == size:
            return decompressed.data
    except cramjam.DecompressionError as error:
        raise BadGroup(f"does not decompress: {error}") from None
    raise BadGroup("decompresses to less than it says")


def _take_varints(data: memoryview, count: int) -> tuple[list[int], memoryview]:
    """Some sizes from the start of the data, and what follows them."""
    if count <= len(data):
        sizes = np.empty(count, np.int64)
        if (end := _read_sizes(as_bytes(data), sizes)) >= 0:
            return sizes.tolist(), data[end:]
    raise BadGroup("has a size that cannot be read")


@kernel
def _read_sizes(data: Bytes, sizes: Ints) -> int:
    """Return the next position, which is negative on failure."""
    pos = 0
    for index in range(len(sizes)):
        size, pos = read_varint(data, pos, len(data))
        if pos < 0 or size < 0:
            return -1
        sizes[index] = size
    return pos
