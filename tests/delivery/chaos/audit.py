"""Judges a dataset by its contents, as another reader finds them, and only then by what its log says."""

import base64
import json
import os
import subprocess
import time
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import headrace
from headrace.shards.dataset import Dataset
from tests.delivery.chaos.commands import RETAIN_SECONDS, is_replayable
from tests.delivery.chaos.feed import SOURCE, is_bad, is_tombstone
from tests.delivery.chaos.labels import NULLABLE
from tests.features.statistics.oracle import assert_describes
from tests.ingest.replica import HEADRACE
from tests.needs import public_data


class Count(NamedTuple):
    records: int
    dead_letters: int
    tombstones: int
    shards: int
    lost: int
    doubled: int
    wrong: int
    """Records with a value that differs from the source row's."""


class JoinCount(NamedTuple):
    rows: int
    positives: int
    shards: int
    lost: int
    doubled: int
    false_negatives: int
    wrong: int
    """Rows with any value that differs from what was sent, false negatives included."""


def open_dataset(store, name):
    return Dataset(*_place(store, name).values())


def _read_topic(store, topic, source):
    """Its shards, their columns, and the numbers of its dead letters."""
    files = [store.fetch(path) for path in sorted(store.visible(topic))]
    shards = [file for file in files if {".tfrecord", ".parquet"} & set(file.suffixes)]
    columns = _read_columns(shards, {"id": np.int64} | {name: each.dtype for name, each in source.items()})
    letters = [line for file in files if file.suffix == ".jsonl" for line in file.read_text().splitlines()]
    return (
        shards,
        columns,
        np.array([int(base64.b64decode(json.loads(line)["key"])) for line in letters], np.int64),
    )


def audit_changed(store, topic, labels, erased, source):
    """Each message is there once, or was erased, or is past its age. The log has counted those that are gone.

    Return the count, and the ids that the join may lack: the erased, and letters that expired unreplayed.
    """
    for name in (topic, labels.join_name):  # A replica that stops in a change leaves it to the next.
        _run(store, "compact", name)
    cutoff_ms = (time.time() - RETAIN_SECONDS) * 1000
    shards, columns, bad = _read_topic(store, topic, source)
    numbers, times_ms = np.arange(len(labels.times_ms)), np.frombuffer(labels.times_ms, np.int64)
    is_erased, is_old = np.isin(numbers, erased), times_ms < cutoff_ms
    rows, letters = (np.bincount(each, minlength=len(numbers)) for each in (columns["id"], bad))
    is_good = ~(is_bad(numbers) | is_tombstone(numbers))
    surplus = np.concatenate([rows - (is_good & ~is_erased), letters - is_bad(numbers)])
    lost, doubled = int(((surplus < 0) & ~np.tile(is_old, 2)).sum()), int(surplus[surplus > 0].sum())
    differs = [columns[name] != values[columns["id"] % len(values)] for name, values in source.items()]
    wrong, tombstones = int(np.any(differs, axis=0).sum()), int(is_tombstone(numbers).sum())
    count = Count(len(columns["id"]), len(bad), tombstones, len(shards), lost, doubled, wrong)
    assert (lost, doubled, wrong) == (0, 0, 0), count
    _verify(store, topic, count.records)

    totals = open_dataset(store, topic).totals
    assert min(totals.replayed_rows, sum(totals.erased.rows.values()), sum(totals.expired.rows.values())) > 0
    joined = np.concatenate(
        [each["id"] for each in headrace.read_shards(**_place(store, labels.join_name), features=["id"])]
    )
    unjoined = numbers[is_replayable(numbers) & ~is_erased & ~np.isin(numbers, joined)]
    assert len(unjoined) == is_replayable(numbers).sum() - totals.replayed_rows
    assert totals.expired.dead_letters == len(unjoined) + is_bad(numbers).sum() - len(bad)
    return count, np.union1d(erased, unjoined)


