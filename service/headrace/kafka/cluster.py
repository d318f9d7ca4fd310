"""Asks the cluster about topics: their partitions, ids and offsets."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Self, TypeVar

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import ClusterMetadata, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from headrace.errors import HeadraceError, Outage
from headrace.kafka.clients import open_admin
from headrace.kafka.epochs import LeaderEpochs
from headrace.kafka.errors import NOT_THERE, ClientErrors, GroupDenied, NoSuchTopic, TopicDenied
from headrace.kafka.messages import Key
from headrace.kafka.truncation import LeaderLog, TruncationFinder
from headrace.messages import NO_EPOCH
from headrace.text import did_you_mean

_Answer = TypeVar("_Answer")

_RETRY_SECONDS = 0.1
_SHORTEST_ATTEMPT_SECONDS, _LONGEST_ATTEMPT_SECONDS = 0.5, 30
_ATTEMPT_PER_ANSWER = 4
_NEW_TOPIC_SECONDS = 1.5  # A topic that was just made takes a moment to reach every broker.
_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
_NO_LATER_MESSAGE = -1
_NO_SUCH_PARTITION = 2**31 - 1


@dataclass(frozen=True)
class TopicMetadata:
    name: str
    id: str | None
    """Changes when a topic is deleted and made again. Brokers before Kafka 2.8 have none."""
    partitions: tuple[int, ...]
    leaderless: frozenset[int] = field(default=frozenset(), compare=False)

    def replaces(self, earlier_id: str | None) -> bool:
        """Whether this is another topic of the same name. Without both ids, that cannot be told."""
        return bool(earlier_id and self.id and earlier_id != self.id)


class Watermarks(NamedTuple):
    low: int
    high: int
    """Where a reader of committed messages ends: an open transaction holds it back."""


@dataclass(frozen=True)
class TopicOffsets:
    """A partition whose leader did not answer is left out, and `outage` says why."""

    topic: TopicMetadata
    watermarks: dict[int, Watermarks]
    leader_epochs: dict[int, int]
    outage: Outage | None = None


class Cluster:
    """A call that has no answer after `timeout_seconds` raises an Outage with the cause.

    It takes up to twice that if the broker is silent, since it may only be slow. Time-outs grow from call
    to call until they fit the broker.
    """

    def __init__(
        self, properties: Mapping[str, str], *, timeout_seconds: float = 10, auto_create: bool = False
    ) -> None:
        self._errors = ClientErrors()
        self._admin = open_admin(properties, self._errors, auto_create=auto_create)
        self._truncations = TruncationFinder(properties)
        self._timeout_seconds = timeout_seconds
        self._attempt_seconds: float = _SHORTEST_ATTEMPT_SECONDS
        self._has_controller = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._truncations.close()
        # The binding closes an admin client when the last reference to it goes.
        vars(self).pop("_admin", None)

    def broker_count(self) -> int:
        return len(self._ask(lambda seconds: self._admin.list_topics(timeout=seconds)).brokers)

    def topic_names(self) -> list[str]:
        """Kafka leaves out the topics that this user may not describe."""
        topics = self._ask(lambda seconds: self._admin.list_topics(timeout=seconds)).topics
        return [name for name, each in topics.items() if not (each.error and each.error.code() in NOT_THERE)]

    def topic(self, name: str, new_topic_seconds: float = _NEW_TOPIC_SECONDS) -> TopicMetadata:
        """`new_topic_seconds` is how long a topic that is missing gets to appear."""
        metadata = self._ask(lambda seconds: self._metadata(name, seconds), name, new_topic_seconds)
        # Only a cluster with a controller can describe a topic, and so give its id.
        self._has_controller |= metadata.controller_id in metadata.brokers
        if self._has_controller:
            return self._ask(lambda seconds: _described(self._describe([name], seconds)[name]), topic=name)
        return TopicMetadata(name, None, tuple(sorted(metadata.topics[name].partitions)))

    def watermarks(self, topic: str, partitions: Iterable[int]) -> dict[int, Watermarks]:
        return self.offsets(TopicMetadata(topic, None, tuple(partitions))).watermarks

    def offsets(
        self, topic: TopicMetadata, isolation: IsolationLevel = IsolationLevel.READ_COMMITTED
    ) -> TopicOffsets:
        """Two requests for each broker, however many partitions there are."""
        keys = [(topic.name, each) for each in topic.partitions]
        lows: dict[Key, Any] = {}
        highs: dict[Key, Any] = {}
        self._list_offsets(keys, _EARLIEST, lows, topic.name)
        self._list_offsets(keys, _LATEST, highs, topic.name, isolation)
        return _topic_offsets(topic, lows, highs, None)

    def high_watermarks(self, topic: TopicMetadata) -> TopicOffsets:
        """As `offsets`, but each `high` is past the messages that an open transaction hides."""
        return self.offsets(topic, IsolationLevel.READ_UNCOMMITTED)

    def survey(self, names: Collection[str]) -> dict[str, TopicOffsets | HeadraceError]:
        """Three requests for each broker, however many topics there are. One that fails hides no other."""
        found = self._topics(names)
        topics = [each for each in found.values() if isinstance(each, TopicMetadata)]
        keys = [(each.name, p) for each in topics for p in each.partitions if p not in each.leaderless]
        lows: dict[Key, Any] = {}
        highs: dict[Key, Any] = {}
        outage = None
        for spec, answers in ((_EARLIEST, lows), (_LATEST, highs)):
            try:
                self._list_offsets(keys, spec, answers)
            except Outage as error:
                outage, keys = error, list(answers)
        return {
            name: _topic_offsets(each, lows, highs, outage) if isinstance(each, TopicMetadata) else each
            for name, each in found.items()
        }

    def offsets_at(self, topic: str, partitions: Iterable[int], moment: datetime) -> dict[int, int]:
        """Each partition's first offset stamped at or after the moment, or else its end."""
        keys = [(topic, each) for each in partitions]
        ends: dict[Key, Any] = {}
        found: dict[Key, Any] = {}
        # The ends come first, or a message that arrived between the two requests would be passed over.
        self._list_offsets(keys, _LATEST, ends, topic)
        timestamp_ms = max(0, round(moment.timestamp() * 1000))  # Negative times are Kafka's special values.
        self._list_offsets(keys, OffsetSpec.for_timestamp(timestamp_ms), found, topic)
        return {
            key[1]: (ends if found[key].offset == _NO_LATER_MESSAGE else found)[key].offset for key in keys
        }

    def find_truncation(
        self,
        offsets: TopicOffsets,
        partition: int,
        epochs: LeaderEpochs,
        *,
        insist: bool = False,
        timeout_seconds: float | None = None,
    ) -> int | None:
        """Where to read on from, if Kafka has lost messages that were read. Raises UnknownEpoch.

        Under the same leader nothing can have been lost, so then it asks only on `insist`.
        """
        epoch, (low, high) = offsets.leader_epochs[partition], offsets.watermarks[partition]
        if not epochs.spans or (epoch == epochs.epoch and high >= epochs.next_offset and not insist):
            return None
        # A new connection takes several answers.
        seconds = timeout_seconds or max(self._timeout_seconds, _ATTEMPT_PER_ANSWER * self._attempt_seconds)
        return self._truncations.find(
            LeaderLog(offsets.topic.name, partition, epoch, low, high), epochs, seconds
        )

    def check_may_consume(self, group: str, topic: str) -> None:
        """Commit an offset of a partition that cannot exist: Kafka checks both permissions, then refuses."""
        offsets = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, _NO_SUCH_PARTITION, 0)])

        def commit(seconds: float) -> None:
            request = self._admin.alter_consumer_group_offsets([offsets], request_timeout=seconds)[group]
            try:
                error = request.result().topic_partitions[0].error
            except KafkaException as failure:
                error = failure.args[0]
            if error and error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                raise GroupDenied(group)
            if error and (error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED or _is_time_out(error)):
                raise KafkaException(error)

        self._ask(commit, topic=topic)

    def create_topic(self, name: str, partitions: int) -> None:
        """Make a topic with the cluster's default replication, unless it exists."""

        def create(seconds: float) -> None:
            request = self._admin.create_topics([NewTopic(name, partitions)], request_timeout=seconds)
            try:
                request[name].result()
            except KafkaException as error:
                if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise

        self._ask(create)

    def _topics(self, names: Collection[str]) -> dict[str, TopicMetadata | HeadraceError]:
        """Topics are described all at once. One that fails is asked about alone, which finds the cause."""
        found: dict[str, TopicMetadata | HeadraceError] = {}
        descriptions: dict[str, Future[Any]] = {}
        new_topic_seconds = _NEW_TOPIC_SECONDS
        for name in names:
            if self._has_controller and not descriptions:
                descriptions = self._ask(lambda seconds: self._describe(names, seconds))
            if name in descriptions:
                with suppress(KafkaException):
                    found[name] = _described(descriptions[name])
            try:
                found[name] = found.get(name) or self.topic(name, new_topic_seconds)
            except NoSuchTopic as error:
                found[name], new_topic_seconds = error, 0  # One wait serves all that are missing.
            except TopicDenied as error:
                found[name] = error
        return found

    def _metadata(self, topic: str, seconds: float) -> ClusterMetadata:
        metadata = self._admin.list_topics(topic, timeout=seconds)
        if error := metadata.topics[topic].error:
            raise KafkaException(error)
        if not metadata.topics[topic].partitions:
            raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))
        return metadata

    def _describe(self, names: Iterable[str], seconds: float) -> dict[str, Future[Any]]:
        requests = self._admin.describe_topics(TopicCollection(list(names)), request_timeout=seconds)
        wait(requests.values())
        for request in requests.values():
            if isinstance(failure := request.exception(), KafkaException) and _is_time_out(failure.args[0]):
                raise failure
        return requests

    def _list_offsets(
        self,
        keys: list[Key],
        spec: OffsetSpec,
        answers: dict[Key, Any],
        topic: str | None = None,
        isolation: IsolationLevel = IsolationLevel.READ_COMMITTED,
    ) -> None:
        """Fill `answers`, asking again for those that are missing. After an error it holds what came."""
        least_offset = 0 if spec in (_EARLIEST, _LATEST) else _NO_LATER_MESSAGE

        def list_offsets(seconds: float) -> None:
            wanted = {TopicPartition(*key): spec for key in keys if key not in answers}
            requests = self._admin.list_offsets(wanted, isolation_level=isolation, request_timeout=seconds)
            failure: BaseException | None = None
            for place, request in requests.items():
                if request.exception() is not None:
                    failure = request.exception()
                elif request.result().offset >= least_offset:
                    answers[place.topic, place.partition] = request.result()
            if len(answers) < len(keys):
                # A partition whose request timed out comes back with no error, and the offset -1001.
                raise failure or KafkaException(KafkaError(KafkaError._TIMED_OUT, "no answer with offsets"))

        if keys:
            self._ask(list_offsets, topic=topic)

    def _ask(
        self,
        request: Callable[[float], _Answer],
        topic: str | None = None,
        new_topic_seconds: float = _NEW_TOPIC_SECONDS,
    ) -> _Answer:
        """Try with a doubling time-out: refused credentials show only between attempts."""
        started = time.monotonic()
        admin = self._admin  # Keeps the client open for this call, should another thread close the cluster.
        admin.poll(0)
        self._errors.clear()
        while True:
            asked_at, seconds = time.monotonic(), self._attempt_seconds
            if self._errors.is_unreachable:
                seconds = max(min(seconds, started + self._timeout_seconds - asked_at), _RETRY_SECONDS)
            try:
                answer = request(seconds)
            except KafkaException as failure:
                error: KafkaError = failure.args[0]
            else:
                self._fit_attempt(max(_ATTEMPT_PER_ANSWER * (time.monotonic() - asked_at), seconds / 2))
                return answer
            admin.poll(0)
            if _is_time_out(error):
                self._fit_attempt(2 * seconds)
            waited_seconds = time.monotonic() - started
            if error.code() not in NOT_THERE or waited_seconds > new_topic_seconds:
                self._raise_unless_passing(error, topic, waited_seconds)
            time.sleep(_RETRY_SECONDS)

    def _fit_attempt(self, seconds: float) -> None:
        self._attempt_seconds = min(max(seconds, _SHORTEST_ATTEMPT_SECONDS), _LONGEST_ATTEMPT_SECONDS)

    def _raise_unless_passing(self, error: KafkaError, topic: str | None, waited_seconds: float) -> None:
        if error.code() in NOT_THERE:
            raise self._missing(topic) if topic else Outage("broker", "a leader does not know its partition")
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED and topic is not None:
            raise TopicDenied(topic)
        failure = self._errors.explain(error)
        if type(failure) is not Outage or waited_seconds >= self._timeout_seconds:
            raise failure

    def _missing(self, topic: str) -> HeadraceError:
        names = self._ask(lambda seconds: self._admin.list_topics(timeout=seconds)).topics
        if topic in names and not names[topic].error:
            return Outage("broker", f"a partition of topic {topic!r} is not known to its leader")
        return NoSuchTopic(f"Kafka has no topic {topic!r}{did_you_mean(topic, names.keys() - {topic})}")


