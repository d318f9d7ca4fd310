"""Runs of scalars have a loop of their own, which must leave all that is unusual to the plan."""

import io
import random

import fastavro
import pytest

import headrace
from tests.decode.avro.generate import array, encode, record
from tests.decode.support import exactly, rows_of

pytestmark = pytest.mark.kernels

VALUES = {
    "boolean": [False, True],
    "int": [0, -1, 63, 64, 2**31 - 1, -(2**31)],
    "long": [0, -1, 2**34, 2**55 - 1, -(2**55), 2**55, 2**63 - 1, -(2**63)],
    "float": [0.0, -1.5, float("inf")],
    "double": [0.0, -0.1, 1e300],
    "string": ["", "a", "é" * 40],
}
# The loop reads ahead, so it leaves the last bytes of a batch alone. After these, it takes a whole message.
FILLER = bytes(16)


@pytest.mark.parametrize(
    "union", [lambda kind: kind, lambda kind: ["null", kind], lambda kind: [kind, "null"]]
)
def test_every_kind_matches_fastavro(union):
    rng, schema = random.Random(0), record(**{f"a_{kind}": union(kind) for kind in VALUES})
    nulls = [None] * isinstance(union("int"), list)
    rows = [{f"a_{kind}": rng.choice(values + nulls) for kind, values in VALUES.items()} for _ in range(500)]
    bodies = [encode(schema, row) for row in rows]
    expected = [fastavro.schemaless_reader(io.BytesIO(body), schema) for body in bodies]
    assert headrace.decode_avro_init(schema).decode(bodies).to_arrow().to_pylist() == expected


@pytest.mark.parametrize(
    ("kind", "body", "outcome"),
    [
        (["null", "int"], b"\x82\x00\x06", 3),
        (["null", "int"], b"\x80\x00", None),
        (["null", "int"], b"\x04\x06", "an index outside its union"),
        (["null", "int"], b"\x01\x06", "an index outside its union"),
        (["null", "float"], b"\x02\0\0\0", "the body ends inside"),
        (["null", "float"], b"", "the body ends inside"),
        ("float", b"\0\0\0", "the body ends inside"),
        ("int", b"\x80\x80\x80\x80\x10", "more than 32 bits"),
        ("long", b"\x80", "the body ends inside"),
        ("boolean", b"\x02", "neither 0 nor 1"),
        ("string", b"\x01", "a negative length"),
        ("string", b"\x04a", "the body ends inside"),
    ],
)
def test_the_unusual_is_read_as_at_the_end_of_a_batch(kind, body, outcome):
    compiled = headrace.decode_avro_init(record(x=kind))
    for result in (compiled.decode([body]), compiled.decode([body, FILLER])):
        if isinstance(outcome, str):
            assert outcome in result.errors[0] and not len(result.indexes)
        else:
            assert result.to_arrow().to_pylist() == [{"x": outcome}]


def test_a_damaged_message_leaves_nothing_in_the_next_row():
    item = record("Item", n=["null", "int"], flag=["null", "boolean"])
    schema = record(a=["null", "int"], b=["null", "string"], items=array(item), c="float")
    full = encode(schema, {"a": -1, "b": "text", "items": [{"n": -1, "flag": True}] * 3, "c": 1})
    empty = encode(schema, {"a": None, "b": None, "items": [{"n": None, "flag": None}], "c": 0})
    compiled = headrace.decode_avro_init(schema)
    for cut in range(len(full)):
        after = compiled.decode([full, full[:cut], empty, FILLER])
        assert exactly(rows_of(after)) == exactly(rows_of(compiled.decode([full, empty])))
