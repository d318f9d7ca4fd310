"""Which of a writer's types and fields are the reader's, and can be read as them."""

from typing import NamedTuple

from google.protobuf.descriptor import FieldDescriptor

from headrace.decode.protobuf import kernel as ops
from headrace.decode.protobuf.nodes import FieldNode
from headrace.decode.protobuf.types import Field, MessageType
from headrace.errors import OtherType
from headrace.kernels import wire


class Encoding(NamedTuple):
    name: str
    family: type
    """A field's type may change within this."""
    op: int
    wire_type: int


ENCODINGS = {
    FieldDescriptor.TYPE_BOOL: Encoding("bool", int, ops.BOOL, wire.VARINT),
    FieldDescriptor.TYPE_INT32: Encoding("int32", int, ops.INT32, wire.VARINT),
    FieldDescriptor.TYPE_UINT32: Encoding("uint32", int, ops.UINT32, wire.VARINT),
    FieldDescriptor.TYPE_SINT32: Encoding("sint32", int, ops.SINT32, wire.VARINT),
    FieldDescriptor.TYPE_FIXED32: Encoding("fixed32", int, ops.UINT32, wire.FIXED32),
    FieldDescriptor.TYPE_SFIXED32: Encoding("sfixed32", int, ops.INT32, wire.FIXED32),
    FieldDescriptor.TYPE_INT64: Encoding("int64", int, ops.INT64, wire.VARINT),
    FieldDescriptor.TYPE_UINT64: Encoding("uint64", int, ops.UINT64, wire.VARINT),
    FieldDescriptor.TYPE_SINT64: Encoding("sint64", int, ops.SINT64, wire.VARINT),
    FieldDescriptor.TYPE_FIXED64: Encoding("fixed64", int, ops.UINT64, wire.FIXED64),
    FieldDescriptor.TYPE_SFIXED64: Encoding("sfixed64", int, ops.INT64, wire.FIXED64),
    FieldDescriptor.TYPE_ENUM: Encoding("enum", int, ops.INT32, wire.VARINT),
    FieldDescriptor.TYPE_FLOAT: Encoding("float", float, ops.FLOAT, wire.FIXED32),
    FieldDescriptor.TYPE_DOUBLE: Encoding("double", float, ops.DOUBLE, wire.FIXED64),
    FieldDescriptor.TYPE_STRING: Encoding("string", bytes, ops.TEXT, wire.DELIMITED),
    FieldDescriptor.TYPE_BYTES: Encoding("bytes", bytes, ops.TEXT, wire.DELIMITED),
    FieldDescriptor.TYPE_MESSAGE: Encoding("message", bytes, ops.CAPTURE, wire.DELIMITED),
    FieldDescriptor.TYPE_GROUP: Encoding("group", bytes, ops.CAPTURE, wire.START_GROUP),
}


def check_same_type(writer: MessageType, reader: MessageType) -> None:
    """A type may move to another package. Unrelated types often share a name, so its fields must agree."""
    is_namesake = writer.name_in_package == reader.name_in_package
    if writer.full_name != reader.full_name and not (is_namesake and _fields_agree(writer, reader)):
        raise OtherType(
            f"the message's type is {writer.full_name}, and the dataset holds {reader.full_name}"
            f"{', which has other fields' if is_namesake else ''}. "
            "`message_type` chooses the type of a new dataset"
        )


def mismatch(node: FieldNode, written: Field, lossless: bool) -> str | None:
    """Why the writer's field cannot be read as the reader's, if it cannot.

    With `lossless`, a change is refused where Protobuf's rules would read it by losing values.
    """
    read = node.field
    if not _is_readable(read, written) or (lossless and _loses_values(read, written)):
        return f"is written as {_describe(written)} and read as {_describe(read)}"
    if node.inner and written.message and not _is_same_inner_type(written.message, node.inner.type):
        names = written.message.full_name, node.inner.type.full_name
        return "is written as {} and read as {}, which has other fields".format(*names)
    return None


def _is_readable(read: Field, written: Field) -> bool:
    _, family, op, wire_type = ENCODINGS[written.type]
    has_string = FieldDescriptor.TYPE_STRING in (written.type, read.type)
    return not (
        family != ENCODINGS[read.type].family
        or (has_string and (written.is_message or read.is_message))
        or (read.enum and (wire_type != wire.VARINT or op in (ops.SINT32, ops.SINT64)))
        or (family is not bytes and written.is_repeated and not read.is_repeated)
    )


def _loses_values(read: Field, written: Field) -> bool:
    becomes_bool = read.type == FieldDescriptor.TYPE_BOOL != written.type
    return becomes_bool or (written.is_repeated and not read.is_repeated)


def _is_same_inner_type(writer: MessageType, reader: MessageType) -> bool:
    """The field's number already ties the two together, so the type may also have been renamed."""
    return (
        writer.full_name == reader.full_name
        or writer.is_map_entry
        or reader.is_map_entry
        or not (writer.highest_number and reader.highest_number)
        or _fields_agree(writer, reader)
    )


def _fields_agree(writer: MessageType, reader: MessageType) -> bool:
    pairs = [
        (each, reader.fields[number]) for number, each in writer.fields.items() if number in reader.fields
    ]
    return {first.name == second.name for first, second in pairs if not first.is_extension} == {True}


def _describe(field: Field) -> str:
    return ("repeated " if field.is_repeated else "") + ENCODINGS[field.type].name
