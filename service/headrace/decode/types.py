"""The type tree that Avro schemas and JSON Schemas are both read into, and the walk from it to features.

Types have Avro's names. A named type is one shared object, so a record can contain itself. Protobuf needs no
such tree, since its library's descriptors already are one.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from headrace.features.feature import DType, Feature, FeatureSet, LogicalType
from headrace.features.naming import FieldPath, collect_features

NO_DEFAULT: Any = object()

_NUMBER_DTYPES = {
    "boolean": DType.BOOL,
    "int": DType.INT32,
    "long": DType.INT64,
    "float": DType.FLOAT32,
    "double": DType.FLOAT64,
}
_LOGICAL_TYPES = {"boolean": LogicalType.BOOLEAN} | dict.fromkeys(
    ("string", "enum", "untyped"), LogicalType.TEXT
)


@dataclass(frozen=True)
class Decimal:
    precision: int
    scale: int


@dataclass(eq=False)
class Primitive:
    kind: str
    """null, boolean, int, long, float, double, bytes or string."""
    decimal: Decimal | None = None
    time: LogicalType | None = None
    connect_name: str | None = None
    """What Kafka Connect calls the logical type, such as io.debezium.time.MicroTimestamp."""
    is_time_text: bool = False
    """A time that is written as text alone. A number in its place would have no known unit."""


@dataclass(eq=False)
class Untyped:
    """A value whose contents a JSON Schema leaves open, or that contains itself. It is kept as JSON text."""

    kind: ClassVar[str] = "untyped"
    json_type: type = object
    """`list` or `dict`, if the schema says that much."""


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
    """A nullable type is a union that has a null branch. No branch is itself a union."""

    kind: ClassVar[str] = "union"
    branches: list["Type"]
    names: list[str]
    """What each branch is called in feature names. Each schema language has its own rule."""
    opt_in: bool = False
    """The first release did not take this value for nullable, so its mask is `Feature.opt_in`."""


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
    aliases: tuple[str, ...] = ()
    default: Any = NO_DEFAULT
    """As an Avro schema gives it. It is checked only when used, since writers' defaults are often wrong."""
    json_default: Any = None
    """The value that stands in when a JSON message lacks this key."""
    constants: tuple[Any, ...] = ()
    """The only values that a JSON Schema allows here, null aside, or empty for any.

    They tell the records in a union apart, and are checked nowhere else.
    """
    opt_in: bool = False
    """The first release did not read this field from its schema. See `Feature.opt_in`."""
    feature_name: str | None = None
    """What it is called in feature names, if not `name`."""


@dataclass(eq=False)
class Record(Named):
    kind: ClassVar[str] = "record"
    fields: list[Field] = dataclasses.field(default_factory=list, repr=False)
    min_bytes: int = 1
    """The length of its shortest encoding in binary Avro."""
    extra: Field | None = dataclasses.field(default=None, repr=False)
    """In JSON, a Map that takes each key of the object that none of `fields` has. It is never null.

    Its name is empty. Unless it has a `feature_name`, the map's features are at the record's own path, as
    `key` and `value`. `Node.fields` does not list it. Step into it with `Node.extra()`.
    """


Type = Primitive | Untyped | Array | Map | Union | Fixed | Enum | Record

NULL, STRING = Primitive("null"), Primitive("string")


def decimal_of(schema: Type) -> Decimal | None:
    return schema.decimal if isinstance(schema, Primitive | Fixed) else None


def branch_types(schema: Type) -> list[Type]:
    """The types that a value can have. Anything but a union has one."""
    return schema.branches if isinstance(schema, Union) else [schema]


def is_nullable(schema: Type) -> bool:
    return any(branch.kind == "null" for branch in branch_types(schema))


def sole_type(schema: Type) -> Type | None:
    """The type of a value that is not null, unless it can have several."""
    types = [branch for branch in branch_types(schema) if branch.kind != "null"]
    return types[0] if len(types) == 1 else None


def or_null(schema: Type) -> Type:
    if isinstance(schema, Union) and is_nullable(schema):
        return replace(schema, opt_in=False)
    names = schema.names if isinstance(schema, Union) else [schema.kind]
    return schema if schema.kind == "null" else Union([*branch_types(schema), NULL], [*names, "null"])


def descendants(schema: Type) -> Iterator[Type | Field]:
    """The type, and then each type and field inside it once, in the order of the schema's text."""
    pending: list[Type | Field] = [schema]
    seen = set()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        yield each
        match each:
            case Record():
                pending += filter(None, [each.extra, *reversed(each.fields)])
            case Union():
                pending += reversed(each.branches)
            case Field(type=child) | Array(items=child) | Map(values=child):
                pending.append(child)


