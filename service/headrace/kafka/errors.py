"""Turns librdkafka's errors into Headrace's, with the cause that a user can act on."""

import re

from confluent_kafka import KafkaError

from headrace.errors import AccessDenied, HeadraceError, Outage
from headrace.text import printable

NOT_THERE = {KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION}
_DENIED = {
    KafkaError._AUTHENTICATION,
    KafkaError.SASL_AUTHENTICATION_FAILED,
    KafkaError.UNSUPPORTED_SASL_MECHANISM,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
}
_PASSING = {
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._DESTROY_BROKER,
    KafkaError._MSG_TIMED_OUT,
    KafkaError._NOENT,  # No partition has a leader, as while a broker shuts down.
    KafkaError._RESOLVE,
    KafkaError._SSL,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._TRANSPORT,
    KafkaError._UNKNOWN_BROKER,
    KafkaError._WAIT_CACHE,
    KafkaError._WAIT_COORD,
    KafkaError.BROKER_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.KAFKA_STORAGE_ERROR,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NETWORK_EXCEPTION,
    KafkaError.NOT_CONTROLLER,
    KafkaError.NOT_COORDINATOR,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.REPLICA_NOT_AVAILABLE,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.UNSTABLE_OFFSET_COMMIT,
}
# A fatal error has one code whatever its cause, which only its text gives.
_NO_SUCH_GROUP = KafkaError(KafkaError.GROUP_ID_NOT_FOUND).str()
_INSTANCE_ID_IN_USE = KafkaError(KafkaError.UNRELEASED_INSTANCE_ID).str()
_PERMISSIONS = "`headrace run` needs Read on each topic and Read on its group"
_STATE_SUFFIX = re.compile(r" \(after \d+ms in state .*\)$")


class NoSuchTopic(HeadraceError):
    """A topic that the cluster does not have."""


class NoSuchGroup(HeadraceError):
    """Under group.protocol=consumer, a deleted group is the end of every client that was in it."""


class InstanceIdInUse(HeadraceError):
    """Under group.protocol=consumer, a crashed member keeps its group.instance.id until its session ends."""


class TopicDenied(AccessDenied):
    def __init__(self, topic: str) -> None:
        super().__init__("broker", f"this user may not use topic {topic!r}. {_PERMISSIONS}")


class GroupDenied(AccessDenied):
    def __init__(self, group: str) -> None:
        remedy = "Grant that, or set kafka.group.id to a group that it may read"
        super().__init__("broker", f"this user may not read group {group!r}. {_PERMISSIONS}. {remedy}")


def translate(error: KafkaError) -> HeadraceError:
    """AccessDenied, an Outage that may pass, or a plain HeadraceError that will not."""
    cause = printable(_STATE_SUFFIX.sub("", error.str()))
    if error.code() in _DENIED or (error.code() == KafkaError._SSL and "certificate" in cause):
        return AccessDenied("broker", cause)
    if not error.fatal() and (error.code() in _PASSING or error.retriable()):
        return Outage("broker", cause)
    if _INSTANCE_ID_IN_USE in cause:
        return InstanceIdInUse(f"Kafka: {cause}")
    return (NoSuchGroup if _NO_SUCH_GROUP in cause else HeadraceError)(f"Kafka: {cause}")


class ClientErrors:
    """What a client last said about its connections.

    A failed request says only that it timed out. The reason, such as a wrong password, comes apart from
    it, through the error callback, and only while the client is polled.
    """

    def __init__(self) -> None:
        self.latest: HeadraceError | None = None
        self.fatal: HeadraceError | None = None
        self.is_unreachable = False
        """Whether a connection has failed by itself. The client also ends one whose request timed out."""

    def note(self, error: KafkaError) -> None:
        if error.fatal():
            self.fatal = translate(error)
        self.is_unreachable |= error.code() in (KafkaError._TRANSPORT, KafkaError._RESOLVE)
        # "All brokers are down" follows the error that says why.
        if error.code() != KafkaError._ALL_BROKERS_DOWN or self.latest is None:
            self.latest = translate(error)

    def clear(self) -> None:
        """Call when the broker has answered."""
        self.latest, self.is_unreachable = None, False

    def explain(self, error: KafkaError) -> HeadraceError:
        """Translate a failed request. If it merely timed out, give the connection's reason."""
        failure = translate(error)
        return self.fatal or (self.latest if self.latest and type(failure) is Outage else failure)
