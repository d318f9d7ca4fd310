"""Messages of one topic, as columns."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import repeat
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.errors import Fault, Reason

Headers = list[tuple[str, bytes | None]]

NO_TIMESTAMP = NO_EPOCH = -1

_OVERHEAD_BYTES = 200  # About what the Kafka client spends on a message, besides its value.


@dataclass(frozen=True, eq=False)
class Messages:
    """The values share one buffer: value i is `data[starts[i] : ends[i]]`. A selection shares it too."""

    data: bytes
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    is_tombstone: NDArray[np.bool_]
    partitions: NDArray[np.int64]
    offsets: NDArray[np.int64]
    timestamps_ms: NDArray[np.int64]
    leader_epochs: NDArray[np.int64]
    keys: NDArray[np.object_]
    """Each is bytes or None."""
    headers: NDArray[np.object_]
    """Each is a `Headers` or None."""

    @classmethod
    def of(
        cls,
        values: Sequence[bytes | None],
        *,
        partitions: ArrayLike = 0,
        offsets: ArrayLike | None = None,
        timestamps_ms: ArrayLike = NO_TIMESTAMP,
        leader_epochs: ArrayLike = NO_EPOCH,
        keys: Iterable[bytes | None] | None = None,
        headers: Iterable[Any] | None = None,
    ) -> Self:
        """A single number serves for every message. By default the offsets count up from 0."""
        count = len(values)
        is_tombstone = np.zeros(count, np.bool_)
        bodies: Sequence[Any] = values
        try:
            data = b"".join(bodies)
        except TypeError:  # Quicker than looking through every batch for a None.
            is_tombstone[:] = [value is None for value in values]
            data = b"".join(bodies := [value or b"" for value in values])
        sizes = np.fromiter(map(len, bodies), np.int64, count)
        ends = sizes.cumsum()
        return cls(
            data=data,
            starts=ends - sizes,
            ends=ends,
            is_tombstone=is_tombstone,
            partitions=np.full(count, partitions, np.int64),
            offsets=np.arange(count) if offsets is None else np.full(count, offsets, np.int64),
            timestamps_ms=np.full(count, timestamps_ms, np.int64),
            leader_epochs=np.full(count, leader_epochs, np.int64),
            keys=np.fromiter(repeat(None) if keys is None else keys, object, count),
            headers=np.fromiter(repeat(None) if headers is None else headers, object, count),
        )

    @classmethod
    def concat(cls, parts: Iterable["Messages"]) -> "Messages":
        if len(parts := [each for each in parts if each]) <= 1:
            return parts[0] if parts else NO_MESSAGES
        parts = [each.compact() for each in parts]
        columns = {name: np.concatenate([getattr(each, name) for each in parts]) for name in _COLUMNS}
        sizes = np.array([len(each.data) for each in parts])
        shifts = np.repeat(sizes.cumsum() - sizes, list(map(len, parts)))
        columns["starts"] += shifts
        columns["ends"] += shifts
        return cls(b"".join(each.data for each in parts), **columns)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: slice | NDArray[Any] | list[int]) -> Self:
        """By a slice, a mask or distinct indexes."""
        if _is_whole(chosen, len(self)):
            return self
        return type(self)(self.data, *(getattr(self, name)[chosen] for name in _COLUMNS))

    @cached_property
    def values(self) -> list[bytes | None]:
        """As Python objects, which is slow. A tombstone's is None."""
        data, spans = self.data, zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        values: list[bytes | None] = [data[start:end] for start, end in spans]
        for index in self.is_tombstone.nonzero()[0].tolist():
            values[index] = None
        return values

    @cached_property
    def value_bytes(self) -> int:
        return int((self.ends - self.starts).sum())

    @property
    def memory_bytes(self) -> int:
        """About what they took in the Kafka client. Limits on polls and buffers are stated in this."""
        return self.value_bytes + _OVERHEAD_BYTES * len(self)

    @property
    def next_offset(self) -> int:
        """The offset after the last message's."""
        return int(self.offsets[-1]) + 1

    @cached_property
    def has_headers(self) -> bool:
        return any(self.headers.tolist())

    def header_values(self, name: str) -> Iterator[tuple[int, bytes]]:
        """The index of each message that has this header, and the header's value."""
        for index, headers in enumerate(self.headers.tolist() if self.has_headers else ()):
            if headers and (value := last_header(headers, name)) is not None:
                yield index, value

    def compact(self) -> Self:
        """The same messages, with nothing else in their buffer."""
        if self.value_bytes == len(self.data):
            return self
        first = int(self.starts.min()) if self else 0
        if self and int(self.ends.max()) - first == self.value_bytes:
            data = self.data[first : first + self.value_bytes]
            return replace(self, data=data, starts=self.starts - first, ends=self.ends - first)
        sizes = self.ends - self.starts
        ends = sizes.cumsum()
        return replace(self, data=b"".join(filter(None, self.values)), starts=ends - sizes, ends=ends)


_COLUMNS = [field.name for field in fields(Messages) if field.name != "data"]

NO_MESSAGES = Messages.of([])


@dataclass(frozen=True)
class BadMessages:
    """Messages, and what is wrong with each. Those that fail alike may share a Fault."""

    messages: Messages = NO_MESSAGES
    faults: Sequence[Fault] = ()

    @classmethod
    def among(cls, messages: Messages, faults: dict[int, Fault]) -> Self:
        """`faults` is by index into `messages`."""
        return cls(messages[np.fromiter(faults, np.int64)], list(faults.values())) if faults else cls()

    @classmethod
    def concat(cls, parts: Sequence["BadMessages"]) -> Self:
        faults = [fault for each in parts for fault in each.faults]
        return cls(Messages.concat(each.messages for each in parts), faults)

    def __len__(self) -> int:
        return len(self.faults)

    def __getitem__(self, chosen: slice | list[int]) -> Self:
        if _is_whole(chosen, len(self)):
            return self
        faults = self.faults[chosen] if isinstance(chosen, slice) else [self.faults[i] for i in chosen]
        return type(self)(self.messages[chosen], faults)

    def __iter__(self) -> Iterator[tuple[int, int, Fault]]:
        """The partition, offset and fault of each."""
        return zip(
            self.messages.partitions.tolist(), self.messages.offsets.tolist(), self.faults, strict=True
        )

    @cached_property
    def reasons(self) -> Counter[Reason]:
        counts: Counter[Reason] = Counter()
        for fault, count in Counter(self.faults).items():
            counts[fault.reason] += count
        return counts


def _is_whole(chosen: object, count: int) -> bool:
    return isinstance(chosen, slice) and chosen.indices(count) == (0, count, 1)


def last_header(headers: Headers | None, name: str) -> bytes | None:
    """A header's value. Where a name repeats, Kafka's convention is that the last one counts."""
    return next((value for key, value in reversed(headers or ()) if key == name), None)
