"""read_kafka against the Kafka client's own limit."""

from benchmarks.contest import LIMIT, READ_KAFKA, contender
from benchmarks.measure import alternate, ratio
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import car_sensor

GOAL = 0.7


def run(stage: Stage, scale: float, rounds: int) -> None:
    workload = car_sensor()
    with stage.topic(workload, int(workload.messages * scale)) as topic:
        contenders = {name: contender(name, stage, topic, check=False) for name in (READ_KAFKA, LIMIT)}
        results = alternate(contenders, rounds)
    print_results(f"Kafka to NumPy: {workload.name}", results, memory=True)
    print_goal(f"{READ_KAFKA} ÷ {LIMIT}", ratio(results, READ_KAFKA, LIMIT), GOAL)
