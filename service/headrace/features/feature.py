"""What a feature is, and the ordered set of them that a schema gives."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

from headrace.errors import ConfigError, SchemaError
from headrace.text import did_you_mean


class DType(StrEnum):
    BOOL = "bool"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    BYTES = "bytes"


WHOLE_NUMBERS = (DType.BOOL, DType.INT32, DType.INT64)


class LogicalType(StrEnum):
    """What bytes or whole numbers stand for. Times have Avro's names."""

    TEXT = "text"
    BOOLEAN = "boolean"
    DATE = "date"
    TIME_MILLIS = "time-millis"
    TIME_MICROS = "time-micros"
    TIMESTAMP_SECONDS = "timestamp-seconds"
    TIMESTAMP_MILLIS = "timestamp-millis"
    TIMESTAMP_MICROS = "timestamp-micros"
    TIMESTAMP_NANOS = "timestamp-nanos"
    LOCAL_TIMESTAMP_MILLIS = "local-timestamp-millis"
    LOCAL_TIMESTAMP_MICROS = "local-timestamp-micros"
    LOCAL_TIMESTAMP_NANOS = "local-timestamp-nanos"

    @property
    def is_time(self) -> bool:
        return self not in (LogicalType.TEXT, LogicalType.BOOLEAN)


@dataclass(frozen=True)
class Level:
    """An array. Every feature inside it has one value, or one inner array, for each of its items."""

    name: str
    source: str
    """The name that the schema gives it, before any override."""
    mask: str | None = None
    """The nearest mask around the array, within the level above."""
    size: int | None = None
    """The length that a `shape` override holds it to. A null array is then padded to that length."""

    @property
    def lengths_name(self) -> str:
        return f"{self.name}-lengths"


class MapKey(NamedTuple):
    feature: str
    """The source of the map's keys."""
    key: bytes
    """As a Batch holds it: text, or an int64."""


class Lookup(NamedTuple):
    """Where a feature comes from that the override `keys` gives."""

    origin: str
    """The source of the schema's feature. A key's mask has the map's keys, unless values can be null."""
    keys: tuple[MapKey, ...] = ()
    maps: tuple[tuple[str, str], ...] = ()
    """(name of the override, key) for each that gave it."""
    aliases: tuple[str, ...] = ()
    """Names that stand for it and its like under every other key, as `flags` and `flags.value` do."""


@dataclass(frozen=True)
class Feature:
    name: str
    source: str
    """The name that the schema gives it, before any override."""
    dtype: DType
    levels: tuple[Level, ...] = ()
    """The arrays around it, outermost first."""
    mask: str | None = None
    """The nearest mask around it, within its own level. Where that is false, the value is null."""
    nullable: bool = False
    """Whether that mask is its own, and not a surrounding record's."""
    is_mask: bool = False
    exact: bool = field(default=False, compare=False)
    """A float64 that stays one whatever `doubles` says, as a decimal does."""
    fill: int | float | str | None = None
    """What a null becomes in place of zero. Non-finite floats are spelt as text, and bytes as UTF-8."""
    default: Any = field(default=None, compare=False)
    """For a feature added to a dataset, what one row of an older shard holds wherever the masks around it are
    true. Arrays are nested lists, bytes are Latin-1 text, and non-finite floats are spelt as text."""
    default_depth: int = field(default=0, compare=False)
    """How many of its arrays the dataset had before it. The default is for each item of the innermost."""
    logical_type: LogicalType | None = field(default=None, compare=False)
    """Only Arrow and Parquet show it. It is no part of `to_json`, whose keys the first release fixed."""
    float_unit: LogicalType | None = field(default=None, compare=False)
    """The unit of a time that an override has made a float."""
    opt_in: bool = field(default=False, compare=False)
    """The first release did not give it, so a dataset has it only if asked. It is not stored."""
    unsigned: bool = field(default=False, compare=False)
    """A uint64, whose upper half is stored as negative. It is not stored."""
    hidden: bool = field(default=False, compare=False)
    """The settings leave it out, and it is decoded only for a row step. No dataset has such a feature."""
    lookup: Lookup | None = field(default=None, compare=False)
    """It is not stored."""

    def with_logical_type(self, logical_type: LogicalType | None) -> Self:
        """A number that an override has made a float stands for nothing else."""
        fits = self.dtype == DType.BYTES if logical_type == LogicalType.TEXT else self.dtype in WHOLE_NUMBERS
        is_float_time = logical_type and logical_type.is_time and self.dtype in (DType.FLOAT32, DType.FLOAT64)
        return replace(
            self,
            logical_type=logical_type if fits else None,
            float_unit=logical_type if is_float_time else None,
        )

    @property
    def time_unit(self) -> LogicalType | None:
        return self.logical_type if self.logical_type and self.logical_type.is_time else self.float_unit

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of one row's value, or None if it is ragged."""
        sizes = tuple(level.size for level in self.levels if level.size is not None)
        return sizes if len(sizes) == len(self.levels) else None

    @property
    def row_mask(self) -> str | None:
        """The mask that says whether a row has the feature at all."""
        return self.levels[0].mask if self.levels else self.mask

    @property
    def omitted_when_null(self) -> bool:
        """In an Example such a feature's absence is its mask."""
        return self.nullable and not self.levels and self.fill is None

    @property
    def type_text(self) -> str:
        sizes = ", ".join(str(level.size or "*") for level in self.levels)
        return self.dtype + (f"[{sizes}]" if sizes else "") + (" or null" if self.nullable else "")


