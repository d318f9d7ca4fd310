"""An Avro schema as a graph of types. Named types are shared, and a record may reach itself."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
NO_DEFAULT: Any = object()

_FIXED_BYTES = {"null": 0, "float": 4, "double": 8}


@dataclass(frozen=True)
class Decimal:
    precision: int
    scale: int


@dataclass(eq=False)
class Primitive:
    kind: str
    decimal: Decimal | None = None


@dataclass(eq=False)
class Array:
    kind: ClassVar[str] = "array"
    items: "Type"


@dataclass(eq=False)
class Map:
    kind: ClassVar[str] = "map"
    values: "Type"


@dataclass(eq=False)
class Union:
    kind: ClassVar[str] = "union"
    branches: list["Type"]


@dataclass(eq=False)
class Named:
    full_name: str
    aliases: tuple[str, ...]

    @property
    def short_name(self) -> str:
        return self.full_name.rpartition(".")[2]


@dataclass(eq=False)
class Fixed(Named):
    kind: ClassVar[str] = "fixed"
    size: int
    decimal: Decimal | None


@dataclass(eq=False)
class Enum(Named):
    kind: ClassVar[str] = "enum"
    symbols: list[str]
    default: str | None


@dataclass(eq=False)
class Field:
    name: str
    type: "Type"
    aliases: tuple[str, ...]
    default: Any
    """As JSON, or NO_DEFAULT. It is checked only when it is used, since writers' defaults are often wrong."""


@dataclass(eq=False)
class Record(Named):
    kind: ClassVar[str] = "record"
    fields: list[Field] = field(default_factory=list, repr=False)
    least_bytes: int = 1


Type = Primitive | Array | Map | Union | Fixed | Enum | Record


def decimal_of(schema: Type) -> Decimal | None:
    return schema.decimal if isinstance(schema, Primitive | Fixed) else None


def least_bytes(schema: Type) -> int:
    """The shortest encoding of any value. Zero means that every value is encoded as nothing."""
    match schema:
        case Record():
            return schema.least_bytes
        case Fixed():
            return schema.size
    return _FIXED_BYTES.get(schema.kind, 1)


def describe(schema: Type) -> str:
    match schema:
        case Union():
            return " or ".join(map(describe, schema.branches)) or "an empty union"
        case Fixed():
            return f"{'decimal ' if schema.decimal else ''}fixed {schema.full_name} of size {schema.size}"
        case Named():
            return f"{schema.kind} {schema.full_name}"
    return "decimal" if decimal_of(schema) else schema.kind
