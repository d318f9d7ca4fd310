"""Parses a sample of JSON messages into Python values, and leaves out those that would mislead inference."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from headrace.features.naming import MAX_NESTING

SAMPLE_MESSAGES = 1000

Values = dict[int, list[Any]]
"""The values at one path, by their message. Each message has one vote, however many it holds."""

# Each value takes microseconds to look at, and many times the memory of its text.
_LARGE_COST, _MAX_COST = 20_000, 300_000
_BYTES_PER_VALUE = 64
_MOST_OWN_KEYS = 100
_SPACE = re.compile(r"[ \t\r\n]*")
_CONTAINERS = frozenset({list, dict})

_scan = json.JSONDecoder().raw_decode


def is_few(count: int, others: int) -> bool:
    """Whether so many messages are exceptions: 1 beside 5, 7 beside 100, 22 beside 1,000."""
    return count * max(5, 2 * count) <= others


class Sample(NamedTuple):
    bodies: list[bytes]
    """Those that were parsed."""
    rows: Values
    """The rows of each usable one, by its index. An array of objects, or several lines, are several rows."""


def parse_sample(bodies: Sequence[bytes]) -> Sample:
    chosen = _within_limits(bodies)
    return Sample(chosen, {number: rows for number, rows in enumerate(map(_rows, chosen)) if rows})


def _within_limits(bodies: Sequence[bytes]) -> list[bytes]:
    """An even selection. A few large messages do not take the room of all the others."""
    costs = [(body, _cost(body)) for body in bodies]
    small = [each for each in costs if each[1] <= _LARGE_COST]
    kept = small if 2 * len(small) > len(costs) else [each for each in costs if each[1] <= _MAX_COST]
    fitting = math.ceil(len(kept) * _MAX_COST / max(1, sum(cost for _, cost in kept)))
    count = min(len(kept), SAMPLE_MESSAGES, fitting)
    return [kept[index * len(kept) // count][0] for index in range(count)]


def is_too_large(body: bytes) -> bool:
    return _cost(body) > _MAX_COST


def _cost(body: bytes) -> int:
    """About how many values it holds, with long text counted as several."""
    return len(body) // _BYTES_PER_VALUE + body.count(b",")


def _rows(body: bytes) -> list[Any]:
    try:
        documents = list(_documents(body.decode("utf-8-sig")))
    except (ValueError, RecursionError):
        return []
    if body.count(b"[") + body.count(b"{") > MAX_NESTING and _is_too_deep(documents):
        return []
    if len(documents) > 1:
        return documents if _are_objects(documents) else []
    is_batch = documents and isinstance(documents[0], list) and _are_objects(documents[0])
    return documents[0] if is_batch else [each for each in documents if each is not None]


def _documents(text: str) -> Iterator[Any]:
    end = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        document, end = _scan(text, start)
        yield document


def _are_objects(values: list[Any]) -> bool:
    return all(isinstance(each, dict) for each in values)


def _is_too_deep(values: list[Any]) -> bool:
    for _ in range(MAX_NESTING + 1):
        if not (containers := [each for each in values if type(each) in _CONTAINERS]):
            return False
        values = list(
            chain.from_iterable(each.values() if type(each) is dict else each for each in containers)
        )
    return True


def odd_messages(paths: dict[int, set[int]], others: int) -> set[int]:
    """Those with a great many key paths that no other message has, unless that is usual in this sample."""
    uses = Counter(chain.from_iterable(paths.values()))
    odd = {number for number, own in paths.items() if sum(uses[path] == 1 for path in own) > _MOST_OWN_KEYS}
    others += len(paths) - len(odd)
    return odd if is_few(len(odd), others) or (len(odd) == 1 and others) else set()


def key_paths(values: Iterable[Any], path: int = 0) -> set[int]:
    """A hash of the path to each key inside these values."""
    found = set[int]()
    pending = [(path, each) for each in values]
    while pending:
        path, value = pending.pop()
        if type(value) is dict:
            inner = [(hash((path, key)), each) for key, each in value.items()]
            found.update(each for each, _ in inner)
            pending += [each for each in inner if type(each[1]) in _CONTAINERS]
        elif type(value) is list and not _CONTAINERS.isdisjoint(map(type, value)):
            pending += [(path, each) for each in value]
    return found


def of_type(values: Values, json_type: type) -> Values:
    chosen = {number: [each for each in own if type(each) is json_type] for number, own in values.items()}
    return {number: own for number, own in chosen.items() if own}


def pooled(groups: Iterable[Values]) -> Values:
    together: Values = {}
    for values in groups:
        for number, own in values.items():
            together.setdefault(number, []).extend(own)
    return together


def items_of(values: Values) -> Values:
    """The items of the arrays among them."""
    items = {number: list(chain.from_iterable(own)) for number, own in of_type(values, list).items()}
    return {number: own for number, own in items.items() if own}


def by_key(values: Values) -> dict[str, Values]:
    """The values of each key of the objects among them, in the order in which the keys first appear."""
    keys: dict[str, Values] = {}
    for number, objects in of_type(values, dict).items():
        for each in objects:
            for key, value in each.items():
                keys.setdefault(key, {}).setdefault(number, []).append(value)
    return keys
