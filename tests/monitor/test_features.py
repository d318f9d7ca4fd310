"""The figures behind the Features card."""

import json
import math

import numpy as np
import pytest

from headrace.features.batch import Batch, Column, Layout
from headrace.features.feature import DType, Feature, FeatureSet, Level
from headrace.features.statistics.accumulator import Accumulator
from tests.monitor.scene import JOINED, SPEED, Scene, decoded

HOUR = 3600


@pytest.fixture
def scene():
    scene = Scene(**JOINED)
    scene.topic.adopted(SPEED, 0)
    return scene


def answer(scene, name="cars"):
    scene.now += HOUR  # No earlier answer is reused.
    return json.loads(scene.monitor.features_json(name), parse_constant=pytest.fail)


def speeds(values):
    present = [each is not None for each in values]
    return decoded(len(values), {"speed-present": present, "speed": [each or 0 for each in values]})


@pytest.mark.parametrize(
    ("values", "always", "mean"),
    [
        ([1, 3, None, math.nan], None, 2),
        ([None, None], "null", None),
        ([math.nan], "NaN", None),
        ([math.nan, math.inf, None], "NaN or infinite or null", None),
    ],
)
def test_a_feature_with_no_usable_value_is_marked(scene, values, always, mean):
    scene.topic.decoded(speeds(values))
    speed, _ = answer(scene)["features"]
    assert (speed["always"], speed.get("mean")) == (always, mean)
    assert speed["null_ratio"] == values.count(None) / len(values)


def test_an_array_that_is_always_empty_is_marked(scene):
    features = FeatureSet([Feature("tags", "tags", DType.INT64, (Level("tags", "tags"),))])
    rows = decoded(2, features=features)
    rows.batch = Batch.from_columns(Layout(features), 2, {"tags": Column(np.array([]), (np.zeros(3, int),))})
    scene.topic.adopted(features, 1)
    scene.topic.decoded(rows)
    assert answer(scene)["features"][0]["always"] == "empty"


def test_text_gives_only_its_length(scene):
    scene.topic.decoded(decoded(2, {"driver": [b"Private", b"Private Name"]}))
    described = answer(scene)
    driver = described["features"][1]
    assert (driver["unit"], driver["min"], driver["max"], sum(driver["histogram"])) == ("bytes", 7, 12, 2)
    assert "Private" not in str(described)


def test_a_rare_value_in_one_large_batch_is_found_by_a_small_sample(scene):
    scene.topic.decoded(speeds(([None] * 199 + [1]) * 250))
    described = answer(scene)
    assert described["features"][0]["always"] is None
    assert described["sampled_rows"] * 10 < described["rows"] == 50_000


def test_a_quiet_topic_keeps_its_figures_until_new_rows_replace_them(scene):
    assert answer(scene)["features"][0] == {"name": "speed", "type": "float32 or null"}
    scene.topic.decoded(speeds([4]))
    assert answer(scene)["features"][0]["mean"] == 4
    assert scene.metric("feature_mean", topic="cars", feature="speed") is None
    scene.topic.decoded(speeds([None]))
    assert answer(scene)["features"][0]["always"] == "null"


def test_a_join_takes_its_figures_from_its_shards(scene):
    join, shard = scene.monitor.joins["ctr"], Accumulator(SPEED)
    assert scene.monitor.features_json("ctr") is None
    join.adopted(SPEED, 0)
    shard.add(speeds([2, 4, None, None]).batch)
    for shards in ([shard.result()] * 2, [shard.result()], []):
        join.wrote(shards)
    described = answer(scene, "ctr")
    speed = described["features"][0]
    assert (described["rows"], described["sampled_rows"], speed["mean"], speed["null_ratio"]) == (
        12,
        12,
        3,
        0.5,
    )
