"""Encodes a field's default, so that the kernel can read it like any other value.

fastavro cannot: a default spells bytes as text, and a union's value without naming its branch.
"""

from contextlib import suppress
from typing import Any

from headrace.decode.avro.encoding import encode_block, encode_long, encode_scalar, encode_sized
from headrace.decode.avro.schema import Array, Field, Map, Record, Type, Union
from headrace.decode.format import MAX_SCHEMA_BYTES
from headrace.errors import SchemaError
from headrace.features.places import MAX_NESTING

_MAX_VALUES = 200_000


def encode_default(field: Field) -> bytes | None:
    """None if there is no default, or it does not fit the field's type."""
    try:
        return _Encoder(field.name).encode(field.type, field.default, 0)
    except (ValueError, OverflowError):
        return None


class _Encoder:
    """Counts its work, since defaults that leave out fields with defaults can double at each level."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._values = 0

    def encode(self, schema: Type, value: Any, depth: int) -> bytes:
        self._values += 1
        within_limits = self._values <= _MAX_VALUES and depth <= 2 * MAX_NESTING
        encoded = self._compound(schema, value, depth + 1) if within_limits else None
        if encoded is None or len(encoded) > MAX_SCHEMA_BYTES:
            raise SchemaError(f"the default of {self._name} expands past the limits of a schema")
        return encoded

    def _compound(self, schema: Type, value: Any, depth: int) -> bytes:
        match schema, value:
            case Union(), _:
                for index, branch in enumerate(schema.branches):
                    with suppress(ValueError):
                        return encode_long(index) + self.encode(branch, value, depth)
            case Array(), list():
                return encode_block([self.encode(schema.items, item, depth) for item in value])
            case Map(), dict():
                pairs = value.items()
                return encode_block(
                    [
                        encode_sized(key.encode()) + self.encode(schema.values, each, depth)
                        for key, each in pairs
                    ]
                )
            case Record(), dict():
                fields = schema.fields
                return b"".join(self.encode(f.type, value.get(f.name, f.default), depth) for f in fields)
        return encode_scalar(schema, value)
