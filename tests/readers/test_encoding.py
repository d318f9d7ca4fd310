"""`encode`, `weight` and a join's label, without TensorFlow."""

import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import headrace
from headrace.errors import ConfigError
from headrace.features.batch import Batch, Column, Layout
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.select import WEIGHT
from headrace.frameworks.numpy import to_numpy
from headrace.kernels import words as kernels
from headrace.kernels.jit import as_bytes
from headrace.readers.batcher import BatchSlices
from headrace.readers.encoding import WordTable
from headrace.readers.options import Selection
from tests.readers.encoded import CHOICE, ENCODE, OPTIONS, bucket, encoded, expected_trips, weighted_rows
from tests.shards.writing import both_formats
from tests.training.trips import array, by_id, record, rows


def numbers(words, dtype, how):
    features = FeatureSet([Feature("x", "x", dtype)])
    batch = Batch.from_columns(Layout(features), len(words), {"x": Column(words)})
    selection = Selection.from_options(features, None, None, None, {"x": how})
    (arrays,) = to_numpy(selection, BatchSlices(batch, np.array([0, len(words)])))
    assert arrays["x"].dtype == np.int64
    return arrays["x"].tolist()


def live(trips, **options):
    return headrace.read_kafka(trips.config, trips.topic, **options)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(5))
def test_random_words_match_plain_python(seed):
    rng = random.Random(seed)
    strings = [bytes(rng.choices(b"\0a\xff", k=rng.randrange(7))) for _ in range(400)]
    integers = [rng.choice([rng.randrange(-9, 99), rng.randrange(-(2**63), 2**63)]) for _ in range(400)]
    for words, dtype in (strings, DType.BYTES), ([*integers, -(2**63), 2**63 - 1], DType.INT64):
        listed = rng.sample(sorted(set(words)), rng.randrange(100))
        for how in listed, [], 1, rng.randrange(2, 10**6), 2**63 - 1:
            assert numbers(words, dtype, how) == encoded(words, how)
            assert numbers([], dtype, how) == []


@pytest.mark.kernels
def test_the_hash_never_changes():
    assert numbers([b"car17", b""], DType.BYTES, 10**6) + numbers([17, -1], DType.INT64, 10**6) == [
        388639,
        901243,
        973213,
        154142,
    ]
    assert numbers([17, -1], DType.INT32, 10**6) == [bucket(17, 10**6), bucket(-1, 10**6)]


@pytest.mark.kernels
@pytest.mark.parametrize("span", [(-1, 1), (0, 4), (3, 1), (1, -1), (2**62, 2**62)])
def test_kernels_refuse_a_span_outside_its_buffer(span):
    words, nulls, out = (as_bytes(b"abc"), np.array([span])), np.zeros(1, bool), np.zeros(1, np.int64)
    table = kernels.new_table(1)
    assert kernels.fill_table(table, 0, words) == kernels.OUT_OF_BOUNDS
    assert kernels.look_up(table, 0, words, words, nulls, out) == kernels.OUT_OF_BOUNDS
    assert kernels.hash_buckets(as_bytes(b""), 2, words, nulls, out) == kernels.OUT_OF_BOUNDS


def test_other_kinds_of_lists_and_counts():
    for how in (5, 6), range(5, 7), np.array([5, 6], np.int32), [np.int64(5), np.uint8(6)]:
        assert numbers([6, 5, 0], DType.INT64, how) == [2, 1, 0]
    assert numbers([b"\xc3\xa9", b"\xff"], DType.BYTES, np.array(["\udcff", "é"])) == [2, 1]
    assert numbers([6], DType.INT64, np.int32(100)) == [bucket(6, 100)]


@both_formats
def test_shards_give_the_numbers(fleet):
    assert weighted_rows(fleet.batches(**OPTIONS)) == expected_trips()
    assert (
        weighted_rows(pickle.loads(pickle.dumps(fleet.batches(**OPTIONS, shuffle=True)))) == expected_trips()
    )


def test_kafka_gives_the_numbers_and_its_cache_serves_any_encode(fleet, tmp_path):
    assert weighted_rows(pickle.loads(pickle.dumps(live(fleet, **OPTIONS)))) == expected_trips()
    in_memory = live(fleet, **OPTIONS, cache="memory")
    assert weighted_rows(in_memory) == weighted_rows(in_memory) == expected_trips()
    entries = []
    for encode in ENCODE, ENCODE | {"car": 11}:
        assert weighted_rows(live(fleet, **CHOICE, encode=encode, cache=tmp_path)) == expected_trips(encode)
        entries.append(sorted(tmp_path.iterdir()))
    assert entries[0] == entries[1]


