import gc
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import pytest
import tensorflow as tf
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

import headrace
from headrace.frameworks.tensorflow.kafka_dataset import resumable
from headrace.kafka.cluster import Cluster, Watermarks
from headrace.kafka.reader import RangeReader
from headrace.readers.live import read_pass
from headrace.readers.options import Worker
from headrace.readers.position import Cursor
from tests.servers.process import wait_until
from tests.training.trips import BAD, TRIP, encode, id_batches, ids, record, rows, trip


def next_ids(iterator):
    return next(iterator)["id"].numpy().tolist()


@pytest.mark.parametrize("batch_size", [1, 7, 600, 1000])
def test_batches_are_full_but_for_the_last(fleet, batch_size):
    batches = id_batches(fleet.live(features="id", batch_size=batch_size))
    assert [len(batch) for batch in batches] == [min(batch_size, 600 - n) for n in range(0, 600, batch_size)]
    assert sorted(id for batch in batches for id in batch) == list(range(600))


def test_a_bounded_range_is_the_same_every_epoch_while_the_topic_grows(trips):
    dataset = trips.send(range(3000)).live(features="id")
    first = id_batches(dataset)
    trips.send(range(3000, 3100))
    assert id_batches(dataset) == first
    assert sorted(ids(dataset)) == list(range(3000))


def test_offsets_as_start_and_stop(fleet):
    assert sorted(ids(fleet.live(start={0: 198, 1: 200, 2: 199}))) == [594, 597, 599]
    assert ids(fleet.live(start={1: 2}, stop={1: 4})) == [7, 10]
    assert ids(fleet.live(stop={0: 0})) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "earlest"}, 'start: expected "earliest", "latest", a time'),
        ({"start": 100}, "start: expected .* not 100"),
        ({"start": "latest"}, "add stop=None"),
        ({"start": {3: 0}}, "has no partition 3"),
        ({"stop": {0: 201}}, r"from 0 to 200 for fleet\[0\], not 201"),
        ({"shard": (0, 4)}, "has 3 partitions for 4"),
        ({"stop": None, "cache": "memory"}, "never ends"),
    ],
)
def test_a_wrong_range_is_refused_at_once(fleet, options, message):
    with pytest.raises(headrace.HeadraceError, match=message):
        fleet.live(**options)


def test_workers_divide_the_partitions(fleet):
    first, second = (fleet.live(shard=(index, 2)) for index in range(2))
    assert sorted(ids(first) + ids(second)) == list(range(600))
    assert (
        first.options().experimental_distribute.auto_shard_policy == tf.data.experimental.AutoShardPolicy.OFF
    )


def test_bad_messages_are_named_and_counted(trips, caplog):
    trips.send([0]).send_values([BAD] * 12 + [None])
    assert ids(trips.send([3]).live()) == [0, 3]
    assert f"{trips.topic}[0] offset 1 skipped: truncated" in caplog.text
    assert "bad message (truncated): 12" in caplog.text


def test_on_error_stop_gives_the_batches_before_the_bad_message_and_then_its_place(trips):
    trips.settings["on_error"] = "stop"
    trips.send([0, 3, 6]).send_values([BAD])
    batches = iter(trips.send([9]).live(batch_size=2))
    assert next_ids(batches) == [0, 3]
    with pytest.raises(tf.errors.OpError, match=rf"{trips.topic}\[0\] offset 3: truncated.*on_error"):
        next(batches)


def test_the_wrong_framing_is_an_error_and_not_an_empty_dataset(trips):
    trips.send_values([trips.container([trip(1)])[:40]] * 1000)
    with pytest.raises(tf.errors.OpError, match=r"are bad. Partition 0, offset 0: .*framing: container"):
        ids(trips.live())


def test_exactly_a_thousand_bad_messages_are_hopeless_unless_the_start_is_a_position(trips):
    trips.send_values([BAD] * 1000 + [encode(trip(7))])
    assert ids(trips.live(start={0: 1})) == [7]
    with pytest.raises(tf.errors.OpError, match="messages are bad"):
        ids(trips.live())
    trips.send_values([BAD] * 2100 + [encode(trip(8))])
    position = headrace.Position(trips.topic, None, Worker(0, 1), {0: Cursor(1001)})
    assert ids(trips.live(start=position)) == [8]


