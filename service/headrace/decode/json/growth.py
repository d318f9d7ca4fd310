"""Fits a reader to what JSON messages hold, where no writer's schema announces a change."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, takewhile
from types import NoneType
from typing import NamedTuple

from headrace.decode.extension import extend_type
from headrace.decode.format import Bodies, GrownSchema, Rows, UnknownFields
from headrace.decode.json.decoder import JsonDecoder, JsonPlan
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.inference import (
    can_name_a_feature,
    common_keys,
    infer_fields,
    keeps_changing,
    look_like_ids,
    needs_float,
    other_keys,
)
from headrace.decode.json.new_fields import fit_new_fields
from headrace.decode.json.sample import (
    SAMPLE_MESSAGES,
    Values,
    by_key,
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
    Named,
    Node,
    Primitive,
    Record,
    Type,
    Union,
    descendants,
    is_nullable,
    or_null,
    sole_type,
)
from headrace.errors import Fault, Reason, SchemaError

_HAS_UNKNOWN_KEYS = Fault(Reason.INCOMPATIBLE_SCHEMA, "it has keys that the reader schema lacks")
_MOST_EXPLAINED_FAULTS = 100
# So many fields of one type that were added last, and that the newest messages lack, were only data.
_PASSING_IDS, _PASSING_WORDS = 10, 40


class _Unknown(NamedTuple):
    """The keys of one record's objects."""

    record: Record
    depth: int
    new: dict[str, Values]
    known: set[str]


class Growth:
    """Finds the schemas that one reader would grow into."""

    def __init__(self, documents: SchemaDocuments, check: Callable[[SchemaDocuments], object]) -> None:
        """`check` raises SchemaError for a schema that cannot be a reader."""
        self._documents, self._check = documents, check
        self._odd: list[bytes] = []
        """The last message that had too many new keys. If another has them too, neither is odd."""
        self.is_waiting = False
        """Whether a key of the last messages, though not added, may be added for a later one."""

    def with_keys_of(self, bodies: list[bytes]) -> GrownSchema | None:
        bodies = [*(each for each in self._odd if each not in bodies), *bodies]
        schema, sample = self._documents.parse(), parse_sample(bodies)
        rows, is_avro = sample.rows, self._documents.is_avro
        unknown = list(_unknown_keys(schema, rows, is_avro))
        self.is_waiting = bool(unknown) or len(rows) < len(bodies)
        if odd := odd_messages(_new_paths(unknown), others=SAMPLE_MESSAGES):
            self._odd = [sample.bodies[max(odd)]]
            rows = {number: own for number, own in rows.items() if number not in odd}
            unknown = list(_unknown_keys(schema, rows, is_avro))
        old = set(descendants(schema))
        if not sum(map(_add_keys, unknown)):
            return None
        return self._finished(schema, {each for each in descendants(schema) if each not in old})

    def with_nulls_of(self, body: bytes) -> GrownSchema | None:
        """The items of arrays and maps become nullable where this message has a null among them."""
        rows, is_avro = parse_sample([body]).rows, self._documents.is_avro
        if not any(_with_null_items(self._unchanged, rows, is_avro)):  # Parsing again takes long.
            return None
        schema = self._documents.parse()
        for each in list(_with_null_items(schema, rows, is_avro)):
            if isinstance(each, Array):
                each.items = or_null(each.items)
            else:
                each.values = or_null(each.values)
        return self._finished(schema, set())

    @cached_property
    def _unchanged(self) -> Type:
        return self._documents.parse()

    def _finished(self, schema: Type, new: set[Type | Field]) -> GrownSchema | None:
        ours = self._documents.parse()
        before = self._documents.describing(ours)
        try:
            fit_new_fields(schema, new)
            if self._documents.is_avro:
                _name_records(schema, new)
                extend_type(ours, schema, "avro-for-json", adds_top_level_types=False)
                schema = ours
            if (after := self._documents.describing(schema)) == before:
                return None
            self._check(after)
        except SchemaError:
            return None
        return GrownSchema(after.text)


