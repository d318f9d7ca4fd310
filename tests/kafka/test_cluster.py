from datetime import UTC, datetime

import pytest

from headrace.errors import AccessDenied, HeadraceError, Outage
from headrace.kafka.cluster import Cluster
from headrace.kafka.errors import NoSuchTopic
from headrace.kafka.sender import Sender


def test_partitions_and_watermarks(any_broker, topic):
    any_broker.create_topic(topic, 3)
    with Sender(any_broker.properties, topic) as sender:
        for partition in (0, 0, 2):
            sender.send(b"x", partition=partition)
    with Cluster(any_broker.properties) as cluster:
        facts = cluster.topic(topic)
        assert facts.partitions == (0, 1, 2)
        assert facts.id
        assert cluster.watermarks(topic, facts.partitions) == {0: (0, 2), 1: (0, 0), 2: (0, 1)}


def test_a_missing_topic_names_the_nearest_and_is_not_made(any_broker, topic):
    any_broker.create_topic(topic)
    with (
        Cluster(any_broker.properties) as cluster,
        pytest.raises(NoSuchTopic, match=f"did you mean '{topic}'"),
    ):
        cluster.topic(topic + "s")


def test_a_recreated_topic_has_another_id(kafka, topic):
    with Cluster(kafka.properties) as cluster:
        cluster.create_topic(topic, 2)
        cluster.create_topic(topic, 5)
        first = cluster.topic(topic)
        kafka.delete_topic(topic)
        kafka.create_topic(topic)
        assert first.partitions == (0, 1)
        assert cluster.topic(topic).id != first.id


def test_offsets_for_a_time(kafka, topic):
    kafka.create_topic(topic, 3)
    with Sender(kafka.properties, topic) as sender:
        for partition, seconds in [(0, 10), (0, 20), (0, 30), (1, 10)]:
            sender.send(b"x", partition=partition, timestamp_ms=seconds * 1000)
    with Cluster(kafka.properties) as cluster:
        assert cluster.offsets_at(topic, range(3), datetime.fromtimestamp(20, UTC)) == {0: 1, 1: 1, 2: 0}
        assert cluster.offsets_at(topic, [0], datetime(1960, 1, 1, tzinfo=UTC)) == {0: 0}


def test_an_outage_gives_its_cause_and_passes(broker, topic):
    broker.create_topic(topic)
    broker.stop()
    with Cluster(broker.properties, timeout_seconds=1) as cluster:
        with pytest.raises(Outage, match=f"{broker.address}.*Connection refused"):
            cluster.topic(topic)
        broker.start()
        cluster._timeout_seconds = 30
        assert cluster.topic(topic).partitions == (0,)


def test_scram_over_tls(kafka):
    with Cluster(kafka.secure_properties) as cluster:
        assert cluster.broker_count() == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sasl.password": "wr0ng"}, "invalid credentials"),
        ({"ssl.ca.location": "probe"}, "certificate verify"),
    ],
)
def test_refusals_give_their_cause(kafka, change, cause):
    with (
        Cluster(kafka.secure_properties | change) as cluster,
        pytest.raises(AccessDenied, match=cause) as error,
    ):
        cluster.broker_count()
    assert "wr0ng" not in str(error.value)


@pytest.mark.parametrize("client_limit", ["1000000", "5000000"])
def test_a_message_too_large_for_client_or_broker_is_reported(kafka, topic, client_limit):
    kafka.create_topic(topic)
    properties = kafka.properties | {"message.max.bytes": client_limit}
    with pytest.raises(HeadraceError, match="2 MiB is too large"), Sender(properties, topic) as sender:
        sender.send(bytes(2 * 2**20))
