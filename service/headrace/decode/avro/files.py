"""Reads the Avro schema files that a topic's `schema` setting names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.decode.avro.schema import fingerprint, load_json, parse_schema
from headrace.decode.format import SchemaSource, read_schema_text
from headrace.decode.types import Named, Type, descendants
from headrace.errors import ConfigError, SchemaError
from headrace.text import did_you_mean

_SUFFIXES = (".avsc", ".json")


@dataclass(frozen=True)
class SchemaFile:
    path: Path
    source: SchemaSource
    schema: Type

    @property
    def name(self) -> str | None:
        return self.schema.full_name if isinstance(self.schema, Named) else None


def read_schema_files(paths: Sequence[Path]) -> list[SchemaFile]:
    """Any file may use the types of the others. A folder stands for its schema files, by name."""
    texts = {file: read_schema_text(file) for path in paths for file in _files_in(path)}
    files = []
    try:
        for path, text in texts.items():  # noqa: B007 - a syntax error is then named by its own file.
            load_json(text)
        for path, text in texts.items():
            source = SchemaSource(text, tuple((other.name, texts[other]) for other in texts if other != path))
            files.append(SchemaFile(path, source, parse_schema(source)))
    except SchemaError as error:
        raise ConfigError(f"{path}: {error}") from None
    return files


def reader_file(files: list[SchemaFile], message_type: str | None) -> SchemaFile:
    """The last file that defines `message_type`, or without one the last that no other file uses."""
    if message_type is None:
        used = {name for file in files for name in _names_inside(file.schema) if name != file.name}
        return ([file for file in files if file.name not in used] or files)[-1]
    for file in reversed(files):
        if isinstance(file.schema, Named) and message_type in (file.name, file.schema.short_name):
            return file
    hint = did_you_mean(message_type, (file.name for file in files if file.name))
    raise ConfigError(f"message_type: no schema file defines {message_type!r}{hint}")


def sources_by_fingerprint(paths: Sequence[Path]) -> dict[bytes, SchemaSource]:
    return {fingerprint(file.schema): file.source for file in read_schema_files(paths)}


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Dotfiles are editors' leftovers, and the links that Kubernetes puts in a mounted folder.
    files = sorted(
        file for file in path.iterdir() if file.suffix in _SUFFIXES and not file.name.startswith(".")
    )
    if not files:
        raise ConfigError(f"{path} holds no {' or '.join(_SUFFIXES)} file")
    return files


def _names_inside(schema: Type) -> Iterator[str]:
    return (each.full_name for each in descendants(schema) if isinstance(each, Named))
