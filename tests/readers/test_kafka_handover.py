"""A live reader and its config's dataset: going on from a snapshot, and taking the dataset's schema."""

import json
import socket
from itertools import islice

import pytest
import yaml

import headrace
from headrace.chunked.envelope import HEADER
from headrace.chunked.sending import pieces
from headrace.demo.broker import EmbeddedBroker
from tests.readers.test_kafka import read, restored, saved
from tests.training.test_docs import run_examples
from tests.training.trips import Trips, by_id, encode, ids, record, trip

ID, ADDED, WITH_DEFAULT = (
    {"name": "id", "type": "long"},
    {"name": "added", "type": "long"},
    {"name": "added", "type": "long", "default": -1},
)


def snapshot(trips):
    return headrace.snapshot(trips.path)


def as_released(text):
    """The first release's snapshots have no offsets."""
    return json.dumps({key: value for key, value in json.loads(text).items() if key != "kafka"})


def with_output(trips):
    trips.config["output"] = {"path": str(trips.path.parent)}
    return trips


def test_it_goes_on_from_where_the_snapshot_ends_however_far_the_dataset_has_got(trips):
    taken = snapshot(trips.send(range(20)).ingest())
    assert snapshot(trips) == taken
    assert ids(read(trips, start=taken)) == []
    trips.send(range(20, 30)).ingest().send(range(30, 40))
    assert sorted(ids(read(trips, start=taken))) == list(range(20, 40))
    assert sorted(ids(islice(read(trips, start=taken, stop=None, batch_size=20), 1))) == list(range(20, 40))
    assert sorted(ids(read(trips, start=taken, shard=(1, 3)))) == list(range(22, 40, 3))

    with pytest.raises(headrace.HeadraceError, match=r"has no offsets.*`output`"):
        read(trips, start=as_released(taken))
    assert sorted(ids(read(with_output(trips), start=as_released(taken)))) == list(range(20, 40))

    state = saved(read(trips, start=taken))
    assert len(ids(restored(read(trips, start=f"{taken}\n"), state))) == 20
    with pytest.raises(headrace.HeadraceError, match="the state is for start='snapshot"):
        restored(read(trips, start=snapshot(trips)), state)


def test_a_large_message_that_the_snapshot_cuts_comes_once(trips):
    def send(chunks):
        for header, value in chunks:
            trips.send_values([value], headers=[(HEADER, header)])

    whole, cut = (list(pieces(encode(trip(id)), f"group-{id}", 20)) for id in (103, 107))
    send([*whole, *cut[:2]])
    taken = snapshot(trips.send([0, 3]).ingest())
    send([*whole, *cut[2:]])
    assert sorted(ids(trips.batches(snapshot=taken))) == [0, 3, 103]
    assert ids(read(trips.send([6]), start=taken)) == [107, 6]


def test_a_partition_with_no_log_begins_at_the_datasets_start(trips):
    trips.settings["start"] = "latest"
    trips.send(range(9)).ingest().send(range(9, 12))
    (trips.path / "_log" / "00001").rename(trips.path / "removed")
    assert sorted(ids(read(trips, start=snapshot(trips)))) == [9, 10, 11]


def test_a_snapshot_of_another_topic_or_cluster_is_refused(trips, fleet, tmp_path):
    with pytest.raises(headrace.HeadraceError, match="start: the snapshot is of topic 'fleet'"):
        read(trips, start=snapshot(fleet))
    with EmbeddedBroker() as other, pytest.raises(headrace.HeadraceError, match="another cluster"):
        read(Trips(other, "fleet", tmp_path), start=snapshot(fleet))
    for wrong in (snapshot(fleet)[:-5], json.dumps(json.loads(snapshot(fleet)) | {"kafka": {"topic": 1}})):
        with pytest.raises(headrace.HeadraceError, match="start: this is not a snapshot"):
            read(fleet, start=wrong)


def test_on_apache_kafka_added_partitions_retention_and_a_topic_made_again(kafka_trips, caplog):
    trips, kafka = kafka_trips, kafka_trips.broker
    taken = snapshot(trips.send(range(6)).ingest())
    kafka.add_partitions(trips.topic, 4)
    trips.send(range(6, 12)).send_values([encode(trip(100))], partition=3)
    assert sorted(ids(read(trips, start=taken))) == [*range(6, 12), 100]

    kafka.delete_records(trips.topic, 0, 3)
    with pytest.raises(headrace.HeadraceError, match=r"\[0\] does not have offset 2: retention"):
        ids(read(trips, start=taken))
    trips.settings["on_data_loss"] = "continue"
    assert sorted(ids(read(trips, start=taken))) == [*range(7, 12), 100]
    assert "retention removed 1 unread offset" in caplog.text

    kafka.delete_topic(trips.topic)
    trips.create()
    with pytest.raises(headrace.HeadraceError, match="deleted and made again"):
        read(trips.send(range(30)), start=taken)


