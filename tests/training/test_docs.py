import inspect
import re
import subprocess
import sys

import pytest
import yaml

import headrace
from tests.docs import examples
from tests.needs import ROOT
from tests.training.trips import Trips

NOT_MADE_BY_USERS = {"CompiledSchema", "HeadraceError", "Position"}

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


def test_the_examples_run(project):
    names = {}
    for page in ("docs/from-tensorflow-io.md", "docs/training.md"):
        for example in examples(page, "python"):
            exec(example, names)
    assert names["optimizer"].iterations == 9
    assert sum(len(labels) for _, labels in names["unseen"]) == 540 - 10 * 32
    assert (len(names["again"]), len(names["new"]), len(names["january"])) == (3, 0, 3)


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
    for function in (headrace.kafka_dataset, headrace.shard_dataset):
        assert set(inspect.signature(function).parameters) <= set(re.findall(r"`(\w+)`", first_cells))


def test_only_the_intended_names_are_public():
    intended = {"kafka_dataset", "shard_dataset", "feature_spec", "snapshot", "statistics"}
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
