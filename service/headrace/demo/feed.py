"""Sends the demo's telemetry to a topic, as a producer with Confluent's serializer would."""

import json
import threading
from itertools import islice

from headrace.config import Config
from headrace.decode.format import SchemaSource
from headrace.decode.registry import Registry
from headrace.demo import telemetry
from headrace.errors import ConfigError
from headrace.kafka.cluster import Cluster
from headrace.kafka.errors import NoSuchTopic
from headrace.kafka.sender import Sender
from headrace.produce.framing import BodySchema, framer
from headrace.produce.subject import Subject

MESSAGES_PER_SECOND = 200

_TICK_SECONDS = 0.1
# Stopping waits for deliveries, and a container is given 10 seconds.
_PRODUCER_DEFAULTS = {"message.timeout.ms": "8000"}


def first_topic(config: Config) -> str:
    """For a glob, it has `demo` in place of each `*`."""
    entry = next(iter(config.topics))
    if config.entry_for(name := entry.replace("*", "demo")) is None:
        raise ConfigError(f"topics: the demo cannot make a name from {entry!r}. Put a topic's name first")
    return name


def feed(config: Config, count: int | None, stop: threading.Event) -> int:
    """Send to the config's first topic, and return how many messages were sent.

    It sends `count` messages at once. If `count` is None, it sends a steady stream until `stop` is set.
    """
    topic = first_topic(config)
    entry, settings = config.entry_for(topic), config.topic(topic)
    if settings.format != "avro":
        raise ConfigError(f"topics.{entry}.format: the demo's messages are Avro")
    if settings.framing not in ("confluent", "apicurio", "container"):
        raise ConfigError(
            f"topics.{entry}.framing: the demo needs one that tells readers its schema: "
            "confluent, apicurio or container"
        )
    with Cluster(config.kafka) as cluster:
        try:
            cluster.topic(topic)
        except NoSuchTopic:
            cluster.create_topic(topic, telemetry.PARTITIONS)
    subject = Subject(Registry(config.schema_registry), topic, settings) if config.schema_registry else None
    frame = framer(settings, BodySchema(SchemaSource(json.dumps(telemetry.SCHEMA))), subject)
    stream = telemetry.messages()
    with Sender(_PRODUCER_DEFAULTS | config.kafka, topic) as sender:
        while True:
            for key, body in islice(stream, count or round(MESSAGES_PER_SECOND * _TICK_SECONDS)):
                value, headers = frame(body)
                sender.send(value, key=key, headers=headers)
            if count is not None or stop.wait(_TICK_SECONDS):
                return sender.sent
