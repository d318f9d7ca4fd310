"""Turns parsed values from the way that Connect writes them into what the plain types take.

A conversion gets all of a batch's values at one place in the schema, so that kernels can do the arithmetic.
"""

import binascii
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from headrace.decode.decimals import scaled_decimals
from headrace.decode.envelope.logical_types import is_variable_decimal, only_type, text_time_unit
from headrace.decode.envelope.times import INVALID, read_times
from headrace.decode.json.parsing import Conversion
from headrace.decode.json.values import Unreadable, json_type_of
from headrace.decode.types import (
    Array,
    Enum,
    Fixed,
    Map,
    Node,
    Record,
    Type,
    branch_types,
    decimal_of,
    is_nullable,
)
from headrace.features.feature import LogicalType
from headrace.kernels.jit import Ints

_NOT_BASE64 = Unreadable("{} is not base64")
_NOT_A_DECIMAL = Unreadable("{} is not a decimal in base64 with its scale")
_NOT_A_TIME = Unreadable("{} is not a time in ISO 8601")
_NO_COLUMN = Unreadable("it is a delete whose `before` has no value, so it holds no row")
_NON_FINITE = {word: float(word) for word in ("NaN", "Infinity", "-Infinity")}
_MAX_SCALE = 2**31
_MAX_FIXED_BYTES = 2**16
_PAIR = ("key", "value")


def conversion(written: Node, kept: Collection[Type]) -> Conversion | None:
    """None if the values need none. Those of the `kept` types stay as they are written."""
    schema = only_type(written.type)
    if schema is None or schema in kept:
        return None
    node = written._replace(type=schema)
    if unit := text_time_unit(schema):
        return _for_each(str, partial(_times, unit))
    if decimal := decimal_of(schema):
        return _for_each(str, partial(_decimals, decimal.scale))
    if is_variable_decimal(schema):
        return _for_each(dict, _variable_decimals)
    match schema.kind:
        case "bytes" | "fixed":
            return _for_each(str, _latin1)
        case "float" | "double":
            return _for_each(str, lambda words: list(map(_NON_FINITE.get, words, words)))
        case "record":
            fields = {field.name: conversion(node.child(field), kept) for field in node.fields}
            converted = {name: each for name, each in fields.items() if each}
            return _for_each(dict, partial(_records, converted)) if converted else None
    return _collection(node, kept) if isinstance(schema, Array | Map) else None


def _collection(node: Node, kept: Collection[Type]) -> Conversion | None:
    items = node.items()
    convert = conversion(items, kept)
    if isinstance(node.type, Map):
        return convert and _for_each(dict, partial(_maps, convert))
    if tuple(field.name for field in items.fields) == _PAIR:
        convert = chained(_for_each(list, _entries), convert)
    return convert and _for_each(list, partial(_arrays, convert))


def chained(first: Conversion | None, second: Conversion | None) -> Conversion | None:
    if first is None or second is None:
        return first or second
    return lambda values: second(first(values))


def _for_each(json_type: type, convert: Conversion) -> Conversion:
    """Values of other types, nulls among them, are left for the reader to judge."""

    def convert_some(values: list[Any]) -> list[Any]:
        types = set(map(type, values))
        if json_type not in types:
            return values
        if len(types) == 1:
            return convert(values)
        converted = iter(convert([value for value in values if type(value) is json_type]))
        return [next(converted) if type(value) is json_type else value for value in values]

    return convert_some


def _records(fields: dict[str, Conversion], records: list[dict[str, Any]]) -> list[Any]:
    for name, convert in fields.items():
        values = list(map(dict.get, records, repeat(name)))
        if (converted := convert(values)) is not values:
            for record, value in zip(records, converted, strict=True):
                if value is not None:
                    record[name] = value
    return records


def _arrays(convert: Conversion, arrays: list[Collection[Any]]) -> list[Any]:
    items = iter(convert(list(chain.from_iterable(arrays))))
    return [list(islice(items, len(array))) for array in arrays]


def _maps(convert: Conversion, maps: list[dict[str, Any]]) -> list[Any]:
    converted = _arrays(convert, [each.values() for each in maps])
    return [dict(zip(each, values, strict=True)) for each, values in zip(maps, converted, strict=True)]


def _entries(pairs: list[list[Any]]) -> list[Any]:
    """A map whose keys are not strings is written as an array of pairs."""
    return [dict(zip(_PAIR, pair, strict=True)) if len(pair) == len(_PAIR) else pair for pair in pairs]


def _from_base64(text: Any) -> bytes | None:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except (ValueError, TypeError):
        return None


def _latin1(texts: list[str]) -> list[Any]:
    return [_NOT_BASE64 if each is None else each.decode("latin-1") for each in map(_from_base64, texts)]


def _joined(values: list[bytes]) -> tuple[bytes, Ints]:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    return b"".join(values), np.stack([lengths.cumsum() - lengths, lengths], axis=1)


def _times(unit: LogicalType, texts: list[str]) -> list[Any]:
    numbers = read_times(*_joined(list(map(str.encode, texts))), unit).tolist()
    return [_NOT_A_TIME if number == INVALID else number for number in numbers]


def _decimals(scales: int | list[int], texts: list[Any]) -> list[Any]:
    unscaled = list(map(_from_base64, texts))
    heap, spans = _joined([each or b"" for each in unscaled])
    numbers = scaled_decimals(heap, spans, np.full(len(texts), scales, np.int64)).tolist()
    return [
        _NOT_A_DECIMAL if each is None else number for each, number in zip(unscaled, numbers, strict=True)
    ]


def _variable_decimals(records: list[dict[str, Any]]) -> list[Any]:
    scales, texts = [], []
    for record in records:
        is_valid = type(scale := record.get("scale")) is int and abs(scale) <= _MAX_SCALE
        scales.append(record["scale"] if is_valid else 0)
        texts.append(record.get("value") if is_valid else None)
    return _decimals(scales, texts)


def deleted_rows(reader: Type) -> Conversion:
    """A delete may have only its key. A column that cannot be null is then zero, as it is in Avro."""
    row = only_type(reader)
    zeros = _zero(row, ()) if isinstance(row, Record) else {}

    def complete(row: dict[str, Any]) -> Any:
        if all(value is None for value in row.values()):
            return _NO_COLUMN
        return row | {name: zero for name, zero in zeros.items() if row.get(name) is None}

    return _for_each(dict, lambda rows: list(map(complete, rows)))


def _zero(schema: Type, ancestors: tuple[Record, ...]) -> Any:
    match first := next(iter(branch_types(schema)), None):
        case None:
            return None
        case Record() if first not in ancestors:
            required = [field for field in first.fields if not is_nullable(field.type)]
            return {field.name: _zero(field.type, (*ancestors, first)) for field in required}
        case Enum():
            return next(iter(first.symbols), None)
        case Fixed(decimal=None):
            return "\0" * min(first.size, _MAX_FIXED_BYTES)
    json_type: Callable[[], Any] = json_type_of(first)
    return "" if json_type is object else json_type()
