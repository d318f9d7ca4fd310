"""A record after its length as an unsigned varint, as Protobuf's writeDelimitedTo writes it."""

import numpy as np

from headrace.config import TopicConfig
from headrace.decode.format import SKIP
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.errors import Fault, Reason
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.varint import CUT_SHORT, TOO_LONG, read_varint
from headrace.messages import Messages

_GOOD, _PAST_THE_END, _TRAILING_BYTES, _SEVERAL_RECORDS = range(4)
_FAULTS = {
    CUT_SHORT: (Reason.TRUNCATED, "the message ends inside its length prefix"),
    TOO_LONG: (Reason.MALFORMED, "its length prefix is a number of more than 64 bits"),
    _PAST_THE_END: (Reason.TRUNCATED, "it has fewer bytes than its length prefix says"),
    _TRAILING_BYTES: (Reason.TRAILING_BYTES, "it has more bytes than its length prefix says"),
    _SEVERAL_RECORDS: (
        Reason.TRAILING_BYTES,
        "it holds several length-prefixed records, and Headrace reads only messages that hold one",
    ),
}


def unframe_length_prefixed(unframed: Unframed, messages: Messages, config: TopicConfig) -> None:
    unframed.index_of(WriterKey("configured"))
    bodies = unframed.bodies
    statuses = np.full(len(bodies), _GOOD)
    _strip_lengths(as_bytes(bodies.data), bodies.starts, bodies.ends, bodies.plans, statuses)
    if (statuses != _GOOD).any():
        unframed.reject_groups(statuses, {status: Fault(*fault) for status, fault in _FAULTS.items()})


@helper
def _is_whole_records(data: Bytes, pos: int, end: int) -> bool:
    while pos < end:
        length, pos = read_varint(data, pos, end)
        if pos < 0 or not 0 <= length <= end - pos:
            return False
        pos += length
    return True


@kernel
def _strip_lengths(data: Bytes, starts: Ints, ends: Ints, plans: Ints, statuses: Ints) -> None:
    for message in range(len(starts)):
        if plans[message] == SKIP:
            continue
        end = ends[message]
        length, pos = read_varint(data, starts[message], end)
        if pos < 0:
            statuses[message] = pos
        elif length == end - pos:
            starts[message] = pos
        elif not 0 <= length < end - pos:
            statuses[message] = _PAST_THE_END
        else:
            is_several = _is_whole_records(data, pos + length, end)
            statuses[message] = _SEVERAL_RECORDS if is_several else _TRAILING_BYTES
