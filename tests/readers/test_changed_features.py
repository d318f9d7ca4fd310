"""Datasets whose features have changed, with versions that are written by hand."""

import pickle
import random
from datetime import UTC, datetime
from importlib import import_module
from unittest.mock import patch

import pytest

import headrace
from headrace.cli.inspect_report import build_report
from headrace.features.feature import FeatureSet
from headrace.shards.dataset import Dataset
from headrace.shards.log import paths
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from tests.features.statistics.oracle import assert_describes
from tests.readers.changing import MISSING, Changes, Node, features_of, flatten, random_value, stored_part
from tests.readers.judging import check_dataset, check_statistics
from tests.readers.versions import HandWritten
from tests.shards.writing import NOON_MS, both_formats, edit
from tests.training.trips import by_id, listed, rows

VERSIONS = 5


def write_random(path, file_format, seed):
    """Return the snapshot and the rows after each version. Older versions go on being written."""
    rng, dataset, features, values, views = (
        random.Random(seed),
        HandWritten(path, file_format),
        FeatureSet(()),
        [],
        [],
    )
    schemas = Changes(rng, VERSIONS).schemas

    def shard(version):
        schema, first = schemas[version], len(values)
        for id in range(first, first + rng.randint(1, 5)):
            values.append(stored_part(schema, random_value(rng, schema) | {"id": id}))
        return version, [flatten(schema, each) for each in values[first:]]

    for version, schema in enumerate(schemas):
        dataset.add_version(features := features_of(schema, features))
        dataset.add_shards(shard(version), shard(rng.randint(0, version)))
        views.append((headrace.snapshot(path), features, [flatten(schema, each) for each in values]))
    return views


@pytest.mark.parametrize(("file_format", "seed"), [(("tfrecord", "parquet")[n % 2], n) for n in range(6)])
def test_random_changes_read_as_the_model_says(tmp_path, file_format, seed):
    *earlier, (_, newest, every_row) = write_random(tmp_path, file_format, seed)
    check_dataset(tmp_path, every_row)
    for snapshot, features, expected in earlier:
        assert by_id(headrace.read_shards(tmp_path, snapshot=snapshot)) == expected
        check_statistics(headrace.statistics(tmp_path, snapshot=snapshot), features, expected)
        assert by_id(headrace.read_shards(tmp_path, since=snapshot)) == every_row[len(expected) :]
        check_statistics(headrace.statistics(tmp_path, since=snapshot), newest, every_row[len(expected) :])


@pytest.mark.parametrize(("file_format", "seed"), [("tfrecord", 2), ("tfrecord", 3), ("parquet", 4)])
def test_random_changes_through_tensorflow(tmp_path, file_format, seed):
    *_, (_, features, expected) = write_random(tmp_path, file_format, seed)
    assert by_id(headrace.shard_dataset(tmp_path)) == expected
    outside_arrays = [each.name for each in features if not each.levels]
    assert by_id(headrace.shard_dataset(tmp_path, features=outside_arrays)) == [
        {name: row[name] for name in outside_arrays} for row in expected
    ]


def record(name="", /, *children, **settings):
    return Node("record", name, list(children), {}, **settings)


def array(name, item, **settings):
    return Node("array", name, [item], [MISSING] * settings.get("size", 0), **settings)


def long(name="", default=0, **settings):
    return Node("long", name, default=default, **settings)


def write(path, *versions, file_format="tfrecord"):
    """Each version is its fields and its values. Return the newest features, and the rows as they read."""
    dataset, features, values = HandWritten(path, file_format), FeatureSet(()), []
    for number, (fields, own) in enumerate(versions):
        schema = record("", long("id"), *fields)
        own = [stored_part(schema, each | {"id": id}) for id, each in enumerate(own, len(values))]
        dataset.add_version(features := features_of(schema, features))
        dataset.add_shards((number, [flatten(schema, each) for each in own]))
        values += own
    return features, [flatten(schema, each) for each in values]


