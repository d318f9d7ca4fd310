"""Sends a value of any size through the user's producer."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka import Message as KafkaMessage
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
    """Send a protobuf, or a value that is already encoded, and wait until Kafka has all of it.

    What fits in `max_size` bytes goes as one ordinary message. With a `group_id`, sending the same value
    again is harmless, because readers drop the repeat.
    """
    check_max_size(max_size)
    if group_id is not None and not envelope.GROUP_ID.fullmatch(group_id):
        raise ConfigError(f"group_id takes 1 to 128 letters, digits and . _ : - but is {group_id!r}")
    own_headers = list(headers.items() if isinstance(headers, Mapping) else headers)
    value = serialize_within(message, max_size) if isinstance(message, Message) else message
    delivery = _Delivery(producer, topic)
    if value is not None and len(value) <= max_size and group_id is None:
        delivery.send(value, key, own_headers)
    else:
        group_id = group_id or uuid.uuid4().hex
        for header, piece in pieces(message if value is None else value, group_id, max_size):
            delivery.send(piece, key or group_id, [*own_headers, (envelope.HEADER, header)])
    delivery.wait()


def pieces(message: Message | bytes, group_id: str, max_size: int) -> Iterator[tuple[bytes, bytes]]:
    """The envelope header and the value of each Kafka message in a group."""
    body = split_body(message, max_size) if isinstance(message, Message) else [message]
    manifest_size = len(body[-1]) if isinstance(message, Message) else 0
    group = envelope.Group.of(group_id, body, manifest_size, max_size)
    for index, piece in enumerate(envelope.cut(body, max_size)):
        yield group.header(index), piece


class _Delivery:
    """Keeps messages on the partition of the first, whatever the partitioner, even if the topic grows."""

    def __init__(self, producer: Producer, topic: str) -> None:
        self._producer, self._topic = producer, topic
        self._sent = 0
        self._reports: list[tuple[KafkaError | None, int | None]] = []

    def send(self, value: bytes, key: str | bytes | None, headers: list[Any]) -> None:
        if self._sent == 1:
            self.wait()
        place: dict[str, Any] = {"partition": self._reports[0][1]} if self._sent else {}
        while not self._enqueue(value=value, key=key, headers=headers, **place):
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
            self._producer.produce(self._topic, on_delivery=self._report, **message)
        except BufferError:
            if not len(self._producer):
                raise self._failure("the producer's queue is smaller than one piece") from None
            return False
        except KafkaException as error:
            raise self._failure(error.args[0].str()) from error
        return True

    def _report(self, error: KafkaError | None, message: KafkaMessage) -> None:
        self._reports.append((error, message.partition()))

    def _failure(self, cause: str) -> HeadraceError:
        return HeadraceError(f"could not send to {self._topic}: {cause}")
