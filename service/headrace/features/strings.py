"""Turns spans of a buffer into Python's `bytes`, which is the slowest step in giving a batch to NumPy."""

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.memory import copy

_SEPARATOR = 0xFF  # UTF-8 never holds it.
_SHORT_BYTES = 64


def to_objects(heap: bytes, spans: Ints) -> NDArray[np.object_]:
    """`spans` holds (start, length) pairs."""
    return np.fromiter(_by_splitting(heap, spans) or _by_slicing(heap, spans), object, len(spans))


def _by_splitting(heap: bytes, spans: Ints) -> list[bytes] | None:
    """Several times quicker for short values. None if they are long, or if one holds the separator."""
    sizes = spans[:, 1] + 1
    if not 0 < sizes.sum() <= _SHORT_BYTES * len(spans):
        return None
    ends = np.cumsum(sizes)
    joined = np.full(ends[-1] - 1, _SEPARATOR, np.uint8)
    copy_spans(joined, ends - sizes, as_bytes(heap), spans)
    values = joined.tobytes().split(bytes([_SEPARATOR]), len(spans))
    return values if len(values) == len(spans) else None


def _by_slicing(heap: bytes, spans: Ints) -> list[bytes]:
    # Two flat lists, since a list for each span would keep the garbage collector busy.
    starts, ends = spans[:, 0].tolist(), (spans[:, 0] + spans[:, 1]).tolist()
    return [heap[start:end] for start, end in zip(starts, ends, strict=True)]


@kernel
def copy_spans(out: Bytes, places: Ints, heap: Bytes, spans: Ints) -> None:
    for item in range(len(spans)):
        copy(out, places[item], heap, spans[item, 0], spans[item, 1])
