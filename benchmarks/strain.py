"""Topics that are hard on the service: all dead letters, highly compressed, or wide and many at start-up."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise

from benchmarks.contest import HEADRACE, LIMIT, contender
from benchmarks.measure import alternate, ratio
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import avro_workload, car_sensor, record

MEMORY_GOAL_BYTES = 700 * 2**20
IN_PROPORTION = 1 / 1.25


def run(stage: Stage, scale: float, rounds: int) -> None:
    _dead_letters(stage, scale, rounds)
    _compressed_backlog(stage, scale, rounds)
    _start_up(stage, "partitions", {count: (1, count) for count in (100, 1000)}, rounds)
    _start_up(stage, "topics", {count: (count, 1) for count in (20, 200)}, rounds)


def _dead_letters(stage: Stage, scale: float, rounds: int) -> None:
    cars = car_sensor()
    cut_short = replace(
        cars, name="cut-short", bodies=[cars.bodies[0], *(each[:-1] for each in cars.bodies[1:])]
    )
    with stage.topic(cut_short, int(1_000_000 * scale), partitions=1) as topic:
        results = alternate(
            {name: contender(name, stage, topic, check=False) for name in (HEADRACE, LIMIT)}, rounds
        )
    print_results("Dead letters", results)


def _compressed_backlog(stage: Stage, scale: float, rounds: int) -> None:
    pages = avro_workload("pages", [record("Page", text="string")], [{"text": "x" * 100_000}], 20_000)
    with stage.topic(replace(pages, compression="zstd"), int(pages.messages * scale), partitions=1) as topic:
        results = alternate(
            {name: contender(name, stage, topic, check=False) for name in (HEADRACE, LIMIT)}, rounds
        )
    print_results("A zstd backlog of 100 kB messages", results, memory=True)
    print_goal("700 MiB ÷ peak memory", MEMORY_GOAL_BYTES / results[HEADRACE].peak_bytes, 1)


def _start_up(stage: Stage, unit: str, shapes: dict[int, tuple[int, int]], rounds: int) -> None:
    """Each partition holds one message, so records per CPU-second are partitions started and committed."""
    contenders, cars = {}, car_sensor()
    with ExitStack() as cleanup:
        for count, (topics, partitions) in shapes.items():
            made = [
                cleanup.enter_context(stage.topic(replace(cars, name=f"{count}-{n}"), partitions, partitions))
                for n in range(topics)
            ]
            config = made[0].config | {"topics": [each.name for each in made]}
            contenders[f"{count} {unit}"] = contender(
                HEADRACE, stage, replace(made[0], config=config, messages=count), check=False
            )
        results = alternate(contenders, rounds)
    print_results(f"Start-up, by {unit}", results, memory=True)
    for few, many in pairwise(results):
        print_goal(f"{many} ÷ {few}", ratio(results, many, few), IN_PROPORTION)
