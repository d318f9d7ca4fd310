"""The messages behind the datasets in format-2/, and what was done to them. None of it may change."""

import json
from pathlib import Path

from confluent_kafka import Producer

FOLDER = Path(__file__).with_name("format-2")
STORED = 30
FIRST_WITH_CITY = 20
EXPIRED = range(4)
"""They were from 2020, and `retain` removed them once they were joined."""
REPLAYED, DROPPED, BAD = (9, 22), 10, 11
ERASED_DRIVER = "driver-2"
NEW_YEAR_MS, HOUR_MS, SIX_YEARS_MS = 1_767_225_600_000, 3_600_000, 6 * 365 * 86_400_000


def message(number):
    time_ms = NEW_YEAR_MS + number * HOUR_MS - SIX_YEARS_MS * (number in EXPIRED)
    seats = "two" if number in REPLAYED else str(number % 3)
    city = {"city": f"city-{number % 2}"} if number >= FIRST_WITH_CITY else {}
    return {"id": number, "driver": f"driver-{number % 5}", "at": time_ms, "seats": seats, **city}


def row(number):
    """As it reads back. Every third trip has a tip."""
    count = None if number in REPLAYED else number % 3
    return {"city": None} | message(number) | {"count": count, "tips": int(number % 3 == 0)}


def kept(count):
    """In the join. The topic's own dataset lacks those that have expired too."""
    rows = [row(number) for number in range(count) if number not in (DROPPED, BAD)]
    return [each for each in rows if each["id"] >= STORED or each["driver"] != ERASED_DRIVER]


def send(broker, numbers):
    producer = Producer(broker.properties | {"enable.idempotence": True})
    for number in numbers:
        trip = message(number)
        value = b"{" if number == BAD else json.dumps(trip).encode()
        producer.produce("trips", value, partition=number % 2, timestamp=trip["at"])
        if number % 3 == 0:
            producer.produce("tips", json.dumps({"id": number, "at": trip["at"] + 1}).encode(), partition=0)
    assert producer.flush(60) == 0
