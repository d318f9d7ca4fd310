"""What a topic's partitions share: its decoder, its sink and its start-up guard."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from headrace.config import Config
from headrace.decode.advice import sample_warnings
from headrace.decode.registry import Registry
from headrace.decode.topic import SchemaOutgrown, TopicDecoder
from headrace.errors import Conflict, HeadraceError, Outage
from headrace.executors import SerialExecutor, WorkerPool
from headrace.features.batch import Decoded
from headrace.features.feature import ReaderSchema
from headrace.ingest.outages import BackgroundRetry, Outages
from headrace.ingest.sample import SampleWait, inference_sample
from headrace.ingest.stopped import StoppedTopics
from headrace.ingest.watch import TopicWatch
from headrace.kafka.errors import TopicDenied
from headrace.messages import NO_MESSAGES, Messages
from headrace.monitor.monitor import Monitor
from headrace.pipeline.policy import StartupGuard
from headrace.pipeline.proposal import propose_for
from headrace.retry import Clock
from headrace.sink import Sink
from headrace.text import counted, printable

_DATASET_CHECK_SECONDS = 2
# Look-ups block polling, and misframed messages can each name another schema. At the registry's time-out of
# 5 s, this many stay well inside max.poll.interval.ms.
_MOST_LOOKUPS = 16
_DECODE_SECONDS_PER_TICK = 1

logger = logging.getLogger(__name__)


class DecoderBusy(Exception):
    """The topic is waiting for the registry or the store, or the loop is due to poll. Try again next tick."""


@dataclass(frozen=True)
class ServiceContext:
    """What every topic is given. A topic does not hand it on."""

    config: Config
    registry: Registry | None
    open_sink: Callable[[str], Sink]
    """By the topic's name. It blocks."""
    monitor: Monitor
    outages: Outages
    stopped: StoppedTopics
    store_workers: WorkerPool
    """Their number bounds the memory that uploads take."""
    schema_workers: WorkerPool
    clock: Clock


