"""The features of a message, from what the protobuf library parses."""

import copy

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet

from headrace.config import Limits, TopicConfig
from headrace.decode.format import Bodies
from headrace.decode.protobuf.descriptors import ProtoFiles
from headrace.decode.protobuf.format import ProtobufReader
from headrace.decode.protobuf.types import is_repeated
from headrace.features.batch import Layout
from headrace.features.select import select_features
from tests.decode.protobuf.protos import message_class


class NoOpinion(Exception):
    """Protobuf's own implementations differ here."""


class Reference:
    def __init__(self, file, name="M0"):
        self.parse = message_class(name, file).FromString
        self._parse_loosely = message_class(name, _loosened(file)).FromString
        self._recursive_types = {}

    def is_well_formed(self, body):
        """Headrace passes strings on as bytes, so this does not ask for UTF-8."""
        try:
            self._parse_loosely(body)
        except DecodeError:
            return False
        return True

    def features(self, body):
        message = self.parse(body)
        return self._message("", message.DESCRIPTOR, message, self._parse_loosely(body), ())

    def comparable(self, row):
        """A message that is kept as bytes has many encodings, so give it the library's."""

        def again(value, kind):
            if isinstance(value, list):
                return [again(item, kind) for item in value]
            return kind.FromString(value).SerializeToString(deterministic=True)

        types = self._recursive_types
        return {name: again(value, types[name]) if name in types else value for name, value in row.items()}

    def _message(self, path, descriptor, message, loose, outer):
        """`message` is None under a null. `loose` is the same message with its maps in written order."""
        row, outer = {}, (*outer, descriptor)
        for field in descriptor.fields:
            name = path if "wrappers.proto" in descriptor.file.name else f"{path}.{field.name}".lstrip(".")
            pair = [None if each is None else getattr(each, field.name) for each in (message, loose)]
            if is_repeated(field):
                row |= self._repeated(name, field, *pair, outer)
                continue
            if field.has_presence:
                row[f"{name}-present"] = message is not None and message.HasField(field.name)
                if not row[f"{name}-present"] and not field.has_default_value:
                    pair = None, None
            row |= self._value(name, field, *pair, outer)
        return row

    def _repeated(self, name, field, values, loose, outer):
        if field.message_type and field.message_type.GetOptions().map_entry:
            key_field, value_field = field.message_type.fields

            def item(key=None, entry=None):
                value = None if entry is None else values[key.decode() if isinstance(key, bytes) else key]
                inside = self._value(f"{name}.value", value_field, value, entry and entry.value, outer)
                return self._value(f"{name}.key", key_field, key, None, outer) | inside

            items, blank = [item(*pair) for pair in _last_entries(values, loose).items()], item()
        else:
            items = [
                self._value(name, field, *pair, outer) for pair in zip(values or (), loose or (), strict=True)
            ]
            blank = self._value(name, field, None, None, outer)
        return {feature: [item[feature] for item in items] for feature in blank}

    def _value(self, name, field, value, loose, outer):
        if field.message_type in outer:
            self._recursive_types[name] = GetMessageClass(field.message_type)
            return {name: b"" if value is None else value.SerializeToString(deterministic=True)}
        if field.message_type:
            return self._message(name, field.message_type, value, loose, outer)
        if field.enum_type:
            symbols = [each.name for each in field.enum_type.values if each.number == value]
            value = "" if value is None else symbols[0] if symbols else str(value)
        elif value is None:
            is_real = field.cpp_type in (Field.CPPTYPE_FLOAT, Field.CPPTYPE_DOUBLE)
            value = b"" if field.cpp_type == Field.CPPTYPE_STRING else 0.0 if is_real else 0
        if isinstance(value, int):
            return {name: int(value) - 2**64 * (value >= 2**63)}
        return {name: value.encode() if isinstance(value, str) else value}


def _last_entries(values, entries):
    """By key, in the order in which each key was last written."""
    last = {}
    for entry in entries or ():
        if _unknown(entry):
            value_field = entry.DESCRIPTOR.fields_by_number[2]
            if _unknown(entry) != [(2, 0)] or not value_field.enum_type or entry.HasField("value"):
                raise NoOpinion("a map entry with unknown fields")
            continue  # Its value is outside a closed enum.
        if isinstance(entry.key, bytes) and entry.key.decode(errors="ignore").encode() != entry.key:
            raise NoOpinion("a proto2 key that is not UTF-8")
        last.pop(entry.key, None)
        last[entry.key] = entry
    assert len(last) == len(values or ())
    return last


def _unknown(message):
    return [(field.field_number, field.wire_type) for field in UnknownFieldSet(message)]


def _loosened(file):
    """Maps become lists of entries, and strings become bytes."""
    file = copy.deepcopy(file)
    messages = list(file.message_type)
    for message in messages:
        messages += message.nested_type
        message.ClearField("options")
        for field in message.field:
            if field.type == Field.TYPE_STRING:
                field.type = Field.TYPE_BYTES
            field.type_name = field.type_name.replace("StringValue", "BytesValue")
            if not field.type_name:
                field.ClearField("type_name")
    return file


def reader_of(file, evolves=False):
    files = ProtoFiles([file])
    return ProtobufReader(files, files.by_name("M0"), evolves=evolves)


def source_of(file):
    files = ProtoFiles([file])
    return files.source(files.by_name("M0"))


def selected(reader, **features):
    config = TopicConfig(features={"doubles": "float64", **features})
    return select_features(reader.features, config.features, reader.features)


def decoded_by(reader, bodies, writer, inferred, **features):
    """Headrace's reading, with no framing in between. Return the batch, and faults by index."""
    decoder = reader.decoder(Layout(selected(reader, **features)), Limits(), inferred)
    batch, faults, count = decoder.decode(Bodies.join(bodies), [decoder.compile(writer)])
    assert count == len(bodies)
    return batch, faults


def decoded(bodies, reader_file, writer_file, **features):
    return decoded_by(reader_of(reader_file), bodies, source_of(writer_file), False, **features)
