"""Walks a Protobuf message type to its features, under the naming rules that all formats share."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from headrace.decode.format import null_default
from headrace.features.evolve import default_to_json
from headrace.features.feature import DType, Feature, LogicalType
from headrace.features.naming import FieldPath

_WRAPPERS = "google/protobuf/wrappers.proto"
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
_TIMESTAMP_SECONDS = "google.protobuf.Timestamp.seconds"


@dataclass(frozen=True)
class FieldNode:
    """One field at one path in the schema. It has either a `value` or an `inner` message."""

    field: FieldDescriptor
    name: str
    array: str | None
    """The name of its level, if it is repeated."""
    mask: Feature | None
    value: Feature | None
    inner: "MessageNode | None"

    def features(self) -> Iterator[Feature | None]:
        yield from (self.mask, self.value)
        yield from self.inner.features() if self.inner else ()

    @property
    def default(self) -> bool | int | float | bytes | None:
        """What the value is while its message is there and the field is not. None under a mask or array."""
        if self.value is None or self.array or self.field.message_type:
            return None
        if self.mask and self.value.mask == self.mask.name:
            return None
        default = self.field.default_value
        if self.field.enum_type:
            default = next(each.name for each in self.field.enum_type.values if each.number == default)
        return default.encode() if isinstance(default, str) else default


@dataclass(frozen=True)
class MessageNode:
    """A message type at one path in the schema."""

    type: Descriptor
    path: FieldPath = FieldPath()  # noqa: RUF009 - it is frozen.
    ancestors: frozenset[str] = frozenset()

    def children(self) -> Iterator[FieldNode]:
        return map(self._child, self.type.fields)

    def features(self) -> Iterator[Feature | None]:
        for node in self.children():
            yield from node.features()

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """What each feature outside `existing` holds in a row that lacks its field."""
        defaults: dict[str, Any] = {}
        for node in self.children():
            if node.inner and node.mask and node.mask.name in existing:
                defaults |= node.inner.defaults(existing)
            else:
                defaults |= {each.name: null_default(each) for each in node.features() if each}
            if node.value and (default := node.default) is not None:
                number = as_int64(default) if isinstance(default, int) else default
                defaults[node.value.name] = default_to_json(number)
        return {name: default for name, default in defaults.items() if name not in existing}

    def _child(self, field: FieldDescriptor) -> FieldNode:
        is_wrapped = self.ancestors and self.type.file.name == _WRAPPERS
        outer = path = self.path if is_wrapped else self.path.field(field.name)
        array = mask = None
        if is_repeated(field):
            array, path = path.level_name, path.items()
        elif field.has_presence and not is_map_entry(self.type):
            mask = path.mask_feature()
            # A declared default is a value, so the mask stands beside it and does not cover it.
            path = path if field.has_default_value and not field.containing_oneof else path.present()
        types = self.ancestors | {self.type.full_name}
        if field.message_type and field.message_type.full_name not in types:
            inner = MessageNode(field.message_type, path, types)
            return FieldNode(field, outer.name, array, mask, None, inner)
        value = path.feature(_DTYPES.get(field.cpp_type, DType.BYTES), _logical_type(field))
        return FieldNode(field, outer.name, array, mask, value, None)


def _logical_type(field: FieldDescriptor) -> LogicalType | None:
    is_time = field.full_name == _TIMESTAMP_SECONDS
    return LogicalType.TIMESTAMP_SECONDS if is_time else _LOGICAL_TYPES.get(field.type)


def is_repeated(field: FieldDescriptor) -> bool:
    """Older protobuf releases have only `label`, and newer ones only `is_repeated`."""
    return isinstance(field.default_value, list)


def is_map_entry(message: Descriptor | None) -> bool:
    return message is not None and message.GetOptions().map_entry


def as_int64(number: int) -> int:
    """A uint64 keeps its bits."""
    return number - 2**64 if number >= 2**63 else number
