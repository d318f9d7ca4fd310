"""`to_torch()` under DistributedDataParallel, in two processes."""

import signal
from itertools import chain

import pytest

import headrace
from tests.docs import examples
from tests.frameworks.ranks import read, read_what_was_made_too_early, reports, run_script, running, train
from tests.training.trips import encode, trip


def shards(trips, **options):
    return trips.batches(**{"features": "id", "batch_size": 10, "shuffle": True} | options)


def live(trips, **options):
    return headrace.read_kafka(trips.config, trips.topic, features="id", batch_size=5, **options)


def send(trips, ids, partition):
    trips.send_values([encode(trip(id)) for id in ids], partition)


def trained_ids(*runs):
    return sorted(id for steps in runs for ids, _ in steps for id in ids)


@pytest.mark.parametrize(("rows", "steps", "left_out", "workers"), [(101, 5, 1, 0), (103, 6, 0, 2)])
def test_ranks_that_opened_different_snapshots_divide_rank_0s(trips, rows, steps, left_out, workers):
    first = shards(trips.send(range(rows)).ingest(roll={"records": 15}))
    later = shards(trips.send(range(rows, 200)).ingest())
    runs = reports(2 * steps + 1, train, [first, later], workers, 2)
    assert [run.pop() for run in runs] == ["end", "end"]
    epochs = [[run[start : start + steps] for run in runs] for start in (0, steps)]
    for epoch in epochs:
        found = trained_ids(*epoch)
        assert len(found) == len(set(found)) == rows - left_out and max(found) < rows
    assert sorted(ids for ids, _ in epochs[0][0]) != sorted(ids for ids, _ in epochs[1][0])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_that_is_killed_and_resumed_equals_one_that_is_not(trips, tmp_path, workers):
    """An epoch has 7 steps. The kill comes after step 11, so the checkpoint is from the second epoch."""
    trips.send(range(135)).ingest(roll={"records": 15})
    arguments = workers, 3, str(tmp_path / "checkpoint.pt")
    whole = reports(22, train, [shards(trips, seed=1)] * 2, workers, 3)
    assert trained_ids(*(run[:-1] for run in whole)) == sorted([*range(135)] * 3)

    with running(train, [shards(trips, seed=1)] * 2, *arguments, 11) as ranks:
        assert [rank.take(10) for rank in ranks] == [run[:10] for run in whole]
        assert [rank.exit_code() for rank in ranks] == [1, -signal.SIGKILL]
    trips.send(range(135, 200)).ingest()
    assert reports(13, train, [shards(trips, seed=1)] * 2, *arguments) == [run[9:] for run in whole]


def test_a_stream_trains_past_quiet_partitions_and_resumes_after_a_kill(kafka_trips, tmp_path):
    """Partition 2 has one row, which waits for a second. Partition 1 has none until the run has resumed."""
    trips, arguments = kafka_trips, (0, 1, str(tmp_path / "checkpoint-{rank}.pt"))
    send(trips, [100], partition=2)
    send(trips, range(25), partition=0)
    with running(train, [live(trips, stop=None)] * 2, *arguments, 4) as ranks:
        first = [rank.take(2) for rank in ranks]
        assert trained_ids(*first) == list(range(20))
        send(trips, range(25, 40), partition=0)
        saved = [rank.take(1) for rank in ranks]
        assert ranks[1].exit_code() == -signal.SIGKILL

    send(trips, range(40, 48), partition=1)
    send(trips, [101], partition=2)
    with running(train, [live(trips, stop=None)] * 2, *arguments) as ranks:
        rest = [rank.take(2) for rank in ranks]
    assert trained_ids(*first, *saved, *rest) == [*range(48), 100, 101]
    assert rest[0][-1][1] == rest[1][-1][1] != saved[0][-1][1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_range_of_uneven_partitions_gives_equal_steps(kafka_trips, workers):
    send(kafka_trips, range(42), partition=0)
    send(kafka_trips, [42], partition=2)
    first = live(kafka_trips)
    later = live(kafka_trips.send(range(43, 70)))
    runs = reports(11, train, [first, later], workers, 2)
    assert [run.pop() for run in runs] == ["end", "end"]
    assert trained_ids(*runs) == sorted([*range(43)] * 2)


def test_ranks_may_choose_their_own_shards(fleet):
    readers = [[shards(fleet, shard=(rank, 2)), shards(fleet, shard=(0, 1))] for rank in (0, 1)]
    readers[0].append(shards(fleet, shard=(0, 1)))  # Only one rank evaluates, and waits for no other.
    with running(read, readers) as ranks:
        (half, *wholes), (other_half, whole) = ranks[0].take(3), ranks[1].take(2)
    for batches in (half + other_half, whole, *wholes):
        assert sorted(chain(*batches)) == list(range(600))
    assert len(half) == len(other_half)


def test_every_rank_refuses_what_would_hang_or_repeat_rows(fleet):
    one_rank = shards(fleet)
    next(iter(one_rank))
    resumed = shards(fleet)
    resumed.load_state_dict(one_rank.state_dict())
    halves, peeked = [shards(fleet, shard=(rank, 2)) for rank in (0, 1)], live(fleet, stop=None)
    for batches in (halves[0], peeked):
        next(iter(batches))
    halves[0].load_state_dict(halves[0].state_dict())
    cases = {
        "would start at different steps": halves,
        "already taken batches from this stream": [peeked, live(fleet, stop=None)],
        "rank 0's reader is for batch_size=10": [shards(fleet), shards(fleet, batch_size=9)],
        "ranks have shard=(0, 2), (0, 2)": [shards(fleet, shard=(0, 2))] * 2,
        "ranks have shard=None, (1, 2)": [shards(fleet), shards(fleet, shard=(1, 2))],
        "unequal steps": [live(fleet, shard=(rank, 2)) for rank in (0, 1)],
        "the state is for world_size=1": [resumed] * 2,
    }
    for refusals in reports(len(cases), read, list(zip(*cases.values(), strict=True))):
        for expected, refusal in zip(cases, refusals, strict=True):
            assert expected in refusal


@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_a_dataset_from_before_the_group_is_refused(fleet, start_method):
    for (refusal,) in reports(1, read_what_was_made_too_early, [shards(fleet).to_torch()] * 2, start_method):
        assert "called before init_process_group()" in refusal


def test_the_manuals_example(project, tmp_path):
    (script,) = [each for each in examples("docs/pytorch.md", "python") if "init_process_group" in each]
    printed = [line for (lines,) in reports(1, run_script, [script] * 2, tmp_path) for line in lines]
    assert printed == examples("docs/pytorch.md", "text")[0].splitlines()
