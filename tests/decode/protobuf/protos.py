"""Compiles the common part of the .proto language, so that tests read like schemas and need no protoc."""

import re

from google.protobuf import descriptor_pb2, duration_pb2, struct_pb2, timestamp_pb2, wrappers_pb2
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

WELL_KNOWN = [
    descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    for module in (duration_pb2, struct_pb2, timestamp_pb2, wrappers_pb2)
]
LABELS = ("optional", "required", "repeated")


def compiled(text, name="events.proto"):
    """The syntax is proto3 unless the text says otherwise."""
    words = _Words(re.findall(r'"[^"]*"|[-\w.]+|[{}]', re.sub(r"//.*", "", text)))
    file = descriptor_pb2.FileDescriptorProto(name=name, syntax="proto3")
    for word in words:
        if word == "message":
            _message(file.message_type.add(name=words.take()), words, file.syntax)
        elif word == "enum":
            _enum(file.enum_type.add(name=words.take()), words)
        elif word == "import":
            file.dependency.append(words.take())
        else:
            setattr(file, word, words.take())
    return file


def message_class(name, *files):
    pool = DescriptorPool()
    for file in (*WELL_KNOWN, *files):
        pool.Add(file)
    return GetMessageClass(pool.FindMessageTypeByName(name))


def save_set(path, *files):
    path.write_bytes(descriptor_pb2.FileDescriptorSet(file=files).SerializeToString())
    return path


class _Words:
    def __init__(self, words):
        self.rest = words[::-1]

    def __iter__(self):
        while self.rest:
            yield self.take()

    def take(self):
        return self.rest.pop().strip('"')

    def block(self):
        assert self.take() == "{"
        return iter(self.take, "}")


def _enum(enum, words):
    for word in words.block():
        enum.value.add(name=word, number=int(words.take()))
    if len({value.number for value in enum.value}) < len(enum.value):
        enum.options.allow_alias = True


def _message(message, words, syntax):
    for word in words.block():
        if word == "message":
            _message(message.nested_type.add(name=words.take()), words, syntax)
        elif word == "enum":
            _enum(message.enum_type.add(name=words.take()), words)
        elif word == "oneof":
            message.oneof_decl.add(name=words.take())
            for kind in words.block():
                _field(message, "optional", kind, words, syntax).oneof_index = len(message.oneof_decl) - 1
        elif word == "map":
            _map(message, words)
        elif word in LABELS:
            field = _field(message, word, words.take(), words, syntax)
            if (word, syntax) == ("optional", "proto3"):
                field.proto3_optional = True
        else:
            _field(message, "optional", word, words, syntax)
    for field in message.field:
        if field.proto3_optional:
            field.oneof_index = len(message.oneof_decl)
            message.oneof_decl.add(name=f"_{field.name}")


def _field(message, label, kind, words, syntax):
    field = _add(message, label, kind, words.take(), int(words.take()))
    if kind == "group":
        field.type_name, field.name = field.name, field.name.lower()
        _message(message.nested_type.add(name=field.type_name), words, syntax)
    elif words.rest[-1] == "default":
        _, field.default_value = words.take(), words.take()
    return field


def _map(message, words):
    key, value, name, number = (words.take() for _ in range(4))
    entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
    entry.options.map_entry = True
    _add(entry, "optional", key, "key", 1)
    _add(entry, "optional", value, "value", 2)
    _add(message, "repeated", entry.name, name, int(number))


def _add(message, label, kind, name, number):
    is_built_in = kind.islower() and f"TYPE_{kind.upper()}" in Field.Type.keys()  # noqa: SIM118 - no dict.
    typed = {"type": f"TYPE_{kind.upper()}"} if is_built_in else {"type_name": kind}
    return message.field.add(name=name, number=number, label=f"LABEL_{label.upper()}", **typed)
