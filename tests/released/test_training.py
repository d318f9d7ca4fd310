"""Every release must find the cache, and go on from the positions and the snapshot, in training/."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import headrace
from headrace.kafka.cluster import Cluster
from headrace.kafka.reader import RangeReader
from headrace.kafka.sender import Sender
from tests.released import rides

SAVED = Path(__file__).with_name("training")
DATASET = rides.FOLDER / rides.TOPIC
CACHE_KEY = "15f14de6eac6430bc3e98d71d1921b9e"
RIDES, CHUNKED_RIDE = 12, 103


def fill(broker):
    """The rides, inside a chunk group that opens before them. Returns a config for the topic."""

    def send(pieces):
        with Sender(broker.properties, rides.TOPIC) as sender:
            for piece in pieces:
                headers = [(name, value.encode()) for name, value in piece["headers"].items()]
                sender.send(
                    bytes.fromhex(piece["value"]), headers=headers, partition=0, timestamp_ms=piece["at"]
                )

    first, *others = json.loads((SAVED / "pieces.json").read_text())
    broker.create_topic(rides.TOPIC, rides.PARTITIONS)
    send([first])
    rides.send(broker, range(RIDES))
    send(others)
    overrides = {"place": {"shape": [2]}, "fare": {"dtype": "float64"}}
    settings = {
        "framing": "none",
        "schema": str(rides.FOLDER / "ride.avsc"),
        "features": {"overrides": overrides},
    }
    return {"kafka": broker.properties, "topics": {rides.TOPIC: settings}}


@pytest.fixture
def config(broker, monkeypatch):
    """A broker draws each topic's id at random, so this stands in the one that was saved."""
    describe = Cluster.topic
    monkeypatch.setattr(Cluster, "topic", lambda *given: replace(describe(*given), id="released"))
    return fill(broker)


def ids(dataset):
    return [id for batch in dataset for id in batch["id"].numpy().tolist()]


def test_the_cache_is_found_under_its_key_and_read_without_fetching(config, tmp_path, monkeypatch):
    folder = shutil.copytree(SAVED / "cache", tmp_path / "cache")
    monkeypatch.delattr(RangeReader, "poll")
    found = []
    for batch in headrace.kafka_dataset(config, rides.TOPIC, cache=folder, batch_size=4):
        columns = {
            name: each.to_list() if name == "legs" else each.numpy().tolist() for name, each in batch.items()
        }
        for values in zip(*columns.values(), strict=True):
            row = dict(zip(columns, values, strict=True))
            fare = row["fare"] if row.pop("fare-present") else None
            found.append(row | {"driver": row["driver"].decode(), "fare": fare})
    assert sorted(found, key=lambda row: row["id"]) == [*rides.good(RIDES), rides.ride(CHUNKED_RIDE)]
    assert [path.name for path in folder.iterdir()] == [CACHE_KEY]


def test_a_position_inside_a_chunk_group_goes_on(config):
    from_text = headrace.Position.from_json((SAVED / "position.json").read_text())
    for position in (from_text, headrace.Position.load(SAVED / "checkpoint")):
        rest = ids(headrace.kafka_dataset(config, rides.TOPIC, start=position))
        assert sorted(rest) == [4, 7, 8, 9, 10, 11, CHUNKED_RIDE]


def test_a_snapshot_stands_for_the_same_records():
    snapshot = (SAVED / "snapshot.json").read_text()
    before, after = (
        sorted(ids(headrace.shard_dataset(DATASET, **{way: snapshot}))) for way in ("snapshot", "since")
    )
    assert before == [each["id"] for each in rides.good(rides.STORED)]
    assert after == []


def test_a_record_reader_goes_on_inside_a_compressed_file(monkeypatch):
    monkeypatch.chdir(DATASET)  # The state holds the names as they were given.
    files = sorted(map(str, Path("data").rglob("*.tfrecord.gz")))
    fresh, restored = (headrace.RecordReader(files, compression_type="GZIP") for _ in range(2))
    restored.restore_state((SAVED / "record-reader.state").read_bytes())
    behind = restored.num_records_produced()
    assert behind == 4
    every = [fresh.read() for _ in rides.good(rides.STORED)]
    assert [restored.read() for _ in every[behind:]] == every[behind:]
    with pytest.raises(EOFError):
        restored.read()
