"""Each kind of client's librdkafka properties: our defaults, then the user's, then what delivery needs."""

import hashlib
from collections.abc import Mapping

from headrace.config import Config
from headrace.kafka.librdkafka import known_properties

_FETCH_BYTES = 8 * 2**20
_SMALLEST_FETCH_BYTES = 16 * 2**10
_STOCK_MESSAGE_BYTES = 1_000_000

_DEFAULTS = {
    "client.id": "headrace",
    "socket.keepalive.enable": "true",
    "reconnect.backoff.max.ms": "2000",
    "topic.metadata.refresh.interval.ms": "30000",  # How soon an added partition is noticed.
}
_CONSUMER_DEFAULTS = {
    # One queue serves all partitions, so these bound prefetching whatever their number.
    "queued.max.messages.kbytes": "16384",
    "queued.min.messages": "20000",
    # So small a queue is soon empty: the stock second of back-off would leave the consumer idle.
    "fetch.queue.backoff.ms": "5",
    "fetch.wait.max.ms": "100",  # A resumed partition waits for the fetch that is under way.
}
_PRODUCER_DEFAULTS = {
    "enable.idempotence": "true",
    # With more, a batch can overtake one that a broker refused. librdkafka then starts a new epoch,
    # in which Kafka does not know the retry of a batch that it has stored, and stores it again.
    "max.in.flight": "1",
    "partitioner": "murmur2_random",  # A key goes where Java producers send it.
    "message.timeout.ms": "60000",
    "queue.buffering.max.kbytes": "131072",
}
_DELIVERY = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "enable.partition.eof": "true",
}


def group_id(config: Config) -> str:
    """By default replicas share a group, and two outputs never do."""
    digest = hashlib.sha256(config.required_output().path.encode()).hexdigest()
    return config.kafka.get("group.id") or f"headrace-{digest[:12]}"


def member_properties(given: Mapping[str, str], default_group: str) -> dict[str, str]:
    defaults = {"group.id": default_group}
    if given.get("group.protocol", "classic").lower() == "classic":  # Otherwise the broker assigns.
        defaults["partition.assignment.strategy"] = "cooperative-sticky"
    return defaults | _consumer_properties(given)


def reader_properties(given: Mapping[str, str]) -> dict[str, str]:
    """The binding insists on a group id. A reader never joins or commits, so the group is never made."""
    properties = {"group.id": "headrace-reader"} | _consumer_properties(given)
    properties.pop("group.instance.id", None)
    return properties


def producer_properties(given: Mapping[str, str]) -> dict[str, str]:
    defaults = dict(_PRODUCER_DEFAULTS)
    if "delivery.timeout.ms" in given:  # Another name for the same property.
        del defaults["message.timeout.ms"]
    return _DEFAULTS | defaults | _without(given, "consumer")


def admin_properties(given: Mapping[str, str], *, auto_create: bool) -> dict[str, str]:
    forced = {} if auto_create else {"allow.auto.create.topics": "false"}
    return _DEFAULTS | _without(given, "consumer", "producer") | forced


def largest_message_bytes(given: Mapping[str, str]) -> int:
    return _number(given, "message.max.bytes", _STOCK_MESSAGE_BYTES)


def largest_fetch_bytes(given: Mapping[str, str]) -> int:
    # librdkafka refuses a fetch size below message.max.bytes.
    return _number(given, "fetch.max.bytes", max(_FETCH_BYTES, largest_message_bytes(given)))


def smallest_fetch_bytes(given: Mapping[str, str]) -> int:
    """A broker holds back an answer until it has fetch.min.bytes."""
    return min(max(_SMALLEST_FETCH_BYTES, _number(given, "fetch.min.bytes", 0)), largest_fetch_bytes(given))


def _number(given: Mapping[str, str], name: str, default: int) -> int:
    """A value that is no number is left for librdkafka to refuse."""
    text = given.get(name, "")
    return int(text) if text.isdecimal() else default


def _consumer_properties(given: Mapping[str, str]) -> dict[str, str]:
    defaults = _DEFAULTS | _CONSUMER_DEFAULTS | {"fetch.max.bytes": str(largest_fetch_bytes(given))}
    properties = defaults | _without(given, "producer") | _DELIVERY
    if not properties.get("group.id"):  # Empty, as from an unset variable, it would crash the client.
        properties.pop("group.id", None)
    return properties


def _without(given: Mapping[str, str], *scopes: str) -> dict[str, str]:
    """One `kafka` section serves every client, and each warns about the others' properties."""
    known = known_properties()
    return {key: value for key, value in given.items() if key not in known or known[key].scope not in scopes}
