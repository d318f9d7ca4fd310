"""Times contenders in turn, so that a slow minute of the machine's falls on all of them."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple


class Sample(NamedTuple):
    records: int
    seconds: float
    cpu_seconds: float
    """User and system time of all the process's threads."""
    peak_bytes: int


class Figure(NamedTuple):
    median: float
    spread: float
    """The range of the rounds, as a share of their median."""


class Result(NamedTuple):
    per_second: Figure
    per_cpu_second: Figure
    peak_bytes: int


def timed(work: Callable[[], int]) -> Sample:
    """Run `work` in this process. It returns how many records it handled."""
    started, cpu_started = time.perf_counter(), time.process_time()
    records = work()
    return Sample(records, time.perf_counter() - started, time.process_time() - cpu_started, _peak_bytes())


def alternate(contenders: Mapping[str, Callable[[], Sample]], rounds: int) -> dict[str, Result]:
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return {name: _result(taken) for name, taken in samples.items()}


def ratio(results: Mapping[str, Result], ours: str, theirs: str) -> float:
    """Of records per CPU-second."""
    return results[ours].per_cpu_second.median / results[theirs].per_cpu_second.median


def _result(samples: list[Sample]) -> Result:
    return Result(
        _figure([each.records / each.seconds for each in samples]),
        _figure([each.records / each.cpu_seconds for each in samples]),
        max(each.peak_bytes for each in samples),
    )


def _figure(values: list[float]) -> Figure:
    median = statistics.median(values)
    return Figure(median, (max(values) - min(values)) / median)


def _peak_bytes() -> int:
    """getrusage would include the peak of the process that started this one."""
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes[0]) * 1024
