import json

import pytest
from confluent_kafka import Producer

from headrace.chunked.envelope import HEADER
from headrace.chunked.sending import pieces
from headrace.shards.stores.local import LocalStore
from tests.cli.desk import Desk, array, encode, headrace, record
from tests.needs import ROOT, public_data

ENGINE = record("Engine", rpm="float")
CAR = record(
    "Car",
    name="string",
    speed=["null", "float"],
    engine=["null", ENGINE],
    tyres=array("int"),
    stops=["null", array("long")],
    photo="bytes",
)
CARS = [
    {
        "name": "van",
        "speed": 0.1,
        "engine": {"rpm": 900},
        "tyres": [1, 2],
        "stops": [5],
        "photo": b"\xff" * 2048,
    },
    {"name": "", "speed": None, "engine": None, "tyres": [3, 4], "stops": None, "photo": b"\xff"},
]
BODIES = [encode(CAR, each) for each in CARS]


@pytest.fixture
def cars(desk):
    desk.use_schema(CAR, framing="none")
    desk.send(BODIES)
    return desk


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("headrace.check.services._BROKER_TIMEOUT_SECONDS", 0.5)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_table_gives_type_shape_nullability_and_samples(cars):
    cars.topic_settings["features"] = {"overrides": {"tyres": {"shape": [2]}}}
    outcome = cars.check()
    table = outcome.lines[outcome.lines.index("feature type shape nullable samples") + 1 :]
    assert table == [
        'name bytes [] no van, ""',
        "speed float32 [] yes 0.1, null",
        "engine-present bool [] no true, false",
        "engine.rpm float32 [] yes 900.0, null",
        "tyres int64 [2] no [1, 2], [3, 4]",
        "stops int64 [*] yes [5], null",
        "photo bytes [] no <2 KiB>, <1 B>",
        "",
        "ok events: decoded 2 of 2 sampled messages",
        "",
        "0 failures and 0 warnings.",
    ]
    assert outcome.code == 0


def test_ztf_warns_of_float32_until_the_advice_is_taken(desk):
    desk.topic_settings["framing"] = "container"
    desk.send([path.read_bytes() for path in sorted(public_data("ztf-alerts").glob("ZTF*.avro"))])
    outcome = desk.check()
    assert outcome.code == 0
    assert "{candidate.jd: {dtype: float64}}" in outcome.line("warning events: float32 moves candidate.jd ")
    desk.topic_settings["features"] = {"doubles": "float64"}
    outcome = desk.check()
    assert "float32 moves" not in outcome.out
    assert outcome.line("candidate.jd ").startswith("candidate.jd float64 [] no 2458814.63583")


def test_it_joins_no_group_and_leaves_nothing_behind(tmp_path, kafka, topic):
    def groups():
        return {each.group_id for each in kafka.admin.list_consumer_groups().result().valid}

    desk = Desk(tmp_path, kafka, topic, partitions=2)
    desk.use_schema(CAR)
    desk.settings["kafka"]["group.id"] = topic
    desk.settings["output"] = {"path": "deep/out", "spool_dir": "spool"}
    desk.settings["topics"][f"{topic}-absent"] = dict(desk.topic_settings)
    desk.send(BODIES)
    before = desk.config, files_in(tmp_path), groups()
    outcome = desk.check()
    assert outcome.line(f"ok {topic}: decoded 2 of 2") and outcome.code == 1
    assert f"Kafka has no topic '{topic}-absent'" in outcome.line("failed")
    assert (desk.config, files_in(tmp_path), groups()) == before
    assert f"{topic}-absent" not in kafka.admin.list_topics(timeout=60).topics


def test_an_object_store_is_raced_and_left_empty(cars, s3):
    url = s3.new_url()
    cars.settings["output"] = {"path": url, "options": s3.options}
    assert cars.check().line("ok store") == f"ok store: {url} is writable, and creates files atomically"
    assert s3.client(url).list().collect() == []
    cars.settings["output"]["options"]["secret_access_key"] = "wrong-secret"
    outcome = cars.check()
    assert outcome.code == 1 and "refused access" in outcome.line("failed store")
    assert "wrong-secret" not in outcome.out + outcome.err


def test_a_store_that_lets_two_writers_win_is_refused(cars, monkeypatch):
    create = LocalStore.create
    monkeypatch.setattr(LocalStore, "create", lambda *args, **options: create(*args, **options) or True)
    outcome = cars.check()
    assert outcome.code == 1 and "more than one writer" in outcome.line("failed store")


def test_each_service_fails_with_its_cause_and_hides_no_other(cars, broker, registry, impatient):
    registry.require_basic("user", "right")
    cars.settings["schema_registry"]["basic.auth.user.info"] = "user:wrong-secret"
    cars.settings["output"]["path"] = str(cars.write("a-file", "") / "out")
    broker.stop()
    outcome = cars.check()
    assert broker.address in outcome.line("failed broker: the broker is unavailable")
    assert "401" in outcome.line("failed registry: the registry refused access")
    assert "a-file" in outcome.line("failed store")
    assert (outcome.code, outcome.lines[-1]) == (2, "3 failures and 0 warnings.")
    assert "wrong-secret" not in outcome.out + outcome.err