def spoil_shards(path):
    for file in path.glob("data/*"):
        file.write_bytes(bytes(file.stat().st_size))


def runs_python(dataset):
    return b"PyFunc" in dataset._as_serialized_graph().numpy()


def test_statistics_and_counts_come_from_the_log_alone(tmp_path):
    def fields(*added):
        return [
            record("engine", long("rpm"), *added, nullable=True),
            array("stops", record("", long("wait"), *added, nullable=True)),
            array("wheels", record("", long("kpa"), *added, nullable=True), size=2, nullable=True),
            record("notes", long("stars", nullable=True), *added[1:], nullable=True),
            *added,
        ]

    wheel, added = {"kpa": 2}, (long("grade", 3), long("tip", None, nullable=True))
    older = [
        {
            "engine": {"rpm": 1},
            "stops": [{"wait": 1}, None],
            "wheels": [None, wheel],
            "notes": {"stars": None},
        },
        {"engine": None, "stops": [], "wheels": None, "notes": None},
        {"engine": None, "stops": [{"wait": 2}], "wheels": [wheel, wheel], "notes": {"stars": 1}},
    ]
    newer = {"engine": None, "stops": [], "wheels": None, "notes": None, "grade": 9, "tip": 5}
    features, expected = write(tmp_path, (fields(), older), (fields(*added), [newer]))
    spoil_shards(tmp_path)
    statistics = headrace.statistics(tmp_path)
    check_statistics(statistics, features, expected)
    assert (statistics["tip"].null_ratio, statistics["grade"].mean) == (0.75, 4.5)
    labels = ("tip", "grade", "engine.grade", "wheels.tip")
    assert [len(headrace.read_shards(tmp_path, label=each, batch_size=1)) for each in labels] == [1, 4, 1, 2]


def test_a_default_in_a_record_of_nullable_fields_is_counted_by_reading(tmp_path):
    stars = long("stars", nullable=True)
    features, expected = write(
        tmp_path,
        ([record("notes", stars, nullable=True)], [{"notes": {"stars": None}}, {"notes": None}]),
        ([record("notes", stars, long("grade", 3), nullable=True)], [{"notes": None}]),
    )
    check_statistics(headrace.statistics(tmp_path), features, expected)
    spoil_shards(tmp_path)
    with pytest.raises(headrace.HeadraceError, match="is damaged"):
        headrace.statistics(tmp_path)
    report = build_report(Dataset(tmp_path))
    assert (report.features["id"]["count"], len(report.problems)) == (3, 2)


def test_summaries_that_span_versions(tmp_path):
    schemas = [record("", long("id"), *added) for added in ([], [long("tip", None, nullable=True)])]
    dataset, features = HandWritten(tmp_path, "tfrecord"), FeatureSet(())
    for schema in schemas:
        dataset.add_version(features := features_of(schema, features))
    versions = [0] * 40 + [1, 0] * 15
    for id, version in enumerate(versions):
        dataset.add_shards((version, [flatten(schemas[version], {"id": id, "tip": id})]))
    assert len(list(tmp_path.glob("_summaries/*/*"))) == 2
    assert_describes(headrace.statistics(tmp_path)["tip"], range(40, 70, 2), nulls=55)


@both_formats
def test_an_added_mask_is_true_only_where_the_shard_has_its_feature(tmp_path, file_format):
    write(
        tmp_path,
        ([long("x")], [{"x": 5}]),
        ([], [{}]),
        ([long("x", None, nullable=True)], [{"x": 7}, {"x": None}]),
        file_format=file_format,
    )
    for read in (headrace.read_shards, headrace.shard_dataset):
        found = [(row["x"], row["x-present"]) for row in by_id(read(tmp_path))]
        assert found == [(5, True), (0, False), (7, True), (0, False)]
    assert_describes(headrace.statistics(tmp_path)["x"], [5, 7], nulls=2)
    versions = build_report(Dataset(tmp_path)).versions
    assert [(each.added, each.removed) for each in versions] == [([], []), ([], ["x"]), (["x"], [])]


