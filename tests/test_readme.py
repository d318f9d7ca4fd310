import shutil

from headrace import read_shards
from tests.cli.desk import Desk
from tests.docs import examples
from tests.needs import ROOT
from tests.transcripts import run, work_in


def test_from_a_bare_topic_to_a_dataset(broker, registry, tmp_path, monkeypatch):
    Desk(tmp_path, broker, "orders").send([b'{"id": 1, "total": 2.5}', b'{"id": 2, "total": 4}'])
    work_in(tmp_path, broker, registry, monkeypatch)
    monkeypatch.delenv("HEADRACE_SCHEMA_REGISTRY__URL")
    for command in examples("README.md", "sh")[-2].splitlines():
        run(command)
    assert [batch["total"].tolist() for batch in read_shards("dataset/orders")] == [[2.5, 4.0]]


def test_from_a_topic_to_batches(kafka, registry, tmp_path, monkeypatch):
    """The tutorial's test trains a model on such batches."""
    shutil.copytree(ROOT / "config", tmp_path / "config")
    work_in(tmp_path, kafka, registry, monkeypatch)
    for command in examples("README.md", "sh")[-1].splitlines():
        run(command)

    names = {}
    exec("".join(examples("README.md", "python")), names)
    assert names["shards"].element_spec == names["live"].element_spec
    assert sum(len(labels) for name in ("shards", "live") for _, labels in names[name]) == 19_995
    assert len(names["batches"]) == len(names["shards"])
