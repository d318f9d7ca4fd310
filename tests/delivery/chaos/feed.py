"""Numbered messages, which keep coming for as long as faults do."""

import json
import random
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Producer

PARTITIONS = 6
SCHEMA = {
    "type": "record",
    "name": "Reading",
    "fields": [{"name": "id", "type": "long"}, {"name": "level", "type": "float"}],
}
_CYCLE = 997
_PAUSE_SECONDS = 0.05
_SHARE_PER_BURST = 0.02


def is_bad(number):
    return number % _CYCLE == _CYCLE - 1


def is_tombstone(number):
    return number % _CYCLE == _CYCLE - 2


class Feed:
    """A message's number is its key and its `id`. Leaving the block waits until Kafka has them all."""

    def __init__(self, kafka, registry, topic):
        self.sent = 0
        self._registry, self._topic = registry, topic
        self._due = 0
        self._random = random.Random(0)
        self._ending = threading.Event()
        self._failures = []
        patient = {"enable.idempotence": True, "message.timeout.ms": 0, "reconnect.backoff.max.ms": 500}
        reports = {"delivery.report.only.error": True, "on_delivery": self._note_failure, "log_level": 0}
        self._producer = Producer(kafka.properties | patient | reports)
        self.change_schema()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._sending = self._pool.submit(self._send)
        return self

    def __exit__(self, kind, *_):
        self._ending.set()
        self._pool.shutdown()
        if kind is None:
            self._sending.result()
            self._burst(self._due - self.sent)
            assert self._producer.flush(200) == 0
            assert not self._failures

    def allow(self, total):
        """Each burst is a share of what is left, so that the flow thins but never stops."""
        self._due = total

    def change_schema(self):
        """Only the id changes, but a replica must ask the registry before it can go on."""
        schema = json.dumps(SCHEMA | {"doc": f"From message {self.sent}"})
        self._prefix = b"\0" + self._registry.register(f"{self._topic}-value", schema).to_bytes(4)

    def _send(self):
        while not self._ending.wait(_PAUSE_SECONDS):
            self._burst(max(PARTITIONS, int((self._due - self.sent) * _SHARE_PER_BURST)))

    def _burst(self, count):
        for number in range(self.sent, self.sent + count):
            value = self._value(number)
            while not self._enqueue(number, value):
                self._producer.poll(_PAUSE_SECONDS)
            self.sent += 1

    def _enqueue(self, number, value):
        try:
            self._producer.produce(self._topic, value, str(number), number % PARTITIONS)
        except BufferError:
            return False
        return True

    def _value(self, number):
        if is_tombstone(number):
            return None
        whole = self._prefix + _avro_long(number) + struct.pack("<f", self._random.gauss(20, 5))
        return whole[:-1] if is_bad(number) else whole

    def _note_failure(self, error, _):
        self._failures.append(error)


def _avro_long(number):
    bits, encoded = number << 1, bytearray()
    while bits > 0x7F:
        encoded.append(bits & 0x7F | 0x80)
        bits >>= 7
    return bytes([*encoded, bits])
