"""Takes the records out of an Avro container file as they were written, and puts one in a container."""

import io
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import fastavro

from headrace.decode.avro.schema import parse_schema, render
from headrace.decode.format import SchemaSource
from headrace.decode.framing.container import CODECS, DAMAGE, MAGIC
from headrace.decode.types import Type
from headrace.errors import Fault, Reason
from headrace.text import byte_size

_MAX_BLOCK_BYTES = 2**30
_MAX_BLOCK_RECORDS = 2**27


def _schema_with_sync(name: str, **fields: Any) -> Any:
    sync = {"type": "fixed", "name": "Sync", "size": 16}
    listed = [{"name": key, "type": kind} for key, kind in (fields | {"sync": sync}).items()]
    return fastavro.parse_schema({"type": "record", "name": name, "fields": listed})


_HEADER = _schema_with_sync("Header", meta={"type": "map", "values": "bytes"})
_BLOCK = _schema_with_sync("Block", count="long", data="bytes")


class ContainerFile:
    """Records are copied byte for byte: decoding and encoding again could change a union's branch."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        file.read(len(MAGIC))
        with _reporting_damage("its header"):
            header = _read(file, _HEADER)
            self.source = SchemaSource(header["meta"]["avro.schema"].decode())
        self.schema = parse_schema(self.source)
        self._sync, codec = header["sync"], header["meta"].get("avro.codec", b"null")
        if codec not in CODECS:
            raise Fault(Reason.MALFORMED, f"the codec {codec.decode(errors='replace')!r} is unknown")
        self._decompress = CODECS[codec]

    def __iter__(self) -> Iterator[tuple[bytes, Any]]:
        """Each record's bytes and value."""
        schema = without_defaults(self.schema)
        while self._file.peek(1):
            count, data = self._next_block()
            stream = io.BytesIO(data)
            for _ in range(count):
                start = stream.tell()
                with _reporting_damage("a record"):
                    value = _read(stream, schema)
                yield data[start : stream.tell()], value
            if stream.tell() != len(data):
                raise Fault(Reason.TRAILING_BYTES, "a block holds more than its records")

    def _next_block(self) -> tuple[int, bytes]:
        with _reporting_damage("a block"):
            block = _read(self._file, _BLOCK)
            if block["sync"] != self._sync or not 0 <= block["count"] <= _MAX_BLOCK_RECORDS:
                raise ValueError
            data = self._decompress(block["data"], _MAX_BLOCK_BYTES)
        if data is None:
            raise Fault(Reason.OVER_LIMIT, f"a block is past the limit of {byte_size(_MAX_BLOCK_BYTES)}")
        return block["count"], data


class ContainerWrapper:
    """Makes a whole container of each record."""

    def __init__(self, schema_text: str) -> None:
        self._sync = uuid.uuid4().bytes
        meta = {"avro.schema": schema_text.encode(), "avro.codec": b"null"}
        self._header = MAGIC + write(_HEADER, {"meta": meta, "sync": self._sync})

    def __call__(self, body: bytes) -> bytes:
        return self._header + write(_BLOCK, {"count": 1, "data": body, "sync": self._sync})


def without_defaults(schema: Type) -> Any:
    """Parse for fastavro, which refuses the wrong defaults that real writers have. Writing needs none."""

    def strip(node: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in node.items() if key != "default"}

    return fastavro.parse_schema(json.loads(render(schema), object_hook=strip))


def write(schema: Any, value: Any) -> bytes:
    encoded = io.BytesIO()
    fastavro.schemaless_writer(encoded, schema, value)
    return encoded.getvalue()


def _read(stream: IO[bytes], schema: Any) -> Any:
    return fastavro.schemaless_reader(stream, schema, handle_unicode_errors="replace")


@contextmanager
def _reporting_damage(part: str) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, ValueError, LookupError, ArithmeticError, MemoryError, RecursionError):
        raise Fault(Reason.MALFORMED, f"the container is cut short or damaged in {part}") from None
