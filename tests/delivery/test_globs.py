"""Globs in `topics`, on Apache Kafka."""

import pytest

from tests.ingest.globs import Shop
from tests.ingest.rig import events


@pytest.fixture
def shop(kafka, topic, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.ingest.watch._WATCH_SECONDS", 0.2)
    return Shop(kafka, topic, tmp_path)


def names(running):
    return [each["name"].rpartition(".")[2] for each in running.service.monitor.status()["topics"]]


@pytest.mark.parametrize("assignor", ["cooperative-sticky", "range"])
def test_replicas_that_notice_a_topic_at_different_moments(shop, assignor):
    shop.kafka["partition.assignment.strategy"] = assignor
    old, new, sent = f"{shop.topic}.old", f"{shop.topic}.new", {"old": [], "new": []}
    producer = shop.producer()

    def send_until(condition, *topics):
        def send():
            for name in topics:
                ids = range(len(sent[name]), len(sent[name]) + 10)
                sent[name] += ids
                for each, value in zip(ids, events(ids), strict=True):
                    producer.produce(f"{shop.topic}.{name}", value, partition=each % 2)
            return producer.flush(60) == 0 and condition()

        quick.wait_for(send, "the replicas")

    def holding(topic):
        return [each.metric("assigned_partitions", topic=topic) for each in (quick, slow)]

    shop.topic_settings["start"] = "latest"
    shop.broker.create_topic(old, 2)
    with shop.running() as quick, shop.running() as slow:
        quick.wait_for(lambda: holding(old) == [1, 1], "both to join")
        slow_watch = slow.service._loop._watch
        slow_watch._match_globs = lambda: None
        shop.broker.create_topic(new, 2)
        send_until(lambda: quick.metric("committed_records_total", topic=new), "old", "new")
        assert holding(new) == [2, 0]
        del slow_watch._match_globs
        slow.wait_for(lambda: names(slow) == ["old", "new"], "the second replica to notice")
        send_until(lambda: slow.service._loop._topic_set.is_settled, "old", "new")
        quick.stop()
        quick = slow
        send_until(lambda: slow.metric("committed_records_total", topic=new), "old", "new")
        slow.service.finish()
        assert slow.result()
    assert shop.datasets() == sent


def test_a_deleted_topic_is_let_go_and_its_name_can_be_used_again(shop):
    shop.output["roll"] = {"age": "1h"}
    name = f"{shop.topic}.orders"
    shop.add("orders", [1])
    with shop.running() as running:
        running.wait_for_metric("uncommitted_records", 1)
        shop.broker.delete_topic(name)
        running.wait_for(lambda: not names(running), "the topic to go")
        assert [each["severity"] for each in running.service.monitor.status()["problems"]] == ["notice"]
        assert shop.datasets() == {"orders": [1]}

        shop.add("orders", [2, 3])
        running.wait_for_metric("topic_stopped", 1)
        assert "deleted and made again" in running.service.monitor.status()["problems"][0]["cause"]
    (shop.folder / "out" / name).rename(shop.folder / "out" / f"{shop.topic}.earlier")
    shop.run_to_end()
    assert shop.datasets() == {"earlier": [1], "orders": [2, 3]}


def test_a_topic_matches_once_it_may_be_seen_and_stops_if_it_may_not_be_read(shop):
    user = shop.broker.user_with(group=["Read"])
    shop.kafka |= user
    shop.add("orders", [1])
    with shop.running() as running:
        running.wait_for(lambda: running.service.monitor.why_not_ready() is None, "readiness")
        assert not names(running)
        shop.broker.grant(user, topic=["Describe"])
        running.wait_for_metric("topic_stopped", 1)
        assert "may not use topic" in running.service.monitor.status()["problems"][0]["cause"]
        assert running.stop() is False


@pytest.mark.parametrize("is_named", [False, True])
def test_a_static_member_reads_a_topic_that_was_added_while_it_restarted(shop, is_named):
    def add(name, ids):
        shop.add(name, ids)
        if is_named:
            shop.settings["topics"][f"{shop.topic}.{name}"] = shop.topic_settings

    shop.kafka |= {"group.instance.id": "only", "session.timeout.ms": 60_000}
    add("old", [1])
    shop.run_to_end()
    add("new", [2])
    with shop.running(until_end=True) as running:
        assert running.result(20)
    assert shop.datasets() == {"old": [1], "new": [2]}
