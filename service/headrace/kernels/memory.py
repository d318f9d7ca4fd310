"""Unaligned, little-endian access to byte arrays, for kernels.

Callers check their own bounds. Under NUMBA_BOUNDSCHECK=1 every access is checked here too.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic


def _address(context: Any, builder: Any, array_type: Any, array: Any, at: Any, size: Any) -> Any:
    view = context.make_array(array_type)(context, builder, array)
    if config.BOUNDSCHECK:
        one_past_end = builder.add(view.nitems, at.type(1))
        for edge in (at, size, builder.add(at, size)):
            cgutils.do_boundscheck(context, builder, edge, one_past_end)
    return builder.gep(view.data, [at])


def _number_address(context: Any, builder: Any, array_type: Any, array: Any, at: Any, number: Any) -> Any:
    address = _address(context, builder, array_type, array, at, at.type(number.bitwidth // 8))
    return builder.bitcast(address, context.get_value_type(number).as_pointer())


def _load(_: Any, data: Any, at: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _number_address(context, builder, data, args[0], args[1], signature.return_type)
        return builder.load(address, align=1, typ=context.get_value_type(signature.return_type))

    return kind.instance_type(data, types.int64, kind), generate


def _store(_: Any, data: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[2], _number_address(context, builder, data, args[0], args[1], value), align=1)

    return types.void(data, types.int64, value), generate


def _copy(_: Any, target: Any, target_at: Any, source: Any, source_at: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        into = _address(context, builder, target, args[0], args[1], args[4])
        out_of = _address(context, builder, source, args[2], args[3], args[4])
        cgutils.raw_memmove(builder, into, out_of, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


def _clear(_: Any, data: Any, at: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        cgutils.memset(builder, _address(context, builder, data, *args), args[2], 0)

    return types.void(data, types.int64, types.int64), generate


load: Callable[..., Any] = intrinsic(_load)
"""load(data, at, np.float32): the number of that type at a byte position."""

store: Callable[..., None] = intrinsic(_store)
"""store(data, at, np.uint32(value)): write a number, as wide as its type."""

copy: Callable[..., None] = intrinsic(_copy)
"""copy(target, target_at, source, source_at, size): the ranges may overlap."""

clear: Callable[..., None] = intrinsic(_clear)
"""clear(data, at, size): fill with zeros."""
