"""tensorflow-io's two Avro decoders. It runs in its own environment, where Headrace is not installed."""

import json
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_io.python.experimental.atds.dataset import ATDSDataset
from tensorflow_io.python.experimental.atds.features import DenseFeature
from tensorflow_io.python.ops import core_ops

from benchmarks.measure import timed

Batches = Callable[[], Iterator[list[tf.Tensor]]]

_TYPES = {"float": tf.float32, "int": tf.int32, "long": tf.int64}


def compiled_handle(job: dict[str, Any]) -> Batches:
    handle = core_ops.io_kafka_decode_avro_init(job["schema"])
    types = [_TYPES[field["type"]] for field in json.loads(job["schema"])["fields"]]
    inputs = [tf.constant(batch) for batch in job["batches"]]
    return lambda: (core_ops.io_kafka_decode_avro(batch, handle, types) for batch in inputs * job["passes"])


def atds_reader(job: dict[str, Any]) -> Batches:
    """It reads only files. This one is not compressed, and is in the page cache."""
    features = {
        field["name"]: DenseFeature([], _TYPES[field["type"]])
        if isinstance(field["type"], str)
        else DenseFeature([job["array_size"]], _TYPES[field["type"]["items"]])
        for field in json.loads(job["schema"])["fields"]
    }
    dataset = ATDSDataset([job["container"]] * job["passes"], len(job["batches"][0]), features)
    return lambda: ([batch[name] for name in features] for batch in dataset)


def main() -> None:
    job = pickle.loads(Path(sys.argv[2]).read_bytes())
    batches = {"handle": compiled_handle, "atds": atds_reader}[sys.argv[1]](job)
    first = next(batches())
    assert [column.numpy().tolist() for column in first] == job["first_columns"], "its output is wrong"
    sum(1 for _ in batches())
    print(json.dumps(timed(lambda: sum(len(columns[0]) for columns in batches()))))


if __name__ == "__main__":
    main()