def _visit(node: Node, values: Values, is_avro: bool) -> Iterator[tuple[Node, Values]]:
    """Each path that the messages reach, with its values. It stays out of unions of several types."""
    if not values or (only := sole_type(node.type)) is None:
        return
    if is_avro and isinstance(node.type, Union):
        values = _unwrapped(values, only.full_name if isinstance(only, Named) else only.kind)
    (node,) = (branch.node for branch in node.branches() if branch.node.type is only)
    yield node, values
    if isinstance(only, Array | Map):
        items = items_of(values) if isinstance(only, Array) else _map_values(values)
        yield from _visit(node.items(), items, is_avro)
    keys = by_key(values) if node.fields else {}
    for field in node.fields:
        if field.name in keys:
            yield from _visit(node.child(field), keys[field.name], is_avro)


def _with_null_items(schema: Type, rows: Values, is_avro: bool) -> Iterator[Array | Map]:
    """Those that allow no null, and have one in these rows."""
    for node, values in _visit(Node(schema), rows, is_avro):
        match node.type:
            case Array(items) as array if not is_nullable(items) and of_type(items_of(values), NoneType):
                yield array
            case Map(items) as mapping if not is_nullable(items) and of_type(_map_values(values), NoneType):
                yield mapping


def _unwrapped(values: Values, branch: str) -> Values:
    """Avro's own JSON encoding puts a union's value in an object, under the name of its branch."""
    return {
        number: [each[branch] if type(each) is dict and each.keys() == {branch} else each for each in own]
        for number, own in values.items()
    }


def _map_values(values: Values) -> Values:
    return pooled(by_key(values).values())


def _unknown_keys(schema: Type, rows: Values, is_avro: bool) -> Iterator[_Unknown]:
    for node, values in _visit(Node(schema), rows, is_avro):
        if isinstance(node.type, Record) and node.is_expanded_record and not node.type.extra:
            keys, names = by_key(values), {field.name for field in node.fields}
            if new := {key: keys[key] for key in keys if key not in names and can_name_a_feature(key)}:
                yield _Unknown(node.type, node.path.depth, new, names & keys.keys())


def _new_paths(unknown: list[_Unknown]) -> dict[int, set[int]]:
    paths: dict[int, set[int]] = {}
    for each in unknown:
        for key, values in each.new.items():
            for number, own in values.items():
                paths.setdefault(number, set()).update(key_paths(({key: one} for one in own), id(each)))
    return paths


def _add_keys(unknown: _Unknown) -> bool:
    """Return whether the record has grown."""
    record, messages = unknown.record, len(pooled(unknown.new.values()))
    names = {field.name for field in record.fields}  # An Avro schema may use the record in several places.
    new = {key: values for key, values in unknown.new.items() if key not in names}
    if keeps_changing(new, messages):
        fields, record.extra = infer_fields(common_keys(new, messages), unknown.depth), other_keys()
    elif (fields := infer_fields(new, unknown.depth)) and _follow_passing_keys(fields, unknown):
        fields, record.extra = [], other_keys()
    record.fields += fields
    return bool(fields or record.extra)


def _follow_passing_keys(fields: list[Field], unknown: _Unknown) -> bool:
    """Whether the new fields continue a run of like ones, none of which has come again.

    That is how ever-changing keys look when messages come one at a time.
    """
    kind = _kind(fields[0])
    earlier = takewhile(lambda each: each.name not in unknown.known, reversed(unknown.record.fields))
    run = [field.name for field in takewhile(lambda each: _kind(each) == kind, earlier)]
    are_ids = look_like_ids([*run[:_PASSING_IDS], *(field.name for field in fields)])
    return len(run) >= (_PASSING_IDS if are_ids else _PASSING_WORDS)


def _kind(field: Field) -> str:
    kind = (sole_type(field.type) or field.type).kind
    return "double" if kind == "long" else kind


