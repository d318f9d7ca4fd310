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
from headrace.chunked.riegeli.reader import RiegeliReader
from headrace.chunked.riegeli.writer import RiegeliWriter
from headrace.chunked.splitting import DEFAULT_CHUNK_BYTES, check_max_size, split_into
from headrace.chunked.wire import serialize, serialize_within
from headrace.errors import ConfigError, DamagedFile

Prefix = str | os.PathLike[str]
Pruning = Message | Callable[[Any], object]


def read(prefix: Prefix, message: AnyMessage) -> AnyMessage:
    """Read a protobuf from <prefix>.cpb, or from <prefix>.pb if there is no such file.

    Args:
        prefix: The file's path, without its extension.
        message: An empty protobuf of the type that was written. It is not cleared first.

    Returns:
        `message`, with the file merged into it.

    Raises:
        ValueError: Neither file exists.
        HeadraceError: The file is damaged, or does not fit the message's type.
    """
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
    """Read part of a protobuf from <prefix>.cpb: only the chunks that pruned metadata names.

    Args:
        prefix: The file's path, without its extension.
        metadata: A ChunkMetadata, or a function that is given the file's own and prunes it in place. Remove
            entries from any `chunked_fields`, and leave the `chunks` list whole.
        message: An empty protobuf of the type that was written. It is not cleared first.

    Returns:
        `message`, with those chunks merged into it.

    Raises:
        ValueError: There is no .cpb file.
        HeadraceError: The file is damaged, or does not fit the metadata or the message's type.
    """
    chunked, _ = _paths(prefix)
    if not chunked.exists():
        raise ConfigError(f"{chunked} does not exist, and only a .cpb file can be read in part")
    with chunked.open("rb") as file:
        _merge_file(file, str(chunked), message, metadata)
    return message


def read_from_bytes(data: bytes, message: AnyMessage) -> AnyMessage:
    """Read a protobuf from the contents of a .cpb file.

    Args:
        data: The whole file.
        message: An empty protobuf of the type that was written. It is not cleared first.

    Returns:
        `message`, with the data merged into it.

    Raises:
        HeadraceError: The data is damaged, or does not fit the message's type.
    """
    _merge_file(io.BytesIO(data), "the data", message)
    return message


def write(prefix: Prefix, message: Message, *, max_size: int = DEFAULT_CHUNK_BYTES) -> Path:
    """Write a protobuf of any size to a file, which appears whole or not at all.

    Args:
        prefix: The file's path, without its extension.
        message: The protobuf. It is not changed.
        max_size: The most bytes in a chunk, as for `split`.

    Returns:
        The path written. It is <prefix>.pb if the message fits in `max_size`, and an earlier <prefix>.cpb is
        then deleted. Otherwise it is <prefix>.cpb.

    Raises:
        ValueError: `max_size` is not from 1 to 2**31 - 1.
        OSError: The file cannot be written.
    """
    check_max_size(max_size)
    chunked, plain = _paths(prefix)
    if (whole := serialize_within(message, max_size)) is not None:
        with _atomic_write(plain) as file:
            file.write(whole)
        chunked.unlink(missing_ok=True)  # An earlier one would be read in place of the new file.
        return plain
    with _atomic_write(chunked) as file:
        writer = RiegeliWriter(file)
        writer.write(serialize(split_into(writer.write, message, max_size)))
        writer.flush()
    return chunked


def _paths(prefix: Prefix) -> tuple[Path, Path]:
    return Path(f"{os.fspath(prefix)}.cpb"), Path(f"{os.fspath(prefix)}.pb")


def _merge_file(file: BinaryIO, name: str, message: Message, pruning: Pruning | None = None) -> None:
    records = RiegeliReader(file, name)
    metadata: Any = pruning if isinstance(pruning, Message) else _stored_metadata(records, name)
    if callable(pruning):
        pruning(metadata)
    try:
        merge_stored(metadata, lambda index, _: records.at(metadata.chunks[index].offset), message)
    except MergeError as error:
        raise MergeError(f"{name}: {error}") from None


def _stored_metadata(records: RiegeliReader, name: str) -> Any:
    """Read the last record. A file cut between two groups passes every hash, but ends with a chunk."""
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
def _atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces `path` only once it is complete."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
