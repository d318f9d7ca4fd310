import json
from datetime import UTC, date, datetime

import numpy as np
import pytest
import tensorflow as tf

import headrace
from tests.shards.writing import both_formats
from tests.training.trips import TRIP, array, by_id, id_batches, ids, listed, record, rows, trip

EVERY_ID = list(range(600))


def shard_files(trips):
    return sorted((trips.path / "data").rglob("*.tfrecord*"))


@pytest.mark.parametrize("batch_size", [1, 7, 600, 1000])
@both_formats
def test_batches_are_full_but_for_the_last_and_their_number_is_known(fleet, batch_size):
    dataset = fleet.stored(features="id", batch_size=batch_size)
    sizes = [min(batch_size, 600 - n) for n in range(0, 600, batch_size)]
    assert list(map(len, id_batches(dataset))) == sizes
    assert len(dataset) == len(sizes)


@both_formats
def test_a_seed_gives_the_same_orders_and_each_epoch_has_its_own(fleet):
    def two_epochs(seed):
        dataset = fleet.stored(features="id", shuffle=True, seed=seed)
        return ids(dataset), ids(dataset)

    first, second = two_epochs(0)
    assert first != second
    assert sorted(first) == sorted(second) == EVERY_ID
    assert two_epochs(0) == (first, second)
    assert two_epochs(1)[0] != first
    assert two_epochs(None) != two_epochs(None)


@pytest.mark.parametrize(
    ("workers", "batch_size", "label", "left_out"),
    [(2, 64, None, 0), (7, 16, None, 0), (7, 17, None, 5), (4, 32, "failure", 0), (3, 10, "tyres", 0)],
)
@both_formats
def test_workers_take_equal_steps_over_different_records(fleet, caplog, workers, batch_size, label, left_out):
    options = {"features": "id", "batch_size": batch_size, "label": label}
    shares = [fleet.stored(shard=(index, workers), shuffle=True, **options) for index in range(workers)]
    batches = list(map(id_batches, shares))
    assert len({*map(len, shares), *map(len, batches)}) == 1
    seen = [id for share in batches for batch in share for id in batch]
    assert len(seen) == len(set(seen)) == len(ids(fleet.stored(**options))) - left_out
    assert (f"leaving out {left_out} records" in caplog.text) == bool(left_out)


@pytest.mark.parametrize("shuffle", [False, True])
@both_formats
def test_an_iterator_goes_on_from_its_checkpoint(fleet, tmp_path, shuffle):
    def iterator():
        options = {"label": "gear", "label_vocabulary": ["low", "high"], "shuffle": shuffle, "seed": 1}
        return iter(fleet.stored(features="id", batch_size=30, **options))

    first, second = iterator(), iterator()
    for _ in range(3):
        next(first)
    path = tf.train.Checkpoint(data=first).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(data=second).restore(path).assert_consumed()
    rest = ids(first)
    assert len(rest) == 400 - 90
    assert ids(second) == rest


@pytest.mark.parametrize(("mode", "copies"), [("parallel_epochs", 2), ("distributed_epoch", 1)])
def test_two_workers_of_the_tf_data_service(fleet, mode, copies):
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    address = dispatcher.target.removeprefix("grpc://")
    workers = [service.WorkerServer(service.WorkerConfig(address)) for _ in range(2)]
    dataset = fleet.stored(features=["id", "stops.*"], batch_size=4)
    assert sorted(ids(dataset.apply(service.distribute(mode, dispatcher.target)))) == sorted(
        EVERY_ID * copies
    )
    del workers


@both_formats
def test_in_graph_mode(fleet):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dataset = fleet.stored(features="id", label="gear", label_vocabulary=["low", "high"], batch_size=600)
        features, labels = session.run(tf.compat.v1.data.make_one_shot_iterator(dataset).get_next())
    assert len(labels) == 400
    assert (labels == features["id"] % 3 - 1).all()


@both_formats
def test_a_snapshot_pins_a_growing_dataset_and_since_gives_the_rest(trips):
    trips.send(range(30)).ingest()
    first, early = headrace.snapshot(trips.path), trips.stored()
    order = ids(trips.stored(shuffle=True, seed=4))
    second = headrace.snapshot(trips.send(range(30, 50)).ingest().path)
    trips.send(range(50, 60)).ingest()

    assert sorted(ids(early)) == list(range(30))
    assert ids(trips.stored(snapshot=first, shuffle=True, seed=4)) == order
    assert sorted(ids(trips.stored(since=first, snapshot=second))) == list(range(30, 50))
    assert sorted(ids(trips.stored(since=second))) == list(range(50, 60))
    nothing = trips.stored(since=headrace.snapshot(trips.path), shuffle=True, label="failure", shard=(0, 2))
    assert (len(nothing), ids(nothing)) == (0, [])


