"""Messages under schemas that a registry serves as .proto text. The protobuf library encodes them."""

from google.protobuf import text_format
from google.protobuf.message_factory import GetMessageClass

from headrace.config import TopicConfig
from headrace.decode.format import SchemaSource
from headrace.decode.protobuf.descriptors import ProtoFiles
from headrace.decode.protobuf.format import ProtobufFormat
from tests.decode.support import prefixed

PROTO2, PROTO3 = 'syntax = "proto2";', 'syntax = "proto3";'


def source(text):
    """Of the first type. The syntax is proto3 unless the text says otherwise."""
    return SchemaSource(text if text.startswith("syntax") else PROTO3 + text, message_indexes=(0,))


def reader_for(text, **config):
    return ProtobufFormat(TopicConfig(format="protobuf", **config)).infer(source(text), None)


def body(text, fields):
    """The fields are in Protobuf's text format."""
    descriptor = ProtoFiles.from_source(source(text)).by_indexes([0])
    message = text_format.Parse(fields, GetMessageClass(descriptor)(), descriptor_pool=descriptor.file.pool)
    return message.SerializeToString()


def framed(registry, text, fields, subject="unrelated"):
    """Under the default subject, the first good message gives the reader schema."""
    return prefixed(registry.register(subject, source(text).text, "PROTOBUF"), b"\0" + body(text, fields))
