"""What is wrong with the service just now, each with advice for the status page."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from headrace.errors import AccessDenied, ServiceName
from headrace.monitor.state import JoinState, OpenOutage, Sample, ServiceState, TopicState
from headrace.steps.row_steps import EXPIRED, UNLABELLED
from headrace.text import counted

Severity = Literal["failing", "warning", "notice"]

_STALL_SECONDS = 30
_TREND_SECONDS = 30
_MIN_TREND_SECONDS = 5
# A backlog smaller than both of these is the ordinary distance between producer and consumer.
_TOLERATED_LAG_SECONDS = 5
_TOLERATED_LAG_MESSAGES = 1000
_TOLERATED_BAD_SHARE = 0.01
_TOLERATED_FALLBACK_SHARE = 0.01
_TOLERATED_UNLABELLED_SHARE = 0.1
# A label as rare as 1 in 1,000 is all but sure to match among so many.
_ROWS_FOR_A_MATCH = 10_000
_FIELDS_SHOWN = 5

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


def find_problems(state: ServiceState, globs: list[str], now: float) -> list[Problem]:
    """Return what is wrong just now, the most severe first."""
    problems = [_outage_problem(service, each, now) for service, each in state.outages.copy().items()]
    if state.phase == "running":
        problems += _loop_problems(state, now)
        used = {topic.entry for topic in state.topics.values()}
        problems += [_unmatched_problem(glob) for glob in globs if glob not in used]
    for name, topic in state.topics.items():
        problems += _topic_problems(name, topic)
    for name, join in state.joins.items():
        problems += [*_join_problems(name, join, now), *_match_problems(name, join)]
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
    window = [sample for sample in state.history.copy() if sample.time >= now - _TREND_SECONDS]
    if window and window[-1].time - window[0].time >= _MIN_TREND_SECONDS:
        yield from _bad_message_problems(window[0], window[-1])
        if not state.outages:  # An outage explains any lag.
            yield from _lag_problems(window)


def _bad_message_problems(first: Sample, last: Sample) -> Iterator[Problem]:
    bad = last.bad_messages - first.bad_messages
    share = bad / max(last.messages - first.messages, bad, 1)
    if share > _TOLERATED_BAD_SHARE:
        advice = (
            f"{counted(bad, 'message')} in the last {_duration(last.time - first.time)} gave no training "
            "data. The reasons are listed below; the usual cause is a producer that has changed."
        )
        yield Problem("warning", f"{share:.0%} of recent messages are bad", advice)


def _lag_problems(window: list[Sample]) -> Iterator[Problem]:
    # A new assignment makes the lag jump from zero, which is no trend.
    first, last = next((sample for sample in window if sample.lag), window[-1]), window[-1]
    seconds = last.time - first.time
    if seconds < _MIN_TREND_SECONDS:
        return
    read_rate, growth_rate = (last.messages - first.messages) / seconds, (last.lag - first.lag) / seconds
    if last.lag <= max(_TOLERATED_LAG_MESSAGES, read_rate * _TOLERATED_LAG_SECONDS):
        return
    waiting = f"{last.lag:,} messages are waiting"
    if not read_rate:
        advice = f"{waiting}. A producer's open transaction holds readers back until it ends."
        yield Problem("warning", "Nothing is being read", advice)
    elif growth_rate >= 0:
        advice = (
            f"{waiting}, and {growth_rate:,.0f} more each second. Add replicas, up to one for each "
            "partition, or give this one more CPU."
        )
        yield Problem("warning", "Falling behind", advice)
    else:
        advice = f"{waiting}. At this pace that takes about {_duration(last.lag / -growth_rate)}."
        yield Problem("notice", "Catching up", advice)


def _topic_problems(name: str, topic: TopicState) -> Iterator[Problem]:
    config = topic.config
    if topic.is_stopped:
        advice = (
            "The other topics go on. Mend the cause, then restart Headrace: it goes on from its last commit."
        )
        yield Problem("failing", f"{name} has stopped", advice, topic.stop_cause)
    if topic.truncations:
        advice = (
            "Kafka lost messages that it had acknowledged, as in an unclean leader election. Committed rows "
            "stay, and reading went on from where the log diverged. `headrace verify` says where."
        )
        yield Problem("warning", f"Kafka truncated {name}", advice)
    if topic.lost_offsets:
        advice = (
            f"Kafka deleted {counted(topic.lost_offsets, 'offset')} before they were read. The dataset "
            "records the gap. Raise the topic's retention."
        )
        yield Problem("warning", f"{name} has a gap", advice)
    if topic.time_fallbacks > topic.records * _TOLERATED_FALLBACK_SHARE:
        advice = (
            f"In {counted(topic.time_fallbacks, 'row')}, `{config.time}` is null, or is before 1971 or after "
            "2199, so they took Kafka's time. Check the producer's clock, and the unit that it writes."
        )
        yield Problem("notice", f"Rows of {name} lack a time", advice)
    if unreadable := [writer for writer in topic.writers if writer.problem]:
        outcome = "stop the topic" if config.on_schema_error == "stop" else "go to dead letters"
        advice = f"Messages written with it {outcome}. Fix the producer's schema, or the topic's `schema`."
        title = f"Schema {unreadable[-1].id} of {name} cannot be read"
        yield Problem("warning", title, advice, unreadable[-1].problem)
    if dropped := topic.dropped_fields:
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


def _match_problems(name: str, join: JoinState) -> Iterator[Problem]:
    config, unlabelled = join.config, join.dropped_rows[UNLABELLED]
    if (share := unlabelled / max(join.joined_rows + unlabelled, 1)) > _TOLERATED_UNLABELLED_SHARE:
        advice = (
            f"It dropped {counted(unlabelled, 'row')} whose label cannot be known. That is expected for rows "
            f"from before the dataset of {' or '.join(config.labels)} starts. Otherwise look there for a gap "
            "or expired shards, with `headrace inspect`."
        )
        yield Problem("warning", f"{share:.0%} of the rows of {name} are unlabelled", advice)
    if expired := join.dropped_rows[EXPIRED]:
        advice = (
            f"The shards of {counted(expired, 'row')} were removed before they were joined. Keep the shards "
            f"of {config.rows} for longer than the join's window and delay."
        )
        yield Problem("warning", f"Rows expired before {name} joined them", advice)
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
