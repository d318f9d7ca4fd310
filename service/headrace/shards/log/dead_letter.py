"""One line of a dead-letter file."""

from typing import Self

import msgspec
from confluent_kafka import Message

from headrace.errors import Fault
from headrace.messages import NO_TIMESTAMP, Messages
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

    @classmethod
    def of(cls, message: Message, fault: Fault) -> Self:
        timestamp = message.timestamp()[1]
        return cls(
            partition=message.partition() or 0,
            offset=message.offset() or 0,
            timestamp=None if timestamp == NO_TIMESTAMP else timestamp,
            reason=fault.reason.value,
            detail=printable(fault.detail),
            key=message.key(),
            value=message.value(),
            headers=[Header(*header) for header in Messages([message]).headers[0] or ()],
        )
