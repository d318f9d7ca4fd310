"""Runs a page's `console` examples, and compares what they print with what the page shows."""

import re
import shlex
import subprocess
import sys

from tests.cli.desk import HEADRACE, without_notice
from tests.docs import examples

PROGRAMS = {"headrace": HEADRACE, "python": sys.executable}
# The Kafka client says this while a new broker loads its coordinator.
BROKER_WARMING_UP = "Failed to acquire idempotence PID"


def work_in(folder, broker, registry, monkeypatch):
    """Make a page's config, which names localhost, use these servers."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HEADRACE_KAFKA__BOOTSTRAP_SERVERS", broker.address)
    monkeypatch.setenv("HEADRACE_SCHEMA_REGISTRY__URL", registry.url)
    monkeypatch.setenv("HEADRACE_HTTP__PORT", "0")


def replay(page):
    """Run each command in order, and return what each printed."""
    outputs = []
    for step in re.split(r"^\$ ", "".join(examples(page, "console")), flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        outputs.append(run(command))
        assert matches(shown, outputs[-1]), f"$ {command}\n{outputs[-1]}"
    return outputs


def run(command):
    program, *arguments = shlex.split(command, comments=True)
    done = subprocess.run(
        [PROGRAMS[program], *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    lines = without_notice(done.stdout).splitlines()
    return "".join(f"{line.rstrip()}\n" for line in lines if BROKER_WARMING_UP not in line)


def matches(shown, printed):
    """A line of `...` stands for any lines, and `...` within a line for any text on it."""
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in shown.splitlines()
    )
    return re.fullmatch(pattern, printed) is not None
