"""shard_dataset against TFRecordDataset and parse_example, tuned by hand to give the same tensors.

Each is iterated from Python, as Keras does. The pass that checks their output is also the warm-up.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import headrace
from benchmarks.kafka_dataset import count_rows
from benchmarks.measure import alternate, ratio, timed
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import Workload, car_sensor, embedding, nullable
from headrace.config import load_config
from headrace.ingest.service import Service

BATCH_SIZE = 1024
READ_BYTES = 2**18
GOAL = 0.9
TYPES = {"float": tf.float32, "double": tf.float32, "string": tf.string}
OURS, THEIRS = "shard_dataset", "by hand"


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


def assert_equal(ours: Any, theirs: Any) -> None:
    assert ours.element_spec == theirs.element_spec
    for batches in zip(ours, theirs, strict=True):
        tensors = (tf.nest.flatten(batch, expand_composites=True) for batch in batches)
        assert all(map(np.array_equal, *tensors))


def run(stage: Stage, scale: float, rounds: int) -> None:
    for workload in (car_sensor(), nullable(), embedding()):
        output = stage.folder / "read-back"
        with stage.topic(workload, round(workload.messages * scale)) as topic:
            config = load_config(topic.config | {"output": {"path": str(output)}, "http": {"port": 0}})
            assert Service(config, until_end=True).run()
        ours = headrace.shard_dataset(output / topic.name, batch_size=BATCH_SIZE)
        theirs = by_hand(output / topic.name, workload)
        assert_equal(ours, theirs)
        contenders = {OURS: partial(count_rows, ours), THEIRS: partial(count_rows, theirs)}
        results = alternate({name: partial(timed, work) for name, work in contenders.items()}, rounds)
        print_results(f"Reading back, {workload.name}, batches of {BATCH_SIZE:,}", results)
        print_goal(f"{OURS} over the pipeline {THEIRS}", ratio(results, OURS, THEIRS), GOAL)
