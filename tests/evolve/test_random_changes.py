"""Random changes go through the service, and every reader gives what a plain Python model says."""

import random

import pytest

import headrace
from tests.readers.changing import MISSING, Changes, flatten, random_value, stored_part
from tests.readers.judging import check_dataset
from tests.training.trips import by_id

VERSIONS = 4


def avro_type(node, name="R"):
    if node.kind == "record":
        fields = [
            {
                "name": each.name,
                "type": avro_type(each, f"{name}_{each.name}"),
                "default": avro_value(each, MISSING),
            }
            for each in node.children
        ]
        plain = {"type": "record", "name": name, "fields": fields}
    elif node.kind == "map":
        plain = {"type": "map", "values": avro_type(node.children[0].children[1], name)}
    elif node.kind == "array":
        plain = {"type": "array", "items": avro_type(node.children[0], name)}
    else:
        plain = node.kind
    if not node.nullable:
        return plain
    return ["null", plain] if node.default is None else [plain, "null"]


def avro_value(node, value):
    value = node.default if value is MISSING else value
    if value is None or not node.children:
        return value
    if node.kind == "record":
        return {each.name: avro_value(each, value.get(each.name, MISSING)) for each in node.children}
    items = [avro_value(node.children[0], each) for each in value]
    return {each["key"]: each["value"] for each in items} if node.kind == "map" else items


def settings(schema):
    leaves = [(node, path) for node, path in schema.walk() if not node.children]
    overrides = {}
    for node, path in leaves:
        override = {} if node.fill is None else {"fill": node.fill}
        if path.levels and all(level.size for level in path.levels):
            override["shape"] = [level.size for level in path.levels]
        if override and not node.excluded:
            overrides[path.name] = override
    exclude = [path.name for node, path in leaves if node.excluded]
    return {"doubles": "float64", "exclude": exclude, "overrides": overrides}


@pytest.mark.parametrize(("file_format", "seed"), [("tfrecord", 2), ("parquet", 7)])
def test_random_changes(changing, seed):
    changing.use_consumer_protocol()
    rng, values, views = random.Random(seed), [], []
    # A `shape` fixes all of a feature's arrays or none.
    for schema in Changes(rng, VERSIONS, sizes=[1, 2] if seed % 3 == 1 else [None]).schemas:
        own = [random_value(rng, schema) | {"id": len(values) + each} for each in range(4)]
        writer = avro_type(schema)
        changing.write(writer, *(avro_value(schema, each) for each in own))
        if (features := settings(schema))["overrides"] or features["exclude"]:
            changing.set_schema(writer)  # They can name only features that are known at the start.
        changing.ingest(evolve=True, features=features)
        values += [stored_part(schema, each) for each in own]
        views.append((headrace.snapshot(changing.path), [flatten(schema, each) for each in values]))
    check_dataset(changing.path, expected := views[-1][1])
    assert by_id(headrace.shard_dataset(changing.path)) == expected
    for snapshot, expected in views:
        assert by_id(headrace.read_shards(changing.path, snapshot=snapshot)) == expected
