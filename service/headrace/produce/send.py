"""Checks every file, and only then sends: a mistake in the last line must not leave half a topic."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from google.protobuf.message import Message

from headrace import chunked
from headrace.chunked.wire import serialize, serialize_within
from headrace.config import Config
from headrace.decode.registry import Registry
from headrace.errors import ConfigError, Fault, HeadraceError
from headrace.kafka.properties import largest_message_bytes
from headrace.kafka.sender import Sender
from headrace.messages import Headers
from headrace.produce.encoders import AvroEncoder, OtherEncoder
from headrace.produce.framing import Writer, framer
from headrace.produce.inputs import InputFile
from headrace.produce.subject import Subject

_PROTOBUF_SUFFIXES = (".pb", ".cpb")
_VALUE_SHARE = 0.9  # The rest of a message is left for its key and headers.

_Outgoing = tuple[bytes | None, bytes | Message, Headers]


class Sent(NamedTuple):
    records: int
    in_chunks: int
    empty_files: list[Path]


def send_files(config: Config, topic: str, paths: Sequence[Path], key_field: str | None = None) -> Sent:
    with tempfile.TemporaryFile() as spool:
        checked = _CheckedInput(config, topic, spool)
        empty_files = [path for path in paths if not checked.add(path, key_field)]
        with Sender(config.kafka, topic) as sender:
            piece_bytes = int(largest_message_bytes(config.kafka) * _VALUE_SHARE)
            return Sent(*_send(checked, sender, piece_bytes), empty_files)


def _send(messages: Iterable[_Outgoing], sender: Sender, piece_bytes: int) -> tuple[int, int]:
    records = in_chunks = 0
    for key, value, headers in messages:
        whole = serialize_within(value, piece_bytes) if isinstance(value, Message) else value
        if whole is not None and len(whole) <= piece_bytes:
            sender.send(whole, key=key, headers=headers)
        else:
            chunked.produce(
                sender.producer, sender.topic, value, key=key, headers=headers, max_size=piece_bytes
            )
            in_chunks += 1
        records += 1
    return records, in_chunks


class _CheckedInput:
    """Encoded bodies, kept on disk. Iterating registers their schemas, then gives them framed."""

    def __init__(self, config: Config, topic: str, spool: IO[bytes]) -> None:
        self._config, self._spool = config.topic(topic), spool
        self._subject = None
        if self._config.uses_registry and config.schema_registry:
            self._subject = Subject(Registry(config.schema_registry), topic, self._config)
        kind = AvroEncoder if self._config.format == "avro" else OtherEncoder
        self._encoder = kind(self._config, self._subject)
        self._writers: dict[Writer, int] = {}

    def add(self, path: Path, key_field: str | None) -> bool:
        """Return whether the file holds a record."""
        start = self._spool.tell()
        if path.suffix not in _PROTOBUF_SUFFIXES:
            for record in InputFile(path, self._config, self._encoder, key_field):
                self._keep(*record)
        elif key_field is not None:
            raise ConfigError(f"{path}: --key does not apply to protobuf files")
        else:
            # It may be huge, so it is read again when its turn comes.
            self._keep(self._read_protobuf(path)[0], None, path)
        return self._spool.tell() > start

    def __iter__(self) -> Iterator[_Outgoing]:
        framers = [framer(self._config, writer, self._subject) for writer in self._writers]
        end = self._spool.tell()
        self._spool.seek(0)
        while self._spool.tell() < end:
            writer_index, key, body = pickle.load(self._spool)
            if not isinstance(body, Path):
                yield key, *framers[writer_index](body)
            elif self._config.framing == "none":
                yield key, self._read_protobuf(body)[1], []
            else:
                yield key, *framers[writer_index](serialize(self._read_protobuf(body)[1]))

    def _keep(self, writer: Writer, key: bytes | None, body: bytes | Path) -> None:
        pickle.dump((self._writers.setdefault(writer, len(self._writers)), key, body), self._spool)

    def _read_protobuf(self, path: Path) -> tuple[Writer, Message]:
        if not isinstance(self._encoder, OtherEncoder) or self._config.format == "json":
            raise ConfigError(f"{path} is a protobuf file, and the topic's format is {self._config.format}")
        try:
            return self._encoder.writer, self._encoder.protobuf(path)
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except Fault as fault:
            raise HeadraceError(f"{path}: {fault.detail}") from None
