"""Avro's binary encoding of the values that JSON spells."""

import struct
from typing import Any

import numpy as np

from headrace.decode.avro.schema import Enum, Fixed, Type
from headrace.kernels.varint import BITS_PER_BYTE, MORE, PAYLOAD

_INTEGER_BITS = {"int": 32, "long": 64}
_NON_FINITE = ("NaN", "Infinity", "-Infinity")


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
