"""What the service knows about itself. The metrics, the probes and the status page all read this.

Only the consumer loop writes it, and nothing locks it, so no reader can hold the loop up. A reader on
another thread takes a `.copy()` of a container before looping over it.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, Protocol

from headrace.config import JoinConfig, TopicConfig
from headrace.errors import Outage, Reason, ServiceName
from headrace.features.feature import FeatureSet
from headrace.features.statistics.recent import RecentStatistics
from headrace.monitor.lag import LagHistory, LagSample
from headrace.monitor.recent import RecentShare

Rebalance = Literal["assigned", "revoked", "lost"]
Stage = Literal["decode", "write", "commit"]

HISTORY_STEP_SECONDS = 1
_HISTORY_SAMPLES = 600
RECENT_EVENTS = 8

# The alert on bad messages looks back as far.
RECENT_SECONDS = 300
# A join commits about once in a roll, so it needs longer.
_RECENT_JOIN_SECONDS = 3600
# So many messages show a share of 1%. A topic that is too slow to have them is judged over longer.
_BAD_SHARE_SECONDS, _BAD_SHARE_MESSAGES = 30, 100
# The ends are fetched every few seconds. One that is this old says nothing of the lag.
_END_OFFSET_SECONDS = 30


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


class Writer(NamedTuple):
    """A WriterStatus, with what the latest message that named it has shown."""

    id: str
    dropped_fields: Sequence[str]
    problem: str | None
    seen_at: float
    is_other_type: bool
    """The config's `other_types` expects such messages."""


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


class LatestBad(NamedTuple):
    event: BadEvent
    is_skipped: bool
    """Otherwise it is a dead letter."""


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


@dataclass(kw_only=True)
class DatasetState:
    """What a topic and a join both have."""

    stop_cause: str | None = None
    features_version: int | None = None
    features: FeatureSet | None = None
    mask_count: int = 0
    recent_features: RecentStatistics | None = None
    committed_records: int = 0
    committed_bytes: int = 0
    committed_shards: int = 0

    @property
    def is_stopped(self) -> bool:
        return self.stop_cause is not None


@dataclass
class TopicState(DatasetState):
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
    fallback_share: RecentShare = field(default_factory=partial(RecentShare, RECENT_SECONDS))
    bad_messages: Counter[Reason] = field(default_factory=Counter)
    bad_share: RecentShare = field(
        default_factory=partial(RecentShare, _BAD_SHARE_SECONDS, _BAD_SHARE_MESSAGES, RECENT_SECONDS)
    )
    lost_offsets: int = 0
    lost_at: float | None = None
    truncations: int = 0
    truncated_at: float | None = None
    commits: int = 0
    partitions: dict[int, Progress] = field(default_factory=dict)
    end_fetched_at: dict[int, float] = field(default_factory=dict)
    """By partition."""
    lag_history: LagHistory = field(default_factory=LagHistory)
    schema_compiles: int = 0
    writers: Sequence[Writer] = ()
    recent_shards: deque[ShardEvent] = field(default_factory=lambda: deque(maxlen=RECENT_EVENTS))
    recent_bad: deque[BadEvent] = field(default_factory=lambda: deque(maxlen=RECENT_EVENTS))
    latest_bad: dict[Reason, LatestBad] = field(default_factory=dict)

    @property
    def lag(self) -> int:
        return sum(progress.lag or 0 for progress in self.partitions.copy().values())

    def is_end_known(self, partition: int, since: float) -> bool:
        return self.end_fetched_at.get(partition, -math.inf) >= since

    def is_lag_known(self, since: float) -> bool:
        return all(self.is_end_known(each, since) for each in self.partitions.copy())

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
class JoinState(DatasetState):
    config: JoinConfig
    stall_seconds: float
    """How long rows that are ready may wait, with no commit, before the join counts as stalled."""
    progress: JoinProgress = JoinProgress()  # noqa: RUF009 - a tuple cannot change.
    reported_at: float | None = None
    moved_at: float | None = None
    """When it last committed, or was seen to have no rows ready."""
    joined_rows: int = 0
    """Those that were matched against the other datasets, before the row steps."""
    matched_rows: Counter[str] = field(default_factory=Counter)
    """By label or lookup."""
    dropped_rows: Counter[str] = field(default_factory=Counter)
    """By the name under which the log counts them."""
    unlabelled_share: RecentShare = field(default_factory=partial(RecentShare, _RECENT_JOIN_SECONDS))
    expired_at: float | None = None
    """When it last dropped rows as expired."""
    dead_letters: int = 0
    committed_at: float | None = None

    def delay_seconds(self, now: float) -> float:
        """It goes on growing while the join is too stuck to report."""
        reported = self.progress.delay_seconds
        return reported and reported + max(0, now - (self.reported_at or now))

    def stalled_seconds(self, now: float) -> float:
        """0 unless it is stalled. The delay cannot tell, since it is large while a join catches up."""
        still_seconds = 0 if self.moved_at is None or self.is_stopped else now - self.moved_at
        return still_seconds if still_seconds > self.stall_seconds else 0


@dataclass
class MaintenanceState:
    """What `retain` and `output.compact` have done to one dataset."""

    merged_shards: int = 0
    expired_records: int = 0
    is_failing: bool = False
    unreadable_files: int = 0


@dataclass
class ServiceState:
    topics: dict[str, TopicState]
    """It is replaced and never changed, so it needs no copy."""
    started_at: float
    last_turn_at: float
    joins: dict[str, JoinState] = field(default_factory=dict)
    """Only the joins' thread writes these."""
    maintenance: dict[str, MaintenanceState] = field(default_factory=dict)
    """By dataset, those that this replica maintains. Only that thread writes these, and replaces the dict."""
    phase: Literal["starting", "running", "stopping"] = "starting"
    paused: bool = False
    pauses: int = 0
    rebalances: Counter[Rebalance] = field(default_factory=Counter)
    failed_attempts: Counter[ServiceName] = field(default_factory=Counter)
    outages: dict[ServiceName, OpenOutage] = field(default_factory=dict)
    last_outage_at: float = -math.inf
    """When the loop last turned during an outage."""
    has_reached_end: bool = False
    history: deque[Sample] = field(default_factory=lambda: deque(maxlen=_HISTORY_SAMPLES))
    lag_unknown_at: deque[float] = field(default_factory=lambda: deque(maxlen=_HISTORY_SAMPLES))
    """The times of the samples whose lag means nothing."""
    _of_removed: Sample = Sample(0, 0, 0, 0, 0, 0, 0)  # noqa: RUF009 - a tuple cannot change.

    def ends_valid_since(self, now: float) -> float:
        """A partition's end that was fetched before this moment leaves its lag unknown."""
        outage = self.outages.get("broker")
        return max(now - _END_OFFSET_SECONDS, outage.since if outage else -math.inf)

    def take_sample(self, now: float) -> None:
        since, has_outage = self.ends_valid_since(now), bool(self.outages)
        if has_outage:
            self.last_outage_at = now
        unstopped = [topic for topic in self.topics.values() if not topic.is_stopped]
        is_known = any(topic.partitions for topic in unstopped)
        for topic in unstopped:
            is_topic_known = topic.is_lag_known(since)
            is_known &= is_topic_known
            if is_topic_known and not has_outage:
                topic.lag_history.add(LagSample(now, topic.messages, topic.lag))
            else:
                topic.lag_history.clear()  # What piles up meanwhile says nothing of the replica's speed.
        if not is_known:
            self.lag_unknown_at.append(now)
        self.history.append(self._totals(self.topics.values(), now))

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
