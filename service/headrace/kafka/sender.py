"""Sends messages to one topic, and knows whether they arrived."""

from collections.abc import Mapping
from types import TracebackType
from typing import Self

from confluent_kafka import KafkaError, KafkaException, Message

from headrace.errors import HeadraceError
from headrace.kafka.clients import open_producer
from headrace.kafka.cluster import Cluster
from headrace.kafka.errors import ClientErrors
from headrace.messages import Headers
from headrace.text import byte_size

_POLL_SECONDS = 0.1
_POLL_EVERY_MESSAGES = 1024


class Sender:
    """Leaving the `with` block waits for every delivery, and raises if one failed.

    The topic must exist, or the broker must be one that makes topics on first use.
    """

    def __init__(self, properties: Mapping[str, str], topic: str) -> None:
        self.topic = topic
        self.sent = 0
        self._errors = ClientErrors()
        self._failures = _Failures()
        self.producer = open_producer(properties, self._errors, self._failures.note)
        # A producer alone would take its whole delivery time-out to report a wrong address or password.
        with Cluster(properties, auto_create=True) as cluster:
            self.partitions = cluster.topic(topic).partitions

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self.flush()
        finally:
            self.producer.purge(blocking=False)
            self.producer.flush(0)

    def send(
        self,
        value: bytes | None,
        *,
        key: bytes | None = None,
        headers: Headers | None = None,
        partition: int = -1,
        timestamp_ms: int = 0,
    ) -> None:
        """Queue a message, waiting while the queue is full. By default Kafka picks the partition and time."""
        while True:
            try:
                self.producer.produce(
                    self.topic, value, key, partition, timestamp=timestamp_ms, headers=list(headers or ())
                )
                break
            except BufferError:
                self._poll(_POLL_SECONDS)
            except KafkaException as error:
                raise self._explain(error.args[0], len(value or b"")) from None
        self.sent += 1
        if self.sent % _POLL_EVERY_MESSAGES == 0:
            self._poll(0)

    def flush(self) -> None:
        while self.producer.flush(_POLL_SECONDS):  # In short waits, so that Ctrl-C is heard.
            pass
        self._poll(0)

    def _poll(self, seconds: float) -> None:
        self.producer.poll(seconds)
        if self._failures.first is not None:
            raise self._explain(*self._failures.first)

    def _explain(self, error: KafkaError, size_bytes: int) -> HeadraceError:
        if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            return HeadraceError(
                f"a message of {byte_size(size_bytes)} is too large: both kafka.message.max.bytes "
                "and the topic's max.message.bytes must allow it"
            )
        return self._errors.explain(error)


class _Failures:
    """Apart from Sender, so that the producer's callback does not keep the producer alive."""

    def __init__(self) -> None:
        self.first: tuple[KafkaError, int] | None = None

    def note(self, error: KafkaError | None, message: Message) -> None:
        if error is not None and self.first is None:
            self.first = (error, len(message))
