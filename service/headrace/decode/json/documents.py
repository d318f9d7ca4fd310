"""The schema documents that type a JSON topic, in either language."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from headrace.decode.avro.files import read_schema_files, reader_file
from headrace.decode.avro.parse import parse_schema
from headrace.decode.avro.render import render
from headrace.decode.format import MAX_SCHEMA_BYTES, SchemaSource, read_schema_text
from headrace.decode.json.avro_schema import shape_of_avro_schema
from headrace.decode.json.json_schema import ANY_VALUE, shape_of_json_schema
from headrace.decode.json.shapes import Shape
from headrace.errors import SchemaError
from headrace.text import byte_size

_VERSION = 1
_ONLY_IN_AVRO = ("record", "enum", "fixed", "map")


class Documents(msgspec.Struct, frozen=True):
    is_avro: bool
    text: str
    references: tuple[tuple[str, str], ...] = ()
    name: str = ""
    """What the references call the main document, if they refer back to it."""
    version: int = _VERSION

    @classmethod
    def from_source(cls, source: SchemaSource) -> "Documents":
        return cls(_is_avro(_parse("the schema", source.text)), source.text, source.references)

    @classmethod
    def from_paths(cls, paths: Sequence[Path], message_type: str | None) -> "Documents":
        """Among JSON Schemas, the last file is the one for messages."""
        main = paths[-1]
        if main.suffix == ".avsc" or main.is_dir() or _is_avro(_parse(str(main), read_schema_text(main))):
            return cls(True, render(reader_file(read_schema_files(paths), message_type).schema))
        references = tuple((path.name, read_schema_text(path)) for path in paths[:-1])
        documents = cls(False, read_schema_text(main), references, main.name)
        if documents.shape() == ANY_VALUE:
            raise SchemaError(
                f"{main} gives no `type` or `properties`. Is it a message, and not a JSON Schema?"
            )
        return documents

    @classmethod
    def from_text(cls, text: str) -> "Documents":
        if msgspec.json.decode(text)["version"] > _VERSION:
            raise SchemaError("the dataset's JSON schema was stored by a newer Headrace")
        return msgspec.json.decode(text, type=cls)

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def source(self) -> SchemaSource:
        return SchemaSource(self.text, self.references)

    def shape(self, open_enums: bool = False) -> Shape:
        if self.is_avro:
            return shape_of_avro_schema(parse_schema(self.source), open_enums)
        named = [*self.references, (self.name, self.text)]
        if sum(len(text) for _, text in named) > MAX_SCHEMA_BYTES:
            raise SchemaError(f"the schema is past the limit of {byte_size(MAX_SCHEMA_BYTES)}")
        return shape_of_json_schema([(name, _parse(name or "the schema", text)) for name, text in named])


def _parse(name: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise SchemaError(f"{name}: {error}") from None


def _is_avro(document: Any) -> bool:
    if isinstance(document, list):
        return True
    while isinstance(document, dict) and document.get("type") == "array":
        document = document.get("items")
    return document.get("type") in _ONLY_IN_AVRO if isinstance(document, dict) else isinstance(document, str)
