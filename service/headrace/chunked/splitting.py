"""Cuts a message of any type into chunks, using only paths that TensorFlow's Merger can follow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from headrace.chunked import wire
from headrace.chunked.protos import BYTES_CHUNK, MESSAGE_CHUNK, new_metadata
from headrace.chunked.wire import is_map, is_repeated, is_text_or_bytes, map_key_member, map_value_field
from headrace.errors import ConfigError

DEFAULT_CHUNK_BYTES = 64 * 2**20
_PROTOBUF_MAX_BYTES = 2**31 - 1
_MAX_NUMBER_BYTES = 21  # The longest tag, length and varint.
_MAX_DEPTH = 45  # A level takes two in the metadata, which parsers read to a depth of 100.
_SAFE_KEYS = range(-(2**31), 2**31)  # TensorFlow cuts an integer key in a path to 32 bits.

ChunkPath = list[dict[str, Any]]
ChunkWriter = Callable[[bytes], int]
"""Takes the next chunk, and returns what to record as its offset."""


def split(message: Message, *, max_size: int = DEFAULT_CHUNK_BYTES) -> tuple[list[bytes], Any]:
    """Split a protobuf into chunks in memory.

    Args:
        message: A protobuf of any type and size. It is not changed.
        max_size: The most bytes in a chunk. A chunk is larger only if it holds something that the format
            cannot divide, such as one string.

    Returns:
        The chunks, and the ChunkedMessage that says where each belongs. `merge` takes both.

    Raises:
        ValueError: `max_size` is not from 1 to 2**31 - 1.
    """
    chunks, metadata = split_in_memory(message, max_size)
    return chunks, metadata.message


def split_in_memory(message: Message, max_size: int) -> tuple[list[bytes], Any]:
    chunks: list[bytes] = []

    def append_chunk(chunk: bytes) -> int:
        chunks.append(chunk)
        return 0

    return chunks, split_into(append_chunk, message, max_size)


def split_into(write_chunk: ChunkWriter, message: Message, max_size: int) -> Any:
    """Write each chunk as it is made, in the order that merging needs them. Return the ChunkMetadata."""
    check_max_size(max_size)
    splitter = _Splitter(write_chunk, max_size, new_metadata())
    splitter.split(message, splitter.metadata.message, depth=0)
    return splitter.metadata


def check_max_size(max_size: int) -> None:
    if not 0 < max_size <= _PROTOBUF_MAX_BYTES:
        raise ConfigError(f"max_size must be from 1 to {_PROTOBUF_MAX_BYTES:,} bytes, not {max_size:,}")


@dataclass(frozen=True)
class _Oversized:
    """A value that gets chunks of its own."""

    path: ChunkPath
    value: Any


@dataclass(frozen=True)
class _Splitter:
    write_chunk: ChunkWriter
    max_size: int
    metadata: Any

    def split(self, message: Any, node: Any, depth: int) -> None:
        node.SetInParent()
        oversized: list[_Oversized] = []
        batch: list[bytes] = []
        room = self.max_size
        for part in _parts(message, self.max_size, may_descend=depth < _MAX_DEPTH):
            if isinstance(part, _Oversized):
                oversized.append(part)
                continue
            if batch and len(part) > room:
                self._add_slice(node, b"".join(batch))
                batch, room = [], self.max_size
            batch.append(part)
            room -= len(part)
        if batch or not oversized:
            self._add_slice(node, b"".join(batch))
        for each in oversized:
            self._add_oversized(node.chunked_fields.add(field_tag=each.path).message, each.value, depth)

    def _add_slice(self, node: Any, chunk: bytes) -> None:
        """A message's first chunk is its own; further ones are listed under an empty path."""
        holder = node.chunked_fields.add().message if node.HasField("chunk_index") else node
        self._add_chunk(holder, chunk, MESSAGE_CHUNK)

    def _add_oversized(self, node: Any, value: Any, depth: int) -> None:
        if isinstance(value, Message):
            self.split(value, node, depth + 1)
        else:
            self._add_chunk(node, value.encode() if isinstance(value, str) else value, BYTES_CHUNK)

    def _add_chunk(self, node: Any, chunk: bytes, kind: int) -> None:
        node.chunk_index = len(self.metadata.chunks)
        self.metadata.chunks.add(type=kind, size=len(chunk), offset=self.write_chunk(chunk))


def _parts(message: Any, max_size: int, may_descend: bool) -> Iterator[bytes | _Oversized]:
    """Yield the message's fields encoded, and an _Oversized for each value that needs its own chunks."""
    for field, content in message.ListFields():
        for value, key, path in _values(field, content, max_size):
            if not (path and may_descend and not field.is_extension):
                yield wire.encode_field(message, field, value, key)
            elif encoded := _encode_within(message, field, value, key, max_size):
                yield encoded
            else:
                # Slices are merged before paths, so an empty element keeps its place.
                if "index" in path[-1]:
                    yield wire.encode_field(message, field, type(value)())
                yield _Oversized(path, value)
    yield from wire.encode_unknown_fields(message)


def _encode_within(owner: Any, field: Any, value: Any, key: Any, max_size: int) -> bytes | None:
    if wire.surely_exceeds(value, max_size):
        return None
    encoded = wire.encode_field(owner, field, value, key)
    return encoded if len(encoded) <= max_size else None


def _values(field: Any, content: Any, max_size: int) -> Iterator[tuple[Any, Any, ChunkPath | None]]:
    """Each (value, map key, path) of a field. There is no path to a value that must stay in its owner."""
    to_field: ChunkPath = [{"field": field.number}]
    if is_map(field):
        holds_messages, member = map_value_field(field).message_type is not None, map_key_member(field)
        for key in sorted(content):
            reachable = holds_messages and (isinstance(key, str) or key in _SAFE_KEYS)
            yield content[key], key, [*to_field, {"map_key": {member: key}}] if reachable else None
    elif not is_repeated(field):
        # A proto2 string that is not UTF-8 comes as bytes, and could not be assigned again.
        reachable = isinstance(content, Message | str) or field.type == field.TYPE_BYTES
        yield content, None, to_field if reachable else None
    elif field.message_type is not None:
        yield from ((value, None, [*to_field, {"index": index}]) for index, value in enumerate(content))
    elif is_text_or_bytes(field):
        yield from ((value, None, None) for value in content)
    else:
        step = max(1, max_size // _MAX_NUMBER_BYTES)
        yield from ((content[start : start + step], None, None) for start in range(0, len(content), step))
