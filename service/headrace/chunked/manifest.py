"""A split protobuf as the body of a group: its chunks, then a manifest that says how to merge them.

The manifest carries the type's descriptors, so merging needs neither a registry nor the topic's schema.
"""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError, Message

from headrace.chunked.merging import merge_serialized, merge_stored
from headrace.chunked.protos import Manifest, MergeError
from headrace.chunked.splitting import split_in_memory
from headrace.chunked.wire import serialize
from headrace.errors import Fault, Reason
from headrace.text import byte_size, printable

_MAX_DESCRIPTOR_BYTES = 4 * 2**20


def split_body(message: Message, max_size: int) -> list[bytes]:
    """The chunks, with the manifest last."""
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


def merge_body(body: bytes, manifest_size: int) -> bytes:
    """The merged message's encoding. Raises a Fault."""
    chunks, manifest = memoryview(body)[:-manifest_size], Manifest()
    try:
        merge_serialized(body[-manifest_size:], manifest, "the manifest")
        message = _message_class(manifest.descriptors, manifest.message_type)()
        _merge_each_once(manifest.metadata, chunks, message)
    except MergeError as error:
        raise Fault(Reason.MALFORMED, f"the chunks do not merge: {printable(str(error))}") from None
    return serialize(message)


def _merge_each_once(metadata: Any, chunks: memoryview, message: Message) -> None:
    """A chunk that could be used again would let a small group grow without limit."""
    edges = [0, *accumulate(info.size for info in metadata.chunks)]
    if edges[-1] != len(chunks):
        raise MergeError("their sizes do not add up to what precedes the manifest")
    unused = dict(enumerate(pairwise(edges)))

    def take(index: int) -> memoryview:
        if index not in unused:
            raise MergeError(f"chunk {index} is used twice")
        return chunks[slice(*unused.pop(index))]

    merge_stored(metadata, take, message)
    if unused:
        raise MergeError(f"chunk {min(unused)} is never used")


@lru_cache(maxsize=16)
def _message_class(descriptors: bytes, message_type: str) -> type[Message]:
    if len(descriptors) > _MAX_DESCRIPTOR_BYTES:
        detail = f"the manifest's descriptors pass the limit of {byte_size(_MAX_DESCRIPTOR_BYTES)}"
        raise Fault(Reason.OVER_LIMIT, detail)
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in FileDescriptorSet.FromString(descriptors).file:
            pool.Add(file)
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(message_type))
    except (DecodeError, KeyError, TypeError, ValueError):
        raise MergeError("the manifest's descriptors are invalid, or lack its message type") from None
