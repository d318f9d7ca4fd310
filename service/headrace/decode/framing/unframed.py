"""What the framings share: their result, and the reading of a prefix that names a schema."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from headrace.decode.format import SKIP, Bodies
from headrace.errors import Fault, Reason
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import load
from headrace.kernels.varint import BITS_PER_BYTE, MAX_VARINT_BYTES, MORE, PAYLOAD


class WriterKey(NamedTuple):
    """What a message says of its writer's schema."""

    kind: Literal["id", "guid", "global-id", "glue", "fingerprint", "inline", "configured"]
    value: int | bytes = 0
    message_indexes: tuple[int, ...] = ()


@dataclass
class Unframed:
    """`bodies.plans` indexes the keys. It may cover only the first messages, where they expand greatly."""

    bodies: Bodies
    faults: dict[int, Fault]
    keys: dict[WriterKey, int] = field(default_factory=dict)

    def index_of(self, key: WriterKey) -> int:
        return self.keys.setdefault(key, len(self.keys))

    def reject(self, message: int, fault: Fault) -> None:
        self.bodies.plans[message] = SKIP
        self.faults[message] = fault

    def reject_groups(self, groups: Ints, faults: dict[int, Fault]) -> None:
        """Message i is in `groups[i]`. Each message of a group that has a fault gets that fault."""
        members = np.flatnonzero(np.isin(groups, list(faults)))
        self.faults.update(
            zip(members.tolist(), map(faults.__getitem__, groups[members].tolist()), strict=True)
        )
        self.bodies.plans[members] = SKIP


class ByteReader:
    def __init__(self, data: bytes, what: str) -> None:
        self._data, self._what, self._pos = data, what, 0

    @property
    def at_end(self) -> bool:
        return self._pos == len(self._data)

    def take(self, size: int) -> bytes:
        if size < 0:
            raise Fault(Reason.MALFORMED, f"{self._what} has a negative length")
        if size > len(self._data) - self._pos:
            raise Fault(Reason.TRUNCATED, f"the message ends inside {self._what}")
        self._pos += size
        return self._data[self._pos - size : self._pos]

    def long(self) -> int:
        bits = 0
        for index in range(MAX_VARINT_BYTES):
            (byte,) = self.take(1)
            bits |= (byte & PAYLOAD) << (BITS_PER_BYTE * index)
            if byte < MORE:
                return (bits >> 1) ^ -(bits & 1)
        raise Fault(Reason.MALFORMED, f"{self._what} has a number of more than 64 bits")

    def sized(self) -> bytes:
        return self.take(self.long())


ParsePrefix = Callable[[bytes], WriterKey]
"""Raises Fault. It gets a shorter prefix from a message that is too short."""


def strip_prefixes(unframed: Unframed, sizes: Ints, parse: ParsePrefix, markers: Sequence[bytes]) -> None:
    """Give each body that is not skipped the key that its first `sizes[i]` bytes name.

    A prefix starts with one of the markers, which are consecutive numbers of one size.
    """
    bodies, marker_size = unframed.bodies, len(markers[0])
    available = bodies.ends - bodies.starts
    # Prefixes that are cut short all have one fault, so they need not be told apart.
    sizes = np.where(sizes > available, np.minimum(available, marker_size), sizes)
    groups, firsts = bodies.plans.copy(), np.empty(len(bodies), np.int64)
    marker = (marker_size, int.from_bytes(markers[0]), int.from_bytes(markers[-1]))
    count = _group(as_bytes(bodies.data), bodies.starts, sizes, marker, groups, firsts)
    key_indexes = np.full(count + 1, SKIP)  # SKIP is -1, so it picks the spare at the end.
    faults: dict[int, Fault] = {}
    for group, first in enumerate(firsts[:count].tolist()):
        start = bodies.starts[first]
        try:
            key_indexes[group] = unframed.index_of(parse(bodies.data[start : start + sizes[first]]))
        except Fault as fault:
            faults[group] = fault.with_traceback(None)
    if faults:
        unframed.reject_groups(groups, faults)
    bodies.plans = key_indexes[groups]
    bodies.starts += sizes


@helper
def _equal(data: Bytes, first: int, second: int, size: int) -> bool:
    for back in range(1, size + 1):  # Ids differ in their last bytes.
        if load(data, first + size - back, np.uint8) != load(data, second + size - back, np.uint8):
            return False
    return True


@helper
def _has_wrong_marker(data: Bytes, start: int, size: int, marker: tuple[int, int, int]) -> bool:
    marker_size, lowest, highest = marker
    if size < marker_size:
        return False
    value = 0
    for index in range(marker_size):
        value = value << 8 | int(load(data, start + index, np.uint8))
    return not lowest <= value <= highest


@kernel
def _group(
    data: Bytes, starts: Ints, sizes: Ints, marker: tuple[int, int, int], groups: Ints, firsts: Ints
) -> int:
    """Number the distinct prefixes in `groups`, note each one's first message, and return their count.

    All those with a wrong marker are one group.
    """
    count, misframed = 0, SKIP
    for message in range(len(starts)):
        if groups[message] == SKIP:
            continue
        group, start, size = 0, starts[message], sizes[message]
        if _has_wrong_marker(data, start, size, marker):
            group = misframed = count if misframed == SKIP else misframed
        else:
            while group < count:
                if sizes[firsts[group]] == size and _equal(data, starts[firsts[group]], start, size):
                    break
                group += 1
        if group == count:
            firsts[count] = message
            count += 1
        groups[message] = group
    return count
