"""kafka_dataset against a batched fastavro generator, on the same topic and with the same client tuning.

Each is iterated from Python, as Keras does. The pass that checks their output is also the warm-up.
"""

import io
import json
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import fastavro
import numpy as np
import tensorflow as tf
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

import headrace
from benchmarks.measure import alternate, ratio, timed
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage, Topic
from benchmarks.workloads import car_sensor
from headrace.kafka.properties import reader_properties

BATCH_SIZE = 1024
PARTITIONS = 4
GOAL = 4
PREFIX_BYTES = 5
TYPES = {"float": np.float32, "int": np.int64}
OURS, THEIRS = "kafka_dataset", "fastavro generator"


def fastavro_dataset(topic: Topic) -> Any:
    """It trusts that every message has the one schema, which spares it the registry and every check."""
    (schema,) = map(json.loads, topic.schemas.values())
    parsed = fastavro.parse_schema(schema)
    types = {field["name"]: TYPES[field["type"]] for field in schema["fields"]}

    def batches() -> Iterator[dict[str, Any]]:
        consumer = Consumer({**reader_properties(topic.config["kafka"]), "enable.partition.eof": False})
        consumer.assign([TopicPartition(topic.name, each, OFFSET_BEGINNING) for each in range(PARTITIONS)])
        left = topic.messages
        while left:
            values = [each.value() or b"" for each in consumer.consume(min(BATCH_SIZE, left))]
            rows = [fastavro.schemaless_reader(io.BytesIO(each[PREFIX_BYTES:]), parsed) for each in values]
            left -= len(rows)
            yield {name: np.fromiter(map(itemgetter(name), rows), kind) for name, kind in types.items()}
        consumer.close()

    signature = {name: tf.TensorSpec([None], kind) for name, kind in types.items()}
    return tf.data.Dataset.from_generator(batches, output_signature=signature).prefetch(tf.data.AUTOTUNE)


def sorted_rows(dataset: Any) -> Any:
    """The two interleave the partitions differently."""
    rows = np.concatenate([np.stack([batch[name] for name in sorted(batch)], 1) for batch in dataset])
    return np.sort(rows.view(f"S{rows[0].nbytes}"), axis=0)


def count_rows(dataset: Any) -> int:
    return sum(len(next(iter(batch.values()))) for batch in dataset)


def run(stage: Stage, scale: float, rounds: int) -> None:
    workload = car_sensor()
    with stage.topic(workload, round(workload.messages * scale), PARTITIONS) as topic:
        ours = headrace.kafka_dataset(topic.config, topic.name, batch_size=BATCH_SIZE)
        theirs = fastavro_dataset(topic)
        assert ours.element_spec == theirs.element_spec
        assert np.array_equal(sorted_rows(ours), sorted_rows(theirs))
        contenders = {OURS: partial(count_rows, ours), THEIRS: partial(count_rows, theirs)}
        results = alternate({name: partial(timed, work) for name, work in contenders.items()}, rounds)
    print_results(f"Kafka to tf.data, {workload.name}, batches of {BATCH_SIZE:,}", results)
    print_goal(f"{OURS} over the {THEIRS}", ratio(results, OURS, THEIRS), GOAL)