def test_a_wrong_kafka_password_is_named_and_not_shown(tmp_path, kafka, topic):
    desk = Desk(tmp_path, kafka, topic)
    desk.use_schema(CAR)
    desk.settings["kafka"] = kafka.secure_properties | {"sasl.password": "wrong-secret"}
    outcome = desk.check()
    assert outcome.code == 1 and outcome.line("failed broker: the broker refused access")
    assert "wrong-secret" not in outcome.out + outcome.err


def test_a_config_mistake_exits_with_2(cars):
    cars.topic_settings["features"] = {"exclude": ["sped"]}
    outcome = cars.check()
    assert outcome.code == 2 and "sped" in outcome.line("failed events")
    cars.settings["kafka"]["fetch.min.byte"] = 1
    outcome = cars.check()
    assert outcome.code == 2 and "fetch.min.byte" in outcome.err


def test_a_split_by_no_feature_is_refused(cars):
    cars.topic_settings["splits"] = {"by": "nam", "fractions": {"train": 1}}
    assert "did you mean 'name'" in cars.check().line("failed events")
    del cars.settings["output"]
    assert "did you mean 'name'" in cars.check().line("failed events")


@pytest.mark.parametrize(("policy", "status", "code"), [("dead-letter", "warning", 0), ("stop", "failed", 1)])
def test_a_bad_message_fails_only_if_it_would_stop_the_service(cars, policy, status, code):
    cars.topic_settings["on_error"] = policy
    cars.send([BODIES[0][:3], None, BODIES[0][:5]])
    outcome = cars.check()
    assert outcome.code == code and outcome.line("ok events: decoded 2 of 4")
    assert outcome.line(f"{status} events: partition 0, offset 2 and 1 more: truncated")


def test_the_wrong_framing_is_recognized(desk):
    desk.send([b"\xc3\x01" + bytes(8) + body for body in BODIES])
    assert "`framing: single-object`" in desk.check().line("failed events: every sampled message is bad")


def test_both_ends_of_a_long_topic_are_sampled(desk, registry):
    old, new = record("R", a="int"), record("R", a="int", b="int")
    for schema, count in ((old, 300), (new, 1)):
        prefix = b"\0" + registry.register("events-value", json.dumps(schema)).to_bytes(4)
        desk.send([prefix + encode(schema, {"a": n, "b": 0}) for n in range(count)])
    desk.use_schema(old)
    outcome = desk.check()
    assert outcome.line("a int64") == "a int64 [] no 0, 1, 2"
    assert outcome.line("warning") == "warning events: schema 2 has fields the reader lacks: b"


def test_an_empty_topic_is_only_a_warning(desk):
    assert "features are not known" in desk.check().line("warning")
    desk.use_schema(CAR)
    outcome = desk.check()
    assert outcome.code == 0 and outcome.line("speed") == "speed float32 [] yes"


def test_a_dataset_is_compared_and_not_touched(cars):
    cars.ingest()
    cars.send(BODIES)
    before = files_in(cars.dataset)
    assert cars.check().line("ok events: the dataset is 2 offsets behind")
    cars.topic_settings["features"] = {"overrides": {"speed": {"dtype": "float64"}}}
    assert "speed" in cars.check().line("failed events")
    assert files_in(cars.dataset) == before


def test_retention_and_a_remade_topic_are_reported(tmp_path, kafka, topic):
    desk = Desk(tmp_path, kafka, topic)
    desk.use_schema(CAR)
    desk.send(BODIES)
    desk.ingest()
    desk.send(BODIES * 2)
    kafka.delete_records(topic, 0, 5)
    assert "retention removed 3 offsets" in desk.check().line("failed")
    kafka.delete_topic(topic)
    kafka.create_topic(topic)
    assert "another topic of this name" in desk.check().line("failed")


def test_retention_that_took_the_first_piece_of_an_unfinished_message_is_reported(tmp_path, kafka, topic):
    desk = Desk(tmp_path, kafka, topic)
    desk.use_schema(CAR, framing="none")
    header, piece = next(pieces(BODIES[0], "van", 1000))
    producer = Producer(kafka.properties)
    producer.produce(topic, piece, partition=0, headers=[(HEADER, header)])
    assert producer.flush(60) == 0
    desk.send(BODIES)
    desk.ingest()
    kafka.delete_records(topic, 0, 1)
    assert "retention removed 1 offset that" in desk.check().line("failed")


def test_the_example_config_works_as_its_comments_say(tmp_path, broker, registry, monkeypatch):
    config = ROOT / "config/headrace.yaml"
    broker.create_topic("vehicles")  # The embedded broker takes no request to make one.
    monkeypatch.setenv("HEADRACE_KAFKA__BOOTSTRAP_SERVERS", broker.address)
    monkeypatch.setenv("HEADRACE_SCHEMA_REGISTRY__URL", registry.url)
    monkeypatch.setenv("HEADRACE_OUTPUT__PATH", str(tmp_path))
    assert headrace("demo", "--send-to", config) == (0, "Sent 20,000 messages to vehicles.\n", "")
    outcome = headrace("check", config)
    assert outcome.code == 0 and outcome.line("tyre_kpa float32 [4] no") and outcome.line("kafka-offset")