def _name_records(schema: Type, new: set[Type | Field]) -> None:
    """In Avro, records of one name are one type."""
    taken = {each.full_name for each in descendants(schema) if isinstance(each, Named)}
    names = (name for number in count() if (name := f"Object{number}") not in taken)
    for each in descendants(schema):
        if isinstance(each, Record) and each in new:
            each.full_name = next(names)


def integer_with_fraction(schema: Type, body: bytes, selected: Container[str]) -> str | None:
    """The source of a feature that holds integers, where this message has some other number."""
    for node, values in _visit(Node(schema), parse_sample([body]).rows, is_avro=False):
        is_integer = isinstance(node.type, Primitive) and node.type.kind == "long" and not node.type.time
        if is_integer and node.path.name in selected and any(map(needs_float, values.values())):
            return node.path.name
    return None


class GrowingDecoder:
    """A JsonDecoder that, given a `growth`, reports what messages add to the reader as UnknownFields.

    It takes the new keys of a batch together, so they get one version, and types that suit all its messages.
    """

    def __init__(
        self,
        new_decoder: Callable[[Callable[[bytes], Fault | None] | None], JsonDecoder],
        growth: Growth | None,
        has_room: bool,
        remedy: Callable[[bytes], str | None],
    ) -> None:
        """`new_decoder` takes `on_unknown_keys`. `remedy` may know one for a message of a wrong type."""
        self._growth, self._remedy = growth, remedy
        self._dropping = new_decoder(None)
        self._asking = new_decoder(self._on_unknown_keys) if growth and has_room else self._dropping
        self._gives_up = False
        self.compile = self._dropping.compile

    def decode(self, bodies: Bodies, plans: Sequence[JsonPlan]) -> Rows:
        rows = self._asking.decode(bodies, plans)
        if asked := sorted(index for index, fault in rows.faults.items() if fault is _HAS_UNKNOWN_KEYS):
            rows = self._with_keys(rows, asked, bodies, plans)
        explained: dict[str, Fault] = {}
        for index, fault in rows.faults.items():
            if fault.reason == Reason.WRONG_TYPE:
                if fault.detail not in explained and len(explained) < _MOST_EXPLAINED_FAULTS:
                    explained[fault.detail] = self._explained(fault, _text(bodies, index))
                rows.faults[index] = explained.get(fault.detail, fault)
        return rows

    def _on_unknown_keys(self, text: bytes) -> Fault | None:
        return None if self._gives_up else _HAS_UNKNOWN_KEYS

    def _with_keys(self, rows: Rows, asked: list[int], bodies: Bodies, plans: Sequence[JsonPlan]) -> Rows:
        assert self._growth is not None
        is_waiting = False
        for first in range(0, len(asked), SAMPLE_MESSAGES):
            texts = [_text(bodies, index) for index in asked[first : first + SAMPLE_MESSAGES]]
            if grown := self._growth.with_keys_of(texts):
                return rows._replace(faults=rows.faults | dict.fromkeys(asked, UnknownFields(grown)))
            is_waiting |= self._growth.is_waiting
        if is_waiting or rows.bodies_read < len(bodies):
            return self._dropping.decode(_only_first(rows.bodies_read, bodies), plans)
        self._gives_up = True  # The decoder then asks about these keys no more.
        try:
            return self._asking.decode(bodies, plans)
        finally:
            self._gives_up = False

    def _explained(self, fault: Fault, text: bytes) -> Fault:
        """Growth comes first, since messages with the same fault share the answer and may need no more."""
        if grown := self._growth and self._growth.with_nulls_of(text):
            return UnknownFields(grown)
        remedy = self._remedy(text)
        return Fault(fault.reason, f"{fault.detail}; {remedy}") if remedy else fault


def _only_first(count: int, bodies: Bodies) -> Bodies:
    """The rest have not been looked at for new keys."""
    arrays = {name: getattr(bodies, name)[:count] for name in ("starts", "ends", "plans", "record_counts")}
    return replace(bodies, **arrays)


def _text(bodies: Bodies, index: int) -> bytes:
    return bodies.data[bodies.starts[index] : bodies.ends[index]]
