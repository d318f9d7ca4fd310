"""Puts chunks back together, by the rules of TensorFlow's Merger."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from headrace.chunked.protos import MergeError, check_version
from headrace.chunked.wire import is_map, is_repeated, map_value_field

Chunk = bytes | memoryview | Message
ChunkLoader = Callable[[int, str | None], Chunk]
"""Gives a chunk by its index. It is also told the chunk's message type, unless that is a scalar."""
AnyMessage = TypeVar("AnyMessage", bound=Message)

# Protobuf's parsers stop here too, and its serializer recurses without a limit.
MAX_DEPTH = 100
_MAX_FIELD_NUMBER = 2**29 - 1


def merge(chunks: Sequence[Chunk], chunked_message: Any, message: AnyMessage) -> AnyMessage:
    """Merge chunks that are in memory, in the order that `chunked_message` lists them.

    Args:
        chunks: The chunks, as bytes or as messages.
        chunked_message: The ChunkedMessage that says where each chunk belongs, as `split` returns it.
        message: An empty protobuf of the type that was split. It is not cleared first.

    Returns:
        `message`, with the chunks merged into it.

    Raises:
        HeadraceError: A chunk is missing, or does not fit the message's type.
    """
    merger = _Merger(lambda index, _: chunks[index], len(chunks), in_path_order=False)
    merger.merge(chunked_message, message, depth=0)
    return message


def merge_stored(metadata: Any, load: ChunkLoader, message: Message) -> None:
    """Merge the chunks that a ChunkMetadata names. Each is loaded only when it is needed."""
    check_version(metadata)
    _Merger(load, len(metadata.chunks), in_path_order=True).merge(metadata.message, message, depth=0)


def merge_serialized(data: bytes | memoryview, message: Message, name: str) -> None:
    try:
        message.MergeFromString(data)  # type: ignore[arg-type]
    except DecodeError:
        raise MergeError(f"{name} is not a valid {message.DESCRIPTOR.full_name}") from None


@dataclass(frozen=True)
class _FieldRef:
    """A singular field of `owner`, or one element of a list or map."""

    owner: Any
    field: Any
    key_or_index: Any = None

    @property
    def value_field(self) -> Any:
        return map_value_field(self.field) if is_map(self.field) else self.field

    def message(self) -> Any:
        """Return the message that this refers to, and create it if it is missing."""
        if self.value_field.message_type is None:
            raise MergeError(f"a path goes on past {self.field.full_name}, which is not a message")
        value = getattr(self.owner, self.field.name)
        if self.key_or_index is None:
            value.SetInParent()
            return value
        return value.add() if self._is_past_the_end(value) else value[self.key_or_index]

    def assign(self, scalar: Any) -> None:
        if self.key_or_index is None:
            setattr(self.owner, self.field.name, scalar)
        elif self._is_past_the_end(values := getattr(self.owner, self.field.name)):
            values.append(scalar)
        else:
            values[self.key_or_index] = scalar

    def _is_past_the_end(self, values: Any) -> bool:
        return not is_map(self.field) and self.key_or_index == len(values)


