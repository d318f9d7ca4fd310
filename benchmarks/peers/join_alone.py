"""A join without ingestion, on datasets that are written directly, so that a long history is quick to make.

Its topics are empty, so it never waits. It joins the `history`, or else times one more `step` after it.
"""

import json
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.clicks import CLICKS, IMPRESSIONS, PARTITIONS, ROWS_PER_DAY, blocks
from benchmarks.measure import timed
from headrace.config import Config, load_config
from headrace.decode.topic import TopicDecoder
from headrace.joins.join import Join
from headrace.joins.matching import prepare
from headrace.kafka.cluster import Cluster
from headrace.monitor.monitor import Monitor
from headrace.shards.writer.dataset import DatasetWriter
from headrace.sink import PartitionFacts
from headrace.steps.engine import Connection, spilling_connection

STEP_ROWS = ROWS_PER_DAY // 288 // 40 * 40
"""Five minutes' worth, with as many clicks in each partition."""
STEPS = 9

_ENGINE_BYTES = 2**28


def store_rows(config: Config, rows: range) -> None:
    """With a commit for each block, which is about half an hour of impressions."""
    for stream in (IMPRESSIONS, CLICKS):
        settings = config.topic(stream.name)
        decoder = TopicDecoder(stream.name, settings, None)
        with closing(DatasetWriter(config.required_output(), stream.name, settings, "benchmark")) as writer:
            decoder.adopt(writer.pin(decoder.propose(writer.pinned), dict))
            ranges = [
                writer.begin(writer.log(each).recover(PartitionFacts(None, 0))) for each in range(PARTITIONS)
            ]
            for partition, messages in blocks(stream, rows):
                pending, written = ranges[partition], 0
                decoded = decoder.decode(
                    replace(messages, offsets=np.arange(len(messages)) + pending.next_offset)
                )
                while written < len(messages):
                    written = pending.write_rows(decoded, written, len(messages))
                pending.advance(pending.next_offset + len(messages))
                ranges[partition] = pending.roll()
                writer.log(partition).commit(pending)


def _join_all(join: Join, connection: Connection, rows: int) -> int:
    while True:
        join.poll(range(PARTITIONS), is_finishing=False)
        if not sum(join.advance(each, connection, lambda: None) for each in range(PARTITIONS)):
            return rows


def main() -> None:
    config, rows = load_config(sys.argv[1]), int(sys.argv[2])
    folder = config.required_output().spool_dir
    with Cluster(config.kafka) as cluster, spilling_connection(_ENGINE_BYTES, folder) as connection:
        prepare(connection)
        join = Join("ctr", config, cluster, Monitor(config).joins["ctr"], folder, time)
        samples = [timed(partial(_join_all, join, connection, rows))]
        if sys.argv[3] == "step":
            samples.clear()
            for first in range(rows, rows + STEPS * STEP_ROWS, STEP_ROWS):
                store_rows(config, range(first, first + STEP_ROWS))
                samples.append(timed(partial(_join_all, join, connection, STEP_ROWS)))
        join.close()
    print(json.dumps(sorted(samples, key=lambda each: each.cpu_seconds)[len(samples) // 2]))


if __name__ == "__main__":
    main()
