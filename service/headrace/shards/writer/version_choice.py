"""Decides whether a proposed schema has a features version, extends the newest, or starts afresh."""

import hashlib
import json
import uuid
from dataclasses import replace
from datetime import UTC
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import UNSET

from headrace.config import JoinConfig, OutputConfig, TopicConfig
from headrace.errors import ConfigError
from headrace.features.evolve import check_unchanged, extend, only_adds, same_features
from headrace.features.feature import Feature, FeatureSet, ReaderSchema
from headrace.features.select import is_from_steps
from headrace.shards.log.document import FORMAT, NEWEST_FORMAT
from headrace.shards.log.versions import FeaturesFile, History, Start, StoredSchema, StoredSplits
from headrace.sink import StartOffsets

_READING_KEYS = {
    "format",
    "framing",
    "subject",
    "message_type",
    "apicurio",
    "evolve",
    "envelope",
    "avro_encoding",
    "features",
    "time",
    "where",
    "sample",
}
_JOINING_KEYS = {"rows", "labels", "lookups", "features", "time", "where", "sample"}
_MAX_PARQUET_ARRAYS = 49  # pyarrow allows a schema 100 levels, and a list takes two.
_FIXED_KEYS = {
    "splits": "splits",
    "folders": "folders",
    "shard_format": "output.format",
    "compression": "output.compression",
}


