"""Connect's and Debezium's decimals and times in a type tree, and the plain types that stand for them.

A dataset's reader schema has only plain types. How a value is written is then each writer's own affair, so a
column can go from one kind of decimal or time to another.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from headrace.decode.resolution import exclusion, pair_fields
from headrace.decode.types import (
    NO_DEFAULT,
    Array,
    Decimal,
    Field,
    Map,
    Node,
    Primitive,
    Record,
    Type,
    Union,
    branch_types,
    decimal_of,
    descendants,
)
from headrace.errors import IncompatibleSchema
from headrace.features.feature import LogicalType
from headrace.features.time_text import INVALID, read_times

CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"
VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
_NANO_TIME = "io.debezium.time.NanoTime"

_TIMES = {
    ("org.apache.kafka.connect.data.Date", "int"): LogicalType.DATE,
    ("org.apache.kafka.connect.data.Time", "int"): LogicalType.TIME_MILLIS,
    ("org.apache.kafka.connect.data.Timestamp", "long"): LogicalType.TIMESTAMP_MILLIS,
    ("io.debezium.time.Date", "int"): LogicalType.DATE,
    ("io.debezium.time.Time", "int"): LogicalType.TIME_MILLIS,
    ("io.debezium.time.MicroTime", "long"): LogicalType.TIME_MICROS,
    ("io.debezium.time.Timestamp", "long"): LogicalType.LOCAL_TIMESTAMP_MILLIS,
    ("io.debezium.time.MicroTimestamp", "long"): LogicalType.LOCAL_TIMESTAMP_MICROS,
    ("io.debezium.time.NanoTimestamp", "long"): LogicalType.LOCAL_TIMESTAMP_NANOS,
}
_TEXT_TIMES: dict[str | None, LogicalType] = {
    "io.debezium.time.ZonedTimestamp": LogicalType.TIMESTAMP_MICROS,
    "io.debezium.time.ZonedTime": LogicalType.TIME_MICROS,
    "io.debezium.time.IsoDate": LogicalType.DATE,
    "io.debezium.time.IsoTime": LogicalType.TIME_MICROS,
    "io.debezium.time.IsoTimestamp": LogicalType.LOCAL_TIMESTAMP_MICROS,
}
_MAX_DEFAULT_SCALE = 300


def only_type(schema: Type) -> Type | None:
    """The type of a value that is not null, if it can have just one."""
    others = [each for each in branch_types(schema) if each.kind != "null"]
    return others[0] if len(others) == 1 else None


def text_time_unit(schema: Type) -> LogicalType | None:
    """For a time that is written as text, the unit of the number that it becomes."""
    if isinstance(schema, Primitive) and schema.kind == "string":
        return _TEXT_TIMES.get(schema.connect_name)
    return None


def is_variable_decimal(schema: Type) -> bool:
    if not isinstance(schema, Record) or schema.full_name != VARIABLE_DECIMAL:
        return False
    return {field.name: field.type.kind for field in schema.fields} == {"scale": "int", "value": "bytes"}


def name_times(schema: Type) -> Type:
    """Give each number that Connect calls a time its unit, in place."""
    for each in descendants(schema):
        if isinstance(each, Primitive) and each.connect_name and not each.time:
            each.time = _TIMES.get((each.connect_name, each.kind))
    return schema


def make_plain(schema: Type, kept: Collection[Type] = ()) -> Type:
    """Replace each time as text, and each decimal that Avro cannot describe. The tree is used up."""
    return substitute(schema, lambda each, default: None if each in kept else _plain(each, default))


Substitute = Callable[[Type, Any], tuple[Type, Any] | None]
"""From a type and its field's default to another type and its default, or to None to leave them."""


def substitute(schema: Type, choose: Substitute) -> Type:
    """Replace types in place, except in a union of several, whose branches would then be called otherwise."""

    def replaced(old: Type, default: Any = NO_DEFAULT) -> tuple[Type, Any]:
        if (only := only_type(old)) is None or (new := choose(only, default)) is None:
            return old, default
        if isinstance(old, Union):
            return Union([new[0] if each is only else each for each in old.branches], old.names), new[1]
        return new

    for each in list(descendants(schema)):
        match each:
            case Field():
                each.type, each.default = replaced(each.type, each.default)
            case Array():
                each.items = replaced(each.items)[0]
            case Map():
                each.values = replaced(each.values)[0]
    return replaced(schema)[0]


def _plain(schema: Type, default: Any) -> tuple[Type, Any] | None:
    if unit := text_time_unit(schema):
        kind = "int" if unit == LogicalType.DATE else "long"
        return Primitive(kind, time=unit), _time_default(default, unit)
    if is_variable_decimal(schema):
        if isinstance(default, dict):
            return _plain_decimal(default.get("scale"), default.get("value"))
        return _plain_decimal(0, default)
    if (decimal := decimal_of(schema)) and not 0 <= decimal.scale <= decimal.precision:
        return _plain_decimal(decimal.scale, default)
    return None


def _time_default(default: Any, unit: LogicalType) -> Any:
    if not isinstance(default, str):
        return default
    text = default.encode(errors="replace")
    (number,) = read_times(text, np.array([[0, len(text)]]), unit).tolist()
    return NO_DEFAULT if number == INVALID else number


def _plain_decimal(scale: Any, default: Any) -> tuple[Type, Any]:
    """Only the default is read under the reader's scale."""
    if isinstance(default, str) and type(scale) is int and abs(scale) <= _MAX_DEFAULT_SCALE:
        with suppress(UnicodeEncodeError):
            unscaled = int.from_bytes(default.encode("latin-1"), signed=True) * 10 ** max(-scale, 0)
            return Primitive("bytes", Decimal(max(scale, 1), max(scale, 0))), unscaled_text(unscaled)
    return Primitive("bytes", Decimal(1, 0)), None if default is None else NO_DEFAULT


def unscaled_text(unscaled: int) -> str:
    """A decimal's integer, as the default in an Avro schema gives it."""
    return unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True).decode("latin-1")


def paired_values(read: Node, written: Type) -> Iterator[tuple[Node, Type]]:
    """Each of the reader's types that is one feature, with the type that the writer has in its place."""
    ours, theirs = (
        [each.node for each in read.branches() if each.node.type.kind != "null"],
        only_type(written),
    )
    if len(ours) != 1 or theirs is None:
        return
    (node,) = ours
    match node.type, theirs:
        case Record(), Record():
            pairs = pair_fields(theirs.fields, node.fields)
            for field in theirs.fields:
                if field.name in pairs:
                    yield from paired_values(node.child(pairs[field.name]), field.type)
        case (Array(), Array(items=inner)) | (Map(), Map(values=inner)):
            yield from paired_values(node.items(), inner)
        case _:
            yield node, theirs


def check_nano_time(read: Node, written: Type) -> None:
    """A time of day in nanoseconds has no logical type, so nothing would convert it to or from another."""
    if not (isinstance(read.type, Primitive) and isinstance(written, Primitive)):
        return
    for one, other in ((read.type, written), (written, read.type)):
        if one.connect_name == _NANO_TIME and (other.time or text_time_unit(other)):
            raise IncompatibleSchema(
                f"{read.path.name} has changed between nanoseconds of a day and another unit; "
                f"{exclusion(read)}, or write to a new output.path"
            )
