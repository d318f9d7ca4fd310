"""Decides which features file a writer works under, and creates it if there is none."""

import json
import logging
import threading
import uuid
from dataclasses import replace
from datetime import UTC

import msgspec
from msgspec import UNSET

from headrace.config import OutputConfig, TopicConfig
from headrace.errors import ConfigError, HeadraceError
from headrace.features.evolve import extend, same_features
from headrace.features.feature import FeatureSet, ReaderSchema
from headrace.shards.log import paths
from headrace.shards.log.document import FORMAT, PARQUET_FORMAT, create_document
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

logger = logging.getLogger(__name__)

_READING_KEYS = {"format", "framing", "subject", "message_type", "apicurio", "features"}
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
        self._lock = threading.Lock()
        self._history = History.read(store)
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
        return None if newest is None or self._supersedes(newest, None) else newest.reader

    def check(self, proposed: ReaderSchema | None) -> None:
        self._choose(proposed, dict)

    def pin(self, proposed: ReaderSchema | None, start_offsets: StartOffsets) -> ReaderSchema | None:
        with self._lock:
            while True:
                self._reread()
                version = self._choose(proposed, start_offsets)
                path = paths.features_file(version.number)
                if version.number < self._history.next_number:
                    break
                create_document(self._store, path, version, _scratch())  # Won or lost, read what is there.
            self._store.sync([path])
            self._version = version
            reader = _reader_in_force(version, proposed)
            self._record_times(version, reader)
        if len(version.features) < len(self._history.versions[-1].features):
            logger.warning(
                "%s has newer features than this config gives; writing on at version %d",
                self._store.location,
                version.number,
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

    def _record_times(self, version: FeaturesFile, reader: ReaderSchema | None) -> None:
        if reader is None or version.logical_types is not UNSET:
            return
        if times := {source: each for source, each in reader.features.logical_types.items() if each.is_time}:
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
        if change := _column_type_change(newest, proposed):
            raise ConfigError(f"{change}. Restore the schema and settings, or write to a new output.path")
        if matching := self._matching_version(newest, proposed):
            return matching
        if newest.reader is not None:
            proposed = replace(proposed, features=extend(newest.reader.features, proposed.features))
        number, settings = self._history.next_number, self._configured.settings
        return _with_reader(msgspec.structs.replace(newest, number=number, settings=settings), proposed)

    def _supersedes(self, newest: FeaturesFile, proposed: ReaderSchema | None) -> bool:
        if not self.is_new:
            return False
        keys = ("settings", *_FIXED_KEYS)
        if any(getattr(newest, key) != getattr(self._configured, key) for key in keys):
            return True
        if newest.start.setting != self._configured.start.setting:
            return True
        if proposed is None or proposed.inferred or newest.reader is None:
            return False
        is_retyped = _column_type_change(newest, proposed) is not None
        return is_retyped or not same_features(newest.reader.features, proposed.features)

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
        if _lost_race(proposed, newest) and newest.settings == self._configured.settings:
            return newest
        alike = [
            version
            for version in reversed(self._history.versions)
            if version.reader and same_features(version.reader.features, proposed.features)
        ]
        exact = [version for version in alike if version.schema and version.schema.text == proposed.text]
        # An edited schema with the newest features gets a version, so that the dataset holds the text in use.
        return next(iter(exact if newest in alike else alike), None)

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
    start = config.start if isinstance(config.start, str) else config.start.astimezone(UTC).isoformat()
    is_parquet = output.format == "parquet"
    return FeaturesFile(
        format=PARQUET_FORMAT if is_parquet else FORMAT,
        file_format=output.format if is_parquet else UNSET,
        number=0,
        base=0,
        dataset_id=uuid.uuid4().hex,
        topic=topic,
        compression=output.compression,
        folders=config.folders,
        splits=StoredSplits(config.splits.by, config.splits.fractions) if config.splits else None,
        start=Start(start, 0, {}),
        settings=settings | {"schema": bool(config.schema_paths)},
    )


def _with_reader(version: FeaturesFile, reader: ReaderSchema | None) -> FeaturesFile:
    if reader is None:
        return version
    schema = StoredSchema(reader.format, reader.text, reader.inferred)
    if version.shard_format == "parquet":
        _check_depth(reader.features)
    features, types = reader.features.to_json(), reader.features.logical_types
    return msgspec.structs.replace(
        version,
        schema=schema,
        features=features,
        logical_types=types if version.shard_format == "parquet" else UNSET,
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


def _column_type_change(newest: FeaturesFile, proposed: ReaderSchema) -> str | None:
    """A glob of Parquet shards needs one type for each column, though Examples would be the same."""
    if newest.shard_format != "parquet" or newest.reader is None or proposed.inferred:
        return None
    for old in newest.reader.features:
        if (
            old.name in proposed.features
            and (new := proposed.features[old.name]).logical_type != old.logical_type
        ):
            was, would_be = (each.logical_type or each.dtype for each in (old, new))
            return f"the feature {old.name!r} is {was} in the dataset and would become {would_be}"
    return None


def _reader_in_force(version: FeaturesFile, proposed: ReaderSchema | None) -> ReaderSchema | None:
    """The proposal holds wherever it gives the same Examples, since its features match its own text."""
    if proposed is None or version.reader is None:
        return proposed
    if _lost_race(proposed, version):
        return version.reader
    if version.shard_format != "parquet":
        return proposed
    stored = version.reader.features
    typed = (each.with_logical_type(stored[each.name].logical_type) for each in proposed.features)
    return replace(proposed, features=FeatureSet(typed))


def _lost_race(proposed: ReaderSchema, version: FeaturesFile) -> bool:
    """Whether another replica inferred a different schema first."""
    return proposed.inferred and version.schema is not None and version.schema.text != proposed.text


def _scratch() -> str:
    """Publishing any entry of partition 0 deletes what a crash leaves here."""
    return paths.new_staged(0, 0)
