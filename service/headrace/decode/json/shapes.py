"""What a schema of either language expects of a JSON value, and the features that it gives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, ClassVar

from headrace.features.feature import DType, Feature
from headrace.features.places import Place

JSON_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Kind(Enum):
    """How a scalar is written and kept, and a word that sets it apart from others like it."""

    BOOLEAN = bool, DType.BOOL, "true or false"
    INT = int, DType.INT32, "a 32-bit integer"
    LONG = int, DType.INT64, "a 64-bit integer"
    FLOAT = float, DType.FLOAT32, "a number"
    DOUBLE = float, DType.FLOAT64, "a number"
    DECIMAL = float, DType.FLOAT64, "a decimal number"
    STRING = str, DType.BYTES, "a string"
    BYTES = str, DType.BYTES, "a string of bytes, U+0000 to U+00FF"

    def __init__(self, json_type: type, dtype: DType, expected: str) -> None:
        self.json_type, self.dtype, self.expected = json_type, dtype, expected


@dataclass(frozen=True)
class Scalar:
    kind: Kind
    size: int | None = None
    """Of an Avro fixed."""
    symbols: frozenset[str] | None = None
    """Of an Avro enum."""
    default_symbol: str | None = None

    @property
    def json_type(self) -> type:
        return self.kind.json_type

    def features(self, place: Place) -> Iterator[Feature | None]:
        yield replace(place.feature(self.kind.dtype), exact=self.kind == Kind.DECIMAL)


@dataclass(frozen=True)
class Opaque:
    """A value that is kept as JSON text: it is recursive, or the schema leaves it open."""

    json_type: type = object

    def features(self, place: Place) -> Iterator[Feature | None]:
        yield place.feature(DType.BYTES)


@dataclass(frozen=True)
class Member:
    key: str
    shape: "Shape"
    default: Any = None
    """What a missing key stands for."""
    constant: Any = None
    """The one value that the schema allows, which tells the objects in a union apart."""

    @property
    def required(self) -> bool:
        return self.default is None and not (isinstance(self.shape, Union) and self.shape.nullable)


@dataclass(frozen=True)
class Record:
    members: tuple[Member, ...]
    json_type: ClassVar[type] = dict

    def features(self, place: Place) -> Iterator[Feature | None]:
        yield None
        for member in self.members:
            yield from member.shape.features(place.field(member.key))


@dataclass(frozen=True)
class Array:
    items: "Shape"
    json_type: ClassVar[type] = list

    def features(self, place: Place) -> Iterator[Feature | None]:
        return self.items.features(place.items())


@dataclass(frozen=True)
class Map:
    values: "Shape"
    json_type: ClassVar[type] = dict

    def features(self, place: Place) -> Iterator[Feature | None]:
        yield place.items().field("key").feature(DType.BYTES)
        yield from self.values.features(place.items().field("value"))


Single = Scalar | Opaque | Record | Array | Map


@dataclass(frozen=True)
class Union:
    """Several named types, or any number of them and null."""

    branches: tuple[tuple[str, Single], ...]
    nullable: bool

    def placed(self, place: Place) -> list[tuple[Single, Place]]:
        """Each branch with the place of its mask."""
        alone = len(self.branches) == 1
        return [(shape, place if alone else place.branch(name)) for name, shape in self.branches]

    def features(self, place: Place) -> Iterator[Feature | None]:
        for shape, branch in self.placed(place):
            yield branch.mask_feature()
            yield from shape.features(branch.present())


Shape = Single | Union


def union_of(branches: list[tuple[str, Single]], nullable: bool) -> Shape:
    return branches[0][1] if len(branches) == 1 and not nullable else Union(tuple(branches), nullable)


def holds(shape: Single, json_type: type) -> bool:
    """Whether every value of that JSON type is of the shape's type."""
    return shape.json_type in (json_type, object) or (shape.json_type, json_type) == (float, int)


def accepted_types(shape: Single) -> frozenset[type]:
    """A number may be written as 5, and an integer as 5.0."""
    if shape.json_type is object:
        return frozenset(JSON_NAMES)
    return frozenset({int, float} if shape.json_type in (int, float) else {shape.json_type})
