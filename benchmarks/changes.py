"""Compacting many small shards, reading them before and after, and erasing a million values."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import headrace
from benchmarks.contest import sample_from
from benchmarks.kafka_dataset import count_rows
from benchmarks.measure import Result, Sample, alternate, timed
from benchmarks.report import print_goal, print_table
from benchmarks.stage import Stage
from benchmarks.workloads import Workload, avro_workload, car_sensor, record
from headrace.config import load_config
from headrace.ingest.service import Service

FORMATS = "tfrecord", "parquet"
SHARDS, ROWS_PER_SHARD, SMALL_SHARE = 20_000, 20, 0.25
ORDERS, USERS, VALUES = 10_000_000, 2_000_000, 1_000_000
ERASED_EVERY = 20
IN_PROPORTION = 0.8


def run(stage: Stage, scale: float, rounds: int) -> None:
    _compact(stage, round(SHARDS * scale), rounds)
    _erase(stage, round(ORDERS * scale), rounds)


def _compact(stage: Stage, most_shards: int, rounds: int) -> None:
    rows, reading, shard_rates = [], [], dict[str, list[float]]()
    for format in FORMATS:
        for shards in (round(most_shards * SMALL_SHARE), most_shards):
            output = {"format": format, "roll": {"records": ROWS_PER_SHARD}}
            with _dataset(stage, car_sensor(), shards * ROWS_PER_SHARD, output) as dataset:
                result = alternate({"": partial(_on_copy, dataset, "compact")}, rounds)[""]
                rows.append([format, f"{shards:,}", *_cells(result)])
                shard_rates.setdefault(format, []).append(shards * result.per_cpu_second.median)
                if shards == most_shards:
                    reading += [[format, *row] for row in _compare_reading(dataset, rounds)]
    print(f"\n### Compacting shards of {ROWS_PER_SHARD} records\n")
    print_table(["Format", "Shards", "Time", "CPU time", "Peak memory"], rows)
    for format, (few, many) in shard_rates.items():
        print_goal(f"{format} shards per CPU-second, with many ÷ with few", many / few, IN_PROPORTION)
    print("\n### An epoch before and after, from opening the dataset\n")
    print_table(["Format", "Reader", "CPU time before", "After"], reading)


def _compare_reading(dataset: Path, rounds: int) -> Iterator[list[str]]:
    readers: dict[str, Callable[[Path], Any]] = {
        "read_shards": headrace.read_shards,
        "read_shards, shuffled": partial(headrace.read_shards, shuffle=True),
        "shard_dataset": headrace.shard_dataset,
    }

    def epoch(read: Callable[[Path], Any], path: Path) -> int:
        assert count_rows(read(path)) == total
        return 1

    total = count_rows(headrace.read_shards(dataset))
    for name, read in readers.items():
        paths = {"before": dataset, "after": _copy_path(dataset)}
        results = alternate(
            {key: partial(timed, partial(epoch, read, each)) for key, each in paths.items()}, rounds
        )
        yield [name, *(f"{1 / each.per_cpu_second.median:.1f} s" for each in results.values())]


def _erase(stage: Stage, most_orders: int, rounds: int) -> None:
    """Of the values, one in ten is some user's. So every shard is rewritten, and loses one row in twenty."""
    users = [f"user-{number:08}@example.com" for number in range(USERS)]
    orders = [{"user": user, "item": number, "price": number / 7} for number, user in enumerate(users)]
    workload = avro_workload(
        "orders", [record("Order", user="string", item="long", price="float")], orders, 0
    )
    wanted = users[::ERASED_EVERY]
    wanted += [f"gone-{number:08}@example.com" for number in range(VALUES - len(wanted))]
    (values := stage.folder / "values.txt").write_text("\n".join(wanted))
    rows = []
    for format in FORMATS:
        for count in (round(most_orders * SMALL_SHARE), most_orders):
            with _dataset(stage, workload, count, {"format": format}) as dataset:
                erase = partial(_on_copy, dataset, "erase", "--by", "user", "--values", str(values))
                rows.append([format, f"{count:,}", *_cells(alternate({"": erase}, rounds)[""])])
                left = count_rows(headrace.read_shards(_copy_path(dataset), batch_size=2**16))
                assert left == count - -(-count // ERASED_EVERY)
    print(f"\n### Erasing {VALUES:,} values\n")
    print_table(["Format", "Records", "Time", "CPU time", "Peak memory"], rows)


@contextmanager
def _dataset(stage: Stage, workload: Workload, messages: int, output: dict[str, Any]) -> Iterator[Path]:
    folder = stage.folder / "changes"
    with stage.topic(workload, messages) as topic:
        settings = {"output": output | {"path": str(folder)}, "http": {"port": 0}}
        assert Service(load_config(topic.config | settings), until_end=True).run()
    yield folder / topic.name
    shutil.rmtree(folder)


def _copy_path(dataset: Path) -> Path:
    return dataset.with_name("copy")


def _on_copy(dataset: Path, command: str, *options: str) -> Sample:
    shutil.rmtree(copy := _copy_path(dataset), ignore_errors=True)
    shutil.copytree(dataset, copy)
    return sample_from([sys.executable, "-m", "benchmarks.peers.command", command, str(copy), *options])


def _cells(result: Result) -> list[str]:
    seconds = (f"{1 / each.median:.1f} s" for each in (result.per_second, result.per_cpu_second))
    return [*seconds, f"{result.peak_bytes / 2**20:,.0f} MiB"]
