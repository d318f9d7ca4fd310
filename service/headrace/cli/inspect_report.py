"""Gathers what `inspect` shows. The fields of these structs are the keys of `--json`: do not rename them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from headrace.cli.display import plain_values
from headrace.drift import baseline
from headrace.drift.baseline import Baseline, Profile
from headrace.drift.profile import for_baseline, profile_features
from headrace.drift.sample import draw_sample
from headrace.errors import DamagedFile, HeadraceError
from headrace.features.batch import Batch
from headrace.features.feature import FeatureSet
from headrace.features.gather import gather
from headrace.features.statistics.described import FeatureStatistics, Lengths, describe
from headrace.features.statistics.summary import Histogram
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import DeadLetterFile, Shard
from headrace.shards.log.summary import Summary
from headrace.shards.reader import DatasetReader
from headrace.shards.statistics import read_statistics
from headrace.steps.row_steps import DROP_CAUSES

VERSION = 1

_EPOCH = datetime.fromtimestamp(0, UTC)

_SAMPLE_ROWS = 3
_TOP_VALUES = 10
_MAX_SAMPLING_PROBLEMS = 3


class Totals(msgspec.Struct, kw_only=True):
    records: int
    shards: int
    bytes: int
    first_time: datetime | None
    last_time: datetime | None


class SplitTotals(Totals):
    name: str
    fraction: float


class PartitionTotals(Totals):
    partition: int
    first_offset: int
    next_offset: int
    skipped: dict[str, int]
    gaps: Sequence[tuple[int, int]]
    rewinds: Sequence[tuple[int, int]]


class VersionTotals(msgspec.Struct):
    version: int
    format: str
    features: int
    added: list[str]
    records: int
    writer_schemas: list[str]
    removed: list[str]
    made_nullable: list[str]
    steps: dict[str, Any]


class JoinInputs(msgspec.Struct):
    rows: str
    labels: dict[str, dict[str, Any]]
    lookups: dict[str, dict[str, Any]]


class DeadLetterExample(msgspec.Struct):
    partition: int
    offset: int
    detail: str


class DeadLetterGroup(msgspec.Struct):
    reason: str
    count: int
    example: DeadLetterExample | None


class ChangeTotals(msgspec.Struct):
    count: int
    replayed_records: int
    erased_records: int
    erased_dead_letters: int
    expired_records: int
    expired_dead_letters: int


class DatasetReport(Totals):
    """Its counts and statistics leave out the shards that have expired."""

    version: int
    topic: str
    location: str
    dataset_id: str
    file_format: str
    compression: str
    folders: str
    join: JoinInputs | None
    expired_shards: int
    changes: ChangeTotals
    dropped_rows: dict[str, int]
    time: str | None
    time_fallbacks: int
    split_by: str | None
    splits: list[SplitTotals]
    partitions: list[PartitionTotals]
    versions: list[VersionTotals]
    features: dict[str, dict[str, Any]]
    samples: list[dict[str, Any]]
    dead_letters: list[DeadLetterGroup]
    problems: list[str]
    baseline: Baseline | None


def build_report(dataset: Dataset) -> DatasetReport:
    logged, problems = dataset.shards(), list[str]()
    shards = dataset.kept(logged)
    newest = dataset.versions[dataset.position.features_version]
    fractions = dataset.splits.fractions if dataset.splits else {}
    try:
        samples = _sample_rows(dataset, shards)
    except HeadraceError as error:
        samples, problems = [], [str(error)]
    profiles, sampled = _profiles(dataset, shards, problems) if newest.reader else ({}, None)
    return DatasetReport(
        version=VERSION,
        topic=dataset.topic,
        location=dataset.location,
        dataset_id=dataset.id,
        file_format=dataset.format,
        compression=dataset.compression,
        folders=dataset.folders,
        join=_join_inputs(newest.settings) if newest.is_join else None,
        expired_shards=_count_files(logged) - _count_files(shards),
        changes=_changes(dataset),
        dropped_rows=_dropped_rows(dataset),
        time=newest.steps.get("time"),
        time_fallbacks=sum(shard.fallback_rows for shard in shards),
        split_by=dataset.splits.by if dataset.splits else None,
        splits=[
            SplitTotals(
                name=name, fraction=fraction, **_totals([each for each in shards if each.split == name])
            )
            for name, fraction in fractions.items()
        ],
        partitions=_partitions(dataset, shards),
        versions=_versions(dataset, shards),
        features=_features(dataset, shards, profiles, problems),
        samples=samples,
        dead_letters=_dead_letters(dataset, problems),
        problems=list(dict.fromkeys(problems)),
        baseline=sampled,
        **_totals(shards),
    )


def _join_inputs(settings: dict[str, Any]) -> JoinInputs:
    labels = {
        name: {"key": each["key"], "within_seconds": each["within"]}
        for name, each in settings.get("labels", {}).items()
    }
    return JoinInputs(settings["rows"], labels, settings.get("lookups", {}))


def _dropped_rows(dataset: Dataset) -> dict[str, int]:
    logs = dataset.partitions.values()
    return {
        cause: count for cause in DROP_CAUSES if (count := sum(log.skipped.get(cause, 0) for log in logs))
    }


def _changes(dataset: Dataset) -> ChangeTotals:
    erased, expired = dataset.totals.erased, dataset.totals.expired
    return ChangeTotals(
        count=dataset.change,
        replayed_records=dataset.totals.replayed_rows,
        erased_records=sum(erased.rows.values()),
        erased_dead_letters=erased.dead_letters,
        expired_records=sum(expired.rows.values()),
        expired_dead_letters=expired.dead_letters,
    )


def _count_files(shards: Sequence[Shard]) -> int:
    """A merged file is one shard to the user."""
    return len({shard.stored_path for shard in shards})


def _totals(shards: Sequence[Shard]) -> dict[str, Any]:
    ends_ms = [
        ms for each in shards for ms in (each.min_timestamp_ms, each.max_timestamp_ms) if ms is not None
    ]
    return {
        "records": sum(shard.count for shard in shards),
        "shards": _count_files(shards),
        "bytes": sum(shard.size for shard in shards),
        "first_time": _EPOCH + timedelta(milliseconds=min(ends_ms)) if ends_ms else None,
        "last_time": _EPOCH + timedelta(milliseconds=max(ends_ms)) if ends_ms else None,
    }


def _partitions(dataset: Dataset, shards: list[Shard]) -> list[PartitionTotals]:
    kept = {shard.path for shard in shards}

    def partition(log: Summary) -> PartitionTotals:
        return PartitionTotals(
            partition=log.partition,
            first_offset=max(log.first_offset, 0),
            next_offset=max(log.next_offset, 0),
            skipped=log.skipped,
            gaps=log.gaps,
            rewinds=log.rewinds,
            **_totals([shard for shard in log.shards if shard.path in kept]),
        )

    return [partition(dataset.partitions[each]) for each in dataset.logged_partitions]


def _versions(dataset: Dataset, shards: list[Shard]) -> list[VersionTotals]:
    versions: list[VersionTotals] = []
    previous: FeatureSet | None = None
    for number, file in dataset.versions.items():
        if file.reader is None:
            continue
        features, own = file.reader.features, [each for each in shards if each.features_version == number]
        previous = features if previous is None else previous
        ids = {each for shard in own for each in shard.schema_ids}
        versions.append(
            VersionTotals(
                version=number,
                format=file.reader.format,
                features=sum(not each.is_mask for each in features),
                added=_values_only_in(features, previous),
                records=sum(shard.count for shard in own),
                writer_schemas=sorted(ids, key=lambda each: (len(each), each)),
                removed=_values_only_in(previous, features),
                made_nullable=_with_more_masks(features, previous),
                steps=file.steps,
            )
        )
        previous = features
    return versions


def _values_only_in(features: FeatureSet, others: FeatureSet) -> list[str]:
    return [each.name for each in features if not each.is_mask and each.name not in others]


def _with_more_masks(features: FeatureSet, previous: FeatureSet) -> list[str]:
    kept = (each for each in features if not each.is_mask and each.name in previous)
    return [
        each.name for each in kept if features.masks_around(each) > previous.masks_around(previous[each.name])
    ]


def _profiles(
    dataset: Dataset, shards: list[Shard], problems: list[str]
) -> tuple[dict[str, Profile], Baseline | None]:
    try:
        sample = draw_sample(dataset, shards)
    except HeadraceError as error:
        problems.append(str(error))
        return {}, None
    problems += map(str, sample.errors[:_MAX_SAMPLING_PROBLEMS])
    profiles = profile_features(dataset.schema, sample)
    kept = {name: for_baseline(name, each) for name, each in profiles.items()}
    return profiles, Baseline(baseline.VERSION, len(sample.batch), len(sample.errors), kept)


def _features(
    dataset: Dataset, shards: list[Shard], profiles: dict[str, Profile], problems: list[str]
) -> dict[str, dict[str, Any]]:
    if dataset.versions[dataset.position.features_version].reader is None:
        return {}
    statistics = read_statistics(dataset, shards, lambda error: problems.append(str(error)))
    described = describe(statistics, dataset.features)
    return {
        name: {
            "type": dataset.features[name].type_text,
            **_fields(each),
            **_sampled_fields(profiles.get(name)),
        }
        for name, each in described.items()
    }


def _sampled_fields(profile: Profile | None) -> dict[str, Any]:
    fields: dict[str, Any] = dict.fromkeys(("percentiles", "distinct", "top_values"))
    if profile and profile.numbers:
        fields["percentiles"] = profile.numbers.summary()
    if profile and (categories := profile.categories):
        fields["distinct"] = len(categories.counts)
        fields["top_values"] = [
            {"value": value, "count": count, "share": count / categories.total}
            for value, count in islice(categories.counts.items(), _TOP_VALUES)
        ]
    return fields


def _fields(statistics: FeatureStatistics | Lengths) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Histogram):
            return value._asdict()
        if isinstance(value, tuple):
            return list(map(plain, value))
        return _fields(value) if isinstance(value, Lengths) else value

    left_out = ("name", "element_mean", "element_variance")
    return {key: plain(value) for key, value in vars(statistics).items() if key not in left_out}


def _dead_letters(dataset: Dataset, problems: list[str]) -> list[DeadLetterGroup]:
    files = dataset.dead_letter_files()
    counts: Counter[str] = Counter()
    for file in files:
        counts.update(file.reasons)
    kept = dataset.kept(files)
    groups = []
    for reason, count in counts.most_common():
        try:
            example = _dead_letter_example(dataset, kept, reason)
        except (DamagedFile, FileNotFoundError) as error:
            example = None
            problems.append(str(error))
        groups.append(DeadLetterGroup(reason, count, example))
    return groups


def _dead_letter_example(
    dataset: Dataset, files: list[DeadLetterFile], reason: str
) -> DeadLetterExample | None:
    letters = (
        each for file in reversed(files) if reason in file.reasons for each in dataset.dead_letters(file)
    )
    letter = next((each for each in letters if each.reason == reason), None)
    return DeadLetterExample(letter.partition, letter.offset, letter.detail) if letter else None


def _sample_rows(dataset: Dataset, shards: list[Shard]) -> list[dict[str, Any]]:
    """Return a few rows of the newest shards, as plain values."""
    rows: list[dict[str, Any]] = []
    newest_first = sorted(shards, key=lambda each: (each.features_version, each.max_timestamp_ms or 0))[::-1]
    for shard in newest_first[:_SAMPLE_ROWS]:
        if len(rows) < _SAMPLE_ROWS:
            reader = DatasetReader(dataset, dataset.features.names)
            with closing(reader.read(shard)) as batches:
                batch = next(batches)
            rows += _batch_rows(gather([(batch, np.arange(len(batch))[: _SAMPLE_ROWS - len(rows)])]))
    return rows


def _batch_rows(batch: Batch) -> list[dict[str, Any]]:
    columns = {
        feature.name: plain_values(batch, feature) for feature in batch.features if not feature.is_mask
    }
    return [{name: values[row] for name, values in columns.items()} for row in range(len(batch))]
