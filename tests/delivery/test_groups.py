"""Several replicas in Apache Kafka's consumer groups."""

import itertools
from contextlib import closing

import pytest
from confluent_kafka import Consumer

import headrace
from headrace.errors import HeadraceError
from tests.ingest.replica import Replica
from tests.ingest.rig import SCHEMA, encode, events, read_ids
from tests.servers.process import wait_until
from tests.servers.slow_proxy import CONSUMER_GROUP_HEARTBEAT

PARTITIONS = 4


@pytest.fixture
def send(rig):
    """Sends ten more messages to each partition, and returns all the ids so far."""
    rig.broker.create_topic(rig.topic, PARTITIONS)
    sent = []

    def send_more(partitions=range(PARTITIONS)):
        for partition in partitions:
            ids = range(len(sent), len(sent) + 10)
            rig.send(events(ids), partition)
            sent.extend(ids)
        return sent

    return send_more


def wait_until_shared(first, second):
    def is_even():
        return first.metric("assigned_partitions") == second.metric("assigned_partitions") == PARTITIONS / 2

    second.wait_for(is_even, "an even share")


@pytest.mark.parametrize("protocol", ["cooperative", "eager", "consumer"])
def test_a_replica_commits_what_it_hands_over(rig, send, protocol):
    if protocol == "consumer":
        rig.use_consumer_protocol()
    elif protocol == "eager":
        rig.kafka["partition.assignment.strategy"] = "range"
    with rig.running() as first:
        first.wait_for_metric("uncommitted_records", len(send()))
        with rig.running() as second:
            wait_until_shared(first, second)
            assert len(rig.ids()) == (40 if protocol == "eager" else 20)
            send()
            second.wait_for_metric("uncommitted_records", 20)
            first.wait_for_metric("read_messages_total", 60)
        sent = send()
        first.wait_for_metric("read_messages_total", 100)
        assert first.metric("read_messages_total") + second.metric("read_messages_total") == len(sent)
    assert sorted(rig.ids()) == sent
    assert not rig.staged()


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_partitions_added_while_running_are_read_from_their_start(rig, send, protocol):
    if protocol == "consumer":
        rig.use_consumer_protocol()
    rig.kafka["topic.metadata.refresh.interval.ms"] = 300
    rig.topic_settings["start"] = "latest"
    with rig.running() as running:
        running.wait_for_metric("assigned_partitions", PARTITIONS)
        rig.broker.add_partitions(rig.topic, PARTITIONS + 2)
        sent = send(range(PARTITIONS + 2))
        running.wait_for_metric("uncommitted_records", len(sent))
    assert sorted(rig.ids()) == sent


def test_a_static_member_comes_back_without_a_rebalance(rig, send):
    rig.kafka |= {"session.timeout.ms": 120_000, "group.instance.id": "first"}
    with rig.running() as first:
        first.wait_for_metric("assigned_partitions", PARTITIONS)
        rig.kafka["group.instance.id"] = "second"
        with rig.running() as second:
            wait_until_shared(first, second)
            send()
            second.wait_for_metric("uncommitted_records", 20)
        rebalances = first.metric("rebalances_total")
        sent = send()
        with rig.running() as again:
            again.wait_for_metric("uncommitted_records", 20)
            first.wait_for_metric("read_messages_total", 40)
            assert first.metric("rebalances_total") == rebalances
    assert sorted(rig.ids()) == sent


def test_a_second_replica_with_the_same_instance_id_stops_the_first(rig, send):
    rig.kafka["group.instance.id"] = "twin"
    with rig.running() as first:
        first.wait_for_metric("uncommitted_records", len(send()))
        with rig.running() as second:
            with pytest.raises(HeadraceError, match=r"group\.instance\.id"):
                first.result()
            sent = send()
            second.service.finish()
            assert second.result()
    assert sorted(rig.ids()) == sent


def test_a_rolling_update_adds_a_feature(rig, registry):
    rig.broker.create_topic(rig.topic, PARTITIONS)
    rig.use_registry(registry)
    rig.use_schema([])
    rig.output["roll"] = {"age": "100ms"}

    def send_round(number):
        for partition in range(PARTITIONS):
            record = {"id": number * PARTITIONS + partition, "note": "", "rank": 7}
            rig.send([encode(record, writer, schema_id)], partition)

    rank = {"name": "rank", "type": "long", "default": -1}
    writer = SCHEMA | {"fields": [*SCHEMA["fields"], rank]}
    schema_id = rig.register(registry, writer)
    with rig.running() as old:
        send_round(0)
        old.wait_for_metric("committed_records_total", PARTITIONS)
        rig.use_schema([rank])
        with rig.running() as new:
            wait_until_shared(old, new)
            send_round(1)
            old.wait_for_metric("committed_records_total", PARTITIONS + 2)
            old.stop()
            send_round(2)
            new.wait_for_metric("committed_records_total", 2 + PARTITIONS)
    [batch] = headrace.shard_dataset(rig.path)
    ranks = dict(zip(batch["id"].numpy().tolist(), batch["rank"].numpy().tolist(), strict=True))
    assert sorted(rig.ids()) == sorted(ranks) == list(range(12))
    rounds = [sorted(ranks[number] for number in range(first, first + 4)) for first in (0, 4, 8)]
    assert rounds == [[-1, -1, -1, -1], [-1, -1, 7, 7], [7, 7, 7, 7]]


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_replicas_of_a_bounded_run_all_see_the_end_even_with_no_partition(rig, protocol):
    if protocol == "consumer":
        rig.use_consumer_protocol()
    rig.broker.create_topic(rig.topic, 1)
    sent = list(range(10))
    rig.send(events(sent))
    with rig.running(until_end=True) as first, rig.running(until_end=True) as second:
        assert first.result()
        assert sorted(rig.ids()) == sent
        assert second.result()
    assert sorted(rig.ids()) == sent


