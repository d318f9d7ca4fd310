import shutil

import pytest

import headrace
from headrace.config import load_config
from headrace.errors import ConfigError, HeadraceError
from headrace.shards.dataset import Dataset
from tests.ingest.rig import encode
from tests.maintenance.orders import DAY_MS, SCHEMA, both_formats, counting, ids_of


@both_formats
def test_whole_shards_and_dead_letters_go_once_they_are_past_their_age(orders, caplog):
    orders.topic["folders"] = "day"
    orders.write(range(5), days_old=40, bad={2})
    orders.write(range(5, 10), days_old=20, bad={7})
    orders.write(range(10, 15), 1, days_old=31)
    snapshot, under_way = orders.snapshot(), orders.reader()

    result = orders.retain(30)

    assert (result.records, result.dead_letters) == (9, 1)
    orders.assert_sound([5, 6, 8, 9], letters=1)
    assert len(list(orders.path.glob("data/*"))) == 1, "empty folders are left"
    assert headrace.statistics(orders.location, snapshot=snapshot)["id"].count == 4
    assert "most recently by `retain`" in caplog.text
    assert len(ids_of(under_way)) == 13

    orders.clock.advance(DAY_MS / 1000)
    orders.retain(30)
    assert ids_of(under_way) == [5, 6, 8, 9]
    orders.write([15])
    assert orders.dataset().partitions[0].next_offset == 11


def test_one_young_row_or_letter_keeps_its_file(orders):
    times_ms = [orders.now_ms - 9 * DAY_MS, orders.now_ms] * 2
    values = [encode(orders.order(id, is_bad=id > 1), SCHEMA) for id in range(4)]
    orders.write_values(values, timestamps_ms=times_ms)
    orders.retain(1)
    orders.assert_sound([0, 1], letters=2)


def test_rows_and_letters_with_no_time_are_as_old_as_their_commit(orders):
    orders.write(range(2), at=1, bad={1})
    assert orders.retain(1).records == 0
    orders.clock.advance(2 * DAY_MS / 1000)
    orders.retain(1)
    orders.assert_sound([])


def test_a_state_from_before_is_refused_by_name_but_not_between_epochs(orders):
    orders.write_many(2, days_old=9)
    orders.write_many(2, first=10)
    batches = orders.reader(batch_size=2)
    between_epochs = batches.state_dict()
    next(iter(batches))
    state = batches.state_dict()
    orders.retain(1)
    with pytest.raises(HeadraceError, match=r"`retain` \(change 1\)"):
        orders.reader(batch_size=2).load_state_dict(state)
    batches.load_state_dict(between_epochs)
    assert sorted(ids_of(batches)) == list(range(10, 20))


@both_formats
def test_a_merged_file_is_divided_once_and_compaction_then_keeps_its_parts_apart(orders):
    for day in range(20):
        orders.write([2 * day], days_old=day + 0.5)
        orders.write([2 * day + 1], 1, days_old=day + 0.5)
    assert orders.compact().files_now == 1

    assert orders.retain(10).records == 20

    orders.assert_sound(range(20))
    assert orders.compact().files_now == 10
    orders.clock.advance(DAY_MS / 1000)
    before = set(orders.files())
    assert orders.retain(10).records == 2
    assert set(orders.files()) < before


def test_shards_that_were_deleted_by_hand_leave_the_log_too(orders):
    orders.write_many(2, days_old=9, bad={0})
    for folder in ("data", "dead-letters"):
        shutil.rmtree(orders.path / folder)
    snapshot = orders.snapshot()
    orders.clock.advance(2 * DAY_MS / 1000)
    orders.retain(1)
    orders.assert_sound([])
    assert orders.ids(snapshot=snapshot) == []


def test_a_dead_letter_file_whose_entry_is_gone_is_a_problem_and_no_more(orders):
    for number in range(33):
        orders.write([number], days_old=9, bad={0})
    (orders.path / "_log/00000/0000000001.json").unlink()
    assert orders.retain(1).records == 32
    assert list(orders.problems) == orders.files("dead-letters") != []


def test_opening_reads_nothing_of_what_has_expired(orders):
    orders.write([1000], days_old=-500)  # One wrong clock keeps a shard at the start of the log.
    for number in range(300):
        orders.write([number], days_old=(300 - number) / 10)
        if number % 10 == 9:
            orders.retain(1.05)
    store = orders.store()
    calls = counting(store)

    assert len(Dataset(store).shards()) == 11

    assert len([path for path in calls["read"] if not path.startswith(("_features", "_begun"))]) <= 13
    expected = orders.rows()
    shutil.rmtree(orders.path / "_summaries")
    assert orders.rows() == expected


@pytest.mark.parametrize("place", ["topics.custom*", "joins.known"])
def test_it_is_refused_on_a_lookups_table(place):
    table = "known" if place == "joins.known" else "customers"
    topics = {name: {"time": "at", "format": "json"} for name in ("orders", "custom*")}
    joins = {
        "known": {"rows": "customers", "labels": {"orders": {"key": "id", "within": "1m"}}},
        "full": {"rows": "orders", "lookups": {table: {"key": "id"}}},
    }
    (topics | joins)[place.partition(".")[2]]["retain"] = "30d"
    with pytest.raises(ConfigError, match=rf"{place.replace('*', '.')}\.retain: joins.full looks rows up"):
        load_config({"kafka": {"bootstrap.servers": "x:1"}, "topics": topics, "joins": joins})
