"""How the consumer loop reports on itself, and what the HTTP server asks in return."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, get_args

from prometheus_client import CollectorRegistry

from headrace.config import Config, RollConfig
from headrace.errors import HeadraceError, Outage, ServiceName
from headrace.features.batch import Decoded
from headrace.features.feature import FeatureSet
from headrace.features.statistics.described import RecentStatistics
from headrace.messages import BadMessages
from headrace.monitor.metrics import Metrics
from headrace.monitor.state import (
    HISTORY_STEP_SECONDS,
    RECENT_EVENTS,
    BadEvent,
    JoinProgress,
    JoinState,
    OpenOutage,
    Progress,
    Rebalance,
    ServiceState,
    ShardEvent,
    ShardStatus,
    Stage,
    TopicState,
    WriterStatus,
)
from headrace.monitor.status import describe

_LIBRDKAFKA_POLL_INTERVAL_MS = 300_000
# Rows normally wait up to two rolls for the other datasets' commits.
_STALL_ROLLS, _STALL_MARGIN_SECONDS = 3, 60


class TopicMonitor:
    def __init__(self, name: str, state: TopicState, metrics: Metrics, clock: Callable[[], float]) -> None:
        self._state, self._clock = state, clock
        self._stage_seconds = {stage: metrics.stage_seconds.labels(name, stage) for stage in get_args(Stage)}
        self._batch_messages = metrics.batch_messages.labels(name)
        self._recent: tuple[FeatureSet, RecentStatistics] | None = None

    def stage(self, stage: Stage) -> AbstractContextManager[object]:
        return self._stage_seconds[stage].time()

    def adopted(self, features: FeatureSet, version: int) -> None:
        state = self._state
        if features != state.features:
            state.recent_features = RecentStatistics(features)
            self._recent = features, state.recent_features
        state.features, state.features_version = features, version

    def decoded(self, decoded: Decoded) -> None:
        """Count a batch. Its faults come through `bad_messages`, once the policy has let them pass."""
        state = self._state
        state.messages += len(decoded.messages)
        state.message_bytes += decoded.messages.value_bytes
        state.records += len(decoded.row_messages)
        state.tombstones += int(decoded.messages.is_tombstone.sum())
        state.dropped_rows.update({step: len(rows) for step, rows in decoded.dropped.items()})
        state.time_fallbacks += len(decoded.fallback_times_ms())
        self._batch_messages.observe(len(decoded.messages))
        if self._recent and len(decoded.row_messages):
            features, statistics = self._recent
            if decoded.batch.features == features:  # Otherwise a new version was adopted just now.
                statistics.add(decoded.batch)

    def bad_messages(self, bad: BadMessages) -> None:
        self._state.bad_messages.update(bad.reasons)
        # The fault itself is not kept: its traceback could hold on to a whole batch.
        self._state.recent_bad.extend(
            BadEvent(self._clock(), partition, offset, fault.reason, fault.detail)
            for partition, offset, fault in bad[-RECENT_EVENTS:]
        )

    def schemas(self, compiles: int, writers: Sequence[WriterStatus]) -> None:
        self._state.schema_compiles, self._state.writers = compiles, tuple(writers)

    def progress(self, partition: int, progress: Progress) -> None:
        self._state.partitions[partition] = progress

    def released(self, partition: int) -> None:
        self._state.partitions.pop(partition, None)

    def committed(self, partition: int, shards: Iterable[ShardStatus]) -> None:
        state = self._state
        state.commits += 1
        for shard in shards:
            state.committed_shards += 1
            state.committed_records += shard.records
            state.committed_bytes += shard.size_bytes
            state.recent_shards.append(ShardEvent(self._clock(), partition, shard))

    def data_lost(self, offsets: int) -> None:
        self._state.lost_offsets += offsets

    def truncated(self) -> None:
        self._state.truncations += 1

    def stopped(self, error: HeadraceError) -> None:
        self._state.stop_cause = str(error)


class JoinMonitor:
    def __init__(self, state: JoinState, clock: Callable[[], float]) -> None:
        self._state, self._clock = state, clock

    def adopted(self, features: FeatureSet, version: int) -> None:
        self._state.features, self._state.features_version = features, version

    def progress(self, progress: JoinProgress) -> None:
        state = self._state
        state.progress, state.reported_at = progress, self._clock()
        if state.moved_at is None or not progress.delay_seconds:
            state.moved_at = state.reported_at

    def matched(self, rows: int, by_input: Mapping[str, int]) -> None:
        self._state.joined_rows += rows
        self._state.matched_rows.update(by_input)

    def committed(self, shards: Sequence[ShardStatus], dropped: Mapping[str, int], dead_letters: int) -> None:
        state = self._state
        state.committed_shards += len(shards)
        state.committed_records += sum(shard.records for shard in shards)
        state.committed_bytes += sum(shard.size_bytes for shard in shards)
        state.dropped_rows.update(dropped)
        state.dead_letters += dead_letters
        state.committed_at = state.moved_at = self._clock()

    def stopped(self, error: HeadraceError) -> None:
        self._state.stop_cause = str(error)


def _stall_seconds(config: Config, name: str) -> float:
    """A join that reads another as a label or a lookup also waits for that one's window."""
    seconds = (
        _STALL_ROLLS * (config.output.roll if config.output else RollConfig()).age_seconds
        + _STALL_MARGIN_SECONDS
    )
    upstream = {each: config.joins[each] for each in config.joins[name].others if each in config.joins}
    waits = (
        _stall_seconds(config, each)
        + join.lateness_seconds
        + max((label.within_seconds for label in join.labels.values()), default=0)
        for each, join in upstream.items()
    )
    return seconds + max(waits, default=0)


