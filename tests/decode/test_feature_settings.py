import math

import pytest

from headrace.config import TopicConfig
from headrace.decode.topic import TopicDecoder
from headrace.errors import ConfigError
from headrace.features.evolve import extend
from tests.decode.avro.generate import array, encode, record
from tests.decode.support import decode, decoder_for, messages, reasons, save

pytestmark = pytest.mark.kernels

SCHEMA = record(
    _id="long",
    jd="double",
    speed=["null", "float"],
    engine=["null", record("Engine", rpm="int", mode=["null", "string"])],
    embedding=["null", array("float")],
)
FULL = {
    "_id": 1,
    "jd": 2458800.123456,
    "speed": 9.5,
    "engine": {"rpm": 800, "mode": "eco"},
    "embedding": [1, 2],
}
BARE = {"_id": 2, "jd": 0.5, "speed": None, "engine": None, "embedding": None}


@pytest.fixture
def read(tmp_path):
    def run(*rows, **features):
        sent = messages(*(encode(SCHEMA, row) for row in rows))
        return decode(sent, framing="none", schema=save(tmp_path, SCHEMA), features=features)

    return run


def test_masks_follow_what_is_included(read):
    assert list(read(FULL, include="engine.mode").batch.rows()) == [
        {"engine-present": True, "engine.mode-present": True, "engine.mode": b"eco"}
    ]


def test_masks_go_with_what_is_excluded(read):
    assert read(exclude=["engine.*", "embedding", "speed"]).batch.features.names == ["_id", "jd"]


@pytest.mark.parametrize(
    ("features", "jd"),
    [
        ({}, 2458800.0),
        ({"doubles": "float64"}, FULL["jd"]),
        ({"overrides": {"jd": {"dtype": "float64"}}}, FULL["jd"]),
    ],
)
def test_doubles(read, features, jd):
    assert read(FULL, **features).batch["jd"].to_list() == [jd]


def test_metadata(read):
    (_, row) = read(
        FULL, BARE, include="_id", metadata=["partition", "offset", "timestamp", "key"]
    ).batch.rows()
    assert row == {
        "_id": 2,
        "kafka-partition": 3,
        "kafka-offset": 101,
        "kafka-timestamp": 5001,
        "kafka-key-present": False,
        "kafka-key": b"",
    }


def test_a_name_takes_its_mask_along(read):
    batch = read(
        FULL, include=["_id", "speed"], overrides={"_id": {"name": "id"}, "speed": {"name": "kph"}}
    ).batch
    assert list(batch.rows()) == [{"id": 1, "kph-present": True, "kph": 9.5}]


def test_fill_replaces_only_nulls(read):
    fills = {"speed": {"fill": ".nan"}, "engine.rpm": {"fill": -1}, "engine.mode": {"fill": "off"}}
    batch = read(FULL, BARE, overrides=fills).batch
    assert batch["speed"].to_list() == pytest.approx([9.5, math.nan], nan_ok=True)
    assert batch["speed-present"].to_list() == [True, False]
    assert (batch["engine.rpm"].to_list(), batch["engine.mode"].to_list()) == ([800, -1], [b"eco", b"off"])


def test_a_shape_pads_a_null_and_rejects_another_length(read):
    decoded = read(FULL, FULL | {"embedding": [1, 2, 3]}, BARE, overrides={"embedding": {"shape": [2]}})
    assert decoded.batch["embedding"].to_list() == [[1, 2], [0, 0]]
    assert decoded.batch["engine.mode"].to_list() == [b"eco", b""]
    assert reasons(decoded) == {1: "wrong-shape"}
    assert decoded.faults[1].detail.startswith("embedding has 3 items, and its shape says 2; to pad or cut")


@pytest.mark.parametrize(
    ("features", "complaint"),
    [
        ({"include": ["sped"]}, "features.include: 'sped' matches no feature; did you mean 'speed'"),
        ({"exclude": ["engin.*"]}, "features.exclude: 'engin.*' matches no feature; did you mean 'engine.*'"),
        ({"exclude": ["*"]}, "no feature"),
        ({"exclude": ["speed-present"]}, "matches only masks"),
        ({"overrides": {"jdd": {"dtype": "float64"}}}, "there is no feature 'jdd'; did you mean 'jd'"),
        ({"overrides": {"_id": {"name": "jd"}}}, "'_id' and 'jd' would both be the feature 'jd'"),
        ({"overrides": {"jd": {"shape": [2]}}}, "jd.shape: the feature has 0 dimensions"),
        ({"overrides": {"jd": {"dtype": "int64"}}}, "float64 values cannot become int64"),
        ({"overrides": {"jd": {"fill": 1}}}, "no null values to fill"),
        ({"overrides": {"engine.rpm": {"fill": 1.5}}}, "'1.5' is not a value of type int64"),
    ],
)
def test_a_mistake_names_its_key(read, features, complaint):
    with pytest.raises(ConfigError, match=r"^topics\.events\.features") as mistake:
        read(**features)
    assert complaint in str(mistake.value)


class TestALaterReaderSchema:
    LINES = array(record("Line", sku="int"))

    def extended(self, folder, **fields):
        pinned = decoder_for(framing="none", schema=save(folder, record(id="int", lines=self.LINES))).reader
        later = save(folder, record(**{"id": "int", "lines": self.LINES} | fields))
        proposed = TopicDecoder("events", TopicConfig(framing="none", schema=later), None).propose(pinned)
        return extend(pinned.features, proposed.features)

    def test_adds_features_with_their_defaults(self, tmp_path):
        added = self.extended(
            tmp_path, id="long", zone=("string", "eu"), tags=(array("int"), [4]), note=["null", "int"]
        )
        defaults = {feature.name: feature.default for feature in added if feature.default is not None}
        assert defaults == {"zone": "eu", "tags": [4], "note-present": False, "note": 0}

    @pytest.mark.parametrize(
        ("fields", "complaint"),
        [
            ({"id": "float"}, "'id' is int64 in the dataset and would become float32"),
            ({"id": "null"}, "the feature 'id', which is now missing"),
            ({"zone": "string"}, "'zone' is new, and has no default"),
            (
                {"lines": array(record("Line", sku="int", n=("int", 1)))},
                "'lines.n' would be added inside the array",
            ),
        ],
    )
    def test_is_refused_by_name(self, tmp_path, fields, complaint):
        with pytest.raises(ConfigError, match=complaint):
            self.extended(tmp_path, **fields)
