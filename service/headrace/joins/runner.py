"""Runs all of a replica's joins on one thread, beside the consumer loop."""

import logging
import tempfile
import threading
from collections.abc import Collection, Container
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

import duckdb

from headrace.config import Config
from headrace.config.values import MIB
from headrace.errors import Conflict, HeadraceError, Outage, ServiceName, ShardRemoved
from headrace.executors import SerialExecutor
from headrace.joins.join import Join
from headrace.joins.matching import prepare
from headrace.kafka.cluster import Cluster
from headrace.kafka.messages import Key
from headrace.monitor.monitor import Monitor
from headrace.retry import Backoff, Clock, OutageListener
from headrace.shards.stores.local import disk_errors
from headrace.steps.engine import Complaint, Connection, spilling_connection

_ENGINE_BYTES = 256 * MIB
# Inputs change about once in `roll.age`, and each look costs a request for every partition.
_POLLS_PER_ROLL = 30
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 10

logger = logging.getLogger(__name__)


class _Unwanted(Exception):
    """The partition has been revoked, or the service is stopping."""


class _Schedule:
    """When a join is next looked at."""

    def __init__(self, clock: Clock) -> None:
        self.backoff = Backoff(clock)
        self.failed_service: ServiceName | None = None
        self.polled_at = 0.0
        self.polled_for: tuple[frozenset[int], bool] | None = None
        """Its partitions, and whether it was finishing. None if it must be polled before it goes on."""


class JoinRunner:
    """The loop's `Joins`. A replica joins the partitions of the rows that it holds."""

    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        monitor: Monitor,
        outages: OutageListener,
        stopping: threading.Event,
        clock: Clock,
    ) -> None:
        self._config, self._cluster, self._monitor = config, cluster, monitor
        self._outages, self._stopping, self._clock = outages, stopping, clock
        output = config.required_output()
        self._folder = output.spool_dir or Path(tempfile.gettempdir())
        poll_seconds = output.roll.age_seconds / _POLLS_PER_ROLL
        self._poll_seconds = min(max(poll_seconds, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
        self._joins: dict[str, Join] = {}
        self._schedules = {name: _Schedule(clock) for name in config.joins}
        self._errors: dict[str, HeadraceError] = {}
        self._partitions = frozenset[Key]()
        self._finished_for: frozenset[Key] | None = None
        self._is_finishing = False
        self.awaited_topics: Collection[str] = ()
        self._executor = SerialExecutor("joins")
        self._job: Future[None] | None = None

    def open(self) -> None:
        """It blocks. A mistake in a join shows here, unless an input has no features yet."""
        with disk_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        for name in self._config.join_order:
            if name not in self._joins:
                monitor = self._monitor.joins[name]
                self._joins[name] = Join(
                    name, self._config, self._cluster, monitor, self._folder, self._clock
                )
            self._joins[name].follow_inputs()

    def start(self, stopped_topics: Container[str]) -> None:
        self._job = self._executor.submit(partial(self._run, stopped_topics))

    def close(self) -> Future[None]:
        """The thread ends at its next batch. A step that is cut short is simply taken again."""
        self._stopping.set()
        return self._executor.submit(self._close)

    def tick(self, partitions: Collection[Key]) -> None:
        if partitions != self._partitions:
            self._partitions = frozenset(partitions)
        if self._job and self._job.done():
            self._job.result()

    def finish(self) -> bool:
        self._is_finishing = True
        return self._finished_for == self._partitions

    def raise_if_any_stopped(self) -> None:
        for error in list(self._errors.values()):
            raise error

    def _close(self) -> None:
        for join in self._joins.values():
            join.close()
        self._cluster.close()

    def _run(self, stopped_topics: Container[str]) -> None:
        with spilling_connection(_ENGINE_BYTES, self._folder) as connection:
            prepare(connection)
            while not self._stopping.is_set():
                if not self._take_turns(connection, stopped_topics):
                    self._stopping.wait(_SHORTEST_POLL_SECONDS)

    def _take_turns(self, connection: Connection, stopped_topics: Container[str]) -> bool:
        """Give each partition of each join one step. Return whether any took it."""
        partitions, is_finishing, has_advanced = self._partitions, self._is_finishing, False
        if partitions == self._finished_for:
            return False
        unfinished: set[str] = set()
        for name, join in self._joins.items():
            if name in self._errors:
                continue
            # A join finishes after those that it reads, or it would miss their last rows.
            may_finish = is_finishing and unfinished.isdisjoint(join.config.inputs)
            is_done = False
            with suppress(_Unwanted):
                advanced, is_done = self._take_turn(join, connection, may_finish, stopped_topics)
                has_advanced |= advanced
            if not is_done:
                unfinished.add(name)
        if is_finishing:
            self.awaited_topics = {
                topic for name in unfinished for topic in self._joins[name].watermarks.topics
            }
        if is_finishing and not unfinished:
            self._log_outcomes()
            self._finished_for = partitions
        return has_advanced

    def _take_turn(
        self, join: Join, connection: Connection, is_finishing: bool, stopped_topics: Container[str]
    ) -> tuple[bool, bool]:
        """Return whether it took a step, and whether it has finished."""
        schedule, topic = self._schedules[join.name], self._config.root_topic(join.name)
        indexes = frozenset(index for name, index in self._partitions if name == topic)
        join.keep_only(indexes)
        if schedule.backoff.seconds_left:
            return False, False
        try:
            polled_for, schedule.polled_for = schedule.polled_for, None
            is_due = is_finishing or self._clock.monotonic() - schedule.polled_at >= self._poll_seconds
            if is_due or polled_for != (indexes, is_finishing):
                schedule.polled_at = self._clock.monotonic()
                join.poll(indexes, is_finishing)
            steps = [
                join.advance(each, connection, partial(self._check, (topic, each)))
                for each in sorted(indexes)
            ]
            is_done = is_finishing and not any(steps) and not join.can_expect_more(stopped_topics)
        except (HeadraceError, duckdb.OperationalError) as error:
            self._fail(join, error)
            return False, False
        schedule.polled_for = None if any(steps) else (indexes, is_finishing)
        schedule.backoff.reset()
        if schedule.failed_service:
            self._outages.answered(schedule.failed_service)
            schedule.failed_service = None
        return any(steps), is_done

    def _check(self, key: Key) -> None:
        if self._stopping.is_set() or key not in self._partitions:
            raise _Unwanted

    def _fail(self, join: Join, error: HeadraceError | duckdb.Error) -> None:
        schedule = self._schedules[join.name]
        schedule.backoff.lengthen()
        if isinstance(error, duckdb.Error):  # Its folder is full, or it has run out of memory.
            error = Outage(
                "store", f"{join.name} cannot be joined in {self._folder}: {Complaint.of(error).text}"
            )
        if isinstance(error, Outage):
            schedule.failed_service = error.service
            self._outages.failed(error)
        elif isinstance(error, Conflict | ShardRemoved):
            logger.info("%s: %s; recovering", join.name, error)
        else:
            logger.error("Join %s has stopped, and the topics go on: %s", join.name, error)
            self._errors[join.name] = error
            self._monitor.joins[join.name].stopped(error)
            join.keep_only(())

    def _log_outcomes(self) -> None:
        for name, join in self._joins.items():
            if name not in self._errors:
                with suppress(Outage):  # What is committed stands without it.
                    join.log_outcome()