def test_tensorflows_own_ops_read_whatever_a_suffix_can_give(tmp_path):
    import tensorflow as tf

    def fields(nullable, *added):
        return [
            long("speed", nullable=nullable),
            record("engine", long("rpm", nullable=nullable), *added, nullable=True),
            array("stops", record("", long("wait"), *added), nullable=nullable),
        ]

    older = [{"speed": 1, "engine": each, "stops": [{"wait": 4}]} for each in (None, {"rpm": 2})]
    newer = {"speed": None, "engine": {"rpm": None, "grade": 1}, "stops": None}
    _, expected = write(tmp_path, (fields(False), older), (fields(True, long("grade", 3)), [newer]))
    for names, needs_python in [
        (["speed", "speed-present", "engine.grade", "stops.wait", "stops-present"], False),
        (["engine.rpm-present"], True),
        (["stops.grade"], True),
    ]:
        batches = headrace.shard_dataset(tmp_path, features=names, batch_size=1)
        assert runs_python(batches) == needs_python
        first = next(iterator := iter(batches))
        saved = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(iterator=(restored := iter(batches))).read(saved)
        assert rows([first, *restored]) == [{name: row[name] for name in names} for row in expected]
    assert rows(headrace.read_shards(tmp_path).to_tensorflow()) == expected
    assert build_report(Dataset(tmp_path)).versions[1].made_nullable == ["speed", "engine.rpm", "stops.wait"]


def test_a_mask_that_outlives_its_value(tmp_path):
    schema, dataset = record("", long("id"), long("x", nullable=True)), HandWritten(tmp_path, "tfrecord")
    features = features_of(schema, FeatureSet(()))
    dataset.add_version(features)
    dataset.add_version(features.subset(["id", "x-present"]))
    written = [flatten(schema, {"id": id, "x": id % 2 or None}) for id in range(4)]
    dataset.add_shards((0, written[:2]), (1, written[2:]))
    for read in (headrace.read_shards, headrace.shard_dataset):
        assert rows(read(tmp_path)) == [{"id": id, "x-present": bool(id % 2)} for id in range(4)]


def test_feature_spec_parses_every_shard(tmp_path):
    import tensorflow as tf

    def fields(*added):
        return [
            record("engine", long("rpm"), nullable=bool(added)),
            array("wheels", record("", long("kpa"), *added), size=2),
            array("grid", array("", record("", long("x"), *added))),
        ]

    value = {"engine": {"rpm": 1}, "wheels": [{"kpa": 2, "grade": 8}] * 2, "grid": [[{"x": 4, "grade": 9}]]}
    write(tmp_path, ([*fields(), long("gone")], [value | {"gone": 1}]), (fields(long("grade", 3)), [value]))
    records = tf.data.TFRecordDataset(sorted(map(str, tmp_path.glob("data/*")))).batch(2).get_single_element()
    parsed = tf.io.parse_example(records, headrace.feature_spec(tmp_path))
    assert {name: listed(parsed[name]) for name in parsed.keys() - {"id", "engine.rpm", "wheels.kpa"}} == {
        "engine-present": [1, 1],
        "wheels.grade": [[3, 3], [8, 8]],
        "grid.x": [[[4]], [[4]]],
        "grid.grade": [[], [9]],
    }


def test_between_takes_whole_the_shards_from_before_timestamps_were_stored(tmp_path, caplog):
    stamps = [{"kafka-timestamp": NOON_MS + id} for id in range(3, 6)]
    features, expected = write(tmp_path, ([], [{}] * 3), ([long("kafka-timestamp")], stamps))
    for edges, kept in [((0, 2), expected[:3]), ((2, 5), expected[3:5])]:
        between = [datetime.fromtimestamp((NOON_MS + each) / 1000, UTC) for each in edges]
        for read in (headrace.read_shards, headrace.shard_dataset):
            assert rows(read(tmp_path, between=between)) == kept
        check_statistics(headrace.statistics(tmp_path, between=between), features, kept)
    assert "cuts through 1 shard" in caplog.text


