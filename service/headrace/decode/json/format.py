"""The Format and Reader for JSON."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Self

import msgspec

from headrace.config import Limits, Override, TopicConfig
from headrace.decode.extension import Dialect, allow_nulls, extend_type, new_fields
from headrace.decode.format import BodyDecoder, GrownSchema, SchemaSource, null_default, null_in_older_rows
from headrace.decode.json.compiler import NO_SIZE_LIMIT
from headrace.decode.json.decoder import JsonDecoder, check_same_type, checked, field_defaults
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.growth import GrowingDecoder, Growth, integer_with_fraction
from headrace.decode.json.inference import infer_schema
from headrace.decode.json.json_schema import UNTITLED
from headrace.decode.json.sample import is_too_large
from headrace.decode.types import (
    Array,
    Field,
    Map,
    Node,
    Primitive,
    Record,
    Type,
    Union,
    descendants,
    features_of,
    is_nullable,
    sole_type,
)
from headrace.errors import Fault, Reason, SchemaError
from headrace.features.batch import Layout
from headrace.features.feature import DType, FeatureSet
from headrace.features.naming import MAX_FEATURES
from headrace.features.select import KEY_PREFIX

_FLOATS = (DType.FLOAT32, DType.FLOAT64)
_FEATURES_PER_KEY = 2
"""A value and its mask."""
_ANY_VALUE = SchemaDocuments(False, "{}")


def _widen_integers(schema: Type) -> Type:
    """A dataset stores an int as an int64. Only in a union of several types does its range matter."""
    several = (each for each in descendants(schema) if isinstance(each, Union))
    deciding = {
        branch for each in several if len(each.branches) > 1 + is_nullable(each) for branch in each.branches
    }
    for each in descendants(schema):
        if isinstance(each, Primitive) and each.kind == "int" and not each.time and each not in deciding:
            each.kind = "long"
    return schema


def _float_overridden(schema: Type, available: FeatureSet, layout: Layout) -> None:
    """An integer that a `dtype` override stores as a float may be any number."""
    floats = {feature.source for feature in layout.features if feature.dtype in _FLOATS}
    floats &= {feature.name for feature in available if feature.dtype == DType.INT64}
    for node, _ in _nodes(Node(schema)) if floats else ():
        only = sole_type(node.type)
        if isinstance(only, Primitive) and only.kind == "long" and not only.time and node.path.name in floats:
            only.kind = "double"


def _follow_overrides(overrides: Mapping[str, Override], schema: Type) -> None:
    """Overrides say what a sample cannot.

    `dtype: timestamp` takes more forms than an inferred time does, so its text stays text. An object with
    `keys` is a map, so a key that the sample lacks has the type of the others, if they agree.
    """
    if not any(each.keys or each.dtype == "timestamp" for each in overrides.values()):
        return
    for node, _ in _nodes(Node(schema)):
        override = overrides.get(node.path.name, Override())
        if isinstance(node.type, Primitive) and node.type.is_time_text:
            of_all_keys = overrides.get(node.path.name.rpartition(".")[0], Override())
            if (override.dtype or of_all_keys.dtype) == "timestamp":
                node.type.kind, node.type.time, node.type.is_time_text = "string", None, False
        elif isinstance(record := node.type, Record) and override.keys:
            kinds = {
                (features := features_of(each.type), *features.logical_types.items())
                for each in record.fields
            }
            names = {each.name for each in record.fields}
            if len(kinds) == 1:
                missing = (key for key in dict.fromkeys(override.keys) if key not in names)
                record.fields += [Field(key, deepcopy(record.fields[0].type)) for key in missing]


def _drop_opt_in(schema: Type, layout: Layout) -> None:
    """What the dataset has not opted in to is read as the first release read it."""

    def is_selected(node: Node) -> bool:
        return any(feature.source in layout.slot_by_source for feature in node.features())

    for node, _ in list(_nodes(Node(schema))):
        match node.type:
            case Record() as record:
                record.fields = [f for f in record.fields if not f.opt_in or is_selected(node.child(f))]
                if (
                    record.extra
                    and record.extra.opt_in
                    and (extra := node.extra())
                    and not is_selected(extra)
                ):
                    record.extra = None
            case Union([only, _], opt_in=True) as union if node.path.mask_name not in layout.slot_by_source:
                union.branches, union.names = [only], union.names[:1]


class JsonReader:
    def __init__(self, documents: SchemaDocuments, config: TopicConfig | None = None) -> None:
        self.documents, self._config = documents, config
        self._tells_types_by_name = config is not None and config.other_types is not None
        self._new_decoder = partial(
            JsonDecoder, is_avro=documents.is_avro, avro_encoding=config is not None and config.avro_encoding
        )
        self._schema = documents.parse()
        # The JSON Schema parser has its own limit on steps, which covers the nulls.
        self.features = features_of(self._schema, count_nulls=documents.is_avro)
        _check_array_names(self._schema)
        self.text, self.source = documents.to_text(), documents.source

    def extended(self, writer: SchemaSource) -> Self:
        if isinstance(writer, GrownSchema):
            return type(self)(SchemaDocuments(self.documents.is_avro, writer.text), self._config)
        ours, theirs = self.documents.parse(), SchemaDocuments.from_source(writer).parse()
        check_same_type(ours, theirs, self._tells_types_by_name)
        dialect: Dialect = "avro-for-json" if self.documents.is_avro else "json-schema"
        before = self.documents.describing(ours)
        extend_type(ours, theirs, dialect, adds_top_level_types=not self._tells_types_by_name)
        after = self.documents.describing(ours)
        return self if after == before else type(self)(after, self._config)

    def other_type_warning(self, writer: SchemaSource) -> str | None:
        ours, theirs = self._schema, SchemaDocuments.from_source(writer).parse()
        if not (isinstance(ours, Record) and isinstance(theirs, Record)):
            return None
        if len({ours.short_name, theirs.short_name} - {UNTITLED}) <= 1:
            return None
        return (
            f"its messages are {theirs.full_name}, and are stored as {ours.full_name}. "
            "If that is another type, set `other_types` to skip or dead-letter"
        )

    def with_nulls(self, existing: Collection[str], wanted: Collection[str]) -> Self:
        if not allow_nulls(ours := self.documents.parse(), existing, wanted):
            return self
        return type(self)(self.documents.describing(ours), self._config)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """Older rows read as messages that lack the new keys. A new branch of a union is null in them."""
        maps = filter(None, (node.extra() for node, _ in _nodes(Node(self._schema))))
        empty = [each for node in maps for each in node.features() if each.name not in existing]
        defaults = {
            each.name: null_default(each) for each in (*empty, *null_in_older_rows(self.features, existing))
        }
        return defaults | field_defaults(list(new_fields(Node(self._schema), existing)))

    def checked(self, texts: Sequence[bytes]) -> Iterator[bytes]:
        """Each message in turn, until one is bad. Then it raises that one's Fault."""
        return checked(self._checker, texts)

    @cached_property
    def _checker(self) -> JsonDecoder:
        return self._new_decoder(self._schema, Layout(self.features), NO_SIZE_LIMIT, False, False)

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> BodyDecoder[Any]:
        config, schema = self._config, self.documents.parse()
        if not (config and config.evolve) and any(feature.opt_in for feature in self.features):
            _drop_opt_in(schema, layout)
        if inferred:
            _widen_integers(schema)
        new_decoder = partial(self._new_decoder, schema, layout, limits, inferred, self._tells_types_by_name)
        if config is None or config.uses_registry or not inferred:
            return new_decoder()
        _float_overridden(schema, self.features, layout)
        growth = Growth(self.documents, JsonReader) if config.evolve else None
        has_room = len(self.features) + _FEATURES_PER_KEY <= MAX_FEATURES
        prefix = KEY_PREFIX if config.part == "key" else ""
        return GrowingDecoder(new_decoder, growth, has_room, partial(_float_remedy, schema, layout, prefix))


