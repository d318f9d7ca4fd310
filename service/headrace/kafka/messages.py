"""Turns what a consumer returns into columns. Outside this folder, nothing sees confluent-kafka's Message."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, groupby
from operator import itemgetter, not_
from typing import Any, cast

import numpy as np
from confluent_kafka import Message
from numpy.typing import ArrayLike

from headrace.messages import NO_EPOCH, Messages

Key = tuple[str, int]
"""A topic and a partition."""


def split_events(consumed: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return the real messages, and those that carry an error or a partition's end."""
    errors = list(map(Message.error, consumed))
    if not any(errors):
        return consumed, []
    return list(compress(consumed, map(not_, errors))), list(compress(consumed, errors))


def partition_runs(fetched: list[Message], topics: Sequence[str]) -> Iterator[tuple[Key, Messages]]:
    """A fetch gives long runs of one partition. Each accessor used here costs a call per message."""
    by_topic: Iterable[tuple[str | None, Iterable[Message]]]
    by_topic = [(topics[0], fetched)] if len(topics) == 1 else groupby(fetched, Message.topic)
    for topic, of_topic in by_topic:
        for partition, run in groupby(of_topic, Message.partition):
            yield cast(Key, (topic, partition)), _columns(list(run), cast(int, partition))


def _columns(run: list[Message], partition: int) -> Messages:
    return Messages.of(
        list(map(Message.value, run)),
        partitions=partition,
        offsets=_offsets(run),
        timestamps_ms=_integers(map(itemgetter(1), map(Message.timestamp, run)), len(run)),
        leader_epochs=_leader_epochs(run),
        keys=map(Message.key, run),
        headers=map(Message.headers, run),
    )


def _offsets(run: list[Message]) -> ArrayLike:
    """Most runs have no holes, so their ends say it all."""
    first, last = cast(int, run[0].offset()), cast(int, run[-1].offset())
    if last - first == len(run) - 1:
        return np.arange(first, last + 1)
    return _integers(map(Message.offset, run), len(run))


def _leader_epochs(run: list[Message]) -> ArrayLike:
    """Epochs never go down within a log, and seldom change."""
    first = _leader_epoch(run[0])
    return first if first == _leader_epoch(run[-1]) else _integers(map(_leader_epoch, run), len(run))


def _leader_epoch(message: Message) -> int:
    epoch = message.leader_epoch()
    return NO_EPOCH if epoch is None else epoch


def _integers(numbers: Iterable[Any], count: int) -> ArrayLike:
    return np.fromiter(numbers, np.int64, count)
