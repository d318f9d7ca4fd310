"""What a `where` and two added features cost in ingestion, and how long serving one message takes."""

import time
from dataclasses import replace
from statistics import median

import headrace
from benchmarks.contest import HEADRACE, contender
from benchmarks.measure import alternate, ratio
from benchmarks.report import print_goal, print_results, print_table
from benchmarks.stage import Stage, Topic
from benchmarks.workloads import car_sensor

GOAL = 0.8
"""Of the plain rate, which is a quarter more CPU time."""
CALLS = 2000

PLAIN, WITH_STEPS = "No steps", "A `where` and two `add`s"
ADD = {"power": "battery_voltage * current_draw", "is_hot": "coolant_temp > 90"}
# It keeps all but a few rows, since a row that is dropped is not written, and so would flatter the result.
STEPS = {"where": "speed < 49.9", "features": {"add": ADD}}


def run(stage: Stage, scale: float, rounds: int) -> None:
    workload = car_sensor()
    with stage.topic(workload, int(workload.messages * scale)) as plain:
        topics = {WITH_STEPS: _with_settings(plain, STEPS), PLAIN: plain}
        contenders = {name: contender(HEADRACE, stage, each, check=False) for name, each in topics.items()}
        results = alternate(contenders, rounds)
        latencies = [[name, f"{_call_seconds(each) * 1e6:,.0f} µs"] for name, each in topics.items()]
    print_results("Row steps: car-sensor", results, memory=True)
    print_goal("the rate with steps ÷ the rate without", ratio(results, WITH_STEPS, PLAIN), GOAL)
    print()
    print_table(["`message_decoder`", "Median time for one message"], latencies)


def _with_settings(topic: Topic, settings: dict[str, object]) -> Topic:
    own = topic.config["topics"][topic.name]
    return replace(topic, config=topic.config | {"topics": {topic.name: own | settings}})


def _call_seconds(topic: Topic) -> float:
    decode, seconds = headrace.message_decoder(topic.config, topic.name), []
    for value in topic.values[:CALLS]:
        started = time.perf_counter()
        decode([value])
        seconds.append(time.perf_counter() - started)
    return median(seconds)
