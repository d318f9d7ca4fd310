"""How read_kafka divides a topic between ranks in lock step, and between a loader's workers."""

from itertools import chain, islice

import pytest

import headrace
from headrace.chunked.envelope import HEADER
from headrace.chunked.sending import pieces
from headrace.readers.options import Worker
from headrace.readers.reader import Share
from tests.readers.test_kafka import EVERY_ID, read, restored, saved
from tests.training.trips import BAD, encode, id_batches, ids, trip


def ranks(trips, count, **options):
    """As the PyTorch adapter makes them."""
    everyone = [read(trips, features="id", **options) for _ in range(count)]
    for number, batches in enumerate(everyone):
        batches._reader.set_extent(everyone[0]._reader.extent())
        batches._reader.divide(Share(rank=Worker(number, count)))
    return everyone


def take(everyone, steps):
    return [id for batches in everyone for id in ids(islice(batches, steps))]


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize(("rows", "steps", "left_out"), [(24, 2, 0), (26, 2, 2), (28, 3, 0), (2, 0, 2)])
def test_in_a_bounded_range_ranks_take_equal_steps(trips, caplog, cache, rows, steps, left_out):
    found = list(map(id_batches, ranks(trips.send(range(rows)), 3, batch_size=4, cache=cache)))
    assert list(map(len, found)) == [steps] * 3
    assert all(len(batch) == 4 for batches in found for batch in batches[:-1])
    every = list(chain(*chain(*found)))
    assert len(every) == len(set(every)) == rows - left_out
    assert (f"leaving out {left_out} records" in caplog.text) == bool(left_out)


def test_a_rank_that_opened_later_reads_rank_0s_range(trips):
    first, later = read(trips.send(range(4))), read(trips.send(range(4, 9)))
    later._reader.set_extent(first._reader.extent())
    assert ids(later) == ids(first)


def test_in_a_bounded_range_one_ranks_state_serves_all_but_no_other_count(fleet):
    before = ranks(fleet, 2, batch_size=70)
    found, state = take(before, 2), saved(before[0])
    after = [restored(each, state) for each in ranks(fleet, 2, batch_size=70)]
    assert sorted(found + take(after, None)) == EVERY_ID
    with pytest.raises(headrace.HeadraceError, match="is for 2 ranks, and this reader has 3"):
        restored(ranks(fleet, 3, batch_size=70)[0], state)
    with pytest.raises(headrace.HeadraceError, match="is for 2 ranks, and this reader has 1"):
        ids(restored(read(fleet, features="id", batch_size=70), state))


def test_in_a_stream_no_rank_waits_for_a_quiet_partition_or_starves_on_even_offsets(trips):
    trips.send_values(chain(*([encode(trip(id)), None] for id in range(24))), partition=1)
    assert sorted(take(ranks(trips, 2, stop=None, batch_size=4), 3)) == list(range(24))


def test_in_a_stream_no_rank_gets_a_step_that_another_lacks(trips):
    """Three partitions with one row each hold no whole round, so those rows come after the others."""
    everyone = ranks(trips.send(range(3)), 2, stop=None, batch_size=1)
    trips.send([5])
    assert take(everyone, 1) == [2, 5]
    trips.send([3, 4])
    assert sorted(take(everyone, 2)) == [0, 1, 3, 4]


def test_in_a_stream_each_rank_resumes_from_its_own_state_after_any_step(trips):
    trips.settings["framing"] = "container"
    first, *others = pieces(trips.container(map(trip, range(20, 25))), "group", 300)
    trips.send_values([first[1]], headers=[(HEADER, first[0])])
    for start in range(0, 20, 5):
        trips.send_values([trips.container(map(trip, range(start, start + 5))), BAD], start % 2)
    for header, value in others:
        trips.send_values([value], headers=[(HEADER, header)])
    trips.send_values([trips.container(map(trip, [25, 26]))], 1)

    found, states = [], [saved(each) for each in ranks(trips, 3, stop=None, batch_size=3)]
    for _ in range(3):
        everyone = list(map(restored, ranks(trips, 3, stop=None, batch_size=3), states))
        found, states = found + take(everyone, 1), list(map(saved, everyone))
    assert sorted(found) == list(range(27))
    with pytest.raises(headrace.HeadraceError, match="is for rank 0, and this is rank 1"):
        restored(everyone[1], states[0])


def test_of_a_loaders_workers_the_first_reads_everything(fleet):
    workers = [read(fleet, features="id") for _ in range(2)]
    for number, batches in enumerate(workers):
        batches._reader.divide(Share(loader=Worker(number, 2)))
    assert list(map(ids, workers)) == [ids(read(fleet)), []]


def test_a_shard_is_refused_in_lock_step(fleet):
    with pytest.raises(headrace.HeadraceError, match=r"shard: .* unequal steps"):
        ranks(fleet, 2, shard=(0, 2))
    with pytest.raises(headrace.HeadraceError, match=r"shard: .* unequal steps"):
        read(fleet, shard=(1, 2))._reader.set_extent(read(fleet, shard=(0, 2))._reader.extent())
