"""The features files: what a dataset has pinned, version by version."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import msgspec
from msgspec import UNSET, UnsetType

from headrace.config import Compression, FileFormat, SplitsConfig
from headrace.errors import DamagedFile
from headrace.features.feature import FeatureSet, LogicalType, ReaderSchema, SchemaText
from headrace.shards.log import paths
from headrace.shards.log.document import Document, read_document
from headrace.shards.stores.store import Store


class StoredSchema(msgspec.Struct, frozen=True):
    format: str
    text: str
    inferred: bool


class StoredSplits(msgspec.Struct, frozen=True):
    by: str
    fractions: dict[str, float]


class Start(msgspec.Struct, frozen=True):
    setting: str
    version: int
    """The features file in which the setting was turned into offsets."""
    offsets: dict[int, int]
    """A partition that is not here starts at its earliest offset."""


class FeaturesFile(Document, frozen=True, kw_only=True, dict=True):
    number: int
    base: int
    """The version that this one extends, at whatever remove. One that supersedes the rest is its own base."""
    dataset_id: str
    topic: str
    compression: Compression
    folders: str
    splits: StoredSplits | None
    start: Start
    settings: dict[str, Any]
    """The topic's keys that decide how messages are read, to tell when one has changed."""
    schema: StoredSchema | None = None
    """None while the schema is waiting for the topic's first good message."""
    features: list[dict[str, Any]] = []  # noqa: RUF012 - msgspec copies an empty default.
    key_schema: StoredSchema | UnsetType = UNSET
    """Left out unless the keys have a schema."""
    file_format: FileFormat | UnsetType = UNSET
    """Left out for TFRecord."""
    logical_types: dict[str, LogicalType] | UnsetType = UNSET
    """By source. Format 1 has none, and `History` reads its TimeTypes into this."""

    @property
    def shard_format(self) -> FileFormat:
        return self.file_format or "tfrecord"

    @cached_property
    def reader(self) -> ReaderSchema | None:
        if self.schema is None:
            return None
        try:
            features = FeatureSet.from_json(self.features).with_logical_types(self.logical_types or {})
        except (KeyError, TypeError, ValueError):
            raise DamagedFile(f"{paths.features_file(self.number)} is damaged: bad `features`") from None
        key = SchemaText(*msgspec.structs.astuple(self.key_schema)) if self.key_schema else None
        schema, envelope = self.schema, self.settings.get("envelope", "none")
        units = {source: each for source, each in (self.logical_types or {}).items() if each.is_time}
        return ReaderSchema(
            schema.format, schema.text, schema.inferred, features, envelope, key, known_units=units
        )

    @property
    def evolves(self) -> bool:
        """A join always follows the features of its inputs."""
        return bool(self.settings.get("evolve") or self.is_join)

    @property
    def is_join(self) -> bool:
        return "rows" in self.settings

    @property
    def inputs(self) -> list[str]:
        """The names of the datasets that a join reads."""
        others = (name for key in ("labels", "lookups") for name in self.settings.get(key, ()))
        return [self.settings["rows"], *others] if self.is_join else []

    @property
    def steps(self) -> dict[str, Any]:
        """The settings that change a row's values or time, or which rows there are, and not its features."""
        features = self.settings.get("features", {})
        fits = {name: each["fit"] for name, each in features.get("overrides", {}).items() if "fit" in each}
        steps = {key: self.settings.get(key) for key in ("time", "where", "sample", "lookups")}
        return {
            key: each for key, each in (steps | {"add": features.get("add"), "fit": fits}).items() if each
        }

    @property
    def splits_config(self) -> SplitsConfig | None:
        return SplitsConfig(by=self.splits.by, fractions=self.splits.fractions) if self.splits else None


class TimeTypes(Document, frozen=True, kw_only=True):
    """Beside a TFRecord dataset's features file, since an Avro schema's stored text does not mark times."""

    logical_types: dict[str, LogicalType]


class Begun(Document, frozen=True, kw_only=True):
    """Created just before the first non-empty entry. It decides in one step whose settings hold."""

    base: int


@dataclass(frozen=True)
class History:
    versions: list[FeaturesFile]
    """Those in force, oldest first."""
    is_new: bool
    files: dict[int, FeaturesFile]
    """By number, superseded ones too."""

    @property
    def newest(self) -> FeaturesFile | None:
        return self.versions[-1] if self.versions else None

    @property
    def next_number(self) -> int:
        return max(self.files, default=-1) + 1

    @classmethod
    def read(cls, store: Store, earlier: Self | None = None) -> Self:
        """Features files never change, so those of an `earlier` read of the store are not fetched again."""
        try:
            base = read_document(store, paths.BEGUN, Begun).base
        except FileNotFoundError:
            base = None
        listed = set(store.files(paths.FEATURES))
        numbers = paths.json_numbers(listed)
        known = earlier._still_stored(store, listed) if earlier else {}
        files = [known.get(number) or _read_version(store, number, listed) for number in numbers]
        versions = [file for file in files if file.base == (files[-1].base if base is None else base)]
        if base is not None and not versions:
            raise DamagedFile(f"{store.location}/{paths.features_file(base)} is missing")
        return cls(versions, is_new=base is None, files=dict(zip(numbers, files, strict=True)))

    def _still_stored(self, store: Store, listed: set[str]) -> dict[int, FeaturesFile]:
        """The last file shows whether the dataset has been replaced. TimeTypes may come after their file."""
        last = self.next_number - 1
        if paths.features_file(last) not in listed or _read_version(store, last, listed) != self.files[last]:
            return {}
        return {
            number: file
            for number, file in self.files.items()
            if file.logical_types is not UNSET or paths.time_types_file(number) not in listed
        }


def _read_version(store: Store, number: int, listed: set[str]) -> FeaturesFile:
    version = read_document(store, paths.features_file(number), FeaturesFile)
    if (path := paths.time_types_file(number)) not in listed:
        return version
    return msgspec.structs.replace(version, logical_types=read_document(store, path, TimeTypes).logical_types)
