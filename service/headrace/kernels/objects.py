"""Lets a kernel that holds the GIL read and make Python objects, through CPython's public C API.

An object is passed as its `id`, and the caller keeps it alive. A call that fails raises Python's exception.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.kernels.jit import Bytes, Ints, gil_kernel, helper

Objects = NDArray[np.object_]

NULL = 0

_POINTER, _SIZE, _INT, _NOTHING = cgutils.voidptr_t, ir.IntType(64), ir.IntType(32), ir.VoidType()


def _c_function(name: str, result: Any, *parameters: Any) -> Any:
    """It takes a tuple of integers and gives an integer. NULL or -1 is a failure, if an exception is set."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)
        given = zip(cgutils.unpack_tuple(builder, args[0]), parameters, strict=True)
        value = builder.call(function, [builder.inttoptr(n, to) if to == _POINTER else n for n, to in given])
        if result == _NOTHING:
            return _SIZE(0)
        number = builder.ptrtoint(value, _SIZE) if result == _POINTER else builder.sext(value, _SIZE)
        may_have_failed = builder.icmp_signed("==", number, _SIZE(0 if result == _POINTER else -1))
        with cgutils.if_unlikely(builder, may_have_failed):
            error = context.get_python_api(builder).err_occurred()
            with builder.if_then(cgutils.is_not_null(builder, error)):
                context.call_conv.return_exc(builder)
        return number

    return intrinsic(
        lambda _, arguments: (types.int64(types.UniTuple(types.int64, len(parameters))), generate)
    )


_Function = Callable[[tuple[int, ...]], int]

# These two give a new reference, for the caller to release or to put in an array.
call: _Function = _c_function("PyObject_CallOneArg", _POINTER, _POINTER, _POINTER)
_new_bytes: _Function = _c_function("PyBytes_FromStringAndSize", _POINTER, _POINTER, _SIZE)

release: _Function = _c_function("Py_DecRef", _NOTHING, _POINTER)
list_item: _Function = _c_function("PyList_GetItem", _POINTER, _POINTER, _SIZE)
tuple_item: _Function = _c_function("PyTuple_GetItem", _POINTER, _POINTER, _SIZE)
append: _Function = _c_function("PyList_Append", _INT, _POINTER, _POINTER)
length: _Function = _c_function("PyObject_Size", _SIZE, _POINTER)
as_integer: _Function = _c_function("PyLong_AsLongLong", _SIZE, _POINTER)
compare_text: _Function = _c_function("PyUnicode_Compare", _INT, _POINTER, _POINTER)


def new_objects(count: int) -> tuple[Objects, Ints]:
    """An array of None, and its cells for a kernel to `put` objects in."""
    objects = np.empty(count, object)
    return objects, np.frombuffer(objects.data.cast("B"), np.int64) if count else np.empty(0, np.int64)


@helper
def put(cells: Ints, index: int, new_reference: int) -> None:
    replaced, cells[index] = cells[index], new_reference
    release((replaced,))


def lengths_of(values: list[Any]) -> Ints:
    lengths = np.empty(len(values), np.int64)
    _measure(id(values), lengths)
    return lengths


@gil_kernel
def _measure(values: int, lengths: Ints) -> None:
    for index in range(len(lengths)):
        lengths[index] = length((list_item((values, index)),))


@gil_kernel
def put_spans(cells: Ints, heap: Bytes, spans: Ints) -> None:
    """Make `bytes` of each (start, length) pair."""
    for index in range(len(spans)):
        value = heap[spans[index, 0] : spans[index, 0] + spans[index, 1]]
        put(cells, index, _new_bytes((np.int64(value.ctypes.data), len(value))))  # type: ignore[arg-type]
