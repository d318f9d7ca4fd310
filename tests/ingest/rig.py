"""A topic of numbered messages, a dataset for it, and a service to run between them."""

import io
import json
import threading
from contextlib import closing, contextmanager

import fastavro
import yaml
from confluent_kafka import Consumer, Producer, TopicPartition

from headrace.config import load_config
from headrace.executors import SerialExecutor
from headrace.ingest.service import Service
from headrace.kafka.cluster import Cluster
from headrace.shards.dataset import Dataset
from tests.clock import FastForwardClock
from tests.servers.process import wait_until

SCHEMA = {
    "type": "record",
    "name": "Event",
    "fields": [{"name": "id", "type": "long"}, {"name": "note", "type": "string"}],
}
BAD = b"\x02"  # An id, and then nothing.


def encode(record, schema=SCHEMA, schema_id=None):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, record)
    return (b"" if schema_id is None else b"\0" + schema_id.to_bytes(4)) + body.getvalue()


def events(ids, note="", schema_id=None):
    return [encode({"id": each, "note": note}, schema_id=schema_id) for each in ids]


def read_ids(files, compression=""):
    """By TensorFlow's own reader and parser, in the order of the files."""
    import tensorflow as tf

    records = tf.data.TFRecordDataset(tf.constant([str(each) for each in files], tf.string), compression)
    spec = {"id": tf.io.FixedLenFeature([], tf.int64)}
    return [
        each
        for batch in records.batch(10_000)
        for each in tf.io.parse_example(batch, spec)["id"].numpy().tolist()
    ]


class Rig:
    """Tests change `settings`, or its parts `kafka`, `output` and `topic_settings`, before they run."""

    def __init__(self, broker, topic, folder):
        self.broker, self.topic, self.folder = broker, topic, folder
        self.path, self.clock = folder / "out" / topic, FastForwardClock()
        (folder / "event.avsc").write_text(json.dumps(SCHEMA))
        self.kafka = broker.properties | {"heartbeat.interval.ms": 200, "session.timeout.ms": 3000}
        self.output = {"path": str(folder / "out")}
        self.topic_settings = {"framing": "none", "schema": str(folder / "event.avsc")}
        self.settings = {
            "kafka": self.kafka,
            "output": self.output,
            "http": {"port": 0},
            "topics": {topic: self.topic_settings},
        }

    def use_wide_topic(self, partitions):
        self.topic += "-wide"
        self.path = self.path.with_name(self.topic)
        self.settings["topics"] = {self.topic: self.topic_settings}
        self.broker.create_topic(self.topic, partitions)

    def use_registry(self, registry):
        self.settings["schema_registry"] = registry.properties
        self.topic_settings.clear()

    def register(self, registry, schema, subject=None):
        return registry.register(subject or f"{self.topic}-value", json.dumps(schema), "AVRO")

    def use_schema(self, added_fields):
        schema = SCHEMA | {"fields": SCHEMA["fields"] + added_fields}
        (self.folder / "extended.avsc").write_text(json.dumps(schema))
        self.topic_settings["schema"] = str(self.folder / "extended.avsc")
        return schema

    def use_consumer_protocol(self):
        del self.kafka["heartbeat.interval.ms"], self.kafka["session.timeout.ms"]
        self.kafka["group.protocol"] = "consumer"

    def producer(self, properties=()):
        return Producer(
            self.broker.properties | {"log_level": 0, "enable.idempotence": True, **dict(properties)}
        )

    def send(self, values, partition=0, topic=None, **options):
        producer = self.producer()
        for value in values:
            producer.produce(topic or self.topic, value, partition=partition, **options)
        assert producer.flush(60) == 0

    def write_config(self, name="config.yaml"):
        (self.folder / name).write_text(yaml.safe_dump(self.settings))
        return self.folder / name

    def run_to_end(self):
        with self.running(until_end=True) as running:
            assert running.result(120)
        return running

    @contextmanager
    def running(self, until_end=False):
        running = Running(Service(load_config(self.settings), until_end=until_end, clock=self.clock))
        try:
            yield running
        finally:
            running.service.stop()
            running.ended.wait(60)

    def shards(self):
        return sorted(self.path.glob("data/**/*.tfrecord*"))

    def ids(self):
        return read_ids(self.shards())

    def dead_letters(self):
        files = sorted(self.path.glob("dead-letters/*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def hint(self, partition=0):
        with closing(Consumer(self.broker.properties | {"group.id": self.kafka["group.id"]})) as consumer:
            return consumer.committed([TopicPartition(self.topic, partition)], timeout=60)[0]

    def end_offset(self, partition=0):
        with Cluster(self.broker.properties) as cluster:
            return cluster.watermarks(self.topic, [partition])[partition].high

    def staged(self):
        return sorted(self.path.glob("_staging/**/*.tmp"))

    def summary(self, partition=0):
        return Dataset(str(self.path)).partitions[partition]


class Running:
    """A service on another thread."""

    def __init__(self, service):
        self.service = service
        self.ended = threading.Event()
        self._outcome = SerialExecutor("service").submit(service.run)
        self._outcome.add_done_callback(lambda _: self.ended.set())

    def result(self, seconds=60):
        return self._outcome.result(seconds)

    def stop(self):
        self.service.stop()
        return self.result()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in self.service.monitor.registry.collect()
            for sample in family.samples
            if sample.name == f"headrace_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for(self, condition, what):
        def check():
            if self.ended.is_set():
                raise AssertionError(f"the service ended with {self.result()} while waiting for {what}")
            return condition()

        return wait_until(check, what, seconds=90)

    def wait_for_metric(self, name, value, **labels):
        self.wait_for(lambda: self.metric(name, **labels) >= value, f"{name} to reach {value}")
