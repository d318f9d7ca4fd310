"""Finds JSON that is nested past the limit, before it is parsed.

The parser's own limit is what is left of Python's stack, which differs from one caller to the next.
"""

import numpy as np
from numpy.typing import NDArray

from headrace.features.places import MAX_NESTING
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import load

_QUOTE, _BACKSLASH, _OPEN, _CLOSE = b'"\\{}'
_BRACKET_TO_BRACE = ord("{") - ord("[")


def too_deep(data: bytes, starts: Ints, ends: Ints) -> NDArray[np.bool_]:
    found = np.empty(len(starts), np.bool_)
    _find_too_deep(as_bytes(data), starts, ends, found)
    return found


@helper
def _count_openings(data: Bytes, start: int, end: int) -> int:
    count = 0
    for pos in range(start, end):
        count += load(data, pos, np.uint8) | _BRACKET_TO_BRACE == _OPEN
    return count


@helper
def _is_too_deep(data: Bytes, pos: int, end: int) -> bool:
    depth, in_string = 0, False
    while pos < end and depth <= MAX_NESTING:
        byte = load(data, pos, np.uint8)
        pos += 1 + (byte == _BACKSLASH)
        in_string ^= byte == _QUOTE
        if not in_string:
            depth += int(byte | _BRACKET_TO_BRACE == _OPEN) - int(byte | _BRACKET_TO_BRACE == _CLOSE)
    return depth > MAX_NESTING


@kernel
def _find_too_deep(data: Bytes, starts: Ints, ends: Ints, found: NDArray[np.bool_]) -> None:
    for body in range(len(starts)):
        start, end = starts[body], ends[body]
        # Counting is many times quicker, and clears most messages.
        found[body] = _count_openings(data, start, end) > MAX_NESTING and _is_too_deep(data, start, end)
