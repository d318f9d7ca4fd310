"""Encodes a JSON value as Avro, and names the field that does not fit.

A union's value may be plain, or wrapped in its branch's name as Avro's own JSON encoding has it. fastavro
takes one form or the other, drops unknown keys in silence, and does not say where a value went wrong.
"""

import decimal
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from headrace.decode.avro.encoding import (
    encode_block,
    encode_default,
    encode_long,
    encode_scalar,
    encode_sized,
)
from headrace.decode.avro.schema import describe
from headrace.decode.types import (
    NO_DEFAULT,
    STRING,
    Array,
    Enum,
    Field,
    Fixed,
    Map,
    Named,
    Primitive,
    Record,
    Type,
    Union,
    branch_types,
    decimal_of,
)
from headrace.errors import Fault, Reason
from headrace.features.naming import MAX_NESTING
from headrace.produce.times import time_example, time_number
from headrace.text import did_you_mean

_MAX_SHOWN_CHARS = 40
_NUMBER_AS_TEXT = re.compile(r"-?\d+(\.\d+|\d)")
_NUMBER = re.compile(r"-?((0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|Infinity)|NaN", re.ASCII)
_NUMBER_KINDS = ("int", "long", "float", "double")
_MAX_TRIES = 100_000
_LARGEST = {"float": decimal.Decimal("3.4028235e38"), "double": decimal.Decimal(sys.float_info.max)}


def parse_json(line: bytes) -> Any:
    """Numbers keep their digits, for decimals."""
    with translating_json_errors():
        return json.loads(line.decode(), parse_float=decimal.Decimal, object_pairs_hook=_without_repeats)


def quoted_number(text: str) -> decimal.Decimal | None:
    """With all its digits. Raises ArithmeticError for an exponent past any limit."""
    return decimal.Decimal(text) if _NUMBER.fullmatch(text) else None


@contextmanager
def translating_json_errors() -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise Fault(
            Reason.MALFORMED, f"column {error.colno}: {error.msg}; each line is one JSON value"
        ) from None
    except (ValueError, ArithmeticError, RecursionError):
        raise Fault(Reason.OVER_LIMIT, "a number is too long, or the nesting too deep") from None


class DecimalTexts:
    """A decimal's text is a quoted number or raw bytes. "12" could be either, so no input may mix them."""

    def __init__(self) -> None:
        self._are_numbers: bool | None = None

    def check(self, is_number: bool, path: str) -> None:
        if self._are_numbers not in (None, is_number):
            raise Fault(
                Reason.WRONG_TYPE,
                f"{path or 'the value'}: some decimals are quoted numbers, and others are raw bytes, as a "
                "single character always is. Write them as numbers with no quotes",
            )
        self._are_numbers = is_number


def encode(schema: Type, value: Any, decimals: DecimalTexts | None = None) -> bytes:
    return _ValueEncoder(decimals or DecimalTexts()).encode(schema, value, "", 0)


class _ValueEncoder:
    """Counts the branches that it tries in vain, since unions of records can double them at each level."""

    def __init__(self, decimals: DecimalTexts) -> None:
        self._decimals = decimals
        self._failed_tries = 0

    def encode(self, schema: Type, value: Any, path: str, depth: int) -> bytes:
        if depth > MAX_NESTING:
            raise Fault(Reason.OVER_LIMIT, f"it is nested past the limit of {MAX_NESTING} levels")
        match schema, value:
            case Union(), _:
                return self._union(schema, value, path, depth)
            case Record(), dict():
                return self._record(schema, value, path, depth + 1)
            case Array(), list():
                items = enumerate(value)
                return encode_block(
                    [self.encode(schema.items, item, f"{path}[{at}]", depth + 1) for at, item in items]
                )
            case Map(), dict():
                return encode_block([self._pair(schema, *pair, path, depth + 1) for pair in value.items()])
        encoded = _leaf(schema, value, path)
        if decimal_of(schema) and isinstance(value, str):
            self._decimals.check(_is_read_from_text(schema, value), path)
        return encoded

    def _record(self, schema: Record, value: dict[str, Any], path: str, depth: int) -> bytes:
        names, prefix = [field.name for field in schema.fields], f"{path}." if path else ""
        if unknown := sorted(value.keys() - names):
            hint = did_you_mean(unknown[0], names)
            raise Fault(Reason.WRONG_TYPE, f"the schema has no field {prefix + unknown[0]!r}{hint}")
        return b"".join(
            self.encode(field.type, value[field.name], prefix + field.name, depth)
            if field.name in value
            else _absent(field, prefix + field.name)
            for field in schema.fields
        )

    def _pair(self, schema: Map, key: str, value: Any, path: str, depth: int) -> bytes:
        return _leaf(STRING, key, path) + self.encode(schema.values, value, f"{path}[{key!r}]", depth)

    def _union(self, schema: Union, value: Any, path: str, depth: int) -> bytes:
        faults = []
        for index, content in _candidates(schema, value):
            try:
                return encode_long(index) + self.encode(schema.branches[index], content, path, depth)
            except Fault as fault:
                self._failed_tries += isinstance(content, dict | list)
                if fault.reason == Reason.OVER_LIMIT:
                    raise
                faults.append(fault)
        if self._failed_tries > _MAX_TRIES:
            raise Fault(Reason.OVER_LIMIT, f"{path}: too many union branches to try; name them in the JSON")
        raise faults[0] if len(faults) == 1 else _mismatch(schema, value, path)


