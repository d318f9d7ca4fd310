"""Compiles a shape to functions that each take one place's values from a whole batch.

The loops over messages run inside `map`, `set` and NumPy. Python sees single values only to find a bad one,
or to choose between the branches of a union that share a JSON type.
"""

from collections.abc import Callable, Collection
from itertools import chain, repeat
from operator import eq, is_, is_not
from typing import Any

import msgspec
import numpy as np

from headrace.decode.dropped import MAX_DROPPED_KEYS
from headrace.decode.json import choosing, scalars
from headrace.decode.json.gathering import Gathering, Items
from headrace.decode.json.shapes import (
    JSON_NAMES,
    Array,
    Kind,
    Map,
    Opaque,
    Record,
    Scalar,
    Shape,
    Union,
    accepted_types,
)
from headrace.errors import Fault, Reason
from headrace.features.layout import Layout
from headrace.features.places import Place
from headrace.kernels.columns import ITEM_BYTES

Gatherer = Callable[[Items, Gathering], None]

_NULL = type(None)
_NO_BRANCH = -1


def is_chosen(shape: Shape, place: Place, layout: Layout) -> bool:
    return any(feature and feature.source in layout.slot_by_source for feature in shape.features(place))


def gatherer(shape: Shape, place: Place, layout: Layout) -> Gatherer:
    """What gives no chosen feature is not looked at."""
    if not is_chosen(shape, place, layout):
        return lambda _items, _gathering: None
    match shape:
        case Union():
            return _union(shape, place, layout)
        case Record():
            gather = _record(shape, place, layout)
        case Array():
            gather = _array(shape, place, layout)
        case Map():
            gather = _map(shape, place, layout)
        case _:
            gather = _leaf(shape, place, layout)
    types, expected = accepted_types(shape), JSON_NAMES.get(shape.json_type, "any value")
    return lambda items, gathering: gather(_checked(items, types, expected, place, gathering), gathering)


def _checked(
    items: Items, types: frozenset[type], expected: str, place: Place, gathering: Gathering
) -> Items:
    if types.issuperset(map(type, items.values)):
        return items

    def problem(value: Any) -> str:
        found = "missing or null" if value is None else f"of type {JSON_NAMES[type(value)]}"
        return f"{place.name} is {found}, and the schema says {expected}"

    return _refuse(items, [type(value) in types for value in items.values], problem, gathering)


def _refuse(items: Items, good: list[bool], problem: Callable[[Any], str], gathering: Gathering) -> Items:
    for index in np.flatnonzero(np.logical_not(good)).tolist():
        if (row := items.row_of(index)) not in gathering.faults:
            gathering.faults[row] = Fault(Reason.WRONG_TYPE, problem(items.values[index]))
    return items.where(good)


def _feature_name(source: str, layout: Layout) -> str | None:
    slot = layout.slot_by_source.get(source)
    return None if slot is None else layout.features.names[slot]


def _leaf(shape: Scalar | Opaque, place: Place, layout: Layout) -> Gatherer:
    name, convert = _feature_name(place.name, layout), scalars.converter(shape)
    problem = f"{place.name} is not {scalars.expected(shape)}"
    assert name is not None

    def gather(items: Items, gathering: Gathering) -> None:
        try:
            gathering.put(name, items, convert(items.values))
        except scalars.MISFITS:
            _refuse(
                items, [scalars.fits(convert, each) for each in items.values], lambda _: problem, gathering
            )

    return gather


def _record(shape: Record, place: Place, layout: Layout) -> Gatherer:
    known = {member.key for member in shape.members}
    members = [
        (
            member.key,
            member.default,
            _default_bytes(member.default),
            gatherer(member.shape, place.field(member.key), layout),
        )
        for member in shape.members
        if is_chosen(member.shape, place.field(member.key), layout)
    ]

    def gather(items: Items, gathering: Gathering) -> None:
        if not known.issuperset(chain.from_iterable(items.values)):
            _note_extra_keys(items, known, place, gathering)
        for key, default, default_bytes, gather_member in members:
            values = list(map(dict.get, items.values, repeat(key), repeat(default)))
            if default_bytes:
                gathering.spend(default_bytes * sum(map(is_, values, repeat(default))))
            gather_member(items.with_values(values), gathering)

    return gather


