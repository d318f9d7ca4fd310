"""The commit protocol under every single fault, and under seeded mixes of faults and rivals."""

import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePosixPath

import pytest

from headrace.errors import Outage
from headrace.shards.stores.local import LocalStore
from tests.shards.faults import Crash, ObjectLike, assert_exactly_once, assert_safe, consume, new_store

WRITES = ("create", "stage", "copy", "move", "delete")

pytestmark = pytest.mark.usefixtures("no_fsync")
both_kinds = pytest.mark.parametrize("kind", [LocalStore, ObjectLike])


def fail(store, name, perform):
    raise Outage("store", "injected")


def fail_though_done(store, name, perform):
    perform()
    raise Outage("store", "injected")


def crash(store, name, perform):
    raise Crash


def repeat(store, name, perform):
    """The answer is lost and the client tries again, so a create finds its own file."""
    perform()
    return perform()


def stall_while_rival_finishes(store, name, perform):
    consume(store, per_range=3)
    return perform()


def stall_while_rival_fences(store, name, perform):
    consume(store, end=0)
    return perform()


FAULTS = [fail, fail_though_done, crash, repeat, stall_while_rival_finishes, stall_while_rival_fences]


def steps_of_a_clean_run(store):
    names = []
    consume(store, lambda name, _, perform: (names.append(name), perform())[1])
    assert names.count("create") == 5  # Features, the fence, the end of being new, and two ranges.
    return names


def at_step(number, act):
    counter = itertools.count()
    return lambda name, _, perform: act(name, perform) if next(counter) == number else perform()


@both_kinds
@pytest.mark.parametrize("fault", FAULTS)
def test_one_fault_at_each_step_in_turn(kind, fault, tmp_path):
    for step, name in enumerate(steps_of_a_clean_run(new_store(kind, tmp_path / "clean"))):
        if fault in (fail_though_done, repeat) and name not in WRITES:
            continue  # A read has no outcome to be unknown.
        store = new_store(kind, tmp_path / str(step))
        # A writer that stalled has lost its partition, so it may not recover and tidy up.
        recoveries = 1 if fault is stall_while_rival_finishes else 4
        consume(store, at_step(step, lambda *call, on=store: fault(on, *call)), recoveries=recoveries)
        assert_exactly_once(store)


class Scheduler:
    """Runs writers on threads, one store step at a time, in an order that the seed decides."""

    def __init__(self, store, seed, writers):
        self._store, self._random = store, random.Random(seed)
        self._turns = {writer: threading.Semaphore(0) for writer in range(writers)}
        self._in_flight = []

    def run(self):
        with ThreadPoolExecutor(len(self._turns)) as pool:
            runs = [pool.submit(self._run_writer, writer) for writer in self._turns]
            self._pass_turn()
        for each in runs:
            each.result()
        while self._in_flight:
            self._land_late_request()

    def _run_writer(self, writer):
        self._turns[writer].acquire()
        try:
            consume(
                self._store, lambda name, _, perform: self._step(writer, name, perform), per_range=2 + writer
            )
        finally:
            del self._turns[writer]
            self._pass_turn()

    def _pass_turn(self):
        if self._turns:
            self._random.choice(list(self._turns.values())).release()

    def _step(self, writer, name, perform):
        if self._random.random() < 0.15:
            self._pass_turn()
            self._turns[writer].acquire()
        if self._in_flight and self._random.random() < 0.1:
            self._land_late_request()
        if self._random.random() < (0.08 if name in WRITES else 0.005):
            fault = self._random.choice([fail, fail_though_done, crash, repeat, self._time_out])
            return fault(self._store, name, perform)
        result = perform()
        if name in ("move", "copy"):
            assert_safe(self._store.local_path(""))
        return result

    def _time_out(self, store, name, perform):
        """The request is still on its way, and lands at some later step."""
        self._in_flight.append(perform)
        raise Outage("store", "injected")

    def _land_late_request(self):
        with suppress(FileNotFoundError):
            self._in_flight.pop(0)()


@both_kinds
def test_three_writers_interleaved_with_many_faults(kind, tmp_path):
    for seed in range(int(os.environ.get("FAULT_SEEDS", 40))):
        store = new_store(kind, tmp_path / str(seed))
        Scheduler(store, seed, writers=3).run()
        assert_exactly_once(store)


class PowerCut:
    """Remembers the names that no sync has covered, and takes back the ones that the seed picks."""

    def __init__(self, root, seed):
        self._root, self._random, self._unsynced = root, random.Random(seed), []

    def watch(self, crash_at):
        counter = itertools.count()

        def around(name, arguments, perform):
            if next(counter) == crash_at:
                raise Crash
            result = perform()
            if name == "create" and result:
                self._unsynced.append((None, arguments[0]))
            elif name == "move":
                self._unsynced.append(arguments)
            elif name == "sync":
                synced = {PurePosixPath(path).parent for path in arguments[0]}
                self._unsynced = [
                    each for each in self._unsynced if PurePosixPath(each[1]).parent not in synced
                ]
            return result

        return around

    def strike(self):
        for source, target in reversed(self._unsynced):
            if self._random.random() < 0.6:
                (self._root / target).rename(self._root / source) if source else (
                    self._root / target
                ).unlink()


def test_a_crash_and_then_a_power_cut_during_recovery(tmp_path):
    for step in range(len(steps_of_a_clean_run(new_store(LocalStore, tmp_path / "clean")))):
        for later in (0, 16, 19, 22):
            store = new_store(LocalStore, tmp_path / f"{step}-{later}")
            cut = PowerCut(store.local_path(""), seed=step + later)
            consume(store, cut.watch(step))
            consume(store, cut.watch(later), per_range=3)
            cut.strike()
            assert_exactly_once(store)
