"""Which parsed JSON values each type accepts, and how a list of them becomes an array."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from types import NoneType
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.decode.types import Branch, Enum, Fixed, Node, Type, Untyped, decimal_of, is_nullable

Converter = Callable[[list[Any]], NDArray[Any]]
"""Turns a list of JSON values into an array. Raises one of CONVERSION_ERRORS if any value does not fit."""
_Predicate = Callable[[Any], bool]

CONVERSION_ERRORS = (ValueError, OverflowError)
NULL_BRANCH, NO_MATCH = -1, -2

JSON_NAMES: dict[type, str] = {
    NoneType: "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_JSON_TYPES: dict[str, type] = {
    "boolean": bool,
    **dict.fromkeys(("int", "long"), int),
    **dict.fromkeys(("float", "double"), float),
    **dict.fromkeys(("string", "bytes", "fixed", "enum"), str),
    "array": list,
    **dict.fromkeys(("map", "record"), dict),
}
_FIRST_INEXACT_DOUBLE = 2**53


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that could not be converted. It makes a message bad only if a feature needs it."""

    problem: str
    """With `{}` for the field's name."""


def json_type_of(schema: Type) -> type:
    """The Python type of a parsed value, or `object` for any. The schema is neither a union nor null."""
    if isinstance(schema, Untyped):
        return schema.json_type
    return float if decimal_of(schema) else _JSON_TYPES[schema.kind]


def accepted_types(schema: Type) -> frozenset[type]:
    """A number may be written as 5, and an integer as 5.0."""
    json_type = json_type_of(schema)
    if json_type is object:
        return frozenset(JSON_NAMES)
    return frozenset({int, float} if json_type in (int, float) else {json_type})


def non_null_branches(node: Node) -> list[Branch]:
    return [branch for branch in node.branches() if branch.node.type.kind != "null"]


def converter(schema: Type, open_enums: bool) -> tuple[Converter, str]:
    """Return the converter for a type that is one feature, and what it expects, in words."""
    match schema:
        case _ if decimal_of(schema):
            return _doubles, "a decimal number"
        case Fixed():
            return partial(_bytes, schema.size), f"a string of {schema.size:,} bytes"
        case Enum() if open_enums:
            return _CONVERTERS["string"]
        case Enum():
            return partial(_symbols, frozenset(schema.symbols), schema.default), "one of its enum's symbols"
    return _CONVERTERS.get(schema.kind, (_json_texts, "JSON that can be kept as text"))


def can_convert(convert: Converter, value: Any) -> bool:
    try:
        convert([value])
    except CONVERSION_ERRORS:
        return False
    return True


def candidate_branches(branches: list[Node]) -> dict[type, list[int]]:
    """For each JSON type, the branches that might take such a value, with those of just that type first."""
    candidates: dict[type, list[int]] = {}
    for index, branch in enumerate(branches):
        for json_type in accepted_types(branch.type) - {NoneType}:
            candidates.setdefault(json_type, []).append(index)
    return {
        json_type: sorted(indexes, key=lambda index: json_type_of(branches[index].type) is not json_type)
        for json_type, indexes in candidates.items()
    }


def branch_selector(branches: list[Node], open_enums: bool) -> Callable[[Any], int]:
    """A function from a value to its branch's index, NULL_BRANCH or NO_MATCH. JSON does not name the branch.

    Of the branches that the value matches, it takes the first of those that keep most of its keys.
    """
    candidates = candidate_branches(branches)
    matchers = [_contents_matcher(branch, open_enums) for branch in branches]
    keys = [[field.name for field in each.fields] if each.is_expanded_record else None for each in branches]

    def kept_keys(names: list[str] | None, value: Any) -> int:
        if names is not None:
            return sum(name in value for name in names)
        return len(value) if isinstance(value, dict) else 0

    def select(value: Any) -> int:
        indexes = candidates.get(type(value), [NULL_BRANCH])
        if len(indexes) == 1:
            return indexes[0]
        matching = (index for index in indexes if matchers[index](value))
        return max(matching, key=lambda index: kept_keys(keys[index], value), default=NO_MATCH)

    return select


def _matcher(node: Node, open_enums: bool) -> _Predicate:
    """A test of whether one value can be read as the node's type."""
    nullable = is_nullable(node.type)
    branches = [
        (accepted_types(branch.node.type), _contents_matcher(branch.node, open_enums))
        for branch in non_null_branches(node)
    ]

    def matches(value: Any) -> bool:
        if value is None:
            return nullable
        return any(type(value) in types and contents_match(value) for types, contents_match in branches)

    return matches


def _contents_matcher(node: Node, open_enums: bool) -> _Predicate:
    """As `_matcher`, for one branch and a value that is known to have the right JSON type."""
    if node.is_expanded_record:
        fields = [(field, _matcher(node.child(field), open_enums)) for field in node.fields]
        return lambda value: all(
            matches(found := value.get(field.name, field.json_default))
            and (found is None or not field.constants or found in field.constants)
            for field, matches in fields
        )
    if node.type.kind in ("array", "map"):
        matches = _matcher(node.items(), open_enums)
        return lambda value: all(map(matches, value.values() if isinstance(value, dict) else value))
    if node.type.kind in ("record", "untyped"):
        return lambda _: True
    return partial(can_convert, converter(node.type, open_enums)[0])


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


def _json_texts(values: list[Any]) -> NDArray[Any]:
    return np.fromiter(map(msgspec.json.encode, values), object, len(values))


_CONVERTERS: dict[str, tuple[Converter, str]] = {
    "boolean": (_booleans, "true or false"),
    "int": (partial(_integers, "i"), "a 32-bit integer"),
    "long": (partial(_integers, "q"), "a 64-bit integer"),
    "float": (_doubles, "a number"),
    "double": (_doubles, "a number"),
    "string": (_strings, "a string"),
    "bytes": (partial(_bytes, None), "a string of bytes, U+0000 to U+00FF"),
}
