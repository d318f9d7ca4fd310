"""Every release must open, verify, read, change and add to the datasets in format-2/."""

import json
import shutil

import pytest

import headrace
from headrace.config import load_config
from headrace.ingest.service import Service
from headrace.kafka.cluster import Cluster
from headrace.shards.dataset import Dataset
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from tests.cli.desk import headrace as command
from tests.released import trips
from tests.released.test_dataset import move_to_topic
from tests.shards.writing import both_formats


@pytest.fixture
def root(tmp_path, file_format):
    return shutil.copytree(trips.FOLDER / file_format, tmp_path / "copy")


def read(dataset, **options):
    rows = headrace.read_shards(dataset, **options).to_arrow().read_all().to_pylist()
    return sorted(
        ({key: row[key] for key in trips.row(0) if key in row} for row in rows), key=lambda row: row["id"]
    )


def assert_holds(root, count):
    joined = trips.kept(count)
    own = [{k: v for k, v in row.items() if k != "tips"} for row in joined if row["id"] not in trips.EXPIRED]
    for name, expected in {"trips": own, "tipped": joined}.items():
        assert read(root / name) == expected
        ids = headrace.statistics(root / name)["id"]
        assert (ids.count, ids.mean) == (
            len(expected),
            pytest.approx(sum(row["id"] for row in expected) / ids.count),
        )
    for name in ("trips", "tips", "tipped"):
        result = verify(LocalStore(root / name))
        assert (result.problems, result.expired) == ([], 0)


@both_formats
def test_it_reads_and_verifies_with_its_summaries_and_without(root):
    assert_holds(root, trips.STORED)
    for folder in root.glob("*/_summaries"):
        shutil.rmtree(folder)
    assert_holds(root, trips.STORED)
    dataset = Dataset(root / "trips")
    assert [
        letter.value for file in dataset.dead_letter_files() for letter in dataset.dead_letters(file)
    ] == [b"{"]


@both_formats
def test_a_snapshot_and_a_state_still_mean_the_same(root):
    saved = json.loads((root / "saved.json").read_text())
    assert [row["id"] for row in read(root / "trips", since=saved["before_replay"])] == [9]
    batches = headrace.read_shards(root / "trips", features=["id"], shuffle=True, batch_size=4)
    batches.load_state_dict(saved["state"])
    assert [int(id) for batch in batches for id in batch["id"]] == saved["rest_of_epoch"]


@both_formats
def test_it_can_be_changed_further(root):
    assert command("erase", root / "trips", root / "tipped", "--by", "id", "--value", "9").code == 0
    assert [row["id"] for row in read(root / "tipped")] == [
        row["id"] for row in trips.kept(trips.STORED) if row["id"] != 9
    ]
    assert command("verify", root / "trips").code == 0


def test_it_has_a_rewind():
    assert Dataset(trips.FOLDER / "parquet" / "tips").partitions[0].rewinds == ((10, 9),)


def test_a_run_with_its_config_carries_on(root, broker, monkeypatch):
    monkeypatch.setenv("HEADRACE_KAFKA__BOOTSTRAP_SERVERS", broker.address)
    config = load_config(root / "headrace.yaml")
    for name, partitions in {"trips": 2, "tips": 1}.items():
        broker.create_topic(name, partitions)
        with Cluster(config.kafka) as cluster:
            move_to_topic(root / name, cluster.topic(name).id)
    trips.send(broker, range(trips.STORED + 10))

    assert Service(config, until_end=True).run()

    assert_holds(root, trips.STORED + 10)
