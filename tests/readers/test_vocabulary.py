"""`vocabulary`, against a Counter."""

import json
import random
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

import headrace
from headrace.errors import ConfigError, DamagedFile
from headrace.features.feature import DType, Feature
from headrace.readers.stored import word_counts
from tests.readers.encoded import by_frequency, words_in
from tests.readers.judging import with_nulls
from tests.readers.test_changed_features import write_random
from tests.shards.writing import both_formats
from tests.training.trips import Trips, array, by_id, record, rows, trip


@pytest.fixture
def small_parts(monkeypatch):
    """So that a word's counts lie in several chunks, and in several of the sorted parts."""
    monkeypatch.setattr(word_counts, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(word_counts, "_FETCHED_WORDS", 7)


@both_formats
def test_random_words_and_options(trips, small_parts):
    rng = random.Random(trips.file_format)

    def some(make):
        return [rng.choice([None, make(), make()]) for _ in range(rng.randrange(5))]

    def row(id):
        return {
            "text": some(lambda: "".join(rng.choices("aB\0é😀\uffff", k=rng.randrange(3)))),
            "raw": some(lambda: bytes(rng.choices(b"\0a\x80\xff", k=rng.randrange(4)))),
            "numbers": [some(lambda: rng.choice([-(2**63), 2**63 - 1, *range(-20, 20)])) for _ in range(2)],
        }

    sent = list(map(row, range(150)))
    kinds = {"text": array(["null", "string"]), "raw": array(["null", "bytes"])}
    trips.use_schema(record("R", **kinds, numbers=array(array(["null", "long"]))), features={})
    trips.send(range(150), sent.__getitem__).ingest(roll={"records": 20})
    for name in sent[0]:
        words = words_in([each[name] for each in sent])
        assert headrace.vocabulary(trips.path, name) == by_frequency(words)
        for _ in range(4):
            size, min_count = rng.choice([None, 1, 4, 12, 10**30]), rng.choice([1, 3, 6, 10**30])
            earlier = rng.sample(by_frequency(words), rng.choice([0, 3, 6]))
            new = [word for word in by_frequency(words, min_count) if word not in earlier]
            found = headrace.vocabulary(trips.path, name, size=size, min_count=min_count, extend=earlier)
            assert found == (earlier + new)[: size and max(size, len(earlier))]


def test_a_split(fleet):
    ids = [row["id"] for row in rows(fleet.batches(split="eval", features="id"))]
    assert headrace.vocabulary(fleet.path, "car", split="eval") == by_frequency(trip(id)["car"] for id in ids)


@pytest.mark.parametrize(("file_format", "seed"), [("tfrecord", 0), ("parquet", 1)])
def test_across_versions_and_at_a_snapshot(tmp_path, file_format, seed):
    for snapshot, features, expected in write_random(tmp_path, file_format, seed)[2::2]:
        for feature in (each for each in features if each.dtype in (DType.BYTES, DType.INT64)):
            words = words_in([with_nulls(feature, row) for row in expected])
            words = [word for word in words if not (feature.shape and word == b"")]
            found = headrace.vocabulary(tmp_path, feature.name, snapshot=snapshot)
            assert [each.encode() if isinstance(each, str) else each for each in found] == by_frequency(words)


@both_formats
def test_on_s3(s3, trips):
    trips.send(range(50)).ingest(path=(url := s3.new_url()), options=s3.options)
    found = headrace.vocabulary(f"{url}/{trips.topic}", "car", options=s3.options)
    assert found == by_frequency(trip(id)["car"] for id in range(50))


@both_formats
def test_text_that_is_not_utf8_comes_back_through_json(trips):
    trips.use_schema(record("R", id="long", word="string"), features={})
    words = [b"\xff\xfe", "é".encode(), b"\xed\xa0\xbd\xed\xb8\x80", "\U0010feff".encode()]
    trips.send_values([bytes([2 * id, 2 * len(word)]) + word for id, word in enumerate(words)])
    saved = json.loads(json.dumps(headrace.vocabulary(trips.ingest().path, "word")))
    places = [sorted(words).index(word) for word in words]
    assert [row["word"] - 1 for row in by_id(trips.batches(encode={"word": saved}))] == places
    assert [row["label"] for row in by_id(trips.batches(label="word", label_vocabulary=saved))] == places
    assert headrace.vocabulary(trips.path, "word", extend=saved) == saved


def test_counts_that_do_not_fit_spill_and_are_removed(monkeypatch, tmp_path):
    monkeypatch.setattr(word_counts, "_SORT_BYTES", 32 * 2**20)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spilled = []

    def cells():
        for words in np.random.default_rng(0).permutation(3_000_000).reshape(100, -1):
            yield SimpleNamespace(), np.append(words, 77)
        spilled.extend(tmp_path.glob("*/*"))

    assert list(word_counts.most_frequent(Feature("x", "x", DType.INT64), cells(), 3, 1)) == [[77, 0, 1]]
    assert spilled
    assert not list(tmp_path.iterdir())


def test_a_sort_that_fails_names_the_remedies(fleet, monkeypatch):
    monkeypatch.setattr(word_counts, "_SORT_BYTES", 2**19)
    with pytest.raises(headrace.HeadraceError, match=r"'car' cannot be counted: Out of Memory.*set TMPDIR"):
        headrace.vocabulary(fleet.path, "car")


def test_a_damaged_shard_is_named(broker, topic, tmp_path):
    trips = Trips(broker, topic, tmp_path).send(range(9)).ingest()
    (shard := next(trips.path.rglob("*.tfrecord"))).write_bytes(b"cut")
    with pytest.raises(DamagedFile, match=shard.name):
        headrace.vocabulary(trips.path, "car")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"feature": "cars"}, "feature: there is no feature 'cars'"),
        ({"feature": ["car"]}, "feature: expected the name of one feature"),
        ({"feature": "jd"}, "only strings and integers"),
        ({"size": 0}, "size: expected a whole number"),
        ({"min_count": 0.5}, "min_count: expected a whole number"),
        ({"split": "test"}, "test"),
        ({"extend": {"a"}}, "extend: a set has no order"),
        ({"extend": ["a", "a"], "size": 1}, "extend: 'a' is listed twice"),
        ({"extend": [1]}, "extend: .* str or bytes"),
    ],
)
def test_mistakes_are_named(fleet, options, text):
    with pytest.raises(ConfigError, match=text):
        headrace.vocabulary(fleet.path, **{"feature": "car"} | options)


def test_it_needs_no_framework_and_encode_needs_no_duckdb(fleet):
    program = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "torch", "jax"]))
from headrace import read_shards, vocabulary
list(read_shards(sys.argv[1], encode={"gear": ["low"]}))
print("duckdb" in sys.modules, vocabulary(sys.argv[1], "gear"))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, fleet.path], text=True)
    assert printed == "False ['high', 'low']\n"
