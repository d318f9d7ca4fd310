import shutil

from headrace.shards.dataset import Dataset
from tests.cli.desk import headrace
from tests.ingest.rig import Rig, events
from tests.joins.shop import click, customer, impression, now_ms

DAY_MS = 86_400_000


def test_a_running_service_compacts_and_expires_and_a_failure_does_not_stop_it(
    broker, topic, tmp_path, caplog
):
    broker.create_topic(topic, 2)
    rig = Rig(broker, topic, tmp_path)
    rig.output |= {"compact": True, "roll": {"records": 2}}
    rig.topic_settings["retain"] = "30d"
    rig.send(events(range(4)), timestamp=now_ms() - 40 * DAY_MS)
    rig.send(events(range(4, 12)), 1)

    def passes_until(condition, what):
        running.wait_for(lambda: condition() or rig.clock.advance(3600), what)

    with rig.running() as running:
        running.wait_for_metric("committed_records_total", 12)
        passes_until(lambda: len(rig.shards()) == 1 and Dataset(rig.path).totals.expired.rows, "one shard")
        passes_until(lambda: Dataset(rig.path).totals.expired.rows == {0: 4}, "the old rows to go")
        assert sorted(rig.ids()) == list(range(4, 12))

        (damaged := rig.path / "_summaries/changes/9999999999.json").write_text("{")
        passes_until(lambda: "could not be maintained" in caplog.text, "a warning")
        rig.send(events([12, 13]))
        running.wait_for_metric("committed_records_total", 14)
        damaged.unlink()
        rig.clock.advance(40 * DAY_MS / 1000)
        passes_until(lambda: not rig.shards(), "all to expire")
    assert headrace("verify", rig.path).code == 0


def test_replayed_rows_are_joined_once_and_replayed_labels_change_no_joined_row(shop):
    shop.output |= {"compact": True, "roll": {"records": 2}}
    for role in ("impressions", "clicks"):
        shop.topics[role]["where"] = "CAST(request[2:] AS INTEGER) >= 0"
    shop.send_rows("customers", [customer(1, 7)])
    shop.send_rows("clicks", [click(0), click(1), click(2, request="late")])
    shop.send_rows(
        "impressions", [impression(0), impression(1), impression(2, request="late"), impression(3)], 1
    )
    shop.send_rows("impressions", [impression(4), impression(5)])
    shop.run_to_end()
    assert shop.column("clicks") == {0: 1, 1: 1, 3: 0, 4: 0, 5: 0}
    assert len(list(shop.path.glob("data/*"))) == 1

    for role in ("clicks", "impressions"):
        del shop.topics[role]["where"]
        assert (
            headrace("replay", shop.write_config(), role).line("Replayed")
            == "Replayed 1 dead letter as 1 record."
        )
    shop.topics["impressions"]["retain"] = "1d"
    shop.run_to_end()
    assert (shop.column("clicks")[2], len(shop.joined()), shop.skipped()) == (1, 6, {})
    assert shop.dataset("impressions").shards() == []

    shutil.rmtree(shop.path.with_name("impressions") / "_summaries")
    shop.join["retain"] = "1d"
    shop.run_to_end()
    assert (shop.joined(), shop.dataset("ctr").totals.expired.rows) == ({}, {0: 2, 1: 3, 99_999: 1})
