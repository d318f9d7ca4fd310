"""`headrace run` as a process: exit codes, signals, logs and the terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

from tests.ingest.replica import HEADRACE, Replica
from tests.ingest.rig import BAD, events


def headrace(*arguments):
    return subprocess.run([HEADRACE, *arguments], capture_output=True, text=True, timeout=200)


def test_the_command_line_loads_nothing_heavy():
    script = "import sys, headrace.cli; print({'numpy', 'confluent_kafka', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    assert headrace("--version").stdout.startswith("headrace 0.")


def test_mistakes_exit_with_2_and_stay_text(tmp_path):
    assert headrace("run").returncode == 2
    result = headrace("run", tmp_path / "\x1b[31m.yaml")
    assert result.returncode == 2
    assert result.stderr == f"error: cannot read {tmp_path}/\\x1b[31m.yaml: No such file or directory\n"


def test_a_stop_exits_with_1_and_json_logs_stay_json(rig):
    rig.broker.create_topic(rig.topic)
    rig.settings["log"] = {"format": "json"}
    rig.topic_settings["on_error"] = "stop"
    rig.send([*events([0]), BAD])
    result = headrace("run", rig.write_config())
    assert result.returncode == 1
    last = [json.loads(line) for line in result.stderr.splitlines()][-1]
    assert last["level"] == "error"
    assert "offset 1: truncated" in last["message"]


def test_a_bounded_run_on_a_terminal_shows_progress(rig):
    rig.broker.create_topic(rig.topic)
    rig.send(events(range(1234)))
    screen, terminal = pty.openpty()
    command = [HEADRACE, "run", rig.write_config(), "--until-end"]
    shown = b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        with suppress(OSError):  # How Linux says that the other side has closed.
            while piece := os.read(screen, 4096):
                shown += piece
    os.close(screen)
    assert process.returncode == 0
    assert b"100%" in shown
    assert b"1,234 offsets" in shown


def test_sigterm_commits_and_leaves_with_the_broker_gone(rig):
    rig.broker.create_topic(rig.topic)
    rig.kafka["session.timeout.ms"] = 280_000  # A plain close would wait it out, and the test would not.
    rig.send(events(range(10)))
    with Replica(rig.write_config()) as replica:
        replica.wait_for_metric("uncommitted_records", 10)
        rig.broker.stop()
        assert replica.terminate() == 0, replica.log
    assert rig.ids() == list(range(10))
