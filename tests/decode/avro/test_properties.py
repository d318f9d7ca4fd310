import random

import numpy as np
import pytest

import headrace
from headrace.decode.avro.schema import fingerprint, parse_schema
from headrace.decode.format import SchemaSource
from headrace.errors import IncompatibleSchema
from headrace.shards.tfrecord.encoder import ExampleEncoder
from tests.decode.avro.generate import changed, encode, random_schema, random_value
from tests.decode.avro.reference import Unreadable, linked, plain_features
from tests.decode.support import decoder_for, exactly, messages, rows_of, save
from tests.examples import parse_with_tensorflow, stored_form


def scenario(seed, evolve):
    """(writer, reader, bodies, each body's row or None if the reader cannot read it)."""
    rng = random.Random(seed)
    writer = random_schema(rng)
    reader = changed(rng, writer) if evolve else writer
    written, read = linked(writer), linked(reader)
    bodies = [encode(writer, random_value(rng, written)) for _ in range(8)]

    def row(body):
        try:
            return plain_features(body, written, read)
        except Unreadable:
            return None

    return writer, reader, bodies, [row(body) for body in bodies]


@pytest.mark.kernels
@pytest.mark.parametrize("evolve", [False, True])
def test_random_schemas_agree_with_a_plain_reading(evolve):
    rows_compared = 0
    for seed in range(400):
        writer, reader, bodies, expected = scenario(seed, evolve)
        try:
            result = headrace.decode_avro_init(writer, reader_schema=reader).decode(bodies)
        except IncompatibleSchema:
            assert evolve, seed
            continue
        good = [row for row in expected if row is not None]
        assert exactly(rows_of(result)) == exactly(good), seed
        assert all(text.startswith("incompatible-schema") for text in result.errors.values()), seed
        rows_compared += len(good)
    assert rows_compared > 3000


def test_interleaved_versions_come_back_from_tensorflow(tmp_path):
    compared = 0
    for seed in range(1000, 1060):
        writer, reader, bodies, expected = scenario(seed, evolve=True)
        rng, read = random.Random(seed), linked(reader)
        newer = [encode(reader, random_value(rng, read)) for _ in bodies]
        paths = [save(tmp_path, writer, "1.avsc"), save(tmp_path, reader, "2.avsc")]
        old, new = (b"\xc3\x01" + fingerprint(parse_schema(SchemaSource(p.read_text()))) for p in paths)
        if old == new:
            continue  # They differ only in what a fingerprint leaves out.
        values = [each for pair in zip(bodies, newer, strict=True) for each in (old + pair[0], new + pair[1])]
        rows = [
            each
            for row, body in zip(expected, newer, strict=True)
            for each in (row, plain_features(body, read, read))
        ]

        decoder = decoder_for(framing="single-object", schema=paths, features={"doubles": "float64"})
        batch = decoder.decode(messages(*values)).batch
        if not len(batch.features):
            continue
        (tmp_path / "shard").write_bytes(ExampleEncoder(batch.layout).encode(batch).data)

        good = [stored_form(row) for row in rows if row is not None]
        assert exactly(parse_with_tensorflow(tmp_path / "shard", batch.features)) == exactly(good), seed
        compared += len(good)
    assert compared > 700


@pytest.mark.kernels
def test_excluded_features_leave_the_others_as_they_were(tmp_path):
    for seed in range(2000, 2150):
        writer, _, bodies, expected = scenario(seed, evolve=False)
        values = [name for name in expected[0] if not name.endswith("-present")]
        if len(values) < 2:
            continue
        kept = random.Random(seed).sample(values, len(values) // 2)
        features = {"include": kept, "doubles": "float64"}
        decoder = decoder_for(framing="none", schema=save(tmp_path, writer), features=features)
        batch = decoder.decode(messages(*bodies)).batch
        names = batch.features.names
        assert {name for name in names if not name.endswith("-present")} == set(kept)
        assert exactly(batch.rows()) == exactly(
            stored_form({n: row[n] for n in names}) for row in expected
        ), seed


@pytest.mark.kernels
def test_a_bad_message_leaves_no_trace_in_its_neighbours():
    for seed in range(3000, 3150):
        writer, _, bodies, expected = scenario(seed, evolve=False)
        damaged = [each for body in bodies for each in (body[:-1] if body else b"\0", body + b"\0", body)]
        result = headrace.decode_avro_init(writer).decode(damaged)
        assert np.array_equal(result.indexes, np.arange(2, len(damaged), 3)), seed
        assert exactly(rows_of(result)) == exactly(expected), seed
