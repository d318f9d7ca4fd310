"""Random schemas, later versions of them, and encodings that no serializer would write but all are valid."""

import copy
import struct

from google.protobuf.descriptor import FieldDescriptor as Field

from headrace.decode.protobuf.types import is_repeated
from tests.decode.protobuf.protos import compiled

KEYS = ["int32", "int64", "uint32", "uint64", "sint32", "sint64", "bool", "string"]
KEYS += ["fixed32", "fixed64", "sfixed32", "sfixed64"]
SCALARS = [*KEYS, "float", "double", "bytes", "Colour"]
KNOWN = [f"google.protobuf.{name}" for name in ("Timestamp", "Int32Value", "StringValue", "DoubleValue")]
DEFAULTS = {
    "bool": "true",
    "string": '"abc"',
    "bytes": '"xy"',
    "float": "-1.5",
    "double": "inf",
    "Colour": "RED",
}
DEFAULTS |= {"uint64": str(2**64 - 2), "sint32": "-9"}
NUMBERS = [*range(1, 10), 15, 16, 2047, 2048, 2**29 - 1]
UNUSED_NUMBERS = [10, 11, 300]
RENAMED = "_renamed"
SYMBOLS = [0, 1, 5, -2]
TEXTS = [b"", b"a", b"b", "é☃".encode(), b"x" * 130]
INTEGERS = [0, 1, 2, -1, 127, 128, 2**31 - 1, -(2**31), 2**32 - 1, 2**53 + 1, 2**63 - 1, -(2**63)]
REALS = [0.0, -0.0, 1.5, 0.1, 1e38, float("inf"), float("nan")]

VARINT, FIXED64, DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
WIRE_TYPES = {
    **dict.fromkeys((Field.TYPE_DOUBLE, Field.TYPE_FIXED64, Field.TYPE_SFIXED64), FIXED64),
    **dict.fromkeys((Field.TYPE_FLOAT, Field.TYPE_FIXED32, Field.TYPE_SFIXED32), FIXED32),
    **dict.fromkeys((Field.TYPE_STRING, Field.TYPE_BYTES, Field.TYPE_MESSAGE), DELIMITED),
    Field.TYPE_GROUP: START_GROUP,
}


def random_file(rng, recursive=True):
    """Its main type is M0."""
    syntax, count = rng.choice(["proto2", "proto3"]), rng.randint(1, 3)
    text = f'syntax = "{syntax}"; enum Colour {{ NONE = 0; RED = 1; CRIMSON = 1; BLUE = 5; BLACK = -2; }}'
    text += 'import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";'
    for index in range(count):
        types = [f"M{other}" for other in range(0 if recursive else index + 1, count)]
        text += f"message M{index} {{ {_fields(rng, syntax, types + rng.sample(KNOWN, 1))} }}"
    return compiled(text)


def _fields(rng, syntax, types):
    fields, oneofs = [], ([], [])
    for number in rng.sample(NUMBERS, rng.randint(1, 6)):
        kind = rng.choice(types if rng.random() < 0.35 else [*SCALARS, "Colour"])
        field = f"{kind} f{number} = {number}"
        match rng.randrange(8):
            case 0:
                fields.append(f"map<{rng.choice(KEYS)}, {kind}> f{number} = {number};")
            case 1 | 2:
                rng.choice([oneofs[0], *oneofs]).append(f"{field};")
            case 3:
                fields.append(f"repeated {field};")
            case 4 if syntax == "proto2" and kind in SCALARS:
                fields.append(f"optional {field} [default = {DEFAULTS.get(kind, 7)}];")
            case 5 if syntax == "proto2" and rng.random() < 0.5:
                label = rng.choice(["optional", "repeated"])
                fields.append(f"{label} group G{number} = {number} {{ optional {field}; }}")
            case _:
                fields.append(
                    f"optional {field};" if syntax == "proto2" or rng.random() < 0.3 else f"{field};"
                )
    return " ".join(fields + [f"oneof o{n} {{ {' '.join(each)} }}" for n, each in enumerate(oneofs) if each])


def changed(rng, file):
    """Fields are renamed, removed, added and retyped in ways that Protobuf calls compatible."""
    file = copy.deepcopy(file)
    for message in file.message_type:
        for field in list(message.field):
            is_plain = not field.HasField("oneof_index") and field.type != Field.TYPE_GROUP
            match rng.randrange(6):
                case 0 if is_plain and not field.type_name.endswith("Entry"):
                    field.name += RENAMED
                case 1 if is_plain and not field.type_name.endswith("Entry"):
                    message.field.remove(field)
                case 2 if field.type == Field.TYPE_STRING:
                    field.type = Field.TYPE_BYTES
                case 3 if is_plain and not field.default_value:
                    field.label = Field.LABEL_REPEATED
        kind, label = rng.choice([Field.TYPE_SINT64, Field.TYPE_BYTES]), rng.choice(["OPTIONAL", "REPEATED"])
        message.field.add(name="added", number=UNUSED_NUMBERS[0], type=kind, label=f"LABEL_{label}")
    return file


