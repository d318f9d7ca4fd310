"""Turns what a consumer returns into columns. Outside this folder, nothing sees confluent-kafka's Message."""

import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, cast

import numpy as np
from confluent_kafka import Consumer, Message

from headrace.kernels.jit import Ints, gil_kernel, helper
from headrace.kernels.objects import (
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
_MESSAGES_AT_ONCE = 2048

_TOMBSTONE = -1
_ONLY_TOPIC = 0
_TIMESTAMP_MS = 1

_METHODS = ("error", "topic", "partition", "value", "timestamp", "key", "headers")
_ERROR, _TOPIC, _PARTITION, _VALUE, _TIMESTAMP, _KEY, _HEADERS = range(len(_METHODS))
_METHOD_IDS = np.array([id(vars(Message)[name]) for name in _METHODS])


def consume(
    consumer: Consumer, topics: Sequence[str], max_messages: int, timeout_seconds: float
) -> tuple[list[Run], list[Message]]:
    """Return the real messages in runs of one partition, and those that carry an error or a partition's end.

    `topics` are all that the messages may come from.
    """
    runs: list[Run] = []
    notices: list[Message] = []
    deadline = time.monotonic() + timeout_seconds
    while max_messages:
        wanted = min(max_messages, _MESSAGES_AT_ONCE)
        consumed = consumer.consume(wanted, max(0, deadline - time.monotonic()))
        max_messages = max_messages - wanted if len(consumed) == wanted else 0
        _add_runs(consumed, len(topics) > 1, runs, notices)
        consumed.clear()  # So that the next ones take the same memory.
    joined = [
        (key, Messages.concat(map(itemgetter(1), parts))) for key, parts in groupby(runs, itemgetter(0))
    ]
    return joined, notices


def _add_runs(
    consumed: list[Message], has_many_topics: bool, runs: list[Run], notices: list[Message]
) -> None:
    """A fetch gives long runs of one partition."""
    sizes, timestamps_ms = np.empty(len(consumed), np.int64), np.empty(len(consumed), np.int64)
    (keys, key_cells), (headers, header_cells) = new_objects(len(consumed)), new_objects(len(consumed))
    first = 0
    while first < len(consumed):
        if consumed[first].error() is not None:
            notices.append(consumed[first])
            first += 1
            continue
        topic, partition = key = cast(Key, (consumed[first].topic(), consumed[first].partition()))
        values: list[bytes] = []
        ids = id(consumed), id(values), id(topic) if has_many_topics else _ONLY_TOPIC, id(None)
        stop = _read_run(_METHOD_IDS, ids, partition, first, sizes, timestamps_ms, key_cells, header_cells)
        is_whole, lengths = stop - first == len(consumed), np.maximum(sizes[first:stop], 0)
        run = consumed if is_whole else consumed[first:stop]
        ends = lengths.cumsum()
        messages = Messages(
            data=b"".join(values),
            starts=ends - lengths,
            ends=ends,
            is_tombstone=sizes[first:stop] == _TOMBSTONE,
            partitions=np.full(len(run), partition),
            offsets=_offsets(run),
            timestamps_ms=timestamps_ms[first:stop],
            leader_epochs=_leader_epochs(run),
            keys=keys if is_whole else keys[first:stop].copy(),  # A view would keep other runs' keys alive.
            headers=headers if is_whole else headers[first:stop].copy(),
        )
        runs.append((key, messages))
        first = stop


@helper
def _continues_run(methods: Ints, message: int, topic: int, partition: int, none: int) -> bool:
    error = call((methods[_ERROR], message))
    release((error,))
    if error != none:
        return False
    number = call((methods[_PARTITION], message))
    is_same = as_integer((number,)) == partition
    release((number,))
    if topic != _ONLY_TOPIC:
        name = call((methods[_TOPIC], message))
        is_same &= compare_text((name, topic)) == 0
        release((name,))
    return is_same


@gil_kernel
def _read_run(
    methods: Ints,
    ids: tuple[int, int, int, int],
    partition: int,
    first: int,
    sizes: Ints,
    timestamps_ms: Ints,
    keys: Ints,
    headers: Ints,
) -> int:
    """Call each message's methods in one pass, up to the end of the run. Return the index of that end."""
    consumed, values, topic, none = ids
    for index in range(first, len(sizes)):
        message = list_item((consumed, index))
        if index > first and not _continues_run(methods, message, topic, partition, none):
            return index
        value, timestamp = call((methods[_VALUE], message)), call((methods[_TIMESTAMP], message))
        sizes[index] = _TOMBSTONE if value == none else length((value,))
        if value != none:
            append((values, value))
        timestamps_ms[index] = as_integer((tuple_item((timestamp, _TIMESTAMP_MS)),))
        release((value,))
        release((timestamp,))
        put(keys, index, call((methods[_KEY], message)))
        put(headers, index, call((methods[_HEADERS], message)))
    return len(sizes)


def _offsets(run: list[Message]) -> Ints:
    """Most runs have no holes, so their ends say it all."""
    first, last = cast(int, run[0].offset()), cast(int, run[-1].offset())
    if last - first == len(run) - 1:
        return np.arange(first, last + 1)
    return _integers(map(Message.offset, run), len(run))


def _leader_epochs(run: list[Message]) -> Ints:
    """Epochs never go down within a log, and seldom change."""
    first = _leader_epoch(run[0])
    if first == _leader_epoch(run[-1]):
        return np.full(len(run), first)
    return _integers(map(_leader_epoch, run), len(run))


def _leader_epoch(message: Message) -> int:
    epoch = message.leader_epoch()
    return NO_EPOCH if epoch is None else epoch


def _integers(numbers: Iterable[Any], count: int) -> Ints:
    return np.fromiter(numbers, np.int64, count)
