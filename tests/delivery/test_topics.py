"""What can happen to a topic on Apache Kafka: transactions, compaction, retention and deletion."""

from contextlib import closing
from datetime import UTC, datetime

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from headrace.errors import AccessDenied, BadMessage, HeadraceError
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from tests.ingest.rig import BAD, SCHEMA, encode, events
from tests.servers.process import wait_until


def transact(rig, producer, ids):
    producer.begin_transaction()
    for value in events(ids):
        producer.produce(rig.topic, value, partition=0)
    producer.flush(60)


def first_offset(rig):
    with closing(Consumer(rig.broker.properties | {"group.id": "looking"})) as consumer:
        consumer.assign([TopicPartition(rig.topic, 0, OFFSET_BEGINNING)])
        return consumer.poll(60).offset()


def test_only_committed_transactions_appear_and_a_run_ends_on_a_marker(rig):
    rig.broker.create_topic(rig.topic)
    producer = rig.producer({"transactional.id": rig.topic})
    producer.init_transactions(60)
    for ids, end in [(range(5), "commit"), (range(5, 9), "abort"), ([9], "commit"), ([10], "abort")]:
        transact(rig, producer, ids)
        getattr(producer, f"{end}_transaction")(60)
    transact(rig, producer, [11])  # It cannot begin until the last marker is written.
    rig.run_to_end()
    assert rig.ids() == [0, 1, 2, 3, 4, 9]
    assert rig.summary().next_offset == 15  # Eleven messages and four markers, but not the open transaction.
    producer.commit_transaction(60)
    wait_until(lambda: rig.end_offset() == 17, "the marker")
    rig.run_to_end()
    assert rig.ids() == [0, 1, 2, 3, 4, 9, 11]
    assert rig.summary().next_offset == 17


def test_an_empty_topic_ends_at_once_even_if_it_once_held_messages(rig):
    rig.broker.create_topic(rig.topic, 2)
    rig.send(events(range(5)))
    rig.broker.delete_records(rig.topic, 0, 5)
    rig.run_to_end()
    assert not rig.shards()
    rig.send(events([5]))
    rig.run_to_end()
    assert rig.ids() == [5]


def test_a_compacted_topic_gives_what_is_left(rig):
    eager = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    rig.broker.create_topic(rig.topic, config=eager)
    rig.send(events(range(100)), key=b"overwritten", timestamp=1000)
    rig.send(events([100]), key=b"kept", timestamp=1000)
    rig.send(events([101]), key=b"begins a new segment")
    wait_until(lambda: first_offset(rig) == 99, "compaction")
    rig.run_to_end()
    assert rig.ids() == [99, 100, 101]
    assert not rig.summary().gaps


def make_again(rig, ids):
    rig.broker.delete_topic(rig.topic)
    rig.broker.create_topic(rig.topic)
    rig.send(events(ids))


def test_a_topic_made_again_between_runs_stops_with_the_cause(rig):
    rig.broker.create_topic(rig.topic)
    rig.send(events(range(10)))
    rig.run_to_end()
    make_again(rig, range(100, 130))
    with pytest.raises(HeadraceError, match=r"deleted and made again.*new output\.path"):
        rig.run_to_end()
    assert rig.ids() == list(range(10))


def test_a_topic_made_again_during_a_run_gets_none_of_its_messages_in(rig):
    rig.broker.create_topic(rig.topic)
    rig.output["roll"] = {"records": 5}
    rig.send(events(range(10)))
    with rig.running() as running:
        running.wait_for_metric("committed_records_total", 10)
        make_again(rig, range(100, 130))
        with pytest.raises(HeadraceError, match=r"made again|has no topic"):
            running.result()
    assert rig.ids() == list(range(10))


def test_lost_retention_stops_until_the_gap_is_accepted(rig):
    rig.broker.create_topic(rig.topic)
    rig.send(events(range(10)))
    rig.run_to_end()
    rig.send(events(range(10, 40)))
    rig.broker.delete_records(rig.topic, 0, 25)
    with pytest.raises(HeadraceError, match=r"removed 15 offsets \(10 to 24\).*on_data_loss: continue"):
        rig.run_to_end()
    assert rig.ids() == list(range(10))
    rig.topic_settings["on_data_loss"] = "continue"
    assert rig.run_to_end().metric("lost_offsets_total") == 15
    assert rig.ids() == [*range(10), *range(25, 40)]
    report = verify(open_store(str(rig.path)))
    assert (report.lost_offsets, report.problems) == (15, [])


