import re
import subprocess

import pytest
from prometheus_client import generate_latest

from headrace.errors import Fault, Outage, Reason
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.monitor.metrics import MAX_FEATURES_PER_TOPIC
from headrace.monitor.state import JoinProgress, Progress, ShardStatus
from tests.monitor.scene import JOINED, MESSAGE_BYTES, SPEED, Scene, Writer, decoded
from tests.needs import ROOT, program


@pytest.fixture
def scene():
    return Scene()


@pytest.fixture
def busy():
    """Every metric has a series."""
    scene = Scene(**JOINED)
    scene.monitor.joins["ctr"].progress(JoinProgress(label_dead_letters={"clicks": 0}))
    scene.monitor.maintaining(["cars"])
    scene.topic.adopted(SPEED, 1)
    scene.topic.decoded(decoded(2, {"speed-present": [True, False], "speed": [4, 0]}))
    scene.topic.progress(0, Progress(5, 3, 9, 2, scene.now))
    return scene


def series(scene, name):
    return [
        each for family in scene.monitor.registry.collect() for each in family.samples if each.name == name
    ]


def test_counts_what_goes_in_and_out(scene):
    scene.topic.decoded(decoded(7, tombstones=2))
    scene.topic.decoded(decoded(3))
    scene.topic.committed(0, [ShardStatus("a", 6, 600), ShardStatus("b", 3, 50)])
    scene.topic.committed(1, [])
    scene.topic.data_lost(40)
    scene.topic.schemas(2, [Writer("1", ("a", "b")), Writer("2", ("b", "c"))])
    expected = {
        "read_messages_total": 12,
        "read_bytes_total": 10 * MESSAGE_BYTES,
        "decoded_records_total": 10,
        "tombstones_total": 2,
        "batch_messages_count": 2,
        "batch_messages_sum": 12,
        "commits_total": 2,
        "committed_shards_total": 2,
        "committed_records_total": 9,
        "committed_bytes_total": 650,
        "lost_offsets_total": 40,
        "schema_compiles_total": 2,
        "dropped_writer_fields": 3,
    }
    assert {name: scene.metric(name, topic="cars") for name in expected} == expected


def test_every_reason_starts_at_zero_and_details_never_become_labels(scene):
    for offset in range(50):
        scene.bad_message(offset, Fault(Reason.TRUNCATED, f"in field {offset}"))
    counts = {each.labels["reason"]: each.value for each in series(scene, "headrace_bad_messages_total")}
    assert counts == dict.fromkeys(Reason, 0) | {"truncated": 50}


def test_a_partitions_series_go_when_it_does(scene):
    names = ["lag_messages", "read_offset", "uncommitted_records", "oldest_uncommitted_timestamp_seconds"]

    def values():
        return [scene.metric(name, topic="cars", partition="3") for name in names]

    scene.topic.progress(3, Progress(70, 50, 100, 18, 1234.5))
    assert values() == [30, 70, 18, 1234.5]
    scene.topic.progress(3, Progress(70, 70))
    assert values() == [None, 70, 0, None]
    scene.topic.released(3)
    assert values() == [None] * 4
    assert scene.metric("assigned_partitions", topic="cars") == 0


def test_a_failure_of_maintenance_goes_when_another_replica_takes_the_dataset(scene):
    scene.monitor.maintaining(["cars"])["cars"].is_failing = True
    scene.monitor.maintaining(["cars", "vans"])
    assert [scene.metric("maintenance_failing", dataset=each) for each in ("cars", "vans")] == [1, 0]
    scene.monitor.maintaining(["vans"])
    assert scene.metric("maintenance_failing", dataset="cars") is None


def test_a_stale_end_offset_gives_no_negative_lag():
    assert Progress(read_offset=10, committed_offset=0, end_offset=8).lag == 0


def test_outages_pauses_and_rebalances(scene):
    for _ in range(3):
        scene.monitor.outage(Outage("store", "disk full"))
        scene.monitor.paused(True)
    scene.monitor.rebalanced("lost")
    assert (scene.metric("paused"), scene.metric("dependency_down", dependency="store")) == (1, 1)
    scene.monitor.recovered("store")
    scene.monitor.paused(False)
    assert (scene.metric("paused"), scene.metric("dependency_down", dependency="store")) == (0, 0)
    assert scene.metric("dependency_errors_total", dependency="store") == 3
    assert scene.metric("dependency_errors_total", dependency="registry") == 0
    assert scene.metric("pauses_total") == scene.metric("rebalances_total", kind="lost") == 1


def test_a_stage_is_timed_even_when_it_fails(scene):
    with pytest.raises(Outage), scene.topic.stage("commit"):
        raise Outage("store", "gone")
    assert scene.metric("stage_duration_seconds_count", topic="cars", stage="commit") == 1
    assert scene.metric("stage_duration_seconds_count", topic="cars", stage="decode") == 0


@pytest.mark.parametrize(
    ("present", "speeds", "null_ratio", "mean"),
    [([1, 1, 1, 0], [1, 2, 6, 0], 0.25, 3), ([0] * 4, [0] * 4, 1, None), ([1] * 4, [0] * 4, 0, 0)],
    ids=["working", "silent", "stuck at zero"],
)
def test_a_sensors_state_shows(scene, present, speeds, null_ratio, mean):
    scene.topic.adopted(SPEED, 1)
    scene.topic.decoded(decoded(4, {"speed-present": present, "speed": speeds}))
    scene.topic.adopted(SPEED, 1)
    assert scene.metric("feature_null_ratio", topic="cars", feature="speed") == null_ratio
    assert scene.metric("feature_mean", topic="cars", feature="speed") == pytest.approx(mean)
    assert scene.metric("feature_mean", topic="cars", feature="driver") is None


def test_feature_series_are_capped_and_any_name_is_safe(scene):
    names = ['a"} 1\nb\x1b[2J\\', *(f"f{index}" for index in range(400))]
    features = FeatureSet(Feature(name, name, DType.FLOAT32) for name in names)
    scene.topic.adopted(features, 1)
    scene.topic.decoded(decoded(1, features=features))
    assert len(series(scene, "headrace_feature_mean")) == MAX_FEATURES_PER_TOPIC
    assert b"\x1b" not in generate_latest(scene.monitor.registry)
    assert promtool_complaints(scene) == ""


def promtool_complaints(scene):
    command = [program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=generate_latest(scene.monitor.registry), capture_output=True)
    assert bool(result.returncode) == bool(result.stderr)
    return result.stderr.decode()


def test_promtool_accepts_every_metric(busy):
    assert promtool_complaints(busy) == ""


def test_the_manual_lists_every_metric_with_its_type_and_labels(busy):
    page = (ROOT / "docs/monitoring.md").read_text()
    rows = re.findall(r"^\| `(headrace_\w+)` \| (\w+) \|([^|]*)\|", page, re.MULTILINE)
    documented = {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows}
    suffixes = {"counter": "_total", "info": "_info"}
    declared = {
        family.name + suffixes.get(family.type, ""): (family.type, set(family.samples[0].labels) - {"le"})
        for family in busy.monitor.registry.collect()
        if family.name.startswith("headrace_")
    }
    assert documented == declared
    assert re.findall(r"`(.+?)`", re.search(r"The reasons are [^.]+", page)[0]) == list(Reason)
    assert f"first {MAX_FEATURES_PER_TOPIC} features" in page
