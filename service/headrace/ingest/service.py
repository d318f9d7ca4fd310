"""Puts the parts of ingestion together, starts it, and stops it within the deadline whatever is stuck."""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from headrace.config import Config
from headrace.decode.registry import open_registry
from headrace.errors import HeadraceError
from headrace.executors import SerialExecutor, WorkerPool
from headrace.ingest.loop import Joins, Loop, Maintenance
from headrace.ingest.member import Member
from headrace.ingest.outages import Cancelled, Outages
from headrace.ingest.stopped import StoppedTopics
from headrace.ingest.topic import ServiceContext
from headrace.ingest.topic_set import TopicSet
from headrace.ingest.watch import ClusterWatch
from headrace.kafka.clients import check_properties
from headrace.kafka.cluster import Cluster
from headrace.kafka.group import GroupOffsets
from headrace.kafka.properties import group_id
from headrace.monitor.monitor import Monitor
from headrace.monitor.server import serve
from headrace.retry import Clock
from headrace.shards.first_matches import first_matches
from headrace.shards.writer.dataset import DatasetWriter
from headrace.sink import Sink

_BROKER_TIMEOUT_SECONDS = 3
_STORE_THREADS = _SCHEMA_THREADS = 4
_LEAVE_SECONDS = 3
_CHECK_SECONDS = 0.1
# Shares of shutdown_timeout. What is left over is for the process to exit in.
_COMMIT_SHARE, _LEAVE_SHARE = 0.7, 0.8
# A broker that is away holds up a commit for this long, or for this share of shutdown_timeout if less.
_BROKER_WAIT_SECONDS, _BROKER_WAIT_SHARE = 3, 0.15
_ALLOCATIONS_PER_COLLECTION = 200_000

logger = logging.getLogger(__name__)


