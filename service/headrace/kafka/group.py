"""A consumer in a group, and the group's committed offsets, in Headrace's own types."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from headrace.errors import HeadraceError, Outage
from headrace.executors import SerialExecutor
from headrace.kafka.clients import open_member, open_reader
from headrace.kafka.consumer import RebalanceListener
from headrace.kafka.errors import NOT_THERE, ClientErrors, GroupDenied, translate
from headrace.kafka.fetch_size import FetchSize
from headrace.kafka.heartbeats import HeartbeatWatch
from headrace.kafka.messages import Key, Notice
from headrace.kafka.properties import member_properties
from headrace.kafka.truncation import is_truncation
from headrace.messages import NO_EPOCH, Messages
from headrace.text import printable

_FETCHER_START_SECONDS = 2
_REQUEST_SECONDS = 20
_RESEND_SECONDS = 30

# librdkafka reports these and then goes on past the messages, which would be lost without a trace.
_UNREADABLE = (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED)


class Fetched(NamedTuple):
    key: Key
    messages: Messages


class EndReached(NamedTuple):
    key: Key
    offset: int


class Truncated(NamedTuple):
    """Kafka has lost messages that were fetched, perhaps in this very poll."""

    key: Key


class OffsetMissing(NamedTuple):
    """The partition does not have the next offset."""

    key: Key


class Unreadable(NamedTuple):
    topic: str
    error: HeadraceError


class ReadDenied(NamedTuple):
    topic: str


class Failed(NamedTuple):
    """Any other error that the consumer survives."""

    error: HeadraceError


Event = Fetched | EndReached | Truncated | OffsetMissing | Unreadable | ReadDenied | Failed


class GroupConsumer:
    """A partition is paused from its assignment until `seek` says where to read."""

    def __init__(
        self,
        properties: Mapping[str, str],
        group: str,
        topics: Sequence[str],
        listener: RebalanceListener,
        end_offset: Callable[[Key], int],
    ) -> None:
        """`end_offset` gives a partition's last known end, or 0."""
        self._group, self._listener, self._end_offset = group, listener, end_offset
        self._topics: list[str] = []
        self._errors, self._heartbeats = ClientErrors(), HeartbeatWatch()
        self._consumer = open_member(properties, group, self._errors, self._heartbeats)
        self._fetch_size = FetchSize(self._consumer, properties)
        strategy = member_properties(properties, group).get("partition.assignment.strategy")
        self._is_eager = strategy is not None and "cooperative" not in strategy
        self._assigned: dict[Key, None] = {}
        self._paused: set[Key] = set()
        self._reassign_at: dict[Key, float] = {}
        """For partitions in which the consumer cannot seek."""
        self.subscribe(topics)

    @property
    def should_rejoin(self) -> bool:
        """It may have missed a change of its assignment, which the coordinator will not send again."""
        return self._heartbeats.should_rejoin

    def subscribe(self, topics: Sequence[str]) -> None:
        """Replace the topics, which makes the group rebalance. With none, it leaves the group.

        They are names, since a pattern would bring partitions before their topic has been opened.
        """
        # A dropped topic can still be denied to us, until its partitions are revoked.
        self._topics = list(dict.fromkeys([*self._topics, *topics]))
        if not topics:
            self._consumer.unsubscribe()
            return
        self._consumer.subscribe(topics, self._listener)

    def poll(self, max_messages: int, timeout_seconds: float) -> list[Event]:
        """Errors come first, then messages, then what follows the messages. A fatal error is raised."""
        try:
            fetched, notices = self._consumer.consume(max_messages, timeout_seconds)
        except KafkaException as error:
            raise self._errors.fatal or translate(error.args[0]) from None
        if self._errors.fatal:
            raise self._errors.fatal
        runs = [Fetched(*run) for run in fetched]
        if runs:
            self._fetch_size.note(runs)
        events = [event for notice in notices for event in self._translate(notice)]
        return sorted([*runs, *events], key=_delivery_order)

    def assign(self, keys: list[Key]) -> None:
        """Nothing is taken from a partition before a seek, so its end will do as its offset.

        It must be a number: a late answer about a logical offset, or the group's, would undo the seek.
        """
        positions = [TopicPartition(*key, self._end_offset(key)) for key in keys]
        (self._consumer.assign if self._is_eager else self._consumer.incremental_assign)(positions)
        self._assigned |= dict.fromkeys(keys)
        self._paused.difference_update(keys)
        self.pause(keys)
        for key in keys:
            self._reassign_at.pop(key, None)

    def forget(self, key: Key) -> None:
        """It was revoked or lost."""
        self._assigned.pop(key, None)
        self._paused.discard(key)
        self._fetch_size.dismiss([key])
        self._reassign_at.pop(key, None)

    def pause(self, keys: Iterable[Key]) -> None:
        if running := set(keys) - self._paused:
            self._consumer.pause([TopicPartition(*key) for key in running])
            self._paused |= running
            self._fetch_size.dismiss(running)

    def seek(self, positions: Mapping[Key, tuple[int, int]]) -> list[Key]:
        """Fetch partitions from an offset and leader epoch. Return those that could; the rest are paused."""
        if paused := positions.keys() & self._paused:
            # First, since only a seek wakes a fetcher, which idles for 1 s.
            self._fetch_size.expect(paused)
            self._consumer.resume([TopicPartition(*key) for key in paused])
            self._paused -= paused
        sought = [key for key, position in positions.items() if self._seek(key, *position)]
        self.pause(positions.keys() - sought)
        return sought

    def reassign_stuck(self, keys: Iterable[Key]) -> list[Key]:
        """librdkafka cannot seek while a fetcher has not started, or after it has met a missing offset.

        Return the partitions that need a seek again.
        """
        if not (stuck := [key for key in keys if self._reassign_at.get(key, math.inf) < time.monotonic()]):
            return []
        if self._is_eager:
            stuck = list(self._assigned)
        else:
            self._consumer.incremental_unassign([TopicPartition(*key) for key in stuck])
        self.assign(stuck)
        return stuck

    def note_idle(self, key: Key) -> None:
        """It is at its end, so fetches need not stay small until it has given a sample."""
        self._fetch_size.dismiss([key])

    def epoch_before(self, key: Key, offset: int) -> int:
        """The consumer's position follows transaction markers, which are not handed over as messages."""
        position, epoch = self._consumer.position(key)
        return epoch if position == offset else NO_EPOCH

    def commit(self, offsets: Mapping[Key, tuple[int, str]]) -> None:
        """Send offsets and their metadata to the group. Nobody waits for the answer."""
        if offsets and not self._errors.fatal:
            positions = [TopicPartition(*key, *position) for key, position in offsets.items()]
            self._consumer.commit(positions)

    def close(self) -> None:
        """Leave the group. With the broker away, this can block for as long as a session lasts."""
        self._consumer.close()

    def _seek(self, key: Key, offset: int, epoch: int) -> bool:
        """Only a seek has the broker check the epoch: an offset that is given with an assignment does not."""
        try:
            if offset == 0 and self._end_offset(key):
                self._consumer.seek(TopicPartition(*key, 1))  # A seek to 0 alone wakes nothing.
            self._consumer.seek(TopicPartition(*key, offset, leader_epoch=epoch))
        except KafkaException:
            self._reassign_at.setdefault(key, time.monotonic() + _FETCHER_START_SECONDS)
            return False
        self._reassign_at.pop(key, None)
        return True

    def _translate(self, notice: Notice) -> Iterator[Event]:
        key, offset, error = notice
        code, topic = error.code(), key[0]
        if code == KafkaError._PARTITION_EOF:
            yield EndReached(key, offset)
        elif code == KafkaError._AUTO_OFFSET_RESET:
            if key in self._assigned:
                self._reassign_at[key] = 0  # The fetcher has stopped for good.
            yield Truncated(key) if is_truncation(error) else OffsetMissing(key)
        elif code in _UNREADABLE:
            cause = f"the Kafka client cannot read a batch: {printable(error.str())}"
            yield Unreadable(topic, HeadraceError(f"{topic}[{key[1]}] offset {offset}: {cause}"))
        elif code == KafkaError.GROUP_AUTHORIZATION_FAILED:
            yield Failed(GroupDenied(self._group))
        elif code == KafkaError.TOPIC_AUTHORIZATION_FAILED and topic in self._topics:
            yield ReadDenied(topic)
        elif isinstance(failure := translate(error), Outage):
            yield Failed(failure)
        elif error.fatal() or code == KafkaError._FATAL:
            raise self._errors.fatal or failure
        elif code not in NOT_THERE:  # A survey says whether the topic is really gone.
            yield Failed(failure)


