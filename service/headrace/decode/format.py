"""What a format (Avro, Protobuf, JSON, Examples) gives the topic decoder."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from headrace.config import Limits
from headrace.errors import ConfigError, Fault, OtherType, Reason, SchemaError
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, Feature, FeatureSet, LogicalType
from headrace.kernels.jit import Ints
from headrace.kernels.objects import lengths_of
from headrace.text import byte_size

MAX_SCHEMA_BYTES = 4 * 2**20

SKIP = -1
"""In place of a plan's index, for a message that is a tombstone or already known to be bad."""


@dataclass(frozen=True)
class SchemaSource:
    """A schema as a registry, a file or a message gives it."""

    text: str
    references: tuple[tuple[str, str], ...] = ()
    """(name, text) of all that it refers to, directly or not, each after those that it needs."""
    message_indexes: tuple[int, ...] = ()
    """Which type in a Protobuf file, where the framing says so."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """Warnings about the registry's rules for this schema, which Headrace does not run."""


@dataclass(frozen=True)
class GrownSchema(SchemaSource):
    """A reader's own schema, with what some messages have added to it. It takes the reader's place."""


class UnknownFields(Fault):
    """Under `evolve`, a message whose writer has more than the reader can take as it is."""

    def __init__(self, writer: SchemaSource, part: str = "value") -> None:
        super().__init__(Reason.INCOMPATIBLE_SCHEMA, "it has fields that the reader schema lacks")
        self.writer, self.part = writer, part


class OtherTypeFault(Fault):
    """A message of another type. Its reason is OTHER_TYPE only once `other_types` is known to be set."""


def schema_fault(error: SchemaError, prefix: str = "") -> Fault:
    kind = OtherTypeFault if isinstance(error, OtherType) else Fault
    return kind(Reason.INCOMPATIBLE_SCHEMA, f"{prefix}{error}")


def check_schema_size(texts: Iterable[str]) -> None:
    if sum(map(len, texts)) > MAX_SCHEMA_BYTES:
        raise SchemaError(f"the schema is past the limit of {byte_size(MAX_SCHEMA_BYTES)}")


def read_schema_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SCHEMA_BYTES:
            raise ConfigError(f"{path} is past the limit of {byte_size(MAX_SCHEMA_BYTES)} for a schema")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the schema {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}, byte {error.start}: this is not UTF-8 text") from None


@dataclass
class Bodies:
    """Messages with their framing taken off. Body i is `data[starts[i] : ends[i]]`."""

    data: bytes
    starts: Ints
    ends: Ints
    plans: Ints
    """For each body, an index into the plans that come with it, or SKIP."""
    record_counts: Ints
    """How many records each body holds. An Avro container says so, and the JSON decoder counts them."""
    may_hold_several: bool = True
    """Whether a JSON body may be several rows. A key is one, and so is what comes in an envelope."""

    @classmethod
    def join(cls, values: list[bytes]) -> "Bodies":
        """Whole values, one record each, all for the first plan."""
        data, sizes = b"".join(values), lengths_of(values)
        ends = sizes.cumsum()
        plans = np.zeros(len(values), np.int64)
        return cls(data, ends - sizes, ends, plans, plans + 1)

    def __len__(self) -> int:
        return len(self.starts)

    def after(self, count: int) -> "Bodies":
        rest = slice(count, None)
        columns = self.starts[rest], self.ends[rest], self.plans[rest], self.record_counts[rest]
        return Bodies(self.data, *columns, self.may_hold_several)

    def reject_oversized(self, limits: Limits) -> dict[int, Fault]:
        if len(self.data) <= limits.message_size:
            return {}
        oversized = np.flatnonzero(self.ends - self.starts > limits.message_size)
        self.plans[oversized] = SKIP
        fault = Fault(
            Reason.OVER_LIMIT, f"it is larger than limits.message_size, {byte_size(limits.message_size)}"
        )
        return dict.fromkeys(oversized.tolist(), fault)


class Rows(NamedTuple):
    """What one call of a BodyDecoder gives."""

    batch: Batch
    """The records of each body that was read and is good, in order."""
    faults: dict[int, Fault]
    """By the body's index."""
    bodies_read: int
    """At least one. Fewer than all, where the batch has reached `limits.decoded_size`."""


