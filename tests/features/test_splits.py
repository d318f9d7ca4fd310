import struct
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.config.topic import SplitsConfig
from headrace.errors import ConfigError
from headrace.features.batch import Batch, Column, Layout
from headrace.features.feature import DType, Feature, FeatureSet, Level
from headrace.features.splits import Splitter
from headrace.messages import Messages
from tests.docs import examples

pytestmark = pytest.mark.kernels

FRACTIONS = {"train": 0.5, "eval": 0.3, "test": 0.2}
THOUSANDTHS = {f"{index:03}": 0.001 for index in range(1000)}


@pytest.fixture(scope="module")
def documented():
    names = {}
    exec(next(code for code in examples("docs/datasets.md", "python") if "def split_of" in code), names)
    return names["split_of"]


def assign(by, values, dtype="bytes", fractions=FRACTIONS, row_messages=None):
    """Each value is both the feature `id` and the key of a message in partition 3."""
    row_messages = np.arange(len(values)) if row_messages is None else np.array(row_messages)
    present = Feature("id-present", "id-present", DType.BOOL, is_mask=True)
    features = FeatureSet([present, Feature("id", "id", DType(dtype), mask=present.name, nullable=True)])
    rows = [values[index] for index in row_messages]
    blank = b"" if dtype == "bytes" else 0
    columns = {"id": [row or blank for row in rows], present.name: [row is not None for row in rows]}
    batch = Batch.from_columns(Layout(features), len(rows), {k: Column(v) for k, v in columns.items()})
    messages = Messages.of([b""] * len(values), partitions=3, keys=values)
    splitter = Splitter(SplitsConfig(by=by, fractions=fractions), features)
    chosen = splitter.assign(SimpleNamespace(batch=batch, messages=messages, row_messages=row_messages))
    return [splitter.names[index] for index in chosen]


def test_the_hash_never_changes():
    assert assign("id", [b"", b"a", b"car-17"], fractions=THOUSANDTHS) == ["957", "010", "582"]
    assert assign("id", [0, 17, -1], "int64", THOUSANDTHS) == ["504", "028", "592"]
    assert assign("kafka-offset", [b""] * 3, fractions=THOUSANDTHS) == ["866", "626", "598"]


@pytest.mark.parametrize("by", ["id", "kafka-key"])
@given(st.lists(st.none() | st.binary(max_size=40), max_size=10))
def test_bytes_follow_the_manual_and_nulls_go_by_offset(documented, by, values):
    hashed = [struct.pack("<qq", 3, offset) if each is None else each for offset, each in enumerate(values)]
    assert assign(by, values) == [documented(each, FRACTIONS) for each in hashed]


@given(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=10))
def test_integers_follow_the_manual_at_either_width(documented, values):
    expected = [documented(struct.pack("<q", each), FRACTIONS) for each in values]
    assert assign("id", values, "int64") == assign("id", values, "int32") == expected


def test_the_order_in_which_fractions_are_written_does_not_count():
    ids = list(range(200))
    assert assign("id", ids, "int64") == assign("id", ids, "int64", dict(reversed(FRACTIONS.items())))


@pytest.mark.parametrize("by", ["kafka-key", "kafka-offset"])
def test_rows_follow_their_message(by):
    keys = [b"%d" % index if index % 3 else None for index in range(30)]
    rows = [0, 0, 0, 2, 3, 3, 7, 20, 20, 29]
    assert assign(by, keys, row_messages=rows) == [assign(by, keys)[row] for row in rows]


@pytest.mark.parametrize(
    ("by", "values", "dtype"),
    [
        ("id", range(20_000), "int64"),
        ("id", range(0, 20_000 << 32, 1 << 32), "int64"),
        ("kafka-key", [b"car-%d" % index for index in range(20_000)], "bytes"),
        ("kafka-key", [None] * 20_000, "bytes"),
        ("kafka-offset", [b"same"] * 20_000, "bytes"),
    ],
)
def test_fractions_hold_for_regular_ids(by, values, dtype):
    chosen = assign(by, list(values), dtype)
    assert {name: chosen.count(name) / 20_000 for name in FRACTIONS} == pytest.approx(FRACTIONS, abs=0.012)


def test_one_split_takes_everything():
    assert assign("id", [b"a", None], fractions={"all": 1}) == ["all", "all"]


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("sped", "no feature 'sped'; did you mean 'speed'"),
        ("kafka_key", "did you mean 'kafka-key'"),
        ("zzz", "one that `features` keeps"),
        ("speed", "'speed' is float32, which cannot identify"),
        ("tags", r"'tags' is bytes\[\*\]"),
        ("a-present", "is bool"),
    ],
)
def test_a_feature_that_cannot_serve_is_refused(by, message):
    features = [
        Feature("speed", "speed", DType.FLOAT32),
        Feature("tags", "tags", DType.BYTES, (Level("tags", "tags"),)),
        Feature("a-present", "a-present", DType.BOOL, is_mask=True),
    ]
    with pytest.raises(ConfigError, match=message):
        Splitter(SplitsConfig(by=by, fractions=FRACTIONS), FeatureSet(features))
