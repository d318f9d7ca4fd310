"""What the status page shows, as JSON-ready values: the service's figures, and its problems with advice.

It holds no secret and no message's contents.
"""

from importlib.metadata import version
from itertools import islice
from operator import attrgetter
from typing import Any

from headrace.config import Config
from headrace.errors import HeadraceError
from headrace.monitor.problems import Problem, find_problems
from headrace.monitor.redact import Redactor, shortened, without_credentials
from headrace.monitor.state import BadEvent, DatasetState, JoinState, ServiceState, TopicState
from headrace.steps.row_steps import EXPIRED, SAMPLE, UNLABELLED, WHERE

_VERSION = version("headrace")
_WRITERS_SHOWN = 12
_FEATURES_SHOWN = 24


def describe(config: Config, state: ServiceState, now: float) -> dict[str, Any]:
    problems, redactor = find_problems(state, config.topic_globs, now), Redactor(config)
    ends_since = state.ends_valid_since(now)
    return {
        "version": _VERSION,
        "now": now,
        "started_at": state.started_at,
        "phase": state.phase,
        "paused": state.paused,
        "output": without_credentials(config.output.path) if config.output else None,
        "problems": [_describe_problem(problem, redactor) for problem in problems],
        "history": [sample._asdict() for sample in state.history.copy()],
        "lag_unknown_at": list(state.lag_unknown_at.copy()),
        "topics": [
            _describe_topic(name, topic, ends_since, redactor) for name, topic in state.topics.items()
        ],
        "joins": [_describe_join(name, join, now) for name, join in state.joins.items()],
    }


def describe_exit(config: Config, state: ServiceState, now: float, error: Exception | None) -> dict[str, Any]:
    outcome, cause = "finished" if state.has_reached_end else "stopped", ""
    if isinstance(error, HeadraceError):
        outcome, cause = "failed", Redactor(config).error(str(error))
    elif error:
        outcome, cause = "crashed", type(error).__name__  # Its text could quote a message.
    return {"started_at": state.started_at, "time": now, "outcome": outcome, "cause": cause}


def _describe_topic(name: str, topic: TopicState, ends_since: float, redactor: Redactor) -> dict[str, Any]:
    return {
        "name": name,
        "glob": None if topic.entry == name else topic.entry,
        "stopped": topic.is_stopped,
        "format": topic.config.format,
        "framing": topic.config.framing,
        **_describe_features(topic),
        "messages": topic.messages,
        "tombstones": topic.tombstones,
        "records": topic.records,
        "steps": _describe_steps(topic),
        "committed_records": topic.committed_records,
        "committed_bytes": topic.committed_bytes,
        "committed_shards": topic.committed_shards,
        "bad_messages": dict(topic.bad_messages.copy().most_common()),
        "partitions": [
            {"index": index, "lag": progress.lag, "is_lag_known": topic.is_end_known(index, ends_since)}
            | vars(progress)
            for index, progress in sorted(topic.partitions.copy().items())
        ],
        "writers": _describe_writers(topic, redactor),
        "recent_shards": [
            {"time": event.time, "partition": event.partition, **event.shard._asdict()}
            for event in reversed(topic.recent_shards.copy())
        ],
        "recent_bad": [_describe_bad(event, redactor) for event in reversed(topic.recent_bad.copy())],
        "latest_bad": [
            _describe_bad(event, redactor) | {"skipped": is_skipped}
            for event, is_skipped in topic.latest_bad.copy().values()
        ],
    }


def _describe_writers(topic: TopicState, redactor: Redactor) -> list[dict[str, Any]]:
    shown = {each.id for each in sorted(topic.writers, key=attrgetter("seen_at"))[-_WRITERS_SHOWN:]}
    return [
        {
            "id": shortened(writer.id),
            "dropped_fields": shortened(", ".join(writer.dropped_fields)),
            "problem": redactor.detail(writer.problem or ""),
            "other_type": writer.is_other_type,
            "seen_at": writer.seen_at,
        }
        for writer in topic.writers
        if writer.id in shown
    ]


def _describe_bad(event: BadEvent, redactor: Redactor) -> dict[str, Any]:
    return event._asdict() | {"detail": redactor.detail(event.detail)}


def _describe_join(name: str, join: JoinState, now: float) -> dict[str, Any]:
    config, progress = join.config, join.progress
    can_drop = {WHERE: config.where, SAMPLE: config.sample, UNLABELLED: config.labels, EXPIRED: True}
    return {
        "name": name,
        "rows": config.rows,
        "stopped": join.is_stopped,
        **_describe_features(join),
        "reported_at": join.reported_at,
        "delay_seconds": join.delay_seconds(now),
        "waiting_rows": progress.waiting_rows,
        "waits_for": progress.waits_for,
        "joined_rows": join.joined_rows,
        "inputs": [
            {
                "name": other,
                "role": "label" if other in config.labels else "lookup",
                "matched_rows": join.matched_rows[other],
                "dead_letters": progress.label_dead_letters.get(other),
            }
            for other in config.others
        ],
        "dropped_rows": {cause: join.dropped_rows[cause] for cause, can in can_drop.items() if can},
        "dead_letters": join.dead_letters,
        "committed_records": join.committed_records,
        "committed_bytes": join.committed_bytes,
        "committed_shards": join.committed_shards,
        "committed_at": join.committed_at,
    }


def _describe_features(dataset: DatasetState) -> dict[str, Any]:
    """The count and the list include masks. The page takes its own list from `/features`."""
    return {
        "features_version": dataset.features_version,
        "feature_count": len(dataset.features or ()),
        "mask_count": dataset.mask_count,
        "features": [
            {"name": shortened(feature.name), "type": feature.type_text}
            for feature in islice(dataset.features or (), _FEATURES_SHOWN)
        ],
    }


def _describe_steps(topic: TopicState) -> list[dict[str, Any]]:
    """Without the expressions, which may name people."""
    config, dropped = topic.config, topic.dropped_rows
    steps = [
        (config.where, "where", "rows dropped", dropped["where"]),
        (config.sample, "sample", "rows dropped", dropped["sample"]),
        (config.time, "time", "rows that took Kafka's time", topic.time_fallbacks),
    ]
    return [{"name": name, "outcome": outcome, "rows": rows} for used, name, outcome, rows in steps if used]


def _describe_problem(problem: Problem, redactor: Redactor) -> dict[str, str | None]:
    return {
        "severity": problem.severity,
        "title": shortened(problem.title),
        "advice": shortened(problem.advice),
        "cause": redactor.error(problem.cause or ""),
        "dataset": problem.dataset,
    }
