"""Impressions, their clicks and a table of customers, as any number of distinct Avro messages."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import POOL, WORDS, Json, avro_workload, record
from headrace.messages import Messages

ROWS_PER_DAY, DAY_MS = 10_000_000, 86_400_000
FIRST_MS = 1_700_000_000_000
ROWS_PER_CLICK = 10
CUSTOMERS = 1_000_000
PARTITIONS = 4

_TIME = {"type": "long", "logicalType": "timestamp-millis"}
_LONGEST_DELAY_MS = 600_000
_BLOCK = 50_000
_ID_CHARS, _TIME_BYTES = 16, 6
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


class Stream(NamedTuple):
    """Each message is its ids and its time, which are made for it, and then other fields from a pool."""

    name: str
    ids: tuple[str, ...]
    others: Json

    @property
    def schema(self) -> Json:
        return record("Row", **dict.fromkeys(self.ids, "string"), at=_TIME, **self.others)


IMPRESSIONS = Stream(
    "impressions",
    ("request", "user"),
    {"item": "long", "channel": "string", "position": "int", "price": "float", "score": "float"},
)
CLICKS = Stream("clicks", ("request",), {"x": "int", "y": "int", "channel": "string"})
TABLE = Stream("customers", ("user",), {"age": "int", "spend": "float", "channel": "string"})


def topic_settings(stream: Stream, folder: Path) -> dict[str, Any]:
    (path := folder / f"{stream.name}.avsc").write_text(json.dumps(stream.schema))
    return {"framing": "none", "schema": str(path), "time": "at"}


def blocks(stream: Stream, rows: range) -> Iterator[tuple[int, Messages]]:
    """The stream's messages for these impressions, or these customers, in runs for one partition each."""
    pool, step = _pool(stream), ROWS_PER_CLICK if stream is CLICKS else 1
    for start in rows[:: _BLOCK * PARTITIONS * step]:
        for partition in range(PARTITIONS):
            stop = min(start + _BLOCK * PARTITIONS * step, rows.stop)
            numbers = np.arange(start + partition * step, stop, PARTITIONS * step)
            bodies = np.hstack(
                [*_ids(stream, numbers), _varints(_times_ms(stream, numbers)), pool[numbers % len(pool)]]
            )
            yield partition, Messages.of(bodies.view(f"V{bodies.shape[1]}").ravel().tolist())


def _ids(stream: Stream, numbers: np.ndarray) -> list[np.ndarray]:
    users = numbers if stream is TABLE else numbers * 7919 % CUSTOMERS
    return [_strings(numbers if name == "request" else users) for name in stream.ids]


def _times_ms(stream: Stream, numbers: np.ndarray) -> np.ndarray:
    if stream is TABLE:
        return FIRST_MS - 1 - numbers
    shown_ms = FIRST_MS + numbers * DAY_MS // ROWS_PER_DAY
    return shown_ms + (numbers * 104_729 % _LONGEST_DELAY_MS if stream is CLICKS else 0)


def _strings(numbers: np.ndarray) -> np.ndarray:
    digits = (numbers.astype(np.uint64) * _SCRAMBLE)[:, None] >> np.arange(0, 64, 4, np.uint64) & np.uint64(
        15
    )
    return np.hstack([np.full((len(numbers), 1), 2 * _ID_CHARS, np.uint8), _HEX[digits]])


def _varints(values: np.ndarray) -> np.ndarray:
    groups = ((2 * values)[:, None] >> 7 * np.arange(_TIME_BYTES) & 0x7F).astype(np.uint8)
    groups[:, :-1] |= 0x80
    return groups


def _pool(stream: Stream) -> np.ndarray:
    """Those of the most common size, so that messages can be made as the rows of a matrix."""
    rng = random.Random(0)
    draw = {"long": lambda: rng.randrange(2**20), "int": lambda: rng.randrange(60), "float": rng.random}
    rows = [
        {name: draw[kind]() if kind in draw else rng.choice(WORDS) for name, kind in stream.others.items()}
        for _ in range(POOL)
    ]
    bodies = avro_workload(stream.name, [record("Rest", **stream.others)], rows, 0).bodies
    [(size, _)] = Counter(map(len, bodies)).most_common(1)
    return np.array([list(each) for each in bodies if len(each) == size], np.uint8)
