"""The protobuf types `tf.train.Example` and `SequenceExample`, without TensorFlow."""

from functools import cache

from google.protobuf import message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message

from headrace.features.feature import DType

LIST_NAMES = {DType.BYTES: "bytes_list", DType.FLOAT32: "float_list", DType.INT64: "int64_list"}

_DESCRIPTOR = """
name: "example.proto" package: "tensorflow" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 }
  oneof_decl { name: "kind" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry"
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
    options { map_entry: true }
  }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type {
  name: "FeatureList" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Feature" }
}
message_type {
  name: "Entries"
  field { name: "context" number: 1 type_name: "Context" }
  field { name: "feature_lists" number: 2 type_name: "Lists" }
  nested_type { name: "Context" field { name: "entry" number: 1 label: LABEL_REPEATED type_name: "One" } }
  nested_type { name: "Lists" field { name: "entry" number: 1 label: LABEL_REPEATED type_name: "Steps" } }
  nested_type {
    name: "One"
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
  }
  nested_type {
    name: "Steps"
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "FeatureList" }
  }
}
"""


def example_class() -> type[Message]:
    return _message_class("Example")


def entries_class() -> type[Message]:
    """A SequenceExample whose maps are lists, since a map would set aside an entry with an unknown field."""
    return _message_class("Entries")


@cache
def _message_class(name: str) -> type[Message]:
    pool = DescriptorPool()  # The default one would clash with TensorFlow's own.
    pool.Add(text_format.Parse(_DESCRIPTOR, FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"tensorflow.{name}"))
