from datetime import UTC, datetime

import pytest

import headrace
from headrace.cli.inspect_report import build_report
from headrace.errors import ConfigError
from headrace.shards.dataset import Dataset
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from tests.steps.support import (
    HOUR_MS,
    NOON_MS,
    as_rows,
    decoder,
    impression,
    run,
    schema_of,
    use_impressions,
    values,
)

LATER_MS = NOON_MS + 123


def logical(name, kind="long"):
    return {"type": kind, "logicalType": name}


@pytest.mark.parametrize(
    ("kind", "value", "settings", "expected_ms"),
    [
        (logical("timestamp-millis"), LATER_MS, {}, LATER_MS),
        (logical("timestamp-micros"), LATER_MS * 10**3 + 999, {}, LATER_MS),
        (logical("timestamp-nanos"), LATER_MS * 10**6, {}, LATER_MS),
        (logical("local-timestamp-micros"), LATER_MS * 10**3, {}, LATER_MS),
        (logical("date", "int"), 20_454, {}, NOON_MS - 12 * HOUR_MS),
        ("int", NOON_MS // 1000, {}, NOON_MS),
        ("long", LATER_MS, {}, LATER_MS),
        ("long", LATER_MS * 10**6, {}, LATER_MS),
        ("double", LATER_MS / 1000, {"doubles": "float64"}, LATER_MS),
        ("string", "2026-01-01T14:00:00.123+02:00", {"overrides": {"at": {"dtype": "timestamp"}}}, LATER_MS),
        (logical("timestamp-millis"), NOON_MS // 1000, {}, None),
        (logical("timestamp-millis"), NOON_MS * 1000, {}, None),
        (logical("timestamp-micros"), -(2**63), {}, None),
        ("long", 7, {}, None),
        ("double", float("nan"), {"doubles": "float64"}, None),
        (["null", "long"], None, {"overrides": {"at": {"fill": NOON_MS}}}, None),
    ],
)
def test_any_unit_gives_the_time_and_an_absurd_one_falls_back(tmp_path, kind, value, settings, expected_ms):
    decoded = run(tmp_path, [{"at": value}], schema_of({"at": kind}), time="at", features=settings)
    assert decoded.times_ms().tolist() == [expected_ms or 5000]
    assert len(decoded.fallback_times_ms()) == (expected_ms is None)


def test_an_added_feature_can_be_the_time(tmp_path):
    decoded = run(
        tmp_path, [impression(0)], time="at", features={"add": {"at": "shown_at + interval 1 hour"}}
    )
    assert decoded.times_ms().tolist() == [NOON_MS + HOUR_MS]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("shown", "did you mean 'shown_at'"),
        ("code", "dtype: timestamp"),
        ("price", "dtype: float64"),
        ("is_bot", "not a timestamp"),
        ("recent", "not a timestamp"),
    ],
)
def test_a_feature_that_is_no_time_is_refused(tmp_path, name, words):
    with pytest.raises(ConfigError, match=f"topics.events.time: .*{words}"):
        decoder(tmp_path, time=name)


def at(hours):
    return datetime.fromtimestamp((NOON_MS + hours * HOUR_MS) / 1000, UTC)


@pytest.mark.parametrize(("file_format", "folders"), [("tfrecord", "none"), ("parquet", "day")])
def test_between_and_folders_go_by_the_rows_time(rig, file_format, folders):
    use_impressions(rig, time="shown_at", folders=folders)
    rig.output["format"] = file_format
    producer, hours = rig.producer(), {}
    for id in range(60):  # Kafka's times run backwards, so they cannot be mistaken for the rows' own.
        own = {3: {"shown_at": None}, 4: {"shown_at": 12}}.get(id % 5, {})
        hours[id] = 59 - id if own else id
        [value] = values([impression(id, **own)])
        producer.produce(rig.topic, value, partition=0, timestamp=NOON_MS + (59 - id) * HOUR_MS)
    assert producer.flush(60) == 0
    assert rig.run_to_end().metric("time_fallbacks_total") == 24

    between, expected = (at(7), at(41)), [id for id in hours if 7 <= hours[id] < 41]
    batches = headrace.read_shards(rig.path, between=between, batch_size=4)
    assert sorted(row["id"] for row in as_rows(batches)) == expected
    halves = [headrace.read_shards(rig.path, between=between, shard=(index, 2)) for index in range(2)]
    assert sorted(row["id"] for half in halves for row in as_rows(half)) == expected
    tensors = headrace.shard_dataset(rig.path, between=between, features="id")
    assert sorted(id for batch in tensors for id in batch["id"].numpy()) == expected
    assert headrace.statistics(rig.path, between=between)["id"].count == len(expected)

    report = build_report(dataset := Dataset(rig.path))
    assert (report.time, report.time_fallbacks, report.first_time) == ("shown_at", 24, at(0))
    assert not verify(open_store(rig.path)).problems
    if folders == "day":
        counts = {shard.path.split("/")[1]: shard.count for shard in dataset.shards()}
        assert counts["date=2026-01-01"] == sum(each < 12 for each in hours.values())


def test_shards_from_before_time_was_set_keep_kafkas(rig):
    use_impressions(rig, features={"metadata": ["timestamp"]})
    rig.send(values([impression(0), impression(50)]), timestamp=NOON_MS + 50 * HOUR_MS)
    rig.run_to_end()
    rig.topic_settings["time"] = "shown_at"
    rig.send(values([impression(1), impression(51)]), timestamp=NOON_MS + 50 * HOUR_MS)
    rig.run_to_end()
    assert [row["id"] for row in as_rows(headrace.read_shards(rig.path, between=(at(40), None)))] == [
        0,
        50,
        51,
    ]
    assert [each.format for each in Dataset(rig.path).versions.values()] == [1, 2]


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_shards_keep_their_times_when_the_feature_that_gave_them_is_removed(rig, file_format):
    use_impressions(rig, time="soon", features={"add": {"soon": "shown_at + interval 10 hour"}})
    rig.output["format"] = file_format
    rig.send(values([impression(0), impression(1, shown_at=None), impression(5)]), timestamp=NOON_MS)
    rig.run_to_end()
    rig.topic_settings |= {"time": "shown_at", "features": {}}
    rig.send(values([impression(6), impression(20)]))
    rig.run_to_end()
    between = (at(12), None)
    assert [row["id"] for row in as_rows(headrace.read_shards(rig.path, between=between))] == [5, 20]
    assert [each["id"].numpy().tolist() for each in headrace.shard_dataset(rig.path, between=between)] == [
        [5, 20]
    ]
    assert headrace.statistics(rig.path, between=between)["id"].count == 2
