"""Datasets of Parquet shards: what other tools see, what may change, and the writer's memory."""

import json
from contextlib import suppress
from functools import reduce

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.config import OutputConfig
from headrace.errors import ConfigError, Conflict, Outage
from headrace.shards.dataset import Dataset
from headrace.shards.parquet import writer as parquet
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from headrace.shards.writer.files import StagedFile
from tests.cli.desk import headrace as command
from tests.shards.writing import FACTS, HALVES, HOUR_MS, NOON_MS, TOPIC, decoded, fill, pinned_writer, write
from tests.training.trips import Trips, array, record

pytestmark = pytest.mark.usefixtures("no_fsync")

PARQUET = {"format": "parquet"}


def ids_in(path):
    return pq.read_table(path, columns=["id"])["id"].to_pylist()


@pytest.mark.parametrize(("setting", "codec"), [(None, "SNAPPY"), ("zstd", "ZSTD"), ("none", "UNCOMPRESSED")])
def test_compression(tmp_path, setting, codec):
    output = PARQUET | ({"compression": setting} if setting else {})
    write(pinned_writer(tmp_path, output=output), decoded(range(5)))
    (shard,) = tmp_path.glob("*/data/*.parquet")
    assert pq.read_metadata(shard).row_group(0).column(0).compression == codec
    assert ids_in(shard) == list(range(5))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (PARQUET | {"compression": "gzip"}, "parquet shards take snappy, zstd or none, not 'gzip'"),
        ({"compression": "zstd"}, "tfrecord shards take none, gzip or zlib, not 'zstd'"),
    ],
)
def test_a_compression_of_the_other_format_is_refused(output, message):
    with pytest.raises(ValueError, match=message):
        OutputConfig(path="out", **output)