def version_of(rng, file):
    """Some fields are left out, renamed or made optional, so two versions differ in both directions."""
    file = copy.deepcopy(file)
    for message in file.message_type:
        for field in list(message.field):
            is_plain = field.type != Field.TYPE_GROUP and not field.type_name.endswith("Entry")
            is_implicit = field.label == Field.LABEL_OPTIONAL and not field.HasField("oneof_index")
            match rng.randrange(6):
                case 0 | 1 if len(message.field) > 1:
                    message.field.remove(field)
                    if rng.random() < 0.3:
                        message.reserved_range.add(start=field.number, end=field.number + 1)
                case 2 if is_plain:
                    field.name += RENAMED
                case 3 if is_implicit and file.syntax == "proto3":
                    field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                    message.oneof_decl.add(name=f"_{field.name}")
        _remove_empty_oneofs(message)
    return file


def _remove_empty_oneofs(message):
    members = [field for field in message.field if field.HasField("oneof_index")]
    used = sorted({field.oneof_index for field in members})
    for index in sorted(set(range(len(message.oneof_decl))) - set(used), reverse=True):
        del message.oneof_decl[index]
    for field in members:
        field.oneof_index = used.index(field.oneof_index)


def varint(number, padding=0):
    """`padding` makes it longer than it need be."""
    number &= 2**64 - 1
    size = min(10, max(1, -(-number.bit_length() // 7)) + padding)
    return bytes(number >> 7 * at & 0x7F | (0x80 if at < size - 1 else 0) for at in range(size))


def tagged(number, wire_type, payload):
    tag = varint(number << 3 | wire_type)
    if wire_type == START_GROUP:
        return tag + payload + varint(number << 3 | END_GROUP)
    return tag + (varint(len(payload)) if wire_type == DELIMITED else b"") + payload


def unknown_field(rng, number=None):
    inner = tagged(1, VARINT, b"\1") + tagged(2, START_GROUP, b"")
    payloads = {
        VARINT: varint(-5),
        FIXED64: bytes(8),
        DELIMITED: b"abc",
        START_GROUP: inner,
        FIXED32: bytes(4),
    }
    return tagged(number or rng.choice(UNUSED_NUMBERS), *rng.choice(list(payloads.items())))


def random_body(rng, descriptor, depth=0):
    """Fields come in any order and any number of times, packed or not, among unknown ones."""
    is_entry = descriptor.GetOptions().map_entry
    parts = [unknown_field(rng)] if not is_entry and rng.random() < 0.2 else []
    for field in descriptor.fields:
        times = [0, 1, 1, 1] if is_entry and field.enum_type else [0, 1, 1, 1, 2, 3]
        for _ in range(0 if field.message_type and depth > 3 else rng.choice(times)):
            wire_type = WIRE_TYPES.get(field.type, VARINT)
            if is_repeated(field) and wire_type not in (DELIMITED, START_GROUP) and rng.random() < 0.5:
                packed = b"".join(_payload(rng, field, depth) for _ in range(rng.choice([0, 1, 3, 20])))
                parts.append(tagged(field.number, DELIMITED, packed))
            else:
                parts.append(tagged(field.number, wire_type, _payload(rng, field, depth)))
        if not is_entry and field.type != Field.TYPE_GROUP and rng.random() < 0.05:
            parts.append(tagged(field.number, START_GROUP, b""))  # The wrong wire type makes it unknown.
    rng.shuffle(parts)
    return b"".join(parts)


def _payload(rng, field, depth):
    wire_type = WIRE_TYPES.get(field.type, VARINT)
    if field.message_type:
        return random_body(rng, field.message_type, depth + 1)
    if wire_type == DELIMITED:
        return rng.choice(TEXTS)
    if field.type in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE):
        return struct.pack("<f" if wire_type == FIXED32 else "<d", rng.choice(REALS))
    number = rng.choice([*SYMBOLS, 3, 127, -(2**31)] if field.enum_type else INTEGERS)
    if wire_type == VARINT:
        return varint(number, rng.choice([0, 0, 0, 2]))
    return number.to_bytes(8, "little", signed=True)[: 4 if wire_type == FIXED32 else 8]
