"""`read_kafka` to the topic's end, in NumPy batches that nothing uses."""

import headrace
from benchmarks.peers.consume_only import BATCH
from benchmarks.peers.job import Job, serve


def ingest(job: Job) -> int:
    batches = headrace.read_kafka(job.config, job.topic, batch_size=BATCH)
    count = sum(len(next(iter(batch.values()))) for batch in batches)
    assert count == job.messages
    return count


if __name__ == "__main__":
    serve(ingest)
