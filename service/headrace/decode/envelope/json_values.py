"""Rewrites a tape's tokens from the way that Connect writes values into what the plain types take.

A kernel labels each token with its place in the writer's schema. Then all the values of one place are
converted together.
"""

import string
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from headrace.decode.decimals import scaled_decimals
from headrace.decode.envelope.logical_types import is_variable_decimal, only_type, text_time_unit
from headrace.decode.json import scanner
from headrace.decode.json.numbers import byte_at, put_byte
from headrace.decode.json.program import NONE
from headrace.decode.json.scanner import END, KIND, SIZE, START, VALUE
from headrace.decode.json.tape import Tape, look_up, next_key
from headrace.decode.json.values import json_type_of
from headrace.decode.types import (
    Array,
    Enum,
    Fixed,
    Map,
    Node,
    Primitive,
    Record,
    Type,
    branch_types,
    decimal_of,
    is_nullable,
)
from headrace.features.feature import LogicalType
from headrace.features.time_text import INVALID, read_times
from headrace.kernels.jit import Bytes, Ints, helper, kernel

_MAX_SCALE = 2**31
_MAX_FIXED_BYTES = 2**16
_PAIR = ("key", "value")

# For each label, those of an array's items, of a map's values, and of the two items of a pair.
_ITEMS, _VALUES, _PAIR_KEY, _PAIR_VALUE = range(4)

_ALPHABET = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_SEXTETS = np.array([_ALPHABET.find(byte) for byte in range(256)])
_PADDING, _GROUP, _SEXTET_BITS, _BYTE_BITS = ord("="), 4, 6, 8


_Convert = Callable[[Tape, Ints], None]


class Spellings:
    """How one writer spells its values. Those of the `kept` types stay as they are written."""

    def __init__(self, written: Type, kept: Collection[Type]) -> None:
        self._kept = kept
        self._inner: list[list[int]] = []
        self._fields: list[tuple[int, bytes, int]] = []
        self._of_strings: dict[int, _Convert] = {}
        self._variable_decimals: list[tuple[int, int, int]] = []
        """The labels of each one's object, scale and value."""
        self._pairs: list[int] = []
        self._top = self._label(Node(written))

    def rewrite(self, tape: Tape, rows: Ints) -> None:
        """Values of other kinds, nulls among them, are left for the reader to judge."""
        if self._top == NONE:
            return
        labels, parents = np.full(len(tape.tokens), NONE), np.empty(len(tape.tokens), np.int64)
        labels[tape.roots[rows]] = self._top
        fields = tape.name_table(self._fields)
        _label_tokens(
            tape.text, tape.tokens, tape.roots[rows], np.array(self._inner), fields, labels, parents
        )
        labelled = np.flatnonzero(labels != NONE)
        labelled = labelled[np.argsort(labels[labelled], kind="stable")]
        bounds = np.searchsorted(labels[labelled], np.arange(len(self._inner) + 1))

        def having(label: int, kind: int | None = None) -> Ints:
            tokens = labelled[bounds[label] : bounds[label + 1]]
            return tokens if kind is None else tokens[tape.tokens[tokens, KIND] == kind]

        for label, convert in self._of_strings.items():
            convert(tape, having(label, scanner.STRING))
        for label, scale, value in self._variable_decimals:
            _variable_decimals(tape, having(label, scanner.OBJECT), having(scale), having(value), parents)
        if self._pairs:
            _pairs_to_objects(tape, np.concatenate([having(label, scanner.ARRAY) for label in self._pairs]))

    def _new_label(self, *inner: int) -> int:
        self._inner.append([*inner, *[NONE] * (_PAIR_VALUE + 1 - len(inner))])
        return len(self._inner) - 1

    def _label(self, written: Node, may_be_pair: bool = False) -> int:
        """NONE if no value at or under it needs converting."""
        schema = only_type(written.type)
        if schema is None or schema in self._kept:
            return NONE
        node = written._replace(type=schema)
        if convert := _string_conversion(schema):
            self._of_strings[label := self._new_label()] = convert
            return label
        if is_variable_decimal(schema):
            label, scale, value = (self._new_label() for _ in range(3))
            self._variable_decimals.append((label, scale, value))
            self._fields += [(label, b"scale", scale), (label, b"value", value)]
            return label
        if isinstance(schema, Array | Map):
            inner = self._label(node.items(), may_be_pair=isinstance(schema, Array))
            return NONE if inner == NONE else self._new_label(*[NONE] * isinstance(schema, Map), inner)
        return self._record(node, may_be_pair)

    def _record(self, node: Node, may_be_pair: bool) -> int:
        labels = {field.name: self._label(node.child(field)) for field in node.fields}
        if may_be_pair and tuple(labels) == _PAIR:  # A map whose keys are not strings is an array of pairs.
            self._pairs.append(label := self._new_label(NONE, NONE, *labels.values()))
        elif any(each != NONE for each in labels.values()):
            label = self._new_label()
        else:
            return NONE
        self._fields += [(label, name.encode(), each) for name, each in labels.items() if each != NONE]
        return label


