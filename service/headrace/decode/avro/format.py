"""Avro, as the topic decoder sees it."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from headrace.config import Limits, TopicConfig
from headrace.decode.avro.compiler import Enclosing, places_holding
from headrace.decode.avro.decoder import AvroDecoder
from headrace.decode.avro.defaults import encode_default
from headrace.decode.avro.features import branches, features_of, walk
from headrace.decode.avro.files import read_schema_files, reader_file
from headrace.decode.avro.parse import parse_schema
from headrace.decode.avro.render import render
from headrace.decode.avro.schema import Field, Record, Type
from headrace.decode.format import Bodies, SchemaSource
from headrace.features.evolve import spell_default
from headrace.features.layout import Layout
from headrace.features.places import Place


class AvroReader:
    def __init__(self, schema: Type, unsized_bytes: bool = False) -> None:
        self.schema = schema
        self.features = features_of(schema)
        self._unsized_bytes = unsized_bytes

    @cached_property
    def text(self) -> str:
        return render(self.schema)

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> AvroDecoder:
        return AvroDecoder(self.schema, layout, limits, inferred, self._unsized_bytes)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """New fields take their defaults. What is nullable and has none, a new branch included, is null."""
        fields = list(_new_fields(self.schema, Place(), (), places_holding(existing)))
        decoder = self.decoder(Layout(self.features), Limits(), inferred=False)
        row = next(decoder.decode(Bodies.join([b""]), [decoder.compiler().defaults(fields)]).batch.rows(), {})
        known = {each.name for field, *where in fields for each in walk(field.type, *where) if each}  # type: ignore[arg-type]
        for feature in self.features:
            if feature.is_mask or any(mask not in existing for mask in self.features.masks_around(feature)):
                known.add(feature.name)
        return {name: spell_default(row[name]) for name in row if name in known and name not in existing}


def _new_fields(
    schema: Type, place: Place, enclosing: Enclosing, old_places: set[str]
) -> Iterator[tuple[Field, Place, Enclosing]]:
    """The outermost fields, outside any array, that hold no old feature and have a default."""
    for record, record_place, _ in branches(schema, place):
        if isinstance(record, Record) and record not in enclosing and record_place.path in old_places:
            for field in record.fields:
                where = record_place.field(field.name), (*enclosing, record)
                if where[0].path in old_places:
                    yield from _new_fields(field.type, *where, old_places)
                elif encode_default(field) is not None:
                    yield field, *where


class AvroFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> AvroReader | None:
        if not self._config.schema_paths:
            return None
        files = read_schema_files(self._config.schema_paths)
        return self._reader(reader_file(files, self._config.message_type).schema)

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> AvroReader:
        assert writer is not None, "the config demands `schema` where the framing names none"
        return self._reader(parse_schema(writer))

    def reader(self, text: str) -> AvroReader:
        return self._reader(parse_schema(SchemaSource(text)))

    def _reader(self, schema: Type) -> AvroReader:
        return AvroReader(schema, unsized_bytes=self._config.framing == "confluent")
