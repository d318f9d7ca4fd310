from datetime import UTC, datetime

import pytest

from headrace.config import load_config
from headrace.errors import ConfigError

BASE = """\
kafka:
  bootstrap.servers: localhost:9092
  sasl.password: 0123
schema_registry: {url: "http://localhost:8081"}
output:
  path: dataset
  roll: {size: 64MiB, age: 1h30m}
topics:
  car-sensors:
"""


@pytest.fixture
def load(tmp_path):
    def run(text=BASE, **how):
        (tmp_path / "headrace.yaml").write_text(text, **how)
        return load_config(tmp_path / "headrace.yaml")

    return run


def test_values_and_defaults(load, tmp_path):
    config = load(BASE + "    start: 2026-01-31 12:00\n    schema: car.avsc\n")
    assert config.kafka == {"bootstrap.servers": "localhost:9092", "sasl.password": "0123"}
    assert (config.output.roll.size, config.output.roll.age_seconds) == (64 * 2**20, 5400)
    assert config.output.path == str(tmp_path / "dataset")
    topic = config.topic("car-sensors")
    assert (topic.start, topic.schema_paths) == (
        datetime(2026, 1, 31, 12, tzinfo=UTC),
        (tmp_path / "car.avsc",),
    )
    assert (topic.format, topic.framing, topic.on_error) == ("avro", "confluent", "dead-letter")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    assert load("\n" + BASE.replace("\n", "\n\n"), encoding=encoding, newline="\r\n") == load()


def test_the_environment_overrides_the_file(load, monkeypatch, tmp_path):
    (tmp_path / "secret").write_text("me:pass=word\n")
    for name, value in {
        "HEADRACE_OUTPUT__PATH": "s3://bucket/data/",
        "HEADRACE_KAFKA__SASL_PASSWORD": "a=b",
        "HEADRACE_SCHEMA_REGISTRY__BASIC_AUTH_USER_INFO__FILE": str(tmp_path / "secret"),
        "HEADRACE_TOPICS__CAR_SENSORS__ON_ERROR": "skip",
        "HEADRACE_PORT": "tcp://10.0.0.1:9464",
    }.items():
        monkeypatch.setenv(name, value)
    config = load()
    assert config.output.dataset_location("t") == "s3://bucket/data/t"
    assert config.kafka["sasl.password"] == "a=b"
    assert config.schema_registry["basic.auth.user.info"] == "me:pass=word"
    assert config.topic("car-sensors").on_error == "skip"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("output:", "ouptut:", "unknown key 'ouptut'; did you mean 'output'?"),
        ("age:", "ages:", "output.roll: unknown key 'ages'; did you mean 'age'?"),
        ("1h30m", "soon", "output.roll.age: 'soon' is not a duration"),
        ("64MiB", "big", "output.roll.size:"),
        (
            "bootstrap.servers",
            "bootstrap_servers",
            "bootstrap.servers is missing; is 'bootstrap_servers' meant",
        ),
        (
            "sasl.password: 0123",
            "enable.auto.commit: true",
            "remove enable.auto.commit: offsets are committed",
        ),
        ("sasl.password: 0123", "isolation.level: read_uncommitted", "aborted transactions"),
        ("0123", "{file: nowhere}", "kafka.sasl.password: cannot read"),
        ("0123", "{file: [a]}", "kafka.sasl.password: expected a value, or {file: path}"),
        ("0123", "{flie: a}", "kafka.sasl.password: expected a value, or {file: path}"),
        ("0123", "!!bool 0123", "line 3: the value does not fit its tag"),
        ("car-sensors:", "t: {apicurio: {id_bytes: [4]}}", "id_bytes: expected 4 or 8"),
        ('{url: "', '\n  url:\xa0"', "a colon there is followed by a no-break space"),
        ("0123", "0123: '", "line 3"),
        ("path: dataset", "path: dataset\n  path: other", "line 7: 'path' is set twice"),
        ("path: dataset", "path: ftp://host/x", "not ftp://"),
        ("car-sensors:", "../up:", "is not a Kafka topic name"),
        (
            "car-sensors:",
            "t: {on_error: deadletter}",
            "topics.t.on_error: expected 'dead-letter', 'skip' or 'stop'; did",
        ),
        ("car-sensors:", "t: {framing: none}", "framing none needs `schema`"),
        (
            "car-sensors:",
            "t: {format: json, framing: container}",
            "format json takes framing confluent, glue, length-prefixed or none",
        ),
        ("car-sensors:", "t: {format: AVRO}", "did you mean 'avro'?"),
        ("car-sensors:", "t: {splits: {by: x, fractions: {a: 0.5, A: 0.5}}}", "differ only in case"),
        ("car-sensors:", "t: {splits: {by: x, fractions: {../a: 1}}}", "a split's name is up to 64 letters"),
        ("car-sensors:", "t: {start: lastest}", "did you mean 'latest'?"),
        ("car-sensors:", "t: {splits: {by: x, fractions: {a: 0.5}}}", "add up to 0.5, not 1"),
        (
            'schema_registry: {url: "http://localhost:8081"}',
            "",
            "framing confluent needs schema_registry.url",
        ),
    ],
)
def test_a_mistake_names_its_place_and_no_secret(load, old, new, complaint):
    with pytest.raises(ConfigError, match=r"headrace\.yaml") as mistake:
        load(BASE.replace(old, new))
    assert complaint in str(mistake.value)
    assert "0123" not in str(mistake.value)


