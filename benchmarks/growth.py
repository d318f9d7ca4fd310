"""How cost and memory grow with partitions, backlog and features."""

from collections.abc import Mapping
from contextlib import ExitStack

from benchmarks.contest import HEADRACE, contender
from benchmarks.measure import Result, alternate, ratio
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import Workload, car_sensor, nullable

WITHIN_A_FIFTH, WITHIN_A_QUARTER = 1 / 1.2, 1 / 1.25
MEMORY_GOAL_BYTES = 500 * 2**20

Case = tuple[Workload, int, int]
"""(workload, messages, partitions)"""


def _compare(
    stage: Stage, title: str, cases: Mapping[str, Case], scale: float, rounds: int
) -> dict[str, Result]:
    with ExitStack() as topics:
        contenders = {
            name: contender(
                HEADRACE, stage, topics.enter_context(stage.topic(work, int(count * scale), parts))
            )
            for name, (work, count, parts) in cases.items()
        }
        results = alternate(contenders, rounds)
    print_results(title, results, memory=True)
    return results


def run(stage: Stage, scale: float, rounds: int) -> None:
    cars = car_sensor()
    many, one = "64 partitions", "1 partition"
    results = _compare(
        stage, "Partitions", {many: (cars, 4_000_000, 64), one: (cars, 4_000_000, 1)}, scale, rounds
    )
    print_goal(f"{many} ÷ {one}", ratio(results, many, one), WITHIN_A_FIFTH)

    long, short = "10M records", "1M records"
    cases = {long: (cars, 10_000_000, 64), short: (cars, 1_000_000, 64)}
    results = _compare(stage, "Backlog, on 64 partitions", cases, scale, rounds)
    print_goal(f"{long} ÷ {short}", ratio(results, long, short), WITHIN_A_QUARTER)
    print_goal("500 MiB ÷ peak memory", MEMORY_GOAL_BYTES / results[long].peak_bytes, 1)

    widths = {"2,000 features": nullable(2000), "20 features": nullable()}
    results = _compare(
        stage, "Features", {key: (each, each.messages, 4) for key, each in widths.items()}, scale, rounds
    )
    wide_bytes, narrow_bytes = (sum(map(len, each.bodies)) / len(each.bodies) for each in widths.values())
    print_goal(
        "bytes per CPU-second, 2,000 ÷ 20 features", ratio(results, *widths) * wide_bytes / narrow_bytes, 1
    )
