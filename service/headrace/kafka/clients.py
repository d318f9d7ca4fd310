"""Builds Kafka's clients. Nothing else in Headrace does."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer
from confluent_kafka.admin import AdminClient

from headrace.config.aws import IAM_MECHANISM, uses_iam
from headrace.errors import ConfigError
from headrace.kafka.consumer import BatchConsumer
from headrace.kafka.errors import ClientErrors
from headrace.kafka.heartbeats import HeartbeatWatch
from headrace.kafka.iam import with_iam
from headrace.kafka.librdkafka import known_properties
from headrace.kafka.properties import (
    admin_properties,
    member_properties,
    producer_properties,
    reader_properties,
)
from headrace.text import did_you_mean, printable

_Client = TypeVar("_Client")

_UNKNOWN_PROPERTY = re.compile(r'No such configuration property: "(.*)"', re.DOTALL)
_INVALID_VALUE = re.compile(r'value "(.*)" for configuration property "([^"]*)"', re.DOTALL)
_NO_MECHANISM = re.compile(r"(?:No provider for SASL mechanism|Unsupported SASL mechanism:) ([^:]*)")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", IAM_MECHANISM)
# Longer than a heartbeat's time-out, which is 5 s by default, so that an outage shows in every report.
_STATISTICS_MS = "10000"

logger = logging.getLogger(__name__)


def open_member(
    given: Mapping[str, str],
    default_group: str,
    errors: ClientErrors,
    heartbeats: HeartbeatWatch | None = None,
) -> BatchConsumer:
    """A consumer that is to subscribe. It is in `default_group` unless the user set group.id."""
    properties: dict[str, Any] = member_properties(given, default_group)
    if heartbeats and given.get("group.protocol", "").lower() == "consumer":
        properties = {"statistics.interval.ms": _STATISTICS_MS, **properties, "stats_cb": heartbeats.note}
    return _open(BatchConsumer, properties, errors)


def open_batch_reader(given: Mapping[str, str], errors: ClientErrors) -> BatchConsumer:
    return _open(BatchConsumer, reader_properties(given), errors)


def open_reader(given: Mapping[str, str], errors: ClientErrors) -> Consumer:
    """For questions about offsets. It is slow at reading many messages."""
    return _open(Consumer, reader_properties(given), errors)


def open_producer(
    given: Mapping[str, str], errors: ClientErrors, on_delivery: Callable[[KafkaError | None, Message], None]
) -> Producer:
    return _open(Producer, {**producer_properties(given), "on_delivery": on_delivery}, errors)


def open_admin(given: Mapping[str, str], errors: ClientErrors, *, auto_create: bool = False) -> AdminClient:
    return _open(AdminClient, admin_properties(given, auto_create=auto_create), errors)


def check_properties(given: Mapping[str, str]) -> None:
    """Raise ConfigError for what a consumer would refuse. With no broker named, nothing connects."""
    offline = {key: value for key, value in given.items() if key != "bootstrap.servers"}
    open_member(offline | {"log_level": "0"}, "headrace", ClientErrors()).close()


class _LibraryLog:
    """Takes librdkafka's log lines, which arrive while their client is polled."""

    def log(self, level: int, template: str, facility: str, *details: str) -> None:
        # A failed connection also reaches ClientErrors, whose owner reports it once, in context.
        level = logging.DEBUG if facility == "FAIL" else level
        logger.log(level, "%s", printable(template % (facility, *details)))


def _open(
    kind: Callable[[dict[str, Any]], _Client], properties: dict[str, Any], errors: ClientErrors
) -> _Client:
    if uses_iam(properties):
        properties = with_iam(properties)
    try:
        return kind({**properties, "logger": _LibraryLog(), "error_cb": errors.note})
    except KafkaException as error:
        raise ConfigError(f"kafka: {_describe(error.args[0].str(), properties)}") from None
    except (TypeError, ValueError) as error:  # A property that takes a Python object was given text.
        raise ConfigError(f"kafka: {error}") from None


def _describe(complaint: str, properties: Mapping[str, Any]) -> str:
    """Reword librdkafka's complaint. It may quote a value, and a misplaced value may be a secret."""
    known = known_properties()
    if unknown := _UNKNOWN_PROPERTY.search(complaint):
        # It stops at the first. The values that are not text are our callbacks.
        others = [name for name, value in properties.items() if isinstance(value, str) and name not in known]
        return "\nkafka: ".join(
            f"unknown property {name!r}{did_you_mean(name, known)}"
            for name in dict.fromkeys([unknown[1], *others])
        )
    if invalid := _INVALID_VALUE.search(complaint):
        value, name = invalid.groups()
        choices = known[name].choices if name in known else []
        hint = did_you_mean(value.lower(), choices) or f"; it takes {', '.join(choices)}"
        return f"{name} has an invalid value{hint}"
    if mechanism := _NO_MECHANISM.search(complaint):
        return _describe_mechanism(mechanism[1])
    complaint = re.sub(r"^Failed to create [\w ]+: ", "", complaint.strip())
    name = complaint.partition(" failed: ")[0]
    if name.endswith(".location") and name in properties:
        return printable(f"{name}: cannot load {properties[name]}: {complaint.partition(' failed: ')[2]}")
    return printable(complaint)


def _describe_mechanism(mechanism: str) -> str:
    choices = ", ".join(_MECHANISMS)
    if mechanism == "GSSAPI":
        return (
            "sasl.mechanism is GSSAPI, which is also its default. Kerberos needs a librdkafka built with it, "
            "and the one in confluent-kafka's wheel is not. Build confluent-kafka from source against such a "
            f"librdkafka, or set sasl.mechanism to one of {choices}"
        )
    hint = did_you_mean(mechanism.upper(), _MECHANISMS) or f"; it takes {choices}"
    return f"sasl.mechanism has an invalid value{hint}"
