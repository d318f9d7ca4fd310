"""Compares a dataset with a baseline. The fields of these structs are the keys of `drift --json`."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec
from pydantic import TypeAdapter, ValidationError

from headrace.config.values import Seconds
from headrace.drift import measures
from headrace.drift.baseline import Categories, Numbers, Profile, SavedReport, Share
from headrace.drift.measures import Distance
from headrace.drift.profile import profile_features
from headrace.drift.sample import Sample, draw_sample
from headrace.errors import ConfigError, HeadraceError, ShardRemoved
from headrace.features.row_time import DAY_MS, MS_PER_SECOND
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard
from headrace.text import counted, did_you_mean

VERSION = 1
FALSE_ALARM_ODDS = 0.01
"""For a whole comparison. Its measures share them equally."""

CATEGORIES, ONE_VALUE = "categories", "one value"
DECIMALS = 4

_OTHERS = "(others)"
_SHOWN_CATEGORIES = 8
_MIN_ROWS_TO_SEE_MOVEMENT = 50

Shown = dict[str, float]


class Measure(msgspec.Struct):
    name: str
    distance: float
    noise: float
    limit: float
    drifted: bool
    baseline: Shown
    current: Shown
    """The two distributions under the same keys: percentiles, or shares."""


class FeatureDrift(msgspec.Struct):
    name: str
    drifted: bool
    moving: str | None
    measures: list[Measure]
    """The worst first."""


class DriftReport(msgspec.Struct, kw_only=True):
    version: int = VERSION
    drifted: list[str]
    added: list[str]
    removed: list[str]
    retyped: dict[str, tuple[str, str]]
    ignored: list[str]
    topic: str
    location: str
    start_time: datetime | None
    sampled_rows: int
    baseline_topic: str
    baseline_last_time: datetime | None
    baseline_sampled_rows: int
    threshold: float
    features: list[FeatureDrift]
    warnings: list[str]


class _Pair(NamedTuple):
    """A measure before its limit is known, which depends on how many there are."""

    name: str
    distance: Distance
    baseline: Shown
    current: Shown


def start_of_last(duration: str) -> int:
    """By the clock and not by the newest row, or a dataset that had stopped growing would pass for ever."""
    try:
        seconds = TypeAdapter[float](Seconds).validate_python(duration)
    except ValidationError:
        raise ConfigError(f"--last: expected a duration such as 30m, 12h or 7d, not {duration!r}") from None
    return round(max(time.time() - seconds, 1) * MS_PER_SECOND)


def compare(
    dataset: Dataset, saved: SavedReport, threshold: float, start_ms: int | None, ignore: Sequence[str]
) -> DriftReport:
    """Compare all the rows, or those from `start_ms` on. `ignore` holds globs of feature names."""
    sample = _sample(dataset, start_ms)
    before, now = saved.baseline.features, profile_features(dataset.schema, sample)
    if before.keys().isdisjoint(now):
        raise ConfigError(
            f"the baseline is of {saved.topic!r}, and has none of the features of {dataset.location}"
        )
    ignored = _matching(ignore, list(before | now))
    before, now = ({name: side[name] for name in side if name not in ignored} for side in (before, now))
    if not before:
        raise ConfigError("--ignore leaves no feature to compare")
    types = {name: (_type_text(before[name]), _type_text(now[name])) for name in now if name in before}
    retyped = {name: pair for name, pair in types.items() if pair[0] != pair[1]}
    removed = [name for name in before if name not in now]
    features = compare_profiles(before, {name: now[name] for name in types if name not in retyped}, threshold)
    odds = _odds_for_each(sum(len(each.measures) for each in features))
    return DriftReport(
        drifted=[*removed, *retyped, *(each.name for each in features if each.drifted)],
        added=[name for name in now if name not in before],
        removed=removed,
        retyped=retyped,
        ignored=ignored,
        topic=dataset.topic,
        location=dataset.location,
        start_time=None if start_ms is None else _as_time(start_ms),
        sampled_rows=len(sample.batch),
        baseline_topic=saved.topic,
        baseline_last_time=saved.last_time,
        baseline_sampled_rows=saved.baseline.sampled_rows,
        threshold=threshold,
        features=features,
        warnings=list(_warnings(saved, sample, threshold, odds)),
    )


def compare_profiles(
    before: Mapping[str, Profile], now: Mapping[str, Profile], threshold: float
) -> list[FeatureDrift]:
    """For each feature in `now`, the worst first."""
    moving = {name: _moving(before[name], now[name]) for name in now}
    pairs = {name: list(_pairs(before[name], now[name], bool(moving[name]))) for name in now}
    odds = _odds_for_each(sum(map(len, pairs.values())))
    features = []
    for name, own in pairs.items():
        judged = sorted((_judge(pair, threshold, odds) for pair in own), key=_severity, reverse=True)
        features.append(FeatureDrift(name, any(each.drifted for each in judged), moving[name], judged))
    return sorted(features, key=lambda each: list(map(_severity, each.measures[:1])), reverse=True)


def _sample(dataset: Dataset, start_ms: int | None) -> Sample:
    logged = dataset.shards()
    if not (shards := dataset.kept(logged)):
        cause = ": its shards have expired" if logged else ""
        raise HeadraceError(f"{dataset.location} has no rows to compare{cause}")
    sample = draw_sample(dataset, shards, start_ms)
    for error in sample.errors:
        if not isinstance(error, ShardRemoved) or not len(sample.batch):
            raise HeadraceError(f"{error}. Run `headrace verify`")
    if not len(sample.batch):
        raise _no_recent_rows(dataset, shards, start_ms or 0)
    return sample


def _no_recent_rows(dataset: Dataset, shards: Sequence[Shard], start_ms: int) -> HeadraceError:
    newest_ms = max(each.max_timestamp_ms or 0 for each in shards)
    since = f"since {time_text(_as_time(start_ms))}"
    if not newest_ms:
        return HeadraceError(f"the rows of {dataset.location} have no times: leave out --last")
    if newest_ms >= start_ms:
        return HeadraceError(f"the sample of {dataset.location} has no rows {since}: give a longer --last")
    days = math.ceil((start_ms - newest_ms) / DAY_MS)
    return HeadraceError(
        f"{dataset.location} has no rows {since}. Its newest is from {time_text(_as_time(newest_ms))}. "
        f"Check that the service is running, or add {days}d to --last"
    )


def _as_time(time_ms: int) -> datetime:
    return datetime.fromtimestamp(time_ms / MS_PER_SECOND, UTC)


def time_text(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _matching(globs: Sequence[str], names: Sequence[str]) -> list[str]:
    found: dict[str, None] = {}
    for glob in globs:
        if not (matches := [name for name in names if name == glob or fnmatchcase(name, glob)]):
            raise ConfigError(f"--ignore: no feature matches {glob!r}{did_you_mean(glob, names)}")
        found |= dict.fromkeys(matches)
    return list(found)


def _warnings(saved: SavedReport, sample: Sample, threshold: float, odds: float) -> Iterator[str]:
    sizes = saved.baseline.sampled_rows, len(sample.batch)
    if (noise := measures.sampling_noise(sizes, odds)) > threshold:
        unseen = "most changes" if noise >= 1 else f"a distance under about {noise:.2f}"
        yield f"with a sample of {counted(min(sizes), 'row')}, {unseen} cannot be told from chance"
    if sample.estimated_shards:
        yield (
            f"--last cuts through {counted(sample.estimated_shards, 'shard')} with no stored times, so the "
            "cut is an estimate. For an exact one, store `time` or `features.metadata: [timestamp]`"
        )
    if sample.errors:
        yield f"left out {counted(len(sample.errors), 'shard')} that expired during the comparison"
    if unread := saved.baseline.unread_shards:
        yield f"the baseline lacks rows from {counted(unread, 'shard')} that `inspect` could not read"


def _type_text(profile: Profile) -> str:
    """Numbers can be compared whatever their width."""
    kind = profile.type if profile.type in ("boolean", "bytes") else "number"
    return kind + "[]" * len(profile.arrays)


def _moving(before: Profile, now: Profile) -> str | None:
    """The baseline decides if it can. Otherwise a feature could escape by turning into a counter."""
    values = before.numbers or before.categories
    is_too_small = values is None or values.size < _MIN_ROWS_TO_SEE_MOVEMENT
    return before.moving or (now.moving if is_too_small else None)


def _odds_for_each(measure_count: int) -> float:
    return FALSE_ALARM_ODDS / max(measure_count, 1)


def _judge(pair: _Pair, threshold: float, odds: float) -> Measure:
    distance, noise = (
        round(each, DECIMALS) for each in (pair.distance.value, min(pair.distance.noise(odds), 1))
    )
    limit = max(threshold, noise)
    return Measure(pair.name, distance, noise, limit, distance > limit, pair.baseline, pair.current)


def _severity(measure: Measure) -> tuple[bool, bool, float]:
    """One value's share comes first only where it shows drift that the whole distribution does not."""
    is_telling = measure.drifted or measure.name != ONE_VALUE
    return measure.drifted, is_telling, measure.distance / (1 if measure.drifted else measure.limit)


