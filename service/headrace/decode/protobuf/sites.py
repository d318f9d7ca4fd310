"""Where each field of a message type lands among the features."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from headrace.decode.defaults import null_default
from headrace.features.evolve import spell_default
from headrace.features.feature import DType, Feature
from headrace.features.places import Place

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


@dataclass(frozen=True)
class Site:
    """One field at one place. It has a `value` or an `inner` message."""

    field: FieldDescriptor
    name: str
    array: str | None
    mask: Feature | None
    value: Feature | None
    inner: "Scope | None"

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
class Scope:
    """A message type at one place."""

    type: Descriptor
    place: Place = Place()  # noqa: RUF009 - it is frozen.
    outer_types: frozenset[str] = frozenset()

    def sites(self) -> Iterator[Site]:
        return map(self._site, self.type.fields)

    def features(self) -> Iterator[Feature | None]:
        for site in self.sites():
            yield from site.features()

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """What each feature outside `existing` holds in a row that lacks its field."""
        defaults: dict[str, Any] = {}
        for site in self.sites():
            if site.inner and site.mask and site.mask.name in existing:
                defaults |= site.inner.defaults(existing)
            else:
                defaults |= {each.name: null_default(each) for each in site.features() if each}
            if site.value and (default := site.default) is not None:
                number = as_int64(default) if isinstance(default, int) else default
                defaults[site.value.name] = spell_default(number)
        return {name: default for name, default in defaults.items() if name not in existing}

    def _site(self, field: FieldDescriptor) -> Site:
        is_wrapped = self.outer_types and self.type.file.name == _WRAPPERS
        outer = place = self.place if is_wrapped else self.place.field(field.name)
        array = mask = None
        if is_repeated(field):
            array, place = place.level_name, place.items()
        elif field.has_presence and not is_map_entry(self.type):
            mask = place.mask_feature()
            # A declared default is a value, so the mask stands beside it and does not cover it.
            place = place if field.has_default_value and not field.containing_oneof else place.present()
        types = self.outer_types | {self.type.full_name}
        if field.message_type and field.message_type.full_name not in types:
            return Site(field, outer.name, array, mask, None, Scope(field.message_type, place, types))
        value = place.feature(_DTYPES.get(field.cpp_type, DType.BYTES))
        return Site(field, outer.name, array, mask, value, None)


def is_repeated(field: FieldDescriptor) -> bool:
    """Older protobuf releases have only `label`, and newer ones only `is_repeated`."""
    return isinstance(field.default_value, list)


def is_map_entry(message: Descriptor | None) -> bool:
    return message is not None and message.GetOptions().map_entry


def as_int64(number: int) -> int:
    """A uint64 keeps its bits."""
    return number - 2**64 if number >= 2**63 else number
