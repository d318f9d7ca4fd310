"""`headrace init`, and then the command that it prints."""

import errno
import json
import shlex
from pathlib import Path

import pytest
import yaml

from headrace import chunked, read_shards
from headrace.config import load_config
from headrace.ingest.service import Service
from headrace.kafka.cluster import Cluster
from headrace.kafka.sender import Sender
from tests.cli.desk import Desk, headrace
from tests.decode.framed import ROWS, Framer

ORDERS = [json.dumps({"id": each, "note": "[bold]\x1b[2J"}).encode() for each in range(12)]


@pytest.fixture(autouse=True)
def _work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADRACE_HTTP__PORT", "0")
    monkeypatch.setenv("HEADRACE_KAFKA__FETCH_WAIT_MAX_MS", "10")
    monkeypatch.setenv("HEADRACE_KAFKA__GROUP_PROTOCOL", "consumer")


def fill(broker, topic, values, **options):
    Desk(Path(), broker, topic).send(values, **options)


def init(broker, *arguments):
    return headrace("init", "--broker", broker.address, *arguments)


def run_next(outcome):
    program, command, config, flag = shlex.split(outcome.lines[-1])
    assert (outcome.code, program, command, flag) == (0, "headrace", "run", "--until-end")
    assert Service(load_config(config), until_end=True).run()


def column(dataset, name="id"):
    return [each for batch in read_shards(dataset) for each in batch[name].tolist()]


def files():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def test_from_bare_topics_to_datasets(broker, registry):
    fill(broker, "shop.orders", [b"junk", *ORDERS], key=[b"k"] * 13)
    fill(broker, "shop.later", [])
    fill(broker, "null", [Framer(registry).frame("confluent", row)[0] for row in ROWS])
    broker.create_topic("large")
    with Sender(broker.properties, "large") as sender:
        chunked.produce(sender.producer, "large", b'{"id": 5, "text": "%b"}' % (b"a" * 3000), max_size=1000)
    Path("my configs").mkdir()

    outcome = init(
        broker, "shop.*", "null", "large", "--registry", registry.url, "--output", "my configs/a.yaml"
    )
    assert list(load_config("my configs/a.yaml").topics) == ["shop.*", "shop.orders", "null", "large"]
    assert r"note bytes [] yes [bold]\x1b[2J" in outcome.lines and "\x1b" not in outcome.out
    assert "splits: {by: id," in outcome.line("hint shop.orders: To hold out")
    run_next(outcome)
    assert column("my configs/dataset/shop.orders") == list(range(12))
    assert column("my configs/dataset/shop.orders", "kafka-key") == [b"k"] * 12
    assert (column("my configs/dataset/null"), column("my configs/dataset/large")) == ([7, -1], [5])


def test_every_partition_is_sampled_and_events_need_no_before(broker):
    rows = [{"id": each, "kg": 2.5 if each == 7 else 2} for each in range(8)]
    values = [json.dumps({"after": row, "op": "c"}).encode() for row in rows]
    Desk(Path(), broker, "parcels", partitions=8).send(values)
    run_next(init(broker, "parcels"))
    assert column("dataset/parcels", "kg") == [2] * 7 + [2.5]


@pytest.mark.parametrize("where", ["variable", "variable's URL", "flag"])
def test_no_secret_is_written_or_shown(broker, registry, monkeypatch, where):
    fill(broker, "trips", [Framer(registry).frame("confluent", row)[0] for row in ROWS])
    registry.require_basic("ada", "hunter2")
    with_secret = registry.url.replace("//", "//ada:hunter2@")
    monkeypatch.setenv("HEADRACE_KAFKA__SASL_PASSWORD", "hunter2")
    if where == "variable":
        monkeypatch.setenv("HEADRACE_SCHEMA_REGISTRY__BASIC_AUTH_USER_INFO", "ada:hunter2")
    elif where != "flag":
        monkeypatch.setenv("HEADRACE_SCHEMA_REGISTRY__URL", with_secret)
    flags = {"variable": ["--registry", registry.url], "flag": ["--registry", with_secret]}
    outcome = init(broker, "trips", *flags.get(where, []))
    assert outcome.code == 0 and "hunter2" not in outcome.out + outcome.err + str(files())
    assert "HEADRACE_KAFKA__SASL_PASSWORD" in files()["headrace.yaml"]
    if where == "flag":
        monkeypatch.setenv(outcome.line("export ").split()[1].partition("=")[0], "ada:hunter2")
    assert headrace("check", "headrace.yaml").code == 0


def test_it_overwrites_nothing(broker):
    fill(broker, "orders", ORDERS)
    Path("orders.schema.json").write_text("mine")
    assert init(broker, "orders").code == 0
    written = files()
    assert written["orders.schema.json"] == "mine" and "orders+1.schema.json" in written["headrace.yaml"]
    outcome = init(broker, "orders")
    assert outcome.code == 2 and "headrace.yaml exists" in outcome.err and files() == written


def test_a_failed_write_leaves_no_file(broker, monkeypatch):
    fill(broker, "t" * 249, ORDERS)
    path_open = Path.open

    def open_on_a_full_disk(path, *arguments, **options):
        if path.name == "headrace.yaml":
            raise OSError(errno.ENOSPC, "No space left on device")
        return path_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    outcome = init(broker, "t" * 249)
    assert outcome.code == 1 and "cannot write headrace.yaml: No space" in outcome.err and not files()


def test_what_is_undecided_is_a_failure_with_a_config_to_finish(broker):
    fill(broker, "shop.orders", ORDERS)
    fill(broker, "shop.raw", [b"\x0e\x02\x06ada\x00"])
    outcome = init(broker, "shop.*")
    assert (outcome.code, outcome.lines[-1]) == (1, "headrace check headrace.yaml")
    assert "`schema: writer.avsc`" in outcome.line("failed shop.raw:")
    assert list(yaml.safe_load(files()["headrace.yaml"])["topics"]) == ["shop.orders", "shop.raw"]
    assert "topics.shop.raw: framing none needs `schema`" in headrace("check", "headrace.yaml").err


def test_a_missing_topic_is_not_created(kafka, topic):
    kafka.create_topic(topic)
    outcome = init(kafka, topic, f"{topic}s")
    assert outcome.code == 1 and f"did you mean {topic!r}?" in outcome.err and not files()
    with Cluster(kafka.properties) as cluster:
        assert f"{topic}s" not in cluster.topic_names()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["../a\nb"], 2, r"'../a\nb' is not a Kafka topic name"),
        (["order*"], 1, "'order*' matches no topic"),
        (["a", "--output", "no/a.yaml"], 2, "there is no folder no"),
        (["a", "--registry", "ada:hunter2@nowhere"], 2, "it must start with http://"),
        (["a", "--broker", "ada:hunter2@nowhere"], 2, "--broker takes host:port"),
    ],
)
def test_mistakes(broker, arguments, code, message):
    outcome = init(broker, *arguments)
    assert outcome.code == code and message in outcome.err and "hunter2" not in outcome.err and not files()