def test_a_schema_is_sought_in_exactly_a_thousand_messages(trips):
    trips.settings |= {"framing": "container", "schema": None}
    trips.send_values([BAD] * 1000 + [trips.container([trip(7)])])
    with pytest.raises(headrace.HeadraceError, match="none of its first messages"):
        trips.live()


def test_an_empty_topic_needs_a_schema(trips):
    assert ids(trips.live()) == []
    trips.settings |= {"framing": "container", "schema": None}
    with pytest.raises(headrace.HeadraceError, match="set `schema`"):
        trips.live()


def framed(registry, trips, schema, datum, copies=1):
    schema_id = registry.register(f"{trips.topic}-value", json.dumps(schema), "AVRO")
    trips.config["schema_registry"] = registry.properties
    trips.settings["framing"] = "confluent"
    trips.send_values([b"\0" + schema_id.to_bytes(4) + encode(datum, schema)] * copies)


def test_a_registry_outage_is_waited_out(trips, registry, caplog):
    framed(registry, trips, TRIP, trip(5))
    dataset = trips.live()
    registry.status = 503
    with ThreadPoolExecutor() as pool:
        read = pool.submit(ids, dataset)
        wait_until(lambda: "registry is unavailable" in caplog.text, "the warning")
        registry.status = None
        assert read.result() == [5]


def test_a_writer_schema_that_cannot_resolve_stops_the_dataset(trips, registry):
    framed(registry, trips, record("Trip", id="string"), {"id": "x"})
    with pytest.raises(tf.errors.OpError, match=r"incompatible-schema.*on_schema_error"):
        ids(trips.live())


def test_any_number_of_messages_that_cannot_resolve_may_be_skipped(trips, registry):
    framed(registry, trips, record("Trip", id="string"), {"id": "x"}, copies=2100)
    framed(registry, trips, TRIP, trip(5))
    trips.settings["on_schema_error"] = "dead-letter"
    assert ids(trips.live()) == [5]


def test_following_waits_through_a_quiet_topic_and_closes_when_dropped(trips, readers, monkeypatch):
    empty_polls, poll = threading.Semaphore(0), RangeReader.poll

    def counted_poll(reader):
        if not (messages := poll(reader)):
            empty_polls.release()
        return messages

    monkeypatch.setattr(RangeReader, "poll", counted_poll)
    batches = iter(trips.send([0]).live(start="latest", stop=None, batch_size=2))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(next_ids, batches)
        has_waited = all(empty_polls.acquire(timeout=60) for _ in range(5))
        trips.send([3, 6, 9])
    assert has_waited
    assert first.result() == [3, 6]
    assert len(readers.open) == 1
    del batches  # Its prefetching thread is waiting for a fourth trip.
    gc.collect()
    assert not readers.open


def test_on_apache_kafka_a_stalled_trainer_goes_on_and_no_group_is_touched(kafka, topic, kafka_trips):
    trips = kafka_trips.send(range(300))
    trips.config["kafka"] |= {"group.id": topic, "session.timeout.ms": 500, "max.poll.interval.ms": 500}
    trips.config["kafka"]["heartbeat.interval.ms"] = 100
    batches = iter(trips.live(stop=None, batch_size=2))
    seen = next_ids(batches)
    time.sleep(2)  # Four times what a member of the group would be allowed.
    trips.send(range(300, 400))
    while len(seen) < 400:
        seen += next_ids(batches)
    del batches
    assert sorted(seen) == list(range(400))
    asked = ConsumerGroupTopicPartitions(topic, [TopicPartition(topic, each) for each in range(3)])
    committed = kafka.admin.list_consumer_group_offsets([asked])[topic].result().topic_partitions
    assert [each.offset < 0 for each in committed] == [True] * 3


def test_on_apache_kafka_times_as_start_and_stop_and_expired_offsets(kafka, topic, kafka_trips, caplog):
    trips = kafka_trips.send(range(60))
    between = trips.live(start="2026-01-01T12:10", stop=datetime(2026, 1, 1, 12, 20, tzinfo=UTC))
    assert sorted(ids(between)) == list(range(10, 20))

    strict = trips.live()
    trips.settings["on_data_loss"] = "continue"
    lenient = trips.live()
    kafka.delete_records(topic, 0, 5)
    with pytest.raises(tf.errors.OpError, match="retention removed it"):
        ids(strict)
    assert set(range(60)) - set(ids(lenient)) == {0, 3, 6, 9, 12}
    assert "retention removed 5 unread offsets" in caplog.text


