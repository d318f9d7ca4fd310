"""How the consumer loop reports on itself, and what the HTTP server asks in return."""

import math
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, get_args

from prometheus_client import CollectorRegistry

from headrace.config import Config, RollConfig
from headrace.errors import HeadraceError, Outage, Reason, ServiceName
from headrace.features.batch import Decoded
from headrace.features.feature import FeatureSet
from headrace.features.statistics.recent import RecentStatistics
from headrace.features.statistics.summary import Statistics
from headrace.messages import BadMessages
from headrace.monitor.features import FeatureAnswers
from headrace.monitor.metrics import Metrics
from headrace.monitor.state import (
    HISTORY_STEP_SECONDS,
    RECENT_EVENTS,
    BadEvent,
    DatasetState,
    JoinProgress,
    JoinState,
    LatestBad,
    MaintenanceState,
    OpenOutage,
    Progress,
    Rebalance,
    ServiceState,
    ShardEvent,
    ShardStatus,
    Stage,
    TopicState,
    Writer,
    WriterStatus,
)
from headrace.monitor.status import describe, describe_exit
from headrace.steps.row_steps import EXPIRED, UNLABELLED

_LIBRDKAFKA_POLL_INTERVAL_MS = 300_000
# Rows normally wait up to two rolls for the other datasets' commits.
_STALL_ROLLS, _STALL_MARGIN_SECONDS = 3, 60


class TopicMonitor:
    def __init__(self, name: str, state: TopicState, metrics: Metrics, clock: Callable[[], float]) -> None:
        self._state, self._clock = state, clock
        self._stage_seconds = {stage: metrics.stage_seconds.labels(name, stage) for stage in get_args(Stage)}
        self._batch_messages = metrics.batch_messages.labels(name)
        self._seen_ids: set[str] = set()
        """The writer schemas of the messages since the last call of `schemas`."""
        self._seen_faults: dict[str, Reason] = {}
        """Those messages' faults, by detail. That of an unreadable schema is its `problem`."""

    def stage(self, stage: Stage) -> AbstractContextManager[object]:
        return self._stage_seconds[stage].time()

    def adopted(self, features: FeatureSet, version: int) -> None:
        _adopt(self._state, features, version, self._clock)

    def decoded(self, decoded: Decoded) -> None:
        """Count a batch. Its faults come through `bad_messages`, once the policy has let them pass."""
        state, now, fallbacks = self._state, self._clock(), len(decoded.fallback_times_ms())
        state.messages += len(decoded.messages)
        state.message_bytes += decoded.messages.value_bytes
        state.records += len(decoded.row_messages)
        state.tombstones += int(decoded.messages.is_tombstone.sum())
        state.dropped_rows.update({step: len(rows) for step, rows in decoded.dropped.items()})
        state.time_fallbacks += fallbacks
        state.fallback_share.add(now, total=len(decoded.row_messages), part=fallbacks)
        state.bad_share.add(now, total=len(decoded.messages))
        self._seen_ids.update(decoded.schema_ids)
        self._batch_messages.observe(len(decoded.messages))
        recent = state.recent_features
        # The features differ if a new version was adopted just now.
        if recent and len(decoded.row_messages) and decoded.batch.features == recent.features:
            recent.add(decoded.batch)

    def bad_messages(self, bad: BadMessages, skipped: Container[Reason] = ()) -> None:
        """`skipped` has the reasons for which a message gives no dead letter."""
        state, now = self._state, self._clock()
        state.bad_messages.update(bad.reasons)
        state.bad_share.add(now, part=len(bad))

        def event(index: int) -> BadEvent:
            """The fault itself is not kept: its traceback could hold on to a whole batch."""
            partition, offset = bad.messages.partitions.item(index), bad.messages.offsets.item(index)
            return BadEvent(now, partition, offset, bad.faults[index].reason, bad.faults[index].detail)

        state.recent_bad.extend(map(event, range(len(bad))[-RECENT_EVENTS:]))
        last_of_reason: dict[Reason, int] = {}
        for fault, index in dict(zip(bad.faults, count())).items():
            last_of_reason[fault.reason] = max(index, last_of_reason.get(fault.reason, 0))
            self._seen_faults[fault.detail] = fault.reason
        for reason, index in last_of_reason.items():
            state.latest_bad[reason] = LatestBad(event(index), reason in skipped)

    def schemas(self, compiles: int, writers: Sequence[WriterStatus]) -> None:
        earlier, now = {each.id: each for each in self._state.writers}, self._clock()

        def with_last_message(writer: WriterStatus) -> Writer:
            reason = self._seen_faults.get(writer.problem) if writer.problem else None
            if reason or writer.id in self._seen_ids or writer.id not in earlier:
                seen = now, reason == Reason.OTHER_TYPE
            else:
                seen = earlier[writer.id].seen_at, earlier[writer.id].is_other_type
            return Writer(writer.id, writer.dropped_fields, writer.problem, *seen)

        self._state.schema_compiles, self._state.writers = compiles, tuple(map(with_last_message, writers))
        self._seen_ids, self._seen_faults = set(), {}

    def progress(self, partition: int, progress: Progress, end_age_seconds: float = 0) -> None:
        """`end_age_seconds` is how long ago the broker was asked for the partition's end."""
        age_seconds = math.inf if progress.end_offset is None else end_age_seconds
        self._state.end_fetched_at[partition] = self._clock() - age_seconds
        self._state.partitions[partition] = progress

    def released(self, partition: int) -> None:
        self._state.partitions.pop(partition, None)
        self._state.end_fetched_at.pop(partition, None)

    def committed(self, partition: int, shards: Iterable[ShardStatus]) -> None:
        state = self._state
        state.commits += 1
        for shard in shards:
            state.committed_shards += 1
            state.committed_records += shard.records
            state.committed_bytes += shard.size_bytes
            state.recent_shards.append(ShardEvent(self._clock(), partition, shard))

    def data_lost(self, offsets: int) -> None:
        if offsets:
            self._state.lost_offsets += offsets
            self._state.lost_at = self._clock()

    def truncated(self) -> None:
        self._state.truncations += 1
        self._state.truncated_at = self._clock()

    def stopped(self, error: HeadraceError) -> None:
        self._state.stop_cause = str(error)


