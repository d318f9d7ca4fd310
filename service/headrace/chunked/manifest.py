"""A split protobuf as the body of a group: its chunks, then a manifest that says how to merge them.

The manifest carries the type's descriptors, so merging needs neither a registry nor the topic's schema.
"""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError, Message

from headrace.chunked.merging import MAX_DEPTH, merge_serialized, merge_stored
from headrace.chunked.protos import Manifest, MergeError
from headrace.chunked.splitting import split_in_memory
from headrace.chunked.wire import FIXED32_BYTES, FIXED64_BYTES, WIRE_TYPE_BITS, WireType, serialize
from headrace.errors import Fault, Reason
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.varint import read_varint
from headrace.text import byte_size, printable

_MAX_MANIFEST_BYTES = 4 * 2**20
_MIN_PATH_STEP_BYTES = 4  # Each step can create a message.

# What the parser sets aside for a message, and for each field of its type.
_MESSAGE_BYTES = 32
_FIELD_BYTES = 16

_NUMBER_BITS = 32
_UNKNOWN = -1
_INVALID = -1


def split_body(message: Message, max_size: int) -> list[bytes]:
    """Return the chunks of a message, followed by their manifest."""
    chunks, metadata = split_in_memory(message, max_size)
    files: dict[str, Any] = {}
    _add_with_imports(message.DESCRIPTOR.file, files)
    descriptors = FileDescriptorSet()
    for file in files.values():
        descriptors.file.add().MergeFromString(file.serialized_pb)
    message_type = message.DESCRIPTOR.full_name
    manifest = Manifest(metadata=metadata, message_type=message_type, descriptors=serialize(descriptors))
    return [*chunks, serialize(manifest)]


def _add_with_imports(file: Any, files: dict[str, Any]) -> None:
    if file.name not in files:
        for imported in file.dependencies:
            _add_with_imports(imported, files)
        files[file.name] = file


def merge_body(body: bytes, manifest_size: int, max_parsed_bytes: int) -> bytes:
    """Merge a group's chunks, and return the serialized message. Raises a Fault."""
    if manifest_size > _MAX_MANIFEST_BYTES:
        raise Fault(Reason.OVER_LIMIT, f"the manifest passes the limit of {byte_size(_MAX_MANIFEST_BYTES)}")
    try:
        return _merge(memoryview(body)[:-manifest_size], body[-manifest_size:], max_parsed_bytes)
    except Fault:
        raise
    except MergeError as error:
        raise Fault(Reason.MALFORMED, f"the chunks do not merge: {printable(str(error))}") from None
    except Exception as error:
        # The sender chose the type, and odd ones fail in many ways: a field can even hide a method.
        detail = f"the chunks do not merge: the manifest's type cannot be used ({type(error).__name__})"
        raise Fault(Reason.MALFORMED, detail) from None


def _merge(chunk_bytes: memoryview, encoded_manifest: bytes, max_parsed_bytes: int) -> bytes:
    manifest = Manifest()
    merge_serialized(encoded_manifest, manifest, "the manifest")
    message_class, estimator = _load_type(manifest.descriptors, manifest.message_type)
    message, chunks = message_class(), _Chunks(chunk_bytes, manifest.metadata, estimator, max_parsed_bytes)
    merge_stored(manifest.metadata, chunks.take, message)
    if chunks.unused:
        raise MergeError(f"chunk {min(chunks.unused)} is never used")
    return serialize(message)


class _Chunks:
    """Hands out each chunk once and within a budget, so that a small group cannot grow without limit."""

    def __init__(
        self, data: memoryview, metadata: Any, estimator: "ParsedSizeEstimator", max_parsed_bytes: int
    ) -> None:
        edges = [0, *accumulate(info.size for info in metadata.chunks)]
        if edges[-1] != len(data):
            raise MergeError("their sizes do not add up to what precedes the manifest")
        self.unused = dict(enumerate(pairwise(edges)))
        self._data, self._estimator = data, estimator
        self._max_parsed_bytes, self._parsed_bytes = max_parsed_bytes, 0
        self._add_parsed_bytes(
            metadata.message.ByteSize() // _MIN_PATH_STEP_BYTES * estimator.max_message_bytes
        )

    def take(self, index: int, type_name: str | None) -> memoryview:
        if index not in self.unused:
            raise MergeError(f"chunk {index} is used twice")
        chunk = self._data[slice(*self.unused.pop(index))]
        if type_name is not None:
            self._add_parsed_bytes(self._estimator.estimate(chunk, type_name))
        return chunk

    def _add_parsed_bytes(self, size: int) -> None:
        self._parsed_bytes += size
        if self._parsed_bytes > self._max_parsed_bytes:
            detail = (
                f"merging the chunks would pass limits.decoded_size ({byte_size(self._max_parsed_bytes)})"
            )
            raise Fault(Reason.OVER_LIMIT, detail)


