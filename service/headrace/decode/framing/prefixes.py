"""Takes off a prefix that names a schema. Python parses each distinct prefix once, not each message's."""

from collections.abc import Callable

import numpy as np

from headrace.decode.format import SKIP
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.errors import Fault
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import load

ParsePrefix = Callable[[bytes], WriterKey]
"""Raises Fault. It gets a shorter prefix from a message that is too short."""


def strip_prefixes(unframed: Unframed, sizes: Ints, parse: ParsePrefix) -> None:
    """Give each body that is not skipped the key that its first `sizes[i]` bytes name."""
    bodies = unframed.bodies
    sizes = np.minimum(sizes, bodies.ends - bodies.starts)
    groups, firsts = bodies.plans.copy(), np.empty(len(bodies), np.int64)
    count = _group(as_bytes(bodies.data), bodies.starts, sizes, groups, firsts)
    key_indexes = np.full(count + 1, SKIP)  # SKIP is -1, so it picks the spare at the end.
    for group, first in enumerate(firsts[:count].tolist()):
        start = bodies.starts[first]
        try:
            key_indexes[group] = unframed.index_of(parse(bodies.data[start : start + sizes[first]]))
        except Fault as fault:
            unframed.faults |= dict.fromkeys(
                np.flatnonzero(groups == group).tolist(), fault.with_traceback(None)
            )
    bodies.plans = key_indexes[groups]
    bodies.starts += sizes


@helper
def _equal(data: Bytes, first: int, second: int, size: int) -> bool:
    for back in range(1, size + 1):  # Ids differ in their last bytes.
        if load(data, first + size - back, np.uint8) != load(data, second + size - back, np.uint8):
            return False
    return True


@kernel
def _group(data: Bytes, starts: Ints, sizes: Ints, groups: Ints, firsts: Ints) -> int:
    """Number the distinct prefixes in `groups`, note each one's first message, and return their count."""
    count = 0
    for message in range(len(starts)):
        if groups[message] == SKIP:
            continue
        group, size = 0, sizes[message]
        while group < count:
            if sizes[firsts[group]] == size and _equal(data, starts[firsts[group]], starts[message], size):
                break
            group += 1
        if group == count:
            firsts[count] = message
            count += 1
        groups[message] = group
    return count