def test_expired_shards_are_passed_over_unless_a_snapshot_needs_them(trips, caplog):
    before = headrace.snapshot(trips.send(range(30)).ingest().path)
    shard_files(trips)[0].unlink()
    after = headrace.snapshot(trips.path)
    assert (
        sorted(ids(trips.stored()))
        == sorted(ids(trips.stored(snapshot=after)))
        == [id for id in range(30) if id % 3]
    )
    assert "passing over 1 expired shard" in caplog.text
    with pytest.raises(headrace.HeadraceError, match="removed since the snapshot"):
        trips.stored(snapshot=before)


def test_a_snapshot_that_does_not_fit_is_refused(fleet, trips):
    foreign = headrace.snapshot(trips.send([1]).ingest().path)
    newer = json.dumps(json.loads(foreign) | {"version": 2})
    for text, message in [(foreign, "another dataset"), (newer, "newer Headrace"), ("{", "not a snapshot")]:
        for option in ("snapshot", "since"):
            with pytest.raises(headrace.HeadraceError, match=message):
                fleet.stored(**{option: text})
    saved_by_an_editor = f"\ufeff{headrace.snapshot(fleet.path)}\r\n"
    assert len(fleet.stored(snapshot=saved_by_an_editor, batch_size=1)) == 600


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
def test_only_committed_shards_are_read_and_a_cut_one_is_named(trips, compression):
    trips.send(range(30)).ingest(compression=compression)
    shard = shard_files(trips)[0]
    shard.with_name(f"9{shard.name}").write_bytes(shard.read_bytes())
    assert sorted(ids(trips.stored())) == list(range(30))
    shard.write_bytes(b"")
    with pytest.raises(headrace.HeadraceError, match=f"{shard.name} has 0 bytes"):
        trips.stored()


def test_the_folder_above_a_dataset_gets_a_hint(fleet):
    with pytest.raises(headrace.HeadraceError, match=r"no dataset at .*; try .*/fleet"):
        headrace.shard_dataset(fleet.path.parent)


def test_between_is_exact_on_the_edges_of_folders(trips, caplog):
    trips.settings["folders"] = "hour"
    trips.send(range(180)).ingest()
    assert sorted(ids(trips.stored(between=("2026-01-01T13:00", "2026-01-01T15:00+01:00")))) == list(
        range(60, 120)
    )
    assert len(trips.stored(between=(date(2026, 1, 2), None))) == 0
    assert "cuts through" not in caplog.text

    cut = datetime(2026, 1, 1, 13, 30, tzinfo=UTC)
    before, after = ids(trips.stored(between=(None, cut))), ids(trips.stored(between=(cut, None)))
    assert (sorted(before), sorted(after)) == (list(range(120)), list(range(120, 180)))
    assert "cuts through 3 shards" in caplog.text


@both_formats
def test_between_is_exact_anywhere_with_stored_timestamps(trips):
    trips.settings["features"] = trips.settings["features"] | {"metadata": ["timestamp"]}
    trips.send(range(180)).ingest(roll={"records": 25})
    options = {"between": ("2026-01-01T12:10", "2026-01-01T14:10"), "features": "id", "batch_size": 7}
    assert sorted(ids(trips.stored(**options))) == list(range(10, 130))
    halves = [trips.stored(label="failure", shard=(index, 2), **options) for index in range(2)]
    assert list(map(len, halves)) == [8, 8]
    assert sorted(ids(halves[0]) + ids(halves[1])) == [id for id in range(10, 130) if id % 10 != 9]
    assert ids(trips.batches(label="failure", shard=(1, 2), **options)) == ids(halves[1])

    statistics = headrace.statistics(trips.path, between=options["between"])
    numbers = statistics["id"]
    assert (numbers.count, numbers.min, numbers.max, statistics["failure"].nulls) == (120, 10, 129, 12)
    assert numbers.normalization == pytest.approx(
        {"axis": None, "mean": 69.5, "variance": np.var(range(10, 130))}
    )


@pytest.mark.parametrize(
    ("between", "message"),
    [
        ("2026-01-01", r"expected \(start, end\)"),
        ((1, 2), "expected a time"),
        (("2026-02-01", "2026-01-01"), "before"),
    ],
)
def test_a_wrong_between_is_refused(fleet, between, message):
    with pytest.raises(headrace.HeadraceError, match=message):
        fleet.stored(between=between)


def with_fields(schema, **defaults):
    added = [{"name": name, "type": type, "default": default} for name, (type, default) in defaults.items()]
    return schema | {"fields": schema["fields"] + added}