@pytest.fixture
def send_as(trips, registry):
    """Registers a schema with these fields, and sends records in which each has the record's number."""
    trips.settings.clear()
    trips.config["schema_registry"] = registry.properties

    def send(numbers, *fields):
        schema = record("Event") | {"fields": list(fields)}
        prefix = b"\0" + registry.register(f"{trips.topic}-value", json.dumps(schema), "AVRO").to_bytes(4)
        trips.send_values([prefix + encode({"id": n, "added": n}, schema) for n in numbers])
        return trips

    return send


def test_after_a_column_is_added_it_agrees_with_the_dataset(send_as):
    send_as([0, 1], ID).ingest()
    trips = send_as([2], ID, ADDED).ingest()
    with pytest.raises(headrace.HeadraceError, match="offset 0: incompatible-schema"):
        ids(read(trips))
    assert by_id(read(with_output(trips))) == by_id(trips.batches()) == [{"id": 0}, {"id": 1}, {"id": 2}]

    trips.settings["features"] = {"metadata": "offset", "overrides": {"id": {"name": "number"}}}
    assert list(next(iter(read(trips)))) == ["number", "kafka-offset"]


def test_a_feature_that_only_the_registry_has_can_still_be_named(send_as, caplog):
    send_as([0], ID).ingest()
    trips = with_output(send_as([1], ID, WITH_DEFAULT))
    assert by_id(read(trips)) == [{"id": 0}, {"id": 1}]
    assert by_id(read(trips, label="added")) == [{"id": 0, "label": -1}, {"id": 1, "label": 1}]
    assert "does not use its dataset's schema: label: there is no feature 'added'" in caplog.text
    with pytest.raises(headrace.HeadraceError, match="there is no feature 'absent'"):
        read(trips, label="absent")


def test_a_snapshot_gives_the_features_that_the_dataset_had_then(send_as):
    taken = snapshot(send_as([0], ID).ingest())
    trips = with_output(send_as([1], ID, WITH_DEFAULT))
    trips.use_schema(record("Event") | {"fields": [ID, WITH_DEFAULT]})
    del trips.ingest().settings["schema"]
    assert by_id(read(trips, start=taken)) == [{"id": 1}]
    assert by_id(read(trips)) == by_id(trips.batches()) == [{"id": 0, "added": -1}, {"id": 1, "added": 1}]


def test_it_does_not_take_the_schema_of_another_clusters_dataset(send_as, caplog):
    trips = with_output(send_as([0], ID).ingest())
    with EmbeddedBroker() as trips.broker:
        trips.broker.create_topic(trips.topic, 3)
        trips.config["kafka"] = trips.broker.properties
        assert by_id(read(send_as([1], ID, ADDED))) == [{"id": 1, "added": 1}]
    assert "is of another topic with this name" in caplog.text


def test_a_stream_keeps_its_features_when_the_schema_changes(send_as):
    loop = iter(read(send_as([0], ID), stop=None, batch_size=1))
    first = next(loop)
    send_as([1], ID, ADDED)
    assert by_id([first, next(loop)]) == [{"id": 0}, {"id": 1}]
    loop.close()


def test_without_a_dataset_in_reach_it_takes_the_registrys_latest(send_as, caplog):
    trips = with_output(send_as([0], ID, ADDED))
    assert by_id(read(trips)) == [{"id": 0, "added": 0}]
    assert not caplog.text and not trips.path.exists()

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = {"access_key_id": "id", "secret_access_key": "hunter2", "region": "us-east-1"}
        options["endpoint"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        trips.config["output"] = {"path": "s3://bucket/datasets", "options": options}
        assert by_id(read(trips)) == [{"id": 0, "added": 0}]
    assert "does not use its dataset's schema: the store is unavailable" in caplog.text
    assert "hunter2" not in caplog.text


def test_the_manuals_examples(broker, tmp_path, monkeypatch):
    cars = Trips(broker, "car-sensors", tmp_path)
    cars.send(range(600)).ingest(path=str(tmp_path / "dataset")).send(range(600, 640))
    (tmp_path / "headrace.yaml").write_text(yaml.safe_dump(cars.config))
    monkeypatch.chdir(tmp_path)
    run_examples("docs/live.md", {})
