"""Kills each command at every step, and runs each of the others, a writer and readers at every step of it."""

import shutil
from contextlib import suppress
from itertools import count, product

import pytest

from headrace.errors import Outage
from headrace.maintenance.pending import PendingChange
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from tests.maintenance.orders import Orders, ids_of
from tests.shards.faults import WRITES, Crash, ObjectLike, Stepped

OLD, ALL, BAD = set(range(5)), set(range(15)), {3, 6, 7}
ERASED = {1, 6, 11}

COMMANDS = {
    "compact": lambda orders, store=None: orders.compact(store=store),
    "retain": lambda orders, store=None: orders.retain(1, store),
    "erase": lambda orders, store=None: orders.erase("user-1", store=store),
    "replay": lambda orders, store=None: orders.replay(store),
}


@pytest.fixture(scope="module", params=["tfrecord"])
def original(request, tmp_path_factory):
    orders = Orders(tmp_path_factory.mktemp("original"), format=request.param)
    orders.write(range(5), days_old=9, bad=BAD)
    orders.write(range(5, 10), bad=BAD)
    orders.write(range(10, 15), 1)
    return orders


def copies(original, tmp_path):
    """Yield each step's number with a new copy of the dataset."""
    for step in count():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        shutil.copytree(original.folder / "out", tmp_path / "out")
        yield step, Orders(tmp_path, format=original.output["format"])


def at_step(number, act, names=WRITES):
    """A store's `around` that calls `act(perform)` in place of one step. Its `reached` says if it did."""
    steps = count()

    def around(name, _arguments, perform):
        if name in names and next(steps) == number:
            around.reached = True
            return act(perform)
        return perform()

    around.reached = False
    return around


def assert_outcome(orders, commands, written=()):
    """It does not depend on the order, except that an old letter that is replayed joins a younger shard."""
    if {"retain", "replay"} <= set(commands):
        written = {3} & set(orders.ids())
    messages = ALL - (OLD if "retain" in commands else set()) - (ERASED if "erase" in commands else set())
    letters = set() if "replay" in commands else messages & BAD
    orders.assert_sound([*(messages - letters), *written], len(letters))
    if "erase" in commands:
        assert orders.files_that_hold("user-1") == []


def assert_safe(orders, command):
    """What must hold at every moment."""
    ids, globbed = orders.ids(), orders.globbed_ids()
    assert (len(ids), len(globbed)) == (len(set(ids)), len(set(globbed))), "doubled"
    removable = {"retain": OLD, "erase": ERASED}.get(command, set())
    assert ALL - BAD - removable <= set(ids), "lost"
    dataset = orders.dataset()
    letters = {3: 3, 1: 6, 2: 7}
    held = [
        letters[each.offset % 5]
        for file in dataset.dead_letter_files()
        for each in dataset.dead_letters(file)
    ]
    assert BAD - removable <= set(held) ^ (set(ids) & BAD), "a message is both a row and a letter, or neither"
    result = verify(orders.store())
    assert (result.problems, result.expired, result.records) == ([], 0, len(ids))


@pytest.mark.parametrize("original", ["tfrecord", "parquet"], indirect=True)
@pytest.mark.parametrize("command", COMMANDS)
def test_killed_at_any_step_it_is_finished_by_the_next_run(original, command, tmp_path, monkeypatch):
    def crash(_):
        raise Crash

    kind = ObjectLike if original.output["format"] == "tfrecord" else LocalStore
    for step, orders in copies(original, tmp_path):
        around = at_step(step, crash)
        with monkeypatch.context() as patch, suppress(Crash):
            patch.setattr(PendingChange, "discard", lambda _: None)
            COMMANDS[command](orders, Stepped(kind(orders.path), around))
        assert_safe(orders, command)
        COMMANDS[command](orders)
        assert_outcome(orders, [command])
        if not around.reached:
            break
    assert step > 10


