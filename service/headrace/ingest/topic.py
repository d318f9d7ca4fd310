"""What a topic's partitions share: its decoder, and the dataset that it goes into."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from headrace.config import Config
from headrace.decode.advice import sample_warnings
from headrace.decode.registry import Registry
from headrace.decode.topic import TopicDecoder
from headrace.errors import Outage
from headrace.features.decoded import Decoded
from headrace.ingest.hints import Hints
from headrace.ingest.jobs import Lane
from headrace.ingest.outages import Outages
from headrace.ingest.probation import Probation
from headrace.ingest.watch import TopicWatch
from headrace.kafka.cluster import Cluster
from headrace.messages import Messages
from headrace.monitor.monitor import Monitor
from headrace.shards.writer.dataset import DatasetWriter
from headrace.text import counted

_WATCH_SECONDS = 2
# Look-ups block polling, and misframed messages can each name another schema. At the registry's time-out of
# 5 s, this many stay well inside max.poll.interval.ms.
_MOST_LOOKUPS = 16
_DECODE_SECONDS_PER_TICK = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    """What the whole service shares."""

    config: Config
    group: str
    cluster: Cluster
    registry: Registry | None
    hints: Hints
    monitor: Monitor
    outages: Outages
    stopping: threading.Event
    store_turns: threading.Semaphore
    """Bounds how many partitions use the store at once, and so the memory that uploads take."""


class Topic:
    def __init__(self, name: str, around: Surroundings) -> None:
        """Waits for the broker, the registry and the store, and compiles, all before the group is joined."""
        self.name, self.around = name, around
        self.config, self.monitor = around.config.topics[name], around.monitor.topics[name]
        self.probation = Probation(name)
        self.lanes: defaultdict[int, Lane] = defaultdict(lambda: Lane(name))
        """By partition. They outlive an assignment, so that a recovery follows the last one's commits."""
        self._schema_job: Future[None] | None = None
        self._advised = False
        self.was_new_at = 0.0
        """When the store last showed that no replica has committed anything."""
        self._decoder = TopicDecoder(name, self.config, around.registry, _MOST_LOOKUPS)
        self._seconds_this_tick = 0.0

        outlast = around.outages.outlast
        self.watch = outlast(lambda: TopicWatch(name, around.cluster, around.outages), around.stopping)
        self.writer = outlast(self._open_dataset, around.stopping)
        outlast(self._settle_schema, around.stopping)
        self.probation.passed = not self.writer.is_new
        self._watching = Lane(f"{name} watch").submit(self._keep_watch)

    def decode(self, messages: Messages) -> Decoded | None:
        """A prefix of the messages, or None while the topic waits for the registry, the store or a poll."""
        if self._is_waiting() or self._seconds_this_tick > _DECODE_SECONDS_PER_TICK:
            return None
        began = time.monotonic()
        try:
            if self._decoder.reader is None and self._decoder.propose(self.writer.pinned, messages):
                self._in_background(partial(self._settle_schema, messages))
                return None
            with self.monitor.stage("decode"):
                decoded = self._decoder.decode(messages)
        except Outage as error:
            self.around.outages.failed(error)
            self._in_background(partial(self._fetch_schemas, messages))
            return None
        finally:
            self._seconds_this_tick += time.monotonic() - began
        self.monitor.decoded(decoded)
        if not self._advised and len(decoded.batch):
            self._advise(decoded.messages)
        return decoded

    def tick(self) -> None:
        """Raise what stops the service, such as the topic's deletion."""
        self._seconds_this_tick = 0
        if self._watching.done():
            self._watching.result()

    def report(self) -> None:
        if not self._is_waiting():
            self.monitor.schemas(self._decoder.compiles, self._decoder.writers())

    def _keep_watch(self) -> None:
        outages, stopping = self.around.outages, self.around.stopping
        while not stopping.wait(_WATCH_SECONDS):
            outages.outlast(self.watch.look, stopping)
            outages.answered("broker")
            if self.probation.holds_any:
                asked_at = time.monotonic()
                with closing(outages.outlast(self._open_dataset, stopping)) as as_it_is_now:
                    if as_it_is_now.is_new:
                        self.was_new_at = asked_at
                    else:
                        self.probation.passed = True

    def _open_dataset(self) -> DatasetWriter:
        return DatasetWriter(self.around.config.required_output(), self.name, self.config, self.around.group)

    def _settle_schema(self, messages: Messages | None = None) -> None:
        proposed = self._decoder.propose(self.writer.pinned, messages)
        reader = self.writer.pin(proposed, self._start_offsets)
        if reader is None:
            logger.info("%s: the first good message will give the schema", self.name)
            return
        self._decoder.adopt(reader)
        self.writer.warm_up(self._decoder.decode(Messages([])))
        self.monitor.adopted(reader.features, self.writer.version.number)
        location = self.around.config.required_output().dataset_location(self.name)
        count = sum(not feature.is_mask for feature in reader.features)
        logger.info("%s: writing %s to %s", self.name, counted(count, "feature"), location)

    def _start_offsets(self) -> dict[int, int]:
        watermarks = self.watch.look()
        if isinstance(self.config.start, datetime):
            return self.around.cluster.offsets_at(self.name, watermarks, self.config.start)
        return {partition: marks.high for partition, marks in watermarks.items()}

    def _fetch_schemas(self, messages: Messages) -> None:
        """The result is thrown away: what counts is that the decoder then knows the writers' schemas."""
        if self._decoder.reader is None:
            self._decoder.propose(self.writer.pinned, messages)
        else:
            self._decoder.decode(messages)
        self.around.outages.answered("registry")

    def _in_background(self, job: Callable[[], None]) -> None:
        """The loop leaves the decoder alone until the job is done."""
        until_answered = partial(self.around.outages.outlast, job, self.around.stopping)
        self._schema_job = Lane(f"{self.name} schemas").submit(until_answered)

    def _is_waiting(self) -> bool:
        if self._schema_job is not None and self._schema_job.done():
            job, self._schema_job = self._schema_job, None
            job.result()
        return self._schema_job is not None

    def _advise(self, messages: Messages) -> None:
        self._advised = True
        for warning in sample_warnings(self._decoder, messages):
            logger.warning("%s: %s", self.name, warning)
