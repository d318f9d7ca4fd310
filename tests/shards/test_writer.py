"""Ranges, their files and their entries."""

import base64
import itertools
import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from headrace.chunked.state import ChunkState, Opening
from headrace.errors import Conflict, HeadraceError, Outage
from headrace.shards.dataset import Dataset
from headrace.shards.stores.local import LocalStore
from headrace.shards.tfrecord import writer as tfrecord_writer
from headrace.shards.tfrecord.compression import TENSORFLOW_NAMES
from tests.shards.faults import Stepped
from tests.shards.writing import (
    FACTS,
    HALVES,
    NOON_MS,
    TOPIC,
    decoded,
    fill,
    globbed_ids,
    ids_in,
    pinned_writer,
    write,
)


@pytest.mark.parametrize("compressors", [128, 1])
@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
def test_tensorflow_reads_every_compression(compression, compressors, tmp_path, monkeypatch):
    """With one compressor between two splits, each stream loses it in every batch."""
    import tensorflow as tf

    monkeypatch.setattr(tfrecord_writer, "MAX_COMPRESSORS", compressors)
    writer = pinned_writer(tmp_path, output={"compression": compression}, splits=HALVES)
    pending = writer.begin(writer.log(0).recover(FACTS))
    for start in range(0, 20_000, 4000):
        fill(pending, decoded(range(start, start + 4000)))
    pending.roll()
    writer.log(0).commit(pending)

    files = tf.io.gfile.glob(f"{tmp_path}/{TOPIC}/data/*/*")
    assert len(files) == 2
    (records,) = tf.data.TFRecordDataset(files, TENSORFLOW_NAMES[compression]).batch(30_000)
    spec = {"id": tf.io.FixedLenFeature([], tf.int64), "speed": tf.io.FixedLenFeature([], tf.float32)}
    rows = tf.io.parse_example(records, spec)
    assert sorted(rows["id"].numpy()) == globbed_ids(tmp_path) == list(range(20_000))
    np.testing.assert_array_equal(rows["speed"], rows["id"].numpy() / 2)


def test_a_stream_that_fails_on_losing_its_compressor_is_the_one_that_raises(monkeypatch):
    monkeypatch.setattr(tfrecord_writer, "MAX_COMPRESSORS", 1)
    failures = []

    def store_unless_full(_):
        if failures:
            raise failures.pop()

    compressors = tfrecord_writer.Compressors()
    unlucky, other = (tfrecord_writer.Deflater(compressors, True, store_unless_full) for _ in range(2))
    unlucky.write(b"held back")
    failures.append(Outage("store", "full"))
    other.write(b"fine")
    other.finish()
    with pytest.raises(Outage, match="full"):
        unlucky.finish()


def test_a_range_rolls_at_its_count_but_never_inside_a_message(tmp_path):
    writer = pinned_writer(tmp_path, output={"roll": {"records": 10}})
    entries = write(writer, decoded(range(25)))
    assert [entry.records for entry in entries] == [10, 10, 5]
    entries = write(writer, decoded(range(25, 31), rows_each=4))
    assert [(entry.next_offset, entry.records) for entry in entries] == [(28, 12), (31, 12)]


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_range_rolls_near_its_size(compression, tmp_path):
    size = 2**19
    writer = pinned_writer(tmp_path, output={"roll": {"size": size}, "compression": compression})
    *full, _ = write(writer, decoded(range(100_000)))
    assert full
    assert all(size <= entry.shards[0].size <= 1.3 * size for entry in full)


def test_an_entry_covers_gaps_in_the_offsets_and_trailing_markers(tmp_path):
    writer = pinned_writer(tmp_path)
    pending = fill(writer.begin(writer.log(0).recover(replace(FACTS, earliest_offset=5))), decoded([7, 90]))
    pending.advance(100)
    pending.roll()
    entry = writer.log(0).commit(pending)
    assert (entry.first_offset, entry.next_offset, entry.records) == (5, 100, 2)
    assert entry.shards[0].schema_ids == ("7",)


def test_a_range_with_no_rows_has_no_shard(tmp_path):
    (entry,) = write(pinned_writer(tmp_path), decoded(range(3), bad={1}, tombstones={0, 2}))
    assert (entry.shards, entry.skipped, entry.next_offset) == ((), {"tombstones": 2}, 3)
    assert json.loads((tmp_path / TOPIC / entry.dead_letters.path).read_text()) == {
        "partition": 0,
        "offset": 1,
        "timestamp": NOON_MS + 1,
        "reason": "truncated",
        "detail": "cut short",
        "key": base64.b64encode(b"key").decode(),
        "value": base64.b64encode(b"\xff1").decode(),
        "headers": [{"name": "h", "value": base64.b64encode(b"1").decode()}],
    }


def test_skipped_messages_are_counted_and_not_kept(tmp_path):
    (entry,) = write(pinned_writer(tmp_path), decoded(range(3), bad={1}), on_error="skip")
    assert (entry.dead_letters, entry.skipped, entry.records) == (None, {"truncated": 1}, 2)


def test_an_entity_stays_in_its_split_across_writers_and_partitions(tmp_path):
    for partition in (0, 1):
        write(pinned_writer(tmp_path, splits=HALVES), decoded(range(500)), partition=partition)
    a, b = (set(globbed_ids(tmp_path / TOPIC / "data" / split)) for split in "ab")
    assert (a & b, a | b) == (set(), set(range(500)))
    assert 200 < len(a) < 300


