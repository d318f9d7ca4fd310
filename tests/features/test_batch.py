import random

import numpy as np
import pytest
import tensorflow as tf

from headrace.decode.driver import BatchBuilder
from headrace.features.gather import gather, reorder
from headrace.shards.tfrecord.encoder import ExampleEncoder
from tests.decode.avro.generate import array, encode, random_schema, random_value, record
from tests.decode.avro.reference import linked
from tests.decode.support import decode, exactly, messages, save

pytestmark = pytest.mark.kernels


def batch_of(folder, schema, rows):
    sent = messages(*(encode(schema, row) for row in rows))
    return decode(sent, framing="none", schema=save(folder, schema)).batch


def examples(folder, records):
    (folder / "shard").write_bytes(records.data)
    return [
        tf.train.Example.FromString(each.numpy()) for each in tf.data.TFRecordDataset(str(folder / "shard"))
    ]


def test_gathered_rows_are_the_rows_that_were_chosen(tmp_path):
    for seed in range(100):
        rng = random.Random(seed)
        schema = random_schema(rng)
        batches = [
            batch_of(tmp_path, schema, [random_value(rng, linked(schema)) for _ in range(6)]) for _ in "ab"
        ]
        parts = [(batch, np.array(rng.choices(range(6), k=rng.randrange(8)), np.int64)) for batch in batches]
        expected = [list(batch.rows())[row] for batch, rows in parts for row in rows]
        assert exactly(gather(parts).rows()) == exactly(expected), seed
        order = np.array(rng.sample(range(len(expected)), len(expected)), np.int64)
        assert exactly(reorder(gather(parts), order).rows()) == exactly(expected[row] for row in order), seed


@pytest.mark.parametrize(
    "values", [[], [b""], [b"", b"a\0", b""], [b"a", b"\xff"], [b"\xff" * 3], [b"x" * 500, b""]]
)
def test_strings_keep_every_byte(tmp_path, values):
    batch = batch_of(tmp_path, record(all=array("bytes")), [{"all": values}])
    assert batch["all"].to_list() == [values]


def test_an_example_holds_what_the_format_says(tmp_path):
    schema = record(
        ok="boolean", gone=["null", "int"], grid=array(array("long")), tags=["null", array("string")]
    )
    batch = batch_of(tmp_path, schema, [{"ok": True, "gone": None, "grid": [[-1, 2], []], "tags": None}])
    (example,) = examples(tmp_path, ExampleEncoder(batch.layout).encode(batch))
    lists = {
        key: getattr(each, each.WhichOneof("kind")).value for key, each in example.features.feature.items()
    }
    assert lists == {"ok": [1], "grid": [-1, 2], "grid-item-lengths": [2, 0], "tags-present": [0], "tags": []}


def test_lengths_on_either_side_of_each_varint_size(tmp_path):
    sizes = [*range(100, 140), *range(16360, 16400), 2**21]
    name = "n" * 200
    schema = record(**{name: "bytes", "floats": array("float")})
    batch = batch_of(tmp_path, schema, [{name: bytes(size), "floats": [1] * (size % 50)} for size in sizes])
    chosen = np.arange(len(sizes))[::-1]
    features = [
        each.features.feature
        for each in examples(tmp_path, ExampleEncoder(batch.layout).encode(batch, chosen))
    ]
    assert [each[name].bytes_list.value for each in features] == [[bytes(size)] for size in sizes[::-1]]
    assert [each["floats"].float_list.value for each in features] == [
        [1] * (size % 50) for size in sizes[::-1]
    ]


def test_single_numbers_of_every_size_under_keys_of_every_length(tmp_path):
    integers = [None, *(each for bits in range(64) for each in (2**bits - 1, -(2**bits)))]
    kinds = {f"{kind[0]}{'x' * size}": kind for size in range(125) for kind in ("long", "float")}
    rows = [
        {name: each if kind == "long" else each and 0.5 for name, kind in kinds.items()} for each in integers
    ]
    batch = batch_of(tmp_path, record(**{name: ["null", kind] for name, kind in kinds.items()}), rows)
    for example, row in zip(
        examples(tmp_path, ExampleEncoder(batch.layout).encode(batch)), rows, strict=True
    ):
        lists = {
            key: getattr(each, each.WhichOneof("kind")) for key, each in example.features.feature.items()
        }
        assert {key: each.value for key, each in lists.items()} == {
            k: [v] for k, v in row.items() if v is not None
        }


def test_a_message_of_many_long_arrays_is_not_read_again_for_each(tmp_path, monkeypatch):
    grow, growths = BatchBuilder.grow, []
    monkeypatch.setattr(BatchBuilder, "grow", lambda *arguments: growths.append(grow(*arguments)))
    row = {f"a{index}": list(range(100 + index)) for index in range(300)}
    batch = batch_of(tmp_path, record(**dict.fromkeys(row, array("int"))), [row])
    assert list(batch.rows()) == [row]
    assert 0 < len(growths) < 8
