"""Joins inside the service, on the embedded broker."""

import json
import logging
import threading

import pytest
from typer.testing import CliRunner

from headrace.cli import app
from headrace.errors import HeadraceError
from headrace.joins.step import StepWriter
from headrace.joins.watermarks import Watermarks
from tests.decode.envelope.tables import BIGINT, CONVERTERS, event, event_schema
from tests.ingest.rig import encode
from tests.joins.shop import LONG_AGO_MS, MINUTE_MS, WITHIN_MS, click, customer, impression, now_ms
from tests.servers.process import wait_until
from tests.steps.support import SHOWN_AT, schema_of

HOUR_MS = 60 * MINUTE_MS


@pytest.fixture(autouse=True)
def _quick_and_told(shop, caplog):
    shop.output["roll"] = {"age": "0.2s"}
    caplog.set_level(logging.INFO)


def wait_for_rows(running, count, name="ctr"):
    running.wait_for_metric("join_committed_records_total", count, join=name)


def test_a_bounded_run_joins_the_closed_rows_of_an_entry_and_the_service_the_rest(shop, caplog):
    now = now_ms() - LONG_AGO_MS
    next_year = now + 365 * 24 * HOUR_MS
    shop.send_rows("impressions", [impression(1, now), impression(2), impression(3, next_year)])
    shop.send_rows("clicks", [click(2), click(3, next_year + 1), click(3, now + 1)])
    shop.run_to_end()
    assert (len(shop.dataset("impressions").shards()), shop.column("clicks")) == (1, {2: 1})
    assert "ctr: 1 row joined, and 2 still wait for their windows to close" in caplog.text

    shop.send_rows("clicks", [click(1, now + WITHIN_MS)])
    shop.kafka["group.id"] = "later"
    with shop.running() as running:
        running.wait_for_metric("committed_records_total", 1, topic="clicks")
        shop.clock.advance(3600)
        wait_for_rows(running, 2)
    assert shop.column("clicks-count") == {1: 1, 2: 1, 3: 1}
    shown = json.loads(running.service.monitor.features_json("ctr"))
    assert [each["mean"] for each in shown["features"] if each["name"] == "clicks-count"] == [1]


def test_a_bounded_run_ends_while_labels_keep_arriving(shop, monkeypatch):
    shop.output["roll"] = {"age": "1h"}
    shop.send_rows("impressions", [impression(1)])
    shop.send_rows("clicks", [click(1)])
    sample = Watermarks.sample

    def sample_between_labels(watermarks):
        shop.send_rows("clicks", [click(1)], partition=1)
        taken = sample(watermarks)
        shop.send_rows("clicks", [click(9)], partition=2)
        return taken

    monkeypatch.setattr(Watermarks, "sample", sample_between_labels)
    with shop.running(until_end=True) as running:
        wait_until(lambda: shop.send_rows("clicks", [click(9)]) or running.ended.is_set(), "the end", 60)
        assert running.result()
    assert shop.column("clicks-count")[1] >= 2


def test_a_step_that_is_stuck_holds_up_no_topic_and_a_stop_cuts_its_query_short(shop, monkeypatch):
    shop.output["spool_dir"] = str(spool := shop.folder / "spool")
    (spool / "headrace-spool-of-a-killed-run" / "spilled").mkdir(parents=True)
    is_stuck = threading.Event()

    def write_for_ever(self, step, target, connection, *_):
        is_stuck.set()
        connection.sql("SELECT max(hash(range)) FROM range(100000000000)").fetchall()

    shop.send_rows("impressions", [impression(1)])
    with monkeypatch.context() as patch, shop.running() as running:
        patch.setattr(StepWriter, "write", write_for_ever)
        running.wait_for(is_stuck.is_set, "a step")
        shop.send_rows("impressions", [impression(2)])
        running.wait_for_metric("committed_records_total", 2, topic="impressions")
        assert running.stop() is False
    assert not list(spool.iterdir())
    shop.run_to_end()
    assert shop.joined().keys() == {1, 2}


@pytest.mark.parametrize("damaged", ["impressions/data/*", "ctr/_features/00000.json"])
def test_a_join_stops_alone_and_a_bounded_run_then_fails(shop, damaged):
    joins = shop.settings["joins"]
    shop.settings["joins"] = {"ctr": shop.join | {"lateness": "36500d"}}
    shop.send_rows("impressions", [impression(1)])
    shop.run_to_end()
    [file] = shop.path.parent.glob(damaged)
    file.write_bytes(file.read_bytes()[:-9])
    shop.settings["joins"], shop.kafka["group.id"] = joins, "later"
    shop.send_rows("clicks", [click(1)])
    result = CliRunner().invoke(app, ["run", str(shop.write_config()), "--until-end"])
    assert result.exit_code == 1
    assert "Join ctr has stopped, and the topics go on" in result.output and file.name in result.output
    assert len(shop.dataset("clicks").shards()) == 1


