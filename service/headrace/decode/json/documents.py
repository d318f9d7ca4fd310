"""The schema of a JSON topic, which is either a JSON Schema or an Avro schema."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from headrace.decode.avro.encoding import encode_default
from headrace.decode.avro.files import read_schema_files, reader_file
from headrace.decode.avro.schema import parse_schema, render
from headrace.decode.format import SchemaSource, check_schema_size, read_schema_text
from headrace.decode.json.json_schema import allows_anything, parse_json_schema
from headrace.decode.json.render import render_json_schema
from headrace.decode.json.yaml_schema import yaml_to_json
from headrace.decode.types import Field, Type, branch_types, decimal_of, descendants, features_of
from headrace.errors import SchemaError

_VERSION = 1
_ONLY_IN_AVRO = ("record", "enum", "fixed", "map")


class SchemaDocuments(msgspec.Struct, frozen=True):
    """A schema's text with all that it refers to. Datasets store these fields as JSON."""

    is_avro: bool
    text: str
    references: tuple[tuple[str, str], ...] = ()
    name: str = ""
    """What the references call the main document, if they refer back to it."""
    version: int = _VERSION
    stored_text: str = ""
    """What is stored in place of `text`. Datasets know an Avro file by its text without the time types."""

    @classmethod
    def from_source(cls, source: SchemaSource) -> "SchemaDocuments":
        return cls(_is_avro(_load_json("the schema", source.text)), source.text, source.references)

    @classmethod
    def from_paths(cls, paths: Sequence[Path], message_type: str | None) -> "SchemaDocuments":
        """Among JSON Schemas, the last file is the one for messages."""
        main = paths[-1]
        if main.suffix == ".avsc" or main.is_dir() or _is_avro(_load_json(str(main), _read_json(main))):
            schema = reader_file(read_schema_files(paths), message_type).schema
            return cls(True, render(schema, annotated=True), stored_text=render(schema))
        references = tuple((path.name, _read_json(path)) for path in paths[:-1])
        documents = cls(False, _read_json(main), references, main.name)
        if allows_anything(documents.parse()):
            raise SchemaError(
                f"{main} gives no `type` or `properties`. Is it a message, and not a JSON Schema?"
            )
        return documents

    @classmethod
    def from_text(cls, text: str) -> "SchemaDocuments":
        if msgspec.json.decode(text)["version"] > _VERSION:
            raise SchemaError("the dataset's JSON schema was stored by a newer Headrace")
        return msgspec.json.decode(text, type=cls)

    def to_text(self) -> str:
        fields = msgspec.structs.asdict(self)
        fields["text"] = fields.pop("stored_text") or self.text
        return msgspec.json.encode(fields).decode()

    @property
    def source(self) -> SchemaSource:
        return SchemaSource(self.text, self.references)

    def describing(self, schema: Type) -> "SchemaDocuments":
        """One document in the same language."""
        if self.is_avro:
            return SchemaDocuments(True, render(schema, annotated=True))
        return SchemaDocuments(False, msgspec.json.encode(render_json_schema(schema)).decode())

    def parse(self) -> Type:
        if self.is_avro:
            return _parse_avro(self.source)
        named = [*self.references, (self.name, self.text)]
        check_schema_size(text for _, text in named)
        return parse_json_schema([(name, _load_json(name or "the schema", text)) for name, text in named])


def _read_json(path: Path) -> str:
    """A file that is not named as JSON, and does not begin as JSON does, is YAML."""
    text = read_schema_text(path)
    is_json = path.suffix in (".json", ".avsc") or text.lstrip().startswith(("{", "[", '"'))
    return text if is_json and path.suffix not in (".yaml", ".yml") else yaml_to_json(str(path), text)


def _load_json(name: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise SchemaError(f"{name}: {error}") from None


def _parse_avro(source: SchemaSource) -> Type:
    """An Avro schema here describes plain JSON, in which a union's value does not name its branch."""
    schema = parse_schema(source)
    features_of(schema)  # It holds the schema to the limits, before anything is expanded.
    for field in descendants(schema):
        if isinstance(field, Field) and encode_default(field) is not None:
            field.json_default = _json_default(field)
    return schema


def _json_default(field: Field) -> Any:
    """A default is written as a message would be, except for decimals and for numbers such as "NaN"."""
    default = field.default
    if not isinstance(default, str):
        return default
    first = branch_types(field.type)[0]
    with suppress(ValueError):  # It belongs to a later branch.
        if decimal := decimal_of(first):
            return float(f"{int.from_bytes(default.encode('latin-1'), signed=True)}e-{decimal.scale}")
        if first.kind in ("float", "double") and not math.isfinite(float(default)):
            return float(default)
    return default


def _is_avro(document: Any) -> bool:
    if isinstance(document, list):
        return True
    while isinstance(document, dict) and document.get("type") == "array":
        document = document.get("items")
    return document.get("type") in _ONLY_IN_AVRO if isinstance(document, dict) else isinstance(document, str)
