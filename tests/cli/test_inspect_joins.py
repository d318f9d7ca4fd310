import json

from tests.cli.desk import headrace
from tests.joins.shop import Shop, click, impression


def test_a_join_shows_its_inputs_its_dropped_rows_and_no_offsets(broker, topic, tmp_path):
    shop = Shop(broker, topic, tmp_path)
    shop.join["where"] = "if(id = 2, request, id::text)::int < 8"
    shop.send_rows("impressions", [impression(id, id) for id in range(10)])
    shop.send_rows("clicks", [click(1, 5000)])
    shop.run_to_end()

    shown = headrace("inspect", shop.path)
    assert shown.line("impressions rows") and shown.line("clicks label request 30m")
    assert shown.line("customers lookup user = id") and shown.line("Dropped: 2 rows by `where`")
    assert shown.line("partition rows taken") and shown.line("0 10 7 1")
    assert "partition 0 row 2" in " ".join(shown.out.split()) and "offset" not in shown.out
    found = json.loads(headrace("inspect", shop.path, "--json").out)
    assert found["join"] == {
        "rows": "impressions",
        "labels": {"clicks": {"key": {"request": "request"}, "within_seconds": 1800}},
        "lookups": {"customers": {"key": {"user": "id"}}},
    }
    assert (found["time"], found["versions"][0]["steps"]["where"]) == ("at", shop.join["where"])
    (tmp_path / "baseline.json").write_text(json.dumps(found))
    compared = headrace("drift", shop.path, tmp_path / "baseline.json", "--last", "99999d")
    assert compared.code == 0 and compared.line("Now: 7 sampled rows") and compared.line("clicks values 0.00")
    assert json.loads(headrace("inspect", shop.path.with_name("clicks"), "--json").out)["join"] is None


def test_rows_that_expired_or_have_no_known_label_are_among_the_dropped(broker, topic, tmp_path):
    shop = Shop(broker, topic, tmp_path)
    joins = shop.settings.pop("joins")
    shop.send_rows("impressions", [impression(1)])
    shop.send_rows("clicks", [click(1, 5000)])
    shop.run_to_end()
    for shard in tmp_path.glob("out/*/data/**/*.tfrecord"):
        shard.unlink()
    shop.settings["joins"] = joins
    shop.send_rows("impressions", [impression(2), impression(3)])
    shop.run_to_end()
    assert headrace("inspect", shop.path).line("Dropped: 2 rows as `unlabelled`, 1 row as `expired`")
