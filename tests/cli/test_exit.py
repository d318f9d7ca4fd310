"""The service waits only so long for a join or a client at shutdown, so their threads can outlive it."""

import json
import subprocess
import sys

import pytest

LEAVES_A_JOB_RUNNING = """
import threading
import duckdb
from headrace.cli import main
from headrace.executors import SerialExecutor
from headrace.ingest.service import Service

def query_for_ever(started):
    connection = duckdb.connect()
    while True:
        connection.execute("SELECT sum(range) FROM range(100000)").fetchall()
        started.set()

def run(*_):
    started = threading.Event()
    SerialExecutor("joins").submit(lambda: query_for_ever(started))
    started.wait()
    print("done")
    return False

Service.run = run
main()
"""


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--until-end"], 1)])
def test_a_job_that_is_left_running_does_not_change_the_exit_code(tmp_path, flags, code):
    config = {"kafka": {"bootstrap.servers": "localhost:1"}, "topics": {"a": {"format": "example"}}}
    (tmp_path / "a.yaml").write_text(json.dumps(config | {"output": {"path": "."}}))
    command = [sys.executable, "-c", LEAVES_A_JOB_RUNNING, "run", tmp_path / "a.yaml", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, "done\n"), done.stderr
    assert ("stopped before the end" in done.stderr) == bool(code)
