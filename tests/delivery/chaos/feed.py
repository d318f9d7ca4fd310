"""Numbered messages made from the car-sensor rows, which keep coming for as long as faults do."""

import json
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks.workloads import car_sensor
from tests.delivery.chaos.avro import avro_longs
from tests.delivery.chaos.labels import LABEL_PARTITIONS, OWNER_PARTITIONS, OWNERS, Labels
from tests.needs import public_data

PARTITIONS = 6
SOURCE = "car-sensor/car-sensor-data.csv"
_CYCLE = 997
_PAUSE_SECONDS = 0.05
_SHARE_PER_BURST = 0.02
_PRODUCER = {
    "enable.idempotence": True,
    "max.in.flight": 1,  # For the reason in headrace/kafka/properties.py.
    "message.timeout.ms": 0,
    "reconnect.backoff.max.ms": 500,
    "queue.buffering.max.messages": 0,  # No limit, so that a burst never waits for Kafka.
    "linger.ms": 20,
    "delivery.report.only.error": True,
    "log_level": 0,
}


def is_bad(number):
    return number % _CYCLE == _CYCLE - 1


def is_tombstone(number):
    return number % _CYCLE == _CYCLE - 2


class Feed:
    """A message's number is its key and its `id`, and picks its row and its partition, each in turn.

    Leaving the block waits until Kafka has them all.
    """

    def __init__(self, kafka, registry, topic):
        public_data(SOURCE)
        self.topic, self.sent = topic, 0
        self._kafka, self._registry, self._workload = kafka, registry, car_sensor()
        self.versions = array("q")
        """Of each message's schema."""
        self._due, self._schema = 0, (-1, b"")
        self._ending = threading.Event()
        self._failures = []
        properties = kafka.properties | _PRODUCER | {"on_delivery": self._note_failure}
        self._producer, self.labels = Producer(properties), Labels(topic, properties)
        self.partition_counts = {
            topic: PARTITIONS,
            self.labels.topic: LABEL_PARTITIONS,
            self.labels.owners_topic: OWNER_PARTITIONS,
        }
        self.change_schema()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._sending = self._pool.submit(self._send)
        return self

    def __exit__(self, kind, *_):
        self._ending.set()
        self._pool.shutdown()
        if kind is None:
            self.labels.send_for(self._due - len(self.labels.times_ms))
            self.labels.flush()
            self._burst()
            assert self._producer.flush(200) == 0
            self.assert_sending()

    @property
    def unsent_offsets(self):
        """By partition, an offset that it has not reached yet. Owners change too seldom to wait for."""
        offsets = {self.topic: self.sent // PARTITIONS + 1, self.labels.topic: self.labels.unsent_offset}
        return {
            (name, each): offsets[name] for name in offsets for each in range(self.partition_counts[name])
        }

    def count_stored(self):
        """Kafka's own count, which tells a message that was sent twice from one that was read twice."""
        with closing(Consumer(self._kafka.properties | {"group.id": "count"})) as consumer:
            partitions = (TopicPartition(self.topic, each) for each in range(PARTITIONS))
            return sum(consumer.get_watermark_offsets(each, 60)[1] for each in partitions)

    def allow(self, total):
        """Each burst is a share of what is left, so that the flow thins but never stops."""
        self._due = total

    def change_schema(self):
        """Drop the last schema's own field and add another, which holds the message's number.

        A replica must ask the registry and extend the dataset before it can go on.
        """
        schema, version = json.loads(self._workload.schemas[0]), self._schema[0] + 1
        schema["fields"][:0] = [
            {"name": name, "type": "long"} for name in ("id", f"added_{version}", "owner")
        ]
        schema_id = self._registry.register(f"{self.topic}-value", json.dumps(schema))
        self._schema = version, b"\0" + schema_id.to_bytes(4)

    def assert_sending(self):
        if self._sending.done():
            self._sending.result()
        assert not self._failures, f"the feed failed: {self._failures[0]}"

    def _send(self):
        while not self._ending.wait(_PAUSE_SECONDS):
            if self.labels.are_delivered:
                self._burst()
                self.labels.send_for(max(PARTITIONS, int((self._due - self.sent) * _SHARE_PER_BURST)))

    def _burst(self):
        """The messages that have been labelled."""
        for number, time_ms in enumerate(self.labels.times_ms[self.sent :], self.sent):
            value, key = self._value(number), b"%d" % number
            self._producer.produce(self.topic, value, key, number % PARTITIONS, timestamp=time_ms)
            self.sent += 1
        self._producer.poll(0)

    def _value(self, number):
        version, prefix = self._schema
        self.versions.append(version)
        if is_tombstone(number):
            return None
        rows = self._workload.bodies
        whole = prefix + avro_longs(number, number, number % OWNERS) + rows[number % len(rows)]
        return whole[:-1] if is_bad(number) else whole

    def _note_failure(self, error, _):
        self._failures.append(error)