def _default_bytes(default: Any) -> int:
    """A long default can make a short message decode to a great size."""
    return len(msgspec.json.encode(default)) if default and isinstance(default, str | list | dict) else 0


def _note_extra_keys(items: Items, known: Collection[str], place: Place, gathering: Gathering) -> None:
    extra = set().union(*items.values).difference(known)
    for index, record in enumerate(items.values):
        for key in sorted(extra.intersection(record)):
            if len(gathering.extra_keys) == MAX_DROPPED_KEYS:
                return
            name = f"{place.path}.{key}" if place.path else key
            gathering.extra_keys.setdefault(name, items.row_of(index))
            extra.remove(key)
        if not extra:
            return


def _item_bytes(place: Place, layout: Layout) -> int:
    return int(layout.levels[layout.level_by_source[place.level_name], ITEM_BYTES])


def _array(shape: Array, place: Place, layout: Layout) -> Gatherer:
    item_bytes, gather_items = _item_bytes(place, layout), gatherer(shape.items, place.items(), layout)

    def gather(items: Items, gathering: Gathering) -> None:
        inside = items.inside()
        gathering.spend(len(inside.values) * item_bytes)
        gather_items(inside, gathering)

    return gather


def _map(shape: Map, place: Place, layout: Layout) -> Gatherer:
    item_bytes = _item_bytes(place, layout)
    gather_keys = gatherer(Scalar(Kind.STRING), place.items().field("key"), layout)
    gather_values = gatherer(shape.values, place.items().field("value"), layout)

    def gather(items: Items, gathering: Gathering) -> None:
        keys = items.inside()
        gathering.spend(len(keys.values) * item_bytes)
        gather_keys(keys, gathering)
        gather_values(keys.with_values(list(chain.from_iterable(map(dict.values, items.values)))), gathering)

    return gather


def _union(shape: Union, place: Place, layout: Layout) -> Gatherer:
    branches = [
        (_feature_name(at.mask_name, layout), gatherer(branch, at.present(), layout))
        for branch, at in shape.placed(place)
    ]
    split = _split_nulls if len(branches) == 1 else _splitter(shape, place)

    def gather(items: Items, gathering: Gathering) -> None:
        for (mask, gather_branch), part in zip(branches, split(items, gathering), strict=True):
            if mask is not None:
                gathering.put(mask, part, np.ones(len(part.values), np.bool_))
            gather_branch(part, gathering)

    return gather


def _split_nulls(items: Items, _: Gathering) -> list[Items]:
    return [items.where(list(map(is_not, items.values, repeat(None))))]


def _splitter(union: Union, place: Place) -> Callable[[Items, Gathering], list[Items]]:
    shapes = [shape for _, shape in union.branches]
    candidates = {each: found for each in JSON_NAMES if (found := choosing.candidates(shapes, each))}
    types = frozenset(candidates.keys() | {_NULL} if union.nullable else candidates)
    expected = " or ".join(name for name, _ in union.branches)
    firsts = {json_type: found[0] for json_type, found in candidates.items()}
    contested = any(len(found) > 1 for found in candidates.values())

    def choose(value: Any) -> int:
        found = candidates.get(type(value), [_NO_BRANCH])
        return found[0] if len(found) == 1 else choosing.best(shapes, found, value)

    def split(items: Items, gathering: Gathering) -> list[Items]:
        items = _checked(items, types, expected, place, gathering)
        if contested:
            choices = list(map(choose, items.values))
            fitting = [choice != choosing.NO_FIT for choice in choices]
            _refuse(
                items, fitting, lambda _: f"{place.name} fits no branch of its union: {expected}", gathering
            )
        else:
            choices = list(map(firsts.get, map(type, items.values), repeat(_NO_BRANCH)))
        return [items.where(list(map(eq, choices, repeat(index)))) for index in range(len(shapes))]

    return split