def test_a_fence_carries_the_open_chunk_groups_on(tmp_path):
    state, writer = ChunkState((Opening("group", 3, 0, 0),)), pinned_writer(tmp_path)
    pending = writer.begin(writer.log(0).recover(FACTS))
    pending.advance(9, state)
    pending.roll()
    writer.log(0).commit(pending)
    fence = pinned_writer(tmp_path).log(0).recover(FACTS)
    assert (fence.next_offset, fence.replay_from, fence.chunk_state) == (9, 3, state)


def test_a_range_from_before_a_recovery_is_refused(tmp_path):
    writer = pinned_writer(tmp_path)
    stale = fill(writer.begin(writer.log(0).recover(FACTS)), decoded(range(3)))
    after_it = fill(stale.roll(), decoded(range(3, 6)))
    after_it.roll()
    writer.log(0).recover(FACTS)  # The fence takes the number of `stale`, so `after_it` has the next.
    with pytest.raises(Conflict):
        writer.log(0).commit(after_it)
    assert globbed_ids(tmp_path) == []


def test_expired_files_do_not_disturb_a_writer(tmp_path):
    write(pinned_writer(tmp_path), decoded(range(5), bad={1}))
    for folder in ("data", "dead-letters"):
        shutil.rmtree(tmp_path / TOPIC / folder)
    (entry,) = write(pinned_writer(tmp_path), decoded(range(5, 8)))
    dataset = Dataset(tmp_path / TOPIC)
    (kept,) = dataset.kept(dataset.shards())
    assert (entry.first_offset, ids_in(kept.path, dataset.open(kept).read())) == (5, [5, 6, 7])


def test_a_recreated_topic_stops_the_writer(tmp_path):
    write(pinned_writer(tmp_path), decoded(range(5)))
    log = pinned_writer(tmp_path).log(0)
    assert log.recover(replace(FACTS, topic_id=None)).topic_id == FACTS.topic_id
    with pytest.raises(HeadraceError, match="deleted and made again"):
        log.recover(replace(FACTS, topic_id="another"))


def test_a_hint_ahead_of_the_log_stops_the_writer(tmp_path):
    (entry,) = write(pinned_writer(tmp_path), decoded(range(5)))
    (tmp_path / TOPIC / "_log/00000/0000000001.json").unlink()
    with pytest.raises(HeadraceError, match="has committed entry 1, which is not in"):
        pinned_writer(tmp_path).log(0).recover(replace(FACTS, hint_metadata=entry.hint))


def test_another_datasets_hint_draws_a_warning_and_is_ignored(tmp_path, caplog):
    (foreign,) = write(pinned_writer(tmp_path / "other"), decoded(range(5)))
    fence = pinned_writer(tmp_path).log(0).recover(replace(FACTS, hint_metadata=foreign.hint))
    assert (fence.seq, fence.next_offset) == (0, 0)
    assert "another dataset" in caplog.text


def test_a_deleted_log_is_not_begun_again_beside_its_shards(tmp_path):
    write(pinned_writer(tmp_path), decoded(range(5)))
    shutil.rmtree(tmp_path / TOPIC / "_log")
    with pytest.raises(HeadraceError, match="_log has been deleted"):
        pinned_writer(tmp_path).log(0).recover(FACTS)


def test_a_dataset_deleted_under_its_writer_stops_it(tmp_path):
    writer = pinned_writer(tmp_path)
    write(writer, decoded(range(5)))
    pending = writer.begin(writer.log(0).recover(FACTS))
    shutil.rmtree(tmp_path / TOPIC)
    fill(pending, decoded(range(5, 9))).roll()
    with pytest.raises(HeadraceError, match="has been deleted"):
        writer.log(0).commit(pending)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_writer_that_keeps_losing_to_another_group_stops(tmp_path):
    ours, theirs = (pinned_writer(tmp_path, group=group).log(0) for group in ("ours", "theirs"))
    for _ in range(3):
        ours.recover(FACTS)
        theirs.recover(FACTS)
    with pytest.raises(HeadraceError, match="group 'theirs' is also writing"):
        ours.recover(FACTS)


@pytest.mark.parametrize(("commits", "stops"), [(1, True), (2, False)])
def test_two_commits_in_a_row_show_that_the_other_group_has_gone(tmp_path, commits, stops):
    ours, theirs = (pinned_writer(tmp_path, group=group) for group in ("ours", "theirs"))
    offsets = itertools.count()
    for _ in range(3):
        pending = ours.begin(ours.log(0).recover(FACTS))
        for offset in itertools.islice(offsets, commits):
            following = fill(pending, decoded([offset])).roll()
            ours.log(0).commit(pending)
            pending = following
        theirs.log(0).recover(FACTS)
    with pytest.raises(HeadraceError, match="is also writing") if stops else nullcontext():
        assert ours.log(0).recover(FACTS).next_offset == 3 * commits


def test_one_loss_to_another_group_counts_once_however_long_an_outage_lasts(tmp_path):
    failures = []

    def around(name, _, perform):
        if name == "create" and failures:
            raise failures.pop()
        return perform()

    ours = pinned_writer(tmp_path, store=Stepped(LocalStore(tmp_path / TOPIC), around)).log(0)
    ours.recover(FACTS)
    pinned_writer(tmp_path, group="theirs").log(0).recover(FACTS)
    failures += [Outage("store", "injected")] * 5
    while failures:
        with pytest.raises(Outage):
            ours.recover(FACTS)
    assert ours.recover(FACTS).seq == 2