def _string_conversion(schema: Type) -> _Convert | None:
    if unit := text_time_unit(schema):
        return partial(_times, unit)
    if decimal := decimal_of(schema):
        return lambda tape, tokens: _decimals(tape, tokens, tokens, np.full(len(tokens), decimal.scale))
    return _bytes if schema.kind in ("bytes", "fixed") else None


def _times(unit: LogicalType, tape: Tape, tokens: Ints) -> None:
    numbers = read_times(tape.text, tape.spans(tokens), unit)
    tape.tokens[tokens, KIND] = np.where(numbers == INVALID, scanner.NOT_A_TIME, scanner.INTEGER)
    tape.tokens[tokens, VALUE] = numbers


def _from_base64(tape: Tape, tokens: Ints, as_text: bool) -> tuple[Ints, Ints]:
    """Return (the spans of the bytes, which of them were not base64). As text, a byte is a character."""
    spans = tape.spans(tokens)
    tape.reserve(int(2 * spans[:, 1].sum()) + len(spans))
    tape.used = _decode_base64(tape.text, tape.used, spans, as_text)
    return np.maximum(spans, 0), np.flatnonzero(spans[:, 1] < 0)


def _bytes(tape: Tape, tokens: Ints) -> None:
    spans, bad = _from_base64(tape, tokens, as_text=True)
    tape.tokens[tokens, START], tape.tokens[tokens, END] = spans[:, 0], spans.sum(axis=1)
    tape.tokens[tokens[bad], KIND] = scanner.NOT_BASE64


def _decimals(tape: Tape, targets: Ints, strings: Ints, scales: Ints) -> None:
    spans, bad = _from_base64(tape, strings, as_text=False)
    tape.tokens[targets, VALUE] = scaled_decimals(tape.text, spans, scales).view(np.int64)
    tape.tokens[targets, KIND] = scanner.FLOAT
    tape.tokens[targets[bad], KIND] = scanner.NOT_A_DECIMAL


def _variable_decimals(tape: Tape, objects: Ints, scales: Ints, values: Ints, parents: Ints) -> None:
    def of_each_object(members: Ints) -> Ints:
        """Where it lacks the key, it stands for itself, which is of the wrong kind."""
        found = objects.copy()
        found[np.searchsorted(objects, parents[members])] = members
        return found

    scales, values = of_each_object(scales), of_each_object(values)
    numbers = tape.tokens[scales, VALUE]
    is_valid = (tape.tokens[scales, KIND] == scanner.INTEGER) & (tape.tokens[values, KIND] == scanner.STRING)
    is_valid &= (numbers >= -_MAX_SCALE) & (numbers <= _MAX_SCALE)
    tape.tokens[objects, KIND] = scanner.NOT_A_DECIMAL
    _decimals(tape, objects[is_valid], values[is_valid], numbers[is_valid])


def _pairs_to_objects(tape: Tape, arrays: Ints) -> None:
    """Put a key's token before each of the two items."""
    tokens = tape.tokens
    pairs = arrays[tokens[arrays, VALUE] == len(_PAIR)]
    tokens[pairs, KIND] = scanner.OBJECT
    keys = [(scanner.STRING, start := tape.append(name.encode()), start + len(name), 1, 1) for name in _PAIR]
    before = np.concatenate([pairs + 1, pairs + 1 + tokens[pairs + 1, SIZE]])
    ordered, firsts = np.sort(before), np.arange(len(tokens))
    inside = np.searchsorted(ordered, firsts + tokens[:, SIZE]) - np.searchsorted(ordered, firsts, "right")
    tokens[:, SIZE] += inside
    tape.roots = tape.roots + np.searchsorted(ordered, tape.roots, "right")
    tape.tokens = np.insert(tokens, before, np.repeat(keys, len(pairs), axis=0), axis=0)


