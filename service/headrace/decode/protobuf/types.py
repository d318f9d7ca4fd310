"""Message types as plain values. Unlike descriptors, those of any syntax and version can be merged."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto

from headrace.decode.protobuf.descriptors import name_in_package

Default = bool | int | float | bytes | None

_WRAPPERS = "google/protobuf/wrappers.proto"


@dataclass(frozen=True, eq=False)
class EnumType:
    symbols: dict[int, str]
    """Of several names for one number, the first."""
    is_closed: bool

    def symbol(self, number: int) -> bytes:
        return self.symbols.get(number, str(number)).encode()


@dataclass(frozen=True, eq=False)
class Field:
    number: int
    name: str
    type: int
    """One of FieldDescriptor's TYPE constants."""
    is_repeated: bool = False
    has_presence: bool = False
    default: Default = None
    """What a singular scalar is while it is absent, as its feature holds it."""
    declares_default: bool = False
    oneof: str | None = None
    is_extension: bool = False
    added_after: int | None = None
    """If a later writer added it, the highest number that its message had until then."""
    enum: EnumType | None = None
    message: "MessageType | None" = None
    """A stored reader has none for a message that it keeps as bytes."""

    @property
    def is_message(self) -> bool:
        return self.type in (FieldDescriptor.TYPE_MESSAGE, FieldDescriptor.TYPE_GROUP)


@dataclass(frozen=True, eq=False)
class MessageType:
    full_name: str
    name_in_package: str
    is_map_entry: bool = False
    is_wrapper: bool = False
    reserved: tuple[range, ...] = ()
    fields: dict[int, Field] = field(default_factory=dict, repr=False)
    """By number, in the order of their features. They may lead back to this type."""

    @property
    def highest_number(self) -> int:
        return max((each.number for each in self.fields.values() if not each.is_extension), default=0)


def message_type_of(root: Descriptor) -> MessageType:
    """With the extensions that any file of its pool declares."""
    unfilled: list[tuple[Descriptor, MessageType]] = []
    enum_type = cache(_enum_type)

    @cache
    def message_type(descriptor: Descriptor) -> MessageType:
        unfilled.append((descriptor, _without_fields(descriptor)))
        return unfilled[-1][1]

    result = message_type(root)
    while unfilled:
        descriptor, message = unfilled.pop()
        for name, each in _named_fields(descriptor):
            enum = enum_type(each.enum_type) if each.enum_type else None
            inner = message_type(each.message_type) if each.message_type else None
            message.fields[each.number] = Field(
                each.number,
                name,
                each.type,
                is_repeated=is_repeated(each),
                has_presence=each.has_presence and not message.is_map_entry,
                default=_default(each, enum),
                declares_default=each.has_default_value and not each.containing_oneof,
                oneof=each.containing_oneof.name if each.containing_oneof else None,
                is_extension=each.is_extension,
                enum=enum,
                message=inner,
            )
    return result


def is_repeated(described: FieldDescriptor) -> bool:
    """Older protobuf releases have only `label`, and newer ones only `is_repeated`."""
    return isinstance(described.default_value, list)


def _without_fields(descriptor: Descriptor) -> MessageType:
    proto = DescriptorProto()
    descriptor.CopyToProto(proto)
    return MessageType(
        descriptor.full_name,
        name_in_package(descriptor),
        is_map_entry=proto.options.map_entry,
        is_wrapper=descriptor.file.name == _WRAPPERS,
        reserved=tuple(range(each.start, each.end) for each in proto.reserved_range),
    )


def _named_fields(descriptor: Descriptor) -> list[tuple[str, FieldDescriptor]]:
    """An extension whose name is shared goes by its full name, in parentheses as .proto options have it."""
    named = [(each.name, each) for each in descriptor.fields]
    # A MessageSet writes its extensions in a form of its own.
    if descriptor.extension_ranges and not descriptor.GetOptions().message_set_wire_format:
        extensions = sorted(descriptor.file.pool.FindAllExtensions(descriptor), key=lambda each: each.number)
        uses = Counter(each.name for each in (*descriptor.fields, *extensions))
        named += [(each.name if uses[each.name] == 1 else f"({each.full_name})", each) for each in extensions]
    return named


def _enum_type(descriptor: EnumDescriptor) -> EnumType:
    return EnumType({each.number: each.name for each in list(descriptor.values)[::-1]}, descriptor.is_closed)


def _default(described: FieldDescriptor, enum: EnumType | None) -> Default:
    if described.message_type or is_repeated(described):
        return None
    default: Default | str = described.default_value
    if isinstance(default, str):
        return default.encode()
    if not isinstance(default, int):
        return default
    if enum:
        return enum.symbol(default)
    return default - 2**64 if default >= 2**63 else default  # A uint64 keeps its bits.
