"""Finds a message type in descriptors from a registry, from descriptor set files or from a dataset."""

import base64
import importlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Self

from confluent_kafka.schema_registry.confluent import meta_pb2
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from headrace.decode.format import MAX_SCHEMA_BYTES, SchemaSource
from headrace.decode.protobuf.parser import parse_proto
from headrace.errors import Fault, Reason, SchemaError
from headrace.text import byte_size, did_you_mean

_VERSION, _EVOLVED_VERSION = 1, 2
_BASE64 = re.compile(r"[A-Za-z0-9+/]*={0,2}")
_UNNAMED_FILE = "schema.proto"
_PROTOC = "protoc --include_imports --descriptor_set_out=FILE"

# Registries take these imports for granted, and serializers do not send them.
_BUILT_IN = re.compile(r"(google/protobuf|google/type|confluent|confluent/types?)/\w+\.proto")


class ProtoFiles:
    """Some .proto files with all that they import. The last one is the main one."""

    def __init__(self, files: Iterable[FileDescriptorProto], fallback: "ProtoFiles | None" = None) -> None:
        """An import that is not among the files is looked for in `fallback`."""
        given = {file.name: file for file in files}
        if not given:
            raise SchemaError("the descriptor set holds no file")
        self._main = given[next(reversed(given))]
        others = {file.name: file for file in fallback._files} if fallback else None
        self._files: list[FileDescriptorProto] = _with_imports(given, others)
        if sum(file.ByteSize() for file in self._files) > MAX_SCHEMA_BYTES:
            raise SchemaError(f"the descriptors are past the limit of {byte_size(MAX_SCHEMA_BYTES)}")
        self._pool = DescriptorPool()
        for file in self._files:
            try:
                self._pool.Add(file)
            except TypeError as error:
                raise SchemaError(f"{file.name} is invalid: {error}") from None

    @classmethod
    def from_paths(cls, paths: Sequence[Path]) -> Self:
        return cls(file for path in paths for file in _read_set(path))

    @classmethod
    def from_source(cls, source: SchemaSource, fallback: "ProtoFiles | None" = None) -> Self:
        return cls(parse_source(source), fallback)

    def top_level_names(self) -> list[str]:
        return [self._qualified(message.name) for message in self._main.message_type]

    def by_name(self, name: str) -> Descriptor:
        """A full name, or one within the main file's package."""
        for candidate in (name.lstrip("."), self._qualified(name)):
            with suppress(KeyError):
                found: Descriptor = self._pool.FindMessageTypeByName(candidate)
                return found
        names = self.top_level_names()
        hint = did_you_mean(name, names) or f"; {self._main.name} has {', '.join(names) or 'none'}"
        raise SchemaError(f"there is no message type {name!r}{hint}")

    def by_indexes(self, indexes: Sequence[int]) -> Descriptor:
        """The indexes come from a message, so wrong ones are its fault and not the schema's."""
        choices: Sequence[DescriptorProto] = self._main.message_type
        path = []
        for index in indexes:
            if not 0 <= index < len(choices):
                raise Fault(
                    Reason.BAD_INDEX, f"the message indexes {list(indexes)} name no type in its schema"
                )
            path.append(choices[index].name)
            choices = choices[index].nested_type
        return self.by_name(self._qualified(".".join(path)))

    def source(self, message: Descriptor) -> SchemaSource:
        """The type's file and its imports, in the form in which a producer registers them."""
        by_name = {file.name: file for file in self._files}
        own = by_name[message.file.name]
        imported = _with_imports({own.name: own}, by_name)[:-1]
        references = [(file.name, _base64(file)) for file in imported if not _BUILT_IN.fullmatch(file.name)]
        choices: Sequence[DescriptorProto] = own.message_type
        indexes = []
        for name in name_in_package(message).split("."):
            indexes.append([choice.name for choice in choices].index(name))
            choices = choices[indexes[-1]].nested_type
        return SchemaSource(_base64(own), tuple(references), tuple(indexes))

    def to_text(self, message: Descriptor, evolved: dict[str, Any] | None = None) -> str:
        """`evolved` is what the type has become, if writers have extended it."""
        files = [_base64(file) for file in self._files]
        stored = {"version": _VERSION, "message_type": message.full_name, "files": files}
        return json.dumps(stored | {"version": _EVOLVED_VERSION, "evolved": evolved} if evolved else stored)

    @classmethod
    def from_text(cls, text: str) -> tuple[Self, Descriptor, dict[str, Any] | None]:
        stored = json.loads(text)
        if stored["version"] > _EVOLVED_VERSION:
            raise SchemaError("the dataset's Protobuf schema was stored by a newer Headrace")
        files = cls(_parse("", file) for file in stored["files"])
        return files, files.by_name(stored["message_type"]), stored.get("evolved")

    def _qualified(self, name: str) -> str:
        return f"{self._main.package}.{name}".lstrip(".")


