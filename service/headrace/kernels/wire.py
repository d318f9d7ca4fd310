"""Protobuf's wire format. As with varints, a read that fails gives a negative position."""

from headrace.kernels.jit import Bytes, Ints, helper
from headrace.kernels.varint import CUT_SHORT, read_varint

VARINT, FIXED64, DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
WIRE_TYPE_BITS = 3
WIRE_TYPE_MASK = 7
MAX_FIELD_NUMBER = 2**29 - 1
FIXED32_BYTES = 4
FIXED64_BYTES = 8

# Failures besides a varint's own.
BAD_TAG = -3
GROUPS_TOO_DEEP = -4


@helper
def read_tag(data: Bytes, pos: int, end: int) -> tuple[int, int, int]:
    """Return (field number, wire type, next position)."""
    tag, pos = read_varint(data, pos, end)
    number, wire_type = tag >> WIRE_TYPE_BITS, tag & WIRE_TYPE_MASK
    if pos >= 0 and (number <= 0 or number > MAX_FIELD_NUMBER or wire_type > FIXED32):
        pos = BAD_TAG
    return number, wire_type, pos


@helper
def read_delimited(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    """Return where the contents start and end. The end is the next position."""
    length, start = read_varint(data, pos, end)
    if start < 0:
        return 0, start
    return start, start + length if 0 <= length <= end - start else CUT_SHORT


@helper
def _skip_value(data: Bytes, pos: int, end: int, wire_type: int) -> int:
    if wire_type == VARINT:
        return read_varint(data, pos, end)[1]
    if wire_type == DELIMITED:
        return read_delimited(data, pos, end)[1]
    pos += FIXED32_BYTES if wire_type == FIXED32 else FIXED64_BYTES
    return pos if pos <= end else CUT_SHORT


@helper
def skip_group(data: Bytes, pos: int, end: int, number: int, open_groups: Ints) -> tuple[int, int]:
    """Return (where its fields end, next position). `open_groups` is scratch, as long as groups may nest."""
    open_groups[0], depth, tag_at = number, 1, pos
    while depth and pos >= 0:
        tag_at = pos
        number, wire_type, pos = read_tag(data, pos, end)
        if pos < 0:
            break
        if wire_type == END_GROUP:
            depth -= 1
            pos = pos if open_groups[depth] == number else BAD_TAG
        elif wire_type != START_GROUP:
            pos = _skip_value(data, pos, end, wire_type)
        elif depth == len(open_groups):
            pos = GROUPS_TOO_DEEP
        else:
            open_groups[depth] = number
            depth += 1
    return tag_at, pos


@helper
def skip_field(data: Bytes, pos: int, end: int, number: int, wire_type: int, open_groups: Ints) -> int:
    """Pass over the value whose tag was just read."""
    if wire_type == START_GROUP:
        return skip_group(data, pos, end, number, open_groups)[1]
    return BAD_TAG if wire_type == END_GROUP else _skip_value(data, pos, end, wire_type)
