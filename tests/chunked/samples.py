"""Message types for the tests, and seeded random messages of any type."""

import random

from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from headrace.chunked.wire import is_map, is_repeated

NUMBERS = [
    "double",
    "float",
    "int64",
    "uint64",
    "int32",
    "fixed64",
    "fixed32",
    "bool",
    "uint32",
    "sfixed32",
    "sfixed64",
    "sint32",
    "sint64",
]


def field(name, number, kind, extra=""):
    label, _, kind = kind.rpartition(" ")
    typed = f"type: TYPE_{kind.upper()}" if kind.islower() else f'type_name: "{kind}"'
    return (
        f'{{ name: "{name}" number: {number} label: LABEL_{(label or "optional").upper()} {typed} {extra} }}'
    )


def plain(*parts):
    return f"field {field(*parts)}"


def mapping(name, number, key, value):
    entry = name.title().replace("_", "") + "Entry"
    parts = f"{plain('key', 1, key)} {plain('value', 2, value)}"
    nested = f'nested_type {{ name: "{entry}" options {{ map_entry: true }} {parts} }}'
    return f"{nested} {plain(name, number, f'repeated {entry}')}"


def build(syntax, declarations):
    file = text_format.Parse(f'name: "test.proto" syntax: "{syntax}" {declarations}', FileDescriptorProto())
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


# The types of TensorFlow's sample files.
_SAMPLE_TYPES = build(
    "proto3",
    f"""
    message_type {{ name: "StringNode" {plain("val", 1, "string")}
        {plain("child_nodes", 2, "repeated StringNode")} }}
    message_type {{ name: "ManyFields"
        {plain("field_one", 1, "ManyFields")} {plain("repeated_field", 2, "repeated ManyFields")}
        {plain("string_field", 3, "string")} {plain("repeated_string_field", 4, "repeated string")}
        {mapping("map_field_uint32", 5, "uint32", "string")}
        {mapping("map_field_int64", 6, "int64", "string")}
        {mapping("nested_map_bool", 7, "bool", "ManyFields")} }}
    """,
)
StringNode, ManyFields = _SAMPLE_TYPES["StringNode"], _SAMPLE_TYPES["ManyFields"]

Everything = build(
    "proto2",
    f"""
    enum_type {{ name: "Colour" value {{ name: "RED" number: 0 }} value {{ name: "BLUE" number: 7 }} }}
    message_type {{ name: "Everything" oneof_decl {{ name: "choice" }}
        extension_range {{ start: 900 end: 999 }}
        {plain("child", 1, "Everything")} {plain("children", 2, "repeated Everything")}
        {plain("text", 3, "string")} {plain("texts", 4, "repeated string")}
        {plain("blob", 5, "bytes")} {plain("blobs", 6, "repeated bytes")}
        {plain("colour", 7, "Colour")} {plain("colours", 8, "repeated Colour")}
        {mapping("by_name", 9, "string", "Everything")} {mapping("by_long", 10, "sint64", "Everything")}
        {mapping("by_flag", 11, "bool", "bytes")} {mapping("by_fixed", 12, "fixed32", "double")}
        {plain("left", 13, "Everything", "oneof_index: 0")} {plain("right", 14, "bytes", "oneof_index: 0")}
        nested_type {{ name: "Old" {plain("needed", 1, "required bytes")} }}
        {plain("old", 15, "repeated Old", "type: TYPE_GROUP")}
        {plain("packed", 16, "repeated int64", "options { packed: true }")}
        {" ".join(plain(f"one_{kind}", 100 + n, kind) for n, kind in enumerate(NUMBERS))}
        {" ".join(plain(f"many_{kind}", 200 + n, f"repeated {kind}") for n, kind in enumerate(NUMBERS))} }}
    extension {field("extra_child", 900, "Everything", 'extendee: "Everything"')}
    extension {field("extra_numbers", 901, "repeated int32", 'extendee: "Everything"')}
    extension {field("extra_flag", 902, "bool", 'extendee: "Everything"')}
    """,
)["Everything"]

# Fields 2000 to 2004: a varint, 64 bits, bytes, a group that holds a varint, and 32 bits.
UNKNOWN_FIELDS = bytes.fromhex(
    "807d ffffffffffffffffff01  897d 01020304050607f8  927d 03616263  9b7d 0805 9c7d  a57d 010203f4"
)

_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: (-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: (-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: (0, 2**32),
    FieldDescriptor.CPPTYPE_UINT64: (0, 2**64),
}


def random_scalar(rng, described):
    if described.cpp_type in _RANGES:
        low, high = _RANGES[described.cpp_type]
        return rng.choice([low, high - 1, rng.randrange(4), rng.randrange(low, high)])
    if described.enum_type:
        return rng.choice(described.enum_type.values).number
    size = rng.choice([0, 3, 30, 300])
    return {
        FieldDescriptor.TYPE_BOOL: rng.random() < 0.5,
        FieldDescriptor.TYPE_BYTES: rng.randbytes(size),
        FieldDescriptor.TYPE_STRING: "".join(rng.choices("ab\u00e9\u6c34", k=size)),
    }.get(described.type, rng.uniform(-1e6, 1e6))


def fill(rng, message, depth):
    message.SetInParent()
    described = message.DESCRIPTOR
    fields = [
        *described.fields,
        *sorted(described.file.pool.FindAllExtensions(described), key=lambda f: f.number),
    ]
    for each in fields:
        if rng.random() < max(0.3, 1.5 / len(fields)) and (depth or not each.message_type):
            fill_field(rng, message, each, depth - 1)
    if described.name == "Everything" and rng.random() < 0.2:
        message.MergeFromString(UNKNOWN_FIELDS)
    return message


def fill_field(rng, message, described, depth):
    held = message.Extensions[described] if described.is_extension else getattr(message, described.name)
    if is_map(described):
        key, value = described.message_type.fields
        for _ in range(rng.randrange(4)):
            if value.message_type:
                fill(rng, held[random_scalar(rng, key)], depth)
            else:
                held[random_scalar(rng, key)] = random_scalar(rng, value)
    elif described.message_type:
        for target in [held.add() for _ in range(rng.randrange(4))] if is_repeated(described) else [held]:
            fill(rng, target, depth)
    elif is_repeated(described):
        held.extend(random_scalar(rng, described) for _ in range(rng.choice([1, 3, 20])))
    elif described.is_extension:
        message.Extensions[described] = random_scalar(rng, described)
    else:
        setattr(message, described.name, random_scalar(rng, described))


def random_message(kind, seed, depth=2):
    return fill(random.Random(seed), kind(), depth)


def canonical(message):
    """Unlike ==, this compares unknown fields byte for byte."""
    return message.SerializePartialToString(deterministic=True)
