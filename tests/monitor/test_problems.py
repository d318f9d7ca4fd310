import json

import pytest

from headrace.errors import AccessDenied, Fault, Outage, Reason
from tests.monitor.scene import Scene, Writer


@pytest.fixture
def scene():
    return Scene()


@pytest.mark.parametrize(
    ("traffic", "expected"),
    [
        ({}, None),
        ({"read": 200, "lag": 300, "growth": 1}, None),
        ({"read": 5000, "lag": 9000}, None),
        ({"read": 100, "lag": 2000, "growth": 50}, ("Falling behind", "2,950 messages are waiting, and 50")),
        ({"read": 900, "lag": 91_900, "growth": -100}, ("Catching up", "about 15 minutes")),
        ({"lag": 5000}, ("Nothing is being read", "5,000 messages")),
    ],
)
def test_lag_is_judged_by_its_size_and_its_trend(scene, traffic, expected):
    scene.run(20, **traffic)
    assert list(scene.problems()) == list(expected[:1] if expected else ())
    if expected:
        assert expected[1] in scene.problems()[expected[0]]["advice"]


def test_a_backlog_that_comes_with_an_assignment_is_not_growth(scene):
    scene.run(10)
    scene.run(10, read=1000, lag=100_000, growth=-1000)
    assert list(scene.problems()) == ["Catching up"]


def test_an_outage_is_named_in_place_of_the_lag_that_it_causes(scene):
    scene.monitor.outage(Outage("store", "timed out"))
    scene.run(40, lag=5000, growth=100)
    scene.monitor.outage(Outage("store", "No space left on device"))
    (problem,) = scene.problems().values()
    assert (problem["severity"], problem["title"]) == ("failing", "The output store is unavailable")
    assert problem["cause"] == "No space left on device"
    assert "40 seconds" in problem["advice"]
    scene.monitor.recovered("store")
    scene.run(40, read=100)
    assert not scene.problems()


def test_refused_credentials_point_at_the_config(scene):
    scene.monitor.outage(AccessDenied("registry", "401"))
    assert "`schema_registry`" in scene.problems()["The schema registry is refusing access"]["advice"]


def test_a_loop_that_stops_turning(scene):
    scene.run(10, read=10)
    scene.now += 45
    assert "45 seconds ago" in scene.problems()["The consumer loop is stuck"]["advice"]


def test_a_spare_replica_is_only_a_notice(scene):
    scene.monitor.turn()
    assert [problem["severity"] for problem in scene.problems().values()] == ["notice"]


@pytest.mark.parametrize(("bad", "titles"), [(5, []), (250, ["25% of recent messages are bad"])])
def test_bad_messages_are_a_problem_by_their_share_and_only_for_a_while(scene, bad, titles):
    scene.run(1)
    for offset in range(bad):
        scene.bad_message(offset, Fault(Reason.MALFORMED, "bad"))
    scene.run(10, read=100)
    assert list(scene.problems()) == titles
    scene.run(30, read=100)
    assert not scene.problems()


def test_the_worst_problem_comes_first(scene):
    scene.run(1)
    scene.topic.schemas(3, [Writer("7", ("debug",)), Writer("8", problem="speed is a string")])
    scene.topic.data_lost(1200)
    scene.monitor.outage(Outage("broker", "refused"))
    assert list(scene.problems()) == [
        "Kafka is unavailable",
        "cars has a gap",
        "Schema 8 of cars cannot be read",
        "cars leaves out 1 field",
    ]


def test_no_secret_reaches_the_status():
    secrets = ["kafka-word", "url-word", "basic-word", "s3-word", "pem-word"]
    scene = Scene(
        kafka={"bootstrap.servers": "127.0.0.1:1", "sasl.password": "kafka-word", "ssl.key.pem": "pem-word"},
        schema_registry={"url": "http://me:url-word@127.0.0.1:1", "basic.auth.user.info": "me:basic-word"},
        output={"path": "s3://bucket/data", "options": {"secret_access_key": "s3-word"}},
    )
    cause = "GET http://me:url-word@127.0.0.1:1/ with kafka-word, me:basic-word, s3-word, pem-word"
    scene.monitor.outage(Outage("registry", cause))
    status = json.dumps(scene.monitor.status())
    assert "http://***@127.0.0.1:1/ with" in status
    assert [secret for secret in secrets if secret in status] == []


def test_the_status_stays_small_however_long_the_service_runs(scene):
    for offset in range(2000):
        scene.now += 1
        scene.monitor.turn()
        scene.bad_message(offset, Fault(Reason.MALFORMED, "x" * 100_000))
    scene.topic.schemas(1000, [Writer(str(number), ("y" * 10_000,)) for number in range(1000)])
    assert len(json.dumps(scene.monitor.status())) < 100_000
