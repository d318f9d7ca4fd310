"""Runs one `headrace` command, and prints what it took."""

import json
import sys

from benchmarks.measure import timed
from headrace.cli import app


def command() -> int:
    assert not app(sys.argv[1:], standalone_mode=False)
    return 1


if __name__ == "__main__":
    print(json.dumps(timed(command)))