@dataclass(frozen=True)
class _Merger:
    load: ChunkLoader
    chunk_count: int
    in_path_order: bool

    def merge(self, node: Any, target: Any, depth: int) -> None:
        self._merge_own_chunk(node, target)
        entries = sorted(node.chunked_fields, key=_path_order) if self.in_path_order else node.chunked_fields
        for entry in entries:
            if not entry.field_tag:
                self._merge_own_chunk(entry.message, target)
                continue
            ref, ref_depth = _follow_path(iter(entry.field_tag), target, depth)
            if ref.value_field.message_type is None:
                self._assign(entry.message, ref)
            else:
                self.merge(entry.message, ref.message(), ref_depth)

    def _merge_own_chunk(self, node: Any, target: Any) -> None:
        if not node.HasField("chunk_index"):
            return
        name, wanted = f"chunk {node.chunk_index}", target.DESCRIPTOR.full_name
        chunk = self._chunk(node, wanted)
        if isinstance(chunk, Message):
            if chunk.DESCRIPTOR.full_name != wanted:
                raise MergeError(f"{name} has the type {chunk.DESCRIPTOR.full_name}, not {wanted}")
            chunk = chunk.SerializePartialToString()
        merge_serialized(chunk, target, name)

    def _assign(self, node: Any, ref: _FieldRef) -> None:
        if not node.HasField("chunk_index"):
            raise MergeError(f"the path to {ref.field.full_name} names no chunk")
        chunk = self._chunk(node, None)
        try:
            ref.assign(_scalar(bytes(chunk), ref.value_field))  # type: ignore[arg-type]
        except (ValueError, TypeError, KeyError):
            raise MergeError(f"chunk {node.chunk_index} is not a value for {ref.field.full_name}") from None

    def _chunk(self, node: Any, type_name: str | None) -> Chunk:
        if node.chunk_index >= self.chunk_count:
            raise MergeError(f"there is no chunk {node.chunk_index}: the count is {self.chunk_count}")
        return self.load(node.chunk_index, type_name)


def _path_order(entry: Any) -> tuple[Any, ...]:
    return [_step_order(step) for step in entry.field_tag], entry.message.chunk_index


def _step_order(step: Any) -> tuple[Any, ...]:
    key = step.map_key
    return step.field, step.index, key.s, key.boolean, key.ui32, key.ui64, key.i32, key.i64


def _follow_path(steps: Iterator[Any], target: Any, depth: int) -> tuple[_FieldRef, int]:
    """Return the field at the end of a path, and its depth. The path must not be empty."""
    ref = _step_into(target, next(steps), steps)
    while (depth := depth + 1) <= MAX_DEPTH:
        if (step := next(steps, None)) is None:
            return ref, depth
        ref = _step_into(ref.message(), step, steps)
    raise MergeError(f"a path nests deeper than the limit of {MAX_DEPTH}")


def _step_into(owner: Any, step: Any, rest: Iterator[Any]) -> _FieldRef:
    if step.WhichOneof("kind") != "field":
        raise MergeError(f"a path has an index or key where a field of {owner.DESCRIPTOR.full_name} belongs")
    field = owner.DESCRIPTOR.fields_by_number.get(step.field) if step.field <= _MAX_FIELD_NUMBER else None
    if field is None:
        raise MergeError(f"{owner.DESCRIPTOR.full_name} has no field {step.field}")
    if not is_repeated(field):
        return _FieldRef(owner, field)
    pick = _key if is_map(field) else _index
    return _FieldRef(owner, field, pick(next(rest, None), field, getattr(owner, field.name)))


def _index(step: Any, field: Any, values: Any) -> int:
    if step is None or step.WhichOneof("kind") != "index":
        raise MergeError(f"the path to {field.full_name} needs an index")
    if step.index > len(values):
        raise MergeError(f"index {step.index} skips elements of {field.full_name}, which has {len(values)}")
    return int(step.index)


def _key(step: Any, field: Any, values: Any) -> Any:
    if step is None or not (member := step.map_key.WhichOneof("type")):
        raise MergeError(f"the path to {field.full_name} needs a key")
    key = getattr(step.map_key, member)
    try:
        values.get(key)
    except (TypeError, ValueError):
        raise MergeError(f"a path has the wrong type of key for {field.full_name}") from None
    return key


def _scalar(chunk: bytes, field: Any) -> Any:
    """A chunk holds a string or bytes as they are, and any other scalar as text."""
    if field.type == FieldDescriptor.TYPE_BYTES:
        return chunk
    text = chunk.decode()
    match field.cpp_type:
        case FieldDescriptor.CPPTYPE_STRING:
            return text
        case FieldDescriptor.CPPTYPE_BOOL:
            return {"true": True, "false": False}[text]
        case FieldDescriptor.CPPTYPE_ENUM:
            return field.enum_type.values_by_name[text].number
        case FieldDescriptor.CPPTYPE_FLOAT | FieldDescriptor.CPPTYPE_DOUBLE:
            return float(text)
    return int(text)
