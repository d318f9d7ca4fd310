"""Reads an Avro schema as a description of plain JSON, in which a union's value does not name its branch."""

import math
from collections import Counter
from contextlib import suppress
from typing import Any

from headrace.decode.avro import schema as avro
from headrace.decode.avro.defaults import encode_default
from headrace.decode.avro.features import features_of
from headrace.decode.json.shapes import (
    Array,
    Kind,
    Map,
    Member,
    Opaque,
    Record,
    Scalar,
    Shape,
    Single,
    union_of,
)

_Enclosing = tuple[avro.Record, ...]


def shape_of_avro_schema(schema: avro.Type, open_enums: bool) -> Shape:
    features_of(schema)  # It holds the schema to the limits, before anything is expanded.
    return _Translator(open_enums).shape(schema, ())


class _Translator:
    def __init__(self, open_enums: bool) -> None:
        self._open_enums = open_enums

    def shape(self, schema: avro.Type, enclosing: _Enclosing) -> Shape:
        choices = schema.branches if isinstance(schema, avro.Union) else [schema]
        typed = [choice for choice in choices if choice.kind != "null"]
        branches = [
            (name, self._single(each, enclosing)) for name, each in zip(_names(typed), typed, strict=True)
        ]
        return union_of(branches, nullable=len(typed) < len(choices))

    def _single(self, schema: avro.Type, enclosing: _Enclosing) -> Single:
        match schema:
            case avro.Record() if schema in enclosing:
                return Opaque(dict)
            case avro.Record():
                inside = (*enclosing, schema)
                return Record(tuple(self._member(field, inside) for field in schema.fields))
            case avro.Array():
                return Array(self.shape(schema.items, enclosing))
            case avro.Map():
                return Map(self.shape(schema.values, enclosing))
            case avro.Enum():
                symbols = None if self._open_enums else frozenset(schema.symbols)
                return Scalar(Kind.STRING, symbols=symbols, default_symbol=schema.default)
            case _ if avro.decimal_of(schema):
                return Scalar(Kind.DECIMAL)
            case avro.Fixed():
                return Scalar(Kind.BYTES, size=schema.size)
        return Scalar(Kind[schema.kind.upper()])

    def _member(self, field: avro.Field, enclosing: _Enclosing) -> Member:
        default = None if encode_default(field) is None else _as_json(field.type, field.default)
        return Member(field.name, self.shape(field.type, enclosing), default)


def _names(choices: list[avro.Type]) -> list[str]:
    short = [each.short_name if isinstance(each, avro.Named) else each.kind for each in choices]
    uses = Counter(short)
    return [
        each.full_name if isinstance(each, avro.Named) and uses[name] > 1 else name
        for each, name in zip(choices, short, strict=True)
    ]


def _as_json(schema: avro.Type, default: Any) -> Any:
    """A default is spelt as a message would be, but for decimals and numbers such as "NaN"."""
    if not isinstance(default, str):
        return default
    first = schema.branches[0] if isinstance(schema, avro.Union) else schema
    with suppress(ValueError):  # It belongs to a later branch.
        if decimal := avro.decimal_of(first):
            return float(f"{int.from_bytes(default.encode('latin-1'), signed=True)}e-{decimal.scale}")
        if first.kind in ("float", "double") and not math.isfinite(float(default)):
            return float(default)
    return default
