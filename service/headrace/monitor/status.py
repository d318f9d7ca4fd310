"""What the status page shows, as JSON-ready values: the service's figures, and its problems with advice.

It holds no secret and no message's contents.
"""

import re
from dataclasses import asdict
from importlib.metadata import version
from itertools import islice
from typing import Any

from headrace.config import Config
from headrace.monitor.problems import Problem, find_problems
from headrace.monitor.state import JoinState, ServiceState, TopicState
from headrace.steps.row_steps import EXPIRED, SAMPLE, UNLABELLED, WHERE
from headrace.text import printable

_VERSION = version("headrace")
_MAX_TEXT_LENGTH = 400
_WRITERS_SHOWN = 12
_FEATURES_SHOWN = 24
_HIDDEN = "***"
_SECRET_KEY = re.compile(r"password|secret|token|user\.info|key(\.pem)?$|jaas", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")


def describe(config: Config, state: ServiceState, now: float) -> dict[str, Any]:
    problems = find_problems(state, config.topic_globs, now)
    return {
        "version": _VERSION,
        "now": now,
        "started_at": state.started_at,
        "phase": state.phase,
        "paused": state.paused,
        "output": _URL_CREDENTIALS.sub(_HIDDEN, config.output.path) if config.output else None,
        "problems": [_describe_problem(problem, config) for problem in problems],
        "history": [sample._asdict() for sample in state.history.copy()],
        "topics": [_describe_topic(name, topic) for name, topic in state.topics.items()],
        "joins": [_describe_join(name, join, now) for name, join in state.joins.items()],
    }


def _describe_topic(name: str, topic: TopicState) -> dict[str, Any]:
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
            {"index": index, "lag": progress.lag, **asdict(progress)}
            for index, progress in sorted(topic.partitions.copy().items())
        ],
        "writers": [
            {
                "id": _shortened(writer.id),
                "dropped_fields": _shortened(", ".join(writer.dropped_fields)),
                "problem": _shortened(writer.problem or ""),
            }
            for writer in topic.writers[-_WRITERS_SHOWN:]
        ],
        "recent_shards": [
            {"time": event.time, "partition": event.partition, **event.shard._asdict()}
            for event in reversed(topic.recent_shards.copy())
        ],
        "recent_bad": [
            {**event._asdict(), "detail": _shortened(event.detail)}
            for event in reversed(topic.recent_bad.copy())
        ],
    }


def _describe_join(name: str, join: JoinState, now: float) -> dict[str, Any]:
    config, progress = join.config, join.progress
    can_drop = {WHERE: config.where, SAMPLE: config.sample, UNLABELLED: config.labels, EXPIRED: True}
    return {
        "name": name,
        "rows": config.rows,
        "stopped": join.is_stopped,
        **_describe_features(join),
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


def _describe_features(dataset: TopicState | JoinState) -> dict[str, Any]:
    return {
        "features_version": dataset.features_version,
        "feature_count": len(dataset.features or ()),
        "features": [
            {"name": _shortened(feature.name), "type": feature.type_text}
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


def _describe_problem(problem: Problem, config: Config) -> dict[str, str]:
    return {
        "severity": problem.severity,
        "title": _shortened(problem.title),
        "advice": _shortened(problem.advice),
        "cause": _shortened(_without_secrets(problem.cause or "", config)),
    }


def _without_secrets(cause: str, config: Config) -> str:
    """Hide credentials. A client's error can quote the URL that it tried, or a server's echo of one."""
    options = config.output.options if config.output else {}
    sections = (config.kafka, config.schema_registry or {}, config.aws.as_properties(), options)
    secrets = [value for each in sections for key, value in each.items() if value and _SECRET_KEY.search(key)]
    for secret in sorted(secrets, key=len, reverse=True):
        cause = cause.replace(secret, _HIDDEN)
    return _URL_CREDENTIALS.sub(_HIDDEN, cause)


def _shortened(text: str) -> str:
    return printable(text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…")
