import io
import json
import random
import re

import fastavro
import pytest

import headrace
from headrace.decode.avro.schema import fingerprint, parse_schema, render
from headrace.decode.format import SchemaSource
from tests.decode.avro import reference
from tests.decode.avro.generate import encode, random_value
from tests.decode.support import decode, exactly, messages, rows_of
from tests.examples import stored_form
from tests.needs import public_data

pytestmark = pytest.mark.kernels


def rows_checked_by_fastavro(schema, data, count):
    bare = reference.without_logical_types(schema)
    parsed, types = fastavro.parse_schema(bare, _ignore_default_error=True), reference.linked(bare)
    ours, theirs = io.BytesIO(data), io.BytesIO(data)
    for _ in range(count):
        value = reference.resolve(reference.read(ours, types), types, types)
        assert reference.agrees_with_fastavro(value, fastavro.schemaless_reader(theirs, parsed), types)
        yield reference.flatten(value, types)


def test_every_container_agrees_with_fastavro():
    paths = sorted(public_data("").rglob("*.avro"))
    assert len(paths) >= 28
    for path in paths:
        blocks = fastavro.block_reader(io.BytesIO(path.read_bytes()))
        schema = json.loads(blocks.metadata["avro.schema"])
        expected = [
            stored_form(row)
            for block in blocks
            for row in rows_checked_by_fastavro(schema, block.bytes_.getvalue(), block.num_records)
        ]
        decoded = decode(messages(path.read_bytes()), framing="container", features={"doubles": "float64"})
        assert not decoded.faults, path
        assert exactly(decoded.batch.rows()) == exactly(expected), path


def test_every_schema_agrees_with_fastavro():
    paths = sorted(public_data("").rglob("*.avsc"))
    assert len(paths) >= 35
    rng = random.Random(0)
    for path in paths:
        schema = json.loads(path.read_text())
        bare = reference.without_logical_types(schema)
        bodies = [encode(bare, random_value(rng, reference.linked(bare))) for _ in range(10)]
        result = headrace.decode_avro_init(path.read_text()).decode(bodies)
        expected = rows_checked_by_fastavro(schema, b"".join(bodies), len(bodies))
        assert exactly(rows_of(result)) == exactly(expected), path


def test_fingerprints_match_the_avro_project():
    text = public_data("apache-avro/data/schema-tests.txt").read_text()
    cases = re.findall(
        r"<<INPUT\s(.*?)(?:\nINPUT)?\n<<canonical [^\n]*\n<<fingerprint (-?\d+)", text, re.DOTALL
    )
    assert len(cases) >= 20
    for schema, expected in cases:
        parsed = parse_schema(SchemaSource(schema.rpartition("<<INPUT")[2]))
        for each in (parsed, parse_schema(SchemaSource(render(parsed)))):
            assert int.from_bytes(fingerprint(each), "little", signed=True) == int(expected), schema


def test_a_single_object_written_by_java():
    folder = public_data("apache-avro/data/messageV1")
    sample = messages((folder / "test_message.bin").read_bytes())
    decoded = decode(sample, framing="single-object", schema=folder / "test_schema.avsc")
    assert list(decoded.batch.rows()) == [{"id": 42, "name": b"Bill", "tags": [b"dog_lover", b"cat_hater"]}]
