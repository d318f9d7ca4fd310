"""Infers a type from a sample of JSON messages. docs/json.md gives the rules."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from itertools import islice
from types import NoneType
from typing import Any

import numpy as np

from headrace.decode.format import MAX_KEY_CHARS
from headrace.decode.json.json_schema import UNTITLED
from headrace.decode.json.new_fields import OTHER_KEYS, fit_new_fields
from headrace.decode.json.render import render_json_schema
from headrace.decode.json.sample import (
    Values,
    by_key,
    is_few,
    items_of,
    key_paths,
    odd_messages,
    of_type,
    parse_sample,
    pooled,
)
from headrace.decode.types import (
    Array,
    Field,
    Map,
    Primitive,
    Record,
    Type,
    Untyped,
    descendants,
    or_null,
)
from headrace.features.feature import LogicalType
from headrace.features.naming import MAX_FEATURES, MAX_NESTING

_KINDS = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_QUOTED_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,18})")
_QUOTED_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|NaN|-?Infinity")
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d(\.\d+)?([Zz]|[-+]\d\d:[0-5]\d)", re.ASCII)
_DIGIT = re.compile(r"[0-9]")
_INT64 = np.iinfo(np.int64)
_LARGEST_EXACT_FLOAT32 = 2**24
_MAP_DEPTH = 2

_RARE_SHARE = 0.1
_MESSAGES_WITH_OWN_KEYS = 20
_MESSAGES_WITH_ONLY_IDS = 3
_MOST_RARE_KEYS = 100


def infer_schema(
    bodies: Sequence[bytes], adjust: Callable[[Type], None] | None = None
) -> dict[str, Any] | None:
    """A JSON Schema that gives the features of these messages. None if none of them is usable."""
    bodies, rows = parse_sample(bodies)
    odd = odd_messages({number: key_paths(own) for number, own in rows.items()}, others=0)
    rows = {number: own for number, own in rows.items() if number not in odd}
    objects = of_type(rows, dict)
    if 2 * len(objects) >= len(rows):
        schema = _object(objects, depth=0)
    else:  # A line of text or a binary message can be JSON by chance.
        schema = infer_type(rows, depth=0) if 2 * len(rows) > len(bodies) else None
    if schema is None or isinstance(schema, Untyped):
        return None
    if adjust:
        adjust(schema)
    fit_new_fields(schema, {each for each in descendants(schema) if isinstance(each, Field)})
    return render_json_schema(schema)


def infer_type(values: Values, depth: int) -> Type | None:
    """The type of the values that are not null. None if they are all null or empty, and so do not show it.

    `depth` is that of their path, as `FieldPath` counts it.
    """
    match _usual_kinds(values):
        case []:
            return None
        case ["boolean"]:
            return Primitive("boolean")
        case ["number"]:
            return _number(values)
        case ["text"]:
            return _text(values)
        case ["array"] if depth < MAX_NESTING:
            items = _item_type(items_of(values), depth + 1)
            return items and Array(items)
        case ["object"] if depth + _MAP_DEPTH < MAX_NESTING:
            return _object(values, depth)
    return Untyped()


def infer_fields(keys: Mapping[str, Values], depth: int) -> list[Field]:
    """For those keys of an object at this depth that show their type and can name a feature."""
    usable = filter(can_name_a_feature, keys if depth < MAX_NESTING else ())
    types = {key: infer_type(keys[key], depth + 1) for key in islice(usable, MAX_FEATURES)}
    return [Field(key, or_null(schema)) for key, schema in types.items() if schema]


def can_name_a_feature(key: str) -> bool:
    return len(key) <= MAX_KEY_CHARS and key.isprintable()


def common_keys(keys: Mapping[str, Values], messages: int) -> dict[str, Values]:
    return {key: values for key, values in keys.items() if len(values) > max(1, _RARE_SHARE * messages)}


def needs_float(values: list[Any]) -> bool:
    """Whether any is a number, bare or quoted, that is no 64-bit integer."""
    numbers = _numbers(values)
    return any(type(each) is float and not each.is_integer() for each in numbers) or not _fit_int64(numbers)


def other_keys() -> Field:
    """A map for an object's other keys. Nothing limits their types, so it holds JSON text."""
    return Field("", Map(or_null(Untyped())), feature_name=OTHER_KEYS)


