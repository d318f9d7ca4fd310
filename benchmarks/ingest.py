"""Kafka to shards: Headrace, the hand-written loops, and the Kafka client's own limit."""

from benchmarks.chart import chart
from benchmarks.contest import HEADRACE, JVM_LOOP, LIMIT, PYTHON_LOOP, contender
from benchmarks.measure import Result, alternate, ratio
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import Workload, car_sensor, embedding, nested, nullable, versions, ztf
from tests.needs import CACHE

GOALS = {PYTHON_LOOP: 20, JVM_LOOP: 2, LIMIT: 0.5}


def compare(
    stage: Stage, workload: Workload, scale: float, rounds: int, goals: dict[str, float]
) -> dict[str, Result]:
    names = [HEADRACE, PYTHON_LOOP, *([JVM_LOOP] if workload.format == "avro" else []), LIMIT]
    with stage.topic(workload, int(workload.messages * scale)) as topic:
        results = alternate({name: contender(name, stage, topic) for name in names}, rounds)
    size = sum(map(len, topic.values)) // len(topic.values)
    print_results(f"Kafka to shards: {workload.name}, {size:,} B a message", results, memory=True)
    for name, least in goals.items():
        print_goal(f"Headrace ÷ {name}", ratio(results, HEADRACE, name), least)
    return results


def run(stage: Stage, scale: float, rounds: int) -> None:
    results = {}
    for workloads, goals in [((car_sensor, nullable, embedding), GOALS), ((nested, ztf, versions), {})]:
        for workload in workloads:
            results[workload().name] = compare(stage, workload(), scale, rounds, goals)
    (CACHE / "speed.svg").write_text(chart(results))
    print("\nThe chart is in .cache/speed.svg.")
