"""What the metrics and the problems say of joins and of row steps."""

import pytest

from headrace.errors import Fault, HeadraceError, Reason
from headrace.monitor.state import JoinProgress, ShardStatus
from tests.monitor.scene import CTR, JOINED, Scene, decoded

MINUTE, DAY = 60, 86_400
BEHIND = "the dataset of clicks to reach the end of its topic"


@pytest.fixture
def scene():
    return Scene(**JOINED)


def is_stalled(scene, name="ctr"):
    assert scene.metric("join_stalled", join=name) == (f"The join {name} is stalled" in scene.problems())
    return scene.metric("join_stalled", join=name)


def wait(scene, minutes, name="ctr", waits_for=BEHIND):
    """With rows that have just become due."""
    for minute in range(minutes + 1):
        scene.now += MINUTE * bool(minute)
        scene.monitor.joins[name].progress(JoinProgress(500, 1 + minute * MINUTE, waits_for))


def test_the_metrics_count_every_row(scene):
    join = scene.monitor.joins["ctr"]
    assert scene.metric("join_matched_rows_total", join="ctr", input="owners") == 0
    join.matched(100, {"clicks": 7, "owners": 90})
    join.committed([ShardStatus("a", 30, 600)], {"where": 8, "sample": 60, "unlabelled": 5}, 2)
    join.progress(JoinProgress(40, 12, None, {"clicks": 3}))
    expected = {
        "joined_rows_total": 100,
        "committed_records_total": 30,
        "dead_letters_total": 2,
        "waiting_rows": 40,
        "delay_seconds": 12,
        "stopped": 0,
    }
    assert {name: scene.metric(f"join_{name}", join="ctr") for name in expected} == expected
    causes = {"where": 8, "sample": 60, "unlabelled": 5, "expired": 0}
    assert {
        each: scene.metric("join_dropped_rows_total", join="ctr", cause=each) for each in causes
    } == causes
    assert scene.metric("join_matched_rows_total", join="ctr", input="clicks") == 7
    assert scene.metric("join_label_dead_letters", join="ctr", input="clicks") == 3
    assert not scene.problems()


def test_rows_may_wait_for_the_labels_commit_but_not_for_ever(scene):
    wait(scene, 15)
    assert not is_stalled(scene)
    wait(scene, 2)
    assert is_stalled(scene)
    assert f"17 minutes. It waits for {BEHIND}." in scene.problems()["The join ctr is stalled"]["advice"]
    scene.monitor.joins["ctr"].committed([], {}, 0)
    assert not is_stalled(scene)


def test_the_allowance_follows_the_roll_age():
    scene = Scene(**JOINED | {"output": {"path": "out", "roll": {"age": "1h"}}})
    wait(scene, 180)
    assert not is_stalled(scene)
    wait(scene, 2)
    assert is_stalled(scene)


def test_a_join_that_reads_another_also_waits_for_that_ones_window():
    outer = {"rows": "cars", "lookups": {"ctr": {"key": "id"}}}
    scene = Scene(**JOINED | {"joins": {"ctr": CTR, "outer": outer}})
    wait(scene, 60, "outer")
    assert not is_stalled(scene, "outer")
    wait(scene, 5, "outer")
    assert is_stalled(scene, "outer")


def test_a_join_that_catches_up_after_a_quiet_spell_is_healthy(scene):
    join = scene.monitor.joins["ctr"]
    for _ in range(60):
        scene.now += MINUTE
        join.progress(JoinProgress(waiting_rows=500))
    for days in range(30, 0, -1):
        join.progress(JoinProgress(1000 * days, days * DAY))
        scene.now += 2 * MINUTE
        assert not is_stalled(scene)
        join.committed([], {}, 0)


def test_a_join_that_no_longer_reports_is_stalled_and_its_delay_grows(scene):
    wait(scene, 0, waits_for=None)
    scene.now += 20 * MINUTE
    assert is_stalled(scene) and "disk that hangs" in scene.problems()["The join ctr is stalled"]["advice"]
    assert scene.metric("join_delay_seconds", join="ctr") == 1 + 20 * MINUTE


def test_a_join_that_has_stopped_gives_its_cause_without_secrets(scene):
    wait(scene, 20)
    scene.monitor.joins["ctr"].stopped(HeadraceError("cannot read s3://me:word@bucket/a"))
    (problem,) = scene.problems().values()
    assert (problem["title"], problem["cause"]) == (
        "The join ctr has stopped",
        "cannot read s3://***@bucket/a",
    )
    assert scene.metric("join_stopped", join="ctr") == 1 and not is_stalled(scene)


@pytest.mark.parametrize(
    ("rows", "matched", "dropped", "titles"),
    [
        (9000, {}, {"sample": 8000, "unlabelled": 100}, []),
        (10_000, {"clicks": 1, "owners": 1}, {}, []),
        (10_000, {"owners": 1}, {}, ["No row of ctr matches clicks"]),
        (10_000, {"clicks": 1}, {}, ["No row of ctr matches owners"]),
        (300, {}, {"unlabelled": 100}, ["25% of the rows of ctr are unlabelled"]),
        (300, {}, {"expired": 1}, ["Rows expired before ctr joined them"]),
    ],
)
def test_poor_matches_need_attention(scene, rows, matched, dropped, titles):
    scene.monitor.joins["ctr"].matched(rows, matched)
    scene.monitor.joins["ctr"].committed([], dropped, 0)
    assert list(scene.problems()) == titles
    scene.monitor.joins["ctr"].matched(2, {"clicks": 1, "owners": 1})
    scene.now += DAY
    scene.monitor.joins["ctr"].committed([], {}, 0)
    assert not scene.problems()


def test_dropped_rows_count_as_read_and_not_as_bad(scene):
    scene.run(1)
    for offset in range(5):
        scene.bad_message(offset, Fault(Reason.MALFORMED, "bad"))
    scene.run(20, read=1000, dropped=999, lag=4000)
    assert not scene.problems()
    names = "read_messages_total", "decoded_records_total"
    assert [scene.metric(name, topic="cars") for name in names] == [20_000, 20]
    assert scene.metric("dropped_rows_total", topic="cars", step="where") == 19_980


@pytest.mark.parametrize(("timeless", "titles"), [(1, []), (2, ["Rows of cars lack a time"])])
def test_rows_without_a_time_are_noted_by_their_share(scene, timeless, titles):
    scene.topic.decoded(decoded(100, timeless=timeless))
    assert scene.metric("time_fallbacks_total", topic="cars") == timeless
    assert list(scene.problems()) == titles
    scene.now += 5 * MINUTE
    assert not scene.problems()
