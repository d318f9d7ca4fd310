"""Applies `retain` and `output.compact` in the service, on one thread beside the consumer loop."""

import logging
import math
import threading
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import closing, suppress

from headrace.config import Config
from headrace.errors import HeadraceError, NoDataset
from headrace.executors import SerialExecutor
from headrace.features.row_time import MS_PER_SECOND
from headrace.kafka.cluster import Cluster
from headrace.kafka.messages import Key
from headrace.maintenance.commit import Changer
from headrace.maintenance.compact import compact
from headrace.maintenance.holds import JoinHolds
from headrace.maintenance.retain import PERIODS, Retention
from headrace.monitor.monitor import Monitor
from headrace.monitor.state import MaintenanceState
from headrace.retry import Clock
from headrace.shards.stores.location import open_store
from headrace.text import counted

# Long enough for several shards of each partition to gather, so that few merges are of just two.
_ROLLS_PER_PASS = 10
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1, 3600
_RETRY_SECONDS = 60
_WAKE_SECONDS = 0.1
_LEADING_PARTITION = 0
"""The replica with this partition maintains the dataset. It only spares work: any number may at once."""

logger = logging.getLogger(__name__)


class _Stopping(Exception):
    """The service is stopping. A change that is cut short is made again, or finished, by the next pass."""


class MaintenanceRunner:
    """The loop's `Maintenance`."""

    def __init__(
        self, config: Config, cluster: Cluster, monitor: Monitor, stopping: threading.Event, clock: Clock
    ) -> None:
        self._config, self._output, self._cluster = config, config.required_output(), cluster
        self._stopping, self._clock, self._holds = stopping, clock, JoinHolds(config, cluster, clock)
        self._monitor = monitor
        self._retentions: dict[str, Retention] = {}
        self._due_at: dict[str, float] = {}
        self._held_topics: Collection[str] = ()
        self._last_topics: Collection[str] | None = None
        """None until the run is finishing."""
        self._executor = SerialExecutor("maintenance")
        self._job: Future[None] | None = None

    def start(self) -> None:
        """It blocks."""
        with suppress(HeadraceError):  # The first pass takes its own samples.
            self._holds.start()
        self._job = self._executor.submit(self._run)

    def close(self) -> Future[None]:
        self._stopping.set()
        return self._executor.submit(self._cluster.close)

    def tick(self, partitions: Collection[Key]) -> None:
        self._held_topics = [topic for topic, index in partitions if index == _LEADING_PARTITION]
        if self._job and self._job.done():
            self._job.result()

    def finish(self, read_topics: Collection[str]) -> bool:
        self._last_topics = read_topics
        if is_done := self._job is not None and self._job.done():
            self.tick(())
        return is_done and not self._stopping.is_set()

    def _run(self) -> None:
        with suppress(_Stopping):
            while (last_topics := self._last_topics) is None:
                for name, state in self._monitor.maintaining(self._datasets(self._held_topics)).items():
                    if self._clock.monotonic() >= self._due_at.get(name, -math.inf):
                        self._due_at[name] = self._clock.monotonic() + self._try_pass(name, state)
                if self._stopping.wait(_WAKE_SECONDS):
                    return
            states = self._monitor.maintaining(self._datasets(last_topics))
            errors = [error for name, state in states.items() if (error := self._pass(name, state))]
            if errors:
                raise HeadraceError(f"every message is committed, but {errors[0]}")

    def _datasets(self, topics: Collection[str]) -> list[str]:
        joins = [name for name in self._config.join_order if self._config.root_topic(name) in topics]
        return [each for each in (*topics, *joins) if self._output.compact or self._retain_ms(each)]

    def _try_pass(self, name: str, state: MaintenanceState) -> float:
        """Return the seconds until the next."""
        by_retain = (self._retain_ms(name) or math.inf) / MS_PER_SECOND / PERIODS
        seconds = min(_ROLLS_PER_PASS * self._output.roll.age_seconds, by_retain, _LONGEST_SECONDS)
        return max(_SHORTEST_SECONDS, min(seconds, _RETRY_SECONDS) if self._pass(name, state) else seconds)

    def _pass(self, name: str, state: MaintenanceState) -> str | None:
        """Return what went wrong. Ingestion goes on whatever does."""
        store = open_store(self._output.dataset_location(name), self._output.options, self._output.spool_dir)
        changer, error = Changer(store, self._check, self._clock), None
        try:
            with closing(store), suppress(NoDataset):
                self._maintain(name, changer, state)
        except HeadraceError as failure:
            error = f"{name} could not be maintained: {failure}"
            logger.warning("%s", error)
        for problem in changer.problems.values():
            logger.warning("%s: left as it is: %s", name, problem)
        state.is_failing, state.unreadable_files = error is not None, len(changer.problems)
        return error

    def _maintain(self, name: str, changer: Changer, state: MaintenanceState) -> None:
        if retain_ms := self._retain_ms(name):
            retention = self._retentions.setdefault(name, Retention(retain_ms))
            expired = retention.apply(changer, self._holds.needed_of(name))
            state.expired_records += expired.records
            if expired.records or expired.dead_letters:
                removed = counted(expired.records, "record"), counted(expired.dead_letters, "dead letter")
                logger.info("%s: removed %s and %s past `retain`", name, *removed)
        if self._output.compact and (merged := compact(changer, self._output.roll.size, retain_ms)).new_files:
            state.merged_shards += merged.merged_files
            logger.info(
                "%s: merged %s into %d", name, counted(merged.merged_files, "shard"), merged.new_files
            )
        changer.tidy()

    def _retain_ms(self, name: str) -> int:
        return math.ceil((self._config.row_settings(name).retain_seconds or 0) * MS_PER_SECOND)

    def _check(self, *_: object) -> None:
        if self._stopping.is_set():
            raise _Stopping
