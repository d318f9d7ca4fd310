"""Finds JSON that is past a limit, before it is parsed.

The parser's own limit on nesting is what is left of Python's stack, which differs from one caller to the
next. It has none on memory, though a text such as `[{},{},...]` takes many times its size once parsed.
"""

import numpy as np

from headrace.config import Limits
from headrace.decode.faults import too_large
from headrace.decode.format import Bodies
from headrace.errors import Fault, Reason
from headrace.features.places import MAX_NESTING
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import load

_FINE, _TOO_DEEP, _TOO_LARGE = range(3)

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'"\\,{}'
_BRACKET_TO_BRACE = ord("{") - ord("[")

# About what Python takes for a parsed value, and for a list or a dict besides.
_VALUE_BYTES, _CONTAINER_BYTES = 32, 64


def past_a_limit(bodies: Bodies, indexes: Ints, limits: Limits) -> dict[int, Fault]:
    verdicts = np.empty(len(indexes), np.int64)
    starts, ends = bodies.starts[indexes], bodies.ends[indexes]
    _screen(as_bytes(bodies.data), starts, ends, int(limits.decoded_size), verdicts)
    too_deep = Fault(Reason.OVER_LIMIT, f"the JSON is nested past the limit of {MAX_NESTING} levels")
    return {
        int(indexes[at]): too_deep if verdicts[at] == _TOO_DEEP else too_large(limits)
        for at in np.flatnonzero(verdicts != _FINE)
    }


@helper
def _count_openings(data: Bytes, start: int, end: int) -> int:
    count = 0
    for pos in range(start, end):
        count += load(data, pos, np.uint8) | _BRACKET_TO_BRACE == _OPEN
    return count


@helper
def _judge(data: Bytes, pos: int, end: int, room_bytes: int) -> int:
    depth, in_string = 0, False
    while pos < end and depth <= MAX_NESTING and room_bytes >= 0:
        byte = load(data, pos, np.uint8)
        pos += 1 + (byte == _BACKSLASH)
        in_string ^= byte == _QUOTE
        if not in_string:
            opens = int(byte | _BRACKET_TO_BRACE == _OPEN)
            depth += opens - int(byte | _BRACKET_TO_BRACE == _CLOSE)
            room_bytes -= opens * _CONTAINER_BYTES + int(byte == _COMMA) * _VALUE_BYTES
    return _TOO_DEEP if depth > MAX_NESTING else _TOO_LARGE if room_bytes < 0 else _FINE


@kernel
def _screen(data: Bytes, starts: Ints, ends: Ints, limit_bytes: int, verdicts: Ints) -> None:
    for body in range(len(starts)):
        start, end = starts[body], ends[body]
        # Counting is many times quicker than judging, and clears most messages.
        is_small = (end - start) * _CONTAINER_BYTES <= limit_bytes
        is_clear = is_small and _count_openings(data, start, end) <= MAX_NESTING
        verdicts[body] = _FINE if is_clear else _judge(data, start, end, limit_bytes)
