"""Every metric. Most are read from the state at each scrape, and so cost the loop nothing."""

import platform
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from itertools import islice
from operator import attrgetter
from typing import Any, get_args

from confluent_kafka import libversion
from prometheus_client import CollectorRegistry, Histogram, Info, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.errors import Reason, ServiceName
from headrace.monitor.state import Rebalance, ServiceState, Stage
from headrace.steps.row_steps import DROP_CAUSES, DROPPING_STEPS
from headrace.text import printable

MAX_FEATURES_PER_TOPIC = 200

_PREFIX = "headrace"
_SECONDS_BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_MESSAGES_BUCKETS = (1, 3, 10, 30, 100, 300, 1000, 3000, 10000)

# Each row is a name, the attribute that holds its value, and its help.
_TOPIC_METRICS = (
    ("read_messages_total", "messages", "Messages read from Kafka."),
    ("read_bytes_total", "message_bytes", "Bytes of message values read from Kafka."),
    ("decoded_records_total", "records", "Records decoded from messages, and kept by the row steps."),
    ("tombstones_total", "tombstones", "Messages skipped because their value is null."),
    ("time_fallbacks_total", "time_fallbacks", "Rows that took Kafka's time, since their own was unusable."),
    ("lost_offsets_total", "lost_offsets", "Offsets that Kafka deleted before they were read."),
    ("truncations_total", "truncations", "Times that reading went on past a truncation of Kafka's log."),
    ("topic_stopped", "is_stopped", "1 once the topic has stopped. The other topics go on."),
    ("commits_total", "commits", "Offset ranges committed to the dataset."),
    ("committed_records_total", "committed_records", "Records in committed shards."),
    ("committed_bytes_total", "committed_bytes", "Stored bytes of committed shards."),
    ("committed_shards_total", "committed_shards", "Shards committed."),
    ("schema_compiles_total", "schema_compiles", "Writer schemas compiled."),
)
_PARTITION_METRICS = (
    ("lag_messages", "lag", "Offsets between the next to be read and the partition's end."),
    ("read_offset", "read_offset", "The next offset to be read."),
    ("uncommitted_records", "uncommitted_records", "Records in open shards."),
    ("oldest_uncommitted_timestamp_seconds", "uncommitted_since", "When the oldest of them was read."),
)
_JOIN_METRICS = (
    ("join_waiting_rows", "progress.waiting_rows", "Committed rows that are not yet joined."),
    ("join_joined_rows_total", "joined_rows", "Rows joined, before the join's row steps."),
    ("join_dead_letters_total", "dead_letters", "Joined rows that became dead letters."),
    ("join_committed_records_total", "committed_records", "Records in the join's committed shards."),
    ("join_stopped", "is_stopped", "1 once the join has stopped. The topics go on."),
)
_MAINTENANCE_METRICS = (
    ("maintenance_merged_shards_total", "merged_shards", "Small shards that were merged into larger ones."),
    ("maintenance_expired_records_total", "expired_records", "Records removed for being past `retain`."),
    ("maintenance_failing", "is_failing", "1 from a failed pass until one works."),
    ("maintenance_unreadable_files", "unreadable_files", "Files that the last pass could not read."),
)
_SERVICE_METRICS = (
    ("last_poll_timestamp_seconds", "last_turn_at", "When the consumer loop last turned."),
    ("paused", "paused", "1 while reading is paused for an outage."),
    ("pauses_total", "pauses", "Times that reading was paused."),
)

_Values = Mapping[tuple[Any, ...], float | None]


