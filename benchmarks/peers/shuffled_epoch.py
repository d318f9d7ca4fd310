"""One shuffled epoch of `read_shards`, in a process of its own so that its peak memory can be measured."""

import json
import sys

import headrace
from benchmarks.measure import timed


def read_epoch() -> int:
    batches = headrace.read_shards(sys.argv[1], shuffle=True, batch_size=1024)
    return sum(len(next(iter(batch.values()))) for batch in batches)


if __name__ == "__main__":
    print(json.dumps(timed(read_epoch)))
