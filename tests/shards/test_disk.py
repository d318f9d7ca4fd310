"""What a local disk is asked to do, call by call, and what happens when it is full."""

import errno
import itertools
import os
from pathlib import Path

import pytest

from headrace.shards.stores.local import LocalStore
from tests.shards.faults import assert_exactly_once, consume, new_store
from tests.shards.writing import FACTS, TOPIC, decoded, fill, pinned_writer


def record_calls(monkeypatch, root):
    """Gives (call, path) for each fsync, and (call, target, source) for each link and rename."""
    calls = []

    def watch(name, paths_of):
        real = getattr(os, name)

        def watched(*arguments):
            real(*arguments)
            calls.append((name, *(os.path.relpath(path, root) for path in paths_of(*arguments))))

        monkeypatch.setattr(os, name, watched)

    def has_descriptor(descriptor):
        everything = filter(Path.exists, [*root.parents, root, *root.rglob("*")])
        return [path for path in everything if os.path.samestat(path.stat(), os.fstat(descriptor))][:1]

    watch("fsync", has_descriptor)
    watch("link", lambda source, target: (target, source))
    watch("rename", lambda source, target: (target, source))
    return calls


def assert_in_order(calls, *expected):
    remaining = iter(calls)
    for call in expected:
        assert call in remaining, f"{call} is absent or too early"


def test_nothing_is_relied_on_before_it_is_synced(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, tmp_path / "new" / TOPIC)
    writer = pinned_writer(tmp_path / "new", folders="day")
    first = fill(writer.begin(writer.log(0).recover(FACTS)), decoded(range(4), bad={1}))
    second = fill(first.roll(), decoded(range(4, 8)))
    second.roll()
    entry = writer.log(0).commit(first)
    writer.log(0).commit(second)

    links = [call for call in calls if call[0] == "link"]
    features, fence, begun, commit, next_commit = links
    assert (begun[1], commit[1]) == ("_begun.json", "_log/00000/0000000001.json")
    for link in links:
        assert_in_order(calls, ("fsync", link[2]), link)
    for folder in ("..", "../.."):
        assert_in_order(calls, ("fsync", folder), features)
    assert_in_order(calls, features, ("fsync", "_features"), fence, ("fsync", "_log/00000"), begun)
    assert_in_order(calls, begun, ("fsync", "."), commit)
    assert len(entry.files) == 2
    for file in entry.files:
        rename = ("rename", file.path, file.staged)
        assert_in_order(calls, ("fsync", file.staged), ("fsync", "_staging/00000"), commit)
        assert_in_order(calls, commit, ("fsync", "_log/00000"), rename)
        for folder in Path(file.path).parents:
            assert_in_order(calls, rename, ("fsync", str(folder)), next_commit)


class FillingDisk:
    """From one call on, so many calls that need space fail. A write first stores half of its bytes."""

    def __init__(self, monkeypatch, full_at, failures):
        self._counter, self._full = itertools.count(), range(full_at, full_at + failures)
        self.failed = set()
        write = os.write
        monkeypatch.setattr(os, "write", lambda to, data: write(to, data[: max(len(data) // 2, 64)]))
        for name in ("write", "fsync", "link", "rename", "mkdir"):
            monkeypatch.setattr(os, name, self._failing(name, getattr(os, name)))

    def _failing(self, name, real):
        def call(*arguments):
            if next(self._counter) in self._full:
                self.failed.add(name)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        return call


@pytest.mark.usefixtures("no_fsync")
def test_a_disk_that_fills_at_any_call_loses_nothing(tmp_path):
    failed = set()
    for full_at in itertools.count():
        store = new_store(LocalStore, tmp_path / str(full_at))
        with pytest.MonkeyPatch.context() as monkeypatch:
            disk = FillingDisk(monkeypatch, full_at, failures=1 + full_at % 3)
            consume(store)
        if not disk.failed:
            break
        failed |= disk.failed
        assert_exactly_once(store)
    assert failed == {"write", "fsync", "link", "rename", "mkdir"}
