"""The sample is bounded and repeatable, and stands for the whole dataset."""

import numpy as np
import pytest

from headrace.drift import sample as sampling
from headrace.drift.profile import profile_features
from headrace.drift.sample import draw_sample
from headrace.shards.dataset import Dataset
from headrace.shards.parquet import writer as parquet
from headrace.shards.reader import DatasetReader
from headrace.shards.tfrecord import decoder
from tests.drift.tables import store
from tests.shards.writing import NOON_MS, both_formats


def numbered(*sizes):
    """Tables whose rows are numbered from 0, with a number that has nothing to do with that."""
    rng = np.random.default_rng(0)
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [{"row": rows, "random": rng.random(len(rows))} for rows in parts]


def sample_of(path, start_ms=None):
    dataset = Dataset(path)
    return draw_sample(dataset, dataset.shards(), start_ms)


def distance_from_even(rows, total):
    return np.abs(np.sort(rows) / total - np.arange(len(rows)) / len(rows)).max()


@pytest.fixture
def limits(monkeypatch):
    """Small limits make a small dataset a large one."""
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 8000)
    monkeypatch.setattr(decoder, "_BLOCK_BYTES", 8000)
    return lambda **values: [monkeypatch.setattr(sampling, *each) for each in values.items()]


@pytest.fixture
def opened(monkeypatch):
    shards, read = [], DatasetReader.read
    monkeypatch.setattr(DatasetReader, "read", lambda *given: shards.append(given[1]) or read(*given))
    return shards


@both_formats
def test_a_small_dataset_is_taken_whole_and_in_order(tmp_path, file_format):
    sample = sample_of(store(tmp_path, *numbered(5, 1, 300), file_format=file_format))
    assert (sample.batch.cells("row").tolist(), sample.share_read) == (list(range(306)), 1)


@both_formats
def test_rows_come_from_all_parts_of_large_shards(tmp_path, file_format, limits):
    path = store(tmp_path, *numbered(20_000, 20_000), file_format=file_format)
    size = sum(each.size for each in Dataset(path).shards())
    limits(MAX_ROWS=2000, BLOCK_BYTES=size // 400, MAX_READ_BYTES=size // 10)
    sample = sample_of(path)
    rows = sample.batch.cells("row")
    assert len(set(rows)) == 2000 and sample.share_read == pytest.approx(0.1, abs=0.01)
    assert distance_from_even(rows, 40_000) < 0.05

    # Forty blocks say less about a feature that follows the log than about one that does not.
    profiles = profile_features(Dataset(path).schema, sample)
    assert profiles["row"].numbers.size < 500 and profiles["random"].numbers.size > 1200

    limits(_THREADS=1)
    assert sample_of(path).batch.cells("row").tolist() == rows.tolist()


def test_one_large_shard_keeps_its_share_among_many_tiny_ones(tmp_path, limits, opened):
    path = store(tmp_path, *numbered(1000, *[5] * 200))
    limits(MAX_BLOCKS=50, _MEAN_SHARDS_PER_BLOCK=2)
    rows = sample_of(path).batch.cells("row")
    assert len(opened) <= 50 and distance_from_even(rows, 2000) < 0.06


def test_the_scan_of_tfrecord_shards_is_bounded(tmp_path, limits, opened):
    path = store(tmp_path, *numbered(*[200] * 40))
    size = Dataset(path).shards()[0].size
    limits(BLOCK_BYTES=size // 10, MAX_SCANNED_BYTES=10 * size)
    assert distance_from_even(sample_of(path).batch.cells("row"), 8000) < 0.1
    assert len(opened) <= 20


@both_formats
def test_large_rows_make_a_smaller_sample_even_if_they_compress(tmp_path, file_format, limits):
    table = {"row": np.arange(200), "image": np.full(200, b"x" * 10_000)}
    compression = {"tfrecord": "gzip", "parquet": "zstd"}[file_format]
    path = store(tmp_path, table, file_format=file_format, output={"compression": compression})
    limits(MAX_SAMPLE_BYTES=500_000)
    sample = sample_of(path)
    assert 30 <= len(sample.batch) <= 50 and len(sample.batch.heap) <= 500_000
    assert distance_from_even(sample.batch.cells("row"), 200) < 0.25


def test_a_start_time_cuts_a_shard_with_no_stored_times_in_proportion(tmp_path):
    sample = sample_of(store(tmp_path, *numbered(100, 100, 100)), NOON_MS + 170)
    assert (sample.batch.cells("row").tolist(), sample.estimated_shards) == (list(range(170, 300)), 1)


def test_a_damaged_or_missing_shard_is_reported_and_the_rest_is_sampled(tmp_path):
    path = store(tmp_path, *numbered(10, 10, 10))
    first, second, _ = sorted(path.glob("data/*"))
    first.write_bytes(b"")
    second.unlink()
    sample = sample_of(path)
    assert sample.batch.cells("row").tolist() == list(range(20, 30))
    assert [type(each).__name__ for each in sample.errors] == ["DamagedFile", "ShardRemoved"]
