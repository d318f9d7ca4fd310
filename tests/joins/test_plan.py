"""Whatever steps are taken, each row is in exactly one, and none before it is ready."""

import random
from collections import Counter

import numpy as np
import pytest

from headrace.config import RollConfig
from headrace.joins.inputs import END_OF_TIME_MS
from headrace.joins.plan import Readiness, RowEntry, has_joined_all, next_step
from headrace.messages import NO_TIMESTAMP
from headrace.shards.log.entry import JoinPosition


class FakeShard:
    def __init__(self, count):
        self.count = self.size = count


class Partition:
    """Entries of rows' times, which it steps through as the step's writer does."""

    def __init__(self, roll):
        self.roll, self.position, self.taken = roll, JoinPosition(), Counter()
        self.stored, self.entries, self.end_seq = {}, {}, 0

    def add(self, times_ms, written_at_ms, skipped_seqs=0):
        self.end_seq += 1 + skipped_seqs
        self.stored[self.end_seq - 1] = np.array(times_ms), written_at_ms
        self.entries[self.end_seq - 1] = self.describe(self.end_seq - 1)

    def describe(self, seq):
        times_ms, written_at_ms = self.stored[seq]
        due_ms = np.minimum(times_ms, written_at_ms)[times_ms != NO_TIMESTAMP].tolist() or [0]
        return RowEntry(seq, [FakeShard(len(times_ms))], 0, written_at_ms, min(due_ms), max(due_ms))

    def as_in_log(self):
        return [self.describe(seq) for seq in self.stored if seq >= self.position.next_seq]

    def restart(self):
        self.entries = {each.seq: each for each in self.as_in_log()}

    def step(self, ready, patience_ms):
        waiting = [each for seq, each in self.entries.items() if seq >= self.position.next_seq]
        if step := next_step(self.position, waiting, ready, self.roll, patience_ms):
            for entry in step.entries:
                due_ms = entry.due_ms(self.stored[entry.seq][0])
                rows = {(entry.seq, row) for row in np.flatnonzero(step.takes(entry, due_ms)).tolist()}
                assert rows <= self.rows(ready, untimed=True)
                self.taken.update(rows)
                entry.first_due_ms = due_ms.min(initial=END_OF_TIME_MS, where=due_ms > step.after.cutoff_ms)
            self.position = step.after
        return step

    def rows(self, ready, untimed=False):
        """Those that are ready. One with no time may go at any moment."""
        return {
            (seq, row)
            for seq, (times_ms, written_at_ms) in self.stored.items()
            for row, time_ms in enumerate(times_ms.tolist())
            if seq < ready.end_seq
            and (untimed if time_ms == NO_TIMESTAMP else min(time_ms, written_at_ms) <= ready.closed_ms)
        }

    def finish(self, ready):
        assert any(self.step(ready, 0) is None for _ in range(200)), "the steps never end"


@pytest.mark.parametrize("first_seed", [0, 100, 200])
def test_each_row_is_taken_once(first_seed):
    partial_steps = 0
    for seed in range(first_seed, first_seed + 100):
        rng, now_ms = random.Random(seed), 1000
        partition = Partition(RollConfig(records=rng.choice([None, 1, 8])))
        for _ in range(40):
            now_ms += rng.randrange(8)
            if rng.random() < 0.5:
                choices = [NO_TIMESTAMP, now_ms + 500, *range(now_ms - rng.choice([3, 60]), now_ms)]
                partition.add(rng.choices(choices, k=rng.randint(1, 6)), now_ms, rng.randrange(2))
            if rng.random() < 0.2:
                partition.restart()
            if rng.random() < 0.15:
                ready = Readiness(now_ms - 30, partition.end_seq)
                partition.finish(ready)
                assert partition.rows(ready) <= partition.taken.keys(), seed
                assert has_joined_all(partition.position, partition.as_in_log(), ready), seed
            # Another replica's samples may be older than those that the position came from.
            ready = Readiness(now_ms - 30 - rng.randrange(15), partition.end_seq - rng.randrange(4))
            if has_joined_all(partition.position, partition.as_in_log(), ready):
                assert partition.rows(ready) <= partition.taken.keys(), seed
            step = partition.step(ready, rng.choice([0, 5]))
            partial_steps += bool(step and step.after.next_seq == step.before.next_seq)
        partition.finish(ready := Readiness(now_ms, partition.end_seq))
        assert partition.taken == Counter(partition.rows(ready, untimed=True)), seed
        assert not partition.position.is_open
    assert partial_steps > 300


def test_an_entry_that_is_about_to_close_is_not_taken_in_parts():
    partition = Partition(RollConfig())
    partition.add([100, 110], 110)
    assert partition.step(Readiness(105, 1), patience_ms=5) is None
    assert partition.step(Readiness(104, 1), patience_ms=4).after == JoinPosition(0, 1, 104)


def test_a_step_takes_as_many_entries_as_fit_in_a_shard():
    partition = Partition(RollConfig(records=4))
    for _ in range(5):
        partition.add([100, 100], 100)
    assert [len(partition.step(Readiness(100, 5), 0).entries) for _ in range(3)] == [2, 2, 1]
