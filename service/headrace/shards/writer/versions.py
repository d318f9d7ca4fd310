"""Decides which features file a writer works under, and creates it if there is none."""

import hashlib
import json
import logging
import threading
import uuid
from dataclasses import replace
from datetime import UTC
from itertools import pairwise

import msgspec
from msgspec import UNSET

from headrace.config import OutputConfig, TopicConfig
from headrace.errors import ConfigError, Conflict, HeadraceError
from headrace.features.evolve import check_unchanged, extend, only_adds, same_features
from headrace.features.feature import Feature, FeatureSet, LogicalType, ReaderSchema
from headrace.shards.log import paths
from headrace.shards.log.document import FORMAT, NEWEST_FORMAT, create_document
from headrace.shards.log.versions import (
    Begun,
    FeaturesFile,
    History,
    Start,
    StoredSchema,
    StoredSplits,
    TimeTypes,
)
from headrace.shards.stores.store import Store
from headrace.sink import StartOffsets
from headrace.text import printable

logger = logging.getLogger(__name__)

_READING_KEYS = {"format", "framing", "subject", "message_type", "apicurio", "evolve", "envelope", "features"}
_MAX_PARQUET_ARRAYS = 49  # pyarrow allows a schema 100 levels, and a list takes two.
_FIXED_KEYS = {
    "splits": "splits",
    "folders": "folders",
    "shard_format": "output.format",
    "compression": "output.compression",
}


