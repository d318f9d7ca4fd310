"""Kafka to shards: Parquet against TFRecord."""

from benchmarks.contest import HEADRACE, PARQUET, contender
from benchmarks.measure import alternate, ratio
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import car_sensor, nullable

GOAL = 1


def run(stage: Stage, scale: float, rounds: int) -> None:
    for workload in (car_sensor(), nullable()):
        with stage.topic(workload, int(workload.messages * scale)) as topic:
            results = alternate({name: contender(name, stage, topic) for name in (PARQUET, HEADRACE)}, rounds)
        print_results(f"Kafka to Parquet shards: {workload.name}", results, memory=True)
        print_goal("Parquet ÷ TFRecord", ratio(results, PARQUET, HEADRACE), GOAL)
