"""When a row is joined, and when a bounded run has finished."""

from tests.joins.shop import MINUTE_MS, WITHIN_MS, click, customer, impression

WAIT_MS = WITHIN_MS + MINUTE_MS
HOUR_MS = 60 * MINUTE_MS


def taken(shop, name="ctr"):
    return sum(log.next_offset for log in shop.dataset(name).partitions.values())


def test_a_row_waits_for_its_window_and_its_lateness_to_the_millisecond(offline):
    offline.store("impressions", [impression(1), impression(2, 1)])
    for at, rows in ((WAIT_MS - 1, 0), (WAIT_MS, 1), (WAIT_MS + 1, 2)):
        offline.set_time(at)
        assert offline.run_join()
        assert taken(offline) == rows


def test_a_lagging_partition_of_either_input_holds_rows_back(offline):
    offline.store("impressions", [impression(1, user=7)])
    offline.store("clicks", [click(2, 10 * HOUR_MS)])
    offline.send_rows("clicks", [click(1)], partition=1)
    offline.send_rows("customers", [customer(5, 7)])
    with offline.opened() as join:
        for lagging in (("clicks", 1), ("customers", 0)):
            offline.take_steps(join, is_finishing=True)
            assert (taken(offline), join.has_finished) == (0, False)
            offline.commit(*lagging)
        offline.take_steps(join, is_finishing=True)
        assert join.has_finished
    assert (offline.column("clicks"), offline.column("customers.change")) == ({1: 1}, {1: 5})


def test_an_old_row_that_comes_late_waits_for_the_labels_that_came_before_it(offline):
    offline.store("impressions", [impression(1)])
    with offline.opened() as join:
        offline.take_steps(join)
        offline.send_rows("clicks", [click(2)])
        offline.store("impressions", [impression(2)])
        offline.take_steps(join)
        offline.commit("clicks")
        offline.take_steps(join)
    assert offline.column("clicks") == {1: 0, 2: 1}


def test_a_dataset_that_always_trails_its_topic_lets_rows_through(offline):
    offline.store("impressions", [impression(1)])
    offline.send_rows("clicks", [click(1)])
    with offline.opened() as join:
        for number in range(40):  # More samples than are kept.
            offline.take_steps(join)
            offline.send_rows("clicks", [click(100 + number)], partition=1)
        offline.commit("clicks", 0)
        offline.take_steps(join)
    assert offline.column("clicks") == {1: 1}


def test_a_label_topic_that_was_made_again_is_not_taken_for_an_idle_one(offline):
    offline.store("impressions", [impression(1)])
    offline.store("clicks", [click(2)])
    offline.broker.create_topic("clicks", 2)
    offline.broker.id = "second"
    assert not offline.run_join()
    assert taken(offline) == 0


def test_a_bounded_run_waits_for_the_partitions_that_it_does_not_hold(offline):
    offline.store("impressions", [impression(1), impression(2, HOUR_MS)])
    offline.set_time(WAIT_MS)
    assert offline.run_join()
    offline.set_time(WAIT_MS + MINUTE_MS)
    with offline.opened() as idle:
        offline.take_steps(idle, is_finishing=True, partitions=())
        assert not idle.has_finished
        assert offline.run_join()  # No row is due, and only its new cutoff can say so.
        offline.take_steps(idle, is_finishing=True, partitions=())
        assert idle.has_finished


def test_a_bounded_run_ends_after_lateness_was_raised(offline):
    offline.store("impressions", [impression(1), impression(2, 5 * HOUR_MS)])
    offline.set_time(2 * HOUR_MS)
    assert offline.run_join()
    offline.join["lateness"] = "1h"
    offline.store("impressions", [impression(3)])
    assert offline.run_join()
    offline.set_time(10 * HOUR_MS)
    assert offline.run_join()
    assert offline.joined().keys() == {1, 2, 3}


def test_a_join_waits_for_the_join_that_is_its_label_and_no_longer(offline):
    offline.settings["joins"]["next"] = {
        "rows": "impressions",
        "labels": {"ctr": {"key": "user", "within": "10m"}},
        "features": {"include": ["id", "at", "ctr-count"]},
    }
    times_ms = 0, 5 * MINUTE_MS, HOUR_MS, HOUR_MS + 9 * MINUTE_MS
    offline.store("impressions", [impression(id, at, user=7) for id, at in enumerate(times_ms)])
    offline.set_time(WAIT_MS)
    offline.run_join()
    offline.set_time(HOUR_MS + WAIT_MS)
    offline.run_join("next")
    assert taken(offline, "next") == 0
    assert offline.run_join() and offline.run_join("next")
    assert offline.column("ctr-count", "next") == {0: 2, 1: 1}
    offline.set_time(10 * HOUR_MS)
    assert offline.run_join() and offline.run_join("next")
    assert offline.column("ctr-count", "next") == {0: 2, 1: 1, 2: 2, 3: 1}
