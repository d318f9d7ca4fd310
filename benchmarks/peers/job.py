"""What a contender is told to do, and how it answers."""

import gc
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import timed

ALLOCATIONS_PER_COLLECTION = 200_000
"""The service's own setting. Importing it would add Headrace to every peer's memory."""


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
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    warm_up, measured = (Job(**each) for each in json.loads(Path(sys.argv[1]).read_text()))
    # A second service in one process takes fresh memory beside the first one's, which no user's does.
    peak_bytes = timed(lambda: work(warm_up)).peak_bytes
    print(json.dumps(timed(lambda: work(measured))._replace(peak_bytes=peak_bytes)))
