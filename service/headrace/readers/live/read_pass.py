"""One pass over a topic: it fetches a range, and drives the pipeline to get batches of one size."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from headrace.config import Config, TopicConfig
from headrace.decode.topic import TopicDecoder
from headrace.errors import Reason
from headrace.features.batch import Decoded, Layout
from headrace.features.feature import ReaderSchema
from headrace.features.splits import Splitter
from headrace.kafka.cluster import Cluster
from headrace.kafka.reader import RangeReader
from headrace.kernels.jit import Ints
from headrace.messages import BadMessages
from headrace.pipeline.pipeline import Output, Pipeline
from headrace.pipeline.policy import ErrorPolicy, StartupGuard
from headrace.pipeline.reassembly import Reassembler
from headrace.readers.batcher import Batcher, ReadyBatches
from headrace.readers.live.ranges import TopicRange, owns
from headrace.readers.live.ranks import RoundTracker
from headrace.readers.options import Selection
from headrace.readers.position import Cursor, Cursors, OffsetSpan, PositionTracker
from headrace.retry import OutageTimeout, Retry
from headrace.text import printable

_Result = TypeVar("_Result")

Tracker = PositionTracker | RoundTracker

OUTAGE_TIMEOUT_SECONDS = 300
"""How long a bounded read waits for a broker or a registry. A stream waits for ever."""

_LONGEST_SLEEP_SECONDS = 0.05
_NO_ROWS = np.empty(0, np.int64)
_NULL_LABEL, _UNFINISHED_GROUP = "null label", "chunk group that ends after the range"

_MAX_LOGGED_MESSAGES = 10
_REPORT_GROWTH = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadPlan:
    """Everything that decides which batches a pass gives."""

    config: Config
    topic_range: TopicRange
    schema: ReaderSchema
    selection: Selection
    batch_size: int
    split: str | None

    @cached_property
    def layout(self) -> Layout:
        """Of the batches: the selected features, and the masks around them.

        Messages are still decoded whole, since a fault in any feature makes a message bad for every reader.
        """
        return Layout(self.schema.features.subset(self.selection.names))

    @property
    def topic(self) -> str:
        return self.topic_range.topic.name

    @property
    def topic_config(self) -> TopicConfig:
        return self.config.topic(self.topic)

    @property
    def is_stream(self) -> bool:
        return self.topic_range.stops is None

    @property
    def timeout_seconds(self) -> float | None:
        return None if self.is_stream else OUTAGE_TIMEOUT_SECONDS


class ReadPass:
    """One pass from the given cursors. While it waits it yields empty lists, so its caller can stop it."""

    def __init__(
        self, plan: ReadPlan, decoder: TopicDecoder, cursors: Cursors, tracker: Tracker | None
    ) -> None:
        self._plan, self._decoder, self._cursors, self._tracker = plan, decoder, cursors, tracker
        self._batcher = Batcher(plan.batch_size)
        self._partly_read: dict[int, Cursor] = {}
        splits = plan.topic_config.splits
        self._splitter = Splitter(splits, plan.schema.features) if splits and plan.split else None
        self._guard = StartupGuard(plan.topic, decoder.config, for_dataset=False)
        if plan.topic_range.starts_at_position or cursors != plan.topic_range.starts:
            self._guard.deactivate()  # A reader that resumes has shown the settings to be right.
        self.skips = SkipCounter(plan.topic)

    def read(self) -> Generator[ReadyBatches, None, None]:
        try:
            with (yield from self._retry(self._open)) as reader:
                pipeline = self._pipeline()
                while (messages := reader.poll()) is not None:
                    pipeline.feed(messages)
                    yield from self._drain(pipeline)
                    while reader.rewinds:
                        pipeline.reassembler.rewind(reader.rewinds.pop())
                    yield []
            self.skips.count(_UNFINISHED_GROUP, pipeline.reassembler.open_groups)
            if isinstance(self._tracker, PositionTracker):
                self._tracker.finish()
            yield self._batcher.remainder()
        finally:
            self.skips.report()

    def _open(self) -> RangeReader:
        plan = self._plan
        allow_data_loss = plan.topic_config.on_data_loss == "continue"
        with Cluster(plan.config.kafka) as cluster:
            topic_range, self._cursors = plan.topic_range.validate(cluster, self._cursors, allow_data_loss)
        self._partly_read = {each: cursor for each, cursor in self._cursors.items() if cursor.rows}
        return RangeReader(
            plan.config.kafka,
            plan.topic,
            topic_range.ranges(self._cursors),
            resume={each: cursor.read_from for each, cursor in self._cursors.items()},
            timeout_seconds=plan.timeout_seconds,
            follows_new=partial(owns, plan.topic_range.worker) if plan.is_stream else None,
            skip_expired=allow_data_loss,
            leader_epochs=topic_range.leader_epochs,
        )

    def _pipeline(self) -> Pipeline:
        config = self._plan.topic_config
        starts = {each: (cursor.offset, cursor.chunks) for each, cursor in self._cursors.items()}
        policy = ErrorPolicy(self._plan.topic, config, for_dataset=False)
        return Pipeline(
            Reassembler(config, starts, repeatable=True), self._decoder.decode, policy, self._guard
        )

    def _drain(self, pipeline: Pipeline) -> Iterator[ReadyBatches]:
        while output := (yield from self._retry(pipeline.next_output)):
            if output.bad:
                self.skips.count_bad(output.bad)
            rows = self._wanted_rows(output.decoded, len(output.messages)) if output.decoded else _NO_ROWS
            self._track(output, rows)
            if output.decoded:
                yield self._full_batches(output.decoded, rows)

    def _full_batches(self, decoded: Decoded, rows: Ints) -> ReadyBatches:
        parts = [(batch := decoded.batch.select(self._plan.layout), rows)]
        if isinstance(self._tracker, RoundTracker):
            partitions = decoded.messages.partitions[decoded.row_messages[rows]]
            parts = self._tracker.whole_rounds(batch, rows, partitions)
        ready = []
        for part in parts:
            self._batcher.add(*part)
            ready += self._batcher.full_batches()
        return ready

    def _retry(self, attempt: Callable[[], _Result]) -> Generator[ReadyBatches, None, _Result]:
        retry = Retry(attempt, OutageTimeout(self._plan.topic, self._plan.timeout_seconds))
        while not retry.try_once():
            while seconds := retry.backoff.seconds_left:
                time.sleep(min(seconds, _LONGEST_SLEEP_SECONDS))
                yield []
        return retry.result

    def _wanted_rows(self, decoded: Decoded, message_count: int) -> Ints:
        wanted = decoded.row_messages < message_count
        for partition, cursor in list(self._partly_read.items()):
            self._drop_rows_already_read(decoded, partition, cursor, wanted)
        if self._splitter:
            wanted &= self._splitter.assign(decoded) == self._splitter.names.index(self._plan.split)
        if label_mask := self._plan.selection.label_mask:
            labelled = decoded.batch.cells(label_mask)
            self.skips.count(_NULL_LABEL, int(np.count_nonzero(wanted & ~labelled)))
            wanted &= labelled
        return np.flatnonzero(wanted)

    def _drop_rows_already_read(
        self, decoded: Decoded, partition: int, cursor: Cursor, wanted: np.ndarray
    ) -> None:
        """If the cursor points inside a message, that message's first rows were in earlier batches."""
        messages = decoded.messages
        for index in np.flatnonzero(messages.partitions == partition)[:1]:
            del self._partly_read[partition]
            if messages.offsets[index] == cursor.offset:
                wanted[np.flatnonzero(decoded.row_messages == index)[: cursor.rows]] = False

    def _track(self, output: Output, kept: Ints) -> None:
        if self._tracker:
            messages = output.messages
            row_messages = output.decoded.row_messages if output.decoded else _NO_ROWS
            columns = messages.partitions, messages.offsets, messages.leader_epochs
            self._tracker.append(OffsetSpan(*columns, row_messages, kept, output.chunks.states))


