"""AWS Glue's framing: a schema version's UUID, then a body that may be compressed."""

import zlib

import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.format import SKIP, Bodies
from headrace.decode.framing.unframed import ByteReader, Unframed, WriterKey, strip_prefixes
from headrace.errors import Fault, Reason
from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.varint import CUT_SHORT, TOO_LONG, read_varint
from headrace.messages import Messages
from headrace.text import byte_size

HEADER_VERSION, UNCOMPRESSED, ZLIB = b"\x03", b"\x00", b"\x05"
_UUID_BYTES = 16
_PREFIX_BYTES = len(HEADER_VERSION + UNCOMPRESSED) + _UUID_BYTES
_MOST_INFLATION = 1032  # Deflate's greatest ratio, which bounds the work that a bad body has cost.
_MOST_TYPES = 2**31
_NO_SUCH_TYPE = min(CUT_SHORT, TOO_LONG) - 1


def unframe_glue(unframed: Unframed, messages: Messages, config: TopicConfig) -> None:
    strip_prefixes(unframed, np.full(len(messages), _PREFIX_BYTES), _parse, [HEADER_VERSION])
    framed = np.flatnonzero(unframed.bodies.plans != SKIP)
    compressions = as_bytes(unframed.bodies.data)[messages.starts[framed] + len(HEADER_VERSION)]
    if compressed := framed[compressions == ord(ZLIB)].tolist():
        _inflate_bodies(unframed, compressed, config.limits)
    if config.format == "protobuf":
        _strip_type_positions(unframed)


def _parse(prefix: bytes) -> WriterKey:
    cursor = ByteReader(prefix, "Glue's prefix")
    if cursor.take(len(HEADER_VERSION)) != HEADER_VERSION:
        raise Fault(Reason.WRONG_FRAMING, "the first byte is not Glue's header version, 03")
    if cursor.take(len(ZLIB)) not in (UNCOMPRESSED, ZLIB):
        raise Fault(Reason.WRONG_FRAMING, "the second byte is not one of Glue's compressions, 00 or 05")
    return WriterKey("glue", cursor.take(_UUID_BYTES))


def _inflate_bodies(unframed: Unframed, compressed: list[int], limits: Limits) -> None:
    """Messages are left for the next batch once `limits.message_size` has been inflated in all."""
    bodies, count = unframed.bodies, len(unframed.bodies)
    pieces, end, room = [bodies.data], len(bodies.data), int(limits.message_size)
    starts, ends = bodies.starts.tolist(), bodies.ends.tolist()
    for index in compressed:
        try:
            pieces.append(_inflate(bodies.data[starts[index] : ends[index]], limits))
        except Fault as fault:
            unframed.reject(index, fault.with_traceback(None))
            room -= min(limits.message_size, _MOST_INFLATION * (ends[index] - starts[index]))
        else:
            size = len(pieces[-1])
            starts[index], ends[index] = end, end + size
            end, room = end + size, room - size
        if room <= 0:
            count = index + 1
            break
    spans = np.array(starts[:count]), np.array(ends[:count])
    unframed.bodies = Bodies(b"".join(pieces), *spans, bodies.plans[:count], bodies.record_counts[:count])


def _inflate(body: bytes, limits: Limits) -> bytes:
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(body, limits.message_size + 1)
    except zlib.error as error:
        raise Fault(Reason.MALFORMED, f"its body does not decompress: {error}") from None
    if len(content) > limits.message_size:
        limit = byte_size(limits.message_size)
        raise Fault(Reason.OVER_LIMIT, f"it decompresses to more than limits.message_size, {limit}")
    if not stream.eof:
        raise Fault(Reason.TRUNCATED, "the message ends inside its compressed body")
    if stream.unused_data:
        raise Fault(Reason.TRAILING_BYTES, "there are bytes after its compressed body")
    return content


def _strip_type_positions(unframed: Unframed) -> None:
    """A Protobuf body starts with its type's position among all the file's types, sorted by full name."""
    bodies, versions = unframed.bodies, list(unframed.keys)
    positions = np.zeros(len(bodies), np.int64)
    _read_positions(as_bytes(bodies.data), bodies.starts, bodies.ends, bodies.plans, positions)
    if (positions < 0).any():
        faults = {
            CUT_SHORT: Fault(Reason.TRUNCATED, "the message ends inside its Protobuf message index"),
            _NO_SUCH_TYPE: Fault(Reason.BAD_INDEX, "the Protobuf message index is too large to name a type"),
        }
        unframed.reject_groups(positions, faults)
    good = np.flatnonzero(bodies.plans != SKIP)
    pairs, bodies.plans[good] = np.unique(
        bodies.plans[good] * _MOST_TYPES + positions[good], return_inverse=True
    )
    unframed.keys = {
        versions[pair // _MOST_TYPES]._replace(message_indexes=(pair % _MOST_TYPES,)): index
        for index, pair in enumerate(pairs.tolist())
    }


@kernel
def _read_positions(data: Bytes, starts: Ints, ends: Ints, plans: Ints, positions: Ints) -> None:
    for message in range(len(starts)):
        if plans[message] == SKIP:
            continue
        position, pos = read_varint(data, starts[message], ends[message])
        if pos >= 0 and 0 <= position < _MOST_TYPES:
            positions[message], starts[message] = position, pos
        else:
            positions[message] = CUT_SHORT if pos == CUT_SHORT else _NO_SUCH_TYPE
