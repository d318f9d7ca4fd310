"""What a contender is told to do, and how it answers."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import timed


class Job(NamedTuple):
    config: dict[str, Any]
    topic: str
    schemas: dict[str, str]
    """By registry id. The last is the reader's."""
    format: str
    framing: str
    messages: int
    """A slow contender stops after so many."""
    output: str


def serve(work: Callable[[Job], int]) -> None:
    warm_up, measured = (Job(**each) for each in json.loads(Path(sys.argv[1]).read_text()))
    work(warm_up)
    print(json.dumps(timed(lambda: work(measured))))