class Topic:
    def __init__(self, name: str, watch: TopicWatch, context: ServiceContext) -> None:
        """Waits for the broker, the registry and the store, and compiles, all before the group is joined."""
        self.name, self.watch = name, watch
        self.config, self.monitor = context.config.topic(name), context.monitor.topics[name]
        self.guard = StartupGuard(name, self.config, for_dataset=True)
        self._outages, self._stopped, self._clock = context.outages, context.stopped, context.clock
        self._store_workers, self._schema_workers = context.store_workers, context.schema_workers
        self._open_sink = partial(context.open_sink, name)
        self._executors = defaultdict[int, SerialExecutor](partial(SerialExecutor, name, self._store_workers))
        self._decoder = TopicDecoder(name, self.config, context.registry, _MOST_LOOKUPS, may_extend=True)
        self._schema_job: BackgroundRetry | None = None
        self._extension: ReaderSchema | None = None
        self._dataset_check: BackgroundRetry | None = None
        self._properties = context.config.kafka
        self._has_sampled = self._has_advised = False
        self._advice: set[str] = set()
        self._seconds_this_tick = self._was_new_at = 0.0

        watch.wait_for_first_survey()  # After the decoder, so that a mistake in a schema file shows at once.
        self._sample_wait = SampleWait(self._clock, watch.watermarks)
        self.sink = self._outages.retry(self._open_sink)
        try:
            self._outages.retry(self._pin_schema)
        except BaseException:
            self.sink.close()
            raise
        if not self.sink.is_new:
            self.guard.deactivate()

    @property
    def is_stopped(self) -> bool:
        return self.name in self._stopped

    @property
    def was_new_at(self) -> float:
        """When the store last showed that no replica has committed anything."""
        return self._was_new_at

    def executor(self, partition: int) -> SerialExecutor:
        """For calls on a partition's log. It outlives an assignment, so a recovery follows older commits."""
        return self._executors[partition]

    def stop(self, error: HeadraceError) -> None:
        """Its partitions commit what they hold, and stay paused. Refused credentials are no topic's fault."""
        if isinstance(error, Outage) and not isinstance(error, TopicDenied):
            raise error
        self._stopped.add(self.name, error)

    def decode(self, messages: Messages) -> Decoded:
        """A prefix of the messages. Raises DecoderBusy."""
        if self._poll_schema_job() or self._seconds_this_tick > _DECODE_SECONDS_PER_TICK:
            raise DecoderBusy
        began = time.monotonic()
        try:
            if self._decoder.reader is None:
                self._look_for_reader(messages)
            with self.monitor.stage("decode"):
                decoded = self._decoder.decode(messages)
        except SchemaOutgrown as outgrown:
            self._extension = outgrown.proposed
            raise self._start_schema_job(self._extend_schema) from None
        except Outage as error:
            self._outages.failed(error)
            raise self._start_schema_job(partial(self._fetch_schemas, messages)) from None
        finally:
            self._seconds_this_tick += time.monotonic() - began
        self.monitor.decoded(decoded)
        if not self._has_advised and len(decoded.batch):
            self._has_advised = True
            for warning in sample_warnings(self._decoder, decoded.messages):
                if warning not in self._advice:
                    self._advice.add(warning)
                    logger.warning("%s: %s", self.name, warning)
        return decoded

    def tick(self) -> None:
        self._seconds_this_tick = 0
        if self.watch.error:
            self.stop(self.watch.error)
        if not self.is_stopped:
            try:
                self._poll_schema_job()
                self._follow_other_replicas()
            except HeadraceError as error:
                self.stop(error)

    def report(self) -> None:
        if self._schema_job is None:
            self.monitor.schemas(self._decoder.compiles, self._decoder.writers())

    def _look_for_reader(self, messages: Messages) -> None:
        """Raises DecoderBusy, unless these messages are all bad."""
        wants_sample = self._decoder.wants_sample(messages)
        if wants_sample and not self._has_sampled:
            self._wait_for_sample()
            self._has_sampled = True
        elif not self._decoder.propose(self.sink.pinned, messages):
            return
        pin = self._pin_from_sample if wants_sample else self._pin_schema
        raise self._start_schema_job(partial(pin, messages))

    def _wait_for_sample(self) -> None:
        if not self._sample_wait.is_over(self.watch.watermarks, self.watch.asked_at):
            if self._clock.monotonic() >= self._sample_wait.quiet_at:
                self.watch.offsets(since=self._sample_wait.quiet_at)  # It asks for a survey.
            raise DecoderBusy

    def _pin_from_sample(self, messages: Messages) -> None:
        sample = inference_sample(self._properties, self.name, self.config, self.watch.ask_watermarks())
        self._pin_schema(messages, sample)

    def _follow_other_replicas(self) -> None:
        """A replica that has found only bad messages goes on once another has committed a good one."""
        is_due = self.guard.blocks_any and self._clock.monotonic() - self._was_new_at > _DATASET_CHECK_SECONDS
        if self._dataset_check is None and is_due:
            self._dataset_check = BackgroundRetry(self._check_if_new, self._outages, self._store_workers)
        if self._dataset_check and self._dataset_check.poll():
            self._dataset_check = None

    def _check_if_new(self) -> None:
        asked_at = self._clock.monotonic()
        with closing(self._open_sink()) as as_it_is_now:
            if as_it_is_now.is_new:
                self._was_new_at = asked_at
            else:
                self.guard.deactivate()

    def _pin_schema(self, messages: Messages | None = None, sample: Messages | None = None) -> None:
        while True:
            with suppress(Conflict):
                return self._pin(propose_for(self.sink, self._decoder, messages, sample))

    def _extend_schema(self) -> None:
        """If another replica is first, take its version. The message may then need a further one."""
        try:
            if self._extension:
                self._pin(self._extension)
        except Conflict:
            self._extension = None  # A retry after an outage must not offer it again.
        if self._extension is None:
            self._pin_schema()

    def _pin(self, proposed: ReaderSchema | None) -> None:
        reader = self.sink.pin(proposed, partial(self.watch.start_offsets, self.config.start))
        if reader is None:
            is_sampled = any(each.infers_schema for each in self.config.parts)
            source = "a sample of its messages" if is_sampled else "the first good message"
            logger.info("%s: %s will give the schema", self.name, source)
            return
        before = self._decoder.reader
        self._decoder.adopt(reader)
        self.sink.warm_up(self._decoder.decode(NO_MESSAGES))
        self.monitor.adopted(reader.features, self.sink.features_version)
        count = sum(not feature.is_mask for feature in reader.features)
        if before is None:
            logger.info("%s: writing %s to %s", self.name, counted(count, "feature"), self.sink.location)
        elif reader != before:
            added = ", ".join(name for name in reader.features.names if name not in before.features)
            version = self.sink.features_version
            logger.info(
                "%s: features version %d adds %s", self.name, version, printable(added) or "no feature"
            )
            self._has_advised = False

    def _fetch_schemas(self, messages: Messages) -> None:
        """The result is thrown away: what counts is that the decoder then knows the writers' schemas."""
        if self._decoder.reader is None:
            self._decoder.propose(self.sink.pinned, messages)
        else:
            with suppress(SchemaOutgrown):
                self._decoder.decode(messages)
        self._outages.answered("registry")

    def _start_schema_job(self, job: Callable[[], None]) -> DecoderBusy:
        """The loop leaves the decoder alone until the job is done."""
        self._schema_job = BackgroundRetry(job, self._outages, self._schema_workers)
        return DecoderBusy()

    def _poll_schema_job(self) -> bool:
        """Return whether it is still running."""
        if self._schema_job is not None and self._schema_job.poll():
            self._schema_job = None
        return self._schema_job is not None
