"""Sends a value of any size through the user's producer."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from google.protobuf.message import Message

from headrace.chunked import envelope
from headrace.chunked.manifest import split_body
from headrace.chunked.splitting import check_max_size
from headrace.chunked.wire import serialize_within
from headrace.errors import ConfigError, HeadraceError

# Leaves room for the key and headers under the default limits of the client and the broker.
DEFAULT_PIECE_BYTES = 900_000

_POLL_SECONDS = 0.1

HeaderValue = str | bytes | None


def produce(
    producer: Producer,
    topic: str,
    message: Message | bytes,
    *,
    key: str | bytes | None = None,
    headers: Mapping[str, HeaderValue] | Iterable[tuple[str, HeaderValue]] = (),
    group_id: str | None = None,
    max_size: int = DEFAULT_PIECE_BYTES,
) -> None:
    """Send a value of any size to Kafka, in pieces if need be, and wait until Kafka has acknowledged them.

    `headrace run` and `kafka_dataset` join the pieces into one message again.

    Args:
        producer: A `confluent_kafka.Producer`.
        topic: The topic. It must not use log compaction, since the pieces share a key.
        message: A protobuf, or the bytes of a complete value in any format and framing.
        key: The key of every piece. Without one, pieces are keyed by their group's id.
        headers: Headers for every piece, as a mapping or as (name, value) pairs.
        group_id: A name for this send: 1 to 128 ASCII letters, digits and `._:-`. Give one if you may call
            again after a failure: readers drop a repeat with the same value, id and `max_size`.
        max_size: The most bytes in a piece. A value that fits goes as one ordinary message, unless it has
            a `group_id`.

    Raises:
        ValueError: `group_id` or `max_size` is invalid.
        HeadraceError: A piece could not be delivered.
    """
    check_max_size(max_size)
    if group_id is not None and not envelope.GROUP_ID.fullmatch(group_id):
        raise ConfigError(f"group_id takes 1 to 128 letters, digits and . _ : - but is {group_id!r}")
    own_headers = list(headers.items() if isinstance(headers, Mapping) else headers)
    value = serialize_within(message, max_size) if isinstance(message, Message) else message
    sender = _PartitionSender(producer, topic)
    if value is not None and len(value) <= max_size and group_id is None:
        sender.send(value, key, own_headers)
    else:
        group_id = group_id or uuid.uuid4().hex
        for header, piece in pieces(message if value is None else value, group_id, max_size):
            sender.send(piece, key or group_id, [*own_headers, (envelope.HEADER, header)])
    sender.wait()


def pieces(message: Message | bytes, group_id: str, max_size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield the envelope header and the value of each Kafka message in a group."""
    body = split_body(message, max_size) if isinstance(message, Message) else [message]
    manifest_size = len(body[-1]) if isinstance(message, Message) else 0
    group = envelope.Group.of(group_id, body, manifest_size, max_size)
    for index, piece in enumerate(envelope.cut(body, max_size)):
        yield group.header(index), piece


class _PartitionSender:
    """Keeps messages on the partition of the first, whatever the partitioner, even if the topic grows."""

    def __init__(self, producer: Producer, topic: str) -> None:
        self._producer, self._topic = producer, topic
        self._sent = 0
        self._reports: list[tuple[KafkaError | None, int | None]] = []

    def send(self, value: bytes, key: str | bytes | None, headers: list[Any]) -> None:
        if self._sent == 1:
            self.wait()
        partition: dict[str, Any] = {"partition": self._reports[0][1]} if self._sent else {}
        while not self._enqueue(value=value, key=key, headers=headers, **partition):
            self._producer.poll(_POLL_SECONDS)
        self._sent += 1

    def wait(self) -> None:
        """Unlike flush(), this does not wait for what others have sent through the same producer."""
        while len(self._reports) < self._sent:
            self._producer.poll(_POLL_SECONDS)
        for error, _ in self._reports:
            if error is not None:
                raise self._failure(error.str())

    def _enqueue(self, **message: Any) -> bool:
        try:
            self._producer.produce(self._topic, on_delivery=self._on_delivery, **message)
        except BufferError:
            if not len(self._producer):
                raise self._failure("the producer's queue is smaller than one piece") from None
            return False
        except KafkaException as error:
            raise self._failure(error.args[0].str()) from error
        return True

    def _on_delivery(self, error: KafkaError | None, delivered: Any) -> None:
        self._reports.append((error, delivered.partition()))

    def _failure(self, cause: str) -> HeadraceError:
        return HeadraceError(f"could not send to {self._topic}: {cause}")
