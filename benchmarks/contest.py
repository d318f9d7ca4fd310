"""Runs a contender on a topic in a fresh process, and checks what it wrote."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import duckdb
import tensorflow as tf

from benchmarks.measure import Sample
from benchmarks.peers.job import Job
from benchmarks.peers.python_loop import converter
from benchmarks.stage import Stage, Topic
from tests.needs import CACHE, ROOT
from tests.servers.maven import jars

HEADRACE, PYTHON_LOOP, JVM_LOOP, LIMIT = "Headrace", "Python loop", "JVM loop", "Consume only"
PARQUET, COLUMNAR_LOOP, READ_KAFKA = "Headrace, to Parquet", "Columnar loop", "read_kafka"

_MODULES = {
    HEADRACE: "headrace_run",
    PARQUET: "headrace_run",
    READ_KAFKA: "headrace_read",
    PYTHON_LOOP: "python_loop",
    COLUMNAR_LOOP: "columnar_loop",
    LIMIT: "consume_only",
}
_SHARE_OF_TOPIC = {PYTHON_LOOP: 0.05, JVM_LOOP: 0.5}
_JVM = ROOT / "benchmarks" / "peers" / "jvm"


def contender(name: str, stage: Stage, topic: Topic, check: bool = True) -> Callable[[], Sample]:
    """With `check`, the first run's shards must hold every message of the topic."""
    unchecked = [name] if check and name != LIMIT else []

    def run() -> Sample:
        with tempfile.TemporaryDirectory(dir=stage.folder) as folder:
            messages = int(topic.messages * _SHARE_OF_TOPIC.get(name, 1))
            jobs = [_job(topic, messages, f"{folder}/{each}") for each in ("warm-up", "measured")]
            if name == PARQUET:
                jobs = [job._replace(config=job.config | {"output": {"format": "parquet"}}) for job in jobs]
            Path(folder, "jobs").write_text(json.dumps([job._asdict() for job in jobs]))
            sample = sample_from([*_command(name), f"{folder}/jobs"])
            shutil.rmtree(jobs[0].output, ignore_errors=True)
            if unchecked:
                _check(unchecked.pop(), topic, jobs[1])
            return sample

    return run


def sample_from(command: list[str]) -> Sample:
    finished = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if finished.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{finished.stderr[-3000:]}")
    return Sample(*json.loads(finished.stdout.splitlines()[-1]))


def _job(topic: Topic, messages: int, output: str) -> Job:
    schemas = {str(key): text for key, text in topic.schemas.items()}
    return Job(
        topic.config, topic.name, schemas, topic.workload.format, topic.workload.framing, messages, output
    )


def _command(name: str) -> list[str]:
    if name == JVM_LOOP:
        return ["java", "-XX:+UseParallelGC", "-Xmx1g", "-cp", _compiled_jvm_loop(), "Loop"]
    return [sys.executable, "-m", f"benchmarks.peers.{_MODULES[name]}"]


@cache
def _compiled_jvm_loop() -> str:
    classes, libraries = CACHE / "jvm-loop-classes", f"{jars('loop', _JVM)}/*"
    subprocess.run(["javac", "-cp", libraries, "-d", classes, *_JVM.glob("*.java")], check=True)
    return f"{classes}:{libraries}"


def _check(name: str, topic: Topic, job: Job) -> None:
    """As TensorFlow or DuckDB reads them, shards must hold what fastavro and protobuf make of messages."""
    convert = converter(job)
    sent = Counter(islice(cycle(topic.values), topic.messages))
    expected: Counter[bytes] = Counter()
    for value, count in sent.items():
        expected[_canonical(convert(value))] += count

    records = _parquet_records(job) if name in (PARQUET, COLUMNAR_LOOP) else _tfrecord_records(job)
    written: Counter[bytes] = Counter()
    for record, count in records.items():
        written[_canonical(record)] += count
    if written.total() != job.messages or not written <= expected:
        wrong = (written - expected).total()
        raise RuntimeError(f"{name} wrote {written.total()} of {job.messages} records, {wrong} of them wrong")


def _tfrecord_records(job: Job) -> Counter[bytes]:
    records: Counter[bytes] = Counter()
    for batch in tf.data.TFRecordDataset(list(map(str, Path(job.output).rglob("*.tfrecord")))).batch(1024):
        records.update(batch.numpy().tolist())
    return records


def _parquet_records(job: Job) -> Counter[bytes]:
    """Each row as an Example, which serves for a schema without arrays or inner records."""
    rows = duckdb.read_parquet(f"{job.output}/*/data/*.parquet").aggregate("count(*), *")
    records: Counter[bytes] = Counter()
    for count, *values in rows.fetchall():
        example = tf.train.Example()
        for name, value in zip(rows.columns[1:], values, strict=True):
            if isinstance(value, str):
                example.features.feature[name].bytes_list.value.append(value.encode())
            elif isinstance(value, float):
                example.features.feature[name].float_list.value.append(value)
            elif value is not None:
                example.features.feature[name].int64_list.value.append(int(value))
        records[example.SerializeToString()] += count
    return records


def _canonical(record: bytes) -> bytes:
    """Keys in order, and an empty list left out, since TensorFlow reads it as it reads a missing key."""
    example = tf.train.Example.FromString(record)
    for key, feature in list(example.features.feature.items()):
        if not getattr(feature, feature.WhichOneof("kind")).value:
            del example.features.feature[key]
    return example.SerializeToString(deterministic=True)
