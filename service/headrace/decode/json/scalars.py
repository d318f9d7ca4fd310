"""Turns a list of JSON values into an array, in bulk. Each function raises if any value does not fit."""

from array import array
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.decode.json.shapes import Kind, Opaque, Scalar

Converter = Callable[[list[Any]], NDArray[Any]]

MISFITS = (ValueError, OverflowError)

_FIRST_INEXACT_DOUBLE = 2**53


def converter(shape: Scalar | Opaque) -> Converter:
    if isinstance(shape, Opaque):
        return _texts
    if shape.symbols is not None:
        return partial(_symbols, shape.symbols, shape.default_symbol)
    if shape.kind == Kind.BYTES:
        return partial(_bytes, shape.size)
    return _PLAIN.get(shape.kind, _doubles)


def expected(shape: Scalar | Opaque) -> str:
    if isinstance(shape, Opaque):
        return "JSON that can be kept as text"
    if shape.symbols is not None:
        return "one of its enum's symbols"
    return shape.kind.expected if shape.size is None else f"a string of {shape.size:,} bytes"


def fits(convert: Converter, value: Any) -> bool:
    try:
        convert([value])
    except MISFITS:
        return False
    return True


def _booleans(values: list[bool]) -> NDArray[Any]:
    return np.frombuffer(bytes(values), np.bool_)


def _integers(type_code: str, values: list[Any]) -> NDArray[Any]:
    """Unlike NumPy, `array` refuses a float and an integer that is out of range."""
    try:
        return np.asarray(array(type_code, values))
    except TypeError:
        return np.asarray(array(type_code, map(_whole, values)))


def _whole(number: int | float) -> int:
    """JSON counts 5.0 as an integer. From 2^53 on, parsing may have rounded it."""
    if isinstance(number, float) and not (number.is_integer() and abs(number) < _FIRST_INEXACT_DOUBLE):
        raise ValueError
    return int(number)


def _doubles(values: list[float]) -> NDArray[Any]:
    return np.fromiter(values, np.float64, len(values))


def _strings(values: list[str]) -> NDArray[Any]:
    return np.fromiter(map(str.encode, values), object, len(values))


def _bytes(size: int | None, values: list[str]) -> NDArray[Any]:
    if size is not None and not {size}.issuperset(map(len, values)):
        raise ValueError
    return np.fromiter(map(str.encode, values, repeat("latin-1")), object, len(values))


def _symbols(symbols: frozenset[str], default: str | None, values: list[str]) -> NDArray[Any]:
    if symbols.issuperset(values):
        return _strings(values)
    if default is None:
        raise ValueError
    return _strings([value if value in symbols else default for value in values])


def _texts(values: list[Any]) -> NDArray[Any]:
    return np.fromiter(map(msgspec.json.encode, values), object, len(values))


_PLAIN: dict[Kind, Converter] = {
    Kind.BOOLEAN: _booleans,
    Kind.INT: partial(_integers, "i"),
    Kind.LONG: partial(_integers, "q"),
    Kind.STRING: _strings,
}