def _delivery_order(event: Event) -> int:
    return 2 if isinstance(event, EndReached | OffsetMissing) else 1 if isinstance(event, Fetched) else 0


def _keys(partitions: list[TopicPartition]) -> list[Key]:
    return [(each.topic, each.partition) for each in partitions]


class GroupOffsets:
    """The group's offsets in Kafka. They serve lag tools; only the commit log says where to read."""

    def __init__(self, properties: Mapping[str, str], group: str) -> None:
        self._group, self._errors, self._executor = group, ClientErrors(), SerialExecutor("group offsets")
        self._asked: deque[tuple[Key, Future[str | None]]] = deque()
        # Not an admin client: after a broker's restart its group requests hang, or abort the process.
        self._reader = open_reader({**properties, "group.id": group}, self._errors)
        self._latest: dict[Key, tuple[int, str]] = {}
        self._unsent: set[Key] = set()
        self._resent_at = time.monotonic()

    def fetch_metadata(self, key: Key) -> Future[str | None]:
        """That of a partition's committed offset, or an Outage. All that are waiting share one request."""
        answer: Future[str | None] = Future()
        self._asked.append((key, answer))
        self._executor.submit(self._answer_all)
        return answer

    def update(self, key: Key, next_offset: int, metadata: str) -> None:
        self._latest[key] = next_offset, metadata
        self._unsent.add(key)

    def forget(self, key: Key) -> None:
        self._latest.pop(key, None)
        self._unsent.discard(key)

    def send(self, consumer: GroupConsumer) -> None:
        """All are sent again now and then, since a rebalance can refuse one."""
        if time.monotonic() - self._resent_at > _RESEND_SECONDS:
            self._unsent.update(self._latest)
            self._resent_at = time.monotonic()
        consumer.commit({key: self._latest[key] for key in self._unsent})
        self._unsent.clear()

    def close(self) -> Future[None]:
        return self._executor.submit(self._reader.close)

    def _answer_all(self) -> None:
        if not (asked := [self._asked.popleft() for _ in range(len(self._asked))]):
            return
        try:
            self._reader.poll(0)  # Brings the connection's errors and log lines.
            found = self._reader.committed([TopicPartition(*key) for key in dict(asked)], _REQUEST_SECONDS)
        except KafkaException as error:
            for _, answer in asked:
                answer.set_exception(self._outage(error.args[0]))
            return
        self._errors.clear()
        by_key = dict(zip(_keys(found), found, strict=True))
        for key, answer in asked:
            if failure := by_key[key].error:
                answer.set_exception(self._outage(failure))
            else:
                answer.set_result(str(by_key[key].metadata) if by_key[key].metadata else None)

    def _outage(self, error: KafkaError) -> Outage:
        if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            return GroupDenied(self._group)
        failure = self._errors.explain(error)
        # Whatever else is wrong with the group, the consumer meets it too and names it.
        return failure if isinstance(failure, Outage) else Outage("broker", str(failure))