class SchemaVersions:
    """Shared by the workers of all of a topic's partitions."""

    def __init__(self, store: Store, topic: str, config: TopicConfig, output: OutputConfig) -> None:
        self._store = store
        self._configured = _first_version(topic, config, output)
        self._evolves = config.evolve
        self._lock = threading.Lock()
        self._history = History.read(store)
        self._known_number = self._history.next_number
        """Proposals are known to take account of the versions below this one."""
        self._version: FeaturesFile | None = None

    @property
    def is_new(self) -> bool:
        return self._history.is_new

    @property
    def version(self) -> FeaturesFile:
        assert self._version is not None, "pin() comes first"
        return self._version

    @property
    def pinned(self) -> ReaderSchema | None:
        newest = self._history.newest
        if newest is None or newest.reader is None or self._supersedes(newest, None):
            return None
        if self.is_new and not (self._evolves or newest.reader.inferred):  # An edit may still change a unit.
            return replace(newest.reader, features=newest.reader.features.with_logical_types({}))
        return newest.reader

    @property
    def lacks_time_units(self) -> bool:
        """Whether its features may include times whose units were never recorded."""
        return not self.is_new and all(each.logical_types is UNSET for each in self._history.versions)

    def check(self, proposed: ReaderSchema | None) -> None:
        self._choose(proposed, dict)

    def pin(self, proposed: ReaderSchema | None, start_offsets: StartOffsets) -> ReaderSchema | None:
        with self._lock:
            self._reread()
            while True:
                self._check_not_overtaken()
                version = self._choose(proposed, start_offsets)
                path = paths.features_file(version.number)
                if version.number < self._history.next_number:
                    break
                is_ours = create_document(self._store, path, version, _scratch())
                self._known_number += is_ours
                self._reread()
            self._store.sync([path])
            self._version = version
            reader = self._reader_in_force(version, proposed)
            self._record_times(version, reader)
        if len(version.features) < len(self._history.versions[-1].features):
            logger.warning(
                "%s has newer features than this config gives; writing on at version %d",
                self._store.location,
                version.number,
            )
        elif proposed and proposed.excluded:
            logger.warning(
                "%s: these features are now left out, for readers too: %s",
                self._store.location,
                printable(", ".join(sorted(proposed.excluded))),
            )
        return reader

    def confirm(self) -> None:
        """Raise if another writer's settings have superseded ours. That can happen only while it is new."""
        with self._lock:
            if self.is_new:
                self._reread()

    def begin(self) -> None:
        """Fix the dataset's settings, just before its first non-empty entry. The first writer wins."""
        with self._lock:
            while self.is_new:
                self._reread()
                create_document(self._store, paths.BEGUN, Begun(base=self.version.base), _scratch())
                self._store.sync([paths.BEGUN])
                self._reread()

    def raise_format(self, format: int) -> None:
        """Add a version that releases which know only earlier formats refuse to open."""
        with self._lock:
            self._reread()
            while (newest := self._history.versions[-1]).format < format:
                raised = msgspec.structs.replace(newest, number=self._history.next_number, format=format)
                create_document(self._store, paths.features_file(raised.number), raised, _scratch())
                self._reread()
            self._store.sync([paths.features_file(newest.number)])

    def _check_not_overtaken(self) -> None:
        """A proposal that does not extend the newest version would drop what another replica has added."""
        is_overtaken = self._known_number < self._history.next_number
        self._known_number = self._history.next_number
        if is_overtaken and self._evolves:
            raise Conflict("another replica has changed the dataset's features")

    def _record_times(self, version: FeaturesFile, reader: ReaderSchema | None) -> None:
        if reader is None or version.logical_types is not UNSET:
            return
        if times := _time_units(reader.features):
            path = paths.time_types_file(version.number)
            create_document(self._store, path, TimeTypes(logical_types=times), _scratch())

    def _reread(self) -> None:
        history = History.read(self._store)
        if self._version is not None and _untyped(self._version) not in map(_untyped, history.versions):
            raise HeadraceError(
                f"{self._store.location} was deleted, or was started afresh by a writer with other settings. "
                "Give all replicas the same config, and start again"
            )
        self._history = history

    def _choose(self, proposed: ReaderSchema | None, start_offsets: StartOffsets) -> FeaturesFile:
        """An existing version that serves, or else the one to create."""
        newest = self._history.newest
        if newest is None or self._supersedes(newest, proposed):
            return _with_reader(self._fresh_version(newest, start_offsets), proposed)
        self._check_fixed_settings(newest)
        if proposed is None:
            return newest
        if newest.reader and newest.reader.envelope != proposed.envelope:
            raise ConfigError(
                f"envelope is {newest.reader.envelope} in {self._store.location} and cannot become "
                f"{proposed.envelope}. Restore the setting, or write to a new output.path"
            )
        if change := _column_type_change(newest, proposed, self._evolves):
            raise ConfigError(f"{change}. Restore the schema and settings, or write to a new output.path")
        return self._matching_version(newest, proposed) or self._next_version(newest, proposed)

    def _next_version(self, newest: FeaturesFile, proposed: ReaderSchema) -> FeaturesFile:
        format = newest.format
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

    def _supersedes(self, newest: FeaturesFile, proposed: ReaderSchema | None) -> bool:
        if not self.is_new:
            return False
        keys = ("settings", *_FIXED_KEYS)
        if any(getattr(newest, key) != getattr(self._configured, key) for key in keys):
            return True
        if newest.start.setting != self._configured.start.setting:
            return True
        if proposed is None or proposed.inferred or self._evolves or newest.reader is None:
            return False
        ours, theirs = proposed.features, newest.reader.features
        has_other_units = newest.logical_types is not UNSET and _time_units(ours) != _time_units(theirs)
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
        if newest in alike:  # An edited schema gets a version, so that the dataset holds the text in use.
            candidates = [newest] if self._evolves else alike
            return next(
                (each for each in candidates if _texts(readers[each.number]) == _texts(proposed)), None
            )
        # A replica that an update has not reached writes on under its old version. But a change to what is
        # excluded is meant, unless it is just that replica's old settings in a dataset that has only grown.
        names = [set(reader.features.names) for reader in readers.values()]
        if not names or not names[-1].issuperset(proposed.features.names):
            return None
        has_only_grown = all(older <= newer for older, newer in pairwise(names))
        old = (
            each for each in alike if not proposed.excluded or (has_only_grown and each.settings == settings)
        )
        return next(old, None)

    def _reader_in_force(self, version: FeaturesFile, proposed: ReaderSchema | None) -> ReaderSchema | None:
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
        for name, key in _FIXED_KEYS.items():
            old, new = (
                msgspec.json.encode(getattr(each, name)).decode() for each in (newest, self._configured)
            )
            if getattr(newest, name) != getattr(self._configured, name):
                raise ConfigError(
                    f"{key} is {old} in {self._store.location} and cannot become {new}. "
                    "Restore the setting, or write to a new output.path"
                )


