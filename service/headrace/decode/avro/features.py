"""The features of an Avro schema."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from headrace.decode.avro.schema import Array, Map, Named, Record, Type, Union, decimal_of
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.places import Place, collect_features

_NUMBERS = {
    "boolean": DType.BOOL,
    "int": DType.INT32,
    "long": DType.INT64,
    "float": DType.FLOAT32,
    "double": DType.FLOAT64,
}


class Branch(NamedTuple):
    schema: Type
    place: Place
    """Where the branch's value stands."""
    mask: Feature | None


def branches(schema: Type, place: Place) -> list[Branch]:
    """The types that a value here can have. Anything but a union has one."""
    choices = schema.branches if isinstance(schema, Union) else [schema]
    if len(choices) == 1:
        return [Branch(choices[0], place, None)]
    short_names = Counter(_short_name(choice) for choice in choices if choice.kind != "null")

    def branch(choice: Type) -> Branch:
        if choice.kind == "null":
            return Branch(choice, place, None)
        name = _short_name(choice)
        if isinstance(choice, Named) and short_names[name] > 1:
            name = choice.full_name
        own = place if short_names.total() == 1 else place.branch(name)
        return Branch(choice, own.present(), own.mask_feature())

    return [branch(choice) for choice in choices]


def _short_name(schema: Type) -> str:
    return schema.short_name if isinstance(schema, Named) else schema.kind


def features_of(schema: Type) -> FeatureSet:
    return collect_features(walk(schema, Place()))


def walk(schema: Type, place: Place, enclosing: tuple[Record, ...] = ()) -> Iterator[Feature | None]:
    match schema:
        case Union():
            for branch in branches(schema, place):
                yield branch.mask
                yield from walk(branch.schema, branch.place, enclosing)
        case Array():
            yield from walk(schema.items, place.items(), enclosing)
        case Map():
            yield place.items().field("key").feature(DType.BYTES)
            yield from walk(schema.values, place.items().field("value"), enclosing)
        case Record() if schema not in enclosing:
            yield None
            for field in schema.fields:
                yield from walk(field.type, place.field(field.name), (*enclosing, schema))
        case _ if decimal_of(schema):
            yield replace(place.feature(DType.FLOAT64), exact=True)
        case _:
            yield None if schema.kind == "null" else place.feature(_NUMBERS.get(schema.kind, DType.BYTES))
