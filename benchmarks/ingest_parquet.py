"""Kafka to Parquet: Headrace, the columnar loop, and Headrace's own TFRecord."""

from benchmarks.contest import COLUMNAR_LOOP, HEADRACE, PARQUET, contender
from benchmarks.measure import alternate, ratio
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import car_sensor, lz4, nullable

GOALS = {COLUMNAR_LOOP: 1.2, HEADRACE: 1}


def run(stage: Stage, scale: float, rounds: int) -> None:
    for workload in (car_sensor(), nullable(), lz4(car_sensor())):
        with stage.topic(workload, int(workload.messages * scale)) as topic:
            results = alternate({name: contender(name, stage, topic) for name in (PARQUET, *GOALS)}, rounds)
        print_results(f"Kafka to Parquet shards: {workload.name}", results, memory=True)
        for name, least in GOALS.items():
            print_goal(f"{PARQUET} ÷ {name}", ratio(results, PARQUET, name), least)
