"""Headrace writes Arrow's buffers itself, so pyarrow's own validation and arrays judge them."""

import random

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.features.arrow import ArrowConverter
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, Feature, FeatureSet
from tests.decode.avro.generate import array, encode, record

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("rows", [0, 1, 7, 8, 9, 64, 131])
def test_bits_and_offsets_at_every_length(rows):
    rng = random.Random(rows)
    schema = record(flag=["null", "boolean"], words=["null", array(["null", "string"])], day="int")
    words = [None, "", "é", "sixteen bytes...", "seventeen bytes.."]
    sent = [
        {
            "flag": rng.choice([None, True, False]),
            "words": rng.choice([None, rng.choices(words, k=n % 4)]),
            "day": n,
        }
        for n in range(rows)
    ]
    converted = headrace.decode_avro_init(schema).decode([encode(schema, row) for row in sent]).to_arrow()
    converted.validate(full=True)
    assert converted == pa.RecordBatch.from_pylist(sent, converted.schema)


def test_a_field_of_arrays_nested_to_the_limit():
    kind, value = "int", 7
    for _ in range(63):
        kind, value = array(kind), [value]
    schema, row = record(x=kind), {"x": value}
    assert headrace.decode_avro_init(schema).decode([encode(schema, row)]).to_arrow().to_pylist() == [row]


def test_more_bytes_than_an_offset_can_count():
    features = FeatureSet([Feature("id", "id", DType.INT64), Feature("blob", "blob", DType.BYTES)])
    batch = Batch.blank(Layout(features), np.array([2**11]))
    batch.heap, batch.cells("blob")[:, 1] = bytes(2**20), 2**20
    with pytest.raises(headrace.HeadraceError, match="'blob' is too large for one Arrow array"):
        ArrowConverter(features, "test").convert(batch)
