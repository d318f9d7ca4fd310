"""What a process says while it compiles kernels. `verify` needs only one small kernel, so it is quick."""

import io
import json
import logging
import os
import subprocess

import pytest
from rich.console import Console

from headrace.cli.notice import announcing_compiles
from headrace.kernels import compiler
from headrace.kernels.jit import kernel
from tests.cli.desk import HEADRACE, NOTICE, headrace
from tests.shards.writing import TOPIC, decoded, pinned_writer, write


@pytest.fixture
def announces(monkeypatch):
    """As in a process that has compiled nothing yet."""
    monkeypatch.setattr(logging.getLogger(compiler.__name__), "disabled", False)
    compiler._announce.cache_clear()


@pytest.fixture
def compile_kernel(announces, monkeypatch, tmp_path_factory):
    def compile_anew():
        monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        assert kernel(lambda: 1)() == 1

    return compile_anew


def test_a_command_says_that_it_compiles_only_when_it_does(tmp_path):
    write(pinned_writer(tmp_path), decoded(range(3)))
    command = [HEADRACE, "verify", tmp_path / TOPIC]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    first, later = (subprocess.run(command, env=environment, capture_output=True, text=True) for _ in "12")
    assert (first.returncode, first.stderr, later.stderr) == (0, f"{NOTICE}\n", "")
    assert first.stdout == later.stdout


def test_json_output_stays_json(tmp_path, compile_kernel, monkeypatch):
    monkeypatch.setattr("headrace.shards.dataset.Dataset", lambda _: None)
    monkeypatch.setattr("headrace.cli.inspect_report.build_report", lambda _: [compile_kernel()])
    assert headrace("inspect", tmp_path, "--json") == (0, "[\n  null\n]\n", f"{NOTICE}\n")


def test_the_service_says_it_in_the_format_of_its_log(tmp_path, compile_kernel, monkeypatch):
    config = {"kafka": {"bootstrap.servers": "localhost:1"}, "topics": {"a": {"format": "example"}}}
    (tmp_path / "a.yaml").write_text(
        json.dumps(config | {"output": {"path": "."}, "log": {"format": "json"}})
    )
    monkeypatch.setattr("headrace.ingest.service.Service.run", lambda *_: compile_kernel())
    monkeypatch.setattr("headrace.cli.commands._stop_on_signals", lambda _: None)
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    monkeypatch.setattr(logging.root, "handlers", [])
    outcome = headrace("run", tmp_path / "a.yaml")
    assert (outcome.out, json.loads(outcome.err)["message"]) == ("", NOTICE)


def test_a_library_user_gets_one_log_record_and_no_output(compile_kernel, caplog, capfd):
    caplog.set_level(logging.INFO, "headrace")
    compile_kernel()
    compile_kernel()
    assert caplog.record_tuples == [(compiler.__name__, logging.INFO, NOTICE)]
    assert capfd.readouterr() == ("", "")


def test_a_spinner_is_given_the_line_to_print_above_itself(compile_kernel):
    terminal = io.StringIO()
    console = Console(file=terminal, force_terminal=True, force_interactive=True, width=100)
    with announcing_compiles(), console.status("Sampling"):
        compile_kernel()
    assert f"{NOTICE}\n" in terminal.getvalue()
