"""A label topic and a lookup table for the feed's messages, and what a join must find in them."""

import json
import time
from array import array
from contextlib import contextmanager

import numpy as np
from confluent_kafka import Producer

from tests.delivery.chaos.avro import avro_longs

LABEL_PARTITIONS, OWNER_PARTITIONS = 2, 1
OWNERS = 50
WITHIN_MS = 3000
NULLABLE = "delay", "change"

_CYCLE = 23
_DELAYS_MS = {0: [0], 3: [WITHIN_MS], 7: [WITHIN_MS + 1], 11: [-1], 13: [500, 20], 17: [WITHIN_MS + 1, 7]}
"""From a message's time to those of its labels, by its place in the cycle."""
_MOST_AGE_MS = 10_000
_CHANGE_EVERY_MS, _OWNERS_PER_CHANGE = 2000, 13
_FIELDS = {"labels": ("id", "delay", "at"), "owners": ("owner", "change", "at")}


class Labels:
    """A message is sent only once Kafka has its labels and its owner's changes, so none may be missed."""

    def __init__(self, topic, properties):
        self._rows, self.topic, self.owners_topic = topic, f"{topic}-labels", f"{topic}-owners"
        self.join_name = f"{topic}-joined"
        self.times_ms = array("q")
        """Of each message that has been labelled. They are out of order, by more than a window."""
        self.sent = 0
        self._changes, self._now_ms = [], 0
        self._properties, self._producer = properties, Producer(properties)

    @property
    def are_delivered(self):
        return self._producer.flush(0) == 0

    @property
    def unsent_offset(self):
        return self.sent // LABEL_PARTITIONS + 1

    def settings(self, folder):
        """The config's `topics` for these two, and its `joins`."""
        topics = {}
        for role, names in _FIELDS.items():
            schema = {"type": "record", "name": role, "fields": [{"name": n, "type": "long"} for n in names]}
            (path := folder / f"{role}.avsc").write_text(json.dumps(schema))
            topics[f"{self._rows}-{role}"] = {"framing": "none", "schema": str(path), "time": "at"}
        names = {f"{self.topic}-count": "count", f"{self.topic}.delay": "delay"}
        names[f"{self.owners_topic}.change"] = "change"
        join = {
            "rows": self._rows,
            "labels": {self.topic: {"key": "id", "within": f"{WITHIN_MS / 1000}s"}},
            "lookups": {self.owners_topic: {"key": "owner"}},
            "lateness": "0s",
            "features": {"overrides": {old: {"name": new} for old, new in names.items()}},
        }
        return topics, {self.join_name: join}

    def send_for(self, count):
        """The next messages."""
        self._now_ms = now_ms = max(time.time_ns() // 10**6, self._now_ms + 1)
        if not self._changes or now_ms - self._changes[-1][-1] >= _CHANGE_EVERY_MS:
            for change in range(len(self._changes) + 1, len(self._changes) + 1 + _OWNERS_PER_CHANGE):
                self._changes.append((change % OWNERS, change, now_ms))
                self._producer.produce(self.owners_topic, avro_longs(*self._changes[-1]), partition=0)
        for number in range(len(self.times_ms), len(self.times_ms) + count):
            self.times_ms.append(time_ms := now_ms - number * 7919 % _MOST_AGE_MS)
            for delay_ms in _DELAYS_MS.get(number % _CYCLE, ()):
                label = avro_longs(number, delay_ms, time_ms + delay_ms)
                self._producer.produce(self.topic, label, partition=self.sent % LABEL_PARTITIONS)
                self.sent += 1

    def flush(self):
        assert self._producer.flush(200) == 0

    @contextmanager
    def open_transaction(self, partition):
        """Readers of the partition get no further meanwhile. Its one label is aborted, and must not count."""
        producer = Producer(
            self._properties | {"transactional.id": self.topic, "transaction.timeout.ms": 600_000}
        )
        producer.init_transactions(200)
        producer.begin_transaction()
        number = len(self.times_ms) - 1
        producer.produce(self.topic, avro_longs(number, 1, self.times_ms[number] + 1), partition=partition)
        assert producer.flush(200) == 0
        yield
        producer.abort_transaction(200)

    def expected(self, ids):
        """The joined features of these messages, with 0 for null."""
        inside = [[d for d in _DELAYS_MS.get(each, ()) if 0 <= d <= WITHIN_MS] for each in range(_CYCLE)]
        counts = np.array([len(each) for each in inside])[ids % _CYCLE]
        delays = np.array([min(each, default=0) for each in inside])[ids % _CYCLE]
        changes, times_ms = np.zeros_like(ids), np.frombuffer(self.times_ms, np.int64)[ids]
        table = np.array(self._changes)
        for owner in range(OWNERS):
            own, rows = table[table[:, 0] == owner], ids % OWNERS == owner
            changes[rows] = np.append(0, own[:, 1])[own[:, 2].searchsorted(times_ms[rows], side="right")]
        return {self.topic: np.minimum(counts, 1), "count": counts, "delay": delays, "change": changes}