def _first_version(topic: str, config: TopicConfig, output: OutputConfig) -> FeaturesFile:
    settings = json.loads(config.model_dump_json(include=_READING_KEYS, exclude_defaults=True))
    if config.key:
        key = config.key.model_dump(mode="json", exclude={"schema_paths"}, exclude_defaults=True)
        settings["key"] = key | {"schema": bool(config.key.schema_paths)}
    start = config.start if isinstance(config.start, str) else config.start.astimezone(UTC).isoformat()
    is_parquet = output.format == "parquet"
    return FeaturesFile(
        format=NEWEST_FORMAT if is_parquet or config.envelope != "none" else FORMAT,
        file_format=output.format if is_parquet else UNSET,
        number=0,
        base=0,
        dataset_id=uuid.uuid4().hex,
        topic=topic,
        compression=output.compression,
        folders=config.folders,
        splits=StoredSplits(config.splits.by, config.splits.fractions) if config.splits else None,
        start=Start(start, 0, {}),
        settings=settings | {"schema": _schema_setting(config)},
    )


def _schema_setting(config: TopicConfig) -> bool | str:
    """Under `evolve` the features do not show whether `schema` was edited, so a digest of its files does."""
    if not config.evolve or not config.schema_paths:
        return bool(config.schema_paths)
    return hashlib.sha256("".join(config.schema_digests()).encode()).hexdigest()


def _with_reader(version: FeaturesFile, reader: ReaderSchema | None) -> FeaturesFile:
    if reader is None:
        return version
    schema = StoredSchema(reader.format, reader.text, reader.inferred)
    types = _time_units(reader.features)
    if version.shard_format == "parquet":
        _check_depth(reader.features)
        types = reader.features.logical_types
    return msgspec.structs.replace(
        version,
        schema=schema,
        key_schema=StoredSchema(**vars(reader.key)) if reader.key else UNSET,
        features=reader.features.to_json(),
        logical_types=UNSET if version.format == FORMAT else types,
    )


def _check_depth(features: FeatureSet) -> None:
    for feature in features:
        if len(feature.levels) > _MAX_PARQUET_ARRAYS:
            raise ConfigError(
                f"the feature {feature.name!r} is inside {len(feature.levels)} arrays, and Parquet's readers "
                f"allow {_MAX_PARQUET_ARRAYS}. Leave it out with features.exclude, or write TFRecord"
            )


def _untyped(version: FeaturesFile) -> FeaturesFile:
    """A version is the same one before and after its TimeTypes appear."""
    return msgspec.structs.replace(version, logical_types=UNSET)


def _column_type_change(newest: FeaturesFile, proposed: ReaderSchema, evolves: bool) -> str | None:
    """A glob of Parquet shards needs one type for each column, though Examples would be the same."""
    if newest.shard_format != "parquet" or newest.reader is None or proposed.inferred or evolves:
        return None
    for old in newest.reader.features:
        if (
            old.name in proposed.features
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


def _time_units(features: FeatureSet) -> dict[str, LogicalType]:
    return {each.source: each.time_unit for each in features if each.time_unit}


def _texts(reader: ReaderSchema) -> tuple[str, str | None]:
    return reader.text, reader.key.text if reader.key else None


def _scratch() -> str:
    """Publishing any entry of partition 0 deletes what a crash leaves here."""
    return paths.new_staged(0, 0)