@pytest.mark.parametrize("stop", ["end", None])
def test_on_apache_kafka_a_topic_made_again_between_passes_is_refused(kafka_trips, stop):
    trips = kafka_trips.send(range(6))
    dataset = trips.live(stop=stop, batch_size=1)
    trips.broker.delete_topic(trips.topic)
    trips.create()
    trips.send(range(6, 12))
    with pytest.raises(tf.errors.OpError, match="deleted and made again"):
        next(iter(dataset))


def test_a_partition_that_has_shrunk_below_its_stop_is_refused(trips, monkeypatch):
    """Old brokers have no topic ids, and an unclean election truncates a topic that keeps its id."""
    dataset = trips.send(range(6)).live()
    offsets, shorter = Cluster.offsets, dict.fromkeys(range(trips.partitions), Watermarks(0, 1))
    monkeypatch.setattr(Cluster, "offsets", lambda *given: replace(offsets(*given), watermarks=shorter))
    with pytest.raises(tf.errors.OpError, match=r"\[0\] now ends at offset 1, before the range's stop at 2"):
        ids(dataset)


def test_a_broker_outage_at_the_start_of_a_pass_is_waited_out_within_patience(trips, caplog, monkeypatch):
    trips.settings["on_data_loss"] = "continue"
    dataset = trips.send([0]).live()
    monkeypatch.setattr(read_pass, "Cluster", partial(Cluster, timeout_seconds=0.3))
    trips.broker.stop()
    with ThreadPoolExecutor() as pool:
        read = pool.submit(ids, dataset)
        wait_until(lambda: "broker is unavailable" in caplog.text or read.done(), "the warning")
        trips.broker.start()
        assert read.result() == [0]
    monkeypatch.setattr(read_pass, "OUTAGE_TIMEOUT_SECONDS", 0.1)
    trips.broker.stop()
    with pytest.raises(tf.errors.OpError, match="broker is unavailable"):
        ids(dataset)


def test_retention_that_overtakes_a_follower_is_a_logged_gap_under_continue(trips, caplog):
    trips.settings["on_data_loss"] = "continue"
    trips.config["kafka"] |= {"queued.min.messages": 1, "fetch.queue.backoff.ms": 10}
    dataset = trips.send([0]).live(stop=None, batch_size=1)
    with closing(resumable[dataset].read()) as ready:  # Without TensorFlow, which would read ahead.
        batches = filter(len, ready)
        next(batches)
        trips.send_values([bytes(900_000)] * 12)  # The embedded broker keeps 5 MiB of a partition.
        trips.send([3])
        assert len(next(batches)) == 1
    assert re.search(r"\[0\]: retention removed \d+ unread offsets", caplog.text)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "split": "train",
            "features": ["stops.*", "tyres"],
            "label": "gear",
            "label_vocabulary": ["low", "high"],
        },
        {"shard": (1, 2), "start": {1: 7}, "stop": {1: 150}, "label": "tyres"},
    ],
)
def test_read_kafka_gives_the_same_batches(fleet, options):
    ours = headrace.read_kafka(fleet.config, fleet.topic, batch_size=70, **options)
    for arrays, tensors in zip(ours, fleet.live(batch_size=70, **options), strict=True):
        assert rows([arrays]) == rows([tensors])


def test_it_goes_on_from_a_snapshot_with_the_datasets_schema(trips, registry):
    del trips.settings["schema"]
    framed(registry, trips, TRIP, trip(1))
    snapshot = headrace.snapshot(trips.ingest().path)
    framed(
        registry,
        trips,
        TRIP | {"fields": [*TRIP["fields"], {"name": "new", "type": "int"}]},
        trip(2) | {"new": 0},
    )
    trips.config["output"] = {"path": str(trips.path.parent)}
    assert ids(trips.live(start=snapshot)) == [2]
    assert rows(trips.live()) == rows(trips.ingest().stored())