def keeps_changing(keys: Mapping[str, Values], messages: int) -> bool:
    """Whether these keys, from so many messages, are data rather than the names of fields."""
    with_own_keys = {number for values in keys.values() if len(values) == 1 for number in values}
    if len(with_own_keys) >= _MESSAGES_WITH_OWN_KEYS and not is_few(len(with_own_keys), messages):
        return True
    common = common_keys(keys, messages)
    rare = [values for key, values in keys.items() if key not in common]
    return messages > 1 and len(rare) > _MOST_RARE_KEYS and len(_usual_kinds(pooled(rare))) == 1


def look_like_ids(keys: Collection[str]) -> bool:
    return all(map(_DIGIT.search, keys))


def _object(values: Values, depth: int) -> Type | None:
    keys = by_key(values)
    messages = len(pooled(keys.values()))
    has_only_ids = look_like_ids(keys) and all(len(each) == 1 for each in keys.values())
    if not (keeps_changing(keys, messages) or (has_only_ids and messages >= _MESSAGES_WITH_ONLY_IDS)):
        fields = infer_fields(keys, depth)
        return Record(UNTITLED, (), fields) if fields else None
    everything = pooled(keys.values())
    is_uniform = depth > 0 and len(_usual_kinds(everything)) == 1
    if not is_uniform and (fields := infer_fields(common_keys(keys, messages), depth)):
        return Record(UNTITLED, (), fields, extra=other_keys())
    items = _item_type(everything, depth + _MAP_DEPTH)
    return items and Map(items)


def _item_type(values: Values, depth: int) -> Type | None:
    """Items are nullable only where one is null, since a mask for each would double an embedding's cells."""
    schema = infer_type(values, depth)
    return (
        or_null(schema) if schema and (isinstance(schema, Untyped) or of_type(values, NoneType)) else schema
    )


def _usual_kinds(values: Values) -> list[str]:
    """The kinds of value, leaving out those that only a few messages have."""
    votes, quoted = Counter[str](), 0
    for own in values.values():
        types = set(map(type, own))
        kinds = {_KINDS[each] for each in types if each in _KINDS}
        texts = [each for each in own if type(each) is str] if str in types else []
        if not all(map(_QUOTED_NUMBER.fullmatch, texts)):
            kinds.add("text")
        elif texts:
            quoted += 1
        votes.update(kinds)
    if quoted:
        votes["number" if votes["number"] > votes["text"] else "text"] += quoted
    most = max(votes.values(), default=0)
    return [kind for kind, count in votes.items() if count and not is_few(count, most)]


def _number(values: Values) -> Primitive:
    with_floats, largest = 0, 0
    for own in values.values():
        numbers = _numbers(own)
        if float in set(map(type, numbers)) or not _fit_int64(numbers):
            with_floats += 1
        else:
            largest = max(largest, max(map(abs, numbers), default=0))
    # A few odd values must not turn ids or times into floats, which would round them all.
    are_odd = largest > _LARGEST_EXACT_FLOAT32 and is_few(with_floats, len(values) - with_floats)
    return Primitive("double" if with_floats and not are_odd else "long")


def _numbers(values: list[Any]) -> list[Any]:
    quoted = (each for each in values if type(each) is str and _QUOTED_NUMBER.fullmatch(each))
    bare = [each for each in values if type(each) in (int, float)]
    return bare + [int(each) if _QUOTED_INTEGER.fullmatch(each) else float(each) for each in quoted]


def _fit_int64(numbers: list[Any]) -> bool:
    return not numbers or (min(numbers) >= _INT64.min and max(numbers) <= _INT64.max)


def _text(values: Values) -> Primitive:
    texts = of_type(values, str)
    times = sum(all(map(_is_time, own)) for own in texts.values())
    if times and is_few(len(texts) - times, times):
        return Primitive("long", time=LogicalType.TIMESTAMP_MILLIS, is_time_text=True)
    return Primitive("string")


def _is_time(text: str) -> bool:
    try:
        return bool(_RFC_3339.fullmatch(text) and datetime.fromisoformat(text.upper()))
    except ValueError:
        return False
