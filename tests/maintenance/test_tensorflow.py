import shutil

import pytest
import tensorflow as tf

import headrace
from headrace.frameworks.tensorflow import shard_files
from tests.maintenance.orders import both_formats, every_kind, ids_of


def dataset(orders, **options):
    return headrace.shard_dataset(orders.location, features=["id"], **{"batch_size": 4} | options)


@every_kind
def test_compaction_changes_no_order(orders, monkeypatch):
    monkeypatch.setattr(shard_files, "_CHUNK_RECORDS", 3)
    monkeypatch.setattr(shard_files, "_SMALL_BYTES", 150)
    orders.write_many(6, 7)
    orders.write_many(3, 1, first=100)
    choices = [{}, {"shuffle": True, "seed": 5}, {"shard": (1, 2)}]
    before = [ids_of(dataset(orders, **each)) for each in choices]
    orders.compact()
    assert [ids_of(dataset(orders, **each)) for each in choices] == before


def test_once_a_dataset_has_changed_a_pass_and_a_checkpoint_follow_further_moves(orders, tmp_path):
    orders.write_many(2, 10)
    orders.compact()
    orders.write_many(4, 10, first=20)
    snapshot = orders.snapshot()
    whole, unread = ids_of(dataset(orders)), dataset(orders)
    batches = iter(dataset(orders, snapshot=snapshot))
    first = ids_of([next(batches), next(batches)])
    saved = tf.train.Checkpoint(batches=batches).save(tmp_path / "saved")

    orders.compact()
    shutil.rmtree(orders.path / "_retired")

    restored = iter(dataset(orders, snapshot=snapshot))
    tf.train.Checkpoint(batches=restored).restore(saved)
    assert first + ids_of(restored) == ids_of(unread) == whole


@both_formats
def test_a_checkpoint_from_before_a_removal_fails_and_gives_no_other_rows(orders, tmp_path):
    orders.write_many(8, 2000)
    for erased in (["0", "1"], ["10"]):
        batches = iter(dataset(orders, batch_size=20))
        next(batches)
        saved = tf.train.Checkpoint(batches=batches).save(tmp_path / "saved")
        expected, given = ids_of(batches), []
        orders.erase(*erased, by="id")
        restored = iter(dataset(orders, batch_size=20))
        with pytest.raises(tf.errors.OpError):
            tf.train.Checkpoint(batches=restored).restore(saved)
            for batch in restored:
                given += ids_of([batch])
        assert given == expected[: len(given)]
