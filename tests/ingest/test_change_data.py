"""Debezium topics through the service, while their tables change."""

from datetime import datetime

import pytest
import yaml

import headrace
from tests.decode.envelope.tables import (
    BIGINT,
    CONVERTERS,
    INT,
    NUMERIC,
    TEXT,
    TIMESTAMP_3,
    TIMESTAMP_6,
    decimal,
    event,
    event_schema,
    nullable,
    numeric,
    struct,
    unscaled,
)
from tests.docs import examples
from tests.training.test_docs import run_examples

PAGE = "docs/change-data.md"


class Table:
    """Its `columns` and `source` may be changed between events."""

    def __init__(self, rig, converter, topic, **columns):
        self.rig, self.converter, self.topic = rig, converter, topic
        self.columns, self.source, self.producer = columns, ["db"], rig.producer()

    def send(self, op, **row):
        key = self.converter.write(struct("shop.orders.Key", id=self.columns["id"]), {"id": row["id"]})
        value = self.converter.write(event_schema(self.columns, self.source), event(op, row, self.source))
        for each in [value, None] if op == "d" else [value]:
            self.producer.produce(self.topic, each, key, partition=row["id"] % 2)
        assert self.producer.flush(60) == 0


def stored_rows(path, **options):
    table = headrace.read_shards(str(path), **options).to_arrow().read_all()
    return sorted(table.to_pylist(), key=lambda row: row["id"])


def versions(rig):
    """File 0 has no features."""
    return len(list(rig.path.glob("_features/?????.json"))) - 1


@pytest.mark.parametrize("kind", CONVERTERS)
def test_a_table_changes_while_the_service_runs(rig, registry, kind):
    converter = CONVERTERS[kind](registry)
    rig.use_registry(registry)
    rig.topic_settings.update(converter.settings, envelope="debezium", evolve=True, key={"format": kind})
    table = Table(rig, converter, rig.topic, id=INT, note=TEXT, city=TEXT, total=decimal(2), at=TIMESTAMP_3)
    table.send("r", id=0, note="a", city="Oslo", total=unscaled("1.25"), at=1000)
    with rig.running() as running:
        running.wait_for_metric("decoded_records_total", 1)
        table.columns |= {"id": BIGINT, "total": decimal(3), "at": TIMESTAMP_6}
        table.source = ["database", "lsn"]
        table.send("c", id=2**40, note="b", city="Rome", total=unscaled("0.125"), at=2_000_999)
        running.wait_for_metric("decoded_records_total", 2)
        assert versions(rig) == 1

        table.columns |= {"age": nullable(INT), "fee": decimal(1) | {"default": unscaled("0.5")}}
        row = {"total": unscaled("2.000"), "at": 3_000_000, "age": 30, "fee": unscaled("1.5")}
        table.send("c", id=2, note="c", city="Bern", **row)
        del table.columns["city"]
        table.send("u", id=4, note="d", **row)
        table.columns |= {"note": nullable(TEXT), "total": NUMERIC}
        table.send("d", id=6, note=None, **row | {"total": numeric("0.0001")})
        running.wait_for_metric("decoded_records_total", 5)
        running.stop()
    table.send("c", id=8, note="e", **row | {"total": numeric("9")})
    rig.run_to_end()

    names = ("id", "cdc-op", "note", "city", "total", "at", "age", "fee")
    rows, seconds = stored_rows(rig.path), [datetime(1970, 1, 1, 0, 0, each) for each in range(4)]
    assert [tuple(map(row.get, names)) for row in rows] == [
        (0, "r", "a", "Oslo", 1.25, seconds[1], None, 0.5),
        (2, "c", "c", "Bern", 2.0, seconds[3], 30, 1.5),
        (4, "u", "d", None, 2.0, seconds[3], 30, 1.5),
        (6, "d", None, None, 0.0001, seconds[3], 30, 1.5),
        (8, "c", "e", None, 9.0, seconds[3], 30, 1.5),
        (2**40, "c", "b", "Rome", 0.125, seconds[2], None, 0.5),
    ]
    assert all(row["kafka-key.id"] == row["id"] for row in rows) and not rig.dead_letters()
    assert versions(rig) == 4
    live = headrace.read_kafka(rig.write_config(), rig.topic).to_arrow().read_all()
    assert sorted(live.to_pylist(), key=lambda row: row["id"]) == rows


def test_a_delete_lands_in_the_split_of_its_row(rig, registry):
    rig.use_registry(registry)
    rig.topic_settings.update(
        envelope="debezium", splits={"by": "id", "fractions": {"train": 0.5, "eval": 0.5}}
    )
    table = Table(rig, CONVERTERS["avro"](registry), rig.topic, id=INT)
    for op in "cd":
        for each in range(12):
            table.send(op, id=each)
    rig.run_to_end()
    for split in ("train", "eval"):
        rows = stored_rows(rig.path, split=split)
        created, deleted = ([row["id"] for row in rows if row["cdc-op"] == op] for op in "cd")
        assert created and created == deleted


def test_the_guide(rig, registry, monkeypatch):
    (settings,) = map(yaml.safe_load, examples(PAGE, "yaml"))
    rig.settings.update(settings, kafka=rig.kafka, schema_registry=registry.properties)
    monkeypatch.chdir(rig.folder)
    rig.broker.create_topic("shop.public.orders", 2)
    table = Table(rig, CONVERTERS["avro"](registry), "shop.public.orders", id=INT, total=NUMERIC)
    for each, total in enumerate(("20.00", "3.10", "7.25"), 1):
        table.send("r", id=each, total=numeric(total))
    table.send("d", id=2, total=numeric("0"))
    table.columns |= {"id": BIGINT, "coupon": nullable(TEXT)}
    table.send("u", id=1, total=numeric("25.50"), coupon="SPRING")
    table.send("c", id=5_000_000_000, total=numeric("0.125"), coupon=None)
    rig.run_to_end()
    run_examples(PAGE, {})
