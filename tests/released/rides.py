"""The messages that the dataset in format-1/ was written from. They must not change."""

import io
import json
from pathlib import Path

import fastavro
from confluent_kafka import Producer

FOLDER = Path(__file__).with_name("format-1")
SCHEMA = json.loads((FOLDER / "ride.avsc").read_text())
TOPIC, PARTITIONS = "rides", 2
STORED = 30
FIRST_WITH_TIP = 20
BAD, TOMBSTONE, UNDATED = 5, 6, 7
NEW_YEAR_MS, HOUR_MS = 1_767_225_600_000, 3_600_000


def ride(number):
    """As it reads back. The schema had no `tip` at first, so the early ones have its default."""
    return {
        "id": number,
        "driver": f"driver-{number % 5}",
        "fare": None if number % 4 == 0 else 10 + number / 3,
        "place": [number / 2, -number / 4],
        "legs": [list(range(length)) for length in range(number % 4)],
        "tip": 1.5 if number < FIRST_WITH_TIP else number / 8,
    }


def good(count):
    return [ride(number) for number in range(count) if number not in (BAD, TOMBSTONE)]


def send(broker, numbers, schema=SCHEMA):
    producer = Producer(broker.properties | {"enable.idempotence": True})
    for number in numbers:
        body = io.BytesIO()
        fastavro.schemaless_writer(body, schema, ride(number))
        producer.produce(
            TOPIC,
            {BAD: b"\x02", TOMBSTONE: None}.get(number, body.getvalue()),
            key=b"%d" % number,
            headers=[("source", b"test")],
            partition=number % PARTITIONS,
            timestamp=1 if number == UNDATED else NEW_YEAR_MS + number * HOUR_MS,
        )
    assert producer.flush(60) == 0
