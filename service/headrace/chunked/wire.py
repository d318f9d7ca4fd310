"""Protobuf fields and their wire format, as far as splitting and merging need them."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, cast

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.unknown_fields import UnknownFieldSet

from headrace.kernels.varint import BITS_PER_BYTE, MORE, PAYLOAD

# Which member of FieldIndex.MapKey holds a key of each type.
_KEY_MEMBERS = {
    FieldDescriptor.CPPTYPE_STRING: "s",
    FieldDescriptor.CPPTYPE_BOOL: "boolean",
    FieldDescriptor.CPPTYPE_UINT32: "ui32",
    FieldDescriptor.CPPTYPE_UINT64: "ui64",
    FieldDescriptor.CPPTYPE_INT32: "i32",
    FieldDescriptor.CPPTYPE_INT64: "i64",
}

WIRE_TYPE_BITS = 3
FIXED64_BYTES = 8
FIXED32_BYTES = 4


def is_repeated(field: Any) -> bool:
    # Protobuf 5 has only `label`, and protobuf 7 only `is_repeated`.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def is_map(field: Any) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


def is_text_or_bytes(field: Any) -> bool:
    return bool(field.cpp_type == FieldDescriptor.CPPTYPE_STRING)


def map_value_field(field: Any) -> Any:
    return field.message_type.fields_by_name["value"]


def map_key_member(field: Any) -> str:
    return _KEY_MEMBERS[field.message_type.fields_by_name["key"].cpp_type]


class WireType(IntEnum):
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    START_GROUP = 3
    END_GROUP = 4
    FIXED32 = 5


_FIXED_BYTES = {WireType.FIXED64: FIXED64_BYTES, WireType.FIXED32: FIXED32_BYTES}


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > PAYLOAD:
        encoded.append(number & PAYLOAD | MORE)
        number >>= BITS_PER_BYTE
    encoded.append(number)
    return bytes(encoded)


def _tag(number: int, wire_type: int) -> bytes:
    return varint(number << WIRE_TYPE_BITS | wire_type)


def delimited(number: int, value: bytes | str) -> bytes:
    payload = value.encode() if isinstance(value, str) else value
    return _tag(number, WireType.DELIMITED) + varint(len(payload)) + payload


def encode_unknown_fields(message: Any) -> Iterator[bytes]:
    return map(_encode_unknown, cast(Iterable[Any], UnknownFieldSet(message)))


def _encode_unknown(field: Any) -> bytes:
    if field.wire_type == WireType.DELIMITED:
        return delimited(field.field_number, field.data)
    tag = _tag(field.field_number, field.wire_type)
    if field.wire_type == WireType.VARINT:
        return tag + varint(field.data)
    if field.wire_type == WireType.START_GROUP:
        return b"".join(
            [tag, *map(_encode_unknown, field.data), _tag(field.field_number, WireType.END_GROUP)]
        )
    return tag + int.to_bytes(field.data, _FIXED_BYTES[field.wire_type], "little")


def encode_field(owner: Any, field: Any, value: Any, key: Any = None) -> bytes:
    """Encode a singular value, one element or a list of numbers, as a field of the owner's type."""
    if is_text_or_bytes(field):
        return delimited(field.number, value)
    alone = type(owner)()
    if field.message_type is not None or is_repeated(field):
        _fill(
            alone.Extensions[field] if field.is_extension else getattr(alone, field.name), field, value, key
        )
    elif field.is_extension:
        alone.Extensions[field] = value
    else:
        setattr(alone, field.name, value)
    return serialize(alone)


def _fill(container: Any, field: Any, value: Any, key: Any) -> None:
    if field.message_type is None:
        container.extend(value)
    elif not is_map(field):
        target = container.add() if is_repeated(field) else container
        target.SetInParent()
        target.CopyFrom(value)
    elif map_value_field(field).message_type is None:
        container[key] = value
    else:
        container[key].CopyFrom(value)


def serialize(message: Any) -> bytes:
    """Serialize with maps in a fixed order, so that a message sent again is recognised as a repeat."""
    return bytes(message.SerializePartialToString(deterministic=True))


def surely_exceeds(message: Any, size: int) -> bool:
    """Whether a lower bound on the encoded size passes `size`. It stops as soon as it knows.

    ByteSize() would serialize the message: that triples its memory, and fails past 2 GiB.
    """
    unvisited = [iter([message])]
    while unvisited and size >= 0:
        value = next(unvisited[-1], None)
        if value is None:
            unvisited.pop()
        elif isinstance(value, bytes | str):
            size -= len(value)
        elif hasattr(value, "ListFields"):
            for field, content in value.ListFields():
                size -= len(content) if is_repeated(field) else 1
                unvisited.extend(_sizable_parts(field, content))
    return size < 0


def _sizable_parts(field: Any, content: Any) -> list[Iterator[Any]]:
    if is_map(field):
        return [iter(content), iter(content.values())]
    if field.message_type is None and not is_text_or_bytes(field):
        return []
    return [iter(content if is_repeated(field) else [content])]


def serialize_within(message: Any, size: int) -> bytes | None:
    """The message's encoding, or None if that is larger than `size`."""
    if surely_exceeds(message, size):
        return None
    encoded = serialize(message)
    return encoded if len(encoded) <= size else None
