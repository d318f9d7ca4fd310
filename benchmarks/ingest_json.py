"""JSON, flat and nested: Kafka to shards, and then decoding alone beside simdjson's parse."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import simdjson

from benchmarks.contest import HEADRACE, PYTHON_LOOP
from benchmarks.decode import BATCH, BATCHES
from benchmarks.ingest import compare
from benchmarks.measure import Sample, alternate, timed
from benchmarks.report import print_results
from benchmarks.stage import Stage
from benchmarks.workloads import POOL, WORDS, Json, Workload, mixed_fields, mixed_rows
from headrace.config import TopicConfig
from headrace.decode.topic import TopicDecoder
from headrace.messages import Messages

SIMDJSON = "simdjson, parsing only"
GOALS = {PYTHON_LOOP: 6}

_PASSES = 50
_JSON_TYPES = {"float": "number", "double": "number", "long": "integer", "int": "integer"}
_PLAIN_WORDS = [
    "the",
    "parcel",
    "came",
    "late",
    "but",
    "was",
    "well",
    "packed",
    "and",
    "works",
    "as",
    "described",
]
_OTHER_WORDS = ['"fine"', "\n", "C:\\temp", "größer", "très", "доставка", "配送が早い", "👍"]
_OTHER_SHARE = 0.1
_CITIES = ["Lisbon", "Leeds", "São Paulo", "München", "Austin", "東京"]


def flat() -> Workload:
    """The rows of the nullable workload."""
    fields = mixed_fields(20)
    properties = {name: {"type": [_JSON_TYPES.get(kind, kind), "null"]} for name, kind in fields.items()}
    bodies = [json.dumps(row, separators=(",", ":")).encode() for row in mixed_rows(fields)]
    schema = {"type": "object", "properties": properties}
    return Workload("json", [json.dumps(schema)], bodies, 1_000_000, "json")


def nested() -> Workload:
    """Orders with text. Half are compact UTF-8, and half as Python writes by default, with \\u escapes."""
    rng = random.Random(0)

    def text(least: int, most: int) -> str:
        pools = (
            _OTHER_WORDS if rng.random() < _OTHER_SHARE else _PLAIN_WORDS
            for _ in range(rng.randint(least, most))
        )
        return " ".join(map(rng.choice, pools))

    def line() -> Json:
        return {
            "sku": rng.randrange(10**9),
            "title": text(2, 5),
            "price": round(rng.random() * 99, 2),
            "tags": rng.sample(WORDS, rng.randrange(3)),
        }

    def order(index: int) -> Json:
        address = {"city": rng.choice(_CITIES), "lat": rng.uniform(-90, 90), "lon": rng.uniform(-180, 180)}
        return {
            "id": index,
            "customer": {
                "id": f"{rng.getrandbits(128):032x}",
                "member": rng.random() < 0.5,
                "address": address,
            },
            "lines": [line() for _ in range(rng.randint(1, 5))],
            "coupon": rng.choice([None, None, "SPRING"]),
            "review": text(5, 40),
        }

    address = _object(city="string", lat="number", lon="number")
    item = _object(sku="integer", title="string", price="number", tags=_array({"type": "string"}))
    schema = _object(
        id="integer",
        customer=_object(id="string", member="boolean", address=address),
        lines=_array(item),
        coupon=["string", "null"],
        review="string",
    )
    styles: list[dict[str, Any]] = [{"ensure_ascii": False, "separators": (",", ":")}, {}]
    bodies = [json.dumps(order(index), **styles[index % len(styles)]).encode() for index in range(POOL)]
    return Workload("json-nested", [json.dumps(schema)], bodies, 1_000_000, "json")


def _object(**members: Any) -> Json:
    properties = {name: each if isinstance(each, dict) else {"type": each} for name, each in members.items()}
    return {"type": "object", "properties": properties, "required": list(members)}


def _array(items: Json) -> Json:
    return {"type": "array", "items": items}


def run(stage: Stage, scale: float, rounds: int) -> None:
    for workload in (flat(), nested()):
        compare(stage, workload, scale, rounds, GOALS)
        results = alternate(_decoders(workload, stage.folder, max(1, int(_PASSES * scale))), rounds)
        print_results(f"Decoding alone: {workload.name}", results)


def _decoders(workload: Workload, folder: Path, passes: int) -> dict[str, Callable[[], Sample]]:
    """Both start from a list of bytes. Headrace ends with columns, and simdjson with its own tree."""
    batches = [workload.bodies[index * BATCH : (index + 1) * BATCH] for index in range(BATCHES)]
    (schema := folder / "schema.json").write_text(*workload.schemas)
    decoder = TopicDecoder(workload.name, TopicConfig(format="json", framing="none", schema=schema), None)
    decoder.adopt(decoder.propose(None))
    parse = simdjson.Parser().parse

    def decode_batch(batch: list[bytes]) -> int:
        return len(decoder.decode(Messages.of(batch)).batch)

    def parse_batch(batch: list[bytes]) -> int:
        for body in batch:
            parse(body)
        return len(batch)

    assert all(decode_batch(batch) == parse_batch(batch) for batch in batches)
    return {
        HEADRACE: lambda: timed(lambda: sum(map(decode_batch, batches * passes))),
        SIMDJSON: lambda: timed(lambda: sum(map(parse_batch, batches * passes))),
    }
