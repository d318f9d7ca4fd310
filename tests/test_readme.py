import shutil

from tests.docs import examples
from tests.needs import ROOT
from tests.transcripts import run, work_in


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
