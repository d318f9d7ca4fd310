"""Globs in `topics`, on the embedded broker."""

import threading

import pytest

from headrace.errors import AccessDenied, ConfigError
from headrace.ingest.service import Service
from tests.ingest.globs import Shop
from tests.ingest.rig import BAD, SCHEMA, events


@pytest.fixture
def shop(broker, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.ingest.watch._WATCH_SECONDS", 0.1)
    shop = Shop(broker, "shop", tmp_path)
    shop.use_consumer_protocol()  # The embedded broker takes seconds over a classic rebalance.
    return shop


def titles(running):
    return [problem["title"] for problem in running.service.monitor.status()["problems"]]


def test_it_waits_for_a_first_topic_and_then_takes_more(shop):
    shop.topic_settings["start"] = "latest"
    with shop.running() as running:
        running.wait_for(lambda: running.service.monitor.why_not_ready() is None, "readiness")
        assert titles(running) == ["No topic matches shop.*"]
        shop.broker.create_topic("shopping")
        for name in ("orders", "users"):
            shop.add(name, range(5))
            running.wait_for_metric("committed_records_total", 5, topic=f"shop.{name}")
        shop.send(events([5]), topic="shop.orders")
        running.wait_for_metric("committed_records_total", 11)
        topics = running.service.monitor.status()["topics"]
        assert [(each["name"], each["glob"]) for each in topics] == [
            ("shop.orders", "shop.*"),
            ("shop.users", "shop.*"),
        ]
        assert titles(running) == []
    assert shop.datasets() == {"orders": list(range(6)), "users": list(range(5))}


def test_latest_skips_only_what_preceded_the_globs_first_run(shop):
    shop.topic_settings["start"] = "latest"
    shop.add("old", [1])
    shop.run_to_end()
    shop.send(events([2]), topic="shop.old")
    shop.add("made-while-down", [3])
    shop.run_to_end()
    assert shop.datasets() == {"old": [2], "made-while-down": [3]}


def test_an_exact_name_wins(shop):
    shop.settings["topics"]["shop.strict"] = shop.topic_settings | {"on_error": "skip"}
    for name in ("strict", "other"):
        shop.add(name, [1])
        shop.send([BAD], topic=f"shop.{name}")
    shop.run_to_end()
    assert [path.parts[-3] for path in shop.folder.glob("out/*/dead-letters/*")] == ["shop.other"]


def test_a_bounded_run_keeps_to_the_topics_that_it_began_with(shop, decoder_answers):
    assert shop.run_to_end().metric("read_messages_total") == 0
    shop.add("first", [1])
    with shop.running(until_end=True) as running:
        running.wait_for_metric("assigned_partitions", 1)
        shop.add("second", [2])
        running.wait_for(lambda: "shop.second" in running.service._loop._watch.matches, "a listing")
        decoder_answers.set()
        assert running.result()
    assert shop.datasets() == {"first": [1]}


def test_a_mistake_that_one_topic_shows_stops_only_that_topic(shop, registry):
    shop.use_registry(registry)
    shop.topic_settings["features"] = {"overrides": {"note": {"name": "text"}}}
    for name in ("early", "late"):
        shop.register(registry, SCHEMA | {"fields": SCHEMA["fields"][:1]}, f"shop.{name}-value")
    good = shop.register(registry, SCHEMA, "shop.good-value")
    shop.add("early", [])
    with shop.running() as running:
        running.wait_for_metric("topic_stopped", 1)
        shop.add("late", [])
        running.wait_for_metric("topic_stopped", 2)
        shop.add("good", [1], good)
        running.wait_for_metric("committed_records_total", 1)
        problems = running.service.monitor.status()["problems"]
        assert titles(running) == ["shop.early has stopped", "shop.late has stopped"]
        assert all("overrides" in each["cause"] for each in problems)
        assert running.stop() is False
    shop.settings["topics"] = {"shop.e*": shop.topic_settings}
    with pytest.raises(ConfigError, match=r"shop\.early.*overrides"):
        shop.run_to_end()


def test_a_globs_own_schema_file_is_read_at_once(shop):
    shop.topic_settings["schema"] = str(shop.folder / "missing.avsc")
    with shop.running() as running, pytest.raises(ConfigError, match=r"missing\.avsc"):
        running.result()


def test_topics_that_cannot_be_opened_yet_hold_up_no_other(shop, monkeypatch):
    is_allowed, has_asked, answers, open_sink = (*(threading.Event() for _ in range(3)), Service._open_sink)

    def open_slowly(service, topic):
        if topic.startswith("shop.denied") and not is_allowed.is_set():
            raise AccessDenied("store", "not this prefix")
        if topic == "shop.slow":
            has_asked.set()
            answers.wait()
        return open_sink(service, topic)

    monkeypatch.setattr(Service, "_open_sink", open_slowly)
    monkeypatch.setattr("headrace.ingest.topic_set._GATHER_SECONDS", 0)
    with shop.running() as running:
        running.wait_for(
            lambda: running.service._loop and not running.service._loop._outages.is_starting, "it"
        )
        for name in ("denied-1", "denied-2", "slow"):
            shop.add(name, [1])
        running.wait_for(has_asked.is_set, "the slow topic")
        shop.add("quick", [1])
        running.wait_for_metric("committed_records_total", 1, topic="shop.quick")
        assert running.metric("dependency_errors_total", dependency="store") >= 2
        is_allowed.set()
        answers.set()
        running.wait_for_metric("committed_records_total", 4)
