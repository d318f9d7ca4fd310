"""The readers of shards against TFRecordDataset and parse_example, tuned by hand to give the same tensors.

Each is iterated from Python, as Keras does. The pass that checks their output is also the warm-up.
"""

import json
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import headrace
from benchmarks.contest import sample_from
from benchmarks.kafka_dataset import count_rows
from benchmarks.measure import alternate, ratio, timed
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage, Topic
from benchmarks.workloads import Workload, car_sensor, embedding, nullable
from headrace.config import load_config
from headrace.ingest.service import Service

BATCH_SIZE = 1024
READ_BYTES = 2**18
TYPES = {"float": tf.float32, "double": tf.float32, "string": tf.string}
FORMATS = {"tfrecord": "TFRecord", "parquet": "Parquet"}
BY_HAND = "By hand"
GOALS = {
    "read_shards, TFRecord": 3,
    "read_shards, Parquet": 8,
    "to_tensorflow, TFRecord": 2,
    "to_tensorflow, Parquet": 2,
    "shard_dataset, TFRecord": 0.9,
}
SHUFFLED_GOAL = 2 / 3
GROWTH = 4
MEMORY_PARTITIONS = 16  # A shuffle keeps as many shards open, so the smaller dataset has enough of them.
MEMORY_GOAL = 0.9


def parser(workload: Workload) -> Callable[[Any], dict[str, Any]]:
    """Fixed-length features wherever they can serve, since those are the quickest to parse."""
    spec, nullables = {}, []
    for field in json.loads(workload.schemas[-1])["fields"]:
        match field["type"]:
            case {"items": kind}:
                spec[field["name"]] = tf.io.RaggedFeature(TYPES[kind], row_splits_dtype=tf.int64)
            case ["null", kind]:
                spec[field["name"]] = tf.io.RaggedFeature(TYPES.get(kind, tf.int64))
                nullables.append(field["name"])
            case kind:
                spec[field["name"]] = tf.io.FixedLenFeature([], TYPES.get(kind, tf.int64))

    def parse(records: Any) -> dict[str, Any]:
        tensors: dict[str, Any] = tf.io.parse_example(records, spec)
        for name in nullables:
            ragged = tensors[name]
            tensors[f"{name}-present"] = ragged.row_splits[1:] > ragged.row_splits[:-1]
            tensors[name] = tf.squeeze(ragged.to_tensor(shape=[None, 1]), 1)
        return tensors

    return parse


def by_hand(folder: Path, workload: Workload) -> Any:
    files = sorted(map(str, folder.glob("data/*.tfrecord")))
    batches = tf.data.TFRecordDataset(files, buffer_size=READ_BYTES).batch(BATCH_SIZE)
    return batches.map(parser(workload), tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def arrays(batch: dict[str, Any]) -> list[Any]:
    """Of a batch of tensors or of NumPy arrays alike, by name."""
    return [np.asarray(each) for each in tf.nest.flatten(batch, expand_composites=True)]


def row_digests(batches: Any) -> Any:
    """Sorted, since each format's dataset has its rows in an order of its own."""
    digests = []
    for batch in batches:
        columns = (_cells(batch[name]) for name in sorted(batch))
        digests += map(hash, zip(*columns, strict=True))
    return np.sort(digests)


def _cells(array: Any) -> list[Any]:
    if not hasattr(array, "row_splits"):
        return np.asarray(array).tolist()
    values, splits = arrays({"": array})
    return [row.tobytes() for row in np.split(values, splits[1:-1])]


def ingest(stage: Stage, topic: Topic) -> dict[str, Path]:
    """A dataset in each format."""
    for name in FORMATS:
        output = {"path": str(stage.folder / name), "format": name}
        config = load_config(topic.config | {"output": output, "http": {"port": 0}})
        assert Service(config, until_end=True).run()
    return {title: stage.folder / name / topic.name for name, title in FORMATS.items()}


def readers(folders: dict[str, Path], workload: Workload) -> dict[str, Any]:
    found = {BY_HAND: by_hand(folders["TFRecord"], workload)}
    for title, folder in folders.items():
        read = partial(headrace.read_shards, folder, batch_size=BATCH_SIZE)
        found[f"read_shards, {title}"] = read()
        found[f"read_shards, {title}, shuffled"] = read(shuffle=True)
        found[f"to_tensorflow, {title}"] = read().to_tensorflow()
        found[f"shard_dataset, {title}"] = headrace.shard_dataset(folder, batch_size=BATCH_SIZE)
    return found


def compare_rates(folders: dict[str, Path], workload: Workload, rounds: int, has_goals: bool) -> None:
    contenders = readers(folders, workload)
    expected = row_digests(contenders[BY_HAND])
    for name, batches in contenders.items():
        assert np.array_equal(row_digests(batches), expected), name
    results = alternate(
        {name: partial(timed, partial(count_rows, each)) for name, each in contenders.items()}, rounds
    )
    print_results(f"Reading back, {workload.name}, batches of {BATCH_SIZE:,}", results)
    if has_goals:
        for name, goal in GOALS.items():
            print_goal(f"{name} ÷ by hand", ratio(results, name, BY_HAND), goal)
        for name in (f"read_shards, {title}" for title in folders):
            print_goal(
                f"{name}, shuffled ÷ in order", ratio(results, f"{name}, shuffled", name), SHUFFLED_GOAL
            )


def compare_memory(stage: Stage, scale: float) -> None:
    def datasets(times: int) -> dict[str, Path]:
        workload = car_sensor()
        with stage.topic(workload, round(workload.messages * scale * times), MEMORY_PARTITIONS) as topic:
            return ingest(stage, topic)

    small, large = datasets(1), datasets(GROWTH)
    for title in FORMATS.values():
        command = [sys.executable, "-m", "benchmarks.peers.shuffled_epoch"]
        less, more = (sample_from([*command, str(each[title])]) for each in (small, large))
        peaks = (f"{each.peak_bytes / 2**20:,.0f} MiB for {each.records:,}" for each in (less, more))
        print_goal(
            f"peak memory, {title}, {' ÷ '.join(peaks)}", less.peak_bytes / more.peak_bytes, MEMORY_GOAL
        )


def run(stage: Stage, scale: float, rounds: int) -> None:
    for workload, has_goals in ((car_sensor(), True), (nullable(), True), (embedding(), False)):
        with stage.topic(workload, round(workload.messages * scale)) as topic:
            compare_rates(ingest(stage, topic), workload, rounds, has_goals)
    compare_memory(stage, scale)
    for name in FORMATS:
        shutil.rmtree(stage.folder / name)