def _float_remedy(schema: Type, layout: Layout, prefix: str, body: bytes) -> str | None:
    if (source := integer_with_fraction(schema, body, layout.slot_by_source)) is None:
        return None
    name = msgspec.json.encode(prefix + source).decode()
    return (
        f"to store such numbers, set `features: {{overrides: {{{name}: {{dtype: float64}}}}}}` "
        "and write to a new output.path"
    )


def _check_array_names(schema: Type) -> None:
    """Keys may hold dots and hyphens, so two arrays can get one name while their features do not."""
    seen: dict[str, tuple[str, ...]] = {}
    for node, keys in _nodes(Node(schema)):
        if isinstance(node.type, Array | Map):
            if (name := node.path.level_name) in seen:
                raise SchemaError(f"the arrays at {[*seen[name]]} and {[*keys]} would both be named {name!r}")
            seen[name] = keys


def _nodes(node: Node, keys: tuple[str, ...] = ()) -> Iterator[tuple[Node, tuple[str, ...]]]:
    """The node and each one under it, with the keys that lead there."""
    yield node, keys
    if isinstance(node.type, Union):
        for branch in node.branches():
            yield from _nodes(branch.node, keys)
    if isinstance(node.type, Array | Map):
        yield from _nodes(node.items(), keys)
    for field in node.fields:
        yield from _nodes(node.child(field), (*keys, field.name))
    if extra := node.extra():
        yield from _nodes(extra, keys)


class JsonFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> JsonReader | None:
        paths = self._config.schema_paths
        if not paths:
            return None
        documents = SchemaDocuments.from_paths(paths, self._config.message_type)
        if self._config.avro_encoding and self._config.part == "value" and not documents.is_avro:
            raise SchemaError(f"avro_encoding needs an Avro schema, and {paths[-1]} is a JSON Schema")
        return self._reader(documents)

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> JsonReader:
        if writer is not None:
            return self._reader(SchemaDocuments.from_source(writer))
        if is_too_large(body or b""):
            raise Fault(Reason.OVER_LIMIT, "it is too large to infer features from; set `schema`")
        next(self._any_value.checked([body or b""]))  # A sample with this body in it has given no schema.
        raise Fault(Reason.WRONG_TYPE, "it shows the type of no field, so no features can be inferred yet")

    def infer_from_sample(self, bodies: Sequence[bytes]) -> JsonReader | None:
        schema = infer_schema(bodies, partial(_follow_overrides, self._config.features.overrides))
        return (
            None
            if schema is None
            else self._reader(SchemaDocuments(False, msgspec.json.encode(schema).decode()))
        )

    def reader(self, text: str) -> JsonReader:
        return self._reader(SchemaDocuments.from_text(text))

    @cached_property
    def _any_value(self) -> JsonReader:
        return JsonReader(_ANY_VALUE)

    def _reader(self, documents: SchemaDocuments) -> JsonReader:
        return JsonReader(documents, self._config)
