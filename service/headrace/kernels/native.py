"""Lets kernels call C functions, and read the memory that those point to. A pointer is an integer."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from headrace.kernels.jit import Bytes

NULL = 0
POINTER, INT64, INT32, VOID = cgutils.voidptr_t, ir.IntType(64), ir.IntType(32), ir.VoidType()

Function = Callable[[tuple[int, ...]], int]
"""It takes its arguments as one tuple."""


def c_function(
    name: str, result: Any, *parameters: Any, check: Callable[..., None] | None = None
) -> Function:
    """The name is looked up when a kernel is loaded, so no address is cached. `check` can emit a `raise`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)
        given = zip(cgutils.unpack_tuple(builder, args[0]), parameters, strict=True)
        value = builder.call(function, [builder.inttoptr(n, to) if to == POINTER else n for n, to in given])
        if result == VOID:
            return INT64(0)
        number = builder.ptrtoint(value, INT64) if result == POINTER else builder.sext(value, INT64)
        if check:
            check(context, builder, number, result)
        return number

    def typed(_: Any, arguments: Any) -> Any:
        return types.int64(types.UniTuple(types.int64, len(parameters))), generate

    function: Function = intrinsic(typed)
    return function


def _memory_at(_: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.return_type)(context, builder)
        data = builder.inttoptr(args[0], POINTER)
        populate_array(array, data=data, shape=[args[1]], strides=[INT64(1)], itemsize=1, meminfo=None)
        return array._getvalue()

    return types.uint8[::1](types.int64, types.int64), generate


def _address_of(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, INT64)

    return types.int64(array), generate


memory_at: Callable[[int, int], Bytes] = intrinsic(_memory_at)
"""memory_at(address, size): those bytes, as an array."""

address_of: Callable[[Any], int] = intrinsic(_address_of)
"""address_of(array): that of its first item."""