class VersionChoice:
    """For one reading of the dataset's history. It writes nothing."""

    def __init__(self, history: History, configured: FeaturesFile, location: str) -> None:
        """`configured` is the `first_version` that the writer's settings would give."""
        self._history, self._configured, self._location = history, configured, location
        self._evolves = configured.evolves

    def choose(self, proposed: ReaderSchema | None, start_offsets: StartOffsets) -> FeaturesFile:
        """An existing version that serves, or else the one to create."""
        newest = self._history.newest
        if newest is None or self.supersedes(newest, proposed):
            return _with_reader(self._fresh_version(newest, start_offsets), proposed)
        self._check_fixed_settings(newest)
        if proposed is None:
            return newest
        if newest.reader and newest.reader.envelope != proposed.envelope:
            raise ConfigError(
                f"envelope is {newest.reader.envelope} in {self._location} and cannot become "
                f"{proposed.envelope}. Restore the setting, or write to a new output.path"
            )
        if change := _column_type_change(newest, proposed, self._evolves):
            raise ConfigError(f"{change}. Restore the schema and settings, or write to a new output.path")
        return self._matching_version(newest, proposed) or self._next_version(newest, proposed)

    def _next_version(self, newest: FeaturesFile, proposed: ReaderSchema) -> FeaturesFile:
        format = max(newest.format, self._configured.format)
        if (current := newest.reader) is not None:
            features = extend(
                current.features, proposed.features, evolves=self._evolves, excluded=proposed.excluded
            )
            self._check_returning(current.features, features)
            is_parquet = newest.shard_format == "parquet"
            proposed = replace(
                proposed, features=_typed_as(current.features, features) if is_parquet else features
            )
            is_evolved = self._evolves and (current.value, current.key) != (proposed.value, proposed.key)
            if is_evolved or not only_adds(current.features, features):
                format = NEWEST_FORMAT
        number, settings = self._history.next_number, self._configured.settings
        version = msgspec.structs.replace(newest, format=format, number=number, settings=settings)
        return _with_reader(version, proposed)

    def _check_returning(self, current: FeatureSet, proposed: FeatureSet) -> None:
        """A feature that was excluded may come back as it was, since some shards still hold its values."""
        versions = [each.reader.features for each in self._history.versions if each.reader]
        for new in (each for each in proposed if each.name not in current):
            held = [index for index, features in enumerate(versions) if new.name in features]
            if not held:
                continue
            last = versions[held[-1]]
            check_unchanged(last[new.name], last, proposed, self._evolves)
            beside = (each.name for each in proposed if each.levels[: len(new.levels)] == new.levels)
            if new.levels and not any(all(name in each for each in versions[held[0] :]) for name in beside):
                raise ConfigError(
                    f"the array {new.levels[-1].name!r} was excluded, and cannot come back, since the shards "
                    "without it could not be aligned. Keep it excluded, or write to a new output.path"
                )

    def supersedes(self, newest: FeaturesFile, proposed: ReaderSchema | None) -> bool:
        if not self._history.is_new:
            return False
        keys = ("settings", *_FIXED_KEYS)
        if any(getattr(newest, key) != getattr(self._configured, key) for key in keys):
            return True
        if newest.start.setting != self._configured.start.setting:
            return True
        if proposed is None or proposed.inferred or self._evolves or newest.reader is None:
            return False
        ours, theirs = proposed.features, newest.reader.features
        has_other_units = newest.logical_types is not UNSET and ours.time_units != theirs.time_units
        is_retyped = has_other_units or _column_type_change(newest, proposed, self._evolves) is not None
        return is_retyped or not same_features(theirs, ours)

    def _fresh_version(self, newest: FeaturesFile | None, start_offsets: StartOffsets) -> FeaturesFile:
        number, setting = self._history.next_number, self._configured.start.setting
        if newest is not None and newest.start.setting == setting:
            start = newest.start
        else:
            start = Start(setting, number, {} if setting == "earliest" else dict(start_offsets()))
        dataset_id = (newest or self._configured).dataset_id
        return msgspec.structs.replace(
            self._configured, number=number, base=number, dataset_id=dataset_id, start=start
        )

    def _matching_version(self, newest: FeaturesFile, proposed: ReaderSchema) -> FeaturesFile | None:
        settings = self._configured.settings
        if self._lost_race(proposed, newest) and newest.settings == settings:
            return newest
        readers = {each.number: each.reader for each in self._history.versions if each.reader}
        alike = [
            version
            for version in reversed(self._history.versions)
            if version.reader and same_features(version.reader.features, proposed.features)
        ]
        if self._evolves:  # Each extension builds on the newest version, so no replica may take an older one.
            alike = [each for each in alike if each is newest]
        if newest in alike:  # An edited schema gets a version, so that the dataset holds the text in use.
            steps = self._configured.steps
            same = (each for each in alike if _texts(readers[each.number]) == _texts(proposed))
            return next((each for each in same if each.steps == steps == newest.steps), None)
        # A replica that an update has not reached writes on under its old version. But a change to what is
        # excluded is meant, unless it is just that replica's old settings in a dataset that has only grown.
        names = [set(reader.features.names) for reader in readers.values()]
        if not names or not names[-1].issuperset(proposed.features.names):
            return None
        has_only_grown = all(older <= newer for older, newer in pairwise(names))
        old = (
            each
            for each in alike
            if each.steps == self._configured.steps
            and (not proposed.excluded or (has_only_grown and each.settings == settings))
        )
        return next(old, None)

    def reader_in_force(self, version: FeaturesFile, proposed: ReaderSchema | None) -> ReaderSchema | None:
        """The proposal holds wherever it gives the same Examples, since its features match its own text."""
        if proposed is None or version.reader is None:
            return proposed
        if self._lost_race(proposed, version):
            return version.reader
        stored = version.reader.features
        if version.shard_format == "parquet":
            return replace(proposed, features=_typed_as(stored, proposed.features))
        return replace(proposed, features=proposed.features.with_time_units(stored.logical_types))

    def _lost_race(self, proposed: ReaderSchema, version: FeaturesFile) -> bool:
        """Whether another replica inferred a different schema first. Under `evolve`, that is a Conflict."""
        if self._evolves or (stored := version.reader) is None:
            return False
        parts = ((proposed.value, stored.value), (proposed.key, stored.key))
        return any(ours and theirs and ours.inferred and ours.text != theirs.text for ours, theirs in parts)

    def _check_fixed_settings(self, newest: FeaturesFile) -> None:
        """A change would leak records between splits, or break readers that glob the dataset."""
        if newest.is_join != self._configured.is_join:
            holder = "a join" if newest.is_join else "a topic"
            raise ConfigError(f"{self._location} holds {holder}. Give the join another name")
        for key in ("rows", "labels", "time") if newest.is_join else ():
            if (was := newest.settings.get(key)) != self._configured.settings.get(key):
                raise ConfigError(
                    f"{key} is {json.dumps(was)} in {self._location}, and rows that are joined already would "
                    "not change with it. Restore the setting, or give the join a new name"
                )
        for name, key in _FIXED_KEYS.items():
            old, new = (
                msgspec.json.encode(getattr(each, name)).decode() for each in (newest, self._configured)
            )
            if getattr(newest, name) != getattr(self._configured, name):
                raise ConfigError(
                    f"{key} is {old} in {self._location} and cannot become {new}. "
                    "Restore the setting, or write to a new output.path"
                )