def test_a_shard_that_between_cuts_counts_later_features_too(tmp_path):
    stamp, stamps = long("kafka-timestamp"), [{"kafka-timestamp": NOON_MS + id, "tip": 1} for id in range(4)]
    versions = ([stamp], stamps[:3]), ([stamp, long("tip", None, nullable=True)], stamps[3:])
    features, expected = write(tmp_path, *versions)
    between = ("2026-01-01T12:00:00.001", None)
    check_statistics(headrace.statistics(tmp_path, between=between), features, expected[1:])


@both_formats
def test_saved_state_goes_on_with_the_features_that_it_had(tmp_path, file_format):
    schema, dataset = record("", long("id"), long("x")), HandWritten(tmp_path, file_format)
    dataset.add_version(features := features_of(schema, FeatureSet(())))
    dataset.add_shards((0, [{"id": id, "x": -id} for id in range(9)]))
    batches = headrace.read_shards(tmp_path, batch_size=2, shuffle=True)
    next(loop := iter(batches))
    state, rest = batches.state_dict(), rows(loop)
    dataset.add_version(features_of(record("", long("id"), long("y")), features))
    dataset.add_shards((1, [{"id": 9, "y": 1}]))
    resumed = headrace.read_shards(tmp_path, batch_size=2, shuffle=True)
    assert by_id(resumed) == [{"id": id, "y": id // 9} for id in range(10)]
    resumed.load_state_dict(state)
    assert rows(pickle.loads(pickle.dumps(resumed))) == rest


def test_verify_finds_a_shard_under_the_wrong_version(tmp_path):
    write(tmp_path, ([], [{}]), ([long("x")], [{"x": 1}]))
    edit(tmp_path / paths.entry(0, 0), lambda entry: entry["shards"][0].update(features_version=1))
    (problem,) = verify(open_store(tmp_path, None)).problems
    assert problem.endswith("names features version 1 for a shard that holds other features")


@pytest.mark.parametrize(
    ("file_format", "built"),
    [("tfrecord", "tfrecord.encoder.stored_keys"), ("parquet", "parquet.writer.writer_options")],
)
def test_a_format_prepares_once_for_layouts_that_alternate(tmp_path, file_format, built):
    module, _, name = f"headrace.shards.{built}".rpartition(".")
    dataset = HandWritten(tmp_path, file_format)
    for added in ([], [long("x")]):
        dataset.add_version(features_of(record("", long("id"), *added), FeatureSet(())))
    with patch.object(import_module(module), name, wraps=getattr(import_module(module), name)) as prepare:
        dataset.add_shards(*((n % 2, [{"id": 2 * n + each, "x": 1} for each in range(2)]) for n in range(4)))
    assert prepare.call_count == 2
    assert [row["x"] for row in rows(headrace.read_shards(tmp_path))] == [0, 0, 1, 1] * 2


def test_a_glob_gives_null_for_a_whole_list_that_older_shards_lack(tmp_path):
    import duckdb

    def stops(*added):
        return [array("stops", record("", long("wait", nullable=bool(added)), *added))]

    value = {"stops": [{"wait": 1, "grade": 8}]}
    write(tmp_path, (stops(), [value]), (stops(long("grade", 3)), [value]), file_format="parquet")
    files = f"read_parquet('{tmp_path}/data/*.parquet', union_by_name = true)"
    found = duckdb.sql(f'SELECT "stops.wait", "stops.grade" FROM {files} ORDER BY id').fetchall()
    assert found == [([1], None), ([1], [8])]