class JoinMonitor:
    def __init__(self, state: JoinState, clock: Callable[[], float]) -> None:
        self._state, self._clock = state, clock

    def adopted(self, features: FeatureSet, version: int) -> None:
        _adopt(self._state, features, version, self._clock)

    def wrote(self, statistics: Iterable[Statistics]) -> None:
        """Those of the shards of a commit."""
        if (recent := self._state.recent_features) and (merged := Statistics.merge(statistics)).rows:
            recent.add_statistics(merged)

    def progress(self, progress: JoinProgress) -> None:
        state = self._state
        state.progress, state.reported_at = progress, self._clock()
        if state.moved_at is None or not progress.delay_seconds:
            state.moved_at = state.reported_at

    def matched(self, rows: int, by_input: Mapping[str, int]) -> None:
        self._state.joined_rows += rows
        self._state.unlabelled_share.add(self._clock(), total=rows)
        self._state.matched_rows.update(by_input)

    def committed(self, shards: Sequence[ShardStatus], dropped: Mapping[str, int], dead_letters: int) -> None:
        state = self._state
        state.committed_shards += len(shards)
        state.committed_records += sum(shard.records for shard in shards)
        state.committed_bytes += sum(shard.size_bytes for shard in shards)
        state.dropped_rows.update(dropped)
        state.dead_letters += dead_letters
        state.committed_at = state.moved_at = now = self._clock()
        unlabelled = dropped.get(UNLABELLED, 0)
        state.unlabelled_share.add(now, total=unlabelled, part=unlabelled)
        if dropped.get(EXPIRED):
            state.expired_at = now

    def stopped(self, error: HeadraceError) -> None:
        self._state.stop_cause = str(error)


def _adopt(state: DatasetState, features: FeatureSet, version: int, clock: Callable[[], float]) -> None:
    if features != state.features:
        state.recent_features = RecentStatistics(features, clock)
    state.mask_count = sum(feature.is_mask for feature in features)
    state.features, state.features_version = features, version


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
        self._feature_answers = FeatureAnswers(clock)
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

    def maintaining(self, datasets: Iterable[str]) -> dict[str, MaintenanceState]:
        """Return their states. The others are dropped, or a failure would outlast the move of a partition."""
        earlier = self._state.maintenance
        self._state.maintenance = {name: earlier.get(name) or MaintenanceState() for name in datasets}
        return self._state.maintenance

    def turn(self) -> None:
        state = self._state
        state.last_turn_at = now = self._clock()
        if state.phase == "starting":
            state.phase = "running"
        if not state.history or abs(now - state.history[-1].time) >= HISTORY_STEP_SECONDS:
            state.take_sample(now)

    def polling(self) -> AbstractContextManager[object]:
        return self._metrics.poll_seconds.time()

    def stopping(self) -> None:
        self._state.phase = "stopping"

    def reached_end(self) -> None:
        self._state.has_reached_end = True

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

    def features_json(self, name: str) -> bytes | None:
        """None unless a topic or a join of that name has features."""
        dataset = self._state.topics.get(name) or self._state.joins.get(name)
        recent = dataset.recent_features if dataset else None
        return self._feature_answers.get(recent) if recent else None

    def exit_notice(self, error: Exception | None) -> dict[str, Any]:
        return describe_exit(self._config, self._state, self._clock(), error)