def refuse_empty_deletes(tape: Tape, rows: Ints) -> None:
    """A deleted row may have only its key, but it must have some value."""
    roots = tape.roots[rows]
    _, _, _, members, sizes = tape.tokens[roots].T
    nulls = np.cumsum(tape.tokens[:, KIND] == scanner.NULL)
    is_empty = (sizes == 1 + 2 * members) & (nulls[roots + sizes - 1] - nulls[roots] == members)
    tape.tokens[roots[is_empty & (tape.tokens[roots, KIND] == scanner.OBJECT)], KIND] = scanner.EMPTY_DELETE


def zero_columns(reader: Type) -> dict[str, Any]:
    """In a deleted row, a column that cannot be null and has no value is zero, as it is in Avro."""
    row = only_type(reader)
    return _zero(row, ()) if isinstance(row, Record) else {}


def _zero(schema: Type, ancestors: tuple[Record, ...]) -> Any:
    match first := next(iter(branch_types(schema)), None):
        case None:
            return None
        case Record() if first not in ancestors:
            required = [field for field in first.fields if not is_nullable(field.type)]
            return {field.name: _zero(field.type, (*ancestors, first)) for field in required}
        case Primitive(is_time_text=True):
            return "1970-01-01T00:00:00Z"
        case Enum():
            return next(iter(first.symbols), None)
        case Fixed(decimal=None):
            return "\0" * min(first.size, _MAX_FIXED_BYTES)
    json_type: Callable[[], Any] = json_type_of(first)
    return "" if json_type is object else json_type()


@kernel
def _label_tokens(
    text: Bytes, tokens: Ints, roots: Ints, inner: Ints, fields: Ints, labels: Ints, parents: Ints
) -> None:
    """Each container that has a label gives labels to the values in it, which come after it."""
    for root in roots:
        for token in range(root, root + tokens[root, SIZE]):
            label, kind, each, end = (
                labels[token],
                tokens[token, KIND],
                token + 1,
                token + tokens[token, SIZE],
            )
            while label != NONE and kind == scanner.OBJECT and each < end:
                is_map = inner[label, _VALUES] != NONE
                labels[each + 1] = (
                    inner[label, _VALUES] if is_map else look_up(fields, text, tokens, each, label)
                )
                parents[each + 1], each = token, next_key(tokens, each)
            while label != NONE and kind == scanner.ARRAY and each < end:
                in_pair = _PAIR_KEY if each == token + 1 else _PAIR_VALUE
                labels[each] = max(inner[label, _ITEMS], inner[label, in_pair])
                each += tokens[each, SIZE]


@helper
def _put_decoded(text: Bytes, used: int, start: int, length: int, as_text: bool) -> int:
    """Return where the bytes end, or NONE."""
    if length % _GROUP:
        return NONE
    for _ in range(2):
        length -= int(length > 0 and byte_at(text, start + length - 1) == _PADDING)
    bits = count = 0
    for pos in range(start, start + length):
        sextet = _SEXTETS[byte_at(text, pos)]
        if sextet < 0:
            return NONE
        bits, count = bits << _SEXTET_BITS | sextet, count + _SEXTET_BITS
        if count >= _BYTE_BITS:
            count -= _BYTE_BITS
            byte, bits = bits >> count, bits & (1 << count) - 1
            used = scanner.put_utf8(text, used, byte) if as_text else put_byte(text, used, byte)
    return used


@kernel
def _decode_base64(text: Bytes, used: int, spans: Ints, as_text: bool) -> int:
    for span in range(len(spans)):
        end = _put_decoded(text, used, spans[span, 0], spans[span, 1], as_text)
        spans[span, 0], spans[span, 1] = used, NONE if end == NONE else end - used
        used = put_byte(text, max(used, end), scanner.QUOTE)  # As after every string of a tape.
    return used