def parse_source(source: SchemaSource) -> list[FileDescriptorProto]:
    return [_parse(name, text) for name, text in [*source.references, ("", source.text)]]


def name_in_package(message: Descriptor) -> str:
    return str(message.full_name.removeprefix(message.file.package).lstrip("."))


def _read_set(path: Path) -> Sequence[FileDescriptorProto]:
    try:
        files = FileDescriptorSet.FromString(path.read_bytes()).file
    except OSError as error:
        raise SchemaError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise SchemaError(f"{path} is not a descriptor set. Make one with `{_PROTOC}`") from None
    for file in files:
        file.ClearField("source_code_info")  # Editing a comment is no change of schema.
    return files


def _base64(file: FileDescriptorProto) -> str:
    return base64.b64encode(file.SerializeToString()).decode()


def _parse(name: str, text: str) -> FileDescriptorProto:
    """.proto text, or a descriptor in base64. An import goes by its reference's name, whatever its own."""
    try:
        is_descriptor = _BASE64.fullmatch(text)
        file = FileDescriptorProto.FromString(base64.b64decode(text)) if is_descriptor else parse_proto(text)
    except (ValueError, DecodeError):
        raise SchemaError(f"{name or 'the schema'} is neither .proto text nor a descriptor") from None
    except SchemaError as error:
        raise SchemaError(f"{name or 'the schema'}, {error}") from None
    if name or not file.name:
        file.name = name or _UNNAMED_FILE
    return file


def _with_imports(
    wanted: dict[str, FileDescriptorProto], others: dict[str, FileDescriptorProto] | None = None
) -> list[FileDescriptorProto]:
    """The files and all that they import, each after those that it needs."""
    files, unvisited = dict(wanted), list(wanted.values())
    while unvisited:
        importer = unvisited.pop()
        if not all(isinstance(name, str) for name in (importer.name, *importer.dependency)):
            raise SchemaError("a file name in the descriptors is not UTF-8")  # The library then gives bytes.
        for name in importer.dependency:
            if name not in files:
                files[name] = (others or {}).get(name) or _built_in(name, importer.name)
                unvisited.append(files[name])
    try:
        order = TopologicalSorter({name: file.dependency for name, file in files.items()}).static_order()
        return [files[name] for name in order]
    except CycleError as cycle:
        raise SchemaError(f"the files import each other: {', '.join(cycle.args[1])}") from None


def _built_in(name: str, importer: str) -> FileDescriptorProto:
    if _BUILT_IN.fullmatch(name):
        package = "confluent_kafka.schema_registry." if name.startswith("confluent/") else ""
        with suppress(ImportError):
            module = importlib.import_module(package + name.removesuffix(".proto").replace("/", ".") + "_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    raise SchemaError(f"{importer} imports {name}, which is missing. For a file, use `{_PROTOC}`")


_FIELD_META: Any = meta_pb2.field_meta  # type: ignore[attr-defined]


def tagged_fields(source: SchemaSource) -> Iterator[tuple[str, list[str]]]:
    for file in parse_source(source):
        yield from _fields(file.message_type)


def _fields(messages: Iterable[DescriptorProto]) -> Iterator[tuple[str, list[str]]]:
    for message in messages:
        if not message.options.map_entry:
            for field in message.field:
                yield str(field.name), list(field.options.Extensions[_FIELD_META].tags)
            yield from _fields(message.nested_type)
