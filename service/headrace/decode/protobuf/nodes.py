"""Walks a Protobuf message type to its features, under the naming rules that all formats share."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from headrace.decode.format import null_default
from headrace.decode.protobuf.types import Default, Field, MessageType
from headrace.features.evolve import default_to_json
from headrace.features.feature import DType, Feature, LogicalType
from headrace.features.naming import FieldPath

_DTYPES = {
    FieldDescriptor.CPPTYPE_BOOL: DType.BOOL,
    FieldDescriptor.CPPTYPE_INT32: DType.INT32,
    FieldDescriptor.CPPTYPE_INT64: DType.INT64,
    FieldDescriptor.CPPTYPE_UINT32: DType.INT64,
    FieldDescriptor.CPPTYPE_UINT64: DType.INT64,
    FieldDescriptor.CPPTYPE_FLOAT: DType.FLOAT32,
    FieldDescriptor.CPPTYPE_DOUBLE: DType.FLOAT64,
}
_LOGICAL_TYPES = {
    FieldDescriptor.TYPE_BOOL: LogicalType.BOOLEAN,
    FieldDescriptor.TYPE_STRING: LogicalType.TEXT,
    FieldDescriptor.TYPE_ENUM: LogicalType.TEXT,
}
_UNSIGNED = (FieldDescriptor.TYPE_UINT64, FieldDescriptor.TYPE_FIXED64)
_TIMESTAMP_SECONDS = ("google.protobuf.Timestamp", "seconds")

_DECIMAL = "confluent.type.Decimal"
DECIMAL_PARTS = {1: FieldDescriptor.TYPE_BYTES, 3: FieldDescriptor.TYPE_INT32}
"""The types of a Decimal's unscaled value and of its scale, by field number."""


@dataclass(frozen=True)
class FieldNode:
    """One field at one path in the schema. It has either a `value` or an `inner` message."""

    field: Field
    name: str
    array: str | None
    """The name of its level, if it is repeated."""
    mask: Feature | None
    value: Feature | None = None
    inner: "MessageNode | None" = None
    decimal: Feature | None = None
    """The number that the inner message stands for."""

    def features(self) -> Iterator[Feature | None]:
        yield self.mask
        yield from self.contents()

    def contents(self) -> Iterator[Feature | None]:
        """All but its own mask."""
        yield self.value or self.decimal
        yield from self.inner.features() if self.inner else ()

    def has_any(self, sources: Collection[str]) -> bool:
        return any(each and each.source in sources for each in self.features())

    @property
    def default(self) -> Default:
        """What the value is while its message is there and the field is not. None under a mask or array."""
        return None if self.field.has_presence and not self.field.declares_default else self.field.default


@dataclass(frozen=True)
class MessageNode:
    """A message type at one path in the schema."""

    type: MessageType
    with_opt_in: bool = True
    """Whether extensions and the numbers of decimals are features."""
    path: FieldPath = FieldPath()  # noqa: RUF009 - it is frozen.
    ancestors: frozenset[str] = frozenset()
    is_in_extension: bool = False

    @property
    def is_wrapped(self) -> bool:
        """Whether its one field goes by the name of the field that holds it."""
        return self.type.is_wrapper and bool(self.ancestors)

    def takes(self, field: Field) -> bool:
        return self.with_opt_in or not field.is_extension

    def children(self) -> Iterator[FieldNode]:
        return map(self._child, filter(self.takes, self.type.fields.values()))

    def features(self) -> Iterator[Feature | None]:
        for node in self.children():
            yield from node.features()

    def decimals(self) -> Iterator[FieldNode]:
        for node in self.children():
            if node.decimal:
                yield node
            elif node.inner:
                yield from node.inner.decimals()

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """What each feature outside `existing` holds for one older occurrence of this message."""
        defaults: dict[str, Any] = {}
        for node in self.children():
            if node.inner and (node.has_any(existing) or not (node.mask or node.array)):
                defaults |= node.inner.defaults(existing)
                if node.decimal:  # The decimal was there, and its number was not stored.
                    defaults[node.decimal.name] = "nan"
            else:
                defaults |= {each.name: self._blank(each) for each in node.features() if each}
            if node.value and node.default is not None:
                defaults[node.value.name] = default_to_json(node.default)
            elif node.mask and node.has_any(existing):
                defaults[node.mask.name] = True
        return {name: default for name, default in defaults.items() if name not in existing}

    def _blank(self, feature: Feature) -> Any:
        return null_default(replace(feature, levels=feature.levels[len(self.path.levels) :]))

    def _child(self, field: Field) -> FieldNode:
        opt_in = self.is_in_extension or field.is_extension
        outer = path = self.path if self.is_wrapped else self.path.field(field.name)
        array = mask = None
        if field.is_repeated:
            array, path = path.level_name, path.items()
        elif field.has_presence:
            mask = replace(path.mask_feature(), opt_in=True) if opt_in else path.mask_feature()
            # A declared default is a value, so the mask stands beside it and does not cover it.
            path = path if field.declares_default else path.present()
        types = self.ancestors | {self.type.full_name}
        if field.message is None or field.message.full_name in types:
            return FieldNode(field, outer.name, array, mask, self._value(field, path, opt_in))
        inner = MessageNode(field.message, self.with_opt_in, path, types, opt_in)
        decimal = None
        if self.with_opt_in and _is_decimal(field.message):
            decimal = replace(path.feature(DType.FLOAT64), exact=True, opt_in=True)
        return FieldNode(field, outer.name, array, mask, None, inner, decimal)

    def _value(self, field: Field, path: FieldPath, opt_in: bool) -> Feature:
        is_time = (self.type.full_name, field.name) == _TIMESTAMP_SECONDS
        value = path.feature(
            _DTYPES.get(FieldDescriptor.ProtoTypeToCppProtoType(field.type), DType.BYTES),
            LogicalType.TIMESTAMP_SECONDS if is_time else _LOGICAL_TYPES.get(field.type),
        )
        unsigned = field.type in _UNSIGNED
        return replace(value, opt_in=opt_in, unsigned=unsigned) if opt_in or unsigned else value


def _is_decimal(message: MessageType) -> bool:
    if message.full_name != _DECIMAL:
        return False
    singular = {each.number: each.type for each in message.fields.values() if not each.is_repeated}
    return DECIMAL_PARTS.items() <= singular.items()
