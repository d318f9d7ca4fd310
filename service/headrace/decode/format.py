"""What a format (Avro, Protobuf, JSON, Examples) gives the topic decoder."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from headrace.config import Limits
from headrace.errors import Fault
from headrace.features.batch import Batch
from headrace.features.feature import FeatureSet
from headrace.features.layout import Layout
from headrace.kernels.jit import Ints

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


@dataclass
class Bodies:
    """Messages with their framing taken off. Body i is `data[starts[i] : ends[i]]`."""

    data: bytes
    starts: Ints
    ends: Ints
    plans: Ints
    """For each body, an index into the plans that come with it, or SKIP."""
    record_counts: Ints
    """How many records each body holds. Only an Avro container has other than one."""

    @classmethod
    def join(cls, values: Sequence[bytes]) -> "Bodies":
        """Whole values, one record each, all for the first plan."""
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        ends = np.cumsum(sizes)
        return cls(b"".join(values), ends - sizes, ends, np.zeros_like(ends), np.ones_like(ends))

    def __len__(self) -> int:
        return len(self.starts)


class Rows(NamedTuple):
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


class Reader(Protocol):
    """A reader schema, parsed."""

    @property
    def text(self) -> str:
        """All that `Format.reader` needs to make it again. Datasets store it."""

    @property
    def features(self) -> FeatureSet:
        """Every feature, in the schema's own types. Build it with features/places.py."""

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """What a row written with only the `existing` features holds for each other one, if the schema says."""

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> "BodyDecoder[Any]":
        """The layout holds the chosen features, by source name and in their final types. Others are skipped."""


_Plan = TypeVar("_Plan", bound=Plan)


class BodyDecoder(Protocol[_Plan]):
    def compile(self, writer: SchemaSource | None) -> _Plan:
        """None means the reader's own schema. Raises SchemaError, or IncompatibleSchema."""

    def decode(self, bodies: Bodies, plans: Sequence[_Plan]) -> Rows: ...


class Format(Protocol):
    """Each format's folder has a `format.py` with a class that is built from the TopicConfig."""

    def configured(self) -> Reader | None:
        """The reader schema in the config's `schema`, if there is one."""

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> Reader:
        """A reader from a writer's schema or, where the framing names none, from a body. Raises Fault."""

    def reader(self, text: str) -> Reader:
        """The reader that a dataset pinned."""
