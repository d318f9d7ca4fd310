"""Takes spans out of a buffer: as Python's `bytes`, or into another buffer."""

from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.memory import copy
from headrace.kernels.objects import Objects, new_objects, put_spans


def to_objects(heap: bytes, spans: Ints) -> Objects:
    """`spans` holds (start, length) pairs."""
    objects, cells = new_objects(len(spans))
    put_spans(cells, as_bytes(heap), spans)
    return objects


@kernel
def copy_spans(out: Bytes, places: Ints, heap: Bytes, spans: Ints) -> None:
    for item in range(len(spans)):
        copy(out, places[item], heap, spans[item, 0], spans[item, 1])
