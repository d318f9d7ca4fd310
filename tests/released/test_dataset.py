"""Every release must open, verify, read and add to the dataset in format-1/."""

import shutil

import numpy as np
import pytest

import headrace
from headrace.config import load_config
from headrace.ingest.service import Service
from headrace.kafka.cluster import Cluster
from headrace.shards.dataset import Dataset
from headrace.shards.log.partition import PartitionLog
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from tests.released import rides

EVAL_DRIVERS = {"driver-0", "driver-1", "driver-2"}


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(rides.FOLDER, tmp_path / "copy") / rides.TOPIC


def read(root, **options):
    found = []
    for batch in headrace.shard_dataset(root, **options):
        columns = {
            name: each.to_list() if name == "legs" else each.numpy().tolist() for name, each in batch.items()
        }
        for values in zip(*columns.values(), strict=True):
            row = dict(zip(columns, values, strict=True))
            fare = row["fare"] if row.pop("fare-present") else None
            found.append(row | {"driver": row["driver"].decode(), "fare": fare})
    return sorted(found, key=lambda row: row["id"])


def assert_holds(root, count):
    for split in ("train", "eval"):
        expected = [
            each for each in rides.good(count) if (each["driver"] in EVAL_DRIVERS) == (split == "eval")
        ]
        assert read(root, split=split) == expected
        fares = np.array([each["fare"] for each in expected if each["fare"] is not None])
        fare = headrace.statistics(root, split=split)["fare"]
        assert (fare.count, fare.nulls) == (len(fares), len(expected) - len(fares))
        assert (fare.mean, fare.variance) == pytest.approx((fares.mean(), fares.var()))
        assert fare.histogram.counts == tuple(np.histogram(fares, fare.histogram.edges)[0])
        places = [each["place"] for each in expected]
        means = headrace.statistics(root, split=split)["place"].element_mean
        assert means == pytest.approx(np.mean(places, axis=0))
    report = verify(LocalStore(root))
    assert (report.problems, report.expired, report.records) == ([], 0, len(rides.good(count)))


def test_it_opens(root):
    dataset = Dataset(root)
    assert (dataset.compression, dataset.folders, list(dataset.versions)) == ("gzip", "day", [0, 1])
    assert [each.next_offset for each in dataset.partitions.values()] == [15, 15]
    assert dataset.partitions[0].skipped == {"tombstones": 1}
    assert PartitionLog(LocalStore(root), 0).summary(range(32)).records == 13
    (letter,) = dataset.dead_letters(*dataset.dead_letter_files())
    assert (letter.offset, letter.reason, letter.key, letter.value) == (2, "truncated", b"5", b"\x02")


def test_it_reads_and_verifies(root):
    assert_holds(root, rides.STORED)


def test_it_reads_by_time(root):
    second_day = read(root, between=("2026-01-02T00:00:00Z", None))
    assert [row["id"] for row in second_day] == list(range(24, rides.STORED))


def test_a_run_with_its_config_carries_on(root, broker, monkeypatch):
    broker.create_topic(rides.TOPIC, rides.PARTITIONS)
    rides.send(broker, range(rides.STORED + 20))
    monkeypatch.setenv("HEADRACE_KAFKA__BOOTSTRAP_SERVERS", broker.address)
    config = load_config(root.with_name("headrace.yaml"))
    with Cluster(config.kafka) as cluster:
        move_to_topic(root, cluster.topic(rides.TOPIC).id)

    assert Service(config, until_end=True).run()

    assert_holds(root, rides.STORED + 20)


def move_to_topic(root, topic_id):
    """A new broker gives the topic a new id, which a writer would rightly refuse."""
    old_id = PartitionLog(LocalStore(root), 0).entry(0).topic_id
    for entry in root.glob("_log/*/*.json"):
        entry.write_text(entry.read_text().replace(old_id, topic_id))
