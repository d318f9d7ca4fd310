"""Confluent's framing: an id or a GUID, before the body or in a header, and for Protobuf the message type."""

from functools import partial

import numpy as np

from headrace.config import TopicConfig
from headrace.decode.format import SKIP
from headrace.decode.framing.unframed import ByteReader, Unframed, WriterKey, strip_prefixes
from headrace.errors import Fault, Reason
from headrace.features.naming import MAX_NESTING
from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.memory import load
from headrace.kernels.varint import read_zigzag
from headrace.messages import Messages

HEADER = "__value_schema_id"
_KEY_HEADER = "__key_schema_id"
ID_MAGIC, GUID_MAGIC = 0, 1
ID_BYTES, GUID_BYTES = 4, 16


def unframe_confluent(unframed: Unframed, messages: Messages, config: TopicConfig) -> None:
    bodies, has_indexes = unframed.bodies, config.format == "protobuf"
    parse = partial(_parse, has_indexes=has_indexes)
    named_by_header = _group_by_header(
        messages, bodies.plans, _KEY_HEADER if config.part == "key" else HEADER
    )
    for members in named_by_header.values():
        bodies.plans[members] = SKIP

    sizes = np.zeros(len(bodies), np.int64)
    _measure_prefixes(as_bytes(bodies.data), bodies.starts, bodies.ends, bodies.plans, has_indexes, sizes)
    strip_prefixes(unframed, sizes, parse, [bytes([ID_MAGIC]), bytes([GUID_MAGIC])])

    for header, members in named_by_header.items():
        try:
            bodies.plans[members] = unframed.index_of(parse(header))
        except Fault as fault:
            unframed.faults |= dict.fromkeys(members, Fault(fault.reason, f"in its header: {fault.detail}"))


def _group_by_header(messages: Messages, plans: Ints, name: str) -> dict[bytes, list[int]]:
    members: dict[bytes, list[int]] = {}
    for index, header in messages.header_values(name):
        if plans[index] != SKIP:
            members.setdefault(header, []).append(index)
    return members


def _parse(prefix: bytes, has_indexes: bool) -> WriterKey:
    cursor = ByteReader(prefix, "the registry prefix")
    (magic,) = cursor.take(1)
    if magic not in (ID_MAGIC, GUID_MAGIC):
        raise Fault(Reason.WRONG_FRAMING, "the first byte is not Confluent's magic byte")
    name = cursor.take(ID_BYTES if magic == ID_MAGIC else GUID_BYTES)
    indexes = _message_indexes(cursor) if has_indexes else ()
    return (
        WriterKey("id", int.from_bytes(name), indexes)
        if magic == ID_MAGIC
        else WriterKey("guid", name, indexes)
    )


def _message_indexes(cursor: ByteReader) -> tuple[int, ...]:
    count = cursor.long()
    indexes = tuple(cursor.long() for _ in range(count)) if 0 <= count <= MAX_NESTING else (-1,)
    if any(index < 0 for index in indexes):
        raise Fault(Reason.BAD_INDEX, "the Protobuf message indexes are not a path to a type")
    return indexes or (0,)


@kernel
def _measure_prefixes(
    data: Bytes, starts: Ints, ends: Ints, plans: Ints, has_indexes: bool, sizes: Ints
) -> None:
    """A prefix that makes no sense is given the whole message, for `_parse` to find fault with."""
    for message in range(len(starts)):
        start, end = starts[message], ends[message]
        if plans[message] == SKIP or start == end:
            continue
        magic = load(data, start, np.uint8)
        pos = start + 1 + (ID_BYTES if magic == ID_MAGIC else GUID_BYTES if magic == GUID_MAGIC else 0)
        if has_indexes:
            count, pos = read_zigzag(data, pos, end)
            for _ in range(min(count, MAX_NESTING)):
                pos = read_zigzag(data, pos, end)[1] if pos >= 0 else pos
        sizes[message] = (end if pos < 0 else pos) - start
