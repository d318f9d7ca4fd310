"""The same messages give the same tensors, live and from shards, and they are the right ones."""

import json

import fastavro
import numpy as np
import pytest
import tensorflow as tf
from confluent_kafka import Producer
from google.protobuf import any_pb2, descriptor_pb2, source_context_pb2, type_pb2

import headrace
from tests.needs import SHARED, public_data
from tests.shards.writing import both_formats
from tests.training.trips import array, by_id, encode, record, rows, trip

CASES = ["array_null_items", "change_envelope", "map_varying_keys", "nested_arrays", "union_many_branches"]


def expected(id):
    source = trip(id)
    engine = source["engine"] or {"rpm": 0, "oil": None}
    return {
        "id": id,
        "car": source["car"].encode(),
        "jd": source["jd"],
        "gear-present": source["gear"] is not None,
        "gear": (source["gear"] or "").encode(),
        "engine-present": source["engine"] is not None,
        "engine.rpm": engine["rpm"],
        "engine.oil-present": engine["oil"] is not None,
        "engine.oil": engine["oil"] or 0,
        "tyres-present": source["tyres"] is not None,
        "tyres": source["tyres"] or [0, 0],
        "stops.name": [stop["name"] for stop in source["stops"]],
        "stops.waits-item-present": [[w is not None for w in stop["waits"]] for stop in source["stops"]],
        "stops.waits": [[w or 0 for w in stop["waits"]] for stop in source["stops"]],
        "failure-present": source["failure"] is not None,
        "failure": int(bool(source["failure"])),
    }


def assert_identical(tensors, arrays):
    if isinstance(tensors, tuple):
        for each in zip(tensors, arrays, strict=True):
            assert_identical(*each)
    elif isinstance(tensors, dict):
        assert list(tensors) == list(arrays)
        assert_identical(tuple(tensors.values()), tuple(arrays.values()))
    elif isinstance(tensors, tf.RaggedTensor):
        assert_identical((tensors.flat_values, tensors.nested_row_splits), (arrays.values, arrays.row_splits))
    else:
        np.testing.assert_array_equal(arrays, tensors.numpy(), strict=True)


def both(topic, **options):
    """On the way, it checks that read_shards gives just what shard_dataset gives."""
    live, stored, batches = topic.live(**options), topic.stored(**options), topic.batches(**options)
    converted = batches.to_tensorflow()
    assert live.element_spec == stored.element_spec == converted.element_spec
    assert len(stored) == len(batches) == len(converted)
    for tensors, arrays, same in zip(stored, batches, converted, strict=True):
        assert_identical(tensors, arrays)
        assert_identical(same, arrays)
    return live, stored


@both_formats
def test_nested_nullable_float64_and_shaped_features(fleet):
    live, stored = both(fleet, batch_size=64)
    assert by_id(live) == by_id(stored) == [expected(id) for id in range(600)]
    spec = live.element_spec
    assert spec["jd"] == tf.TensorSpec([None], tf.float64)
    assert spec["engine.oil-present"] == tf.TensorSpec([None], tf.bool)
    assert spec["tyres"] == tf.TensorSpec([None, 2], tf.float32)
    assert spec["stops.waits"] == tf.RaggedTensorSpec([None, None, None], tf.int64, 2, tf.int64)


@both_formats
def test_splits_make_the_same_choice(fleet):
    cars = {}
    for split in ("train", "eval"):
        live, stored = map(by_id, both(fleet, split=split, features=["id", "car"], batch_size=50))
        assert live == stored != []
        cars[split] = {row["car"] for row in live}
    assert len(cars["train"]) + len(cars["eval"]) == len(cars["train"] | cars["eval"]) == 23


@pytest.mark.parametrize(
    ("label", "mask", "absent"),
    [
        ("failure", "failure-present", {"failure-present"}),
        ("engine.oil", "engine.oil-present", {"engine.oil-present"}),
        ("tyres", "tyres-present", {"tyres-present"}),
        ("stops.waits", None, {"stops.waits-item-present"}),
    ],
)
@both_formats
def test_a_label_leaves_the_inputs_and_null_ones_are_skipped(fleet, caplog, label, mask, absent):
    wanted = [
        {("label" if name == label else name): value for name, value in row.items() if name not in absent}
        for row in map(expected, range(600))
        if mask is None or row[mask]
    ]
    live, stored = both(fleet, label=label, batch_size=100)
    assert by_id(live) == by_id(stored) == wanted
    assert len(stored) == -(-len(wanted) // 100)
    if mask:
        assert f"null label: {600 - len(wanted)}" in caplog.text
        assert f"{600 - len(wanted)} records with a null label" in caplog.text


@pytest.mark.parametrize(
    ("vocabulary", "low", "high"), [(["high", "low"], 1, 0), ({"low": 7, "high": 7, "x": 0}, 7, 7)]
)
def test_label_vocabulary(fleet, vocabulary, low, high):
    wanted = [{"id": id, "label": low if id % 3 == 1 else high} for id in range(600) if id % 3]
    live, stored = both(fleet, features="id", label="gear", label_vocabulary=vocabulary)
    assert by_id(live) == by_id(stored) == wanted
    assert live.element_spec[1] == tf.TensorSpec([None], tf.int64)


@both_formats
def test_a_label_outside_the_vocabulary_is_named(fleet):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"label_vocabulary lacks the label.*high"):
        rows(fleet.stored(label="gear", label_vocabulary=["low"]))
    with pytest.raises(headrace.HeadraceError, match=r"label_vocabulary lacks the label.*high"):
        rows(fleet.batches(label="gear", label_vocabulary=["low"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["engin.*"]}, r"features: 'engin\.\*' matches no feature; did you mean 'engine\.\*'"),
        ({"features": ["failure*"], "label": "failure"}, "none is left to be an input"),
        ({"label": "failur"}, "label: there is no feature 'failur'; did you mean 'failure'"),
        ({"label": "id", "label_vocabulary": ["a"]}, "needs a string label, and 'id' is int64"),
        ({"label": "gear", "label_vocabulary": ["a", b"a"]}, "listed twice"),
        ({"label": "gear", "label_vocabulary": {"a", "b"}}, "expected a list"),
        ({"batch_size": 0}, "batch_size: expected a whole number above 0"),
        ({"shard": (2, 2)}, "0 <= index < count"),
        ({"split": "evl"}, "did you mean 'eval'"),
    ],
)
def test_both_refuse_a_wrong_option_at_once(fleet, options, message):
    for make in (fleet.live, fleet.stored, fleet.batches):
        with pytest.raises(headrace.HeadraceError, match=message):
            make(**options)


