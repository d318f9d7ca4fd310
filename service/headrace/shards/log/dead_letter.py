"""One line of a dead-letter file."""

import msgspec

from headrace.messages import NO_TIMESTAMP, BadMessages
from headrace.text import printable


class Header(msgspec.Struct, frozen=True):
    name: str
    value: bytes | None


class DeadLetter(msgspec.Struct, frozen=True):
    """Bytes are stored in base64."""

    partition: int
    offset: int
    timestamp: int | None
    reason: str
    detail: str
    key: bytes | None
    value: bytes | None
    headers: list[Header]


def encode_dead_letters(bad: BadMessages) -> bytes:
    messages, distinct = bad.messages, set(bad.faults)
    reasons = {fault: fault.reason.value for fault in distinct}
    details = {fault: printable(fault.detail) for fault in distinct}
    letters = map(
        DeadLetter,
        messages.partitions.tolist(),
        messages.offsets.tolist(),
        [None if each == NO_TIMESTAMP else each for each in messages.timestamps_ms.tolist()],
        map(reasons.__getitem__, bad.faults),
        map(details.__getitem__, bad.faults),
        messages.keys.tolist(),
        messages.values,
        [[Header(*header) for header in headers] if headers else [] for headers in messages.headers.tolist()],
    )
    return msgspec.json.Encoder().encode_lines(letters)