def test_secrets_stay_out_of_its_repr(load):
    assert "0123" not in repr(load())


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*nowhere\.yaml: No such file"):
        load_config(tmp_path / "nowhere.yaml")


def test_every_unknown_key_is_named_at_once(load, monkeypatch):
    monkeypatch.setenv("HEADRACE_HTTP__PROT", "1")
    monkeypatch.setenv("HEADRACE_LOGS__LEVEL", "debug")
    monkeypatch.setenv("HEADRACE_TOPICS__CAR_SENSORS__LIMITS__SIZE", "1")
    topic = """\
    frmat: avro
    on_eror:
    start: soon
    features: {inclde: a, overrides: {a: {shap: 1, fil: 0}}}
    splits: {by: a, fractions: {a: 1}, seed: 1}
    apicurio: {~: 1}
htp: 1
"""
    with pytest.raises(ConfigError) as mistake:
        load(BASE.replace("size:", "sise:").replace("age:", "age_seconds:") + topic)
    *unknown, other = [
        line.partition("yaml: ")[2].partition(";")[0] for line in str(mistake.value).splitlines()
    ]
    assert sorted(unknown) == [
        "http: unknown key 'prot' (from HEADRACE_HTTP__PROT)",
        "output.roll: unknown key 'age_seconds'",
        "output.roll: unknown key 'sise'",
        "topics.car-sensors.apicurio: unknown key 'None'",
        "topics.car-sensors.features.overrides.a: unknown key 'fil'",
        "topics.car-sensors.features.overrides.a: unknown key 'shap'",
        "topics.car-sensors.features: unknown key 'inclde'",
        "topics.car-sensors.limits: unknown key 'size' (from HEADRACE_TOPICS__CAR_SENSORS__LIMITS__SIZE)",
        "topics.car-sensors.splits: unknown key 'seed'",
        "topics.car-sensors: unknown key 'frmat'",
        "topics.car-sensors: unknown key 'on_eror'",
        "unknown key 'htp'",
        "unknown key 'logs' (from HEADRACE_LOGS__LEVEL)",
    ]
    assert other.startswith("topics.car-sensors.start: use earliest")


def test_a_variable_for_one_topic_of_a_list_keeps_the_others(load, monkeypatch):
    monkeypatch.setenv("HEADRACE_TOPICS__CAR_SENSORS__ON_ERROR", "skip")
    topics = load(BASE.replace("car-sensors:", "[car-sensors, trips]")).topics
    assert {name: each.on_error for name, each in topics.items()} == {
        "car-sensors": "skip",
        "trips": "dead-letter",
    }
