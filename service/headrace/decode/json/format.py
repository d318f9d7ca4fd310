"""The Format and Reader for JSON."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any, Self

from headrace.config import Limits, TopicConfig
from headrace.decode.extension import Dialect, extend_type, new_fields
from headrace.decode.format import (
    SchemaSource,
    null_default,
    null_in_older_rows,
)
from headrace.decode.json.decoder import JsonDecoder, check_same_type, field_defaults, message_checker
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.types import (
    Array,
    Map,
    Node,
    Primitive,
    Type,
    Union,
    descendants,
    features_of,
    is_nullable,
)
from headrace.errors import SchemaError
from headrace.features.batch import Layout


def _widen_integers(schema: Type) -> Type:
    """A dataset stores an int as an int64. Only in a union of several types does its range matter."""
    several = (each for each in descendants(schema) if isinstance(each, Union))
    deciding = {
        branch for each in several if len(each.branches) > 1 + is_nullable(each) for branch in each.branches
    }
    for each in descendants(schema):
        if isinstance(each, Primitive) and each.kind == "int" and each not in deciding:
            each.kind = "long"
    return schema


class JsonReader:
    def __init__(self, documents: SchemaDocuments, tells_types_by_name: bool = False) -> None:
        self.documents, self._tells_types_by_name = documents, tells_types_by_name
        self._schema = documents.parse()
        # The JSON Schema parser has its own limit on steps, which covers the nulls.
        self.features = features_of(self._schema, count_nulls=documents.is_avro)
        _check_array_names(self._schema)
        self.text, self.source = documents.to_text(), documents.source

    def extended(self, writer: SchemaSource) -> Self:
        ours, theirs = self.documents.parse(), SchemaDocuments.from_source(writer).parse()
        check_same_type(ours, theirs, self._tells_types_by_name)
        dialect: Dialect = "avro-for-json" if self.documents.is_avro else "json-schema"
        before = self.documents.describing(ours)
        extend_type(ours, theirs, dialect, adds_top_level_types=not self._tells_types_by_name)
        after = self.documents.describing(ours)
        return self if after == before else type(self)(after, self._tells_types_by_name)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """Older rows read as messages that lack the new keys. A new branch of a union is null in them."""
        defaults = {each.name: null_default(each) for each in null_in_older_rows(self.features, existing)}
        return defaults | field_defaults(list(new_fields(Node(self._schema), existing)))

    def check(self, text: bytes) -> None:
        """Raise the Fault that this message would get."""
        self._check(text)

    @cached_property
    def _check(self) -> Callable[[bytes], None]:
        return message_checker(self._schema, self.features)

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> JsonDecoder:
        schema = _widen_integers(self.documents.parse()) if inferred else self._schema
        return JsonDecoder(schema, layout, limits, inferred, self._tells_types_by_name)


def _check_array_names(schema: Type) -> None:
    """Keys may hold dots and hyphens, so two arrays can get one name while their features do not."""
    seen: dict[str, list[str]] = {}
    for name, keys in _arrays(Node(schema), []):
        if name in seen:
            raise SchemaError(f"the arrays at {seen[name]} and {keys} would both be named {name!r}")
        seen[name] = keys


def _arrays(node: Node, keys: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields the name of each array and map, with the keys that lead to it."""
    for _, branch, _ in node.branches():
        if isinstance(branch.type, Array | Map):
            yield branch.path.level_name, keys
            yield from _arrays(branch.items(), keys)
        for field in branch.fields:
            yield from _arrays(branch.child(field), [*keys, field.name])


class JsonFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> JsonReader | None:
        paths = self._config.schema_paths
        return self._reader(SchemaDocuments.from_paths(paths, self._config.message_type)) if paths else None

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> JsonReader:
        assert writer is not None, "the config demands `schema` where the framing names none"
        return self._reader(SchemaDocuments.from_source(writer))

    def reader(self, text: str) -> JsonReader:
        return self._reader(SchemaDocuments.from_text(text))

    def _reader(self, documents: SchemaDocuments) -> JsonReader:
        return JsonReader(documents, tells_types_by_name=self._config.other_types is not None)
