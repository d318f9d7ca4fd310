"""Asks the cluster about topics: their partitions, ids and offsets."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Self, TypeVar

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import ClusterMetadata, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from headrace.errors import AccessDenied, HeadraceError, Outage
from headrace.kafka.clients import open_admin
from headrace.kafka.trouble import NOT_THERE, NoSuchTopic, Trouble
from headrace.text import did_you_mean

_Answer = TypeVar("_Answer")

_RETRY_SECONDS = 0.1
_FIRST_ATTEMPT_SECONDS = 0.5
_NEW_TOPIC_SECONDS = 1.5  # A topic that was just made takes a moment to reach every broker.
_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Topic:
    name: str
    id: str | None
    """Changes when a topic is deleted and made again. Brokers before Kafka 2.8 have none."""
    partitions: tuple[int, ...]


class Watermarks(NamedTuple):
    low: int
    high: int
    """Where a reader of committed messages ends: an open transaction holds it back."""


class Cluster:
    """Every call blocks for about `timeout_seconds` at most, then raises an Outage with the cause."""

    def __init__(
        self, properties: Mapping[str, str], *, timeout_seconds: float = 10, auto_create: bool = False
    ) -> None:
        self._trouble = Trouble()
        self._admin = open_admin(properties, self._trouble, auto_create=auto_create)
        self._timeout_seconds = timeout_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # The binding closes an admin client when the last reference to it goes.
        vars(self).pop("_admin", None)

    def broker_count(self) -> int:
        return len(self._ask(lambda seconds: self._admin.list_topics(timeout=seconds)).brokers)

    def topic(self, name: str) -> Topic:
        metadata = self._ask(lambda seconds: self._metadata(name, seconds), topic=name)
        # Only a cluster with a controller can describe a topic.
        topic_id = self._topic_id(name) if metadata.controller_id in metadata.brokers else None
        return Topic(name, topic_id, tuple(sorted(metadata.topics[name].partitions)))

    def watermarks(self, topic: str, partitions: Iterable[int]) -> dict[int, Watermarks]:
        """Two requests for each broker, however many partitions there are."""
        low = self._offsets(topic, partitions, _EARLIEST)
        high = self._offsets(topic, low, _LATEST)
        return {each: Watermarks(low[each], max(low[each], high[each])) for each in low}

    def offsets_at(self, topic: str, partitions: Iterable[int], moment: datetime) -> dict[int, int]:
        """Each partition's first offset stamped at or after the moment, or else its end."""
        # The ends come first, or a message that arrived between the two requests would be passed over.
        ends = self._offsets(topic, partitions, _LATEST)
        timestamp_ms = max(0, round(moment.timestamp() * 1000))  # Negative times are Kafka's special values.
        found = self._offsets(topic, ends, OffsetSpec.for_timestamp(timestamp_ms))
        return {each: offset if offset >= 0 else ends[each] for each, offset in found.items()}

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

    def _metadata(self, topic: str, seconds: float) -> ClusterMetadata:
        metadata = self._admin.list_topics(topic, timeout=seconds)
        if error := metadata.topics[topic].error:
            raise KafkaException(error)
        return metadata

    def _topic_id(self, name: str) -> str | None:
        def describe(seconds: float) -> Any:
            return _results(self._admin.describe_topics(TopicCollection([name]), request_timeout=seconds))

        topic_id = self._ask(describe, topic=name)[name].topic_id
        is_set = topic_id and (topic_id.get_most_significant_bits() or topic_id.get_least_significant_bits())
        return str(topic_id) if is_set else None

    def _offsets(self, topic: str, partitions: Iterable[int], spec: OffsetSpec) -> dict[int, int]:
        wanted = {TopicPartition(topic, each): spec for each in partitions}

        def list_offsets(seconds: float) -> dict[int, int]:
            committed = IsolationLevel.READ_COMMITTED
            found = _results(
                self._admin.list_offsets(wanted, isolation_level=committed, request_timeout=seconds)
            )
            return {each.partition: found[each].offset for each in wanted}

        return self._ask(list_offsets, topic=topic) if wanted else {}

    def _ask(self, request: Callable[[float], _Answer], topic: str | None = None) -> _Answer:
        """Try with a doubling time-out: refused credentials show only between attempts."""
        started, attempt_seconds = time.monotonic(), _FIRST_ATTEMPT_SECONDS
        self._admin.poll(0)
        self._trouble.clear()
        while True:
            left_seconds = self._timeout_seconds - (time.monotonic() - started)
            try:
                return request(max(min(attempt_seconds, left_seconds), _RETRY_SECONDS))
            except KafkaException as failure:
                error: KafkaError = failure.args[0]
            self._admin.poll(0)
            self._raise_unless_passing(error, topic, time.monotonic() - started)
            attempt_seconds *= 2
            time.sleep(_RETRY_SECONDS)

    def _raise_unless_passing(self, error: KafkaError, topic: str | None, waited_seconds: float) -> None:
        if topic is not None and error.code() in NOT_THERE:
            if waited_seconds > _NEW_TOPIC_SECONDS:
                raise self._missing(topic)
            return
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise AccessDenied("broker", f"this user may not use topic {topic!r}")
        failure = self._trouble.explain(error)
        if type(failure) is not Outage or waited_seconds >= self._timeout_seconds:
            raise failure

    def _missing(self, topic: str) -> HeadraceError:
        names = self._ask(lambda seconds: self._admin.list_topics(timeout=seconds)).topics
        if topic in names and not names[topic].error:
            return Outage("broker", f"a partition of topic {topic!r} is not known to its leader")
        return NoSuchTopic(f"Kafka has no topic {topic!r}{did_you_mean(topic, names.keys() - {topic})}")


def _results(futures: Mapping[Any, Future[Any]]) -> dict[Any, Any]:
    wait(futures.values())
    return {key: future.result() for key, future in futures.items()}
