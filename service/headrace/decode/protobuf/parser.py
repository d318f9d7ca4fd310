"""Turns .proto text into a descriptor, since text is the one form that every registry serves in full.

It keeps what decides how a message is read or written. Services and most options are passed over.
Type names are left as they are written: the descriptor pool resolves them, and refuses what is invalid.
"""

import re
from typing import Any

from confluent_kafka.schema_registry.confluent import meta_pb2
from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor_pb2 import DescriptorProto, Edition, EnumDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field

from headrace.decode.format import MAX_SCHEMA_BYTES
from headrace.errors import SchemaError
from headrace.features.naming import MAX_NESTING
from headrace.text import byte_size

_TOKEN = re.compile(
    r"""[\s\ufeff]+ | //[^\n]* | /\*.*?\*/
    | ( "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+'
        | \.?\d[\d.]*+[eE][-+]\d+ | [\w.]+ | /\*.* | ["'].* | . )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_NAME = re.compile(r"\.?[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_MAX_SHOWN_CHARS = 30

_SCALARS = {
    name.removeprefix("TYPE_").lower(): number
    for name, number in Field.Type.items()
    if number not in (Field.TYPE_GROUP, Field.TYPE_MESSAGE, Field.TYPE_ENUM)
}
_INTEGERS = {number for name, number in _SCALARS.items() if name.endswith(("32", "64"))}
_LABELS = {name.removeprefix("LABEL_").lower(): number for name, number in Field.Label.items()}
_KEPT_OPTIONS = ("features", "map_entry", "allow_alias", "packed", "message_set_wire_format")
_FIELD_META = meta_pb2.field_meta.full_name  # type: ignore[attr-defined]
_VISIBILITIES = ("export", "local")
_NUMBER_RANGE = range(-(2**31), 2**31)
_MAX_FIELD_NUMBER = 2**29 - 1
_OPTIONS_TYPE = re.compile(r"\.?google\.protobuf\.\w+Options")


class _Tokenizer:
    """Splits .proto text into words, numbers, strings and punctuation."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._matches = (match for match in _TOKEN.finditer(text) if match[1])
        self._position = 0
        self.next = ""
        """The token that `take` will give. It is empty at the end."""
        self._advance()

    def take(self) -> str:
        if not (token := self.next):
            raise self.error("more")
        self._advance()
        return token

    def accept(self, token: str) -> bool:
        """Take the next token if it is this one."""
        return self.next == token and bool(self.take())

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(repr(token))

    def name(self) -> str:
        """A name may hold dots, and a line may break after one."""
        name = self.take() if self.next.endswith(".") else ""
        if not _NAME.fullmatch(name + self.next):
            raise self.error("a name")
        return name + self.take()

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        if not re.fullmatch(r"0[xX][\da-fA-F]{1,16}|0[0-7]{0,22}|[1-9]\d{0,19}", self.next):
            raise self.error("a whole number")
        digits = self.take()
        return sign * int(digits, 8 if digits.isdigit() and digits.startswith("0") else 0)

    @property
    def at_string(self) -> bool:
        return len(self.next) > 1 and self.next[0] in "\"'" and self.next[0] == self.next[-1]

    def string(self) -> bytes:
        """Strings that follow each other are one."""
        if not self.at_string:
            raise self.error("a string")
        parts = []
        while self.at_string:
            parts.append(text_encoding.CUnescape(self.take()[1:-1]))
        return b"".join(parts)

    def until(self, *ends: str) -> list[str]:
        """Take the tokens before the first of `ends` that is outside all brackets."""
        taken: list[str] = []
        closing: list[str] = []
        while closing or self.next not in ends:
            if not self.next:
                raise self.error(repr(closing[-1] if closing else ends[0]))
            taken.append(token := self.take())
            if token in _CLOSING:
                closing.append(_CLOSING[token])
            elif closing and token == closing[-1]:
                closing.pop()
        return taken

    def error(self, expected: str) -> SchemaError:
        line = self._text.count("\n", 0, self._position) + 1
        found = repr(self.next[:_MAX_SHOWN_CHARS]) if self.next else "the end"
        return SchemaError(f"line {line}: expected {expected}, and found {found}")

    def _advance(self) -> None:
        match = next(self._matches, None)
        self.next, self._position = (match[1], match.start()) if match else ("", len(self._text))


def parse_proto(text: str) -> FileDescriptorProto:
    """Raises SchemaError with the line, or ValueError for a string that has a bad escape."""
    if len(text) > MAX_SCHEMA_BYTES:
        raise SchemaError(f"as text, is past the limit of {byte_size(MAX_SCHEMA_BYTES)}")
    return _ProtoParser(_Tokenizer(text)).parse()


class _ProtoParser:
    def __init__(self, tokens: _Tokenizer) -> None:
        self._tokens = tokens
        self._file = FileDescriptorProto()
        self._depth = 0

    def parse(self) -> FileDescriptorProto:
        tokens, file = self._tokens, self._file
        while tokens.next:
            if tokens.next in _VISIBILITIES:
                tokens.take()
            if tokens.accept("syntax"):
                tokens.expect("=")
                file.syntax = tokens.string().decode()
            elif tokens.accept("edition"):
                tokens.expect("=")
                if (edition := "EDITION_" + tokens.next.strip("\"'")) not in Edition.keys():  # noqa: SIM118
                    raise tokens.error("an edition that the protobuf library knows")
                tokens.take()
                file.syntax, file.edition = "editions", Edition.Value(edition)
            elif tokens.accept("package"):
                file.package = tokens.name()
            elif tokens.accept("import"):
                self._import()
            elif tokens.accept("message"):
                self._message(file.message_type.add(name=tokens.name()))
            elif tokens.accept("enum"):
                self._enum(file.enum_type.add(name=tokens.name()))
            elif tokens.accept("extend"):
                self._extend(file.extension, file.message_type)
            elif tokens.accept("service"):
                self._skip_block()
            elif not self._option_or_nothing(file):
                raise tokens.error("a declaration")
        return file

    def _import(self) -> None:
        kind = "" if self._tokens.at_string else self._tokens.take()
        name = self._tokens.string().decode()
        if kind == "public":
            self._file.public_dependency.append(len(self._file.dependency))
        if kind != "option":
            self._file.dependency.append(name)

    def _message(self, message: DescriptorProto) -> None:
        tokens = self._tokens
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise tokens.error(f"no more than {MAX_NESTING} levels of messages")
        tokens.expect("{")
        entries: list[DescriptorProto] = []
        while not tokens.accept("}"):
            if self._option_or_nothing(message):
                continue
            word = tokens.name()
            if word in _VISIBILITIES and tokens.next in ("message", "enum"):
                word = tokens.take()
            if word == "message":
                self._message(message.nested_type.add(name=tokens.name()))
            elif word == "enum":
                self._enum(message.enum_type.add(name=tokens.name()))
            elif word == "oneof":
                self._oneof(message)
            elif word == "extend":
                self._extend(message.extension, message.nested_type)
            elif word == "reserved":
                self._ranges(message.reserved_range)
            elif word == "extensions":
                self._ranges(message.extension_range)
            elif word == "map" and tokens.accept("<"):
                entries.append(self._map(message))
            else:
                self._field(message.field, message.nested_type, word)
        # Confluent's message indexes count the types that the text declares, so those of maps come last.
        message.nested_type.extend(entries)
        for field in message.field:
            if field.proto3_optional:
                field.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=_optional_oneof_name(message, field))
        self._depth -= 1

    def _oneof(self, message: DescriptorProto) -> None:
        index, oneof = len(message.oneof_decl), message.oneof_decl.add(name=self._tokens.name())
        self._tokens.expect("{")
        while not self._tokens.accept("}"):
            if not self._option_or_nothing(oneof):
                field = self._field(message.field, message.nested_type, self._tokens.name())
                field.oneof_index = index
                field.ClearField("proto3_optional")

    def _map(self, message: DescriptorProto) -> DescriptorProto:
        entry = DescriptorProto()
        entry.options.map_entry = True
        for number, (name, end) in enumerate([("key", ","), ("value", ">")], 1):
            _set_type(
                entry.field.add(name=name, number=number, label=Field.LABEL_OPTIONAL), self._tokens.name()
            )
            self._tokens.expect(end)
        field = message.field.add(label=Field.LABEL_REPEATED)
        self._name_and_number(field)
        entry.name = "".join(part[:1].upper() + part[1:] for part in field.name.split("_")) + "Entry"
        field.type, field.type_name = Field.TYPE_MESSAGE, entry.name
        self._tokens.expect(";")
        return entry

    def _extend(self, fields: Any, types: Any) -> None:
        extended = self._tokens.name()
        if _OPTIONS_TYPE.fullmatch(extended):  # It declares custom options, which no message holds.
            self._skip_block()
            return
        self._tokens.expect("{")
        while not self._tokens.accept("}"):
            if not self._tokens.accept(";"):
                self._field(fields, types, self._tokens.name()).extendee = extended

    def _ranges(self, ranges: Any) -> None:
        """Parse `1, 5 to 9, 20 to max`. Names and options are passed over."""
        tokens = self._tokens
        while tokens.next[:1].isdigit():
            first = last = tokens.integer()
            if tokens.accept("to"):
                last = _MAX_FIELD_NUMBER if tokens.accept("max") else tokens.integer()
            if max(first, last) + 1 not in _NUMBER_RANGE:
                raise tokens.error("the number before this to fit 32 bits")
            ranges.add(start=first, end=last + 1)
            tokens.accept(",")
        tokens.until(";")

    def _field(self, fields: Any, types: Any, word: str) -> Field:
        """Add it to `fields`, and a group's type to `types`."""
        field: Field = fields.add(label=_LABELS.get(word, Field.LABEL_OPTIONAL))
        if word == "optional" and self._file.syntax == "proto3":
            field.proto3_optional = True
        type_name = self._tokens.name() if word in _LABELS else word
        _set_type(field, type_name)
        self._name_and_number(field)
        if type_name == "group" and self._tokens.next == "{":
            field.type, field.type_name, field.name = Field.TYPE_GROUP, field.name, field.name.lower()
            self._message(types.add(name=field.type_name))
        else:
            self._tokens.expect(";")
        return field

    def _name_and_number(self, target: Any) -> None:
        """Parse `name = number [options]`, for a field or an enum's value."""
        tokens = self._tokens
        target.name = tokens.name()
        tokens.expect("=")
        if (number := tokens.integer()) not in _NUMBER_RANGE:
            raise tokens.error("the number before this to fit 32 bits")
        target.number = number
        if tokens.accept("["):
            while not tokens.accept("]"):
                self._option(target, ",", "]")
                tokens.accept(",")

    def _enum(self, enum: EnumDescriptorProto) -> None:
        self._tokens.expect("{")
        while not self._tokens.accept("}"):
            if self._tokens.accept("reserved"):
                self._tokens.until(";")
            elif not self._option_or_nothing(enum):
                self._name_and_number(enum.value.add())

    def _option_or_nothing(self, target: Any) -> bool:
        """Take an `option` statement or an empty one, if that is what comes next."""
        if self._tokens.accept("option"):
            self._option(target, ";")
        return self._tokens.accept(";")

    def _option(self, target: Any, *ends: str) -> None:
        tokens = self._tokens
        name = "".join(tokens.until("="))
        tokens.expect("=")
        if isinstance(target, Field) and name == "default":
            target.default_value = self._default(target)
        elif isinstance(target, Field) and name == "json_name":
            target.json_name = tokens.string().decode()
        else:
            value = " ".join(tokens.until(*ends))
            if path := _kept_option_path(name):
                try:
                    text_format.Merge(f"{' { '.join(path)}: {value}{' }' * (len(path) - 1)}", target.options)
                except (text_format.ParseError, RecursionError):
                    if path[0] in _KEPT_OPTIONS:  # Confluent's tags are used only for a warning.
                        raise tokens.error(f"a valid value for {name} before this") from None

    def _default(self, field: Field) -> str:
        """The default's text, in the form that a descriptor holds."""
        tokens = self._tokens
        if tokens.at_string and not field.type_name:
            value = tokens.string()
            return text_encoding.CEscape(value, False) if field.type == Field.TYPE_BYTES else value.decode()
        if field.type in _INTEGERS:
            return str(tokens.integer())
        return "".join(tokens.until(",", "]")).strip("\"'")

    def _skip_block(self) -> None:
        self._tokens.until("{")
        self._tokens.take()
        self._tokens.until("}")
        self._tokens.take()


def _set_type(field: Field, name: str) -> None:
    if name in _SCALARS:
        field.type = _SCALARS[name]
    else:
        field.type_name = name


def _kept_option_path(name: str) -> list[str]:
    """The option's path as the text format names it, or nothing for one that is passed over."""
    extension, _, inside = name.lstrip("(.").partition(")")
    if extension == _FIELD_META:
        return [f"[{extension}]", *filter(None, inside.split("."))]
    return name.split(".") if name.split(".")[0] in _KEPT_OPTIONS and "(" not in name else []


def _optional_oneof_name(message: DescriptorProto, field: Field) -> str:
    """A proto3 `optional` field is alone in a oneof, whose name must be no other member's."""
    taken = {each.name for each in message.field} | {each.name for each in message.oneof_decl}
    name = field.name if field.name.startswith("_") else f"_{field.name}"
    while name in taken:
        name = f"X{name}"
    return name
