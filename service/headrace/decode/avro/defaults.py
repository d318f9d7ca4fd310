"""Encodes a field's default, so that the kernel can read it like any other value.

fastavro cannot: a default spells bytes as text, and a union's value without naming its branch.
"""

import struct
from contextlib import suppress
from typing import Any

import numpy as np

from headrace.decode.avro.schema import Array, Enum, Field, Fixed, Map, Record, Type, Union
from headrace.decode.format import MAX_SCHEMA_BYTES
from headrace.errors import SchemaError
from headrace.features.places import MAX_NESTING

_MAX_VALUES = 200_000
_INTEGER_BITS = {"int": 32, "long": 64}
_NON_FINITE = ("NaN", "Infinity", "-Infinity")


def encode_default(field: Field) -> bytes | None:
    """None if there is no default, or it does not fit the field's type."""
    try:
        return _Encoder(field.name).encode(field.type, field.default, 0)
    except (ValueError, OverflowError):
        return None


def _long(value: int) -> bytes:
    bits, encoded = (value << 1) ^ (value >> 63), bytearray()
    while bits > 0x7F:
        encoded.append(bits & 0x7F | 0x80)
        bits >>= 7
    return bytes([*encoded, bits])


def _sized(content: bytes) -> bytes:
    return _long(len(content)) + content


def _block(items: list[bytes]) -> bytes:
    return (_long(len(items)) + b"".join(items) if items else b"") + _long(0)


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
                        return _long(index) + self.encode(branch, value, depth)
            case Array(), list():
                return _block([self.encode(schema.items, item, depth) for item in value])
            case Map(), dict():
                pairs = value.items()
                return _block(
                    [_sized(key.encode()) + self.encode(schema.values, each, depth) for key, each in pairs]
                )
            case Record(), dict():
                fields = schema.fields
                return b"".join(self.encode(f.type, value.get(f.name, f.default), depth) for f in fields)
        return _scalar(schema, value)


def _scalar(schema: Type, value: Any) -> bytes:
    is_number = type(value) in (int, float) or value in _NON_FINITE
    match schema.kind, value:
        case "null", None:
            return b""
        case "boolean", bool():
            return bytes([value])
        case "int" | "long", int() if (
            is_number and max(value, ~value).bit_length() < _INTEGER_BITS[schema.kind]
        ):
            return _long(value)
        case "float", _ if is_number:
            with np.errstate(over="ignore"):
                return np.float32(float(value)).tobytes()
        case "double", _ if is_number:
            return struct.pack("<d", float(value))
        case "string", str():
            return _sized(value.encode())
        case "bytes", str():
            return _sized(value.encode("latin-1"))
        case "fixed", str() if isinstance(schema, Fixed) and len(value) == schema.size:
            return value.encode("latin-1")
        case "enum", str() if isinstance(schema, Enum):
            return _long(schema.symbols.index(value))
    raise ValueError("the default does not fit its type")
