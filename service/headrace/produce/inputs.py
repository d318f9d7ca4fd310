"""Reads input files, and says where in them a mistake is."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from headrace.config import TopicConfig
from headrace.decode.framing.container import MAGIC
from headrace.errors import ConfigError, Fault, HeadraceError, Reason, SchemaError
from headrace.produce.encoders import AvroEncoder, Encoded, OtherEncoder
from headrace.produce.framing import Writer
from headrace.text import byte_size, did_you_mean

_DOCUMENT_STARTS = (b"[", b"{", b"[{")
_NOT_LINES = (
    "this is indented JSON, and JSON Lines have one record on each line. "
    "`jq -c .` converts objects, and `jq -c '.[]'` an array of them"
)


class Record(NamedTuple):
    writer: Writer
    key: bytes | None
    body: bytes


class InputFile:
    """An Avro container, known by its first bytes, or else JSON Lines."""

    def __init__(
        self, path: Path, config: TopicConfig, encoder: AvroEncoder | OtherEncoder, key_field: str | None
    ) -> None:
        self._path, self._encoder, self._key_field = path, encoder, key_field
        self._most_bytes = int(config.limits.message_size)
        self._place = ""

    def __iter__(self) -> Iterator[Record]:
        try:
            with self._path.open("rb") as file:
                is_container = file.peek(len(MAGIC)).startswith(MAGIC)
                for encoded in self._records(file) if is_container else self._lines(file):
                    self._check_size(len(encoded.body))
                    key = None if self._key_field is None else _key(encoded.value, self._key_field)
                    yield Record(encoded.writer, key, encoded.body)
        except OSError as error:
            raise ConfigError(f"cannot read {self._path}: {error.strerror}") from None
        except Fault as fault:
            raise HeadraceError(f"{self._path}{self._place}: {fault.detail}") from None
        except SchemaError as error:
            raise SchemaError(f"{self._path}: {error}") from None

    def _records(self, file: io.BufferedReader) -> Iterator[Encoded]:
        for number, encoded in enumerate(self._encoder.container(file), 1):
            self._place = f", record {number}"
            yield encoded
            self._place = f", record {number + 1}"

    def _lines(self, file: io.BufferedReader) -> Iterator[Encoded]:
        # Escaping puts off a decoding error until its line is known.
        with io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(self._most_bytes + 1), ""), 1):
                self._place = f", line {number}"
                self._check_size(len(line))
                try:
                    content = line.rstrip().encode()
                except UnicodeEncodeError:
                    raise Fault(Reason.MALFORMED, "this is not UTF-8 text, nor an Avro container") from None
                if content.strip() in _DOCUMENT_STARTS:
                    raise Fault(Reason.MALFORMED, _NOT_LINES)
                if content:
                    yield self._encoder.line(content)

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise Fault(Reason.OVER_LIMIT, f"it is past limits.message_size, {byte_size(self._most_bytes)}")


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
