"""A rig that runs the real writer on a store whose every step can fail, crash or wait for a rival."""

import json
import shutil
from functools import partial
from pathlib import PurePosixPath

from headrace.errors import Conflict, Outage
from headrace.shards.dataset import Dataset
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from tests.shards.writing import FACTS, HALVES, READER, TOPIC, decoded, fill, globbed_ids, open_writer

END = 8
FINAL_END = END + 3
BAD, TOMBSTONES = {1, 6}, {4}
WRITES = ("create", "stage", "copy", "move", "sync", "delete")
STEPS = ("exists", "read", "open", "files", "folders", *WRITES)


class Crash(BaseException):
    """Nothing may catch it, and the store takes no further step for this writer."""


class ObjectLike(LocalStore):
    """Files are spooled elsewhere and uploaded, and a move is a copy and then a delete."""

    def workspace(self, path):
        spool = self._root.parent / "spool"
        spool.mkdir(parents=True, exist_ok=True)
        return spool / PurePosixPath(path).name

    def stage(self, paths):
        for path in paths:
            shutil.move(self.workspace(path), super().workspace(path))

    def copy(self, source, target):
        if self.exists(source):
            shutil.copyfile(self._root / source, super().workspace(target))


class Stepped:
    """Hands each step to `around(name, arguments, perform)`."""

    def __init__(self, store, around):
        self._store, self._around, self._has_crashed = store, around, False

    def __getattr__(self, name):
        if name == "move" and isinstance(self._store, ObjectLike):
            return lambda source, target: (self.copy(source, target), self.delete(source))
        return partial(self._step, name) if name in STEPS else getattr(self._store, name)

    def _step(self, name, *arguments):
        if name in ("stage", "sync"):
            arguments = (list(arguments[0]),)
        if self._has_crashed:
            raise Crash
        try:
            return self._around(name, arguments, partial(getattr(self._store, name), *arguments))
        except Crash:
            self._has_crashed = True
            raise


def plainly(_name, _arguments, perform):
    return perform()


def consume(store, around=plainly, *, end=END, per_range=4, recoveries=4):
    """Act as the service does: fill each range before the last is committed, and recover after any doubt."""
    writer = None
    for _ in range(recoveries):
        ranges = []
        try:
            writer = writer or open_writer("unused", store=Stepped(store, around), splits=HALVES)
            writer.pin(READER, dict)
            log = writer.log(0)
            ranges.append(writer.begin(log.recover(FACTS)))
            for start in range(ranges[0].next_offset, end, per_range):
                batch = decoded(range(start, min(start + per_range, end)), bad=BAD, tombstones=TOMBSTONES)
                ranges.append(fill(ranges[-1], batch).roll())
            commit_all(log, ranges[:-1])
            return
        except (Conflict, Outage):
            for pending in ranges:
                pending.discard()
        except Crash:
            return


def commit_all(log, ranges):
    """Commits that are queued behind a failed one still run."""
    failures = []
    for pending in ranges:
        try:
            log.commit(pending)
        except (Conflict, Outage) as error:
            failures.append(error)
    if failures:
        raise failures[0]


def good_offsets(end):
    return [offset for offset in range(end) if offset not in BAD | TOMBSTONES]


def assert_safe(root):
    """What must hold at every moment, for a plain glob and for Headrace's reader."""
    ids = globbed_ids(root)
    assert len(ids) == len(set(ids)), f"doubled: {ids}"
    if list(root.glob("_log/*/*.json")):
        dataset = Dataset(root)
        assert dataset.kept(dataset.shards()) == dataset.shards(), "the reader lists an unpublished shard"


def assert_exactly_once(store):
    """Let a last writer finish. Then each message must be in just one place, and nothing else be left."""
    root = store.local_path("")
    assert_safe(root)
    consume(store, end=FINAL_END, per_range=1, recoveries=1)
    assert globbed_ids(root) == good_offsets(FINAL_END), "lost or doubled"
    lines = [line for path in root.glob("dead-letters/*") for line in path.read_text().splitlines()]
    assert sorted(json.loads(line)["offset"] for line in lines) == sorted(BAD)
    assert Dataset(root).partitions[0].skipped == {"tombstones": len(TOMBSTONES)}
    assert store.files("_staging") == [], "strays in staging"
    report = verify(store)
    assert (report.problems, report.expired, report.unpublished) == ([], 0, 0)


def new_store(kind, folder):
    return kind(folder / TOPIC)