def _pairs(before: Profile, now: Profile, is_moving: bool) -> Iterator[_Pair]:
    if not is_moving:
        if before.numbers and now.numbers:  # A float32 0.1 must equal a float64 0.1.
            yield _numbers("values", before.numbers, now.numbers, "float32" in (before.type, now.type))
        if before.categories and now.categories:
            yield from _categories(before.categories, now.categories)
        yield from _lengths("byte lengths", before.byte_lengths, now.byte_lengths)
    yield from _shares("nulls", before.nulls, now.nulls)
    for name, first, second in (
        ("NaNs", before.nans, now.nans),
        ("infinities", before.infinities, now.infinities),
    ):
        yield from _shares(name, first or _none_of(before.numbers), second or _none_of(now.numbers))
    for depth, (was, array) in enumerate(zip(before.arrays, now.arrays, strict=True)):
        inner = "inner " * depth
        yield from _shares(f"null {inner}arrays", was.nulls, array.nulls)
        yield from _lengths(f"{inner}array lengths", was.lengths, array.lengths)


def _none_of(integers: Numbers | None) -> Share | None:
    return Share(integers.size, 0) if integers else None


def _shares(name: str, before: Share | None, now: Share | None) -> Iterator[_Pair]:
    if before and now and (before.share or now.share):
        yield _Pair(name, measures.share_change(before, now), {name: before.share}, {name: now.share})


