"""This process as a member of the consumer group: what it is assigned, and where it fetches."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import cast

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from headrace.errors import HeadraceError, Outage
from headrace.ingest.hints import Key
from headrace.ingest.partition import Partition
from headrace.ingest.topic import Surroundings, Topic
from headrace.kafka.clients import open_member
from headrace.kafka.events import split_events
from headrace.kafka.properties import member_properties
from headrace.kafka.trouble import NOT_THERE, NoSuchGroup, Trouble, translate
from headrace.messages import estimated_bytes
from headrace.monitor.state import Rebalance
from headrace.text import printable

# Each batch has a fixed cost that about 500 small messages would equal, so polls are large.
_POLL_BYTES = 4 * 2**20
# A partition keeps its share of a poll while it waits, so polls shrink as those shares near this total.
_WAITING_BYTES = 32 * 2**20
_LEAST_POLL_BYTES = 2**16

# librdkafka reports these and then goes on past the messages, which would be lost without a trace.
_UNREADABLE = (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED)

logger = logging.getLogger(__name__)


class Member:
    def __init__(
        self, around: Surroundings, topics: dict[str, Topic], hand_over: Callable[[list[Partition]], None]
    ) -> None:
        """`hand_over` commits what partitions hold, while they are still this member's."""
        self.partitions: dict[Key, Partition] = {}
        self.has_joined = False
        self._around, self._topics, self._hand_over = around, topics, hand_over
        self._paused: set[Key] = set()
        self._may_rejoin = True
        self._message_bytes: int | None = None
        strategy = member_properties(around.config.kafka, around.group).get("partition.assignment.strategy")
        self._is_eager = strategy is not None and "cooperative" not in strategy
        self._join()

    def poll(self, timeout_seconds: float) -> None:
        """Give each partition its messages."""
        try:
            self._poll(timeout_seconds)
        except NoSuchGroup:
            if not self._may_rejoin:  # Joining makes the group, so something else is wrong with its name.
                raise
            self._rejoin()

    def steer(self) -> None:
        """Pause the partitions that cannot take messages, and send the others to their own offsets."""
        for key, partition in self.partitions.items():
            if (offset := partition.fetch_offset) is None:
                self._pause(key)
            elif not partition.in_step:
                self._fetch_from(TopicPartition(*key, offset))
                partition.in_step = True
        self.send_hints()

    def send_hints(self) -> None:
        if not self._trouble.fatal:
            self._around.hints.send(self._consumer)

    def close(self) -> None:
        """Leave the group. With the broker away, this can block for as long as a session lasts."""
        self._consumer.close()

    def release(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            partition.release()
            del self.partitions[partition.key]
            self._paused.discard(partition.key)

    def _join(self) -> None:
        self._trouble = Trouble()
        self._consumer = open_member(self._around.config.kafka, self._around.group, self._trouble)
        self._consumer.subscribe(
            list(self._topics), on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_lost
        )
        logger.info("Joining group %s", self._around.group)

    def _rejoin(self) -> None:
        logger.warning("Group %s was deleted", self._around.group)
        self._on_lost(self._consumer, [TopicPartition(*key) for key in self.partitions])
        self.close()
        self._may_rejoin = False
        self._join()

    def _poll(self, timeout_seconds: float) -> None:
        try:
            with self._around.monitor.polling():
                consumed = self._consumer.consume(self._poll_messages(), timeout_seconds)
        except KafkaException as error:
            raise self._trouble.fatal or translate(error.args[0]) from None
        if self._trouble.fatal:
            raise self._trouble.fatal
        messages, events = split_events(consumed)
        if messages:
            self._message_bytes = estimated_bytes(messages) // len(messages)
        ends = [event for event in events if not self._handle_error(event)]
        for key, run in self._runs(messages):
            if partition := self.partitions.get(key):
                partition.receive(run)
        for end in ends:
            if partition := self.partitions.get(_key(end)):
                partition.reach_end(cast(int, end.offset()))

    def _poll_messages(self) -> int:
        if self._message_bytes is None:
            return 1
        held_bytes = sum(each.intake.waiting_bytes for each in self.partitions.values() if each.intake)
        room_bytes = max(_WAITING_BYTES - held_bytes, _LEAST_POLL_BYTES)
        return 1 + min(room_bytes, _POLL_BYTES) // self._message_bytes

    def _runs(self, messages: list[Message]) -> Iterator[tuple[Key, list[Message]]]:
        """A fetch gives long runs of one partition. Each accessor used here costs a call per message."""
        by_topic: Iterable[tuple[str | None, Iterable[Message]]]
        if len(self._topics) == 1:
            by_topic = [(next(iter(self._topics)), messages)]
        else:
            by_topic = groupby(messages, Message.topic)
        for topic, of_topic in by_topic:
            for index, run in groupby(of_topic, Message.partition):
                yield cast(Key, (topic, index)), list(run)

    def _handle_error(self, event: Message) -> bool:
        """False for the end of a partition, which is no error."""
        error = cast(KafkaError, event.error())
        partition, failure = self.partitions.get(_key(event)), translate(error)
        if error.code() == KafkaError._PARTITION_EOF:
            return False
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            if partition and partition.in_step:
                partition.restart()
        elif error.code() in _UNREADABLE:
            place = f"{event.topic()}[{event.partition()}] offset {event.offset()}"
            raise HeadraceError(f"{place}: the Kafka client cannot read a batch: {printable(error.str())}")
        elif isinstance(failure, Outage):
            self._around.outages.failed(failure)
        elif error.code() in NOT_THERE:
            pass  # The topic's watch says whether it is really gone.
        elif error.fatal() or error.code() == KafkaError._FATAL or not self.has_joined:
            raise self._trouble.fatal or failure
        else:
            logger.warning("%s", failure)
        return True

    def _pause(self, key: Key) -> None:
        if key not in self._paused:
            self._consumer.pause([TopicPartition(*key)])
            self._paused.add(key)

    def _fetch_from(self, place: TopicPartition) -> None:
        try:
            self._consumer.seek(place)
        except KafkaException:
            self._assign_again(place)
        if (place.topic, place.partition) in self._paused:
            self._consumer.resume([place])
            self._paused.remove((place.topic, place.partition))

    def _assign_again(self, place: TopicPartition) -> None:
        """librdkafka cannot seek while a fetcher has not started, or after it has met a missing offset."""
        if self._is_eager:
            offsets = {key: each.fetch_offset or OFFSET_BEGINNING for key, each in self.partitions.items()}
            self._consumer.assign([TopicPartition(*key, offset) for key, offset in offsets.items()])
        else:
            self._consumer.incremental_unassign([place])
            self._consumer.incremental_assign([place])

    def _on_assign(self, consumer: Consumer, assigned: list[TopicPartition]) -> None:
        # Any offset will do but the group's own: nothing is taken from a partition before it has recovered.
        places = [TopicPartition(each.topic, each.partition, OFFSET_BEGINNING) for each in assigned]
        (consumer.assign if self._is_eager else consumer.incremental_assign)(places)
        for place in places:
            partition = Partition(self._topics[place.topic], place.partition)
            self.partitions[partition.key] = partition
            self._pause(partition.key)
        self.has_joined = self._may_rejoin = True
        self._rebalanced("assigned", assigned)

    def _on_revoke(self, _: Consumer, revoked: list[TopicPartition]) -> None:
        partitions = self._owned(revoked)
        try:
            self._hand_over(partitions)
        finally:
            self.release(partitions)
        self._rebalanced("revoked", revoked if partitions else [])

    def _on_lost(self, _: Consumer, lost: list[TopicPartition]) -> None:
        partitions = self._owned(lost)
        self.release(partitions)  # Another member may be writing these offsets already.
        self._rebalanced("lost", lost if partitions else [])

    def _owned(self, places: list[TopicPartition]) -> list[Partition]:
        keys = [(each.topic, each.partition) for each in places]
        return [self.partitions[key] for key in keys if key in self.partitions]

    def _rebalanced(self, kind: Rebalance, places: list[TopicPartition]) -> None:
        # A rebalance makes librdkafka drop and refetch messages of the partitions that stay, too.
        for partition in self.partitions.values():
            partition.in_step = False
        if places:
            self._around.monitor.rebalanced(kind)
            names = ", ".join(f"{each.topic}[{each.partition}]" for each in places)
            logger.log(logging.WARNING if kind == "lost" else logging.INFO, "Partitions %s: %s", kind, names)


def _key(event: Message) -> Key:
    return cast(Key, (event.topic(), event.partition()))
