import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import tensorflow as tf

import headrace
from headrace.readers.live.reader import LiveReader
from tests.servers.registry import FaultyRegistry
from tests.training.trips import BAD, TRIP, by_id, encode, id_batches, ids, trip

EVERY_ID = list(range(600))

STUCK_FILLER = """
import json, sys, time
import headrace
from headrace.readers.live.reader import LiveReader

def first_batches(reader, read=LiveReader.read):
    yield next(ready for ready in read(reader) if len(ready))
    print("filling", flush=True)
    time.sleep(300)

LiveReader.read = first_batches
headrace.kafka_dataset(json.loads(sys.argv[1]), "fleet", cache=sys.argv[2], batch_size=10)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "not" / "there" / "yet [1]"


@pytest.fixture(params=["memory", "folder"])
def cache(request, folder):
    return folder if request.param == "folder" else "memory"


def entries(folder):
    return [path.name for path in folder.iterdir() if path.is_dir()]


def test_many_epochs_read_kafka_once(fleet, cache, readers):
    dataset = fleet.live(cache=cache, batch_size=64)
    epochs = [by_id(dataset), id_batches(dataset), id_batches(dataset.repeat(2))]
    assert readers.opened == 1
    plain = fleet.live(batch_size=64)
    assert epochs == [by_id(plain), id_batches(plain), id_batches(plain) * 2]


def test_in_graph_mode(fleet, cache, readers):
    seen = []
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dataset = fleet.live(cache=cache, features="id", batch_size=300).repeat(3)
        batch = tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()
        for _ in range(6):
            seen += session.run(batch)["id"].tolist()
    assert sorted(seen) == sorted(EVERY_ID * 3)
    assert readers.opened == 1


def test_a_partial_pass_is_not_served_as_whole(trips, cache):
    dataset = trips.send(range(3000)).live(cache=cache, features="id", batch_size=10)
    peeked = iter(dataset)
    next(peeked)
    assert len(ids(dataset.take(2))) == 20
    assert sorted(ids(dataset)) == sorted(ids(dataset)) == list(range(3000))
    assert len(ids(peeked)) == 2990


def test_a_failed_pass_is_not_served_as_whole(trips, folder):
    trips.settings["on_error"] = "stop"
    trips.send([0, 3]).send_values([BAD])
    dataset = trips.live(cache="memory", batch_size=1)
    for _ in range(2):
        batches = iter(dataset)
        for _ in range(2):  # A caller that catches the error, and asks again.
            with pytest.raises(tf.errors.OpError, match="offset 2: truncated"):
                ids(batches)
    with pytest.raises(headrace.HeadraceError, match="offset 2: truncated"):
        trips.live(cache=folder)
    assert entries(folder) == []


def test_a_second_run_fetches_nothing_even_for_the_schema_and_repeats_the_skips(
    trips, folder, readers, caplog
):
    trips.settings |= {"framing": "container", "schema": None}
    trips.send_values([trips.container(map(trip, range(5))), BAD])
    first = by_id(trips.live(cache=folder))
    readers.opened = 0
    caplog.clear()
    assert by_id(trips.live(cache=folder)) == first != []
    assert readers.opened == 0
    assert "bad message" in caplog.text


def test_whatever_changes_the_batches_changes_the_key(trips, folder):
    def check(**options):
        before = len(entries(folder))
        options = {"features": ["id", "jd"], **options}
        cached, fresh = trips.live(cache=folder, **options), trips.live(**options)
        assert cached.element_spec == fresh.element_spec
        assert by_id(cached) == by_id(fresh)
        assert len(entries(folder)) == before + 1

    folder.mkdir(parents=True)
    check()  # An empty topic.
    trips.send(range(30))
    check()
    trips.send([30])
    trips.settings["splits"] = {"by": "car", "fractions": {"a": 0.5, "b": 0.5}}
    for options in [
        {},
        {"start": {0: 1}},
        {"features": "id"},
        {"batch_size": 7},
        {"shard": (0, 2)},
        {"split": "a"},
    ]:
        check(**options)
    check(label="failure")
    trips.settings["splits"]["by"] = "id"
    check(split="a")
    trips.settings["features"] = None
    check()
    swapped = [
        field | {"name": {"id": "id", "car": "jd", "jd": "car"}.get(field["name"], field["name"])}
        for field in TRIP["fields"]
    ]
    trips.use_schema(TRIP | {"fields": swapped})  # The same path, with other contents.
    check()


def send_framed(trips, schema_id, id):
    trips.settings["framing"] = "confluent"
    trips.send_values([b"\0" + schema_id.to_bytes(4) + encode(trip(id))])


def test_what_a_lagging_registry_did_not_know_is_asked_for_again(
    trips, registry, folder, readers, monkeypatch
):
    monkeypatch.setattr("headrace.decode.registry.Registry.grace_seconds", 0)
    trips.config["schema_registry"] = registry.properties
    known = registry.register("first", json.dumps(TRIP), "AVRO")
    send_framed(trips, known, 1)
    send_framed(trips, known + 1, 2)
    early = trips.live(cache=folder)
    assert ids(early) == ids(trips.live(cache=folder)) == [1]
    assert len(entries(folder)) == 1
    assert registry.register("second", json.dumps(TRIP | {"namespace": "later"}), "AVRO") == known + 1
    assert ids(trips.live(cache=folder)) == [1, 2]
    readers.opened = 0
    assert (ids(early), ids(trips.live(cache=folder)), readers.opened) == ([1], [1, 2], 0)


def test_the_key_covers_the_registry_but_not_its_credentials(trips, registry, folder):
    send_framed(trips, registry.register("first", json.dumps(TRIP), "AVRO"), 1)
    url = registry.properties["url"]
    with FaultyRegistry() as wrong:
        fields = [each | {"name": "other"} if each["name"] == "jd" else each for each in TRIP["fields"]]
        wrong.register("first", json.dumps(TRIP | {"fields": fields}), "AVRO")
        trips.settings["on_schema_error"] = "dead-letter"
        trips.config["schema_registry"] = wrong.properties
        assert ids(trips.live(cache=folder)) == []
    for each in (url, url.replace("//", "//user:secret@")):
        trips.config["schema_registry"] = {"url": each}
        assert ids(trips.live(cache=folder)) == [1]
    assert len(entries(folder)) == 2


def test_on_apache_kafka_a_topic_made_again_is_not_served_from_the_cache(kafka_trips, folder):
    trips = kafka_trips.send(range(6))
    assert sorted(ids(trips.live(cache=folder))) == list(range(6))
    trips.broker.delete_topic(trips.topic)
    trips.create()
    assert sorted(ids(trips.send(range(6, 12)).live(cache=folder))) == list(range(6, 12))


def test_another_process_is_filling_and_is_then_killed(fleet, folder):
    command = [sys.executable, "-c", STUCK_FILLER, json.dumps(fleet.config), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as other:
        try:
            assert other.stdout.readline() == "filling\n"
            (unfinished,) = entries(folder)
            assert sorted(ids(fleet.live(cache=folder, batch_size=10))) == EVERY_ID
            assert unfinished in entries(folder)
        finally:
            other.kill()
    assert sorted(ids(fleet.live(cache=folder, batch_size=10))) == EVERY_ID
    assert len(entries(folder)) == 1


def test_two_fillers_that_finish_together_leave_one_entry(fleet, folder, monkeypatch):
    barrier, read = Barrier(2, timeout=120), LiveReader.read

    def in_step(reader):
        yield from read(reader)
        barrier.wait()

    monkeypatch.setattr(LiveReader, "read", in_step)
    with ThreadPoolExecutor() as pool:
        datasets = list(pool.map(lambda _: fleet.live(cache=folder, features="id"), range(2)))
    assert [sorted(ids(dataset)) for dataset in datasets] == [EVERY_ID] * 2
    assert len(entries(folder)) == 1


@pytest.mark.parametrize("pattern", ["entry.json", "*.index", "*.data*"])
def test_an_entry_that_has_lost_a_file_is_filled_again(fleet, folder, pattern):
    """Cleaners of temporary folders remove files one by one."""
    fleet.live(cache=folder, features="id")
    (lost,) = folder.glob(f"*/{pattern}")
    lost.unlink()
    dataset = fleet.live(cache=folder, features="id")
    assert lost.exists()
    assert sorted(ids(dataset)) == EVERY_ID


def test_a_cache_that_is_no_folder_is_refused(fleet, tmp_path):
    (tmp_path / "file").touch()
    for cache, message in [
        (True, "expected"),
        ("", "expected"),
        ("s3://b/c", "local"),
        (tmp_path / "file", "File exists"),
    ]:
        with pytest.raises(headrace.HeadraceError, match=f"cache: .*{message}"):
            fleet.live(cache=cache)