def test_splits_folders_and_statistics_are_those_of_tfrecord(tmp_path):
    times = [NOON_MS + offset * HOUR_MS // 10 for offset in range(40)]
    for name in ("tfrecord", "parquet"):
        writer = pinned_writer(tmp_path / name, output={"format": name}, splits=HALVES, folders="hour")
        write(writer, decoded(range(40), timestamps=times, bad={3}))
    theirs, ours = tmp_path / "tfrecord" / TOPIC, tmp_path / "parquet" / TOPIC
    shards = Dataset(ours).shards()
    assert [(each.path, each.count) for each in shards] == [
        (each.path.replace("tfrecord", "parquet"), each.count) for each in Dataset(theirs).shards()
    ]
    assert repr(headrace.statistics(ours, split="a")) == repr(headrace.statistics(theirs, split="a"))
    (batch,) = headrace.read_shards(theirs, split="a")
    found = duckdb.sql(f"select id, hour::int from '{ours}/data/a/**/*.parquet' order by id").fetchall()
    assert found == [(id, 12 + id // 10) for id in batch["id"].tolist()]


def test_a_glob_across_features_versions(broker, topic, tmp_path):
    trips, first = Trips(broker, topic, tmp_path, file_format="parquet"), record("Trip", id="long")
    at = {"type": "long", "logicalType": "timestamp-millis"}
    added = record("Trip", at=["null", at], tags=["null", array("string")], id="long", grade="int")
    for field, default in zip(added["fields"], [None, None, 0, 3], strict=True):
        field["default"] = default
    for id, schema in enumerate([first, added]):
        trips.use_schema(schema, framing="container", features=None)
        trips.send_values([trips.container([{"id": id, "at": NOON_MS, "tags": ["a"], "grade": 5}])])
        trips.ingest()
    files = sorted(trips.path.glob("data/*.parquet"))
    schema = pa.unify_schemas(list(map(pq.read_schema, files)))
    by_pyarrow = pq.read_table(files, schema=schema)
    by_duckdb = pa.table(duckdb.read_parquet(f"{trips.path}/data/*.parquet", union_by_name=True))
    ours = trips.batches().to_arrow().read_all().select(schema.names)
    assert by_duckdb.cast(schema) == by_pyarrow
    assert pa.types.is_timestamp(by_duckdb["at"].type)
    assert by_pyarrow.drop_columns("grade") == ours.drop_columns("grade")
    assert by_pyarrow["tags"].to_pylist() == [None, ["a"]]
    assert (by_pyarrow["grade"].to_pylist(), ours["grade"].to_pylist()) == ([None, 5], [3, 5])

    added["fields"][0]["type"] = ["null", at | {"logicalType": "timestamp-micros"}]
    trips.use_schema(added)
    trips.send_values([trips.container([{"id": 2, "at": NOON_MS * 1000, "tags": None, "grade": 5}])])
    trips.ingest()
    times = trips.batches().to_arrow().read_all()["at"].cast(pa.int64())
    assert times.to_pylist() == [None, NOON_MS, NOON_MS]

    added["fields"][3]["type"], added["fields"][3]["default"] = "boolean", True
    trips.use_schema(added)
    with pytest.raises(ConfigError, match="'grade' is int64 in the dataset and would become boolean"):
        trips.ingest()


@pytest.mark.parametrize(("old", "new"), [("tfrecord", "parquet"), ("parquet", "tfrecord")])
def test_the_format_can_change_only_while_the_dataset_is_new(tmp_path, old, new):
    write(pinned_writer(tmp_path, output={"format": new}))
    write(pinned_writer(tmp_path, output={"format": old}), decoded(range(3)))
    with pytest.raises(ConfigError, match=rf'output.format is "{old}" in .* cannot become "{new}". Restore'):
        pinned_writer(tmp_path, output={"format": new})
    assert next(iter(headrace.read_shards(tmp_path / TOPIC)))["id"].tolist() == [0, 1, 2]
    version = json.loads(max(tmp_path.glob("*/_features/*")).read_text())
    assert version["format"] == {"tfrecord": 1, "parquet": 2}[old]


def test_inspect_and_verify(tmp_path):
    write(pinned_writer(tmp_path, output=PARQUET), decoded(range(5)))
    root = tmp_path / TOPIC
    report = json.loads(command("inspect", root, "--json").out)
    assert (report["file_format"], report["compression"], report["records"]) == ("parquet", "snappy", 5)
    assert report["samples"] == [{"id": id, "speed": id / 2} for id in range(3)]
    assert "parquet, snappy" in command("inspect", root).out
    assert "5 records in 1 shard" in command("verify", root).out

    (shard,) = root.glob("data/*")
    whole = shard.read_bytes()
    for damaged in (whole[:30] + b"!" + whole[31:], whole[:-1], b""):
        shard.write_bytes(damaged)
        (problem,) = verify(LocalStore(root)).problems
        assert problem.startswith(f"data/{shard.name} is damaged")
        assert "Run `headrace verify`" in command("inspect", root).out


def test_shards_come_close_to_the_size_that_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 20_000)
    writer = pinned_writer(tmp_path, output=PARQUET | {"roll": {"size": 100_000}})
    *entries, _ = write(writer, decoded(range(50_000)))
    assert len(entries) > 2
    assert all(90_000 < entry.shards[0].size < 115_000 for entry in entries)


@pytest.fixture
def crowded(tmp_path, monkeypatch):
    """(the logs of 30 partitions, their ranges, which hold 5 times as much as they may keep in memory)."""
    monkeypatch.setattr(parquet, "HELD_ROWS_BYTES", 200_000)
    writer = pinned_writer(tmp_path, output=PARQUET)
    logs = [writer.log(partition) for partition in range(30)]
    ranges = [writer.begin(log.recover(FACTS)) for log in logs]
    before = pa.total_allocated_bytes()
    for first in range(0, 3000, 500):
        for partition, pending in enumerate(ranges):
            fill(pending, decoded(range(first, first + 500), partition=partition))
            assert pa.total_allocated_bytes() - before <= parquet.HELD_ROWS_BYTES
    return logs, ranges


def test_rows_past_the_memory_wait_in_files_and_row_groups_stay_whole(crowded, tmp_path):
    logs, (discarded, *ranges) = crowded
    discarded.discard()
    for log, pending in zip(logs[1:], ranges, strict=True):
        pending.roll()
        (shard,) = log.commit(pending).shards
        assert ids_in(tmp_path / TOPIC / shard.path) == list(range(3000))
        assert pq.read_metadata(tmp_path / TOPIC / shard.path).num_row_groups == 1
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_range_whose_waiting_rows_are_gone_is_not_committed(crowded, tmp_path, damage):
    damage(*tmp_path.glob("*/_staging/00000/*"))
    with pytest.raises(Conflict, match="while it was being written"):
        crowded[1][0].roll()


def test_a_full_disk_fails_the_ranges_that_lost_rows_and_no_others(crowded, tmp_path, monkeypatch):
    def fail(*_):
        raise Outage("store", "No space left on device")

    _, (first, *others) = crowded
    with monkeypatch.context() as full:
        full.setattr(StagedFile, "append", fail)
        fill(first, decoded(range(3000, 13_000)))
    first.roll()
    rolled = 0
    for pending in others:
        with suppress(Outage):
            pending.roll()
            assert ids_in(tmp_path / TOPIC / pending.files[0].path) == list(range(3000))
            rolled += 1
    assert 0 < rolled < len(others)


def test_shards_end_early_once_their_footers_fill_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1000)
    monkeypatch.setattr(parquet, "FOOTERS_BYTES", 10_000)
    writer = pinned_writer(tmp_path, output=PARQUET)
    pending = writer.begin(writer.log(0).recover(FACTS))
    is_full = [fill(pending, decoded(range(n, n + 100))).is_full for n in range(0, 600, 100)]
    assert is_full == [False] * 4 + [True] * 2
    assert not fill(pending.roll(), decoded(range(600, 700))).is_full


def test_arrays_too_deep_for_parquet_are_refused_by_name(broker, topic, tmp_path):
    deep = reduce(lambda items, _: array(items), range(49), "int")
    trips = Trips(broker, topic, tmp_path)
    trips.use_schema(record("R", allowed=deep, deeper=array(deep)), features={})
    trips.send([0], lambda _: {"allowed": [[]], "deeper": []})
    with pytest.raises(ConfigError, match="'deeper' is inside 50 arrays"):
        trips.ingest(**PARQUET)
    trips.settings["features"] = {"exclude": ["deeper"]}
    assert pq.read_table(trips.ingest(**PARQUET).path / "data").to_pylist() == [{"allowed": [[]]}]


def test_a_schema_with_no_features_is_refused_with_a_remedy_that_works(broker, topic, tmp_path):
    trips = Trips(broker, topic, tmp_path)
    trips.use_schema(record("R", nothing="null"), features={})
    trips.send([0], lambda _: {"nothing": None})
    with pytest.raises(ConfigError, match=r"Parquet needs a column.*metadata: \[timestamp\]"):
        trips.ingest(**PARQUET)
    trips.settings["features"] = {"metadata": ["timestamp"]}
    assert pq.read_table(trips.ingest(**PARQUET).path / "data").shape == (1, 1)