def _lengths(name: str, before: Numbers | None, now: Numbers | None) -> Iterator[_Pair]:
    if before and now and len({*before.percentiles, *now.percentiles}) > 1:
        yield _numbers(name, before, now)


def _numbers(name: str, before: Numbers, now: Numbers, as_float32: bool = False) -> _Pair:
    distance = measures.kolmogorov_smirnov(before, now, as_float32)
    return _Pair(name, distance, before.summary(), now.summary())


def _categories(before: Categories, now: Categories) -> Iterator[_Pair]:
    def share(side: Categories, value: str) -> float:
        return side.counts.get(value, 0) / side.total

    # An unlisted value is shown only if it is surely more frequent than it was.
    floor = max(before.max_unlisted / before.total, (before.max_unlisted > 0) / now.total)
    values = [
        each for each in before.counts | now.counts if each in before.counts or share(now, each) > floor
    ]
    values.sort(key=lambda each: -abs(share(before, each) - share(now, each)))
    values = sorted(values[:_SHOWN_CATEGORIES], key=lambda each: -share(before, each))
    shown = [{value: share(side, value) for value in values} for side in (before, now)]
    rests = [1 - sum(side.counts.get(value, 0) for value in values) / side.total for side in (before, now)]
    if any(rests):
        for side, rest in zip(shown, rests, strict=True):
            side[_OTHERS] = side.get(_OTHERS, 0) + rest
    yield _Pair(CATEGORIES, measures.total_variation(before, now), *shown)
    yield _Pair(ONE_VALUE, measures.largest_share_change(before, now), *shown)
