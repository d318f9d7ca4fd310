"""The consumer that calls librdkafka directly. confluent-kafka's own Consumer judges what it reads."""

import gc
import json
import logging
import random
import signal
import sys
import threading
import time
from contextlib import closing
from unittest.mock import Mock

import psutil
import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition

from headrace.executors import SerialExecutor
from headrace.kafka.clients import open_batch_reader, open_member
from headrace.kafka.errors import ClientErrors
from headrace.kafka.messages import Poll
from headrace.messages import Messages
from tests.servers.process import wait_until

PATIENCE_SECONDS = 60


def send(server, topics, count):
    rng, producer = random.Random(0), Producer(server.properties | {"compression.type": "lz4"})
    for topic in topics:
        server.create_topic(topic, 2)
    for n in range(count):
        headers = [("name", b"%d" % n), ("é", None), ("", b""), ("name", b"again")][: rng.randrange(5)]
        producer.produce(
            rng.choice(topics),
            rng.choice([None, b"", b"value %d" % n, bytes(300)]),
            rng.choice([None, b"", b"key %d" % n]),
            partition=rng.randrange(2),
            timestamp=round(time.time() * 1000) - rng.randrange(10**6),
            headers=headers,
        )
    assert producer.flush(PATIENCE_SECONDS) == 0
    return [TopicPartition(topic, index, OFFSET_BEGINNING) for topic in topics for index in range(2)]


def read_to_ends(consumer, partitions, most=5000):
    consumer.assign(partitions)
    found, ends, deadline = {}, {}, time.monotonic() + PATIENCE_SECONDS
    while len(ends) < len(partitions) and time.monotonic() < deadline:
        runs, notices = consumer.consume(most, 0.05)
        assert sum(len(run) for _, run in runs) + len(notices) <= most
        for key, run in runs:
            found.setdefault(key, []).append(run)
        ends |= {key: offset for key, offset, error in notices if error.code() == KafkaError._PARTITION_EOF}
    return {key: Messages.concat(runs) for key, runs in found.items()}, ends


@pytest.mark.kernels
@pytest.mark.parametrize("most", [7, 1025])
def test_it_reads_what_the_binding_does(any_broker, topic, most):
    partitions = send(any_broker, [topic, f"{topic}-2"], 3000)
    with closing(open_batch_reader(any_broker.properties, ClientErrors())) as ours:
        found, ends = read_to_ends(ours, partitions, most)
        for key, run in found.items():
            assert ours.position(key) == (ends[key], run.leader_epochs[-1])
        assert ours.count_partitions(topic, PATIENCE_SECONDS) == 2
    with closing(Consumer(any_broker.properties | {"group.id": topic})) as binding:
        binding.assign(partitions)
        messages = binding.consume(3000, PATIENCE_SECONDS)
    assert sum(map(len, found.values())) == len(messages) == 3000
    for key, run in found.items():
        theirs = [each for each in messages if (each.topic(), each.partition()) == key]
        assert run.values == [each.value() for each in theirs]
        assert run.keys.tolist() == [each.key() for each in theirs]
        assert run.headers.tolist() == [each.headers() for each in theirs]
        assert run.offsets.tolist() == [each.offset() for each in theirs] == list(range(ends[key]))
        assert run.partitions.tolist() == [each.partition() for each in theirs]
        assert run.timestamps_ms.tolist() == [each.timestamp()[1] for each in theirs]
        assert run.leader_epochs.tolist() == [each.leader_epoch() for each in theirs]


def test_the_columns_hold_the_only_references(broker, topic):
    partitions = send(broker, [topic], 400)
    with closing(open_batch_reader(broker.properties, ClientErrors())) as consumer:
        run = read_to_ends(consumer, partitions)[0][topic, 0]
    key, headers = max(run.keys, key=lambda key: len(key or b"")), max(filter(None, run.headers), key=len)
    del run
    alone = [("a" + str(len(key)), bytes(9))]
    assert sys.getrefcount(key) == sys.getrefcount(headers) == sys.getrefcount(alone)
    assert sys.getrefcount(headers[3]) == sys.getrefcount(alone[0])
    assert list(map(sys.getrefcount, headers[3])) == list(map(sys.getrefcount, alone[0]))


def test_going_back_within_a_poll_starts_a_new_run(broker, topic, monkeypatch):
    first, _ = send(broker, [topic], 6000)
    take, counts = Poll.take, []

    def take_and_go_back(poll, addresses):
        take(poll, addresses)
        counts.append(len(addresses))
        if len(counts) == 1:
            consumer.seek(TopicPartition(topic, 0, 1000))

    monkeypatch.setattr(Poll, "take", take_and_go_back)
    with closing(open_batch_reader(broker.properties, ClientErrors())) as consumer:
        consumer.assign([first])
        runs, _ = consumer.consume(2048, PATIENCE_SECONDS)
    assert [run.offsets.tolist() for _, run in runs] == [list(range(1024)), list(range(1000, 2024))]


