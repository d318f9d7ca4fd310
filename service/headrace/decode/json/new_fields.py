"""Makes the fields that are added to a JSON type fit beside those that it has.

A key may hold any character, so `a.b` beside `a: {b}`, or `x-present` beside `x`, would share a feature.
"""

import heapq
import re
from collections.abc import Container, Iterator
from itertools import count
from typing import NamedTuple

from headrace.decode.types import Array, Branch, Field, Map, Node, Record, Type, branch_types
from headrace.features.naming import MAX_FEATURES

OTHER_KEYS = "other"
"""What the map of an object's other keys is called, where it needs a name."""

_SEPARATORS = re.compile(r"[.-]")
_RESERVED = re.compile(r"kafka-(partition|offset|timestamp|key|header)($|[.-])|cdc-op$")
_OLD, _PLAIN, _PUNCTUATED = range(3)


class _Claim(NamedTuple):
    """What a value gives, not counting the fields of the records in it."""

    names: set[str]
    features: int
    records: list[Node]


def fit_new_fields(schema: Type, new: Container[object]) -> None:
    """Rename the new fields whose features would clash, and remove those that pass the feature limit.

    Old fields choose first, and then keys with no dot or hyphen. Raises SchemaError past the limit on depth.
    """
    taken, room, records = _claim(Node(schema))
    room = MAX_FEATURES - room
    order = count()
    waiting: list[tuple[int, int, Node, Field]] = []
    removed: set[Field] = set()

    def enqueue(records: list[Node], least_rank: int) -> None:
        for node in records:
            assert isinstance(node.type, Record)
            for field in filter(None, [*node.type.fields, node.type.extra]):
                rank = _OLD if field not in new else _PUNCTUATED if _SEPARATORS.search(field.name) else _PLAIN
                heapq.heappush(waiting, (max(rank, least_rank), next(order), node, field))

    enqueue(records, _OLD)
    while waiting:
        rank, _, node, field = heapq.heappop(waiting)
        claim = _claim_of_field(node, field)
        while rank != _OLD and any(name in taken or _RESERVED.match(name) for name in claim.names):
            field.feature_name = _next_name(field)
            claim = _claim_of_field(node, field)
        if rank != _OLD and claim.features > room:
            removed.add(field)
            continue
        taken |= claim.names
        room -= claim.features
        enqueue(claim.records, rank)
    if removed:
        _remove(schema, removed, new)


def _next_name(field: Field) -> str:
    name = field.feature_name or field.name
    plain = _SEPARATORS.sub("_", name) or OTHER_KEYS
    return plain if plain != name else f"{name}_"


def _claim_of_field(record: Node, field: Field) -> _Claim:
    assert isinstance(record.type, Record)
    extra = record.extra() if field is record.type.extra else None
    return _claim(extra or record.child(field))


def _claim(node: Node) -> _Claim:
    features, arrays, records = [], [], []
    for _, branch, mask in _branches_inside(node):
        features += [mask.name] if mask else []
        if branch.is_expanded_record:
            records.append(branch)
        elif isinstance(branch.type, Array | Map):
            arrays += [f"{branch.path.level_name}-lengths"]  # It also keeps two arrays from sharing a name.
            features += [branch.keys().path.name] if isinstance(branch.type, Map) else []
        elif branch.type.kind != "null":
            features.append(branch.path.name)
    return _Claim({*features, *arrays}, len(features), records)


def _branches_inside(node: Node) -> Iterator[Branch]:
    """Those of the value, and of the items of its arrays and maps."""
    for branch in node.branches():
        yield branch
        if isinstance(branch.node.type, Array | Map):
            yield from _branches_inside(branch.node.items())


def _remove(schema: Type, removed: set[Field], new: Container[object]) -> bool:
    """Return whether that leaves a record with no field. If the record is new, it then goes too."""

    def stays(field: Field) -> bool:
        return field not in removed and not (_remove(field.type, removed, new) and field in new)

    is_emptied = False
    for branch in branch_types(schema):
        match branch:
            case Array(inner) | Map(inner):
                is_emptied |= _remove(inner, removed, new)
            case Record():
                branch.fields = list(filter(stays, branch.fields))
                branch.extra = branch.extra if branch.extra and stays(branch.extra) else None
                is_emptied |= not branch.fields
    return is_emptied