class Service:
    """`run` blocks. `stop` and `finish` are safe from any thread, and from a signal handler."""

    def __init__(self, config: Config, *, until_end: bool = False, clock: Clock = time) -> None:
        self.monitor = Monitor(config, clock.time)
        self.started = threading.Event()
        """Set once `url`, the status page's, is known."""
        self.url = ""
        self._config, self._clock = config, clock
        self._stopped_topics = StoppedTopics(config, self.monitor)
        self._stopping, self._finishing = threading.Event(), threading.Event()
        self._stopped_at = math.inf
        self._loop: Loop | None = None
        self._reached_end = False
        if until_end:
            self.finish()

    def run(self, on_progress: Callable[[int, int], None] | None = None) -> bool:
        """Return whether the end was reached. `on_progress` gets a bounded run's offsets read and total."""
        with serve(self.monitor, self._config.http) as self.url, _rare_collections():
            self.started.set()
            # On a thread of its own, since nothing can interrupt a call that is stuck in a client.
            work = SerialExecutor("ingest").submit(self._ingest)
            while not work.done() and time.monotonic() < self._deadline(_LEAVE_SHARE):
                wait([work], _CHECK_SECONDS)
                if on_progress and self._loop and self._loop.end_offsets:
                    on_progress(*self._loop.end_offsets.progress)
            if work.done():
                work.result()
            elif self._loop is not None and self._loop.member.partitions:
                raise _left_uncommitted("its partitions")
            if self._reached_end:
                self.monitor.reached_end()
        return self._reached_end

    def stop(self) -> None:
        """Commit what has been read, and leave."""
        if self._stopped_at == math.inf:
            self._stopped_at = time.monotonic()
            self.monitor.stopping()
            self._stopping.set()

    def finish(self) -> None:
        """Stop once all that the topics hold now is committed."""
        self._finishing.set()

    def _ingest(self) -> None:
        with ExitStack() as cleanup, suppress(Cancelled):
            cleanup.callback(self.stop)
            config, context = self._config, self._context()
            cluster = Cluster(config.kafka, timeout_seconds=_BROKER_TIMEOUT_SECONDS)
            offsets = GroupOffsets(config.kafka, group_id(config))
            commit_wait_seconds = min(
                _BROKER_WAIT_SECONDS, _BROKER_WAIT_SHARE * config.shutdown_timeout_seconds
            )
            watch = ClusterWatch(config, cluster, context.outages, self._clock, commit_wait_seconds)
            cleanup.callback(lambda: self._wait_for_broker(watch.close(), offsets.close()))
            topics = TopicSet(watch, context)
            cleanup.callback(topics.close)
            topics.open_first(partial(first_matches, config.required_output()))
            self._stopped_topics.raise_if_all()
            joins = self._start_joins(context, cleanup) if config.joins else None
            maintenance = self._start_maintenance(cleanup) if config.needs_maintenance else None
            member = Member(
                config, topics.open, offsets, context.outages, self.monitor, self._stopping, self._clock
            )
            self._loop = Loop(member, topics, watch, joins, maintenance, context)
            cleanup.callback(self._leave, member)
            self._consume(self._loop)

    def _start_joins(self, context: ServiceContext, cleanup: ExitStack) -> Joins:
        from headrace.joins.runner import JoinRunner  # Only joins need DuckDB and pyarrow loaded.

        cluster = Cluster(self._config.kafka, timeout_seconds=_BROKER_TIMEOUT_SECONDS)
        joins = JoinRunner(self._config, cluster, self.monitor, context.outages, self._stopping, self._clock)
        cleanup.callback(lambda: self._wait_for_broker(joins.close()))
        context.outages.retry(joins.start)
        return joins

    def _start_maintenance(self, cleanup: ExitStack) -> Maintenance:
        from headrace.maintenance.runner import MaintenanceRunner

        cluster = Cluster(self._config.kafka, timeout_seconds=_BROKER_TIMEOUT_SECONDS)
        maintenance = MaintenanceRunner(self._config, cluster, self.monitor, self._stopping, self._clock)
        cleanup.callback(lambda: self._wait_for_broker(maintenance.close()))
        maintenance.start()
        return maintenance

    def _consume(self, loop: Loop) -> None:
        """An unforeseen error may have struck in the middle of a range, so it commits nothing."""
        try:
            with suppress(Cancelled):
                self._reached_end = loop.run(self._stopping, self._finishing)
        except HeadraceError:
            with suppress(HeadraceError):
                self._commit_all(loop.member)
            raise
        self._commit_all(loop.member)

    def _commit_all(self, member: Member) -> None:
        self.stop()
        stopped_before = len(self._stopped_topics)
        failed = member.commit(member.partitions.values(), self._deadline(_COMMIT_SHARE))
        if len(self._stopped_topics) > stopped_before:
            self._stopped_topics.raise_if_any()
        self._stopped_topics.raise_if_all()
        if failed and not self._reached_end:
            raise _left_uncommitted(", ".join(map(str, failed)))

    def _leave(self, member: Member) -> None:
        self.stop()
        member.release(list(member.partitions.values()))
        if not self._wait_for_broker(SerialExecutor("leave").submit(member.close)):
            logger.warning("The broker did not answer; the group will notice when the session times out")

    def _wait_for_broker(self, *closings: Future[None]) -> bool:
        """Return whether the clients closed in time."""
        left_seconds = self._deadline(_LEAVE_SHARE) - _CHECK_SECONDS - time.monotonic()
        return not wait(closings, min(_LEAVE_SECONDS, left_seconds)).not_done

    def _deadline(self, share: float) -> float:
        return self._stopped_at + share * self._config.shutdown_timeout_seconds

    def _context(self) -> ServiceContext:
        config, outages = self._config, Outages(self.monitor, self._stopping)
        check_properties(config.kafka)
        is_used = any(each.uses_registry for topic in config.topics.values() for each in topic.parts)
        if registry := open_registry(config) if is_used else None:
            outages.retry(registry.ping)
        return ServiceContext(
            config=config,
            registry=registry,
            open_sink=self._open_sink,
            monitor=self.monitor,
            outages=outages,
            stopped=self._stopped_topics,
            store_workers=WorkerPool("store", _STORE_THREADS),
            schema_workers=WorkerPool("schemas", _SCHEMA_THREADS),
            clock=self._clock,
        )

    def _open_sink(self, topic: str) -> Sink:
        output, settings = self._config.required_output(), self._config.topic(topic)
        return DatasetWriter(output, topic, settings, group_id(self._config), clock=self._clock)


def _left_uncommitted(what: str) -> HeadraceError:
    return HeadraceError(
        f"stopped without committing {what}. Nothing is lost: those messages will be read again from Kafka"
    )


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Every poll's messages would set off the cyclic collector, which halves the rate and finds nothing."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
