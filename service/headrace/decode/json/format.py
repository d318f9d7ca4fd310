"""JSON, as the topic decoder sees it."""

import sys
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from headrace.config import Limits, TopicConfig
from headrace.decode.defaults import null_default
from headrace.decode.format import SchemaSource
from headrace.decode.json.columns import Gatherer, gatherer
from headrace.decode.json.decoder import JsonDecoder
from headrace.decode.json.documents import Documents
from headrace.decode.json.gathering import Gathering, Items
from headrace.decode.json.shapes import Array, Map, Member, Record, Shape, Union
from headrace.errors import SchemaError
from headrace.features.batch import Batch
from headrace.features.evolve import spell_default
from headrace.features.layout import Layout
from headrace.features.places import Place, collect_features

_Keys = tuple[str, ...]


class JsonReader:
    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        self._shape = documents.shape()
        self.features = collect_features(self._shape.features(Place()))
        _refuse_shared_arrays(self._shape)
        self.text = documents.to_text()

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """Older rows read as messages that lack the new keys. A new branch of a union is null in them."""
        defaults = {
            feature.name: null_default(feature)
            for feature in self.features
            if feature.is_mask or any(mask not in existing for mask in self.features.masks_around(feature))
        }
        layout, gathering = Layout(self.features), Gathering(Limits().decoded_size)
        for member, place in _new_members(self._shape, Place(), existing):
            if member.default is not None:
                gatherer(member.shape, place, layout)(Items.top_level([member.default]), gathering)
        if not gathering.faults:
            (row,) = Batch.from_columns(layout, 1, gathering.columns).rows()
            defaults |= {name: spell_default(row[name]) for name in gathering.columns}
        return {name: default for name, default in defaults.items() if name not in existing}

    def check(self, document: Any) -> None:
        """Raise the Fault that a message with this parsed value would get."""
        gathering = Gathering(sys.maxsize)
        self._gather_all(Items.top_level([document]), gathering)
        if gathering.faults:
            raise gathering.faults[0]

    @cached_property
    def _gather_all(self) -> Gatherer:
        return gatherer(self._shape, Place(), Layout(self.features))

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> JsonDecoder:
        return JsonDecoder(self.documents.shape(open_enums=True) if inferred else self._shape, layout, limits)


def _refuse_shared_arrays(shape: Shape) -> None:
    """Keys may hold dots and hyphens, so two arrays can get one name while their features do not."""
    paths: dict[str, _Keys] = {}
    for name, keys in _arrays(shape, Place(), ()):
        if name in paths:
            raise SchemaError(
                f"the arrays at {list(paths[name])} and {list(keys)} would both be named {name!r}"
            )
        paths[name] = keys


def _arrays(shape: Shape, place: Place, keys: _Keys) -> Iterator[tuple[str, _Keys]]:
    match shape:
        case Union():
            for branch, at in shape.placed(place):
                yield from _arrays(branch, at.present(), keys)
        case Record():
            for member in shape.members:
                yield from _arrays(member.shape, place.field(member.key), (*keys, member.key))
        case Array():
            yield place.level_name, keys
            yield from _arrays(shape.items, place.items(), keys)
        case Map():
            yield place.level_name, keys
            yield from _arrays(shape.values, place.items().field("value"), keys)


def _new_members(shape: Shape, place: Place, existing: Collection[str]) -> Iterator[tuple[Member, Place]]:
    """The outermost members, outside any array, that give no existing feature."""
    if isinstance(shape, Union):
        for branch, at in shape.placed(place):
            yield from _new_members(branch, at.present(), existing) if at.mask_name in existing else ()
    elif isinstance(shape, Record):
        for member in shape.members:
            inside = place.field(member.key)
            if any(feature and feature.name in existing for feature in member.shape.features(inside)):
                yield from _new_members(member.shape, inside, existing)
            else:
                yield member, inside


class JsonFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> JsonReader | None:
        paths = self._config.schema_paths
        return JsonReader(Documents.from_paths(paths, self._config.message_type)) if paths else None

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> JsonReader:
        assert writer is not None, "the config demands `schema` where the framing names none"
        return JsonReader(Documents.from_source(writer))

    def reader(self, text: str) -> JsonReader:
        return JsonReader(Documents.from_text(text))
