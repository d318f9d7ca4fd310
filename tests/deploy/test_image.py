"""The parts of the image that need no container engine."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.needs import ROOT

IMAGE = ROOT / "deploy/image"


def test_the_build_reaches_every_kernel_that_can_run_in_the_image():
    result = subprocess.run([sys.executable, IMAGE / "compile_kernels.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def launch(tmp_path):
    """Runs the image's command around a stand-in for the program, which lists the cache that it is given."""
    home = shutil.copytree(IMAGE, tmp_path / "home")
    for name, text in {
        "kernels/compiled": "",
        "bin/headrace": '#!/bin/sh\nls "$NUMBA_CACHE_DIR"; echo "$1"',
    }.items():
        (home / name).parent.mkdir()
        (home / name).write_text(text)
    (home / "bin/headrace").chmod(0o755)
    return lambda temporary: subprocess.run(
        ["sh", home / "headrace.sh", "two words"],
        env=os.environ | {"TMPDIR": str(temporary)},
        capture_output=True,
        text=True,
    )


def test_the_command_finds_the_kernels_at_a_start_and_a_restart(launch, tmp_path):
    assert launch(tmp_path).stdout == launch(tmp_path).stdout == "compiled\ntwo words\n"


def test_the_command_says_what_to_mount_where_it_cannot_write(launch, tmp_path):
    result = launch(tmp_path / "not/there")
    assert (result.returncode, result.stdout) == (1, "")
    assert "mount a tmpfs" in result.stderr
