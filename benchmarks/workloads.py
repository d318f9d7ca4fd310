"""The messages that contenders read. A workload is a pool of distinct messages, which a topic repeats."""

import csv
import io
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import fastavro

DATA = Path(__file__).parent.parent.parent / "shared" / "data"
POOL = 10_000
EMBEDDING_SIZE = 256
WORDS = ["web", "android", "ios", "kiosk", "partner-api", "call-centre"]

Json = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    name: str
    schemas: list[str]
    """The writers' schemas, as a registry holds them. The last is also the reader's."""
    bodies: list[bytes]
    """Without a registry prefix. Body i is written with schema `i % len(schemas)`."""
    messages: int
    """How many a topic holds: about 2 to 4 seconds of Headrace's work."""
    format: str = "avro"
    framing: str = "confluent"
    compression: str = "none"
    """The producer's."""


def lz4(workload: Workload) -> Workload:
    return replace(workload, name=f"{workload.name}-lz4", compression="lz4")


def avro_workload(name: str, schemas: list[Json], rows: list[Json], messages: int) -> Workload:
    parsed = [fastavro.parse_schema(schema) for schema in schemas]
    bodies = []
    for index, row in enumerate(rows):
        body = io.BytesIO()
        fastavro.schemaless_writer(body, parsed[index % len(parsed)], row)
        bodies.append(body.getvalue())
    return Workload(name, [json.dumps(schema) for schema in schemas], bodies, messages)


def record(name: str, /, **fields: Any) -> Json:
    """A field that can be null has null as its default."""
    return {
        "type": "record",
        "name": name,
        "fields": [
            {"name": key, "type": kind} | ({"default": None} if isinstance(kind, list) else {})
            for key, kind in fields.items()
        ],
    }


def array(items: Any) -> Json:
    return {"type": "array", "items": items}


def mixed_fields(count: int) -> dict[str, str]:
    """Of every 20: 8 floats, 4 doubles, 3 longs, 2 ints, 2 strings and a boolean."""
    kinds = ["float"] * 8 + ["double"] * 4 + ["long"] * 3 + ["int"] * 2 + ["string"] * 2 + ["boolean"]
    return {f"field_{index:04}": kinds[index * 7 % len(kinds)] for index in range(count)}


def mixed_rows(fields: dict[str, str], count: int = POOL, null_share: float = 0.1) -> list[Json]:
    rng = random.Random(0)
    draw: dict[str, Callable[[], Any]] = {
        "float": lambda: rng.gauss(50, 20),
        "double": rng.random,
        "long": lambda: rng.randrange(2**40),
        "int": lambda: rng.randrange(1000),
        "string": lambda: rng.choice(WORDS),
        "boolean": lambda: rng.random() < 0.5,
    }
    return [
        {name: None if rng.random() < null_share else draw[kind]() for name, kind in fields.items()}
        for _ in range(count)
    ]


@cache
def car_sensor() -> Workload:
    schema = json.loads((DATA / "car-sensor" / "cardata-v1.avsc").read_text())
    kinds = {field["name"]: {"float": float, "int": int}[field["type"]] for field in schema["fields"]}
    with (DATA / "car-sensor" / "car-sensor-data.csv").open() as file:
        rows = [{name: kind(row[name]) for name, kind in kinds.items()} for row in csv.DictReader(file)]
    return avro_workload("car-sensor", [schema], rows, 2_000_000)


@cache
def nullable(width: int = 20) -> Workload:
    """The wider it is, the fewer messages it has, so that a topic's bytes stay the same."""
    fields = mixed_fields(width)
    schema = record("Event", **{name: ["null", kind] for name, kind in fields.items()})
    rows = mixed_rows(fields, POOL * 20 // width)
    return avro_workload(f"nullable-{width}", [schema], rows, 2_000_000 * 20 // width)


@cache
def embedding() -> Workload:
    rng = random.Random(0)
    rows = [
        {
            "id": index,
            "label": rng.randrange(10),
            "embedding": [rng.gauss(0, 1) for _ in range(EMBEDDING_SIZE)],
        }
        for index in range(POOL)
    ]
    schema = record("Item", id="long", label="int", embedding=array("float"))
    return avro_workload("embedding", [schema], rows, 1_000_000)


@cache
def nested() -> Workload:
    rng = random.Random(0)

    def line() -> Json:
        discounts = [{"code": rng.choice(WORDS), "rate": rng.random()} for _ in range(rng.randrange(3))]
        note = rng.choice([None, None, "gift"])
        return {"sku": rng.randrange(10**9), "price": rng.random() * 99, "note": note, "discounts": discounts}

    discount = record("Discount", code="string", rate="float")
    item = record("Line", sku="long", price="float", note=["null", "string"], discounts=array(discount))
    schema = record("Order", id="long", channel="string", lines=array(item))
    rows = [
        {"id": index, "channel": rng.choice(WORDS), "lines": [line() for _ in range(rng.randint(1, 9))]}
        for index in range(POOL)
    ]
    return avro_workload("nested", [schema], rows, 1_000_000)


@cache
def ztf() -> Workload:
    containers = [path.read_bytes() for path in sorted((DATA / "ztf-alerts").glob("ZTF*.avro"))]
    schema = fastavro.reader(io.BytesIO(containers[-1])).metadata["avro.schema"]
    return Workload("ztf", [schema], containers, 12_000, framing="container")


@cache
def versions() -> Workload:
    """Each version adds two fields, and the second has its fields in another order."""
    fields = mixed_fields(20)
    kinds = [(name, ["null", kind]) for name, kind in fields.items()]
    schemas = [record("Event", **dict(each)) for each in (kinds[:16], reversed(kinds[:18]), kinds)]
    return avro_workload("versions", schemas, mixed_rows(fields), 2_000_000)
