import pytest

from headrace.config import load_config
from headrace.errors import Conflict, ShardRemoved
from headrace.joins.inputs import InputDataset
from headrace.maintenance.commit import Changer
from headrace.maintenance.compact import compact
from headrace.maintenance.erase import Erasure, in_join_order
from headrace.maintenance.holds import JoinHolds
from headrace.maintenance.retain import Retention
from headrace.maintenance.values import Values
from headrace.shards.stores.location import open_store
from tests.joins.shop import MINUTE_MS, click, customer, impression

DAY_MS = 1440 * MINUTE_MS


def changer(shop, name):
    return Changer(open_store(shop.path.with_name(name)), clock=shop.clock)


def erase(shop, names, by, *values):
    erasures = [Erasure(changer(shop, name), by, Values(values), False) for name in names]
    return [each.run().rows for each in in_join_order(erasures)]


def retain(shop, name, days):
    holds = JoinHolds(load_config(shop.settings), shop.broker, shop.clock)
    return Retention(days * DAY_MS).apply(changer(shop, name), holds.needed_of(name)).records


def test_a_running_join_is_not_disturbed_by_the_compaction_of_any_dataset(offline):
    offline.store("customers", [customer(1, 7)])
    offline.store("clicks", [click(99)])
    with offline.opened() as join:
        join.poll([0], False)
        for id in range(12):
            offline.store("impressions", [impression(id, user=7)])
            offline.store("clicks", [click(id)] * (id % 2))
            offline.store("customers", [customer(2 + id, 100 + id)])
            if id % 3 == 2:
                join.poll([0], False)
            for name in (*offline.names, "ctr") if id % 2 else ():
                compact(changer(offline, name), 2**27)
            if id % 3 == 2:
                join.advance(0, offline._connection, lambda: None)
        offline.take_steps(join)
    assert offline.column("clicks") == {id: id % 2 for id in range(12)}
    assert set(offline.column("customers.change").values()) == {1}
    assert offline.skipped() == {}


def test_rows_that_are_erased_before_they_are_joined_are_counted_as_such(offline):
    offline.store("clicks", [click(1)])
    offline.store("customers", [customer(1, 7)])
    offline.store("impressions", [impression(0), impression(1)])
    offline.run_join()
    offline.store("impressions", [impression(2)])
    offline.store("impressions", [impression(3), impression(4)])
    assert erase(offline, ["ctr", "impressions"], "id", "0", "2", "3") == [3, 1]
    assert offline.run_join()
    assert (offline.column("clicks"), offline.skipped()) == ({1: 1, 4: 0}, {"erased": 2})


@pytest.mark.parametrize("moment", ["before the check", "after the check"])
def test_a_step_that_is_under_way_does_not_bring_an_erased_row_back(offline, monkeypatch, moment):
    offline.store("clicks", [click(1)])
    offline.store("customers", [customer(1, 7)])
    offline.store("impressions", [impression(0)])
    check = InputDataset.check_not_erased

    def erase_beside(source):
        if moment == "after the check":
            check(source)
        if source.name == "customers" if moment == "after the check" else source.name == "impressions":
            monkeypatch.undo()
            erase(offline, ["impressions"] + ["ctr"] * (moment == "after the check"), "id", "1")
        if moment == "before the check":
            check(source)

    with offline.opened() as join:
        offline.take_steps(join)
        offline.store("impressions", [impression(1), impression(2)])
        monkeypatch.setattr(InputDataset, "check_not_erased", erase_beside)
        with pytest.raises((Conflict, ShardRemoved)):
            offline.take_steps(join)
        offline.take_steps(join)
    assert list(offline.joined()) == [0, 2]


def test_a_running_join_forgets_an_erased_row_of_a_lookup(offline):
    offline.store("clicks", [click(1)])
    offline.store("customers", [customer(1, 7), customer(2, 8)])
    with offline.opened() as join:
        offline.store("impressions", [impression(0, user=7)])
        offline.take_steps(join)
        erase(offline, ["customers"], "id", "7")
        offline.store("impressions", [impression(1, user=7), impression(2, user=8)])
        offline.take_steps(join)
    assert offline.column("customers.change") == {0: 1, 1: None, 2: 2}


def test_retention_leaves_the_rows_and_labels_that_a_join_has_yet_to_read(offline):
    offline.store("customers", [customer(1, 7)])
    offline.store("clicks", [click(0)])
    offline.store("clicks", [click(1, at=DAY_MS)])
    offline.store("impressions", [impression(0)])
    assert (retain(offline, "impressions", 1), retain(offline, "clicks", 1)) == (0, 0)

    offline.run_join()
    offline.send_rows("impressions", [impression(1, at=DAY_MS)])
    assert (retain(offline, "impressions", 1), retain(offline, "clicks", 1)) == (1, 0), (
        "a row is still in Kafka"
    )

    offline.commit("impressions")
    assert (retain(offline, "impressions", 1), retain(offline, "clicks", 1)) == (0, 1)
    offline.run_join()
    assert (retain(offline, "impressions", 1), retain(offline, "clicks", 1)) == (1, 1)
    assert (offline.column("clicks"), offline.skipped()) == ({0: 1, 1: 1}, {})


def test_a_late_row_whose_labels_have_expired_is_unlabelled_and_not_a_negative(offline):
    offline.store("customers", [customer(1, 7)])
    offline.store("clicks", [click(0), click(1)])
    offline.store("impressions", [impression(0)])
    offline.run_join()
    assert retain(offline, "clicks", 1) == 2
    offline.store("impressions", [impression(1), impression(2, at=DAY_MS)])
    offline.run_join()
    assert (offline.column("clicks"), offline.skipped()) == ({0: 1, 2: 0}, {"unlabelled": 1})


@pytest.mark.parametrize("removal", ["retain", "erase"])
def test_removing_the_first_labels_does_not_move_the_time_at_which_they_start(offline, removal):
    offline.store("customers", [customer(1, 7)])
    offline.lose_rows("clicks", [click(99, at=-DAY_MS)])
    offline.store("clicks", [click(0)])
    offline.store("clicks", [click(2, at=2 * DAY_MS)])
    offline.store("impressions", [impression(1, at=DAY_MS), impression(2, at=2 * DAY_MS)])
    if removal == "retain":
        assert retain(offline, "clicks", 1) == 1
    else:
        assert erase(offline, ["clicks"], "click", "0") == [1]
    offline.run_join()
    assert offline.column("clicks") == {1: 0, 2: 1}
