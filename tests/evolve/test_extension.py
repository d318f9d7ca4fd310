"""Readers that are extended by random changes to random schemas."""

import json
import random
from copy import deepcopy

import pytest

from headrace.config import FeaturesConfig, Limits, TopicConfig
from headrace.decode.avro.schema import parse_schema
from headrace.decode.format import Bodies, SchemaSource
from headrace.decode.formats import load_format
from headrace.decode.types import Field, descendants
from headrace.decode.types import features_of as features_in
from headrace.errors import IncompatibleSchema
from headrace.features.batch import Layout
from headrace.features.defaults import FeatureHistory, Upgrade
from headrace.features.evolve import extend, with_defaults
from headrace.features.select import select_features
from tests.decode.avro import generate as avro
from tests.decode.avro.reference import linked, plain_features
from tests.decode.json import generate as plain
from tests.decode.support import exactly


def features_of(reader):
    return select_features(reader.features, FeaturesConfig(doubles="float64"))


def read(reader, features, source, bodies):
    decoder = reader.decoder(Layout(features), Limits(), True)
    return decoder.decode(Bodies.join(bodies), [decoder.compile(source)])


def extended(format, first, second, old_bodies):
    """Check what must hold for any two schemas. Return the extended reader and its features."""
    format = load_format(TopicConfig(format=format))
    reader = format.infer(first, None)
    wider = reader.extended(second)
    assert wider.extended(second) is wider
    assert wider.extended(first).extended(second).features == wider.extended(first).features
    assert format.reader(wider.text).features == wider.features
    before = features_of(reader)
    after = with_defaults(features_of(wider), wider.defaults(before.names), before)
    after = extend(before, after, evolves=True)
    # A row reads the same whether it was stored before the change or after.
    upgrade = Upgrade(before, after, FeatureHistory([before, after]))
    stored = read(reader, upgrade.needed, first, old_bodies).batch
    assert exactly(upgrade(stored).rows()) == exactly(read(wider, after, first, old_bodies).batch.rows())
    return wider, after


def without_aliases_and_some_defaults(rng, node):
    if isinstance(node, list):
        return [without_aliases_and_some_defaults(rng, each) for each in node]
    if not isinstance(node, dict):
        return node
    dropped = {"aliases"} | ({"default"} if rng.random() < 0.5 else set())
    return {
        key: value if key == "default" else without_aliases_and_some_defaults(rng, value)
        for key, value in node.items()
        if key not in dropped
    }


@pytest.mark.parametrize("backwards", [False, True])
def test_avro(backwards):
    compared = 0
    for seed in range(200):
        rng = random.Random(seed)
        first = avro.Schemas(rng, recursive=False).record(3, least_fields=2)
        second = without_aliases_and_some_defaults(rng, avro.changed(rng, first))
        if not isinstance(second, dict) or second["name"] != first["name"]:
            continue  # Another type.
        first, second = (second, first) if backwards else (first, second)
        if has_part_without_features(first):
            continue  # Older shards cannot say whether it was there.
        old, new = (
            [avro.encode(each, avro.random_value(rng, linked(each))) for _ in range(6)]
            for each in (first, second)
        )
        source = SchemaSource(json.dumps(second))
        wider, features = extended("avro", SchemaSource(json.dumps(first)), source, old)
        try:
            batch, faults, _ = read(wider, features, source, new)
        except IncompatibleSchema:
            continue
        good = [body for index, body in enumerate(new) if index not in faults]
        for row, body in zip(batch.rows(), good, strict=True):
            own = plain_features(body, linked(second), linked(second))
            shared = {name: value for name, value in own.items() if name in row and "nan" not in repr(value)}
            if any(name.endswith("-present") and row[name] != value for name, value in shared.items()):
                continue  # A union's branch was promoted into another.
            assert [name for name, value in shared.items() if not nearly(row[name], value)] == [], seed
            compared += len(shared)
    assert compared > 1500


def has_part_without_features(schema):
    parts = descendants(parse_schema(SchemaSource(json.dumps(schema))))
    return any(
        each.kind != "null" and not len(features_in(each)) for each in parts if not isinstance(each, Field)
    )


def nearly(ours, theirs):
    """A float feature rounds a writer's doubles and longs."""
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(nearly, ours, theirs))
    return ours == (pytest.approx(theirs, rel=1e-6) if isinstance(ours, float) else theirs)


def changed_json(rng, kind):
    """Only in ways that a dataset can follow."""
    match kind:
        case plain.Record():
            kept = {key: changed_json(rng, each) for key, each in kind.members.items() if rng.random() < 0.8}
            kind.members = kept | {"new": plain.random_type(rng, 2)}
        case plain.Array():
            kind.items = changed_json(rng, kind.items)
        case plain.Map():
            kind.values = changed_json(rng, kind.values)
        case plain.Union():
            return plain.Union(kind.branches, nullable=kind.nullable or rng.random() < 0.3)
    return plain.Union([kind], nullable=True) if rng.random() < 0.3 else kind


@pytest.mark.parametrize("is_avro", [False, True])
def test_json(is_avro):
    for seed in range(100):
        rng = random.Random(seed)
        first = plain.random_record(rng)
        changed_json(rng, second := deepcopy(first))
        one, two = (SchemaSource(json.dumps(each.schema(is_avro))) for each in (first, second))
        wider, features = extended(
            "json", one, two, [json.dumps(first.value(rng)).encode() for _ in range(6)]
        )
        values = [second.value(rng) for _ in range(6)]
        batch, faults, _ = read(wider, features, two, [json.dumps(each).encode() for each in values])
        assert not faults, seed
        for row, value in zip(batch.rows(), values, strict=True):
            expected = second.read(value, "", "", is_avro)
            assert {name: row[name] for name in expected} == expected, seed
