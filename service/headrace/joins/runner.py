"""Runs all of a replica's joins on one thread, beside the consumer loop."""

import logging
import tempfile
import threading
from collections.abc import Collection, Container
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import duckdb

from headrace.config import Config
from headrace.config.values import MIB
from headrace.errors import ConfigError, Conflict, HeadraceError, Outage, ServiceName, ShardRemoved
from headrace.executors import SerialExecutor
from headrace.joins.join import Join
from headrace.joins.matching import prepare
from headrace.kafka.cluster import Cluster
from headrace.kafka.messages import Key
from headrace.monitor.monitor import Monitor
from headrace.retry import Backoff, Clock, OutageListener
from headrace.shards.log.paths import REPLAYED
from headrace.shards.stores.local import disk_errors
from headrace.shards.stores.objects import Spool
from headrace.steps.engine import Complaint, Connection, spilling_connection

_ENGINE_BYTES = 256 * MIB
# Inputs change about once in `roll.age`, and each look costs a request for every partition.
_POLLS_PER_ROLL = 30
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 10
_HOLDS_REPLAYED = 0
"""The replica with this partition joins the replayed rows too."""

logger = logging.getLogger(__name__)


class _Unwanted(Exception):
    """The partition has been revoked, or the service is stopping."""


class _Engine:
    """DuckDB, opened on first use. It spills to a spool folder, so the next run clears up after a crash."""

    def __init__(self, parent: Path) -> None:
        self._parent, self._cleanup = parent, ExitStack()
        self._connection: Connection | None = None

    def connection(self) -> Connection:
        if self._connection is None:
            folder = self._cleanup.enter_context(closing(Spool(self._parent))).folder()
            with disk_errors(folder):
                self._connection = self._cleanup.enter_context(spilling_connection(_ENGINE_BYTES, folder))
            prepare(self._connection)
        return self._connection

    def interrupt(self) -> None:
        """From any thread."""
        if connection := self._connection:
            with suppress(duckdb.ConnectionException):
                connection.interrupt()

    def close(self) -> None:
        self._connection = None
        self._cleanup.close()