class Plan(Protocol):
    """How to read one writer schema into the reader's features."""

    @property
    def dropped_fields(self) -> Collection[str]:
        """The writer's fields that the reader lacks. A format that learns them from messages adds to it."""

    @property
    def time_units(self) -> Mapping[str, LogicalType]:
        """By the feature's source, the unit in which this writer gives each time."""


class Reader(Protocol):
    """A reader schema, parsed."""

    @property
    def text(self) -> str:
        """All that `Format.reader` needs to make it again. Datasets store it."""

    @property
    def features(self) -> FeatureSet:
        """Every feature, in the schema's own types. features/naming.py has the rules for their names."""

    @property
    def source(self) -> SchemaSource:
        """Itself, as a writer's schema."""

    def extended(self, writer: SchemaSource) -> Self:
        """A reader with all of these features, that also reads the fields and the nulls that the writer adds.

        It is this very object if the writer adds nothing. A type that has changed beyond repair stays as it
        is, for `compile` to refuse. Raises SchemaError, or OtherType.
        """

    def with_nulls(self, existing: Collection[str], wanted: Collection[str]) -> Self:
        """A reader in which the `wanted` features are null in a row that has only the `existing` ones.

        It is this very object if that takes no change, or cannot be done.
        """

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """What a row with only the `existing` features holds for each other one, if the schema says.

        For one inside an array that holds an existing feature, it is what each item of the innermost such
        array holds. A new mask around an existing feature may be left out, since it is true.
        """

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> "BodyDecoder[Any]":
        """The layout has the selected features, in their final types. All others are skipped.

        With `inferred`, a writer may change a type in any way that the feature can hold.
        """


_Plan = TypeVar("_Plan", bound=Plan)


class BodyDecoder(Protocol[_Plan]):
    """Compiles writer schemas into plans for one reader, and decodes bodies with them."""

    def compile(self, writer: SchemaSource | None) -> _Plan:
        """None means the reader's own schema. Raises SchemaError, IncompatibleSchema or OtherType."""

    def decode(self, bodies: Bodies, plans: Sequence[_Plan]) -> Rows: ...


class Format(Protocol):
    """Each format's folder has a `format.py` with a class that is built from the TopicConfig."""

    def configured(self) -> Reader | None:
        """The reader schema in the config's `schema`, if there is one."""

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> Reader:
        """A reader from a writer's schema or, where the framing names none, from a body. Raises Fault."""

    def reader(self, text: str) -> Reader:
        """The reader whose `text` a dataset stored."""


class SamplingFormat(Protocol):
    """The Format of a topic whose settings say `infers_schema`."""

    def infer_from_sample(self, bodies: Sequence[bytes]) -> Reader | None:
        """None if they give no feature. `infer` then says what is wrong with each."""


MAX_DROPPED_KEYS = 100
MAX_KEY_CHARS = 200


class DroppedKeys:
    """The Plan of a format whose messages name their own keys.

    A producer can invent keys without end, so only the first ones are remembered.
    """

    def __init__(self, declared: Iterable[str] = ()) -> None:
        self.dropped_fields = dict.fromkeys(declared)
        self.time_units: dict[str, LogicalType] = {}
        self._max_fields = len(self.dropped_fields) + MAX_DROPPED_KEYS

    @property
    def is_full(self) -> bool:
        return len(self.dropped_fields) >= self._max_fields

    def add(self, name: str) -> None:
        if not self.is_full:
            self.dropped_fields[name[:MAX_KEY_CHARS]] = None


_ZEROS = {DType.BYTES: "", DType.BOOL: False, DType.FLOAT32: 0.0, DType.FLOAT64: 0.0}


def null_default(feature: Feature) -> Any:
    """A feature's value under a null or in an empty array, in the form that `Feature.default` holds."""
    return [] if feature.levels else _ZEROS.get(feature.dtype, 0)


def null_in_older_rows(features: FeatureSet, existing: Collection[str]) -> Iterator[Feature]:
    """The masks that are false in rows with only the `existing` features, and the features under them."""
    had = features.subset(name for name in existing if name in features)
    for feature in features:
        is_covered = any(mask not in had for mask in features.masks_around(feature))
        if feature.name not in had and (feature.is_mask or is_covered):
            yield feature