class SkipCounter:
    """Counts and logs what a pass leaves out, since a live reader has no dead-letter folder.

    A stream may never end, so the totals are also logged each time they grow tenfold.
    """

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self.counts: Counter[str] = Counter()
        self._bad_messages = 0
        self._reported = 0

    def count_bad(self, bad: BadMessages) -> None:
        for partition, offset, fault in bad[: max(0, _MAX_LOGGED_MESSAGES - self._bad_messages)]:
            logger.warning(
                "%s[%d] offset %d skipped: %s", self._topic, partition, offset, printable(str(fault))
            )
        self._bad_messages += len(bad)
        for reason, number in bad.reasons.items():
            self.count(bad_message_kind(reason), number)

    def count(self, kind: str, number: int) -> None:
        if number:
            self.counts[kind] += number
            if self.counts.total() >= _REPORT_GROWTH * max(_MAX_LOGGED_MESSAGES, self._reported):
                self.report()

    def report(self) -> None:
        if self.counts.total() > self._reported:
            self._reported = self.counts.total()
            report_skips(self._topic, self.counts)


def bad_message_kind(reason: Reason) -> str:
    return f"bad message ({reason})"


def report_skips(topic: str, counts: dict[str, int]) -> None:
    if counts:
        logger.warning(
            "%s: skipped so far: %s", topic, "; ".join(f"{kind}: {n:,}" for kind, n in counts.items())
        )
