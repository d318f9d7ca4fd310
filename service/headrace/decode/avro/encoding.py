"""Encodes values that are given as JSON in binary Avro, so that the kernel reads a default like any value.

fastavro cannot: a default gives bytes as text, and a union's value without naming its branch.
"""

import struct
from contextlib import suppress
from typing import Any

import numpy as np

from headrace.decode.format import MAX_SCHEMA_BYTES
from headrace.decode.types import Array, Enum, Field, Fixed, Map, Record, Type, Union
from headrace.errors import SchemaError
from headrace.features.naming import MAX_NESTING
from headrace.kernels.varint import BITS_PER_BYTE, MORE, PAYLOAD

_INTEGER_BITS = {"int": 32, "long": 64}
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_MAX_VALUES = 200_000


def encode_long(value: int) -> bytes:
    bits, encoded = (value << 1) ^ (value >> 63), bytearray()
    while bits > PAYLOAD:
        encoded.append(bits & PAYLOAD | MORE)
        bits >>= BITS_PER_BYTE
    return bytes([*encoded, bits])


def encode_sized(content: bytes) -> bytes:
    return encode_long(len(content)) + content


def encode_block(items: list[bytes]) -> bytes:
    return (encode_long(len(items)) + b"".join(items) if items else b"") + encode_long(0)


def encode_scalar(schema: Type, value: Any) -> bytes:
    is_number = type(value) in (int, float) or value in _NON_FINITE
    match schema.kind, value:
        case "null", None:
            return b""
        case "boolean", bool():
            return bytes([value])
        case "int" | "long", int() if (
            is_number and max(value, ~value).bit_length() < _INTEGER_BITS[schema.kind]
        ):
            return encode_long(value)
        case "float", _ if is_number:
            with np.errstate(over="ignore"):
                return np.float32(float(value)).tobytes()
        case "double", _ if is_number:
            return struct.pack("<d", float(value))
        case "string", str():
            return encode_sized(value.encode())
        case "bytes", str():
            return encode_sized(value.encode("latin-1"))
        case "fixed", str() if isinstance(schema, Fixed) and len(value) == schema.size:
            return value.encode("latin-1")
        case "enum", str() if isinstance(schema, Enum):
            return encode_long(schema.symbols.index(value))
    raise ValueError("the value does not fit its type")


def encode_default(field: Field) -> bytes | None:
    """None if there is no default, or it does not fit the field's type."""
    try:
        return _DefaultEncoder(field.name).encode(field.type, field.default, 0)
    except (ValueError, OverflowError):
        return None


class _DefaultEncoder:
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
