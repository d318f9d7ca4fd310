import json

import pytest

from headrace.errors import AccessDenied, Fault, HeadraceError, Outage, Reason
from headrace.messages import BadMessages, Messages
from tests.monitor.scene import Scene, Writer, decoded

MINUTE, HOUR, DAY = 60, 3600, 86_400


@pytest.fixture
def scene():
    return Scene()


@pytest.mark.parametrize(
    ("traffic", "expected"),
    [
        ({}, None),
        ({"read": 200, "lag": 300, "growth": 1}, None),
        ({"read": 5000, "lag": 9000}, None),
        (
            {"read": 100, "lag": 2000, "growth": 50},
            ("Falling behind on cars", "2,950 messages are waiting, and 50"),
        ),
        ({"read": 900, "lag": 91_900, "growth": -100}, ("Catching up on cars", "about 15 minutes")),
        ({"lag": 5000}, ("Nothing is being read from cars", "5,000 messages")),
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
    assert list(scene.problems()) == ["Catching up on cars"]


def test_the_backlog_of_an_outage_or_a_burst_never_calls_for_more_replicas(scene):
    scene.run(30, read=100, lag=20)
    scene.monitor.outage(Outage("store", "timed out"))
    scene.run(10, lag=100, growth=3000)
    scene.monitor.recovered("store")
    titles = set()
    after_outage, burst = [30_000] * 8 + [40_000] * 4, [50] * 30 + [20_000, 35_000]
    for lag in [*after_outage, *range(40_000, 0, -2000), *burst, *range(40_000, 0, -2000)]:
        scene.run(1, read=100, lag=lag)
        titles.update(scene.problems())
    assert titles == {"Catching up on cars"}


def test_a_burst_on_a_fast_topic_is_not_growth(scene):
    scene.run(30, read=2000, lag=3000)
    scene.lags([200_000, 400_000], read=2000)
    assert list(scene.problems()) == ["Catching up on cars"]


def test_a_lag_that_goes_on_growing_after_an_outage_is_falling_behind(scene):
    scene.monitor.outage(Outage("broker", "refused"))
    scene.run(5)
    scene.monitor.recovered("broker")
    for second in range(45):  # It falls between the fetches of the end.
        scene.run(1, read=1000, lag=20_000 + 100 * second - 1000 * (second % 3))
        assert second < 30 or list(scene.problems()) == ["Falling behind on cars"]


def test_a_busy_topic_hides_neither_the_lag_nor_the_bad_messages_of_another():
    scene = Scene(topics={name: {"format": "example"} for name in ("cars", "big")})
    for second in range(20):
        scene.monitor.topics["big"].decoded(decoded(2000))
        scene.run(1, read=2, lag=2000 + second)
        scene.bad_message(second, Fault(Reason.MALFORMED, "bad"))
    assert {title: each["dataset"] for title, each in scene.problems().items()} == {
        "50% of recent messages in cars are bad": "cars",
        "Falling behind on cars": "cars",
    }


def test_a_slow_topic_is_judged_over_minutes(scene):
    scene.run(1, read=1)
    scene.bad_message(0, Fault(Reason.MALFORMED, "bad"))
    scene.run(4 * MINUTE)
    assert "4 minutes ago" in scene.problems()["100% of recent messages in cars are bad"]["advice"]
    scene.run(MINUTE)
    assert not scene.problems()


def test_the_latest_bad_message_of_each_reason_is_kept(scene):
    rare, frequent = Fault(Reason.WRONG_FRAMING, "rare"), [Fault(Reason.TRUNCATED, each) for each in "ab"]
    faults = [rare, rare, *frequent * 20, frequent[0]]
    scene.topic.bad_messages(BadMessages(Messages.of([b""] * len(faults)), faults))
    latest = scene.monitor.status()["topics"][0]["latest_bad"]
    assert [(each["detail"], each["offset"]) for each in latest] == [("rare", 1), ("a", 42)]


@pytest.mark.parametrize(
    ("reason", "is_problem"), [(Reason.INCOMPATIBLE_SCHEMA, True), (Reason.OTHER_TYPE, False)]
)
def test_an_unreadable_schema_is_a_problem_while_messages_use_it(scene, reason, is_problem):
    title, writers = "Schema 8 of cars cannot be read", [Writer("8", problem="speed is a string")]
    for offset in range(2):
        scene.bad_message(offset, Fault(reason, "speed is a string"))
        for minute in range(6):
            scene.topic.schemas(1, writers)
            assert (title in scene.problems()) == (is_problem and minute < 5)
            if is_problem and minute == 3:
                assert "last seen 3 minutes ago" in scene.problems()[title]["advice"]
            scene.now += MINUTE


def test_fields_are_left_out_only_while_their_writer_is_in_use(scene):
    rows, writers = decoded(1), [Writer("7", ("debug",))]
    rows.schema_ids = ["7"]
    for _ in range(2):
        scene.topic.decoded(rows)
        scene.topic.schemas(1, writers)
        assert list(scene.problems()) == ["cars leaves out 1 field"]
        scene.now += HOUR
        scene.topic.schemas(1, writers)
        assert not scene.problems()


def test_a_loss_becomes_a_note_and_then_goes(scene):
    scene.topic.data_lost(5)
    scene.topic.truncated()
    severities = []
    for seconds in (MINUTE, HOUR, DAY):
        scene.now += seconds
        scene.topic.data_lost(0)  # As at every recovery.
        severities.append([each["severity"] for each in scene.problems().values()])
    assert severities == [["warning"] * 2, ["notice"] * 2, []]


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


@pytest.mark.parametrize(("bad", "titles"), [(5, []), (250, ["25% of recent messages in cars are bad"])])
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
    scene.bad_message(0, Fault(Reason.UNKNOWN_SCHEMA, cause))
    scene.topic.schemas(1, [Writer("1", problem=cause)])
    status = json.dumps([scene.monitor.status(), scene.monitor.exit_notice(HeadraceError(cause))])
    assert "http://***@127.0.0.1:1/ with" in status
    assert [secret for secret in secrets if secret in status] == []


def test_the_status_stays_small_however_long_the_service_runs(scene):
    for offset in range(2000):
        scene.now += 1
        scene.monitor.turn()
        scene.bad_message(offset, Fault(Reason.MALFORMED, "x" * 100_000))
    scene.topic.schemas(1000, [Writer(str(number), ("y" * 10_000,)) for number in range(1000)])
    assert len(json.dumps(scene.monitor.status())) < 100_000
