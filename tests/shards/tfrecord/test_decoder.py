"""The reader of a dataset's own Examples, against TensorFlow's parser and on records that do not fit."""

import io
import random

import pytest

from headrace.errors import DamagedFile
from headrace.features.feature import DType, Feature, FeatureSet, Level
from headrace.shards.tfrecord.decoder import TFRecordReader
from tests.decode.avro.generate import encode, random_schema, random_value, record
from tests.decode.avro.reference import linked
from tests.decode.json.generate import Array, Record, Scalar, Union, decoded, reader_of
from tests.decode.stored import example, stored_examples
from tests.decode.support import decode, exactly, messages, save
from tests.shards.tfrecord.files import framed

pytestmark = pytest.mark.kernels

PAIR = (Level("pair", "pair", size=2),)
ITEMS = (Level("items", "items"),)
FEATURES = FeatureSet(
    [
        Feature("id", "id", DType.INT64),
        Feature("pair", "pair", DType.FLOAT32, PAIR),
        Feature("items.a_long_name", "items.a_long_name", DType.BYTES, ITEMS),
        Feature("items.b_long_name", "items.b_long_name", DType.INT64, ITEMS),
    ]
)
GOOD = {"id": [-1], "pair": [0.5, 2.0], "items.a_long_name": [b"x" * 300], "items.b_long_name": [2**62]}
ROW = GOOD | {"id": -1}


def read(payloads, stored=FEATURES, wanted=None, skip=0):
    reader = TFRecordReader(stored, stored if wanted is None else wanted, "none")
    file = io.BytesIO(framed(payloads))
    return [row for batch in reader.read(file, "shard", skip) for row in batch.rows()]


def test_any_features_of_random_schemas_come_back_as_they_were_decoded(tmp_path):
    compared = 0
    for seed in range(150):
        rng = random.Random(seed)
        schema = random_schema(rng)
        bodies = [encode(schema, random_value(rng, linked(schema))) for _ in range(8)]
        settings = {"doubles": rng.choice(["float32", "float64"])}
        path = save(tmp_path, schema)
        batch = decode(messages(*bodies), framing="none", schema=str(path), features=settings).batch
        features, skip = batch.features, rng.randrange(3)
        for wanted in (features, features.subset(rng.sample(features.names, len(features) // 3))):
            expected = [{name: row[name] for name in wanted.names} for row in batch.rows()][skip:]
            assert exactly(read(stored_examples(batch), features, wanted, skip)) == exactly(expected), seed
            compared += len(expected) * len(wanted)
    assert compared > 5000


def test_a_block_of_mostly_nulls_is_decoded_in_small_batches(tmp_path):
    schema = record(id="long", **{f"text{index}": ["null", "string"] for index in range(300)})
    bodies = [
        encode(schema, dict.fromkeys(each["name"] for each in schema["fields"]) | {"id": id})
        for id in range(1500)
    ]
    batch = decode(messages(*bodies), framing="none", schema=str(save(tmp_path, schema))).batch
    reader = TFRecordReader(batch.features, batch.features, "none")
    batches = list(reader.read(io.BytesIO(framed(stored_examples(batch))), "shard", 7))
    assert [id for each in batches for id in each.cells("id")] == list(range(7, 1500))
    assert max(each.arena.nbytes for each in batches) < 3 * 2**20


def test_nested_arrays_with_nulls():
    maybe = Union([Scalar("number")], nullable=True)
    kind = Record("R", {"x": maybe, "grid": Array(Array(maybe)), "s": Scalar("string")})
    bodies = [b'{"x": 0.1, "grid": [[], [null, 2]], "s": "a"}', b'{"grid": [], "s": ""}']
    batch, _ = decoded(bodies, reader_of(kind, avro=False))
    assert read(stored_examples(batch), batch.features) == list(batch.rows())


def test_keys_in_any_order_as_a_topic_of_examples_stores_them():
    alone = (example({name: values}) for name, values in GOOD.items())
    entries = [each[2 if each[1] < 128 else 3 :] for each in alone]
    for seed in range(10):
        random.Random(seed).shuffle(entries)
        body = b"".join(entries)
        assert read([b"\n" + bytes([len(body) & 127 | 128, len(body) >> 7]) + body]) == [ROW]


def test_skipping_goes_past_whole_blocks():
    payloads = [example(GOOD | {"id": [id]}) for id in range(12_000)]
    assert [row["id"] for row in read(payloads, skip=11_997)] == [11_997, 11_998, 11_999]


@pytest.mark.parametrize(
    "payload",
    [
        b"\xff",
        b"",
        example(GOOD | {"stranger": [1]}),
        example(GOOD | {"id": [1, 2]}),
        example(GOOD | {"id": [0.5]}),
        example(GOOD | {"pair": [0.5]}),
        example(GOOD | {"items.b_long_name": [1, 2]}),
        example({name: values for name, values in GOOD.items() if name != "id"}),
    ],
    ids=["junk", "empty", "another key", "two ids", "another type", "short pair", "uneven items", "no id"],
)
def test_a_record_that_does_not_fit_is_refused(payload):
    with pytest.raises(DamagedFile, match=r"shard is damaged .* do not hold the features"):
        read([example(GOOD), payload])


def test_mutated_records_are_refused_or_read_within_bounds():
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        payload = bytearray(example(GOOD | {"items.a_long_name": [b"x"]}))
        payload[rng.randrange(len(payload))] = rng.choice([0, 1, 0x0A, 0x12, 0x7F, 0x80, 0xFF])
        try:
            assert len(read([bytes(payload[: rng.choice([None, rng.randrange(len(payload))])])])) == 1
        except DamagedFile:
            refused += 1
    assert 1000 < refused < 1500