def test_messages_are_freed_when_their_copying_fails(broker, topic, monkeypatch):
    partitions = send(broker, [topic], 100)
    monkeypatch.setattr(Poll, "take", Mock(side_effect=MemoryError))
    consumer = open_batch_reader(broker.properties, ClientErrors())
    consumer.assign(partitions)
    with pytest.raises(MemoryError):
        consumer.consume(10, PATIENCE_SECONDS)
    SerialExecutor("closing").submit(consumer.close).result(PATIENCE_SECONDS)


def test_messages_that_librdkafka_takes_back_are_not_freed_again(broker, topic):
    """A pause within a call, as in a rebalance, makes it drop those that it has gathered."""
    first, _ = send(broker, [topic], 400)

    def pause_once_fetched(statistics):
        if json.loads(statistics)["rxmsgs"]:
            consumer.pause([first])

    watched = broker.properties | {"statistics.interval.ms": 100, "stats_cb": pause_once_fetched}
    with closing(open_batch_reader(watched, ClientErrors())) as consumer:
        consumer.assign([first])
        runs, _ = consumer.consume(1024, 2)
    assert runs == []


def test_ctrl_c_waits_for_the_callback_that_it_lands_in(kafka, topic):
    class Interrupted:
        def on_assign(self, keys):
            signal.raise_signal(signal.SIGINT)
            assigned.extend(keys)

        on_revoke = on_lost = list

    kafka.create_topic(topic, 1)
    assigned, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with closing(open_member(kafka.properties, topic, ClientErrors())) as consumer:
        consumer.subscribe([topic], Interrupted())
        with pytest.raises(KeyboardInterrupt):
            wait_until(lambda: not consumer.consume(1, 0.05), "the assignment", PATIENCE_SECONDS)
    assert (assigned, signal.signal(signal.SIGINT, before)) == ([(topic, 0)], signal.default_int_handler)


def test_a_commit_keeps_its_metadata(kafka, topic):
    kafka.create_topic(topic, 1)
    with (
        closing(open_member(kafka.properties, topic, ClientErrors())) as ours,
        closing(Consumer(kafka.properties | {"group.id": topic})) as binding,
    ):

        def committed():
            ours.commit([TopicPartition(topic, 0, 7, "où")])
            ours.consume(1, 0.1)
            [found] = binding.committed([TopicPartition(topic, 0)], PATIENCE_SECONDS)
            return (found.offset, found.metadata) == (7, "où")

        wait_until(committed, "the commit", PATIENCE_SECONDS)


@pytest.mark.parametrize("strategy", ["cooperative-sticky", "range"])
def test_a_listeners_failure_is_raised_and_the_rebalance_still_ends(kafka, topic, strategy):
    class Failing:
        def on_assign(self, keys):
            raise LookupError(keys)

        on_revoke = on_lost = on_assign

    kafka.create_topic(topic, 1)
    consumer = open_member(
        kafka.properties | {"partition.assignment.strategy": strategy}, topic, ClientErrors()
    )
    consumer.subscribe([topic], Failing())
    with pytest.raises(LookupError, match=topic):
        wait_until(lambda: not consumer.consume(1, 0.05), "the assignment", PATIENCE_SECONDS)
    with pytest.raises(LookupError, match=topic):
        consumer.close()
    consumer.close()
    with pytest.raises(RuntimeError, match="closed"):
        consumer.consume(1, 0)


def test_refusals_and_log_lines_reach_python(caplog):
    caplog.set_level(logging.DEBUG)
    with closing(open_batch_reader({"debug": "cgrp"}, ClientErrors())) as consumer:
        with pytest.raises(KafkaException, match="UNKNOWN_PARTITION"):
            consumer.seek(TopicPartition("unassigned", 0, 1))
        with pytest.raises(KafkaException):
            consumer.count_partitions("any", 0.01)
    assert "CLOSE [headrace#consumer-" in caplog.text


def test_a_consumer_that_is_dropped_ends_its_threads():
    def threads():
        return {each.id for each in psutil.Process().threads()} - {
            each.native_id for each in threading.enumerate()
        }

    before = threads()
    consumer = open_batch_reader({}, ClientErrors())
    started = threads() - before
    del consumer
    gc.collect()
    assert started
    wait_until(lambda: not started & threads(), "its threads to end", PATIENCE_SECONDS)


def test_the_bindings_own_kind_of_aws_token_is_asked_for(monkeypatch):
    """STS's call for it cannot run here, so the source of tokens is a stand-in."""
    from confluent_kafka._oauthbearer.aws import aws_autowire

    asked = []

    def token(settings):
        asked.append(settings)
        return "token", time.time() + 600, "someone", {"cluster": "one"}

    monkeypatch.setattr(aws_autowire, "create_handler", lambda settings, extensions: token)
    properties = {
        "security.protocol": "sasl_plaintext",
        "sasl.mechanism": "OAUTHBEARER",
        "sasl.oauthbearer.method": "oidc",
        "sasl.oauthbearer.metadata.authentication.type": "aws_iam",
        "sasl.oauthbearer.config": "region=eu-west-1,audience=kafka",
    }
    with closing(open_batch_reader(properties, ClientErrors())):
        wait_until(lambda: asked, "a token to be asked for", PATIENCE_SECONDS)
    assert asked == ["region=eu-west-1,audience=kafka"]
