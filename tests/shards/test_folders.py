"""Day and hour folders, and what many open shards cost."""

import os
import tracemalloc
from datetime import UTC, datetime

import numpy as np
import pytest

from headrace.features.batch import Layout
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.shards.dataset import Dataset
from headrace.shards.tfrecord import writer as tfrecord_writer
from headrace.shards.writer import pending as pending_module
from headrace.shards.writer.pending import ASSURED_PERIODS, MAX_PERIODS
from tests.shards.writing import (
    FACTS,
    HALVES,
    HOUR_MS,
    ID,
    NOON_MS,
    SPEED,
    TOPIC,
    add,
    decoded,
    fill,
    globbed_ids,
    ids_in,
    pinned_writer,
    write,
)

pytestmark = pytest.mark.usefixtures("no_fsync")

NULL = "__HIVE_DEFAULT_PARTITION__"
MIDNIGHT_MS = NOON_MS + 12 * HOUR_MS


def ids_by_folder(tmp_path):
    data = tmp_path / TOPIC / "data"
    return {str(path.parent.relative_to(data)): ids_in(path, path.read_bytes()) for path in data.rglob("*.*")}


def hourly(count, **options):
    return decoded(range(count), timestamps=NOON_MS + HOUR_MS * np.arange(count), **options)


def test_one_entry_commits_every_folder_late_messages_included(tmp_path):
    timestamps = [MIDNIGHT_MS - 1, MIDNIGHT_MS, NOON_MS - 365 * 24 * HOUR_MS, MIDNIGHT_MS - HOUR_MS]
    (entry,) = write(pinned_writer(tmp_path, folders="hour"), decoded(range(4), timestamps=timestamps))
    assert ids_by_folder(tmp_path) == {
        "date=2025-01-01/hour=12": [2],
        "date=2026-01-01/hour=23": [0, 3],
        "date=2026-01-02/hour=00": [1],
    }
    assert len(entry.shards) == 3


@pytest.mark.parametrize(
    ("folders", "known", "unknown"),
    [
        ("day", "date=2026-01-01", f"date={NULL}"),
        ("hour", "date=2026-01-01/hour=12", f"date={NULL}/hour={NULL}"),
    ],
)
def test_missing_and_absurd_timestamps_share_one_folder(folders, known, unknown, tmp_path):
    timestamps = [NOON_MS, -1, 0, NOON_MS // 1000, NOON_MS * 1000, 2**63 - 1, -(2**63)]
    (entry,) = write(pinned_writer(tmp_path, folders=folders), decoded(range(7), timestamps=timestamps))
    assert ids_by_folder(tmp_path) == {known: [0], unknown: [1, 2, 3, 4, 5, 6]}
    assert {shard.max_timestamp_ms for shard in entry.shards} == {NOON_MS, None}


def test_the_split_is_above_the_date(tmp_path):
    write(pinned_writer(tmp_path, folders="day", splits=HALVES), decoded(range(20)))
    assert ids_by_folder(tmp_path).keys() == {"a/date=2026-01-01", "b/date=2026-01-01"}


def test_a_reader_takes_the_shards_that_overlap_a_time_range(tmp_path):
    write(pinned_writer(tmp_path, folders="hour"), hourly(4), decoded([4], timestamps=[-1]))
    dataset = Dataset(tmp_path / TOPIC)

    def hours(start, end):
        return [shard.path.split("/")[2] for shard in dataset.shards(between=(start, end))]

    assert hours(datetime(2026, 1, 1, 13), datetime(2026, 1, 1, 15, tzinfo=UTC)) == ["hour=13", "hour=14"]
    assert hours(None, datetime(2026, 1, 1, 13)) == ["hour=12"]
    assert len(hours(None, None)) == 4


def test_a_range_closes_early_before_it_has_too_many_periods(tmp_path):
    count = 2 * MAX_PERIODS + 7
    entries = write(pinned_writer(tmp_path, folders="hour"), hourly(count, bad={MAX_PERIODS + 1}))
    assert [len(entry.shards) for entry in entries] == [MAX_PERIODS, MAX_PERIODS, 6]
    assert [entry.dead_letters is not None for entry in entries] == [False, True, False]
    assert globbed_ids(tmp_path) == [each for each in range(count) if each != MAX_PERIODS + 1]


def open_ranges(writer, partitions, batch):
    """Fill one range of each partition, as far as it will go."""
    ranges = [writer.begin(writer.log(partition).recover(FACTS)) for partition in range(partitions)]
    for pending in ranges:
        done = 0
        while done < len(batch.messages) and not pending.is_full:
            done = add(pending, batch, done)
    return ranges


def traced_bytes(make):
    tracemalloc.start()
    try:
        made = make()
        # pathlib interns names, and now and then that regrows the whole process's table by megabytes.
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/pathlib*")])
        return made, sum(each.size for each in held.traces)
    finally:
        tracemalloc.stop()


def test_a_wide_schemas_open_shards_share_a_budget(tmp_path, monkeypatch):
    budget = 8 * 2**20
    monkeypatch.setattr(pending_module, "OPEN_SHARDS_BYTES", budget)
    wide = FeatureSet([ID, SPEED, *(Feature(f"f{n}", f"f{n}", DType.FLOAT32) for n in range(400))])
    writer, batch = pinned_writer(tmp_path, folders="hour"), hourly(50, layout=Layout(wide))
    writer.warm_up(batch)

    ranges, held = traced_bytes(lambda: open_ranges(writer, 6, batch))
    assert (len(ranges[0].shards), len(ranges[-1].shards)) == (50, ASSURED_PERIODS)
    assert budget / 2 < held < budget * 1.25

    for pending in ranges:
        pending.discard()
    del ranges, pending
    assert len(open_ranges(writer, 1, batch)[0].shards) == 50, "the budget was not given back"


def test_open_shards_hold_no_descriptor_and_no_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord_writer, "MAX_COMPRESSORS", 1)
    writer = pinned_writer(tmp_path, splits=HALVES, output={"compression": "gzip"})
    batch = decoded(range(4000))
    fill(writer.begin(writer.log(0).recover(FACTS)), batch).discard()
    descriptors = len(os.listdir("/dev/fd"))  # noqa: PTH208

    ranges, held = traced_bytes(lambda: open_ranges(writer, 200, batch))
    assert sum(pending.records for pending in ranges) == 200 * 4000
    assert len(os.listdir("/dev/fd")) <= descriptors  # noqa: PTH208
    assert held / len(ranges) < 16_000
