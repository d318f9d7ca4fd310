"""Protobuf and Example topics that change, from the broker to the reader."""

import math

import pytest

from tests.decode.example.test_evolve import CLICKS, sequence
from tests.decode.protobuf.texts import framed
from tests.decode.stored import example
from tests.shards.writing import both_formats

pytestmark = pytest.mark.kernels

ORDER = """import "confluent/type/decimal.proto";
    message Order { int64 id = 1; repeated Line lines = 2; confluent.type.Decimal total = 3; %s }
    message Line { int32 count = 1; %s }"""


@both_formats
def test_a_protobuf_dataset_starts_to_evolve(changing):
    old, new = ORDER % ("int32 rank = 4;", ""), ORDER % ("reserved 4;", "optional float weight = 2;")
    total = r'total { value: "\017" scale: 1 }'
    changing.send([framed(changing.registry, old, f"id: 1 lines {{}} lines {{}} {total}")])
    assert "total" not in changing.ingest(format="protobuf")[0]

    later = [(new, f"id: 2 lines {{ weight: 0.5 }} {total}"), (old, "id: 3")]
    changing.send([framed(changing.registry, *each) for each in later])
    changing.ingest(evolve=True)
    assert changing.column("rank") == [0, None, 0]
    assert changing.column("lines.weight") == [[None, None], [0.5], []]
    unknown, *totals = changing.column("total")
    assert math.isnan(unknown) and totals == [1.5, None]


@both_formats
def test_an_example_dataset_starts_to_evolve(changing):
    changing.send([example({"id": [1], "rank": [5]}), sequence({"id": [2], "rank": [6]}, clicks=CLICKS)])
    assert changing.ingest(format="example") == [{"id": 1, "rank": 5}, {"id": 2, "rank": 6}]

    changing.send([sequence({"id": [3], "x": [0.5]}, clicks=CLICKS)])
    assert changing.ingest(evolve=True)[1:] == [
        {"id": 2, "rank": 6, "x": None, "clicks": []},
        {"id": 3, "rank": None, "x": 0.5, "clicks": CLICKS},
    ]
