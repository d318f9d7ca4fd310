"""Asks a partition's leader whether its log still holds what was read.

librdkafka has no call for where a leader epoch ends. It asks when a consumer seeks with an epoch, and for an
offset past the epoch's end it gives the answer in the text of an error.
"""

import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, cast

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from headrace.errors import Outage
from headrace.kafka.clients import open_reader
from headrace.kafka.epochs import EpochEnd, LeaderEpochs, UnknownEpoch
from headrace.kafka.errors import ClientErrors
from headrace.kafka.properties import smallest_fetch_bytes
from headrace.messages import NO_EPOCH

_PAST_EVERY_END = 2**62
_POLL_SECONDS = 0.02
_TRUNCATION = re.compile(r"log truncation detected", re.IGNORECASE)
_EPOCH_END = re.compile(r"broker end offset is (\d+) \(offset leader epoch (\d+)\)")


def is_truncation(error: KafkaError) -> bool:
    """It has the same code as an offset that retention has removed."""
    return error.code() == KafkaError._AUTO_OFFSET_RESET and bool(_TRUNCATION.search(error.str()))


class LeaderLog(NamedTuple):
    """A partition as its leader last described it."""

    topic: str
    partition: int
    epoch: int
    low: int
    high: int

    def at(self, offset: int, leader_epoch: int = NO_EPOCH) -> TopicPartition:
        return TopicPartition(self.topic, self.partition, offset, leader_epoch=leader_epoch)


class TruncationFinder:
    """Safe from any thread. It connects on first use."""

    def __init__(self, properties: Mapping[str, str]) -> None:
        self._properties = properties
        self._consumer: Consumer | None = None
        self._lock = threading.Lock()
        self._ends: dict[tuple[str, int], tuple[tuple[int, int], EpochEnd]] = {}

    def find(self, log: LeaderLog, epochs: LeaderEpochs, timeout_seconds: float) -> int | None:
        """Where to read on from, if messages that were read are lost. Raises UnknownEpoch or an Outage."""
        deadline = time.monotonic() + timeout_seconds
        if not self._lock.acquire(timeout=timeout_seconds):
            raise _no_answer(log)
        try:
            cut = epochs.divergence(lambda epoch: self._epoch_end(log, epoch, deadline))
            if cut is None or cut > epochs.next_offset:
                return cut
            if self._epoch_end(log, epochs.epoch, deadline).offset < epochs.next_offset:
                return cut
            # A replica that was copied from a compacted log lacks the epochs whose messages are all gone.
            return cut if self._first_offset_from(log, cut, deadline) < epochs.next_offset else None
        except Outage:
            self._disconnect()  # A late answer would be taken for that of the next question.
            raise
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close()

    def _epoch_end(self, log: LeaderLog, epoch: int, deadline: float) -> EpochEnd:
        """An earlier epoch's is remembered while the leader stays: each commit of a backlog asks the same."""
        question, end = self._ends.get((log.topic, log.partition), (None, None))
        if end is None or question != (log.epoch, epoch) or epoch >= log.epoch:
            found = _EPOCH_END.search(self._seek_past_end(log, epoch, deadline).str())
            if found is None:
                raise UnknownEpoch
            end = EpochEnd(int(found[2]), int(found[1]))
            self._ends[log.topic, log.partition] = (log.epoch, epoch), end
        return end

    def _seek_past_end(self, log: LeaderLog, epoch: int, deadline: float) -> KafkaError:
        consumer, has_asked = self._assign(log, log.high), False
        consumer.pause([log.at(log.high)])
        for event in _events(consumer, deadline):
            if event is None and not has_asked:
                with suppress(KafkaException):  # Until the fetcher has started.
                    consumer.seek(log.at(_PAST_EVERY_END, leader_epoch=epoch))
                    consumer.resume([log.at(log.high)])  # A broker without epochs then refuses the offset.
                    has_asked = True
            elif event is not None and (error := event.error()) and _is_reset(error):
                if not (is_truncation(error) or event.offset() == _PAST_EVERY_END):
                    break  # A fetch came before the pause, and the log had moved. It answers nothing.
                consumer.unassign()
                return error
        raise _no_answer(log)

    def _first_offset_from(self, log: LeaderLog, offset: int, deadline: float) -> int:
        """That of the next message, or else the partition's end."""
        consumer = self._assign(log, max(offset, log.low))
        for event in _events(consumer, deadline):
            if event is not None and (
                not (error := event.error()) or error.code() == KafkaError._PARTITION_EOF
            ):
                consumer.unassign()
                return cast(int, event.offset())
        raise _no_answer(log)

    def _assign(self, log: LeaderLog, offset: int) -> Consumer:
        if self._consumer is None:
            small = {"max.partition.fetch.bytes": str(smallest_fetch_bytes(self._properties))}
            self._consumer = open_reader({**self._properties, **small}, ClientErrors())
        self._consumer.assign([log.at(offset)])
        return self._consumer


def _events(consumer: Consumer, deadline: float) -> Iterator[Message | None]:
    """None comes before each poll."""
    while time.monotonic() < deadline:
        yield None
        yield from consumer.consume(1, _POLL_SECONDS)


def _is_reset(error: KafkaError) -> bool:
    return bool(error.code() == KafkaError._AUTO_OFFSET_RESET)


def _no_answer(log: LeaderLog) -> Outage:
    return Outage("broker", f"it did not say whether {log.topic}[{log.partition}] has been truncated")
