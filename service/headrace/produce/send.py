"""Reads the input files and sends their records.

Every file is checked before anything is sent, so that a mistake in the last line does not leave half a topic.
"""

import io
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from google.protobuf.message import Message

from headrace import chunked
from headrace.chunked.wire import serialize, serialize_within
from headrace.config import Config, TopicConfig
from headrace.decode.framing.container import MAGIC
from headrace.decode.registry import open_registry
from headrace.errors import ConfigError, Fault, HeadraceError, Reason, SchemaError
from headrace.kafka.properties import largest_message_bytes
from headrace.kafka.sender import Sender
from headrace.messages import Headers
from headrace.produce.encoders import AvroEncoder, Encoded, NonAvroEncoder
from headrace.produce.framing import BodySchema, framer
from headrace.produce.json_files import JsonFile, check_size
from headrace.produce.subject import GlueSubject, Subject
from headrace.text import did_you_mean

_PROTOBUF_SUFFIXES = (".pb", ".cpb")
_GROUP_BYTES = 2**18  # A call of the JSON kernel costs as much as hundreds of lines.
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
            chunk_bytes = int(largest_message_bytes(config.kafka) * _VALUE_SHARE)
            return Sent(*_send(checked, sender, chunk_bytes), empty_files)


def _send(messages: Iterable[_Outgoing], sender: Sender, chunk_bytes: int) -> tuple[int, int]:
    records = in_chunks = 0
    for key, value, headers in messages:
        whole = serialize_within(value, chunk_bytes) if isinstance(value, Message) else value
        if whole is not None and len(whole) <= chunk_bytes:
            sender.send(whole, key=key, headers=headers)
        else:
            chunked.produce(
                sender.producer, sender.topic, value, key=key, headers=headers, max_size=chunk_bytes
            )
            in_chunks += 1
        records += 1
    return records, in_chunks


class _CheckedInput:
    """Encoded bodies, kept on disk. Iterating registers their schemas, then gives them framed."""

    def __init__(self, config: Config, topic: str, spool: IO[bytes]) -> None:
        self._config, self._spool = config.topic(topic), spool
        self._subject: Subject | GlueSubject | None = None
        if self._config.uses_registry and (registry := open_registry(config)):
            if self._config.framing == "glue":
                self._subject = GlueSubject(registry, topic, self._config)
                self._config = self._config.model_copy(update={"schema_paths": ()})  # It is only for readers.
            else:
                self._subject = Subject(registry, topic, self._config)
        kind = AvroEncoder if self._config.format == "avro" else NonAvroEncoder
        self._encoder = kind(self._config, self._subject)
        self._writers: dict[BodySchema, int] = {}

    def add(self, path: Path, key_field: str | None) -> bool:
        """Return whether the file holds a record."""
        start = self._spool.tell()
        if path.suffix not in _PROTOBUF_SUFFIXES:
            for record in _InputFile(path, self._config, self._encoder, key_field):
                self._spool_record(*record)
        elif key_field is not None:
            raise ConfigError(f"{path}: --key does not apply to protobuf files")
        else:
            # It may be huge, so it is read again when its turn comes.
            self._spool_record(self._read_protobuf(path)[0], None, path)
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

    def _spool_record(self, writer: BodySchema, key: bytes | None, body: bytes | Path) -> None:
        pickle.dump((self._writers.setdefault(writer, len(self._writers)), key, body), self._spool)

    def _read_protobuf(self, path: Path) -> tuple[BodySchema, Message]:
        if not isinstance(self._encoder, NonAvroEncoder) or self._config.format == "json":
            raise ConfigError(f"{path} is a protobuf file, and the topic's format is {self._config.format}")
        try:
            return self._encoder.writer, self._encoder.protobuf(path)
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except Fault as fault:
            raise HeadraceError(f"{path}: {fault.detail}") from None


class _InputRecord(NamedTuple):
    writer: BodySchema
    key: bytes | None
    body: bytes


class _InputFile:
    """An Avro container, known by its first bytes, or else JSON. Errors name the record or the line."""

    def __init__(
        self, path: Path, config: TopicConfig, encoder: AvroEncoder | NonAvroEncoder, key_field: str | None
    ) -> None:
        self._path, self._encoder, self._key_field = path, encoder, key_field
        self._max_bytes = int(config.limits.message_size)
        self._location = ""

    def __iter__(self) -> Iterator[_InputRecord]:
        try:
            with self._path.open("rb") as file:
                is_container = file.peek(len(MAGIC)).startswith(MAGIC)
                for encoded in self._records(file) if is_container else self._json_records(file):
                    check_size(len(encoded.body), self._max_bytes)
                    key = None if self._key_field is None else _key(encoded.value(), self._key_field)
                    yield _InputRecord(encoded.writer, key, encoded.body)
        except OSError as error:
            raise ConfigError(f"cannot read {self._path}: {error.strerror}") from None
        except Fault as fault:
            raise HeadraceError(f"{self._path}{self._location}: {fault.detail}") from None
        except SchemaError as error:
            raise SchemaError(f"{self._path}: {error}") from None

    def _records(self, file: io.BufferedReader) -> Iterator[Encoded]:
        for number, encoded in enumerate(self._encoder.container(file), 1):
            self._location = f", record {number}"
            yield encoded
            self._location = f", record {number + 1}"

    def _json_records(self, file: io.BufferedReader) -> Iterator[Encoded]:
        with io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as text:
            records = JsonFile(text, self._max_bytes, self._encoder.takes_arrays)
            for locations, lines in _in_groups(records):
                encoded = self._encoder.lines(lines)
                for location in locations:
                    self._location = location
                    yield next(encoded)
                self._location = records.location


def _in_groups(records: JsonFile) -> Iterator[tuple[list[str], list[bytes]]]:
    """Records with their locations. Those before a fault come first, since one of them may be bad too."""
    locations: list[str] = []
    lines: list[bytes] = []
    size = 0
    try:
        for line in records:
            locations.append(records.location)
            lines.append(line)
            if (size := size + len(line)) >= _GROUP_BYTES:
                yield locations, lines
                locations, lines, size = [], [], 0
    except Fault:
        yield locations, lines
        raise
    yield locations, lines


def _key(value: Any, field: str) -> bytes | None:
    for name in field.split("."):
        if value is None:
            return None
        if not isinstance(value, dict) or name not in value:
            hint = did_you_mean(name, value) if isinstance(value, dict) else ""
            raise Fault(Reason.WRONG_TYPE, f"there is no field {field!r} for the key{hint}")
        value = value[name]
    if isinstance(value, dict) and len(value) == 1 and value.keys() <= {"string", "int", "long"}:
        (value,) = value.values()  # A union, in Avro's JSON encoding.
    if type(value) not in (str, int, bytes, type(None)):
        raise Fault(Reason.WRONG_TYPE, f"{field} cannot be a key: it must be text, bytes or a whole number")
    return value if value is None or isinstance(value, bytes) else str(value).encode(errors="replace")
