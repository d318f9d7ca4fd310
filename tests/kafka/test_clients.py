import logging

import pytest
from confluent_kafka import KafkaError

from headrace.errors import ConfigError, Outage
from headrace.kafka.clients import check_properties, open_admin, open_member, open_producer
from headrace.kafka.errors import ClientErrors, translate
from headrace.kafka.properties import member_properties


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"sasl.pasword": "hunter2"}, "unknown property 'sasl.pasword'; did you mean 'sasl.password'"),
        (
            {"security.protocol": "SASL-SSL"},
            "security.protocol has an invalid value; did you mean 'sasl_ssl'",
        ),
        ({"security.protocol": "hunter2"}, "it takes plaintext, ssl, sasl_plaintext, sasl_ssl"),
        ({"session.timeout.ms": "hunter2"}, "session.timeout.ms"),
        ({"message.max.bytes": "hunter2"}, "message.max.bytes"),
        ({"stats_cb": "hunter2"}, "stats_cb"),
        ({"sasl.jaas.config": "hunter2"}, "JAAS configuration is not supported"),
        ({"security.protocol": "ssl", "ssl.ca.location": "/no/ca.pem"}, "cannot load /no/ca.pem"),
    ],
)
def test_a_mistake_is_named_without_its_value(properties, message):
    with pytest.raises(ConfigError, match=message) as error:
        check_properties(properties)
    assert "hunter2" not in str(error.value)


def test_all_unknown_properties_are_named_at_once():
    with pytest.raises(ConfigError) as error:
        check_properties({"sasl.pasword": "x", "client.id": "mine", "fetch.max.byte": "1"})
    assert str(error.value).splitlines() == [
        "kafka: unknown property 'sasl.pasword'; did you mean 'sasl.password'?",
        "kafka: unknown property 'fetch.max.byte'; did you mean 'fetch.max.bytes'?",
    ]


@pytest.mark.parametrize(
    "properties",
    [
        {"group.protocol": "consumer"},
        {"message.max.bytes": "50000000"},
        {"group.id": ""},
        {"group.id": "g", "session.timeout.ms": "9000", "linger.ms": "1", "delivery.timeout.ms": "5000"},
    ],
)
def test_every_client_takes_the_one_section_without_a_warning(broker, properties, caplog, capfd):
    given = broker.properties | properties
    member = open_member(given, "g", ClientErrors())
    member.count_partitions("any", 30)
    member.consume(1, 0)
    for client in (open_admin(given, ClientErrors()), open_producer(given, ClientErrors(), print)):
        client.list_topics(timeout=30)
        client.poll(0)
    member.close()
    assert (caplog.text, capfd.readouterr().err) == ("", "")


def test_users_override_defaults_but_not_delivery():
    properties = member_properties({"queued.min.messages": "5", "enable.auto.commit": "true"}, "ours")
    assert properties["queued.min.messages"] == "5"
    assert properties["enable.auto.commit"] == "false"
    assert properties["partition.assignment.strategy"] == "cooperative-sticky"
    assert member_properties({"group.id": "theirs"}, "ours")["group.id"] == "theirs"


@pytest.mark.parametrize(
    ("given", "requests"), [({}, 1), ({"max.in.flight.requests.per.connection": "3"}, 3)]
)
def test_a_producer_has_one_request_in_flight_unless_told_otherwise(broker, caplog, given, requests):
    caplog.set_level(logging.DEBUG, "headrace.kafka")
    open_producer(broker.properties | given | {"debug": "conf"}, ClientErrors(), print).poll(0)
    assert f"max.in.flight.requests.per.connection = {requests}\n" in caplog.text


def test_the_library_logs_through_logging(broker, caplog):
    caplog.set_level(logging.DEBUG, "headrace.kafka")
    admin = open_admin(broker.properties | {"debug": "broker"}, ClientErrors())
    admin.list_topics(timeout=30)
    admin.poll(0)
    assert "CONNECT" in caplog.text


def test_a_broker_that_is_shutting_down_is_an_outage():
    error = KafkaError(KafkaError._NOENT, "Failed to query partition leaders: No leaders found")
    assert type(translate(error)) is Outage
