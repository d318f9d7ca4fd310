"""Kafka to shards: Headrace, the hand-written loops, and the Kafka client's own limit."""

from benchmarks.chart import chart
from benchmarks.contest import HEADRACE, JVM_LOOP, LIMIT, PYTHON_LOOP, contender
from benchmarks.measure import Result, alternate, ratio
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import Workload, car_sensor, embedding, lz4, nested, nullable, versions, ztf
from tests.needs import CACHE

SMALL_MESSAGES = {PYTHON_LOOP: 22, JVM_LOOP: 2, LIMIT: 0.5}
LARGE_MESSAGES = {JVM_LOOP: 2, LIMIT: 0.5}
SMALL_MESSAGES_PEAK_BYTES = 250 * 2**20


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
    for workload, goals in [
        (car_sensor(), SMALL_MESSAGES | {LIMIT: 0.6}),
        (lz4(car_sensor()), SMALL_MESSAGES),
        (nullable(), SMALL_MESSAGES),
        (nested(), SMALL_MESSAGES),
        (versions(), SMALL_MESSAGES),
        (embedding(), LARGE_MESSAGES),
        (ztf(), LARGE_MESSAGES),
    ]:
        results[workload.name] = compare(stage, workload, scale, rounds, goals)
        if goals is not LARGE_MESSAGES:
            peak_bytes = results[workload.name][HEADRACE].peak_bytes
            print_goal("250 MiB ÷ peak memory", SMALL_MESSAGES_PEAK_BYTES / peak_bytes, 1)
    (CACHE / "speed.svg").write_text(chart(results))
    print("\nThe chart is in .cache/speed.svg.")