def test_arrow_gives_the_numbers_and_keeps_its_nulls(fleet):
    table = fleet.batches(**OPTIONS).to_arrow().read_all()
    assert table.schema.names == ["id", "car", "jd", "gear", "stops.name", "stops.waits", "engine.rpm"]
    assert [str(table.schema.field(name).type) for name in ("car", "engine.rpm")] == ["int64", "float"]
    expected = expected_trips()
    for row in expected:
        row["jd"], row["engine.rpm"] = row.pop("label"), row.pop("weight")
        row["gear"] = row["gear"] if row.pop("gear-present") else None
        row["stops.waits"] = [
            [wait if present else None for wait, present in zip(*pair, strict=True)]
            for pair in zip(row["stops.waits"], row.pop("stops.waits-item-present"), strict=True)
        ]
    assert table.sort_by("id").to_pylist() == expected


def test_nulls_and_padding_are_no_words(trips):
    fields = {"n": ["null", "long"], "s": ["null", "string"], "pair": ["null", array("long")]}
    fields |= {"ids": array("long"), "tags": array("string"), "marks": array("string"), "w": ["null", "long"]}
    padded = {"shape": [2], "fit": "first"}
    overrides = {"s": {"fill": "a"}, "pair": {"shape": [2]}, "w": {"fill": 3}, "tags": padded}
    overrides |= {"ids": padded | {"fill": -1}, "marks": padded | {"fill": "-"}}
    trips.use_schema(record("R", id="long", **fields), features={"overrides": overrides})
    sent = [
        {"id": 0, "n": 0, "s": "a", "pair": [0, 0], "ids": [0], "tags": ["a"], "marks": [""], "w": 2},
        {"id": 1, "n": None, "s": None, "pair": None, "ids": [], "tags": [], "marks": [], "w": None},
    ]
    trips.send(range(2), sent.__getitem__).ingest()
    words = {"n": 0, "s": "a", "pair": 0, "ids": 0, "tags": "a", "marks": ""}
    assert {name: headrace.vocabulary(trips.path, name) for name in words} == {
        k: [v] for k, v in words.items()
    }
    for encode in {name: [word] for name, word in words.items()}, dict.fromkeys(words, 10**9):
        x = {name: encoded(word, encode[name]) for name, word in words.items()}
        there = x | {"pair": [x["pair"]] * 2} | {name: [x[name], 0] for name in ("ids", "tags", "marks")}
        null = {"n": 0, "s": 0} | {name: [0, 0] for name in ("pair", "ids", "tags", "marks")}
        found = by_id(trips.batches(features=["id", *words], encode=encode))
        assert found == [there | {"id": 0}, null | {"id": 1}]
    assert [row["weight"] for row in weighted_rows(trips.batches(label="tags", weight="w"))] == [2, 3]


def test_the_sample_weight_is_a_weight(trips):
    trips.settings["sample"] = {"where": "id % 2 = 0", "keep": 0.5}
    found = weighted_rows(live(trips.send(range(40)), label="jd", weight="sample-weight"))
    assert {(row["id"] % 2, row["weight"]) for row in found} == {(0, 2), (1, 1)}
    assert "sample-weight" not in found[0]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"encode": ["car"]}, "encode: expected a dict"),
        ({"encode": {"cars": 5}}, "encode: there is no feature 'cars'.*'car'"),
        ({"encode": {"jd": 5}}, "'jd' is float64, and only strings and integers"),
        ({"encode": {"gear-present": 5}}, "is bool, and only"),
        ({"encode": {"car": ["a", "b", b"a"]}}, r"encode\['car'\]: b'a' is listed twice"),
        ({"encode": {"id": [1, 2, 1]}}, "1 is listed twice"),
        ({"encode": {"car": {"a"}}}, "a set has no order"),
        ({"encode": {"car": {"a": 1}}}, "expected a list of words, in the order"),
        ({"encode": {"car": ["a", 1]}}, "its words are str or bytes, not 1"),
        ({"encode": {"car": ["\ud800"]}}, "cannot be written as UTF-8"),
        ({"encode": {"id": ["1"]}}, "its words are integers, not '1'"),
        ({"encode": {"id": [1.0]}}, "its words are integers, not 1.0"),
        ({"encode": {"id": [True]}}, "its words are integers, not True"),
        ({"encode": {"id": [2**63]}}, "does not fit in an int64"),
        *(
            ({"encode": {"car": each}}, "hash buckets from 1")
            for each in (True, 0, -1, 1e6, 2**63, "ab", None)
        ),
        ({"encode": {"car": 5}, "label": "car"}, "is the label.*`label_vocabulary`"),
        ({"encode": {"id": 5}, "label": "jd", "weight": "id"}, "is the weight"),
        ({"encode": {"car": 5}, "features": "id"}, "is not an input. Name it in `features`"),
        ({"weight": "jd"}, "weight: it needs a `label`"),
        ({"weight": "jd", "label": "jd"}, "weight: 'jd' is the label"),
        ({"weight": "jdd", "label": "id"}, "weight: there is no feature 'jdd'"),
        ({"weight": 1.0, "label": "id"}, "weight: expected the name of one feature"),
        ({"weight": "car", "label": "id"}, "a weight is one number"),
        ({"weight": "tyres", "label": "id"}, "a weight is one number"),
    ],
)
def test_mistakes_are_named(fleet, options, text):
    with pytest.raises(ConfigError, match=text):
        fleet.batches(**options)


