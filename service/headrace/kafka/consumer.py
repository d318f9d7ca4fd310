"""librdkafka's consumer, called directly so that messages arrive as columns.

confluent-kafka's Consumer makes several Python objects of each message, which costs more than all the rest of
reading it. Its handle is private, so this has one of its own. The methods mean what that class's do.
"""

import ctypes
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from headrace.features.row_time import MS_PER_SECOND
from headrace.kafka.handle import Handle, signals_deferred
from headrace.kafka.librdkafka import Metadata, library, text_of
from headrace.kafka.messages import Key, Notice, Poll, Run, free_messages
from headrace.messages import NO_EPOCH

# So many of librdkafka's messages stay in the processor's cache until they are copied and freed.
_MESSAGES_AT_ONCE = 1024
_NO_TIMEOUT = -1


class RebalanceListener(Protocol):
    """Called inside `consume` and `close`."""

    def on_assign(self, keys: list[Key]) -> None:
        """It must assign them."""

    def on_revoke(self, keys: list[Key]) -> None: ...
    def on_lost(self, keys: list[Key]) -> None: ...


class BatchConsumer:
    """A call that librdkafka refuses raises KafkaException. Calls from several threads take turns."""

    def __init__(self, properties: Mapping[str, Any]) -> None:
        self._listener: RebalanceListener | None = None
        self._has_reassigned = False
        self._addresses = np.empty(_MESSAGES_AT_ONCE, np.int64)
        self._handle = Handle(properties, self._on_rebalance)

    def consume(self, max_messages: int, timeout_seconds: float) -> tuple[list[Run], list[Notice]]:
        """Wait until there are so many, or the time is up. The messages are in runs of one partition."""
        poll, deadline = Poll(max_messages), time.monotonic() + timeout_seconds
        with signals_deferred(), self._handle.using():
            while max_messages and not self._handle.has_failed:
                wanted = min(max_messages, _MESSAGES_AT_ONCE)
                count = self._fetch(poll, wanted, max(0, deadline - time.monotonic()))
                max_messages = max_messages - count if count == wanted else 0
        return list(poll.runs()), poll.notices

    def subscribe(self, topics: Sequence[str], listener: RebalanceListener) -> None:
        self._listener = listener
        self._call(library().rd_kafka_subscribe, map(TopicPartition, topics))

    def unsubscribe(self) -> None:
        with self._handle.using() as handle:
            _check_code(library().rd_kafka_unsubscribe(handle))

    def assign(self, partitions: Iterable[TopicPartition]) -> None:
        self._has_reassigned = True
        self._call(library().rd_kafka_assign, partitions)

    def incremental_assign(self, partitions: Iterable[TopicPartition]) -> None:
        self._has_reassigned = True
        self._call(library().rd_kafka_incremental_assign, partitions)

    def incremental_unassign(self, partitions: Iterable[TopicPartition]) -> None:
        self._has_reassigned = True
        self._call(library().rd_kafka_incremental_unassign, partitions)

    def pause(self, partitions: Iterable[TopicPartition]) -> None:
        self._call(library().rd_kafka_pause_partitions, partitions)

    def resume(self, partitions: Iterable[TopicPartition]) -> None:
        self._call(library().rd_kafka_resume_partitions, partitions)

    def commit(self, offsets: Iterable[TopicPartition]) -> None:
        """Nobody waits for the answer."""
        self._call(library().rd_kafka_commit, offsets, True)

    def seek(self, partition: TopicPartition) -> None:
        with self._handle.using() as handle, _listed([partition]) as listed:
            _check_error(library().rd_kafka_seek_partitions(handle, listed, _NO_TIMEOUT))
            _check_code(listed.contents.elems[0].err)

    def position(self, key: Key) -> tuple[int, int]:
        """The next offset, and the leader epoch of the one before it."""
        with self._handle.using() as handle, _listed([TopicPartition(*key)]) as listed:
            _check_code(library().rd_kafka_position(handle, listed))
            first = listed.contents.elems
            return first[0].offset, max(library().rd_kafka_topic_partition_get_leader_epoch(first), NO_EPOCH)

    def count_partitions(self, topic: str, timeout_seconds: float) -> int:
        """Ask a broker. A topic that it does not know has none."""
        rd, answer = library(), ctypes.POINTER(Metadata)()
        with self._handle.using() as handle:
            if not (named := rd.rd_kafka_topic_new(handle, topic.encode(), None)):
                raise KafkaException(KafkaError(rd.rd_kafka_last_error()))
            code = rd.rd_kafka_metadata(
                handle, False, named, ctypes.byref(answer), round(timeout_seconds * MS_PER_SECOND)
            )
            rd.rd_kafka_topic_destroy(named)
            _check_code(code)
            count: int = answer.contents.topics[0].partition_cnt if answer.contents.topic_cnt else 0
            rd.rd_kafka_metadata_destroy(answer)
        return count

    def set_fetch_max_bytes(self, size_bytes: int) -> None:
        """librdkafka reads this property for each request, though no call is meant to change it."""
        with self._handle.using() as handle:
            conf = library().rd_kafka_conf(handle)
            library().rd_kafka_conf_set(conf, b"fetch.max.bytes", b"%d" % size_bytes, None, 0)

    def close(self) -> None:
        """Leave the group, if it is in one. Safe more than once."""
        with signals_deferred():
            self._handle.close()
        self._listener = None

    def _fetch(self, poll: Poll, wanted: int, wait_seconds: float) -> int:
        wait_ms, into = round(wait_seconds * MS_PER_SECOND), self._addresses.ctypes.data
        count: int = library().rd_kafka_consume_batch_queue(self._handle.queue, wait_ms, into, wanted)
        if count < 0:
            raise KafkaException(KafkaError(library().rd_kafka_last_error()))
        # Past the count lie the addresses of messages that librdkafka has taken back and freed.
        messages = self._addresses[:count]
        try:
            poll.take(messages)
        finally:
            free_messages(messages)  # Closing would wait for them.
        return count

    def _call(self, function: Any, partitions: Iterable[TopicPartition], *more: Any) -> None:
        with self._handle.using() as handle, _listed(partitions) as listed:
            check = _check_code if function.restype is ctypes.c_int else _check_error
            check(function(handle, listed, *more))

    def _on_rebalance(self, code: int, listed: Any) -> None:
        """The group waits until the change is made, so it is made even if the listener fails."""
        assert self._listener is not None, "only a subscription brings a rebalance"
        keys = [
            (text_of(each.topic), each.partition) for each in listed.contents.elems[: listed.contents.cnt]
        ]
        is_grant, self._has_reassigned = code == KafkaError._ASSIGN_PARTITIONS, False
        with self._handle.using() as handle:
            try:
                if is_grant:
                    self._listener.on_assign(keys)
                elif library().rd_kafka_assignment_lost(handle):
                    self._listener.on_lost(keys)
                else:
                    self._listener.on_revoke(keys)
            finally:
                if not self._has_reassigned:
                    _follow_rebalance(handle, is_grant, listed)


