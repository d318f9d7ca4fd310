"""Kafka messages of one topic, seen column by column."""

from collections.abc import Iterable
from functools import cached_property
from operator import itemgetter
from typing import Self, cast

import numpy as np
from confluent_kafka import Message
from numpy.typing import NDArray

Headers = list[tuple[str, bytes | None]]

NO_TIMESTAMP = -1

_OVERHEAD_BYTES = 200
_SAMPLES = 32


class Messages:
    """Each column is read on first use, since every one costs a Python call per message."""

    def __init__(self, raw: list[Message]) -> None:
        self.raw = raw

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, span: slice) -> Self:
        whole = span.indices(len(self)) == (0, len(self), 1)
        return self if whole else type(self)(self.raw[span])

    @cached_property
    def values(self) -> list[bytes | None]:
        return list(map(Message.value, self.raw))

    @cached_property
    def keys(self) -> list[bytes | None]:
        return list(map(Message.key, self.raw))

    @cached_property
    def headers(self) -> list[Headers | None]:
        return cast(list[Headers | None], list(map(Message.headers, self.raw)))

    @cached_property
    def partitions(self) -> NDArray[np.int64]:
        return self._integers(map(Message.partition, self.raw))

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        return self._integers(map(Message.offset, self.raw))

    @cached_property
    def timestamps_ms(self) -> NDArray[np.int64]:
        """Milliseconds since 1970, or NO_TIMESTAMP."""
        return self._integers(map(itemgetter(1), map(Message.timestamp, self.raw)))

    def _integers(self, numbers: Iterable[int | None]) -> NDArray[np.int64]:
        return np.fromiter(numbers, np.int64, len(self.raw))


def last_header(headers: Headers | None, name: str) -> bytes | None:
    """A header's value. Where a name repeats, Kafka's convention is that the last one counts."""
    return next((value for key, value in reversed(headers or ()) if key == name), None)


def estimated_bytes(messages: list[Message]) -> int:
    """The memory that messages take, judged by a few of them."""
    sample = messages[:: 1 + len(messages) // _SAMPLES]
    return len(messages) * (_OVERHEAD_BYTES + sum(map(len, sample)) // max(1, len(sample)))
