"""The group's offsets in Kafka. They serve lag tools; only the commit log says where to read."""

import threading
import time
from collections.abc import Mapping

from confluent_kafka import Consumer, KafkaException, TopicPartition

from headrace.errors import Outage
from headrace.kafka.clients import open_reader
from headrace.kafka.trouble import Trouble

Key = tuple[str, int]
"""A topic and a partition."""

_TIMEOUT_SECONDS = 5
_RESEND_SECONDS = 30


class Hints:
    def __init__(self, properties: Mapping[str, str], group: str) -> None:
        self._trouble, self._turn = Trouble(), threading.Lock()
        # Not an admin client: after a broker's restart its group requests hang, or abort the process.
        self._reader = open_reader({**properties, "group.id": group}, self._trouble)
        self._latest: dict[Key, TopicPartition] = {}
        self._unsent: set[Key] = set()
        self._resent_at = time.monotonic()

    def read(self, key: Key) -> str | None:
        """The metadata of a partition's hint. It blocks, so it is for worker threads."""
        try:
            with self._turn:
                self._reader.poll(0)  # Brings the connection's errors and log lines.
                [hint] = self._reader.committed([TopicPartition(*key)], _TIMEOUT_SECONDS)
            if hint.error:
                raise KafkaException(hint.error)
        except KafkaException as error:
            failure = self._trouble.explain(error.args[0])
            # Whatever else is wrong with the group, the consumer meets it too and names it.
            raise failure if isinstance(failure, Outage) else Outage("broker", str(failure)) from None
        self._trouble.clear()
        return str(hint.metadata) if hint.metadata else None

    def note(self, key: Key, next_offset: int, metadata: str) -> None:
        self._latest[key] = TopicPartition(*key, next_offset, metadata)
        self._unsent.add(key)

    def forget(self, key: Key) -> None:
        self._latest.pop(key, None)
        self._unsent.discard(key)

    def send(self, consumer: Consumer) -> None:
        """Nobody waits for the answer. All are sent again now and then, since a rebalance can refuse one."""
        if time.monotonic() - self._resent_at > _RESEND_SECONDS:
            self._unsent, self._resent_at = set(self._latest), time.monotonic()
        if self._unsent:
            consumer.commit(offsets=[self._latest[key] for key in self._unsent], asynchronous=True)
            self._unsent.clear()
