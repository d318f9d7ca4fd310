"""Lets a kernel that holds the GIL read and make Python objects, through CPython's public C API.

An object is passed as its `id`, and the caller keeps it alive. A call that fails raises Python's exception.
"""

from functools import partial
from typing import Any

import numpy as np
from numba.core import cgutils
from numpy.typing import NDArray

from headrace.kernels.jit import Bytes, Ints, gil_kernel, helper
from headrace.kernels.native import INT32, INT64, NULL, POINTER, VOID, address_of, c_function

Objects = NDArray[np.object_]


def _raise_if_failed(context: Any, builder: Any, number: Any, result: Any) -> None:
    with cgutils.if_unlikely(
        builder, builder.icmp_signed("==", number, INT64(NULL if result == POINTER else -1))
    ):
        context.call_conv.return_exc(builder)


_function = partial(c_function, check=_raise_if_failed)

# These give a new reference, for the caller to release or to put in an array.
new_bytes = _function("PyBytes_FromStringAndSize", POINTER, POINTER, INT64)
new_text = _function("PyUnicode_DecodeUTF8", POINTER, POINTER, INT64, POINTER)
new_list = _function("PyList_New", POINTER, INT64)
new_tuple = _function("PyTuple_New", POINTER, INT64)

retain = _function("Py_IncRef", VOID, POINTER)
release = _function("Py_DecRef", VOID, POINTER)
bytes_address = _function("PyBytes_AsString", POINTER, POINTER)
put_in_tuple = _function("PyTuple_SetItem", INT32, POINTER, INT64, POINTER)
_append = _function("PyList_Append", INT32, POINTER, POINTER)
_list_item = _function("PyList_GetItem", POINTER, POINTER, INT64)
_length = _function("PyObject_Size", INT64, POINTER)


def new_objects(count: int) -> tuple[Objects, Ints]:
    """An array of None, and its cells for a kernel to `put` objects in."""
    objects = np.empty(count, object)
    return objects, np.frombuffer(objects.data.cast("B"), np.int64) if count else np.empty(0, np.int64)


@helper
def put(cells: Ints, index: int, new_reference: int) -> None:
    replaced, cells[index] = cells[index], new_reference
    release((replaced,))


@helper
def append(items: int, new_reference: int) -> None:
    _append((items, new_reference))
    release((new_reference,))


def lengths_of(values: list[Any]) -> Ints:
    lengths = np.empty(len(values), np.int64)
    _measure(id(values), lengths)
    return lengths


@gil_kernel
def _measure(values: int, lengths: Ints) -> None:
    for index in range(len(lengths)):
        lengths[index] = _length((_list_item((values, index)),))


@gil_kernel
def put_spans(cells: Ints, heap: Bytes, spans: Ints) -> None:
    """Make `bytes` of each (start, length) pair."""
    for index in range(len(spans)):
        value = heap[spans[index, 0] : spans[index, 0] + spans[index, 1]]
        put(cells, index, new_bytes((address_of(value), len(value))))