def first_version(name: str, config: TopicConfig | JoinConfig, output: OutputConfig) -> FeaturesFile:
    start, is_parquet = "earliest", output.format == "parquet"
    if isinstance(config, JoinConfig):
        settings = config.model_dump(mode="json", include=_JOINING_KEYS, exclude_defaults=True, by_alias=True)
    else:
        settings = _topic_settings(config)
        start = config.start if isinstance(config.start, str) else config.start.astimezone(UTC).isoformat()
    is_plain = isinstance(config, TopicConfig) and config.envelope == "none" and not config.has_steps
    return FeaturesFile(
        format=FORMAT if is_plain and not is_parquet else NEWEST_FORMAT,
        file_format=output.format if is_parquet else UNSET,
        number=0,
        base=0,
        dataset_id=uuid.uuid4().hex,
        topic=name,
        compression=output.compression,
        folders=config.folders,
        splits=StoredSplits(config.splits.by, config.splits.fractions) if config.splits else None,
        start=Start(start, 0, {}),
        settings=settings,
    )


def _topic_settings(config: TopicConfig) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(
        config.model_dump_json(include=_READING_KEYS, exclude_defaults=True)
    )
    if config.key:
        key = config.key.model_dump(mode="json", exclude={"schema_paths"}, exclude_defaults=True)
        settings["key"] = key | {"schema": bool(config.key.schema_paths)}
    return settings | {"schema": _schema_setting(config)}


def _schema_setting(config: TopicConfig) -> bool | str:
    """Under `evolve` the features do not show whether `schema` was edited, so a digest of its files does."""
    if not config.evolve or not config.schema_paths:
        return bool(config.schema_paths)
    return hashlib.sha256("".join(config.schema_digests()).encode()).hexdigest()


def _with_reader(version: FeaturesFile, reader: ReaderSchema | None) -> FeaturesFile:
    if reader is None:
        return version
    schema = StoredSchema(reader.format, reader.text, reader.inferred)
    types = reader.time_units | FeatureSet(filter(is_from_steps, reader.features)).logical_types
    if version.shard_format == "parquet":
        _check_parquet_can_hold(reader.features)
    if version.shard_format == "parquet" or version.is_join:
        types |= reader.features.logical_types
    return msgspec.structs.replace(
        version,
        schema=schema,
        key_schema=StoredSchema(**vars(reader.key)) if reader.key else UNSET,
        features=reader.features.to_json(),
        logical_types=UNSET if version.format == FORMAT else types,
    )


def _check_parquet_can_hold(features: FeatureSet) -> None:
    if not features:
        raise ConfigError(
            "the schema gives no feature, and Parquet needs a column. Add one, such as with "
            "`features: {metadata: [timestamp]}`"
        )
    for feature in features:
        if len(feature.levels) > _MAX_PARQUET_ARRAYS:
            raise ConfigError(
                f"the feature {feature.name!r} is inside {len(feature.levels)} arrays, and Parquet's readers "
                f"allow {_MAX_PARQUET_ARRAYS}. Leave it out with features.exclude, or write TFRecord"
            )


def _column_type_change(newest: FeaturesFile, proposed: ReaderSchema, evolves: bool) -> str | None:
    """A glob of Parquet shards needs one type for each column, though Examples would be the same.

    So does an added feature, since nothing would convert the unit of a time.
    """
    is_fixed = newest.shard_format == "parquet" and not (proposed.inferred or evolves)
    for old in newest.reader.features if newest.reader else ():
        if (
            (is_fixed or is_from_steps(old) or (newest.is_join and old.time_unit))
            and old.name in proposed.features
            and (new := proposed.features[old.name]).logical_type != old.logical_type
        ):
            was, would_be = (each.logical_type or each.dtype for each in (old, new))
            return f"the feature {old.name!r} is {was} in the dataset and would become {would_be}"
    return None


def _typed_as(stored: FeatureSet, features: FeatureSet) -> FeatureSet:
    """A Parquet column keeps the type that it was first stored with."""

    def typed(feature: Feature) -> Feature:
        old = stored[feature.name]
        return feature.with_logical_type(old.logical_type or old.float_unit)

    return FeatureSet(typed(each) if each.name in stored else each for each in features)


def _texts(reader: ReaderSchema) -> tuple[str, str | None]:
    return reader.text, reader.key.text if reader.key else None
