"""A split protobuf as the body of a group: its chunks, then a manifest that says how to merge them.

The manifest carries the type's descriptors, so merging needs neither a registry nor the topic's schema.
"""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError, Message

from headrace.chunked.footprint import Footprints
from headrace.chunked.merging import merge_serialized, merge_stored
from headrace.chunked.protos import Manifest, MergeError
from headrace.chunked.splitting import split_in_memory
from headrace.chunked.wire import serialize
from headrace.errors import Fault, Reason
from headrace.text import byte_size, printable

_MAX_MANIFEST_BYTES = 4 * 2**20
_MIN_PATH_STEP_BYTES = 4  # Each step can create a message.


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


def merge_body(body: bytes, manifest_size: int, max_parsed_bytes: int) -> bytes:
    """The merged message's encoding. Raises a Fault."""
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
    message_class, footprints = _load_type(manifest.descriptors, manifest.message_type)
    message, chunks = message_class(), _Chunks(chunk_bytes, manifest.metadata, footprints, max_parsed_bytes)
    merge_stored(manifest.metadata, chunks.take, message)
    if chunks.unused:
        raise MergeError(f"chunk {min(chunks.unused)} is never used")
    return serialize(message)


class _Chunks:
    """Hands out each chunk once and within a budget, so that a small group cannot grow without limit."""

    def __init__(
        self, data: memoryview, metadata: Any, footprints: Footprints, max_parsed_bytes: int
    ) -> None:
        edges = [0, *accumulate(info.size for info in metadata.chunks)]
        if edges[-1] != len(data):
            raise MergeError("their sizes do not add up to what precedes the manifest")
        self.unused = dict(enumerate(pairwise(edges)))
        self._data, self._footprints = data, footprints
        self._max_parsed_bytes, self._parsed_bytes = max_parsed_bytes, 0
        self._spend(metadata.message.ByteSize() // _MIN_PATH_STEP_BYTES * footprints.widest_bytes)

    def take(self, index: int, type_name: str | None) -> memoryview:
        if index not in self.unused:
            raise MergeError(f"chunk {index} is used twice")
        chunk = self._data[slice(*self.unused.pop(index))]
        if type_name is not None:
            self._spend(self._footprints.of(chunk, type_name))
        return chunk

    def _spend(self, size: int) -> None:
        self._parsed_bytes += size
        if self._parsed_bytes > self._max_parsed_bytes:
            detail = (
                f"merging the chunks would pass limits.decoded_size ({byte_size(self._max_parsed_bytes)})"
            )
            raise Fault(Reason.OVER_LIMIT, detail)


@lru_cache(maxsize=16)
def _load_type(descriptors: bytes, message_type: str) -> tuple[type[Message], Footprints]:
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in FileDescriptorSet.FromString(descriptors).file:
            pool.Add(file)
        root = pool.FindMessageTypeByName(message_type)
    except (DecodeError, KeyError, TypeError):
        raise MergeError("the manifest's descriptors are invalid, or lack its message type") from None
    return message_factory.GetMessageClass(root), Footprints(root)
