"""Reads ranges of a topic without joining a group, so that the broker keeps no trace of it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Self, cast

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, TopicPartition

from headrace.errors import HeadraceError, Outage
from headrace.kafka.clients import open_batch_reader
from headrace.kafka.cluster import Cluster, TopicMetadata
from headrace.kafka.epochs import UnknownEpoch, report_truncation
from headrace.kafka.errors import NOT_THERE, ClientErrors, NoSuchTopic, translate
from headrace.kafka.fetch_size import FetchSize
from headrace.kafka.interleave import PartitionBuffer, take_all, take_in_turn
from headrace.kafka.messages import Notice, Run
from headrace.kafka.truncation import is_truncation
from headrace.messages import NO_EPOCH, Messages
from headrace.retry import OutageTimeout

Ranges = Mapping[int, tuple[int, int | None]]
"""For each partition, the first offset and the one after the last. A stop of None follows for ever."""

# Each poll has a fixed cost for every partition, so polls are large.
_BATCH_MESSAGES = 8192
_BATCH_BYTES = 16 * 2**20
_FIRST_BATCH_MESSAGES = 16  # Until the size of the messages is known.
_WAITING_BYTES = 128 * 2**20
_POLL_SECONDS = 0.05
_PROBE_INTERVAL_SECONDS = 5
_FIRST_PROBE_SECONDS, _LONGEST_PROBE_SECONDS = 1, 16
_CLUSTER_SECONDS = 2

logger = logging.getLogger(__name__)


class RangeReader:
    """Iterate it once, for non-empty batches of committed messages.

    If every range has a stop, the messages come in the same order each time, with the partitions
    interleaved. `resume` gives partitions' next offsets, and continues that same order. Otherwise
    messages come as they arrive, and `follows_new` says which added partitions to follow too.

    A broker that stays away for `timeout_seconds` raises an Outage; None waits for ever.
    Offsets that retention or a truncation has removed are an error, or with `skip_expired` a warning.
    `leader_epochs` are those under which the partitions' first offsets are known to be right.
    """

    def __init__(
        self,
        properties: Mapping[str, str],
        topic: str,
        ranges: Ranges,
        *,
        resume: Mapping[int, int] | None = None,
        timeout_seconds: float | None = None,
        follows_new: Callable[[int], bool] | None = None,
        skip_expired: bool = False,
        leader_epochs: Mapping[int, int] | None = None,
    ) -> None:
        self.rewinds: set[int] = set()
        """Partitions that have gone back after a truncation. The caller takes them out after each poll."""
        self._properties, resume, leader_epochs = properties, resume or {}, leader_epochs or {}
        self._topic, self._follows_new = topic, follows_new
        self._buffers = {
            partition: PartitionBuffer(
                start, stop, max(start, resume.get(partition, start)), leader_epochs.get(partition, NO_EPOCH)
            )
            for partition, (start, stop) in sorted(ranges.items())
        }
        self._follows = follows_new is not None or any(stop is None for _, stop in ranges.values())
        self._skip_expired = skip_expired
        self._position_errors: dict[int, KafkaError] = {}
        """What the consumer said of partitions that cannot go on as they are."""
        self._paused: set[int] = set()
        self._batch_messages = _FIRST_BATCH_MESSAGES
        self._probed_at = time.monotonic()
        self._probe_seconds = _FIRST_PROBE_SECONDS
        self._outage = OutageTimeout(topic, timeout_seconds)
        self._closing = threading.Event()
        self._consumer_lock = threading.RLock()
        self._errors = ClientErrors()
        self._consumer = open_batch_reader(properties, self._errors)
        unread = {partition: buffer for partition, buffer in self._buffers.items() if not buffer.finished}
        self._fetch_size = FetchSize(self._consumer, properties)
        self._fetch_size.expect(unread)
        self._consumer.assign(list(map(self._fetch_position, unread)))
        self._assigned = set(unread)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Messages]:
        try:
            while (ready := self.poll()) is not None:
                for first in range(0, len(ready), _BATCH_MESSAGES):
                    if not self._closing.is_set():
                        yield ready[first : first + _BATCH_MESSAGES]
        finally:
            self.close()

    def close(self) -> None:
        """Safe from any thread, and more than once. An iteration that is under way just ends."""
        self._closing.set()
        with self._consumer_lock:
            self._consumer.close()
            if cluster := vars(self).pop("_cluster", None):
                cluster.close()

    def poll(self) -> Messages | None:
        """Wait briefly for the messages whose turn has come, which may be none yet. None is the end."""
        with self._consumer_lock:
            if self._closing.is_set() or not (self._assigned or self._follows_new):
                return None
            runs, notices = self._consumer.consume(self._batch_messages, _POLL_SECONDS)
            if runs:
                self._distribute(runs)
            for notice in notices:
                self._handle(notice)
            self._resolve_position_errors()
            self._watch_broker(has_messages=bool(runs))
            ready = (take_all if self._follows else take_in_turn)(self._buffers.values())
            self._pause_or_resume()
            return ready

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self._properties, timeout_seconds=_CLUSTER_SECONDS)

    def _fetch_position(self, partition: int) -> TopicPartition:
        buffer = self._buffers[partition]
        return TopicPartition(
            self._topic, partition, buffer.position, leader_epoch=buffer.epochs.epoch_for(buffer.position)
        )

    def _distribute(self, fetched: list[Run]) -> None:
        runs = [(partition, run) for (_, partition), run in fetched]
        self._fetch_size.note(runs)
        for partition, run in runs:
            self._buffers[partition].add(run)
        count, size_bytes = sum(len(run) for _, run in runs), sum(run.value_bytes for _, run in runs)
        fitting = _BATCH_BYTES * count // max(1, size_bytes)
        self._batch_messages = max(1, min(_BATCH_MESSAGES, fitting))

    def _handle(self, notice: Notice) -> None:
        (_, partition), offset, error = notice
        if error.code() == KafkaError._PARTITION_EOF:
            # Transaction markers and compaction leave offsets that no message has.
            buffer = self._buffers[partition]
            buffer.advance(offset)
            self._fetch_size.dismiss([partition])
            if buffer.stop is not None and not buffer.finished:
                self._position_errors.setdefault(partition, error)
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            self._position_errors[partition] = error
        elif error.code() in NOT_THERE:
            raise NoSuchTopic(f"Kafka no longer has {self._topic}[{partition}]")
        elif error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:  # The group is never used.
            failure = translate(error)
            if type(failure) is not Outage:
                raise failure

    def _no_offset(self, partition: int) -> HeadraceError:
        return HeadraceError(
            f"{self._topic}[{partition}] does not have offset {self._buffers[partition].position}: "
            "retention removed it, or it is past the end"
        )

    def _resolve_position_errors(self) -> None:
        """A broker that does not answer is asked again at the next poll."""
        for partition, error in sorted(self._position_errors.items()):
            if not self._buffers[partition].finished:
                try:
                    self._reposition(partition, error)
                except Outage as outage:
                    if type(outage) is not Outage:
                        raise
                    return
            del self._position_errors[partition]

    def _reposition(self, partition: int, error: KafkaError) -> None:
        """Find out why the consumer cannot go on, and send it to where it can."""
        buffer, place = self._buffers[partition], f"{self._topic}[{partition}]"
        offsets = self._cluster.offsets(TopicMetadata(self._topic, None, (partition,)))
        (low, high), epoch = offsets.watermarks[partition], offsets.leader_epochs[partition]
        if error.code() == KafkaError._PARTITION_EOF:
            if high < cast(int, buffer.stop):
                report_truncation(place, high, cast(int, buffer.stop), go_on=self._skip_expired)
                buffer.rewind(buffer.position, epoch)
            return
        cut = None
        with suppress(UnknownEpoch):
            cut = self._cluster.find_truncation(offsets, partition, buffer.epochs)
            if cut is None and is_truncation(error) and buffer.epochs.spans:
                # No message was lost, only markers after the last.
                buffer.position = buffer.epochs.next_offset
                self._reassign(partition)
                return
        if cut is not None:
            report_truncation(place, cut, buffer.position, go_on=self._skip_expired)
            buffer.rewind(cut, epoch)
            if buffer.stop is None:
                self.rewinds.add(partition)
        elif low > buffer.position and self._skip_expired:
            gone = (low if buffer.stop is None else min(low, buffer.stop)) - buffer.position
            logger.warning("%s: retention removed %d unread offsets", place, gone)
            buffer.advance(low)
            buffer.epochs = buffer.epochs.at(low, epoch)
        else:
            raise self._no_offset(partition)
        self._reassign(partition)

    def _reassign(self, partition: int) -> None:
        """librdkafka cannot seek in a partition after it has met a missing offset."""
        self._consumer.incremental_unassign([TopicPartition(self._topic, partition)])
        self._consumer.incremental_assign([self._fetch_position(partition)])

    def _pause_or_resume(self) -> None:
        """Stop fetching partitions that are finished, or too far ahead of their turn."""
        share_bytes = _WAITING_BYTES // max(1, len(self._buffers))
        for partition in list(self._assigned):
            buffer = self._buffers[partition]
            if buffer.finished:
                self._consumer.pause([TopicPartition(self._topic, partition)])
                self._assigned.remove(partition)
                self._fetch_size.dismiss([partition])
            elif partition not in self._paused and buffer.waiting_bytes > share_bytes:
                self._consumer.pause([TopicPartition(self._topic, partition)])
                self._paused.add(partition)
            elif partition in self._paused and buffer.waiting_bytes <= share_bytes // 2:
                self._consumer.resume([TopicPartition(self._topic, partition)])
                self._paused.remove(partition)

    def _watch_broker(self, has_messages: bool) -> None:
        """A quiet topic and a lost broker look the same until the broker is asked."""
        now = time.monotonic()
        if has_messages:
            self._outage.answered("broker")
        if has_messages and self._follows_new is None:
            self._probed_at = now
        if now - self._probed_at < min(_PROBE_INTERVAL_SECONDS, self._outage.seconds or math.inf):
            return
        try:
            count = self._consumer.count_partitions(self._topic, self._probe_seconds)
        except KafkaException as error:
            if not self._errors.is_unreachable:  # It may only be slow.
                self._probe_seconds = min(2 * self._probe_seconds, _LONGEST_PROBE_SECONDS)
            self._outage.failed(self._errors.explain(error.args[0]))
        else:
            self._outage.answered("broker")
            self._errors.clear()
            for partition in range(count) - self._buffers.keys():
                self._follow_if_wanted(partition)
        self._probed_at = time.monotonic()

    def _follow_if_wanted(self, partition: int) -> None:
        if self._follows_new is not None and self._follows_new(partition):
            self._fetch_size.expect([partition])
            self._consumer.incremental_assign([TopicPartition(self._topic, partition, OFFSET_BEGINNING)])
            self._buffers[partition] = PartitionBuffer(0, None, 0)
            self._assigned.add(partition)