def _follow_rebalance(handle: int, is_grant: bool, listed: Any) -> None:
    rd = library()
    if rd.rd_kafka_rebalance_protocol(handle) != b"COOPERATIVE":
        _check_code(rd.rd_kafka_assign(handle, listed if is_grant else None))
    else:
        _check_error(
            (rd.rd_kafka_incremental_assign if is_grant else rd.rd_kafka_incremental_unassign)(handle, listed)
        )


@contextmanager
def _listed(partitions: Iterable[TopicPartition]) -> Iterator[Any]:
    rd = library()
    listed = rd.rd_kafka_topic_partition_list_new(0)
    try:
        for each in partitions:
            added = rd.rd_kafka_topic_partition_list_add(listed, each.topic.encode(), each.partition)
            added[0].offset = each.offset
            if each.leader_epoch is not None:
                rd.rd_kafka_topic_partition_set_leader_epoch(added, each.leader_epoch)
            if each.metadata:
                metadata = each.metadata.encode() + b"\0"  # The binding reads it back as far as a zero.
                added[0].metadata = rd.rd_kafka_mem_malloc(None, len(metadata))  # The list frees it.
                added[0].metadata_size = len(metadata)
                ctypes.memmove(added[0].metadata, metadata, len(metadata))
        yield listed
    finally:
        rd.rd_kafka_topic_partition_list_destroy(listed)


def _check_code(code: int) -> None:
    if code:
        raise KafkaException(KafkaError(code))


def _check_error(address: int | None) -> None:
    if address:
        rd = library()
        code, reason = rd.rd_kafka_error_code(address), text_of(rd.rd_kafka_error_string(address))
        is_fatal, is_retriable = rd.rd_kafka_error_is_fatal(address), rd.rd_kafka_error_is_retriable(address)
        rd.rd_kafka_error_destroy(address)
        raise KafkaException(KafkaError(code, reason, fatal=bool(is_fatal), retriable=bool(is_retriable)))
