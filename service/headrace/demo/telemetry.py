"""Made-up vehicle telemetry, in which a failing engine runs hot and loses oil pressure."""

import io
import random
import time
from collections.abc import Iterator
from typing import Any

import fastavro

TOPIC = "vehicles"
PARTITIONS = 6
MESSAGES = 20_000

_GEARS = ["PARK", "LOW", "DRIVE", "OVERDRIVE"]
_ENGINE = {
    "type": "record",
    "name": "Engine",
    "fields": [
        {"name": "rpm", "type": "float"},
        {"name": "coolant_celsius", "type": "float"},
        {"name": "oil_kpa", "type": ["null", "float"], "default": None},
    ],
}
SCHEMA = {
    "type": "record",
    "name": "Reading",
    "namespace": "headrace.demo",
    "fields": [
        {"name": "vehicle", "type": "string"},
        {"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "speed_kph", "type": "float"},
        {"name": "gear", "type": {"type": "enum", "name": "Gear", "symbols": _GEARS}},
        {"name": "engine", "type": _ENGINE},
        {"name": "tyre_kpa", "type": {"type": "array", "items": "float"}},
        {"name": "fault_codes", "type": {"type": "array", "items": "string"}},
        {"name": "failing", "type": "boolean"},
    ],
}

_VEHICLES = 500
_FAILING_SHARE = 0.3
_SILENT_OIL_SENSOR_SHARE = 0.1
_KPH_PER_GEAR = 35
_TRUNCATE_EVERY = 4000


def messages() -> Iterator[tuple[bytes, bytes]]:
    """Yield keys and Avro bodies for ever. A few bodies are truncated, so that there are dead letters."""
    rng, schema = random.Random(0), fastavro.parse_schema(SCHEMA)
    while True:
        for number in range(1, _TRUNCATE_EVERY + 1):
            reading, body = _reading(rng), io.BytesIO()
            fastavro.schemaless_writer(body, schema, reading)
            if number == _TRUNCATE_EVERY:
                body.truncate(body.tell() // 2)
            yield reading["vehicle"].encode(), body.getvalue()


def _reading(rng: random.Random) -> dict[str, Any]:
    failing = rng.random() < _FAILING_SHARE
    speed_kph = max(0.0, rng.gauss(70, 35))
    rpm = 800 + 22 * speed_kph + rng.gauss(0, 120)
    oil_kpa = 180 + rpm / 20 - 70 * failing + rng.gauss(0, 25)
    return {
        "vehicle": f"van-{rng.randrange(_VEHICLES):03}",
        "time": round(time.time() * 1000),
        "speed_kph": speed_kph,
        "gear": _GEARS[min(1 + int(speed_kph / _KPH_PER_GEAR), len(_GEARS) - 1) if speed_kph else 0],
        "engine": {
            "rpm": rpm,
            "coolant_celsius": 82 + speed_kph / 12 + 9 * failing + rng.gauss(0, 4),
            "oil_kpa": None if rng.random() < _SILENT_OIL_SENSOR_SHARE else oil_kpa,
        },
        "tyre_kpa": [rng.gauss(240, 6) for _ in range(4)],
        "fault_codes": rng.sample(["P0128", "P0217", "P0522"], rng.choice([0, 0, 1, 2] if failing else [0])),
        "failing": failing,
    }
