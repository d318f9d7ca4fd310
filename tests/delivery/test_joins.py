"""Joins on Apache Kafka: transactions, retention, groups and S3. The chaos tests have the crashes."""

import json
import logging

import pytest

import headrace
from headrace.joins.partition import JoinPartition
from tests.joins.shop import LONG_AGO_MS, MINUTE_MS, Shop, click, customer, impression, now_ms

HOUR_MS = 60 * MINUTE_MS


@pytest.fixture
def shop(kafka, topic, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    shop = Shop(kafka, topic, tmp_path, partitions=(4, 3, 1), suffix=topic[-7:])
    shop.output["roll"] = {"age": "0.2s"}
    return shop


def counts(shop):
    return shop.column(f"{shop.names['clicks']}-count")


def test_an_open_transaction_holds_rows_back_until_it_ends(shop, caplog):
    clicks, producer = shop.names["clicks"], shop.producer({"transactional.id": shop.topic})
    producer.init_transactions(60)

    def begin_with(row):
        producer.begin_transaction()
        producer.produce(clicks, *shop.values("clicks", [row]), partition=1)
        assert producer.flush(60) == 0

    begin_with(click(3))
    producer.abort_transaction(60)
    begin_with(click(1))
    shop.send_rows("clicks", [click(2)], partition=1)
    shop.send_rows("clicks", [click(9, 10 * HOUR_MS)], partition=0)
    shop.send_rows("impressions", [impression(id) for id in (1, 2, 3)])
    with shop.running(until_end=True) as running:
        running.wait_for_metric("join_waiting_rows", 3)
        while not running.ended.wait(0.2):
            shop.clock.advance(5)
        assert running.result()
    assert f"0 rows joined, and 3 still wait for an open transaction on {clicks} to end" in caplog.text

    with shop.running() as running:
        running.wait_for_metric("join_waiting_rows", 3)
        producer.commit_transaction(60)
        running.wait_for_metric("join_committed_records_total", 3)
    assert counts(shop) == {1: 1, 2: 1, 3: 0}


def test_a_join_added_later_needs_only_the_shards(shop):
    joins = shop.settings.pop("joins")
    for settings in shop.topics.values():
        del settings["time"]
    shop.send_rows("clicks", [click(1), click(2, HOUR_MS), click(3, 2 * HOUR_MS)])
    shop.broker.delete_records(shop.names["clicks"], 0, 1)
    shop.send_rows(
        "impressions", [impression(id, at * HOUR_MS, user=7) for id, at in ((1, 0), (3, 2), (4, 2))]
    )
    shop.send_rows("customers", [customer(5, 7)])
    shop.run_to_end()
    for role, end_offset in (("impressions", 3), ("clicks", 3), ("customers", 1)):
        shop.broker.delete_records(shop.names[role], 0, end_offset)
        shop.topics[role]["time"] = "at"
    shop.settings["joins"] = joins
    shop.run_to_end()
    assert (counts(shop), shop.skipped()) == ({3: 1, 4: 0}, {"unlabelled": 1})
    assert shop.column(f"{shop.names['customers']}.change") == {3: 5, 4: 5}
    # A release that knows only format 1 would take the join for a topic.
    assert json.loads((shop.path / "_features/00000.json").read_text())["format"] == 2


def test_a_join_on_s3_outlasts_an_outage_in_the_middle_of_a_step(shop, s3, monkeypatch):
    shop.output |= {"path": (url := s3.new_url()), "options": s3.options}
    outages, commit = [s3.stop], JoinPartition.commit

    def commit_during_outage(*given):
        while outages:
            outages.pop()()
        return commit(*given)

    monkeypatch.setattr(JoinPartition, "commit", commit_during_outage)
    shop.send_rows("impressions", [impression(1), impression(2)])
    shop.send_rows("clicks", [click(2)])
    with shop.running(until_end=True) as running:
        running.wait_for_metric("dependency_down", 1)
        s3.start()
        assert running.result()
    [batch] = headrace.read_shards(f"{url}/ctr", options=s3.options)
    assert sorted(zip(batch["id"], batch[shop.names["clicks"]], strict=True)) == [(1, 0), (2, 1)]


def test_a_bounded_run_stays_to_take_over_from_a_replica_that_never_joins_its_share(shop):
    shop.kafka["partition.assignment.strategy"] = "range"  # So that each has some of every topic.
    joins = shop.settings.pop("joins")
    for id in range(4):
        shop.send_rows("impressions", [impression(id)], partition=id)
    with shop.running() as other:
        other.wait_for_metric("committed_records_total", 4)
        shop.settings["joins"] = joins
        with shop.running(until_end=True) as bounded:
            bounded.wait_for_metric("join_committed_records_total", 2)
            assert not bounded.ended.wait(1)
            other.stop()
            assert bounded.result()
    assert counts(shop) == dict.fromkeys(range(4), 0)


def test_bounded_replicas_finish_a_join_of_a_join_between_them(shop):
    now, clicks = now_ms() - LONG_AGO_MS, shop.names["clicks"]
    shop.kafka["partition.assignment.strategy"] = "range"
    shop.output["roll"] = {"age": "1h"}
    shop.settings["joins"]["next"] = {"rows": clicks, "labels": {"ctr": {"key": "request", "within": "1s"}}}
    for id in range(4):
        shop.send_rows("impressions", [impression(id), impression(10 + id, now)], partition=id)
        shop.send_rows("clicks", [click(id)], partition=id % 3)
    with shop.running(until_end=True) as first, shop.running(until_end=True) as second:
        assert first.result() and second.result()
    assert counts(shop) == dict.fromkeys(range(4), 1)
    [batch] = headrace.read_shards(shop.path.with_name("next"), features=["ctr"])
    assert batch["ctr"].tolist() == [1] * 4


def test_replicas_share_a_join_and_one_that_is_fenced_doubles_nothing(shop, caplog):
    def send(ids):
        for id in ids:
            shop.send_rows("clicks", [click(id)] * (id % 2), partition=id % 3)
            shop.send_rows("impressions", [impression(id)], partition=id % 4)

    def wait_for_rows(count, *replicas):
        metric = "join_committed_records_total"
        replicas[0].wait_for(lambda: sum(each.metric(metric) for each in replicas) >= count, f"{count} rows")

    shop.kafka["partition.assignment.strategy"] = "range"  # So that each has some of every topic.
    send(range(4))
    with shop.running() as first:
        wait_for_rows(4, first)
        with shop.running() as second:
            second.wait_for(lambda: caplog.text.count("Partitions assigned") >= 3, "a rebalance")
            send(range(4, 8))
            wait_for_rows(8, first, second)
            assert second.metric("join_committed_records_total") == 2
        first.wait_for(lambda: caplog.text.count("Partitions assigned") >= 4, "a rebalance")
        send(range(8, 12))
        wait_for_rows(10, first)
        shop.run_to_end()  # In another group, which fences every partition.
        send(range(12, 16))
        wait_for_rows(14, first)
    assert "ctr: another writer has added to the log" in caplog.text
    assert counts(shop) == {id: id % 2 for id in range(16)}
