"""A restart on a log of 100,000 entries, against one on a log of 10."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
import yaml
from msgspec.structs import replace

from benchmarks.measure import Result, Sample, alternate, ratio, timed
from benchmarks.report import print_goal, print_table
from benchmarks.stage import Stage, Topic
from benchmarks.workloads import car_sensor
from headrace.config import load_config
from headrace.maintenance.commit import Changer
from headrace.maintenance.retain import Retention
from headrace.shards.dataset import Dataset
from headrace.shards.log import paths
from headrace.shards.log.document import Document
from headrace.shards.log.partition import PartitionLog
from headrace.shards.log.summary import Summary, blocks_ending_at
from headrace.shards.stores.local import LocalStore
from headrace.shards.writer.dataset import DatasetWriter
from headrace.sink import PartitionFacts

LONG_ENTRIES, SHORT_ENTRIES = 100_000, 10
UNNOTICED_RATIO = 0.9


def run(stage: Stage, scale: float, rounds: int) -> None:
    lengths = {"long": max(int(LONG_ENTRIES * scale), SHORT_ENTRIES), "short": SHORT_ENTRIES}
    with stage.topic(car_sensor(), 1000, partitions=1) as topic:
        configs = {name: _dataset(topic, stage.folder / f"{name}-log", n) for name, n in lengths.items()}

        def compare(step: Callable[[Path], Sample]) -> dict[str, Result]:
            return alternate({name: partial(step, config) for name, config in configs.items()}, rounds)

        restart = compare(_restart)
        results = {
            "`headrace run --until-end`, with nothing new": restart,
            "Its recovery alone, with the group's offsets deleted": compare(_recover),
            "A reader listing every shard": compare(_list_shards),
        }
        for config in configs.values():
            changer = Changer(LocalStore(config.parent / topic.name))
            Retention(retain_ms=1).apply(changer)
            changer.tidy()
        results["The same, once `retain` has removed them"] = compare(_list_shards)
    print("\n### A long log\n")
    header = ["", *(f"{entries:,} entries" for entries in lengths.values()), "Long ÷ short"]
    print_table(header, (_row(step, result) for step, result in results.items()))
    goal = "a restart's speed on the long log ÷ that on the short one"
    print_goal(goal, ratio(restart, "long", "short"), UNNOTICED_RATIO)


def _row(step: str, results: dict[str, Result]) -> list[str]:
    long_ms, short_ms = (1000 / result.per_second.median for result in results.values())
    return [step, f"{long_ms:,.0f} ms", f"{short_ms:,.0f} ms", f"{long_ms / short_ms:.2f}"]


def _dataset(topic: Topic, folder: Path, entries: int) -> Path:
    """Ingest the topic and lengthen its log. Return the config."""
    folder.mkdir()
    config = folder / "headrace.yaml"
    config.write_text(yaml.safe_dump(topic.config | {"output": {"path": "."}, "http": {"port": 0}}))
    _restart(config)
    _lengthen(LocalStore(folder / topic.name), entries)
    return config


def _lengthen(store: LocalStore, entries: int) -> None:
    """Add copies of a real entry, whose shards have expired. Real commits would take many minutes."""
    log = PartitionLog(store, 0)
    seqs = log.listed_seqs()
    real = [log.entry(seq) for seq in seqs]
    model = next(entry for entry in reversed(real) if entry.shards)
    (shard,) = model.shards
    outlines = list(map(Summary.of, real))

    def save(path: str, document: Document) -> None:
        store.workspace(path).write_bytes(msgspec.json.encode(document))

    for seq in range(len(real), entries):
        copy = replace(shard, seq=seq, path=paths.shard([], 0, seq, ".tfrecord"))
        entry = replace(model, seq=seq, first_offset=model.next_offset, shards=(copy,))
        save(paths.entry(0, seq), entry)
        outlines.append(Summary.of(entry))
        for block in blocks_ending_at(seq):
            summary = Summary.join(outlines[block.start :])
            save(paths.summary(0, block), replace(summary, statistics={"": shard.statistics}))


def _restart(config: Path) -> Sample:
    command = [str(Path(sys.executable).with_name("headrace")), "run", str(config), "--until-end"]
    started, cpu_started = time.perf_counter(), _childrens_cpu_seconds()
    subprocess.run(command, check=True, capture_output=True)
    return Sample(1, time.perf_counter() - started, _childrens_cpu_seconds() - cpu_started, 0)


def _childrens_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _recover(path: Path) -> Sample:
    config = load_config(path)
    ((name, topic),) = config.topics.items()

    def recover() -> int:
        with closing(DatasetWriter(config.required_output(), name, topic, "benchmark")) as writer:
            writer.pin(writer.pinned, dict)
            writer.log(0).recover(PartitionFacts(topic_id=None, earliest_offset=0))
        return 1

    return timed(recover)


def _list_shards(path: Path) -> Sample:
    (name,) = load_config(path).topics

    def list_shards() -> int:
        Dataset(path.parent / name).shards()
        return 1

    return timed(list_shards)
