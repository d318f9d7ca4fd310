"""Each command on an empty kernel cache, and then again on the cache that it has filled."""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.ingest_json import flat
from benchmarks.ingest_protobuf import protobuf
from benchmarks.report import print_table
from benchmarks.stage import Stage, Topic
from benchmarks.workloads import POOL, WORDS, mixed_fields, nullable

_HEADRACE = [sys.executable, "-c", "from headrace.cli import main; main()"]
_SMALL_SHARDS = {"roll": {"size": "256KiB"}}  # So that `compact` has something to merge.


class FirstUse(NamedTuple):
    first_seconds: float
    later_seconds: float
    kernels: int


def run(stage: Stage, scale: float, rounds: int) -> None:
    with ExitStack() as stack:
        files = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=stage.folder)))
        workloads = {"Avro": nullable(), "Protobuf": protobuf(), "JSON": flat()}
        topics = {name: stack.enter_context(stage.topic(each, POOL)) for name, each in workloads.items()}
        commands = {"`demo`": ["demo"], **_topic_commands(topics, files)}
        commands |= _dataset_commands(topics["Avro"], files)
        print("\n### First use, in CPU-seconds\n")
        header = ["Command", "Empty cache", "Full cache", "Kernels compiled"]
        print_table(header, _rows(commands, files, rounds))


def _topic_commands(topics: dict[str, Topic], files: Path) -> dict[str, list[str]]:
    configs = {name: _write_config(files / f"{name}.yaml", topic, {}) for name, topic in topics.items()}
    parquet = _write_config(files / "parquet.yaml", topics["Avro"], {"format": "parquet"})
    return {
        **{f"`run`, {name}": ["run", config, "--until-end"] for name, config in configs.items()},
        "`run`, Avro to Parquet": ["run", parquet, "--until-end"],
        "`check`, Avro": ["check", configs["Avro"]],
    }


def _dataset_commands(topic: Topic, files: Path) -> dict[str, list[str]]:
    config = _write_config(files / "stored.yaml", topic, {"path": "stored", **_SMALL_SHARDS})
    dataset, text_field = f"stored/{topic.name}", {v: k for k, v in mixed_fields(20).items()}["string"]
    _headrace(["run", config, "--until-end"], files, {})
    (files / "baseline.json").write_text(_headrace(["inspect", dataset, "--json"], files, {}))
    return {
        "`inspect`": ["inspect", dataset],
        "`drift`": ["drift", dataset, "baseline.json"],
        "`verify`": ["verify", dataset],
        "`compact`": ["compact", dataset],
        "`erase`": ["erase", dataset, "--by", text_field, "--value", WORDS[0]],
    }


def _write_config(path: Path, topic: Topic, output: dict[str, object]) -> str:
    path.write_text(json.dumps(topic.config | {"output": {"path": "new"} | output, "http": {"port": 0}}))
    return path.name


def _rows(commands: dict[str, list[str]], files: Path, rounds: int) -> Iterator[list[str]]:
    for name, arguments in commands.items():
        uses = [_first_use(arguments, files) for _ in range(rounds)]
        first, later, kernels = map(statistics.median, zip(*uses, strict=True))
        yield [name, f"{first:.1f}", f"{later:.1f}", f"{kernels:.0f}"]


def _first_use(arguments: list[str], files: Path) -> FirstUse:
    with tempfile.TemporaryDirectory(dir=files.parent) as cache:
        first, later = (_cpu_seconds(arguments, files, cache) for _ in range(2))
        return FirstUse(first, later, len(list(Path(cache).rglob("*.nbc"))))


def _cpu_seconds(arguments: list[str], files: Path, cache: str) -> float:
    """On a copy of the files, since some commands change them."""
    with tempfile.TemporaryDirectory(dir=files.parent) as folder:
        shutil.copytree(files, folder, dirs_exist_ok=True)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        _headrace(arguments, Path(folder), {"NUMBA_CACHE_DIR": cache})
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime - before.ru_utime + after.ru_stime - before.ru_stime


def _headrace(arguments: list[str], folder: Path, variables: dict[str, str]) -> str:
    finished = subprocess.run(
        [*_HEADRACE, *arguments], capture_output=True, text=True, cwd=folder, env=os.environ | variables
    )
    if finished.returncode:
        raise RuntimeError(f"headrace {' '.join(arguments)} failed:\n{finished.stderr[-3000:]}")
    return finished.stdout
