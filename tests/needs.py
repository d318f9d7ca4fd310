"""What a test may lack. Users get a skip with the reason; under .ci/run it is a failure."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache"
SHARED = ROOT.parent / "shared"


def missing(reason):
    if os.environ.get("REQUIRE_ALL_TESTS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name):
    """A program's path, from PATH or from the tools that .ci/run installs."""
    search = os.pathsep.join([str(CACHE / "tools" / "bin"), os.environ["PATH"]])
    return shutil.which(name, path=search) or missing(f"{name} is not installed")


def public_data(relative):
    path = SHARED / "data" / relative
    return path if path.exists() else missing(f"../shared/data/{relative} is not there")