@lru_cache(maxsize=16)
def _load_type(descriptors: bytes, message_type: str) -> tuple[type[Message], "ParsedSizeEstimator"]:
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in FileDescriptorSet.FromString(descriptors).file:
            pool.Add(file)
        root = pool.FindMessageTypeByName(message_type)
    except (DecodeError, KeyError, TypeError):
        raise MergeError("the manifest's descriptors are invalid, or lack its message type") from None
    return message_factory.GetMessageClass(root), ParsedSizeEstimator(root)


class ParsedSizeEstimator:
    """Estimates the memory that parsing a chunk would take, for a root type and every type inside it.

    Two bytes can encode an empty message, for which the parser sets aside room for every field of its type.
    """

    def __init__(self, root: Any) -> None:
        self._indexes = {root.full_name: 0}
        types, children = [root], {}
        for index, owner in enumerate(types):  # The list grows as types are found.
            if owner.GetOptions().message_set_wire_format:
                raise MergeError(f"{owner.full_name} is a MessageSet, which can only be sent as bytes")
            for field in (*owner.fields, *owner.file.pool.FindAllExtensions(owner)):
                if (child := field.message_type) is None:
                    continue
                if self._indexes.setdefault(child.full_name, len(types)) == len(types):
                    types.append(child)
                children[index << _NUMBER_BITS | field.number] = self._indexes[child.full_name]
        self._fields = np.array(sorted(children), np.int64)
        self._children = np.array([children[field] for field in sorted(children)], np.int64)
        self._sizes = np.array([_MESSAGE_BYTES + _FIELD_BYTES * len(each.fields) for each in types], np.int64)
        self.max_message_bytes = int(self._sizes.max())

    def estimate(self, chunk: bytes | memoryview, type_name: str) -> int:
        """Return the bytes for the messages in a chunk. Strings and numbers only grow with its length."""
        kinds, ends = np.empty((2, MAX_DEPTH + 1), np.int64)
        kinds[0], ends[0] = self._indexes[type_name], len(chunk)
        total = _sum_message_sizes(as_bytes(chunk), self._fields, self._children, self._sizes, kinds, ends)
        if total == _INVALID:
            raise MergeError(f"a chunk is not a valid {type_name}")
        return total


@helper
def _child_type(fields: Ints, children: Ints, kind: int, number: int) -> int:
    wanted = kind << _NUMBER_BITS | number
    low, high = 0, len(fields)
    while low < high:
        middle = (low + high) // 2
        if fields[middle] == wanted:
            return int(children[middle])
        low, high = (middle + 1, high) if fields[middle] < wanted else (low, middle)
    return _UNKNOWN


@helper
def _value_span(data: Bytes, pos: int, end: int, wire_type: int) -> tuple[int, int]:
    """Where the value after a tag starts and ends. A group's tags have no value of their own."""
    size = 0
    if wire_type == WireType.VARINT:
        _, pos = read_varint(data, pos, end)
    elif wire_type == WireType.DELIMITED:
        size, pos = read_varint(data, pos, end)
    elif wire_type == WireType.FIXED64:
        size = FIXED64_BYTES
    elif wire_type == WireType.FIXED32:
        size = FIXED32_BYTES
    return (pos, pos + size) if pos >= 0 and 0 <= size <= end - pos else (_INVALID, _INVALID)


@kernel
def _sum_message_sizes(
    data: Bytes, fields: Ints, children: Ints, sizes: Ints, kinds: Ints, ends: Ints
) -> int:
    """`kinds` and `ends` are a stack, with the type and the end of each message that is open."""
    total = pos = depth = 0
    while depth >= 0:
        if pos == ends[depth]:
            depth -= 1
            continue
        tag, pos = read_varint(data, pos, ends[depth])
        if pos < 0 or tag >> _NUMBER_BITS:
            return _INVALID
        number, wire_type = divmod(tag, 1 << WIRE_TYPE_BITS)
        start, pos = _value_span(data, pos, ends[depth], wire_type)
        child = _child_type(fields, children, kinds[depth], number)
        opens_group = wire_type == WireType.START_GROUP
        opens = opens_group or (wire_type == WireType.DELIMITED and child != _UNKNOWN)
        if start == _INVALID or (opens and depth == MAX_DEPTH):
            return _INVALID
        if opens:
            total += 0 if child == _UNKNOWN else sizes[child]
            depth += 1
            kinds[depth], ends[depth] = child, ends[depth - 1] if opens_group else pos
            pos = start
        elif wire_type == WireType.END_GROUP:
            depth -= 1
    return total if pos == len(data) else _INVALID