def _is_time_out(error: KafkaError) -> bool:
    """A request that found no connection in time fails as if the transport had."""
    return error.code() in (KafkaError._TIMED_OUT, KafkaError._TIMED_OUT_QUEUE, KafkaError._TRANSPORT)


def _described(request: Future[Any]) -> TopicMetadata:
    description = request.result()
    if not description.partitions:
        raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))
    topic_id = description.topic_id
    is_set = topic_id and (topic_id.get_most_significant_bits() or topic_id.get_least_significant_bits())
    partitions = tuple(sorted(each.id for each in description.partitions))
    leaderless = frozenset(
        each.id for each in description.partitions if not each.leader or each.leader.id < 0
    )
    return TopicMetadata(description.name, str(topic_id) if is_set else None, partitions, leaderless)


def _topic_offsets(
    topic: TopicMetadata, lows: Mapping[Key, Any], highs: Mapping[Key, Any], outage: Outage | None
) -> TopicOffsets:
    watermarks, epochs = {}, {}
    for partition in topic.partitions:
        if high := highs.get(key := (topic.name, partition)):
            watermarks[partition] = Watermarks(lows[key].offset, max(lows[key].offset, high.offset))
            epochs[partition] = NO_EPOCH if high.leader_epoch is None else high.leader_epoch
    if len(watermarks) == len(topic.partitions):
        return TopicOffsets(topic, watermarks, epochs)
    missing = min(set(topic.partitions) - watermarks.keys())
    outage = outage or Outage("broker", f"{topic.name}[{missing}] has no leader")
    return TopicOffsets(topic, watermarks, epochs, outage)
