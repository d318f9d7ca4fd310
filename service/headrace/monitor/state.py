"""What the service knows about itself. The metrics, the probes and the status page all read this.

Only the consumer loop writes it, and nothing locks it, so no reader can hold the loop up. A reader on
another thread takes a `.copy()` of a container before looping over it.
"""

from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from headrace.config import JoinConfig, TopicConfig
from headrace.errors import Outage, Reason, ServiceName
from headrace.features.feature import FeatureSet
from headrace.features.statistics.described import RecentStatistics

Rebalance = Literal["assigned", "revoked", "lost"]
Stage = Literal["decode", "write", "commit"]

HISTORY_STEP_SECONDS = 1
_HISTORY_SAMPLES = 600
RECENT_EVENTS = 8


@dataclass(frozen=True)
class Progress:
    """How far one partition has got. Each offset is that of the next message."""

    read_offset: int
    committed_offset: int
    end_offset: int | None = None
    uncommitted_records: int = 0
    uncommitted_since: float | None = None

    @property
    def lag(self) -> int | None:
        # The end offset is a cached one, so reading can overtake it.
        return None if self.end_offset is None else max(0, self.end_offset - self.read_offset)


class ShardStatus(NamedTuple):
    path: str
    records: int
    size_bytes: int


class WriterStatus(Protocol):
    """A writer schema that the decoder has met."""

    @property
    def id(self) -> str: ...
    @property
    def dropped_fields(self) -> Sequence[str]: ...
    @property
    def problem(self) -> str | None: ...


class ShardEvent(NamedTuple):
    time: float
    partition: int
    shard: ShardStatus


class BadEvent(NamedTuple):
    time: float
    partition: int
    offset: int
    reason: Reason
    detail: str


class Sample(NamedTuple):
    """Running totals over all topics at one moment, and the lag then."""

    time: float
    messages: int
    message_bytes: int
    records: int
    dropped_rows: int
    bad_messages: int
    lag: int


class OpenOutage(NamedTuple):
    since: float
    latest: Outage


@dataclass
class TopicState:
    config: TopicConfig
    entry: str
    """The key of `topics` that it falls under: its name, or a glob."""
    messages: int = 0
    message_bytes: int = 0
    records: int = 0
    tombstones: int = 0
    dropped_rows: Counter[str] = field(default_factory=Counter)
    """By row step."""
    time_fallbacks: int = 0
    bad_messages: Counter[Reason] = field(default_factory=Counter)
    lost_offsets: int = 0
    truncations: int = 0
    stop_cause: str | None = None
    commits: int = 0
    committed_records: int = 0
    committed_bytes: int = 0
    committed_shards: int = 0
    partitions: dict[int, Progress] = field(default_factory=dict)
    schema_compiles: int = 0
    writers: Sequence[WriterStatus] = ()
    features_version: int | None = None
    features: FeatureSet | None = None
    recent_features: RecentStatistics | None = None
    recent_shards: deque[ShardEvent] = field(default_factory=lambda: deque(maxlen=RECENT_EVENTS))
    recent_bad: deque[BadEvent] = field(default_factory=lambda: deque(maxlen=RECENT_EVENTS))

    @property
    def lag(self) -> int:
        return sum(progress.lag or 0 for progress in self.partitions.copy().values())

    @property
    def is_stopped(self) -> bool:
        return self.stop_cause is not None

    @property
    def bad_total(self) -> int:
        return sum(self.bad_messages.copy().values())

    @property
    def dropped_fields(self) -> list[str]:
        return sorted({name for writer in self.writers for name in writer.dropped_fields})


class JoinProgress(NamedTuple):
    """Of this replica's partitions."""

    waiting_rows: int = 0
    delay_seconds: float = 0
    """How long the rows that are next have been ready to join, had the other datasets been complete."""
    waits_for: str | None = None
    """What holds those rows up, if that is known."""
    label_dead_letters: Mapping[str, int] = {}
    """By label, in its whole dataset. Each may be a label that was missed."""


@dataclass
class JoinState:
    config: JoinConfig
    stall_seconds: float
    """How long rows that are ready may wait, with no commit, before the join counts as stalled."""
    progress: JoinProgress = JoinProgress()  # noqa: RUF009 - a tuple cannot change.
    reported_at: float = 0
    moved_at: float | None = None
    """When it last committed, or was seen to have no rows ready."""
    stop_cause: str | None = None
    features_version: int | None = None
    features: FeatureSet | None = None
    joined_rows: int = 0
    """Those that were matched against the other datasets, before the row steps."""
    matched_rows: Counter[str] = field(default_factory=Counter)
    """By label or lookup."""
    dropped_rows: Counter[str] = field(default_factory=Counter)
    """By the name under which the log counts them."""
    dead_letters: int = 0
    committed_records: int = 0
    committed_bytes: int = 0
    committed_shards: int = 0
    committed_at: float | None = None

    @property
    def is_stopped(self) -> bool:
        return self.stop_cause is not None

    def delay_seconds(self, now: float) -> float:
        """It goes on growing while the join is too stuck to report."""
        reported = self.progress.delay_seconds
        return reported and reported + max(0, now - self.reported_at)

    def stalled_seconds(self, now: float) -> float:
        """0 unless it is stalled. The delay cannot tell, since it is large while a join catches up."""
        still_seconds = 0 if self.moved_at is None or self.is_stopped else now - self.moved_at
        return still_seconds if still_seconds > self.stall_seconds else 0


@dataclass
class ServiceState:
    topics: dict[str, TopicState]
    """It is replaced and never changed, so it needs no copy."""
    started_at: float
    last_turn_at: float
    joins: dict[str, JoinState] = field(default_factory=dict)
    """Only the joins' thread writes these."""
    phase: Literal["starting", "running", "stopping"] = "starting"
    paused: bool = False
    pauses: int = 0
    rebalances: Counter[Rebalance] = field(default_factory=Counter)
    failed_attempts: Counter[ServiceName] = field(default_factory=Counter)
    outages: dict[ServiceName, OpenOutage] = field(default_factory=dict)
    history: deque[Sample] = field(default_factory=lambda: deque(maxlen=_HISTORY_SAMPLES))
    _of_removed: Sample = Sample(0, 0, 0, 0, 0, 0, 0)  # noqa: RUF009 - a tuple cannot change.

    def sample(self, now: float) -> Sample:
        return self._totals(self.topics.values(), now)

    def remove_topic(self, name: str) -> None:
        """Its counts stay in the running totals, which must not fall."""
        self._of_removed = self._totals([self.topics[name]], 0)
        self.topics = {key: each for key, each in self.topics.items() if key != name}

    def _totals(self, topics: Collection[TopicState], now: float) -> Sample:
        removed = self._of_removed
        return Sample(
            time=now,
            messages=removed.messages + sum(topic.messages for topic in topics),
            message_bytes=removed.message_bytes + sum(topic.message_bytes for topic in topics),
            records=removed.records + sum(topic.records for topic in topics),
            dropped_rows=removed.dropped_rows + sum(topic.dropped_rows.copy().total() for topic in topics),
            bad_messages=removed.bad_messages + sum(topic.bad_total for topic in topics),
            lag=sum(topic.lag for topic in topics if not topic.is_stopped),
        )
