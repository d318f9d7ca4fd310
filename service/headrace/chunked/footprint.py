"""Estimates the memory that parsing a chunk would take, without parsing it.

Two bytes can encode an empty message, for which the parser sets aside room for every field of its type.
"""

from typing import Any

import numpy as np

from headrace.chunked.merging import MAX_DEPTH
from headrace.chunked.protos import MergeError
from headrace.chunked.wire import FIXED32_BYTES, FIXED64_BYTES, WIRE_TYPE_BITS, WireType
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.varint import read_varint

_MESSAGE_BYTES = 32
_FIELD_BYTES = 16
_NUMBER_BITS = 32
_UNKNOWN = -1
_INVALID = -1


class Footprints:
    """For one root type, and every type that it can hold."""

    def __init__(self, root: Any) -> None:
        self._indexes = {root.full_name: 0}
        types, children = [root], {}
        for index, owner in enumerate(types):  # The list grows as types are found.
            if owner.GetOptions().message_set_wire_format:
                raise MergeError(f"{owner.full_name} is a MessageSet, which can only be sent as bytes")
            for field in (*owner.fields, *owner.file.pool.FindAllExtensions(owner)):
                if (child := field.message_type) is None:
                    continue
                if self._indexes.setdefault(child.full_name, len(types)) == len(types):
                    types.append(child)
                children[index << _NUMBER_BITS | field.number] = self._indexes[child.full_name]
        self._fields = np.array(sorted(children), np.int64)
        self._children = np.array([children[field] for field in sorted(children)], np.int64)
        self._sizes = np.array([_MESSAGE_BYTES + _FIELD_BYTES * len(each.fields) for each in types], np.int64)
        self.widest_bytes = int(self._sizes.max())

    def of(self, chunk: bytes | memoryview, type_name: str) -> int:
        """The room for the messages inside a chunk. Its strings and numbers grow only with its length."""
        kinds, ends = np.empty((2, MAX_DEPTH + 1), np.int64)
        kinds[0], ends[0] = self._indexes[type_name], len(chunk)
        total = _add_up(as_bytes(chunk), self._fields, self._children, self._sizes, kinds, ends)
        if total == _INVALID:
            raise MergeError(f"a chunk is not a valid {type_name}")
        return total


@helper
def _child(fields: Ints, children: Ints, kind: int, number: int) -> int:
    wanted = kind << _NUMBER_BITS | number
    low, high = 0, len(fields)
    while low < high:
        middle = (low + high) // 2
        if fields[middle] == wanted:
            return int(children[middle])
        low, high = (middle + 1, high) if fields[middle] < wanted else (low, middle)
    return _UNKNOWN


@helper
def _value_span(data: Bytes, pos: int, end: int, wire_type: int) -> tuple[int, int]:
    """Where the value after a tag starts and ends. A group's tags have no value of their own."""
    size = 0
    if wire_type == WireType.VARINT:
        _, pos = read_varint(data, pos, end)
    elif wire_type == WireType.DELIMITED:
        size, pos = read_varint(data, pos, end)
    elif wire_type == WireType.FIXED64:
        size = FIXED64_BYTES
    elif wire_type == WireType.FIXED32:
        size = FIXED32_BYTES
    return (pos, pos + size) if pos >= 0 and 0 <= size <= end - pos else (_INVALID, _INVALID)


@kernel
def _add_up(data: Bytes, fields: Ints, children: Ints, sizes: Ints, kinds: Ints, ends: Ints) -> int:
    """`kinds` and `ends` are a stack, with the type and the end of each message that is open."""
    total = pos = depth = 0
    while depth >= 0:
        if pos == ends[depth]:
            depth -= 1
            continue
        tag, pos = read_varint(data, pos, ends[depth])
        if pos < 0 or tag >> _NUMBER_BITS:
            return _INVALID
        number, wire_type = divmod(tag, 1 << WIRE_TYPE_BITS)
        start, pos = _value_span(data, pos, ends[depth], wire_type)
        child = _child(fields, children, kinds[depth], number)
        opens_group = wire_type == WireType.START_GROUP
        opens = opens_group or (wire_type == WireType.DELIMITED and child != _UNKNOWN)
        if start == _INVALID or (opens and depth == MAX_DEPTH):
            return _INVALID
        if opens:
            total += 0 if child == _UNKNOWN else sizes[child]
            depth += 1
            kinds[depth], ends[depth] = child, ends[depth - 1] if opens_group else pos
            pos = start
        elif wire_type == WireType.END_GROUP:
            depth -= 1
    return total if pos == len(data) else _INVALID
