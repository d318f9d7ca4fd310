import shlex
import shutil
import subprocess

from tests.cli.desk import HEADRACE
from tests.docs import examples
from tests.needs import ROOT


def test_from_a_topic_to_a_model(kafka, registry, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "config", tmp_path / "config")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADRACE_KAFKA__BOOTSTRAP_SERVERS", kafka.address)
    monkeypatch.setenv("HEADRACE_SCHEMA_REGISTRY__URL", registry.url)
    monkeypatch.setenv("HEADRACE_HTTP__PORT", "0")
    for line in examples("README.md", "sh")[-1].splitlines():
        command = [HEADRACE, *shlex.split(line, comments=True)[1:]]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    names = {}
    exec(*examples("README.md", "python"), names)
    assert names["accuracy"] > 0.8  # Always saying "not failing" gives 0.7.