def test_a_bounded_run_does_not_wait_for_a_label_topic_that_has_stopped(shop, caplog):
    shop.topics["clicks"]["on_error"] = "stop"
    shop.send_rows("impressions", [impression(1)])
    shop.send([b"\2", *shop.values("clicks", [click(1)])], topic="clicks")
    with pytest.raises(HeadraceError, match=r"clicks\[0\] offset 0"):
        shop.run_to_end()
    assert "0 rows joined, and 1 still waits for the topic clicks, which is not being read" in caplog.text


def test_it_follows_inputs_that_appear_under_a_glob_and_evolve(shop, registry, caplog):
    def send(topic, fields, row):
        schema = schema_of(fields | {"at": SHOWN_AT})
        shop.send([encode(row, schema, shop.register(registry, schema, f"{topic}-{row['at']}"))], topic=topic)

    def items(**members):
        return {"type": "array", "items": schema_of(members) | {"name": "Item"}}

    shop.settings["schema_registry"] = registry.properties
    shop.settings["topics"] = {"shop.*": {"time": "at", "evolve": True}}
    shop.settings["joins"] = {
        "ctr": {"rows": "shop.seen", "labels": {"shop.bought": {"key": "id", "within": "1s"}}}
    }
    old = {"id": "long", "note": "string", "items": items(sku="long")}
    new = {"id": "long", "note": ["null", "string"], "items": items(sku="long", size="long"), "age": "long"}
    for name in ("shop.seen", "shop.bought"):
        shop.broker.create_topic(name)
    send("shop.seen", old, impression(1, note="a", items=[{"sku": 1}]))
    shop.run_to_end()
    assert "0 rows joined, and 1 still waits for the features of shop.bought" in caplog.text

    shop.kafka["group.id"] = "later"
    with shop.running() as running:
        send("shop.bought", old, impression(1, note="b", items=[{"sku": 2}]))
        wait_for_rows(running, 1)
        send("shop.bought", new, impression(2, 5, note=None, items=[{"sku": 4, "size": 5}], age=6))
        send("shop.seen", new, impression(2, 5, note=None, items=[{"sku": 7, "size": 8}], age=9))
        wait_for_rows(running, 2)
    rows = shop.joined()
    names = [side + name for side in ("", "shop.bought.") for name in ("note", "items.size", "age")]
    assert [[rows[id][name] for name in names] for id in (1, 2)] == [
        ["a", [None], None, "b", [None], None],
        [None, [8], 9, None, [5], 6],
    ]


def test_a_delete_in_a_debezium_table_ends_its_lookup(shop, registry):
    converter = CONVERTERS["avro"](registry)
    shop.settings["schema_registry"] = registry.properties
    shop.settings["topics"]["customers"] = {"envelope": "debezium", "features": {"metadata": ["timestamp"]}}
    for change, op in enumerate("cudc"):
        value = converter.write(
            event_schema({"id": BIGINT, "change": BIGINT}), event(op, customer(change, 7))
        )
        values = [value, None] if op == "d" else [value]
        shop.send(values, topic="customers", timestamp=LONG_AGO_MS + 10 * change)
    shop.send_rows("impressions", [impression(at, at, user=7) for at in (-1, 0, 19, 20, 29, 30)])
    shop.run_to_end()
    assert shop.column("customers.change") == {-1: None, 0: 0, 19: 1, 20: None, 29: None, 30: 3}


def test_one_bounded_run_finishes_joins_of_joins(shop):
    shop.settings["joins"] = {
        "as-rows": {"rows": "ctr", "lookups": {"customers": {"key": {"clicks.click": "id"}}}},
        "as-label": {"rows": "customers", "labels": {"ctr": {"key": {"id": "user"}, "within": "1h"}}},
        "as-lookup": {"rows": "customers", "lookups": {"ctr": {"key": {"change": "user"}}}},
        "ctr": {"rows": "impressions", "labels": shop.join["labels"]},
    }
    fresh = impression(3, now_ms() - LONG_AGO_MS, user=7)
    shop.send_rows("impressions", [impression(1, 10, user=7), fresh])
    shop.send_rows("impressions", [impression(2, 20, user=7)], partition=1)
    shop.send_rows("clicks", [click(7, 20, request="r2")])
    shop.send_rows("customers", [customer(5, 7, 0), customer(7, 8, 30)])
    shop.run_to_end()
    assert shop.column("customers.change", "as-rows") == {1: None, 2: 5}
    assert shop.column("ctr-count", "as-label") == {7: 2, 8: 0}
    assert shop.column("ctr.clicks", "as-lookup") == {7: None, 8: 1}
