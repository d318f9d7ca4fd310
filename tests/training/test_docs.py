import inspect
import io
import re
import subprocess
import sys
from functools import partial
from itertools import islice

import pytest
import yaml

import headrace
from headrace.config import load_config
from headrace.demo import telemetry
from headrace.demo.broker import EmbeddedBroker
from tests.cli import desk as commands
from tests.docs import examples
from tests.needs import ROOT
from tests.training.trips import Trips, record

NOT_MADE_BY_USERS = {"Batches", "CompiledSchema", "HeadraceError", "Position"}
JANUARY_31_MS = 1_769_860_800_000  # 2026-01-31T12:00:00Z

WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import headrace
assert not {"numba", "numpy", "confluent_kafka"} & set(sys.modules)
for name in headrace.__all__:
    try:
        getattr(headrace, name)
    except ImportError as error:
        assert "`tensorflow` extra" in str(error)
        print(name)
"""


@pytest.fixture
def project(broker, tmp_path, monkeypatch):
    """The folder that the examples run in."""
    cars = Trips(broker, "car-sensors", tmp_path)
    cars.settings["splits"] = {"by": "car", "fractions": {"train": 0.7, "eval": 0.3}}
    cars.send(range(600)).ingest(path=str(tmp_path / "dataset"))
    (tmp_path / "headrace.yaml").write_text(yaml.safe_dump(cars.config))
    monkeypatch.chdir(tmp_path)
    return cars


def run_examples(page, names, without=None):
    """They must print just what the page's `output` blocks show. Keras's progress bars are left out."""
    printed = io.StringIO()
    names["print"] = partial(print, file=printed)
    for example in examples(page, "python"):
        if without is None or without not in example:
            exec(example, names)
    assert printed.getvalue() == "".join(examples(page, "output")), page


def test_the_examples_run(project):
    names = {}
    for page in ("docs/stored-format.md", "docs/from-tensorflow-io.md", "docs/training.md"):
        run_examples(page, names)
    assert names["optimizer"].iterations == 9
    assert sum(len(labels) for _, labels in names["unseen"]) == 540 - 10 * 32
    run_examples("docs/batches.md", {})
    run_examples("docs/encoding.md", {})


def test_the_querying_page(project):
    (settings,) = map(yaml.safe_load, examples("docs/querying.md", "yaml"))
    project.ingest(**settings["output"])
    (project.folder / "rides").mkdir()
    rides = Trips(project.broker, "rides", project.folder / "rides", partitions=1)
    first = record("Ride", id="long", note="string")
    second = first | {"fields": [*first["fields"], {"name": "seats", "type": "int", "default": 4}]}
    for id, (schema, excluded) in enumerate([(first, []), (second, ["note"])]):
        rides.use_schema(schema, framing="container", evolve=True, features={"exclude": excluded})
        rides.send_values([rides.container([{"id": id, "note": "late", "seats": 7}])])
        rides.ingest(**settings["output"])
    run_examples("docs/querying.md", {})


@pytest.mark.parametrize("page", ["docs/avro.md", "docs/features.md", "docs/chunked.md"])
def test_the_examples_that_need_no_kafka_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, {}, without="producer")


def test_the_avro_page_starts_with_a_valid_config():
    (config,) = examples("docs/avro.md", "yaml")
    topic = load_config(yaml.safe_load(config)).topic("car-sensors")
    assert (topic.format, topic.framing) == ("avro", "confluent")


def test_the_demos_messages_give_the_output_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    documented = yaml.safe_load(examples("docs/datasets.md", "yaml")[0])["topics"]["vehicles"]
    bodies = [body for _, body in islice(telemetry.messages(), telemetry.MESSAGES)]
    with EmbeddedBroker() as broker:
        desk = commands.Desk(tmp_path, broker, "vehicles", partitions=telemetry.PARTITIONS)
        desk.use_schema(telemetry.SCHEMA, features={"overrides": {"tyre_kpa": {"shape": [4]}}}, **documented)
        desk.settings["output"] = {"path": "dataset"}
        desk.send(bodies, timestamp=[JANUARY_31_MS] * len(bodies))
        desk.ingest()

    for page in ("docs/datasets.md", "docs/records.md"):
        run_examples(page, {})
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "105"}.items():
        monkeypatch.setenv(name, value)  # The page shows the report as it is in a terminal.
    plain = re.sub(r"\x1b\[[\d;]*m", "", commands.headrace("inspect", "dataset/vehicles").out)
    report = [line.split() for line in plain.splitlines()]
    for line in examples("docs/datasets.md", "text")[0].splitlines():
        if line and not line.startswith("time "):  # The readings carry the clock's time.
            assert line.split() in report


def public_callables():
    for name in set(headrace.__all__) - {"chunked"}:
        public = getattr(headrace, name)
        if name not in NOT_MADE_BY_USERS:
            yield name, public
        if inspect.isclass(public):
            own = [each for each in public.__mro__ if each.__module__.startswith("headrace")]
            members = {member for each in own for member in vars(each) if not member.startswith(("_", "on_"))}
            yield from ((f"{name}.{member}", getattr(public, member)) for member in members)
    yield from ((f"chunked.{name}", getattr(headrace.chunked, name)) for name in headrace.chunked.__all__)


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_the_reference_has_every_public_signature_and_no_other():
    documented = re.sub(r"\n +", " ", "".join(examples("docs/api.md", "text"))).splitlines()
    assert sorted(documented) == sorted(name + bare_signature(each) for name, each in public_callables())


def test_the_reference_explains_every_argument_of_the_datasets():
    first_cells = "".join(re.findall(r"^\| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    for function in (
        headrace.read_kafka,
        headrace.read_shards,
        headrace.kafka_dataset,
        headrace.shard_dataset,
    ):
        assert set(inspect.signature(function).parameters) <= set(re.findall(r"`(\w+)`", first_cells))


def test_only_the_intended_names_are_public():
    intended = {
        "read_kafka",
        "read_shards",
        "kafka_dataset",
        "shard_dataset",
        "feature_spec",
        "snapshot",
        "statistics",
        "vocabulary",
        "message_decoder",
    }
    intended |= {
        "decode_avro",
        "decode_avro_init",
        "RecordInput",
        "RecordReader",
        "ResumeCallback",
        "chunked",
    }
    assert set(dir(headrace)) == set(headrace.__all__) == intended | NOT_MADE_BY_USERS


def test_importing_is_light_and_only_some_names_need_tensorflow():
    needing = subprocess.check_output([sys.executable, "-c", WITHOUT_TENSORFLOW], text=True).split()
    assert set(needing) == {"kafka_dataset", "shard_dataset", "feature_spec", "ResumeCallback", "decode_avro"}