def assert_same(topic, count):
    live, stored = map(rows, both(topic.ingest(), batch_size=2))
    assert len(live) == count
    np.testing.assert_equal(live, stored)  # Unlike ==, it takes NaN for NaN.
    return live


@pytest.mark.parametrize("name", CASES)
def test_awkward_schemas(trips, name):
    public_data(".")
    case = json.loads((SHARED / "cases" / f"{name}.json").read_text())
    trips.use_schema(case["writer_schema"], features={"doubles": "float64"})
    trips.send_values(bytes.fromhex(message["hex"]) for message in case["messages"])
    assert_same(trips, sum("features" in message for message in case["messages"]))


@both_formats
def test_ztf_alerts_in_containers(trips):
    files = sorted(public_data("ztf-alerts").glob("ZTF*.avro"))
    trips.settings |= {"framing": "container", "schema": None, "features": {"doubles": "float64"}}
    trips.send_values(file.read_bytes() for file in files)
    for row, file in zip(assert_same(trips, len(files)), files, strict=True):
        with file.open("rb") as stream:
            (alert,) = fastavro.reader(stream)
        assert row["candidate.jd"] == alert["candidate"]["jd"]
        assert row["prv_candidates.jd"] == [each["jd"] for each in alert["prv_candidates"]]


@both_formats
def test_nulls_inside_an_added_default_take_the_fill_in_older_shards_too(trips, registry):
    items = array(["int", "null"])
    added = {
        "ragged": (items, [1, None], {"fill": -1}),
        "shaped": (items, [1, None], {"fill": -1, "shape": [2]}),
        "words": (array(array(["string", "null"])), [["a", None], []], {"fill": "é"}),
        "grid": (array([items, "null"]), [[None, 2], None], {"fill": -1, "shape": [2, 2]}),
    }
    old = record("R", id="long")
    trips.config["schema_registry"] = registry.properties
    trips.use_schema(old, framing="confluent", features=None)
    schema_id = registry.register("old", json.dumps(old), "AVRO")
    trips.send_values([b"\0" + schema_id.to_bytes(4) + encode({"id": 1}, old)])
    trips.ingest()
    fields = [{"name": name, "type": kind, "default": default} for name, (kind, default, _) in added.items()]
    overrides = {name: override for name, (*_, override) in added.items()}
    trips.use_schema(old | {"fields": old["fields"] + fields}, features={"overrides": overrides})
    trips.send_values([b"\0" + schema_id.to_bytes(4) + encode({"id": 2}, old)])
    older, _ = assert_same(trips, 2)
    assert older["ragged"] == older["shaped"] == [1, -1]
    assert (older["words"], older["grid"]) == ([[b"a", "é".encode()], []], [[-1, 2], [-1, -1]])


def test_json(trips):
    trips.use_schema(record("R", id="long", tag=["null", "string"]), format="json", features=None)
    trips.send_values([b'{"id": 9007199254740993, "tag": "a"}', b'{"id": 2, "tag": null}'])
    assert assert_same(trips, 2) == [
        {"id": 2**53 + 1, "tag": b"a", "tag-present": True},
        {"id": 2, "tag": b"", "tag-present": False},
    ]


def test_protobuf(trips):
    files = descriptor_pb2.FileDescriptorSet()
    for module in (any_pb2, source_context_pb2, type_pb2):
        module.DESCRIPTOR.CopyToProto(files.file.add())
    (trips.folder / "type.desc").write_bytes(files.SerializeToString())
    trips.settings |= {"format": "protobuf", "schema": str(trips.folder / "type.desc"), "features": None}
    trips.settings["message_type"] = "google.protobuf.Enum"
    values = [type_pb2.EnumValue(name="A", number=-1), type_pb2.EnumValue(name="B")]
    trips.send_values([type_pb2.Enum(name="e", enumvalue=values).SerializeToString(), b""])
    assert [row["enumvalue.number"] for row in assert_same(trips, 2)] == [[-1, 0], []]


@both_formats
def test_examples_one_of_them_in_chunks(trips):
    trips.settings |= {"format": "example", "schema": None, "features": None}
    images = [b"small", bytes(range(256)) * 40, b"after"]
    producer = Producer(trips.broker.properties)
    for image in images:
        example = tf.train.Example()
        example.features.feature["image"].bytes_list.value.append(image)
        headrace.chunked.produce(producer, trips.topic, example, key=b"one partition", max_size=2000)
    assert [np.ravel(np.array(row["image"], object))[0] for row in assert_same(trips, 3)] == images
