"""The share of a real run's CPU time that goes to feature statistics.

It is timed inside the run, since it is smaller than the difference between any two runs.
"""

import time
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.measure import timed
from benchmarks.report import print_goal, print_table
from benchmarks.stage import Stage, Topic
from benchmarks.workloads import car_sensor, embedding, nested, nullable
from headrace.config import load_config
from headrace.features.statistics.accumulator import Accumulator
from headrace.ingest.service import Service


def run(stage: Stage, scale: float, rounds: int) -> None:
    shares = {}
    for workload in (car_sensor(), nullable(), embedding(), nested(), nullable(400)):
        with stage.topic(workload, int(workload.messages * scale)) as topic:
            _warm_up, *measured = (_share(stage, topic) for _ in range(rounds + 1))
        shares[workload.name] = median(measured)
    print("\n### Statistics\n")
    print_table(["", "Share of CPU time"], ([name, f"{share:.1%}"] for name, share in shares.items()))
    print_goal("the least share that is left for ingestion", 1 - max(shares.values()), 0.9)


def _share(stage: Stage, topic: Topic) -> float:
    spent_seconds = []

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments)
            spent_seconds.append(time.thread_time() - started)
            return result

        return call

    with (
        TemporaryDirectory(dir=stage.folder) as output,
        patch.multiple(Accumulator, add=watched(Accumulator.add), result=watched(Accumulator.result)),
    ):
        config = load_config(topic.config | {"output": {"path": output}, "http": {"port": 0}})
        sample = timed(Service(config, until_end=True).run)
    return sum(spent_seconds) / sample.cpu_seconds
