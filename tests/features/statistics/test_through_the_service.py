"""Splits, folders and statistics from Kafka to shards, and the manual's pages on them."""

import dataclasses
import inspect
import json
from itertools import islice

import numpy as np
import pytest
import yaml

import headrace
from headrace.demo import telemetry
from headrace.demo.broker import EmbeddedBroker
from tests.cli import desk as commands
from tests.cli.desk import Desk, encode, record
from tests.docs import examples, table_keys
from tests.features.statistics.oracle import assert_describes, assert_describes_elements
from tests.needs import ROOT

MESSAGES = 8000
EVE_MS = 1_767_225_600_000 - MESSAGES // 2  # Half are sent before 2026-01-01T00:00:00Z.


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """The demo's stream under the manual's config, in many shards, with a restart in the middle."""
    with EmbeddedBroker() as broker:
        desk = Desk(tmp_path_factory.mktemp("service"), broker, "vehicles", partitions=3)
        documented = yaml.safe_load(examples("docs/datasets.md", "yaml")[0])["topics"]["vehicles"]
        desk.use_schema(telemetry.SCHEMA, features={"overrides": {"tyre_kpa": {"shape": [4]}}}, **documented)
        desk.settings["output"] = {"path": "dataset", "roll": {"records": 500}}
        bodies = (body for _, body in telemetry.messages())
        for times in np.split(EVE_MS + np.arange(MESSAGES), 2):
            desk.send(list(islice(bodies, len(times))), timestamp=times.tolist())
            desk.ingest()
    return desk.folder / "dataset" / "vehicles"


def parsed(dataset, folders):
    """By TensorFlow's ops alone. Every feature is ragged, so a null is simply absent."""
    import tensorflow as tf

    floats = ["speed_kph", "engine.oil_kpa", "tyre_kpa"]
    dtypes = dict.fromkeys(floats, tf.float32) | {
        "time": tf.int64,
        "vehicle": tf.string,
        "fault_codes": tf.string,
    }
    files = sorted(map(str, dataset.glob(f"data/{folders}/*.tfrecord")))
    (records,) = tf.data.TFRecordDataset(files).batch(MESSAGES)
    return tf.io.parse_example(records, {name: tf.io.RaggedFeature(dtype) for name, dtype in dtypes.items()})


@pytest.mark.parametrize(
    ("options", "folders"),
    [
        ({}, "*/*"),
        ({"split": "eval"}, "eval/*"),
        ({"split": "train", "between": ("2026-01-01", None)}, "train/date=2026-01-01"),
    ],
)
def test_statistics_equal_numpy_over_the_shards(dataset, options, folders):
    statistics, columns = headrace.statistics(dataset, **options), parsed(dataset, folders)
    for name in ["speed_kph", "engine.oil_kpa", "tyre_kpa", "time"]:
        nulls = (columns[name].row_lengths().numpy() == 0).sum()
        assert_describes(statistics[name], columns[name].flat_values, nulls)
    assert statistics["engine.oil_kpa"].nulls
    assert_describes_elements(statistics["tyre_kpa"], columns["tyre_kpa"].to_tensor())
    assert_describes(statistics["fault_codes"].lengths[0], columns["fault_codes"].row_lengths())


def test_splits_hold_their_fractions_share_no_entity_and_follow_the_manual(dataset):
    manual = {}
    exec(examples("docs/datasets.md", "python")[0], manual)
    fractions = {"train": 0.9, "eval": 0.1}
    vehicles = {name: parsed(dataset, f"{name}/*")["vehicle"].flat_values.numpy() for name in fractions}
    assert sum(map(len, vehicles.values())) == MESSAGES - 2  # Two are cut short.
    assert not set(vehicles["train"]) & set(vehicles["eval"])
    assert len(vehicles["eval"]) / MESSAGES == pytest.approx(0.1, abs=0.03)
    for name, members in vehicles.items():
        assert {manual["split_of"](each, fractions) for each in set(members)} == {name}


def test_the_manuals_normalization_needs_no_adapt(dataset, monkeypatch):
    monkeypatch.chdir(dataset.parent.parent)
    names = {}
    exec(examples("docs/datasets.md", "python")[1], names)
    tyres = np.concatenate(list(names["normalized"]))
    speed = names["keras"].layers.Normalization(**names["statistics"]["speed_kph"].normalization)
    for values in (tyres, speed(parsed(dataset, "train/*")["speed_kph"].flat_values).numpy()):
        assert values.mean(0) == pytest.approx(0, abs=1e-4) and values.std(0) == pytest.approx(1, abs=1e-4)


def test_the_manuals_raw_records_run(dataset, monkeypatch):
    monkeypatch.chdir(dataset.parent.parent)
    names = {}
    exec("\n".join(examples("docs/records.md", "python")), names)
    assert len(names["records"]) == len(names["speeds"]) == 64
    assert names["key"] == f"{names['files'][0]}:0"


def test_the_manuals_tables_match_the_code(dataset):
    attributes = [each.name for each in dataclasses.fields(headrace.statistics(dataset)["time"])]
    assert table_keys("docs/datasets.md", "Attribute") == [*attributes, "normalization"]
    report = json.loads(commands.headrace("inspect", dataset, "--json").out)
    assert sorted(table_keys("docs/datasets.md", "Key")) == sorted(report)
    methods = [name for name in dir(headrace.RecordReader) if not name.startswith("_")]
    assert sorted(table_keys("docs/records.md", "Method")) == methods
    page = (ROOT / "docs/records.md").read_text()
    for name, each in list(inspect.signature(headrace.RecordInput).parameters.items())[1:]:
        assert f"| `{name}` | `{json.dumps(each.default)}` |" in page


def test_a_filled_null_is_still_a_null(tmp_path, broker):
    desk, schema = Desk(tmp_path, broker), record("R", x=["null", "long"])
    desk.use_schema(schema, features={"overrides": {"x": {"fill": -1}}})
    desk.send([encode(schema, {"x": x}) for x in (4, None, 6)])
    assert [row["x"] for row in desk.rows()] == [4, -1, 6]
    assert_describes(headrace.statistics(desk.dataset)["x"], [4, 6], nulls=1)


def test_a_log_entry_for_400_features_stays_small(tmp_path, broker):
    schema = record("Wide", **{f"sensor_{n:03}": "float" for n in range(400)})
    names = [field["name"] for field in schema["fields"]]
    rows = np.random.default_rng(0).normal(size=(500, 400)).astype(np.float32)
    desk = Desk(tmp_path, broker)
    desk.use_schema(schema)
    desk.send([encode(schema, dict(zip(names, row, strict=True))) for row in rows.tolist()])
    desk.ingest()
    assert max(path.stat().st_size for path in desk.dataset.glob("_log/*/*.json")) < 64 * 1024
    assert_describes(headrace.statistics(desk.dataset)["sensor_399"], rows[:, 399])