def test_of_two_groups_on_one_dataset_one_stops_and_says_why(rig):
    rig.broker.create_topic(rig.topic)
    rig.output["roll"] = {"records": 1}
    numbers = itertools.count()
    rig.kafka["group.id"] = f"{rig.topic}-a"
    with rig.running() as first:
        rig.kafka["group.id"] = f"{rig.topic}-b"
        with rig.running() as second:

            def one_has_stopped():
                rig.send(events([next(numbers)]))
                return [each for each in (first, second) if each.ended.is_set()]

            loser, *_ = wait_until(one_has_stopped, "a group to give up")
            with pytest.raises(HeadraceError, match=r"is also writing to .* the same group\.id"):
                loser.result()
    rig.run_to_end()
    assert rig.ids() == list(range(next(numbers)))


def test_hints_serve_lag_tools_and_another_datasets_are_ignored(rig, send, caplog):
    rig.kafka["group.id"] = rig.topic
    sent = send()
    rig.run_to_end()
    assert [rig.hint(partition).offset for partition in range(PARTITIONS)] == [10] * PARTITIONS
    rig.output["path"] = str(rig.folder / "second")
    rig.run_to_end()
    assert sorted(read_ids(rig.folder.glob("second/*/data/*"))) == sent
    assert "another dataset" in caplog.text


def test_a_partition_can_be_taken_up_after_the_broker_restarts(rig, send):
    rig.kafka["topic.metadata.refresh.interval.ms"] = 300
    with rig.running() as running:
        running.wait_for_metric("read_messages_total", len(send()))
        rig.broker.stop()
        rig.broker.start()
        rig.broker.add_partitions(rig.topic, PARTITIONS + 1)
        sent = send(range(PARTITIONS + 1))
        running.service.finish()
        assert running.result(200)
    assert sorted(rig.ids()) == sent


def test_a_static_member_that_returns_after_a_crash_waits_for_its_old_session(rig, send):
    rig.use_consumer_protocol()
    rig.kafka["group.instance.id"] = "only"
    sent = send()
    with Replica(rig.write_config()) as crashing:
        crashing.wait_for_metric("uncommitted_records", len(sent))
        with rig.running(until_end=True) as again:
            again.wait_for(lambda: again.metric("dependency_errors_total", dependency="broker"), "a refusal")
            crashing.kill()
            assert again.result()
    assert sorted(rig.ids()) == sent


def test_a_replica_gets_a_partition_that_came_in_a_lost_heartbeat_answer(rig):
    """Two plain consumers each owe it a partition, and hand that over only when they are polled."""
    slow, group, sent = rig.broker.slow, rig.topic, list(range(6))
    rig.broker.create_topic(rig.topic, len(sent))
    for number in sent:
        rig.send(events([number]), number)
    rig.use_consumer_protocol()
    rig.kafka["group.id"] = group
    direct = dict(rig.kafka)
    rig.kafka |= slow.properties | {"statistics.interval.ms": 2000}

    def shares(*consumers):
        for consumer in consumers:
            consumer.poll(0)
        return [len(consumer.assignment()) for consumer in consumers]

    def coordinator_has_given_out_all():
        members = rig.broker.admin.describe_consumer_groups([group])[group].result().members
        return [len(member.assignment.topic_partitions) for member in members] == [2, 2, 2]

    with closing(Consumer(direct)) as early, closing(Consumer(direct)) as late:
        early.subscribe([rig.topic])
        late.subscribe([rig.topic])
        wait_until(lambda: shares(early, late) == [3, 3], "an even share")
        with rig.running() as running:
            running.wait_for(lambda: shares(early) and running.metric("uncommitted_records"), "a partition")
            slow.delay_only, slow.delay_seconds = {CONSUMER_GROUP_HEARTBEAT}, 600
            try:
                running.wait_for(lambda: shares(late) and coordinator_has_given_out_all(), "the other")
                # The client sends the next heartbeat only when it has given up on this one.
                count = slow.requests[CONSUMER_GROUP_HEARTBEAT]
                running.wait_for(lambda: slow.requests[CONSUMER_GROUP_HEARTBEAT] > count, "a time-out")
            finally:
                slow.reset()
            running.wait_for(
                lambda: shares(early, late) and running.metric("assigned_partitions") == 2, "both partitions"
            )
            early.unsubscribe()
            late.unsubscribe()
            running.wait_for(
                lambda: shares(early, late) and running.metric("read_messages_total") >= len(sent), "the rest"
            )
    assert sorted(rig.ids()) == sent
    assert running.metric("read_messages_total") == len(sent)
