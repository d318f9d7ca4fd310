"""The messages that describe chunks. TensorFlow's wheel has no classes for them, so they are built here."""

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

from headrace.errors import HeadraceError

SPLITTER_VERSION = 1
JOIN_VERSION = 0

# The values of ChunkInfo.type.
MESSAGE_CHUNK = 1
BYTES_CHUNK = 2

_PACKAGE = "tensorflow.proto_splitter"

# Each field is (number, type, name). A type may start with "repeated", or with the name of its oneof.
_MESSAGES = {
    "ChunkMetadata": [
        (1, "VersionDef", "version"),
        (2, "repeated ChunkInfo", "chunks"),
        (3, "ChunkedMessage", "message"),
    ],
    "VersionDef": [
        (1, "int32", "splitter_version"),
        (2, "int32", "join_version"),
        (3, "repeated int32", "bad_consumers"),
    ],
    "ChunkInfo": [(1, "int32", "type"), (2, "uint64", "size"), (3, "uint64", "offset")],
    "ChunkedMessage": [
        (1, "own_chunk uint64", "chunk_index"),
        (2, "repeated ChunkedField", "chunked_fields"),
    ],
    "ChunkedField": [(1, "repeated FieldIndex", "field_tag"), (3, "ChunkedMessage", "message")],
    "FieldIndex": [(1, "kind uint32", "field"), (2, "kind MapKey", "map_key"), (3, "kind uint64", "index")],
    "MapKey": [
        (1, "type string", "s"),
        (2, "type bool", "boolean"),
        (3, "type uint32", "ui32"),
        (4, "type uint64", "ui64"),
        (5, "type int32", "i32"),
        (6, "type int64", "i64"),
    ],
    # Headrace's own: what ends a chunked message on Kafka.
    "Manifest": [
        (1, "ChunkMetadata", "metadata"),
        (2, "string", "message_type"),
        (3, "bytes", "descriptors"),
    ],
}


class MergeError(HeadraceError):
    """Chunks, or a description of them, that do not fit the message they are merged into."""


def _add_field(message: DescriptorProto, number: int, declaration: str, name: str) -> None:
    qualifier, _, kind = declaration.rpartition(" ")
    field = message.field.add(name=name, number=number, label=FieldDescriptorProto.LABEL_OPTIONAL)
    if kind in _MESSAGES:
        field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
    else:
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    if qualifier == "repeated":
        field.label = FieldDescriptorProto.LABEL_REPEATED
    elif qualifier:
        field.oneof_index = 0
        if not message.oneof_decl:
            message.oneof_decl.add(name=qualifier)


def _build_classes() -> dict[str, Any]:
    file = FileDescriptorProto(name="chunk.proto", package=_PACKAGE, syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field in fields:
            _add_field(message, *field)
    # A pool of its own, so that a program may also load TensorFlow's chunk.proto.
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _build_classes()

ChunkMetadata: Any = _CLASSES[f"{_PACKAGE}.ChunkMetadata"]
ChunkedMessage: Any = _CLASSES[f"{_PACKAGE}.ChunkedMessage"]
Manifest: Any = _CLASSES[f"{_PACKAGE}.Manifest"]


def new_metadata() -> Any:
    return ChunkMetadata(version={"splitter_version": SPLITTER_VERSION, "join_version": JOIN_VERSION})


def check_version(metadata: Any) -> None:
    version = metadata.version
    if version.join_version > JOIN_VERSION or JOIN_VERSION in version.bad_consumers:
        raise MergeError(f"the chunks need a newer reader: this one has join version {JOIN_VERSION}")