class Monitor:
    def __init__(self, config: Config, clock: Callable[[], float] = time.time) -> None:
        self._config, self._clock = config, clock
        self._state = ServiceState({}, started_at=clock(), last_turn_at=clock())
        self._state.joins = {
            name: JoinState(each, _stall_seconds(config, name)) for name, each in config.joins.items()
        }
        self.joins = {name: JoinMonitor(each, clock) for name, each in self._state.joins.items()}
        self.registry = CollectorRegistry()
        self._metrics = Metrics(self.registry, self._state, clock)
        self.topics: dict[str, TopicMonitor] = {}
        for name in config.topic_names:
            self.add_topic(name)

    def add_topic(self, name: str) -> None:
        state = TopicState(self._config.topic(name), self._config.entry_for(name) or name)
        self.topics[name] = TopicMonitor(name, state, self._metrics, self._clock)
        self._state.topics = self._state.topics | {name: state}

    def remove_topic(self, name: str) -> None:
        del self.topics[name]
        self._state.remove_topic(name)
        self._metrics.remove_topic(name)

    def turn(self) -> None:
        state = self._state
        state.last_turn_at = now = self._clock()
        if state.phase == "starting":
            state.phase = "running"
        if not state.history or abs(now - state.history[-1].time) >= HISTORY_STEP_SECONDS:
            state.history.append(state.sample(now))

    def polling(self) -> AbstractContextManager[object]:
        return self._metrics.poll_seconds.time()

    def stopping(self) -> None:
        self._state.phase = "stopping"

    def rebalanced(self, kind: Rebalance) -> None:
        self._state.rebalances[kind] += 1

    def outage(self, error: Outage) -> None:
        state, now = self._state, self._clock()
        state.failed_attempts[error.service] += 1
        earlier = state.outages.get(error.service)
        state.outages[error.service] = OpenOutage(earlier.since if earlier else now, error)
        if state.phase == "starting":
            state.last_turn_at = now  # Waiting for a broker is a sign of life, and a restart would not help.

    def recovered(self, service: ServiceName) -> None:
        self._state.outages.pop(service, None)

    def paused(self, paused: bool) -> None:
        self._state.pauses += paused and not self._state.paused
        self._state.paused = paused

    def why_not_live(self) -> str | None:
        """Past `max.poll.interval.ms` Kafka has given the partitions away, so a restart loses nothing."""
        allowed_ms = float(self._config.kafka.get("max.poll.interval.ms", _LIBRDKAFKA_POLL_INTERVAL_MS))
        silent_seconds = self._clock() - self._state.last_turn_at
        if silent_seconds * 1000 > allowed_ms:
            return f"the consumer loop has not turned for {silent_seconds:.0f} s"
        return None

    def why_not_ready(self) -> str | None:
        return self.why_not_live() if self._state.phase == "running" else self._state.phase

    def status(self) -> dict[str, Any]:
        return describe(self._config, self._state, self._clock())
