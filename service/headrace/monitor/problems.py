"""What is wrong with the service just now, each with advice for the status page."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Literal, get_args

from headrace.errors import AccessDenied, ServiceName
from headrace.monitor.lag import TREND_SECONDS, Backlog
from headrace.monitor.state import RECENT_SECONDS, JoinState, OpenOutage, ServiceState, TopicState
from headrace.steps.row_steps import EXPIRED
from headrace.text import counted

Severity = Literal["failing", "warning", "notice"]

_STALL_SECONDS = 30
_TOLERATED_BAD_SHARE = 0.01
_TOLERATED_FALLBACK_SHARE = 0.01
_TOLERATED_UNLABELLED_SHARE = 0.1
# A label as rare as 1 in 1,000 is all but sure to match among so many.
_ROWS_FOR_A_MATCH = 10_000
_FIELDS_SHOWN = 5
# A loss cannot be undone, so it needs attention only until someone is likely to have seen it.
_LOSS_WARNING_SECONDS, _LOSS_NOTICE_SECONDS = 3600, 86_400
_DROPPED_FIELDS_SECONDS = 3600

_SERVICE_NAMES: dict[ServiceName, str] = {
    "broker": "Kafka",
    "registry": "The schema registry",
    "store": "The output store",
}
_CONFIG_KEYS: dict[ServiceName, str] = {
    "broker": "`kafka`",
    "registry": "`schema_registry`, or `aws` for Glue",
    "store": "`output`",
}


@dataclass(frozen=True)
class Problem:
    severity: Severity
    title: str
    advice: str
    cause: str | None = None
    """The text of the underlying error."""
    dataset: str | None = None
    """The topic or join that has it."""


def find_problems(state: ServiceState, globs: list[str], now: float) -> list[Problem]:
    """Return what is wrong just now, the most severe first."""
    problems = [_outage_problem(service, each, now) for service, each in state.outages.copy().items()]
    if state.phase == "running":
        problems += _loop_problems(state, now)
        used = {topic.entry for topic in state.topics.values()}
        problems += [_unmatched_problem(glob) for glob in globs if glob not in used]
    for name, topic in state.topics.items():
        found = chain(
            _topic_problems(name, topic, now),
            _lag_problems(name, topic, state, now),
            _loss_problems(name, topic, now),
            _schema_problems(name, topic, now),
        )
        problems += [replace(each, dataset=name) for each in found]
    for name, join in state.joins.items():
        found = chain(_join_problems(name, join, now), _match_problems(name, join, now))
        problems += [replace(each, dataset=name) for each in found]
    return sorted(problems, key=lambda problem: get_args(Severity).index(problem.severity))


def _outage_problem(service: ServiceName, outage: OpenOutage, now: float) -> Problem:
    name, key = _SERVICE_NAMES[service], _CONFIG_KEYS[service]
    if isinstance(outage.latest, AccessDenied):
        title, remedy = f"{name} is refusing access", f"Check the credentials under {key}."
    else:
        title, remedy = f"{name} is unavailable", f"Check it, and the settings under {key}."
    advice = (
        f"It has been failing for {_duration(now - outage.since)}. Headrace keeps trying, and will go on "
        f"from where it stopped. {remedy}"
    )
    return Problem("failing", title, advice, outage.latest.cause)


def _unmatched_problem(glob: str) -> Problem:
    advice = (
        "Headrace reads a topic within seconds of its creation. If there is one already, check the glob, "
        "and that the Kafka user may read the topic."
    )
    return Problem("notice", f"No topic matches {glob}", advice)


def _loop_problems(state: ServiceState, now: float) -> Iterator[Problem]:
    if now - state.last_turn_at > _STALL_SECONDS:
        advice = (
            f"It last polled Kafka {_duration(now - state.last_turn_at)} ago. Look for a disk or a network "
            "call that hangs. A restart is safe."
        )
        yield Problem("failing", "The consumer loop is stuck", advice)
        return
    unstopped = [topic for topic in state.topics.values() if not topic.is_stopped]
    if unstopped and not any(topic.partitions for topic in state.topics.values()) and not state.outages:
        advice = "It is still joining its group, or the other replicas hold them all and it is a spare."
        yield Problem("notice", "This replica has no partitions", advice)


def _topic_problems(name: str, topic: TopicState, now: float) -> Iterator[Problem]:
    if topic.is_stopped:
        advice = (
            "The other topics go on. Mend the cause, then restart Headrace: it goes on from its last commit."
        )
        yield Problem("failing", f"{name} has stopped", advice, topic.stop_cause)
    if (bad := topic.bad_share.read(now)).ratio > _TOLERATED_BAD_SHARE:
        advice = (
            f"{counted(bad.part, 'message')} gave no training data, most recently "
            f"{_duration(now - topic.bad_share.last_part_at)} ago. The reasons are listed below; the usual "
            "cause is a producer that has changed."
        )
        yield Problem("warning", f"{bad.ratio:.0%} of recent messages in {name} are bad", advice)
    if (timeless := topic.fallback_share.read(now)).ratio > _TOLERATED_FALLBACK_SHARE:
        advice = (
            f"In {counted(timeless.part, 'recent row')}, `{topic.config.time}` is null, or is before 1971 or "
            "after 2199, so they took Kafka's time. Check the producer's clock, and the unit that it writes."
        )
        yield Problem("notice", f"Rows of {name} lack a time", advice)


def _lag_problems(name: str, topic: TopicState, state: ServiceState, now: float) -> Iterator[Problem]:
    is_explained = state.outages or topic.is_stopped or now - state.last_turn_at > _STALL_SECONDS
    if state.phase == "running" and not is_explained and (backlog := topic.lag_history.backlog()):
        # After an outage, the group has to form again and the producers send what they have held back.
        is_settling = now - state.last_outage_at < TREND_SECONDS
        yield _backlog_problem(name, backlog, is_settling)


def _backlog_problem(name: str, backlog: Backlog, is_settling: bool) -> Problem:
    waiting = f"{backlog.messages:,} messages are waiting"
    if backlog.trend == "shrinking":
        seconds = backlog.messages / -backlog.change_per_second
        advice = f"{waiting}. At this pace that takes about {_duration(seconds)}."
        return Problem("notice", f"Catching up on {name}", advice)
    if is_settling or backlog.trend == "unclear":
        advice = (
            f"{waiting}{' after the outage' * is_settling}. It is too early to say how long they will take."
        )
        return Problem("notice", f"Catching up on {name}", advice)
    if backlog.trend == "unread":
        advice = f"{waiting}. A producer's open transaction holds readers back until it ends."
        return Problem("warning", f"Nothing is being read from {name}", advice)
    advice = (
        f"{waiting}, and {backlog.change_per_second:,.0f} more each second. Add replicas, up to one for each "
        "partition, or give this one more CPU."
    )
    return Problem("warning", f"Falling behind on {name}", advice)


def _loss_problems(name: str, topic: TopicState, now: float) -> Iterator[Problem]:
    if topic.truncated_at is not None:
        advice = (
            "Kafka lost messages that it had acknowledged, as in an unclean leader election. Committed rows "
            "stay, and reading went on from where the log diverged. `headrace verify` says where."
        )
        yield from _fading_loss(f"Kafka truncated {name}", advice, now - topic.truncated_at)
    if topic.lost_at is not None:
        advice = (
            f"Kafka deleted {counted(topic.lost_offsets, 'offset')} before they were read. The dataset "
            "records the gap. Raise the topic's retention."
        )
        yield from _fading_loss(f"{name} has a gap", advice, now - topic.lost_at)


def _fading_loss(title: str, advice: str, age_seconds: float) -> Iterator[Problem]:
    if age_seconds < _LOSS_NOTICE_SECONDS:
        severity: Severity = "warning" if age_seconds < _LOSS_WARNING_SECONDS else "notice"
        yield Problem(severity, title, f"{advice} It last happened {_duration(age_seconds)} ago.")


def _schema_problems(name: str, topic: TopicState, now: float) -> Iterator[Problem]:
    config, writers = topic.config, topic.writers
    unreadable = (each for each in reversed(writers) if each.problem and not each.is_other_type)
    latest = max(unreadable, key=attrgetter("seen_at"), default=None)
    if latest and now - latest.seen_at < RECENT_SECONDS:
        outcome = "stop the topic" if config.on_schema_error == "stop" else "go to dead letters"
        advice = (
            f"It was last seen {_duration(now - latest.seen_at)} ago. Messages written with it {outcome}. "
            "Fix the producer's schema, or the topic's `schema`."
        )
        yield Problem("warning", f"Schema {latest.id} of {name} cannot be read", advice, latest.problem)
    in_use = (each for each in writers if now - each.seen_at < _DROPPED_FIELDS_SECONDS)
    if dropped := sorted({field for each in in_use for field in each.dropped_fields}):
        names = ", ".join(dropped[:_FIELDS_SHOWN]) + (" and more" if len(dropped) > _FIELDS_SHOWN else "")
        remedy = (
            "`evolve` could not make features of them."
            if config.evolve
            else "To keep new fields, set `evolve: true`, or add them to the topic's `schema`."
        )
        advice = f"The reader schema lacks {names}. {remedy}"
        yield Problem("notice", f"{name} leaves out {counted(len(dropped), 'field')}", advice)


def _join_problems(name: str, join: JoinState, now: float) -> Iterator[Problem]:
    if join.is_stopped:
        advice = (
            "The topics go on. Mend the cause, then restart Headrace: the join catches up from their shards."
        )
        yield Problem("failing", f"The join {name} has stopped", advice, join.stop_cause)
    elif stalled_seconds := join.stalled_seconds(now):
        remedy = (
            f"It waits for {waits_for}. Look for a topic that has stopped, lags or is empty, on any replica, "
            "or for a producer's open transaction."
            if (waits_for := join.progress.waits_for)
            else "Look in the log for an outage, and for a disk that hangs. A restart is safe."
        )
        advice = f"It has joined nothing for {_duration(stalled_seconds)}. {remedy}"
        yield Problem("failing", f"The join {name} is stalled", advice)


def _match_problems(name: str, join: JoinState, now: float) -> Iterator[Problem]:
    config = join.config
    if (unlabelled := join.unlabelled_share.read(now)).ratio > _TOLERATED_UNLABELLED_SHARE:
        advice = (
            f"In the last hour it dropped {counted(unlabelled.part, 'row')} whose label cannot be known. "
            f"That is expected for rows from before the dataset of {' or '.join(config.labels)} starts. "
            "Otherwise look there for a gap or expired shards, with `headrace inspect`."
        )
        yield Problem("warning", f"{unlabelled.ratio:.0%} of the rows of {name} are unlabelled", advice)
    if join.expired_at is not None:
        advice = (
            f"The shards of {counted(join.dropped_rows[EXPIRED], 'row')} were removed before they were "
            f"joined. Keep the shards of {config.rows} for longer than the join's window and delay."
        )
        yield from _fading_loss(f"Rows expired before {name} joined them", advice, now - join.expired_at)
    for other, settings in config.others.items():
        if join.joined_rows >= _ROWS_FOR_A_MATCH and not join.matched_rows[other]:
            key = ", ".join(settings.key)
            timing = (
                "fall in the rows' windows" if other in config.labels else "start before those of the rows"
            )
            advice = (
                f"None of {counted(join.joined_rows, 'row')} found a match by `{key}`. "
                f"Check that both sides write the key alike, and that the times in {other} {timing}."
            )
            yield Problem("warning", f"No row of {name} matches {other}", advice)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return counted(round(seconds), "second")
    if seconds < 7200:
        return counted(round(seconds / 60), "minute")
    return counted(round(seconds / 3600), "hour")