@pytest.mark.parametrize("source", ["shards", "kafka"])
def test_a_state_is_for_one_encode_and_weight(fleet, source):
    read = fleet.batches if source == "shards" else partial(live, fleet)
    batches = read(**OPTIONS)
    first = weighted_rows([next(iter(batches))])
    state = json.loads(json.dumps(batches.state_dict()))
    resumed = read(**OPTIONS | {"encode": ENCODE | {"car": (b"car3", "car1", "nowhere")}})
    resumed.load_state_dict(state)
    assert sorted(first + weighted_rows(resumed), key=lambda row: row["id"]) == expected_trips()
    for change, text in [
        ({"encode": ENCODE | {"car": ["car1", "car3", "nowhere"]}}, r"encode\['car'\]='3 words, sha256"),
        ({"encode": ENCODE | {"gear": 6}}, r"encode\['gear'\]=5, and this reader has 6"),
        ({"encode": None}, r"encode\[.*this reader has None"),
        ({"weight": "engine.oil"}, "weight='engine.rpm'"),
    ]:
        with pytest.raises(ConfigError, match=text):
            read(**OPTIONS | change).load_state_dict(state)
    assert not [name for name in read().state_dict()["options"] if name.startswith(("encode", "weight"))]


def test_a_table_is_built_once_and_outlives_the_callers_list(trips, monkeypatch):
    state = trips.send(range(3)).ingest().batches(features="id", encode={"id": [2, 1]}).state_dict()
    batches = trips.send([3]).ingest().batches(features="id", encode={"id": (words := [2, 1])})
    words.clear()
    monkeypatch.delattr(WordTable, "from_option")
    batches.load_state_dict(state)  # It opens the earlier snapshot.
    assert sorted(row["id"] for row in rows(batches)) == [0, 1, 2]


def test_threads_share_a_selection():
    features = FeatureSet([Feature("x", "x", DType.INT64)])
    selection = Selection.from_options(features, None, None, None, {"x": range(10_000)})

    def is_right(first):
        batch = Batch.from_columns(Layout(features), 500, {"x": Column(np.arange(first, first + 500))})
        (arrays,) = to_numpy(selection, BatchSlices(batch, np.array([0, 500])))
        return arrays["x"].tolist() == list(range(first + 1, first + 501))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(0, 9000, 30)))


JOINED = FeatureSet(
    [
        Feature("item", "item", DType.INT64),
        Feature("clicks", "label:clicks", DType.INT64),
        Feature("clicks-count", "label:clicks:-count", DType.INT64),
        Feature("clicks.at-present", "label:clicks:at-present", DType.BOOL, is_mask=True),
        Feature("clicks.at", "label:clicks:at", DType.INT64, mask="clicks.at-present", nullable=True),
        Feature("clicks2", "label:clicks2", DType.INT64),
        Feature("label:plain", "label:plain", DType.INT64),
        WEIGHT,
    ]
)
HARMLESS = {"item", "clicks2", "label:plain"}


@pytest.mark.parametrize(
    ("label", "features", "inputs"),
    [
        ("clicks", None, HARMLESS),
        ("clicks", "*", HARMLESS),
        ("clicks.at", None, HARMLESS),
        ("clicks", "clicks*", {"clicks2"}),
        ("clicks", ["*", "clicks.*"], HARMLESS | {"clicks.at", "clicks.at-present"}),
        ("clicks", ["item", "clicks-count", "sample-weight"], {"item", "clicks-count", "sample-weight"}),
        ("clicks.at", ["clicks", "clicks.*"], {"clicks"}),
        ("item", None, set(JOINED.names) - {"item"}),
        ("label:plain", None, set(JOINED.names) - {"label:plain"}),
        (None, None, set(JOINED.names)),
    ],
)
def test_what_comes_with_a_joins_label_is_left_out_unless_asked_for(label, features, inputs):
    assert set(Selection.from_options(JOINED, features, label, None).inputs) == inputs