class _Schedule:
    """When a join is next looked at."""

    def __init__(self, clock: Clock) -> None:
        self.backoff = Backoff(clock)
        self.failed_service: ServiceName | None = None
        self.polled_at = 0.0
        self.polled_for: frozenset[int] | None = None
        """Its partitions. None if it must be polled before it goes on."""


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
        poll_seconds = output.roll.age_seconds / _POLLS_PER_ROLL
        self._poll_seconds = min(max(poll_seconds, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
        self._folder = output.spool_dir or Path(tempfile.gettempdir())
        self._engine = _Engine(self._folder)
        self._joins: dict[str, Join] = {}
        """Those that have not stopped."""
        self._schedules = {name: _Schedule(clock) for name in config.joins}
        self._errors: dict[str, HeadraceError] = {}
        self._partitions = frozenset[Key]()
        self._read_topics: Container[str] | None = None
        """None until the run is finishing."""
        self._is_finished = False
        self.awaited_topics: Collection[str] = ()
        self._executor = SerialExecutor("joins")
        self._job: Future[None] | None = None

    def start(self) -> None:
        """It blocks, and may be tried again. A mistake in a join shows here, if its inputs have features."""
        with disk_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        for name in (each for each in self._config.join_order if each not in self._errors):
            try:
                if name not in self._joins:
                    monitor = self._monitor.joins[name]
                    self._joins[name] = Join(
                        name, self._config, self._cluster, monitor, self._folder, self._clock, self._check
                    )
                self._joins[name].follow_inputs()
            except (ConfigError, Outage):
                raise
            except HeadraceError as error:
                self._stop(name, error)
        self._job = self._executor.submit(self._run)

    def close(self) -> Future[None]:
        """The thread ends at its next batch. A step that is cut short is simply taken again."""
        self._stopping.set()
        self._engine.interrupt()
        return self._executor.submit(self._close)

    def tick(self, partitions: Collection[Key]) -> None:
        if partitions != self._partitions:
            self._partitions = frozenset(partitions)
        if self._job and self._job.done():
            self._job.result()

    def finish(self, read_topics: Container[str]) -> bool:
        self._read_topics = read_topics
        return self._is_finished

    def raise_if_any_stopped(self) -> None:
        for error in list(self._errors.values()):
            raise error

    def _close(self) -> None:
        for join in self._joins.values():
            join.close()
        self._engine.close()
        self._cluster.close()

    def _run(self) -> None:
        while not self._stopping.is_set() and not self._is_finished:
            if not self._take_turns():
                self._stopping.wait(_SHORTEST_POLL_SECONDS)

    def _take_turns(self) -> bool:
        """Give each partition of each join one step. Return whether any took it."""
        has_advanced = False
        for join in list(self._joins.values()):
            try:
                with suppress(_Unwanted):
                    has_advanced |= self._take_turn(join)
            except (HeadraceError, duckdb.OperationalError) as error:
                self._fail(join.name, error)
        joins = self._joins.values()
        self.awaited_topics = {topic for each in joins for topic in each.awaited_topics}
        if self._read_topics is not None and all(each.has_finished for each in joins):
            for join in joins:
                join.log_outcome()
            self._is_finished = True
        return has_advanced

    def _take_turn(self, join: Join) -> bool:
        schedule, topic = self._schedules[join.name], self._config.root_topic(join.name)
        indexes = frozenset(index for name, index in self._partitions if name == topic)
        if _HOLDS_REPLAYED in indexes and join.has_replayed_rows:
            indexes |= {REPLAYED}
        join.keep_only(indexes)
        if schedule.backoff.seconds_left:
            return False
        # A join finishes after those that it reads, or it would miss their last rows.
        read_joins = (self._joins[name] for name in join.config.inputs if name in self._joins)
        is_finishing = self._read_topics is not None and all(each.has_finished for each in read_joins)
        polled_for, schedule.polled_for = schedule.polled_for, None
        is_due = self._clock.monotonic() - schedule.polled_at >= self._poll_seconds
        if is_finishing or is_due or polled_for != indexes:
            schedule.polled_at = self._clock.monotonic()
            join.poll(indexes, is_finishing)
        steps = sum(
            join.advance(each, self._engine.connection(), partial(self._check_held, topic, each))
            for each in sorted(indexes)
        )
        if not steps:
            join.try_to_finish(self._read_topics or ())
            schedule.polled_for = indexes
        schedule.backoff.reset()
        if schedule.failed_service:
            self._outages.answered(schedule.failed_service)
            schedule.failed_service = None
        return steps > 0

    def _check(self) -> None:
        if self._stopping.is_set():
            raise _Unwanted

    def _check_held(self, topic: str, index: int) -> None:
        if (topic, _HOLDS_REPLAYED if index == REPLAYED else index) not in self._partitions:
            raise _Unwanted

    def _fail(self, name: str, error: HeadraceError | duckdb.Error) -> None:
        schedule = self._schedules[name]
        schedule.backoff.lengthen()
        if isinstance(error, duckdb.Error):  # Its folder is full or gone, or it has run out of memory.
            self._engine.close()
            error = Outage("store", f"{name} cannot be joined in {self._folder}: {Complaint.of(error).text}")
        if isinstance(error, Outage):
            schedule.failed_service = error.service
            self._outages.failed(error)
        elif isinstance(error, Conflict | ShardRemoved):
            logger.info("%s: %s; recovering", name, error)
        else:
            self._stop(name, error)

    def _stop(self, name: str, error: HeadraceError) -> None:
        logger.error("Join %s has stopped, and the topics go on: %s", name, error)
        self._errors[name] = error
        self._monitor.joins[name].stopped(error)
        if join := self._joins.pop(name, None):
            join.close()