def audit(store, topic, sent, source):
    shards, columns, bad = _read_topic(store, topic, source)
    numbers = np.arange(sent)
    surplus = np.concatenate(
        [
            np.bincount(columns["id"], minlength=sent) - ~(is_bad(numbers) | is_tombstone(numbers)),
            np.bincount(bad, minlength=sent) - is_bad(numbers),
        ]
    )
    lost, doubled = int(-surplus[surplus < 0].sum()), int(surplus[surplus > 0].sum())
    differs = [columns[name] != values[columns["id"] % len(values)] for name, values in source.items()]
    tombstones, wrong = int(is_tombstone(numbers).sum()), int(np.any(differs, axis=0).sum())
    count = Count(len(columns["id"]), len(bad), tombstones, len(shards), lost, doubled, wrong)
    assert (lost, doubled, wrong) == (0, 0, 0), count

    location, options = _place(store, topic).values()
    summaries = Dataset(location, options).partitions.values()
    assert sum(each.skipped.get("tombstones", 0) for each in summaries) == count.tombstones
    statistics = headrace.statistics(location, options=options)
    for name, column in columns.items():
        assert_describes(statistics[name], column, nulls=0)
    _verify(store, topic, count.records)
    return count


def audit_join(store, labels, source, absent=()):
    """Every good message is there once, with its own values, its labels and its owner's latest change."""
    shards = [store.fetch(path) for path in sorted(store.visible(labels.join_name))]
    numbers = np.arange(len(labels.times_ms))
    dtypes = dict.fromkeys(["id", *labels.expected(numbers[:1])], np.int64)
    columns = _read_columns(shards, dtypes | {name: each.dtype for name, each in source.items()})
    ids = columns["id"]
    expected = labels.expected(ids) | {name: values[ids % len(values)] for name, values in source.items()}
    surplus = np.bincount(ids, minlength=len(numbers)) - ~(
        is_bad(numbers) | is_tombstone(numbers) | np.isin(numbers, absent)
    )
    count = JoinCount(
        rows=len(ids),
        positives=int(columns[labels.topic].sum()),
        shards=len(shards),
        lost=int(-surplus[surplus < 0].sum()),
        doubled=int(surplus[surplus > 0].sum()),
        false_negatives=int((columns[labels.topic] < expected[labels.topic]).sum()),
        wrong=int(np.any([columns[name] != values for name, values in expected.items()], axis=0).sum()),
    )
    assert (count.lost, count.doubled, count.wrong) == (0, 0, 0), count
    _verify(store, labels.join_name, count.rows)
    return count


def audit_added_fields(store, topic, versions):
    """Each schema's own field has a value in just the rows of that schema."""
    location, options = _place(store, topic).values()
    batches = headrace.read_shards(location, options=options, features=["id", "added_*"], batch_size=50_000)
    for batch in batches:
        ids = batch["id"]
        row_versions = np.frombuffer(versions, np.int64)[ids]
        assert {f"added_{each}" for each in np.unique(row_versions)} <= batch.keys()
        for name in (each for each in batch if each.startswith("added_") and not each.endswith("-present")):
            is_own = row_versions == int(name.removeprefix("added_"))
            assert np.array_equal(batch[f"{name}-present"], is_own), name
            assert np.array_equal(batch[name], np.where(is_own, ids, 0)), name


def source_columns():
    """Straight from the CSV file, and not from the messages. Its time and car are not in the schema."""
    table = np.genfromtxt(public_data(SOURCE), delimiter=",", names=True, dtype=None, encoding="utf-8")
    return {
        name: table[name].astype(np.float32 if table[name].dtype.kind == "f" else np.int64)
        for name in table.dtype.names
        if name not in ("time", "car")
    }


def _place(store, name):
    return {"dataset": f"{store.output['path']}/{name}", "options": store.output.get("options")}


def _run(store, command, name):
    arguments = [HEADRACE, command, _place(store, name)["dataset"]]
    done = subprocess.run(arguments, env=os.environ | store.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _verify(store, name, records):
    assert f"{records:,} records" in _run(store, "verify", name)


def _read_columns(shards, dtypes):
    if not shards:  # Every row has expired, as when the join took long to catch up.
        return {name: np.empty(0, dtype) for name, dtype in dtypes.items()}
    if shards[0].suffix == ".parquet":
        table = pq.read_table(shards, columns=list(dtypes))
        return {name: table[name].fill_null(0).to_numpy() for name in dtypes}

    import tensorflow as tf

    spec = {
        name: tf.io.FixedLenFeature([], tf.as_dtype(dtype), 0 if name in NULLABLE else None)
        for name, dtype in dtypes.items()
    }
    records = tf.data.TFRecordDataset(list(map(str, shards)), "GZIP" if shards[0].suffix == ".gz" else "")
    batches = list(records.batch(50_000).map(lambda batch: tf.io.parse_example(batch, spec)).prefetch(1))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in spec}
