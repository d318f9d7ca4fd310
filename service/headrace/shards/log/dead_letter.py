"""One line of a dead-letter file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from headrace.messages import NO_TIMESTAMP, BadMessages, Messages
from headrace.text import printable

_Item = TypeVar("_Item")

_BATCH_BYTES, _OVERHEAD_BYTES = 4 * 2**20, 512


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


def as_messages(letters: Sequence[DeadLetter]) -> Messages:
    return Messages.of(
        [each.value for each in letters],
        partitions=[each.partition for each in letters],
        offsets=[each.offset for each in letters],
        timestamps_ms=[NO_TIMESTAMP if each.timestamp is None else each.timestamp for each in letters],
        keys=[each.key for each in letters],
        headers=[[(header.name, header.value) for header in each.headers] or None for each in letters],
    )


def in_batches(
    items: Iterable[_Item], letter_of: Callable[[Any], DeadLetter] = lambda item: item
) -> Iterator[list[_Item]]:
    """Dead letters, or things that each hold one, a few MiB at a time."""
    batch, size_bytes = [], 0
    for item in items:
        letter = letter_of(item)
        batch.append(item)
        size_bytes += _OVERHEAD_BYTES + len(letter.value or b"") + len(letter.key or b"")
        if size_bytes >= _BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
