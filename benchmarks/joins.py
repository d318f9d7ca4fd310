"""Joining 10 million rows to 1 million labels, beside ingesting them; a lookup; and ten times the history."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from confluent_kafka import Producer

import headrace
from benchmarks.clicks import (
    CLICKS,
    CUSTOMERS,
    IMPRESSIONS,
    PARTITIONS,
    ROWS_PER_CLICK,
    ROWS_PER_DAY,
    TABLE,
    Stream,
    blocks,
    topic_settings,
)
from benchmarks.contest import sample_from
from benchmarks.measure import Sample, alternate, ratio
from benchmarks.peers.join_alone import STEP_ROWS, STEPS, store_rows
from benchmarks.report import print_goal, print_results, print_table
from benchmarks.stage import Stage
from headrace.config import load_config

MEMORY_GOAL_BYTES = 2**30
HISTORY = 10

STREAMS = IMPRESSIONS, CLICKS, TABLE
LABELS = {"rows": "impressions", "labels": {"clicks": {"key": "request", "within": "30m"}}}
LOOKUP = LABELS | {"lookups": {"customers": {"key": "user"}}}
INGEST, JOIN, JOIN_AND_LOOKUP = "Ingesting the rows", "Joining the labels", "The labels and a lookup"


def run(stage: Stage, scale: float, rounds: int) -> None:
    rows = int(ROWS_PER_DAY * scale)
    with _topics(stage) as config:
        for stream in STREAMS:
            _send(stage, stream, range(CUSTOMERS if stream is TABLE else rows))
        for file_format in ("tfrecord", "parquet"):
            _beside_ingest(config | {"output": config["output"] | {"format": file_format}}, rows, rounds)
    figures = [_with_history(stage, rows * days) for days in (1, HISTORY)]
    print("\n### Joins, as the history grows\n")
    print_table(
        ["Rows", "Rows/CPU-s, from the start", "Peak memory", "CPU time of five more minutes"], figures
    )


@contextmanager
def _topics(stage: Stage) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=stage.folder) as folder:
        for stream in STREAMS:
            stage.kafka.create_topic(stream.name, PARTITIONS, {"file.delete.delay.ms": "0"})
        topics = {each.name: topic_settings(each, Path(folder)) for each in STREAMS}
        output = {"path": f"{folder}/out", "spool_dir": folder}
        yield {"kafka": stage.kafka.properties, "output": output, "http": {"port": 0}, "topics": topics}
        for stream in STREAMS:
            stage.kafka.delete_topic(stream.name)


def _send(stage: Stage, stream: Stream, rows: range) -> None:
    producer = Producer(
        stage.kafka.properties | {"linger.ms": 50, "enable.idempotence": True, "log_level": 3}
    )
    for partition, messages in blocks(stream, rows):
        for value in messages.values:
            producer.produce(stream.name, value, partition=partition)
        producer.flush()


def _beside_ingest(config: dict[str, Any], rows: int, rounds: int) -> None:
    output = Path(config["output"]["path"])

    def ingest() -> Sample:
        shutil.rmtree(output / "impressions", ignore_errors=True)
        return _run(
            "join_service", config | {"topics": {"impressions": config["topics"]["impressions"]}}, rows
        )

    def join(settings: dict[str, Any]) -> Sample:
        sample = _run("join_service", config | {"joins": {"ctr": settings}}, rows)
        _check(output / "ctr", rows)
        shutil.rmtree(output / "ctr")
        return sample

    _run(
        "join_service", config | {"joins": {"ctr": LOOKUP}}, rows
    )  # It ingests the other topics, and compiles.
    shutil.rmtree(output / "ctr")
    results = alternate(
        {JOIN: partial(join, LABELS), JOIN_AND_LOOKUP: partial(join, LOOKUP), INGEST: ingest}, rounds
    )
    print_results(f"Joins: {rows:,} rows, {config['output']['format']}", results, memory=True)
    print_goal("joining ÷ ingesting", ratio(results, JOIN, INGEST), 1)
    print_goal(
        "1 GiB ÷ the peak memory", MEMORY_GOAL_BYTES / max(each.peak_bytes for each in results.values()), 1
    )
    shutil.rmtree(output)


def _with_history(stage: Stage, rows: int) -> list[str]:
    with _topics(stage) as config:
        config |= {"output": config["output"] | {"format": "parquet"}, "joins": {"ctr": LABELS}}
        store_rows(load_config(config), range(rows))
        whole, step = (_run("join_alone", config, rows, each) for each in ("history", "step"))
        _check(Path(config["output"]["path"], "ctr"), rows + STEPS * STEP_ROWS)
    rate, mebibytes = whole.records / whole.cpu_seconds, whole.peak_bytes / 2**20
    return [f"{rows:,}", f"{rate:,.0f}", f"{mebibytes:,.0f} MiB", f"{step.cpu_seconds * 1000:,.0f} ms"]


def _run(module: str, config: dict[str, Any], rows: int, *arguments: str) -> Sample:
    path = Path(config["output"]["spool_dir"], "config.yaml")
    path.write_text(json.dumps(config))
    return sample_from([sys.executable, "-m", f"benchmarks.peers.{module}", str(path), str(rows), *arguments])


def _check(dataset: Path, rows: int) -> None:
    label = headrace.statistics(dataset)["clicks"]
    if label.count != rows or abs(label.mean * rows - rows / ROWS_PER_CLICK) > STEPS:
        raise RuntimeError(f"the join has {label.count} of {rows} rows, and {label.mean} of them are clicked")