_NOT_STORED = dict.fromkeys(("logical_type", "float_unit", "opt_in", "unsigned", "hidden", "lookup"))


class FeatureSet:
    """Features in schema order. A mask comes before the features that it covers."""

    def __init__(self, features: Iterable[Feature]) -> None:
        self._features = tuple(features)
        self._refuse_shared_names()
        self._indexes = {feature.name: index for index, feature in enumerate(self)}
        self._hash = hash(self._features)

    def __iter__(self) -> Iterator[Feature]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __contains__(self, name: object) -> bool:
        return name in self._indexes

    def __getitem__(self, name: str) -> Feature:
        return self._features[self.index(name)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FeatureSet) and self._features == other._features

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._features,)  # Hashes of text differ between processes.

    @property
    def names(self) -> list[str]:
        return list(self._indexes)

    def index(self, name: str) -> int:
        if name not in self._indexes:
            raise ConfigError(f"there is no feature {name!r}{did_you_mean(name, self._indexes)}")
        return self._indexes[name]

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """Every array, each after the one that holds it."""
        return tuple(dict.fromkeys(level for feature in self for level in feature.levels))

    @cached_property
    def implied_masks(self) -> frozenset[str]:
        """The masks that an Example does not store, because their value's absence says the same."""
        return frozenset(feature.mask for feature in self if feature.mask and feature.omitted_when_null)

    def masks_around(self, feature: Feature) -> set[str]:
        """Every mask that can make this feature null or empty, at any level."""
        masks = set()
        for name in (feature.mask, *(level.mask for level in feature.levels)):
            while name is not None:
                masks.add(name)
                name = self[name].mask
        return masks

    def subset(self, names: Iterable[str]) -> "FeatureSet":
        """The named features and the masks around them."""
        kept = {each for name in names for each in (name, *self.masks_around(self[name]))}
        return FeatureSet(feature for feature in self if feature.name in kept)

    @property
    def logical_types(self) -> dict[str, LogicalType]:
        """By source, for the features that have one."""
        return {each.source: kind for each in self if (kind := each.logical_type or each.float_unit)}

    @property
    def time_units(self) -> dict[str, LogicalType]:
        return {feature.source: feature.time_unit for feature in self if feature.time_unit}

    def with_logical_types(self, by_source: Mapping[str, LogicalType]) -> "FeatureSet":
        return FeatureSet(feature.with_logical_type(by_source.get(feature.source)) for feature in self)

    def with_time_units(self, by_source: Mapping[str, LogicalType]) -> "FeatureSet":
        """Of these types, take those that are times."""
        units = {source: each for source, each in by_source.items() if each.is_time}
        return FeatureSet(
            each.with_logical_type(units[each.source]) if each.source in units else each for each in self
        )

    def to_json(self) -> list[dict[str, Any]]:
        return [_without_blanks(asdict(feature) | _NOT_STORED) for feature in self]

    @classmethod
    def from_json(cls, stored: list[dict[str, Any]]) -> Self:
        def read(fields: dict[str, Any]) -> Feature:
            levels = tuple(Level(**level) for level in fields.get("levels", ()))
            return replace(Feature(**fields), dtype=DType(fields["dtype"]), levels=levels)

        return cls(map(read, stored))

    def _refuse_shared_names(self) -> None:
        inner = dict.fromkeys(level for feature in self for level in feature.levels[1:])
        claims = [(feature.name, repr(feature.source)) for feature in self]
        claims += [(level.lengths_name, f"the lengths of {level.source!r}") for level in inner]
        owners: dict[str, str] = {}
        for name, owner in claims:
            if name in owners:
                raise SchemaError(f"{owners[name]} and {owner} would both be the feature {name!r}")
            owners[name] = owner


def _without_blanks(fields: dict[str, Any]) -> dict[str, Any]:
    always = ("fill", "default")  # Where zero and false are values.
    return {key: value for key, value in fields.items() if value or (key in always and value is not None)}


@dataclass(frozen=True)
class SchemaText:
    """The schema of a topic's values or keys. ReaderSchema describes the fields."""

    format: str
    text: str
    inferred: bool


JOIN_FORMAT = "join"
"""In place of a schema's format, for a dataset that a join writes."""

TEXT_KEY = SchemaText("string", "", inferred=False)


@dataclass(frozen=True)
class ReaderSchema:
    """What a dataset pins."""

    format: str
    text: str
    """The schema with all that it refers to, in a form that its format chooses."""
    inferred: bool
    """Taken from the registry or a message, not from the config. Enums then give the writer's symbol."""
    features: FeatureSet
    envelope: str = "none"
    key: SchemaText | None = None
    excluded: frozenset[str] = field(default=frozenset(), compare=False)
    """In a proposal, the dataset's features that the settings now leave out. It is not stored."""
    known_units: Mapping[str, LogicalType] = field(default_factory=dict, compare=False)
    """By source, also for times that are left out, since they may be included later."""

    @property
    def time_units(self) -> dict[str, LogicalType]:
        return {**self.known_units, **self.features.time_units}

    @property
    def value(self) -> SchemaText:
        return SchemaText(self.format, self.text, self.inferred)