@both_formats
def test_older_shards_read_added_features_as_their_defaults(trips):
    """Live, Avro's own schema resolution supplies the defaults, so that is the judge."""
    engine = record("Engine", rpm="float")
    first = record("Trip", id="long", engine=["null", engine])
    second = with_fields(
        record("Trip", id="long", engine=["null", with_fields(engine, make=("string", "ü"))]),
        jd=("double", 0.1),
        note=(["null", "string"], None),
        grade=(["int", "null"], 3),
    )
    third = with_fields(second, grid=(array(array(["int", "null"])), [[1, None], []]), hot=("boolean", True))
    later = {"jd": 2.5, "note": "n", "grade": None, "grid": [[7]], "hot": False}

    def make(id):
        return {"id": id, "engine": {"rpm": id, "make": "new"} if id % 2 else None, **later}

    snapshots = []
    for number, schema in enumerate([first, second, third]):
        trips.use_schema(schema, framing="container", features={"doubles": "float64"})
        trips.send_values([trips.container(map(make, range(4 * number, 4 * number + 4)))])
        snapshots.append(headrace.snapshot(trips.ingest().path))

    stored = by_id(trips.stored(batch_size=5))
    assert stored == by_id(trips.live()) == by_id(trips.batches(batch_size=5, shuffle=True))
    for name in ("engine.make", "grid", "note-present"):
        assert rows(trips.batches(features=name)) == [{name: row[name]} for row in stored]
    assert [row["engine.make"] for row in stored[:6]] == [b"", "ü".encode(), b"", "ü".encode(), b"", b"new"]
    assert (stored[0]["jd"], stored[0]["grid"], stored[0]["hot"]) == (0.1, [[1, 0], []], 1)
    assert set(trips.stored(snapshot=snapshots[0]).element_spec) == {"id", "engine-present", "engine.rpm"}
    for label, labelled in [("note", range(4, 12)), ("grade", range(4))]:
        for read in (trips.stored, trips.batches):
            dataset = read(features="id", label=label, batch_size=1)
            assert (len(dataset), ids(dataset)) == (len(labelled), list(labelled))

    if trips.file_format == "tfrecord":
        assert listed(parse_by_hand(trips, 12)["hot"]) == [1] * 8 + [0] * 4


def parse_by_hand(trips, count):
    records = tf.data.TFRecordDataset(list(map(str, shard_files(trips)))).batch(count).get_single_element()
    return tf.io.parse_example(records, headrace.feature_spec(trips.path))


def test_feature_spec_reads_the_shards_with_plain_tensorflow(fleet):
    parsed = parse_by_hand(fleet, 600)
    assert parsed["stops.waits"].row_splits.dtype == tf.int64
    for row in rows([parsed]):
        source = trip(row["id"])
        assert row["car"] == source["car"].encode()
        assert row["gear"] == ([source["gear"].encode()] if source["gear"] else [])
        assert row["failure"] == ([] if source["failure"] is None else [source["failure"]])
        assert row["tyres"] == (source["tyres"] or [0, 0])
        assert row["tyres-present"] == (source["tyres"] is not None)
        assert row["stops.waits"] == [[wait or 0 for wait in stop["waits"]] for stop in source["stops"]]
    assert listed(tf.io.decode_raw(parsed["jd"], tf.float64)[:, 0]) == [
        trip(id)["jd"] for id in listed(parsed["id"])
    ]


def test_feature_spec_refuses_parquet(fleets):
    with pytest.raises(headrace.HeadraceError, match="holds Parquet, not Examples"):
        headrace.feature_spec(fleets("parquet").path)


@both_formats
def test_on_s3(trips, topic, s3):
    url = s3.new_url()
    trips.use_schema(TRIP, splits={"by": "car", "fractions": {"train": 0.7, "eval": 0.3}})
    compression = {"tfrecord": "gzip", "parquet": "zstd"}[trips.file_format]
    output = {"path": url, "options": s3.options, "compression": compression, "roll": {"records": 40}}
    trips.path = f"{url}/{topic}"
    pinned = headrace.snapshot(trips.send(range(200)).ingest(**output).path, options=s3.options)
    trips.send(range(200, 300)).ingest(**output)

    def stored(**options):
        return trips.stored(options=s3.options, **options)

    assert by_id(stored()) == by_id(trips.live())
    assert sorted(ids(stored(since=pinned))) == list(range(200, 300))
    choice = {"features": "id", "label": "tyres", "split": "train", "batch_size": 1000}
    halves = [ids(stored(shard=(index, 2), shuffle=True, seed=1, **choice)) for index in (0, 0, 1)]
    assert halves[0] == halves[1] != sorted(halves[0])
    assert sorted(halves[0] + halves[2]) == sorted(ids(trips.live(**choice)))
    if trips.file_format == "tfrecord":
        spec = headrace.feature_spec(trips.path, options=s3.options)
        assert spec["id"] == tf.io.FixedLenFeature((), tf.int64)

    dataset, client = stored(), s3.client(trips.path)
    shard = client.list("data").collect()[0]["path"]
    client.put(shard, bytes(client.get(shard).bytes())[:-30])
    with pytest.raises(tf.errors.OpError, match=shard):
        ids(dataset)