class Node(NamedTuple):
    """A type at one path in a schema. Start from `Node(schema)`, and step down with the methods."""

    type: Type
    path: FieldPath = FieldPath()
    ancestors: tuple[Record, ...] = ()

    @property
    def is_expanded_record(self) -> bool:
        """A record inside itself is not expanded into its fields. It is kept whole, as one bytes feature."""
        return isinstance(self.type, Record) and self.type not in self.ancestors

    @property
    def fields(self) -> Sequence[Field]:
        """Empty for anything but an expanded record."""
        return self.type.fields if isinstance(self.type, Record) and self.is_expanded_record else ()

    def child(self, field: Field) -> "Node":
        assert isinstance(self.type, Record)
        return Node(
            field.type, self.path.field(field.feature_name or field.name), (*self.ancestors, self.type)
        )

    def extra(self) -> "Node | None":
        """The map of an expanded record's other keys, if it has one."""
        if not (isinstance(self.type, Record) and self.is_expanded_record and (extra := self.type.extra)):
            return None
        path = self.path.field(extra.feature_name) if extra.feature_name else self.path
        return Node(extra.type, path, (*self.ancestors, self.type))

    def keys(self) -> "Node":
        """The keys of a map."""
        return Node(STRING, self.path.items().field("key"))

    def items(self) -> "Node":
        """The items of an array, or the values of a map."""
        if isinstance(self.type, Map):
            return Node(self.type.values, self.path.items().field("value"), self.ancestors)
        assert isinstance(self.type, Array)
        return Node(self.type.items, self.path.items(), self.ancestors)

    def branches(self) -> list["Branch"]:
        """The branches of a union. Any other type is its own only branch."""
        if not isinstance(self.type, Union):
            return [Branch(self.type.kind, self, None)]
        types, opt_in = self.type.branches, self.type.opt_in
        is_named = sum(each.kind != "null" for each in types) > 1

        def branch(name: str, schema: Type) -> Branch:
            if len(types) == 1 or schema.kind == "null":
                return Branch(name, Node(schema, self.path, self.ancestors), None)
            path = self.path.branch(name) if is_named else self.path
            mask = (
                replace(path.mask_feature(), opt_in=True) if opt_in and not is_named else path.mask_feature()
            )
            return Branch(name, Node(schema, path.present(), self.ancestors), mask)

        return list(map(branch, self.type.names, types))

    def features(self) -> Iterator[Feature]:
        return filter(None, _walk(self, count_nulls=False))


class Branch(NamedTuple):
    name: str
    node: Node
    mask: Feature | None
    """The feature that says whether a value takes this branch. Null has none, nor has an only branch."""


def features_of(schema: Type, count_nulls: bool = True) -> FeatureSet:
    """Raises SchemaError if the schema expands past the limits.

    Null types give no feature, and still take time to walk. With `count_nulls` they count towards the limit.
    """
    return collect_features(_walk(Node(schema), count_nulls))


def _walk_field(field: Field, node: Node, count_nulls: bool) -> Iterator[Feature | None]:
    walk = _walk(node, count_nulls)
    return (each and replace(each, opt_in=True) for each in walk) if field.opt_in else walk


def _walk(node: Node, count_nulls: bool) -> Iterator[Feature | None]:
    """Yields the features in order, and None for each step that counts towards the limit without one."""
    match node.type:
        case Union():
            for branch in node.branches():
                if branch.mask or count_nulls:
                    yield branch.mask
                yield from _walk(branch.node, count_nulls)
        case Array():
            yield from _walk(node.items(), count_nulls)
        case Map():
            yield from _walk(node.keys(), count_nulls)
            yield from _walk(node.items(), count_nulls)
        case Record() if node.is_expanded_record:
            yield None
            for field in node.fields:
                yield from _walk_field(field, node.child(field), count_nulls)
            if node.type.extra and (extra := node.extra()):
                yield from _walk_field(node.type.extra, extra, count_nulls)
        case Primitive("null"):
            if count_nulls:
                yield None
        case schema if decimal_of(schema):
            yield replace(node.path.feature(DType.FLOAT64), exact=True)
        case schema:
            time = schema.time if isinstance(schema, Primitive) else None
            dtype = _NUMBER_DTYPES.get(schema.kind, DType.BYTES)
            yield node.path.feature(dtype, time or _LOGICAL_TYPES.get(schema.kind))
