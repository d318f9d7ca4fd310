"""Rows whose label cannot be known are dropped and counted, and no others are."""

import pytest

from headrace.joins.inputs import InputDataset
from tests.joins.shop import MINUTE_MS, WITHIN_MS, click, impression

HOUR_MS, LATENESS_MS = 60 * MINUTE_MS, MINUTE_MS


def kept(shop, times_ms):
    """Each row's id is its time."""
    shop.store("impressions", [impression(at, at) for at in times_ms])
    assert shop.run_join()
    rows = sorted(shop.joined())
    assert shop.skipped().get("unlabelled", 0) == len(times_ms) - len(rows)
    return rows


def expire(shop, role, index):
    dataset = shop.dataset(role)
    (shop.path.with_name(role) / dataset.shards()[index].path).unlink()


def test_a_partition_that_starts_late_lacks_the_time_before_it(offline):
    offline.store("clicks", [click(-1, 0)], partition=0)
    offline.lose_rows("clicks", [click(0, HOUR_MS + 5)], partition=1)
    offline.store("clicks", [click(-2, HOUR_MS), click(-3, 5 * HOUR_MS)], partition=1)
    edge = HOUR_MS + LATENESS_MS
    assert kept(offline, [0, HOUR_MS + 1, edge, edge + 1]) == [edge + 1]


def test_a_partition_that_is_stored_from_its_start_lacks_nothing(offline):
    offline.store("clicks", [click(-1, 5 * HOUR_MS)])
    assert kept(offline, [0]) == [0]


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_a_gap_lacks_the_time_between_the_labels_on_each_side(offline, file_format):
    offline.output["format"] = file_format
    offline.store("clicks", [click(-1, 0), click(-2, 2 * HOUR_MS)])
    offline.lose_rows("clicks", [click(-3, 3 * HOUR_MS)])
    offline.store("clicks", [click(-4, 4 * HOUR_MS), click(-5, 0), click(-6, 9 * HOUR_MS)])
    first, last = 2 * HOUR_MS - LATENESS_MS - WITHIN_MS, 4 * HOUR_MS + LATENESS_MS
    assert kept(offline, [first - 1, first, 3 * HOUR_MS, last, last + 1]) == [first - 1, last + 1]


def test_an_expired_shard_lacks_its_own_time(offline):
    for hour in (0, 2, 4):
        offline.store("clicks", [click(-1, hour * HOUR_MS), click(-2, (hour + 1) * HOUR_MS)])
    expire(offline, "clicks", 1)
    first, last = 2 * HOUR_MS - WITHIN_MS, 3 * HOUR_MS
    assert kept(offline, [first - 1, first, last, last + 1]) == [first - 1, last + 1]


def test_a_join_as_a_label_lacks_what_it_dropped(offline):
    offline.settings["joins"]["next"] = {
        "rows": "impressions",
        "labels": {"ctr": {"key": "request", "within": "1m"}},
    }
    offline.lose_rows("clicks", [click(-1)])
    offline.store("clicks", [click(-2, HOUR_MS)])
    assert kept(offline, [0, 2 * HOUR_MS]) == [2 * HOUR_MS]
    assert offline.run_join("next")
    assert (offline.column("ctr", "next"), offline.skipped("next")) == ({2 * HOUR_MS: 1}, {"unlabelled": 1})


def test_rows_whose_shards_have_expired_are_counted(offline):
    for first in (0, 10, 20):
        offline.store("impressions", [impression(first), impression(first + 1, 5 * HOUR_MS)])
    expire(offline, "impressions", 0)
    offline.set_time(HOUR_MS)
    assert offline.run_join()
    expire(offline, "impressions", 1)
    offline.set_time(10 * HOUR_MS)
    assert offline.run_join()
    assert (offline.joined().keys(), offline.skipped()) == ({10, 20, 21}, {"expired": 3})


def test_shards_from_before_time_was_set_are_read_only_for_a_step(offline, monkeypatch):
    joins = offline.settings.pop("joins")
    for settings in offline.topics.values():
        del settings["time"]
    offline.store("impressions", [impression(1), impression(2)])
    offline.store("clicks", [click(1, 5), click(2, WITHIN_MS + 1)])
    offline.settings["joins"] = joins
    for settings in offline.topics.values():
        settings["time"] = "at"
    with monkeypatch.context() as patch, offline.opened() as join:
        patch.delattr(InputDataset, "read")  # The service does this much before it begins to consume.
        join.follow_inputs()
    assert offline.run_join()  # Their writers have not recorded `time` yet, either.
    assert offline.column("clicks") == {1: 1, 2: 0}