@pytest.mark.parametrize("policy", ["stop", "continue"])
def test_retention_overtakes_a_paused_partition(rig, registry, policy):
    rig.broker.create_topic(rig.topic)
    rig.use_registry(registry)
    rig.topic_settings["on_data_loss"] = policy
    schema_id = rig.register(registry, SCHEMA)
    with rig.running() as running:
        running.wait_for_metric("assigned_partitions", 1)
        registry.stop()
        rig.send(events([0], schema_id=rig.register(registry, SCHEMA | {"doc": "Unknown so far"})))
        running.wait_for_metric("paused", 1)
        rig.send(events(range(1, 30), schema_id=schema_id))
        rig.broker.delete_records(rig.topic, 0, 20)
        registry.start()
        if policy == "stop":
            with pytest.raises(HeadraceError, match=r"removed 19 offsets \(1 to 19\)"):
                running.result()
        else:
            running.wait_for_metric("decoded_records_total", 11)
    assert rig.ids() == ([0] if policy == "stop" else [0, *range(20, 30)])


@pytest.mark.parametrize(("start", "first"), [("latest", 20), (datetime.fromtimestamp(1500, UTC), 10)])
def test_start_holds_for_the_first_run_alone(rig, start, first):
    rig.broker.create_topic(rig.topic, 2)
    rig.topic_settings["start"] = start
    rig.send(events(range(10)), timestamp=1_000_000)
    rig.send(events(range(10, 20)), timestamp=2_000_000)
    rig.send(events([-1]), partition=1, timestamp=1_000_000)
    rig.run_to_end()
    rig.send(events(range(20, 25)), timestamp=1_000_000)
    rig.broker.add_partitions(rig.topic, 3)
    rig.send(events([25]), partition=2, timestamp=1_000_000)
    rig.run_to_end()
    assert rig.ids() == list(range(first, 26))


def test_each_stop_commits_what_precedes_it_and_its_remedy_works(rig, registry):
    rig.broker.create_topic(rig.topic)
    rig.use_registry(registry)
    rig.topic_settings["on_error"] = "stop"
    clashing = SCHEMA | {"fields": [{"name": "id", "type": "string"}]}
    stranger = encode({"id": "three"}, clashing, rig.register(registry, clashing, subject="other"))
    first, second, third = events([0, 2, 4], schema_id=rig.register(registry, SCHEMA))
    rig.send([first, BAD, second, stranger, third])
    with pytest.raises(BadMessage, match=r"offset 1: .*on_error: skip"):
        rig.run_to_end()
    assert rig.ids() == [0]
    rig.topic_settings["on_error"] = "skip"
    with pytest.raises(BadMessage, match=r"offset 3: .*on_schema_error: dead-letter"):
        rig.run_to_end()
    assert rig.ids() == [0, 2]
    rig.topic_settings["on_schema_error"] = "dead-letter"
    rig.run_to_end()
    assert rig.ids() == [0, 2, 4]
    assert [each["offset"] for each in rig.dead_letters()] == [3]
    assert sum(rig.summary().skipped.values()) == 1


def test_scram_over_tls(rig):
    rig.broker.create_topic(rig.topic)
    rig.kafka |= rig.broker.secure_properties
    assert "=" in rig.kafka["sasl.password"]
    rig.send(events(range(10)))
    rig.run_to_end()
    assert rig.ids() == list(range(10))


def test_a_wrong_password_stops_with_the_cause(rig, caplog):
    rig.broker.create_topic(rig.topic)
    rig.kafka |= rig.broker.secure_properties | {"sasl.password": "not=the=one"}
    with pytest.raises(AccessDenied, match=r"(?i)authentication failed") as raised:
        rig.run_to_end()
    assert "not=the=one" not in f"{raised.value}{caplog.text}"