def _candidates(schema: Union, value: Any) -> list[tuple[int, Any]]:
    """The branches that the value may be for, likeliest first, each with its content."""
    wrapped, plain = [], []
    for index, branch in enumerate(schema.branches):
        names = {branch.full_name, branch.short_name} if isinstance(branch, Named) else {branch.kind}
        if isinstance(value, dict) and len(value) == 1 and value.keys() <= names:
            wrapped.append((index, next(iter(value.values()))))
        takes = (value is None) == (branch.kind == "null")
        if takes and isinstance(value, dict) == isinstance(branch, Record | Map):
            plain.append((index, value))
    # A plain number keeps its digits: a float comes last, and a double before it.
    plain.sort(key=lambda each: {"double": 1, "float": 2}.get(schema.branches[each[0]].kind, 0))
    # Text is read as a number or a time only if no branch takes it as text.
    plain.sort(key=lambda each: _is_read_from_text(schema.branches[each[0]], value))
    return wrapped + plain


def _is_read_from_text(schema: Type, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return bool(_NUMBER_AS_TEXT.fullmatch(value)) if decimal_of(schema) else schema.kind in _NUMBER_KINDS


def _absent(field: Field, path: str) -> bytes:
    if field.default is not NO_DEFAULT and (default := encode_default(field)) is not None:
        return default
    kinds = [branch.kind for branch in field.type.branches] if isinstance(field.type, Union) else []
    if "null" not in kinds:
        raise Fault(Reason.WRONG_TYPE, f"{path} is missing, and has no default")
    return encode_long(kinds.index("null"))


def _leaf(schema: Type, given: Any, path: str) -> bytes:
    with suppress(ValueError, ArithmeticError):
        value: Any = _from_text(schema, given) if _is_read_from_text(schema, given) else given
        is_number = type(value) in (int, decimal.Decimal)
        if decimal_of(schema) and is_number:
            return _decimal(schema, decimal.Decimal(value))
        if is_number and schema.kind in _LARGEST and abs(value) > _LARGEST[schema.kind]:
            raise OverflowError  # It would become infinite.
        if isinstance(value, decimal.Decimal):
            # pandas writes 3.0 in a column of integers that has a gap.
            is_whole = schema.kind in ("int", "long") and abs(value) < 2**63 and value == int(value)
            return encode_scalar(schema, int(value) if is_whole else float(value))
        return encode_scalar(schema, value)
    raise _mismatch(schema, given, path)


def _from_text(schema: Type, text: str) -> int | float | decimal.Decimal:
    if (number := quoted_number(text)) is not None:
        return float(number) if not number.is_finite() else number if text.strip("-0123456789") else int(text)
    if isinstance(schema, Primitive) and schema.time:
        return time_number(text, schema.time)
    raise ValueError("it is not a number")


def _decimal(schema: Type, value: decimal.Decimal) -> bytes:
    digits = decimal_of(schema)
    assert digits is not None
    exactly = decimal.Context(prec=digits.precision, traps=[decimal.Inexact, decimal.InvalidOperation])
    unscaled = int(exactly.quantize(value, exactly.scaleb(1, -digits.scale)).scaleb(digits.scale, exactly))
    if isinstance(schema, Fixed):
        return unscaled.to_bytes(schema.size, signed=True)
    return encode_sized(unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True))


def _mismatch(schema: Type, value: Any, path: str) -> Fault:
    shown = str(value) if isinstance(value, decimal.Decimal) else json.dumps(value, default=float)
    shown = shown if len(shown) <= _MAX_SHOWN_CHARS else f"{shown[:_MAX_SHOWN_CHARS]}..."
    wanted = describe(schema)
    if digits := decimal_of(schema):
        wanted += f" of {digits.precision} digits, {digits.scale} after the point"
    if units := [each.time for each in branch_types(schema) if isinstance(each, Primitive) and each.time]:
        wanted += f", as a number or as text such as {time_example(units[0])}"
    hint = did_you_mean(str(value), schema.symbols) if isinstance(schema, Enum) else ""
    return Fault(Reason.WRONG_TYPE, f"{path or 'the value'}: expected {wanted}, not {shown}{hint}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise Fault(Reason.MALFORMED, f"the key {key!r} appears twice")
        members[key] = value
    return members