@pytest.mark.parametrize("command", COMMANDS)
def test_a_step_that_takes_effect_and_then_fails_loses_nothing(original, command, tmp_path):
    def fail_afterwards(perform):
        perform()
        raise Outage("store", "timed out")

    for step, orders in copies(original, tmp_path):
        around = at_step(step, fail_afterwards, ("create", "stage"))
        with suppress(Outage):
            COMMANDS[command](orders, Stepped(ObjectLike(orders.path), around))
        COMMANDS[command](orders)
        assert_outcome(orders, [command])
        if not around.reached:
            break
    assert step > 3


def test_a_commit_that_an_object_store_reports_as_taken_by_itself_counts(original, tmp_path):
    def create_twice(name, _arguments, perform):
        return (perform(), perform())[1] if name == "create" else perform()

    _, orders = next(copies(original, tmp_path))
    assert orders.erase("user-1", store=Stepped(ObjectLike(orders.path), create_twice)).rows == 2
    assert_outcome(orders, ["erase"])


@pytest.mark.parametrize(("command", "rival"), list(product(COMMANDS, COMMANDS)))
def test_another_command_may_run_at_any_step(original, command, rival, tmp_path):
    for step, orders in copies(original, tmp_path):

        def rival_first(perform, orders=orders):
            COMMANDS[rival](orders)
            return perform()

        around = at_step(step, rival_first, ("open", "create", "stage", "copy"))
        COMMANDS[command](orders, Stepped(ObjectLike(orders.path), around))
        if not around.reached:
            break
        assert_outcome(orders, [command, rival])
    assert step > 5


@pytest.mark.parametrize("command", COMMANDS)
def test_a_writer_and_readers_may_go_on_at_every_step(original, command, tmp_path):
    _, orders = next(copies(original, tmp_path))
    written, readers = [], []

    def others_first(name, _arguments, perform):
        if name in WRITES and name != "sync" and not orders.is_busy:
            orders.is_busy = True
            written.append(100 + 5 * len(written))
            orders.write(written[-1:], 2)  # It raises if it is ever fenced.
            assert_safe(orders, command)
            readers.append((set(orders.ids()), orders.reader(shuffle=True)))
            for ids, batches in readers[-3:]:
                assert_pass(ids, batches)
            orders.is_busy = False
        return perform()

    def assert_pass(ids, batches):
        given = ids_of(batches)
        assert len(given) == len(set(given))
        assert ids - (ERASED if command == "erase" else set()) <= set(given) <= ids

    orders.is_busy = False
    store = Stepped(ObjectLike(orders.path), others_first)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.shards.dataset._PARTITIONS_AT_ONCE", 1)
        COMMANDS[command](orders, store)
    for each in readers:
        assert_pass(*each)
    assert_outcome(orders, [command], written)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_may_run_at_any_step_of_a_reader_or_of_verify(original, command, tmp_path, monkeypatch):
    for step, orders in copies(original, tmp_path):

        def command_first(perform, orders=orders):
            with monkeypatch.context() as patch:
                patch.setattr("headrace.shards.dataset.open_store", lambda *_: orders.store())
                COMMANDS[command](orders)
            return perform()

        around = at_step(step, command_first, ("open", "files"))
        store = Stepped(LocalStore(orders.path), around)
        monkeypatch.setattr("headrace.shards.dataset.open_store", lambda *_, store=store: store)
        ids, result = orders.ids(), verify(store)
        assert (len(ids), result.problems, result.expired) == (len(set(ids)), [], 0)
        assert ALL - BAD - {"retain": OLD, "erase": ERASED}.get(command, set()) <= set(ids)
        if not around.reached:
            break
    assert step > 15


@pytest.mark.parametrize("command", ["compact", "erase"])
def test_a_command_may_run_at_any_step_of_a_writers_commit(original, command, tmp_path):
    for step, orders in copies(original, tmp_path):

        def command_first(perform, orders=orders):
            COMMANDS[command](orders)
            return perform()

        around = at_step(step, command_first)
        orders._writer(Stepped(ObjectLike(orders.path), around))
        orders.write([100], 1)
        if not around.reached:
            break
        assert_outcome(orders, [command], [100])
    assert step > 5
