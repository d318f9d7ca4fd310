"""Runs `compact`, `erase` and `replay` beside the replicas and each other, kills some, and reads too."""

import copy
import os
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import yaml

import headrace
from headrace.errors import NoDataset, Outage
from tests.ingest.replica import HEADRACE

RETAIN_SECONDS = 60
_CYCLE, _REPLAYABLE = 997, 500
_FAILS_ON_SOME = f"CAST(CASE WHEN id % {_CYCLE} = {_REPLAYABLE} THEN 'x' ELSE '1' END AS INTEGER) = 1"
_ERASED_AT_ONCE = 20
_SHARE_KILLED = 0.4
_PAUSE_SECONDS = 3


def is_replayable(number):
    """The replicas set these messages aside, and `replay` takes them."""
    return number % _CYCLE == _REPLAYABLE


class Operator:
    """Making it changes the replicas' settings. Leaving the block finishes any erasure that was killed."""

    def __init__(self, settings, store, folder, topic, join, seed):
        self._topic, self._store, self._rng = topic, store, random.Random(seed)
        self._locations = [f"{store.output['path']}/{name}" for name in (topic, join)]
        settings["output"]["compact"] = True
        self._replay_config = folder / "replay.yaml"
        self._replay_config.write_text(yaml.safe_dump(copy.deepcopy(settings)))
        settings["topics"][topic] |= {"where": _FAILS_ON_SOME, "retain": f"{RETAIN_SECONDS}s"}
        self.erased = np.empty(0, np.int64)
        """The ids of erasures that have ended."""
        self.counts = Counter()
        self._seen, self._seconds, self._ending = np.empty(0, np.int64), {}, threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor()
        jobs = (self._read, self._erase, self._compact_or_replay)
        self._jobs = [self._pool.submit(self._repeat, each) for each in jobs]
        return self

    def __exit__(self, kind, *_):
        self._ending.set()
        self._pool.shutdown()
        if kind is None:
            self.assert_running()

    def assert_running(self):
        for job in self._jobs:
            if job.done():
                job.result()

    def replay_the_rest(self):
        assert self._run(["replay", self._replay_config, self._topic], may_kill=False)

    def _repeat(self, job):
        while not self._ending.wait(_PAUSE_SECONDS):
            job()

    def _read(self):
        """A pass never fails, unless the store is down. It repeats no row, and gives none that was erased."""
        location, erased = self._rng.choice(self._locations), self.erased
        try:
            batches = headrace.read_shards(
                location,
                options=self._store.output.get("options"),
                features=["id"],
                shuffle=True,
                batch_size=9999,
            )
            ids = np.concatenate([np.empty(0, np.int64), *(batch["id"] for batch in batches)])
        except (NoDataset, Outage):
            return
        except headrace.HeadraceError as error:
            assert "has no features yet" in str(error), error
            return
        assert len(np.unique(ids)) == len(ids), "a pass repeated a row"
        assert not np.isin(erased, ids).any(), "an erased row came back"
        self.counts["passes"] += 1
        if location == self._locations[0] and len(ids):
            self._seen = ids

    def _erase(self):
        """Recent rows, so that the join may be at work on them."""
        if self.counts["passes"] < len(self._locations) or not len(self._seen):
            return
        recent = np.sort(self._seen)[-100 * _ERASED_AT_ONCE :].tolist()
        ids = self._rng.sample(recent, min(len(recent), _ERASED_AT_ONCE))
        arguments = ["erase", *self._locations, "--by", "id", *(f"--value={each}" for each in ids)]
        while not self._run(arguments):
            continue
        self.erased = np.union1d(self.erased, ids)

    def _compact_or_replay(self):
        if len(self._seen):
            self._run(["replay", self._replay_config, self._topic])
            self._run(["compact", self._rng.choice(self._locations), "--size", "8MiB"])

    def _run(self, arguments, may_kill=True):
        """Return whether it ran to its end. A kill comes in the later part of the time that it last took."""
        name, started, limit = arguments[0], time.monotonic(), None
        if may_kill and name in self._seconds and self._rng.random() < _SHARE_KILLED:
            limit = self._seconds[name] * self._rng.uniform(0.5, 1)
        command, environment = [HEADRACE, *arguments], os.environ | self._store.environment
        try:
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            self.counts[f"{name} killed"] += 1
            return False
        if done.returncode:
            assert "is unavailable" in done.stderr or "there is no dataset" in done.stderr, done.stderr
            return False
        self.counts[name] += 1
        self._seconds[name] = time.monotonic() - started
        return True
