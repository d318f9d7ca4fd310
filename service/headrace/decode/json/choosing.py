"""Chooses the branch of a union for a JSON value, which does not name one."""

from types import NoneType
from typing import Any

from headrace.decode.json import scalars
from headrace.decode.json.shapes import Array, Map, Record, Scalar, Shape, Single, Union, accepted_types

NO_FIT = -2


def candidates(shapes: list[Single], json_type: type) -> list[int]:
    """The branches that might take a value of that type, those of exactly that type first."""
    found = [index for index, shape in enumerate(shapes) if json_type in accepted_types(shape) - {NoneType}]
    return sorted(found, key=lambda index: shapes[index].json_type is not json_type)


def best(shapes: list[Single], indexes: list[int], value: Any) -> int:
    """Of the branches that the value fits, the first of those that keep most of it."""
    suitable = (index for index in indexes if _suits(shapes[index], value))
    return max(suitable, key=lambda index: _known_keys(shapes[index], value), default=NO_FIT)


def _known_keys(shape: Single, value: Any) -> int:
    """How many of an object's keys the branch would keep."""
    if isinstance(shape, Record):
        return sum(member.key in value for member in shape.members)
    return len(value) if isinstance(value, dict) else 0


def _suits(shape: Single, value: Any) -> bool:
    if isinstance(shape, Scalar):
        return scalars.fits(scalars.converter(shape), value)
    if isinstance(shape, Array):
        return all(_takes(shape.items, item) for item in value)
    if isinstance(shape, Map):
        return all(_takes(shape.values, item) for item in value.values())
    return not isinstance(shape, Record) or all(
        _takes(member.shape, found := value.get(member.key, member.default))
        and (found is None or member.constant in (None, found))
        for member in shape.members
    )


def _takes(shape: Shape, value: Any) -> bool:
    if isinstance(shape, Union):
        return shape.nullable if value is None else any(_takes(each, value) for _, each in shape.branches)
    return type(value) in accepted_types(shape) and _suits(shape, value)
