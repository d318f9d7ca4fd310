import json
import pickle

import numpy as np
import pytest

import headrace
from headrace.errors import DamagedFile
from headrace.maintenance import compact, pending
from headrace.shards.parquet import writer as parquet_writer
from headrace.shards.tfrecord.decoder import TFRecordReader
from tests.maintenance.orders import DAY_MS, both_formats, every_kind, ids_of

HALVES = {"by": "id", "fractions": {"a": 0.5, "b": 0.5}}


def all_that_readers_see(orders, early):
    day_ago = f"{np.datetime64(orders.now_ms - DAY_MS + 1, 'ms')}Z"
    return [
        orders.rows(),
        orders.rows(shuffle=True, seed=3, batch_size=7),
        orders.ids(split="a", shard=(1, 3), batch_size=2),
        orders.ids(snapshot=early),
        orders.ids(since=early),
        orders.ids(between=(day_ago, None)),
        repr(headrace.statistics(orders.location, since=early)),
    ]


@every_kind
def test_it_merges_within_each_split_and_folder_and_readers_see_no_difference(orders, monkeypatch):
    monkeypatch.setattr(parquet_writer, "PIECES_GROUP_BYTES", 1000)
    orders.topic |= {"splits": HALVES, "folders": "day", "time": "at"}
    ids = orders.write_many(8, 10, days_old=1)
    early = orders.snapshot()
    ids += orders.write_many(8, 10, first=80)
    before, snapshot, folders = all_that_readers_see(orders, early), orders.snapshot(), folders_of(orders)

    result = orders.compact()

    assert (result.merged_files, result.new_files, result.records, result.files_now) == (32, 4, 160, 4)
    assert (len(orders.files()), folders_of(orders)) == (4, folders)
    assert all_that_readers_see(orders, early) == before
    assert orders.snapshot() == snapshot
    orders.assert_sound(ids)
    if "format" not in orders.output:
        assert orders.tensorflow_ids() == ids
    assert orders.compact().new_files == 0


def folders_of(orders):
    return {path.rpartition("/")[0] for path in orders.files()}


@both_formats
def test_a_saved_state_and_a_pass_that_is_under_way_go_on_with_the_same_rows(orders):
    orders.write_many(40)
    options = {"features": ["id"], "shuffle": True, "seed": 1, "batch_size": 8}
    whole, batches, unread = (
        ids_of(orders.reader(**options)),
        orders.reader(**options),
        orders.reader(**options),
    )
    loop = iter(batches)
    first = ids_of([next(loop), next(loop)])
    state = json.loads(json.dumps(batches.state_dict()))

    orders.compact()
    orders.clock.advance(2 * DAY_MS / 1000)
    orders.compact()

    assert orders.files("_retired") == []
    restored = orders.reader(**options)
    restored.load_state_dict(state)
    assert first + ids_of(loop) == first + ids_of(restored) == whole
    assert ids_of(pickle.loads(pickle.dumps(unread))) == whole


def test_retired_files_wait_for_a_day(orders):
    orders.write_many(4)
    old = orders.files()
    orders.compact()
    orders.clock.advance(23 * 3600)
    orders.compact()
    assert orders.files("_retired") == [f"_retired/{path}" for path in old]
    orders.clock.advance(3600)
    orders.compact()
    assert orders.files("_retired") == []


def test_files_grow_towards_the_size_and_full_ones_are_left(orders, monkeypatch):
    monkeypatch.setattr(pending, "_FILES_PER_CHANGE", 20)
    orders.write(range(1000, 1100))
    (large,), ids = orders.files(), [*range(1000, 1100), *orders.write_many(60, 2)]
    size = (orders.path / large).stat().st_size // 3

    orders.compact(size)

    merged = [(orders.path / path).stat().st_size for path in orders.files() if path != large]
    assert large in orders.files()
    assert max(merged) <= size
    assert sum(each <= size / 2 for each in merged) <= 1 < orders.dataset().change
    orders.assert_sound(ids)


@both_formats
def test_a_row_is_rewritten_only_a_few_times_even_if_it_runs_after_every_commit(orders):
    most_files = 0
    for number in range(120):
        orders.write([number])
        most_files = max(most_files, orders.compact(size=24_000).files_now)
    assert max(shard.piece.rewrites for shard in orders.dataset().shards() if shard.piece) <= 4
    assert most_files <= 2 * compact.GROWTH
    orders.assert_sound(range(120))


@pytest.mark.parametrize("output", [{}, {"compression": "zlib"}])
def test_tfrecord_shards_are_not_decoded(orders, monkeypatch):
    orders.write_many(3)
    monkeypatch.setattr(TFRecordReader, "read", lambda *_: pytest.fail("decoded"))
    assert orders.compact().new_files == 1


@both_formats
def test_shards_of_older_features_still_read_as_the_newest(orders):
    orders.write_many(2)
    orders.topic["features"] = orders.topic["features"] | {"exclude": ["price"]}
    orders.restart()
    orders.write_many(2, first=10)
    before = orders.rows()
    assert orders.compact().files_now == (2 if "format" in orders.output else 1)
    assert orders.rows() == before


@both_formats
def test_a_damaged_shard_is_named_and_left_and_the_others_are_merged(orders):
    orders.write_many(5)
    damaged, expired = orders.files()[1], orders.files()[0]
    data = bytearray((orders.path / damaged).read_bytes())
    data[30] ^= 1
    (orders.path / damaged).write_bytes(data)
    (orders.path / expired).unlink()

    assert orders.compact().merged_files == 3

    assert list(orders.problems) == [damaged]
    assert (orders.path / damaged).read_bytes() == data


@every_kind
def test_damage_to_a_merged_file_is_noticed(orders):
    orders.write_many(5)
    orders.compact()
    (path,) = orders.path.glob("data/*")
    whole = path.read_bytes()
    for data in (whole[:-20], whole[:40] + bytes([whole[40] ^ 0x10]) + whole[41:]):
        path.write_bytes(data)
        with pytest.raises(DamagedFile, match=path.name):
            orders.rows()