class Metrics:
    def __init__(self, registry: CollectorRegistry, state: ServiceState, clock: Callable[[], float]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        shared: dict[str, Any] = {"namespace": _PREFIX, "registry": registry}
        self.poll_seconds = Histogram(
            "poll_duration_seconds", "Time waiting for a batch.", buckets=_SECONDS_BUCKETS, **shared
        )
        self.stage_seconds = Histogram(
            "stage_duration_seconds",
            "Time to decode a batch, to write it, or to commit a range.",
            ["topic", "stage"],
            buckets=_SECONDS_BUCKETS,
            **shared,
        )
        self.batch_messages = Histogram(
            "batch_messages", "Messages in a decoded batch.", ["topic"], buckets=_MESSAGES_BUCKETS, **shared
        )
        Info("build", "The versions in use.", **shared).info(
            {
                "version": version("headrace"),
                "python": platform.python_version(),
                "librdkafka": libversion()[0],
            }
        )
        ProcessCollector(registry=registry)
        registry.register(_StateCollector(state, clock))

    def remove_topic(self, name: str) -> None:
        self.batch_messages.remove(name)
        for stage in get_args(Stage):
            self.stage_seconds.remove(name, stage)


class _StateCollector(Collector):
    def __init__(self, state: ServiceState, clock: Callable[[], float]) -> None:
        self._state, self._clock = state, clock

    def collect(self) -> Iterator[Metric]:
        yield from self._service()
        yield from self._topics()
        yield from self._partitions()
        yield from self._joins()
        yield from self._join_counts()
        yield from self._maintenance()
        yield from self._features()

    def _service(self) -> Iterator[Metric]:
        state = self._state
        for name, attribute, help_text in _SERVICE_METRICS:
            yield _family(name, help_text, [], {(): getattr(state, attribute)})
        rebalances = {(kind,): state.rebalances[kind] for kind in get_args(Rebalance)}
        yield _family("rebalances_total", "Changes to this replica's partitions.", ["kind"], rebalances)
        failures = {(service,): state.failed_attempts[service] for service in get_args(ServiceName)}
        yield _family("dependency_errors_total", "Failed attempts to use it.", ["dependency"], failures)
        down = {(service,): service in state.outages for service in get_args(ServiceName)}
        yield _family("dependency_down", "1 from a failed attempt until one works.", ["dependency"], down)

    def _topics(self) -> Iterator[Metric]:
        topics = self._state.topics

        def per_topic(name: str, help_text: str, read: Callable[[Any], float]) -> Metric:
            return _family(name, help_text, ["topic"], {(key,): read(each) for key, each in topics.items()})

        for name, attribute, help_text in _TOPIC_METRICS:
            yield per_topic(name, help_text, attrgetter(attribute))
        yield per_topic("assigned_partitions", "Partitions held.", lambda topic: len(topic.partitions))
        yield per_topic(
            "dropped_writer_fields",
            "Writers' fields that the reader schema lacks.",
            lambda topic: len(topic.dropped_fields),
        )
        bad = {(key, why): topic.bad_messages[why] for key, topic in topics.items() for why in Reason}
        yield _family("bad_messages_total", "Messages dead-lettered or skipped.", ["topic", "reason"], bad)
        dropped = {
            (key, step): topic.dropped_rows[step] for key, topic in topics.items() for step in DROPPING_STEPS
        }
        yield _family("dropped_rows_total", "Rows that a row step left out.", ["topic", "step"], dropped)

    def _partitions(self) -> Iterator[Metric]:
        partitions = {
            (key, index): progress
            for key, topic in self._state.topics.items()
            for index, progress in topic.partitions.copy().items()
        }
        for name, attribute, help_text in _PARTITION_METRICS:
            values = {labels: getattr(progress, attribute) for labels, progress in partitions.items()}
            yield _family(name, help_text, ["topic", "partition"], values)

    def _joins(self) -> Iterator[Metric]:
        joins, now = self._state.joins.items(), self._clock()
        for name, attribute, help_text in _JOIN_METRICS:
            yield _family(
                name, help_text, ["join"], {(key,): attrgetter(attribute)(each) for key, each in joins}
            )
        delays = {(key,): join.delay_seconds(now) for key, join in joins}
        yield _family("join_delay_seconds", "How long the next rows have been ready.", ["join"], delays)
        stalled = {(key,): join.stalled_seconds(now) > 0 for key, join in joins}
        yield _family("join_stalled", "1 while rows are overdue and nothing is committed.", ["join"], stalled)

    def _join_counts(self) -> Iterator[Metric]:
        joins = self._state.joins.items()
        matched = {(key, name): join.matched_rows[name] for key, join in joins for name in join.config.others}
        yield _family(
            "join_matched_rows_total", "Joined rows that found a match.", ["join", "input"], matched
        )
        dropped = {(key, cause): join.dropped_rows[cause] for key, join in joins for cause in DROP_CAUSES}
        yield _family("join_dropped_rows_total", "Rows that the join left out.", ["join", "cause"], dropped)
        letters = {
            (key, name): count
            for key, join in joins
            for name, count in join.progress.label_dead_letters.items()
        }
        yield _family("join_label_dead_letters", "In a label's whole dataset.", ["join", "input"], letters)

    def _maintenance(self) -> Iterator[Metric]:
        datasets = self._state.maintenance.items()
        for name, attribute, help_text in _MAINTENANCE_METRICS:
            values = {(key,): getattr(each, attribute) for key, each in datasets}
            yield _family(name, help_text, ["dataset"], values)

    def _features(self) -> Iterator[Metric]:
        null_ratios: dict[tuple[str, str], float] = {}
        means: dict[tuple[str, str], float | None] = {}
        for key, topic in self._state.topics.items():
            recent = topic.recent_features.read() if topic.recent_features else {}
            for feature, figures in islice(recent.items(), MAX_FEATURES_PER_TOPIC):
                null_ratios[key, feature], means[key, feature] = figures
        labels = ["topic", "feature"]
        yield _family("feature_null_ratio", "Share of recent values that are null.", labels, null_ratios)
        yield _family("feature_mean", "Mean of recent values.", labels, means)


def _family(name: str, help_text: str, labels: list[str], values: _Values) -> Metric:
    """Make a counter or a gauge, according to its name. A value of None gives no series."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"{_PREFIX}_{name}", help_text, labels=labels)
    for label_values, value in values.items():
        if value is not None:
            family.add_metric([printable(str(each)) for each in label_values], float(value))
    return family
