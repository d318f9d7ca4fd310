"""The commands and the live readers, with a config that has globs."""

import pytest

from headrace import kafka_dataset, read_kafka
from tests.cli.desk import Desk, headrace, record


@pytest.fixture
def desk(tmp_path, broker, registry):
    desk = Desk(tmp_path, broker, "shop.orders", registry=registry)
    desk.settings["topics"] = {"shop.*": desk.topic_settings}
    return desk


def test_a_matched_topic_is_produced_to_checked_and_read(desk):
    desk.use_schema(record("Order", id="long"))
    desk.settings["topics"]["mall.*"] = {}
    assert desk.produce(desk.write_lines([{"id": 1}, {"id": 2}])).out == "Sent 2 records to shop.orders.\n"
    checked = desk.check()
    assert checked.code == 0
    assert checked.line("ok config") == "ok config: 2 globs"
    assert checked.line("ok shop.*") == "ok shop.*: it matches 1 topic"
    assert "matches no topic" in checked.line("warning mall.*")
    assert "decoded 2 of 2" in checked.line("ok shop.orders: decoded")
    for read in (read_kafka, kafka_dataset):
        assert [list(batch["id"]) for batch in read(desk.config, "shop.orders")] == [[1, 2]]
    assert "is a glob" in headrace("produce", desk.config, "shop.*", desk.folder / "rows.jsonl").err


def test_check_reads_the_schema_of_a_glob_that_matches_nothing(desk):
    desk.settings["topics"] = {"mall.*": {"schema": str(desk.write("bad.avsc", "{"))}}
    checked = desk.check()
    assert (checked.code, "bad.avsc" in checked.line("failed mall.*")) == (2, True)


def test_the_demo_sends_to_a_topic_that_the_glob_matches(desk, monkeypatch):
    monkeypatch.setattr("headrace.demo.telemetry.MESSAGES", 3)
    desk.broker.create_topic("shop.demo")
    assert headrace("demo", "--send-to", desk.config).out == "Sent 3 messages to shop.demo.\n"
    desk.settings["topics"] = {"shop.?": {}}
    assert "Put a topic's name first" in headrace("demo", "--send-to", desk.config).err
