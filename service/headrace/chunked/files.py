"""Chunked protobufs on disk: <prefix>.cpb, or <prefix>.pb for a message that needed no splitting."""

import io
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError, Message

from headrace.chunked.merging import AnyMessage, merge_serialized, merge_stored
from headrace.chunked.protos import ChunkMetadata, MergeError
from headrace.chunked.riegeli.reader import RecordReader
from headrace.chunked.riegeli.writer import RecordWriter
from headrace.chunked.splitting import DEFAULT_CHUNK_BYTES, check_max_size, split_into
from headrace.chunked.wire import serialize, serialize_within
from headrace.errors import ConfigError, DamagedFile

Prefix = str | os.PathLike[str]
Pruning = Message | Callable[[Any], object]


def read(prefix: Prefix, message: AnyMessage) -> AnyMessage:
    """Merge <prefix>.cpb into `message`, or <prefix>.pb if there is no such file."""
    chunked, plain = _paths(prefix)
    if chunked.exists():
        with chunked.open("rb") as file:
            _merge_file(file, str(chunked), message)
    elif plain.exists():
        merge_serialized(plain.read_bytes(), message, str(plain))
    else:
        raise ConfigError(f"neither {chunked} nor {plain} exists")
    return message


def read_partial(prefix: Prefix, metadata: Pruning, message: AnyMessage) -> AnyMessage:
    """Merge part of <prefix>.cpb into `message`, reading only the chunks that pruned metadata names.

    `metadata` is a ChunkMetadata, or a function that is given the file's own and prunes it in place.
    """
    chunked, _ = _paths(prefix)
    if not chunked.exists():
        raise ConfigError(f"{chunked} does not exist, and only a .cpb file can be read in part")
    with chunked.open("rb") as file:
        _merge_file(file, str(chunked), message, metadata)
    return message


def read_from_bytes(data: bytes, message: AnyMessage) -> AnyMessage:
    """Merge the contents of a .cpb file into `message`."""
    _merge_file(io.BytesIO(data), "the data", message)
    return message


def write(prefix: Prefix, message: Message, *, max_size: int = DEFAULT_CHUNK_BYTES) -> Path:
    """Write <prefix>.pb if the message fits in `max_size` bytes, or else <prefix>.cpb. Return the path."""
    check_max_size(max_size)
    chunked, plain = _paths(prefix)
    if (whole := serialize_within(message, max_size)) is not None:
        with _replacing(plain) as file:
            file.write(whole)
        chunked.unlink(missing_ok=True)  # An earlier one would be read in place of the new file.
        return plain
    with _replacing(chunked) as file:
        writer = RecordWriter(file)
        writer.write(serialize(split_into(writer.write, message, max_size)))
        writer.flush()
    return chunked


def _paths(prefix: Prefix) -> tuple[Path, Path]:
    return Path(f"{os.fspath(prefix)}.cpb"), Path(f"{os.fspath(prefix)}.pb")


def _merge_file(file: BinaryIO, name: str, message: Message, pruning: Pruning | None = None) -> None:
    records = RecordReader(file, name)
    metadata: Any = pruning if isinstance(pruning, Message) else _stored_metadata(records, name)
    if callable(pruning):
        pruning(metadata)
    try:
        merge_stored(metadata, lambda index, _: records.at(metadata.chunks[index].offset), message)
    except MergeError as error:
        raise MergeError(f"{name}: {error}") from None


def _stored_metadata(records: RecordReader, name: str) -> Any:
    """A file that is cut between two groups passes every hash, but ends with a chunk instead."""
    try:
        metadata = ChunkMetadata.FromString(records.last())
    except DecodeError:
        metadata = ChunkMetadata()
    if not metadata.chunks or len(metadata.chunks) != len(records) - 1:
        raise DamagedFile(
            f"{name} is cut short, or not a chunked protobuf: it does not end with the metadata"
        )
    return metadata


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all."""
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
