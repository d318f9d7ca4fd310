"""Turns what a consumer returns into columns. Outside this folder, nothing sees confluent-kafka's Message."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from confluent_kafka import Consumer, Message

from headrace.kernels.jit import Ints, gil_kernel, helper
from headrace.kernels.objects import (
    NULL,
    append,
    as_integer,
    call,
    compare_text,
    length,
    list_item,
    new_objects,
    put,
    release,
    tuple_item,
)
from headrace.messages import NO_EPOCH, Messages

Key = tuple[str, int]
"""A topic and a partition."""
Run = tuple[Key, Messages]

# The client's objects for this many messages stay in the processor's cache, which makes them a third cheaper.
_MESSAGES_AT_ONCE = 512

_METHODS = ("error", "topic", "partition", "offset", "leader_epoch", "value", "timestamp", "key", "headers")
_ERROR, _TOPIC, _PARTITION, _OFFSET, _EPOCH, _VALUE, _TIMESTAMP, _KEY, _HEADERS = range(len(_METHODS))
_METHOD_IDS = np.array([id(vars(Message)[name]) for name in _METHODS])

_COLUMNS = 4
_SIZES, _OFFSETS, _EPOCHS, _TIMESTAMPS = range(_COLUMNS)
_TOMBSTONE = -1
_TIMESTAMP_MS = 1  # It follows the timestamp's type.


def consume(
    consumer: Consumer, topics: Sequence[str], max_messages: int, timeout_seconds: float
) -> tuple[list[Run], list[Message]]:
    """Return the real messages in runs of one partition, and those that carry an error or a partition's end.

    `topics` are all that the messages may come from.
    """
    poll, deadline = _Poll(max_messages, len(topics) > 1), time.monotonic() + timeout_seconds
    while max_messages:
        wanted = min(max_messages, _MESSAGES_AT_ONCE)
        count = poll.add(consumer.consume(wanted, max(0, deadline - time.monotonic())))
        max_messages = max_messages - count if count == wanted else 0
    return list(poll.runs()), poll.notices


class _OpenRun(NamedTuple):
    key: Key
    first_row: int
    data: list[bytes]


class _Poll:
    """The columns of one poll's messages. A fetch gives long runs of one partition."""

    def __init__(self, capacity: int, has_many_topics: bool) -> None:
        self.notices: list[Message] = []
        self._has_many_topics, self._rows = has_many_topics, 0
        self._numbers = np.empty((_COLUMNS, capacity), np.int64)
        (self._keys, key_cells), (self._headers, header_cells) = new_objects(capacity), new_objects(capacity)
        self._columns = self._numbers, key_cells, header_cells
        self._runs: list[_OpenRun] = []

    def add(self, consumed: list[Message]) -> int:
        """Return their number."""
        assert self._rows + len(consumed) <= len(self._keys), "the kernel checks no bounds"
        done = 0
        while done < len(consumed):
            if consumed[done].error() is None:
                done += self._add_run(consumed, done)
            else:
                self.notices.append(consumed[done])
                done += 1
        return done

    def runs(self) -> Iterator[Run]:
        """Each has copies of its columns, so that one that is held keeps no other in memory."""
        stops = [*(run.first_row for run in self._runs), self._rows][1:]
        for (key, first, data), stop in zip(self._runs, stops, strict=True):
            numbers = self._numbers[:, first:stop]
            sizes = np.maximum(numbers[_SIZES], 0)
            ends = sizes.cumsum()
            messages = Messages(
                data=b"".join(data),
                starts=ends - sizes,
                ends=ends,
                is_tombstone=numbers[_SIZES] == _TOMBSTONE,
                partitions=np.full(stop - first, key[1]),
                offsets=numbers[_OFFSETS].copy(),
                timestamps_ms=numbers[_TIMESTAMPS].copy(),
                leader_epochs=numbers[_EPOCHS].copy(),
                keys=self._keys[first:stop].copy(),
                headers=self._headers[first:stop].copy(),
            )
            yield key, messages

    def _add_run(self, consumed: list[Message], first: int) -> int:
        topic, partition = key = cast(Key, (consumed[first].topic(), consumed[first].partition()))
        values: list[bytes] = []
        objects = id(consumed), id(values), id(topic) if self._has_many_topics else NULL, id(None)
        count = _read_run(_METHOD_IDS, objects, partition, first, self._columns, self._rows)
        if not self._extends_last_run(key, self._rows):
            self._runs.append(_OpenRun(key, self._rows, []))
        self._runs[-1].data.append(b"".join(values))
        self._rows += count
        return count

    def _extends_last_run(self, key: Key, row: int) -> bool:
        """The consumer can go back between two calls. Callers look for that at the start of a run."""
        number = self._numbers.item
        return (
            bool(self._runs)
            and self._runs[-1].key == key
            and number(_OFFSETS, row) > number(_OFFSETS, row - 1)
            and number(_EPOCHS, row) >= number(_EPOCHS, row - 1)
        )


@helper
def _integer(method: int, message: int, none: int) -> int:
    """Only a leader epoch can be None."""
    number = call((method, message))
    value = NO_EPOCH if number == none else as_integer((number,))
    release((number,))
    return value


@helper
def _continues_run(methods: Ints, message: int, topic: int, partition: int, none: int) -> bool:
    error = call((methods[_ERROR], message))
    release((error,))
    if error != none or _integer(methods[_PARTITION], message, none) != partition:
        return False
    if topic == NULL:
        return True
    name = call((methods[_TOPIC], message))
    is_same = compare_text((name, topic)) == 0
    release((name,))
    return is_same


@helper
def _fill_ascending(column: Ints, step: int, method: int, consumed: int, first: int, none: int) -> None:
    """Offsets mostly go up by one, and epochs stay the same. Neither goes down, so the ends say it all."""
    last = len(column) - 1
    lowest = _integer(method, list_item((consumed, first)), none)
    is_even = _integer(method, list_item((consumed, first + last)), none) == lowest + last * step
    for row in range(len(column)):
        column[row] = (
            lowest + row * step if is_even else _integer(method, list_item((consumed, first + row)), none)
        )


@gil_kernel
def _read_run(
    methods: Ints,
    objects: tuple[int, int, int, int],
    partition: int,
    first: int,
    columns: tuple[Ints, Ints, Ints],
    first_row: int,
) -> int:
    """Call each message's methods in one pass, up to the end of the run. Return the number of messages."""
    consumed, values, topic, none = objects
    numbers, keys, headers = columns
    row = first_row
    for index in range(first, length((consumed,))):
        message = list_item((consumed, index))
        if index > first and not _continues_run(methods, message, topic, partition, none):
            break
        value, timestamp = call((methods[_VALUE], message)), call((methods[_TIMESTAMP], message))
        numbers[_SIZES, row] = _TOMBSTONE if value == none else length((value,))
        if value != none:
            append((values, value))
        numbers[_TIMESTAMPS, row] = as_integer((tuple_item((timestamp, _TIMESTAMP_MS)),))
        release((value,))
        release((timestamp,))
        put(keys, row, call((methods[_KEY], message)))
        put(headers, row, call((methods[_HEADERS], message)))
        row += 1
    _fill_ascending(numbers[_OFFSETS, first_row:row], 1, methods[_OFFSET], consumed, first, none)
    _fill_ascending(numbers[_EPOCHS, first_row:row], 0, methods[_EPOCH], consumed, first, none)
    return row - first_row
