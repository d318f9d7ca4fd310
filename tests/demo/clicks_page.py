"""Follows the second tutorial, with whichever framework this environment has."""

import re
import subprocess
import sys

from tests.docs import examples
from tests.needs import ROOT
from tests.transcripts import matches, replay

PAGE = "docs/tutorial-clicks.md"
PROJECT = ROOT / "service/headrace/demo/clicks/project"


def is_excerpt(example):
    """Of train.py, at any indentation."""
    shown, program = (
        re.sub(r"^ +", "", each, flags=re.MULTILINE) for each in (example, (PROJECT / "train.py").read_text())
    )
    return matches(f"...\n{shown}...\n", program)


def run_commands(folder, monkeypatch, framework):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HEADRACE_OUTPUT__PATH", str(folder / "production"))  # The demo must not heed it.
    demo, _ = replay(PAGE)
    monkeypatch.delenv("HEADRACE_OUTPUT__PATH")
    assert f"`python train.py {framework}`" in demo and not (folder / "production").exists()
    rate, expected, travel, garden = map(float, re.findall(r"([\d.]+)%", demo))
    loss, base_loss = map(float, re.findall(r"0\.\d{3}", demo))
    assert loss < 0.92 * base_loss and travel > 3 * garden
    assert abs(expected - rate) < 2  # Without the weights it would expect 24%.


def run_python(folder):
    own = [each for each in examples(PAGE, "python") if not is_excerpt(each)]
    printed = subprocess.check_output([sys.executable, "-c", "\n".join(own)], cwd=folder, text=True)
    assert printed == "".join(examples(PAGE, "output"))
