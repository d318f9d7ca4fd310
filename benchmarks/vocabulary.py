"""`vocabulary` on 50 million distinct words against a Counter, and `encode` against TensorFlow's own ops."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import headrace
from benchmarks.contest import sample_from
from benchmarks.kafka_dataset import count_rows
from benchmarks.measure import Sample, alternate, timed
from benchmarks.report import print_results, print_table
from benchmarks.stage import Stage
from benchmarks.workloads import Workload, array, avro_workload, record
from headrace.config import load_config
from headrace.ingest.service import Service

DISTINCT_WORDS = 50_000_000
COUNTERS_SHARE = 0.2  # It needs about 100 bytes for each word.
SIZE = 100_000
WORDS_EACH, REPEATS_EACH, FREQUENT = 1000, 100, 1000
CLICKS, ITEMS, BUCKETS, BATCH_SIZE = 2_000_000, 1_000_000, 1_000_000, 1024


def run(stage: Stage, scale: float, rounds: int) -> None:
    rows = []
    for share, contenders in ((COUNTERS_SHARE, ["headrace", "counter"]), (1, ["headrace"])):
        distinct = max(round(DISTINCT_WORDS * scale * share), SIZE) // WORDS_EACH * WORDS_EACH
        with _dataset(stage, _words(distinct)) as dataset:
            for name in contenders:
                samples = sorted(
                    (_count(name, dataset) for _ in range(rounds)), key=lambda each: each.seconds
                )
                seconds, peak = samples[rounds // 2].seconds, max(each.peak_bytes for each in samples)
                title = "`vocabulary`" if name == "headrace" else "`read_shards` and a `Counter`"
                rows.append([title, f"{distinct:,}", f"{seconds:.1f} s", f"{peak / 2**20:,.0f} MiB"])
    print(f"\n### The {SIZE:,} most frequent words\n")
    print_table(["", "Distinct words", "Time", "Peak memory"], rows)
    with _dataset(stage, _clicks(round(CLICKS * scale))) as dataset:
        _compare_encoding(dataset, rounds)


def _word(number: int) -> str:
    return f"word-{number:08}"


def _words(distinct: int) -> Workload:
    """Every word once, in random order, and the first `FREQUENT` again and again, all equally often."""
    numbers = np.random.default_rng(0).permutation(distinct).reshape(-1, WORDS_EACH)
    repeats = (np.arange(len(numbers) * REPEATS_EACH) % FREQUENT).reshape(-1, REPEATS_EACH)
    rows = (
        {"words": list(map(_word, [*a.tolist(), *b.tolist()]))} for a, b in zip(numbers, repeats, strict=True)
    )
    return avro_workload("words", [record("Words", words=array("string"))], rows, len(numbers))  # type: ignore[arg-type]


def _clicks(messages: int) -> Workload:
    pairs = np.random.default_rng(0).integers(ITEMS, size=(messages, 2)).tolist()
    rows = [{"user": _word(user), "item": _word(item), "price": item / 7} for user, item in pairs]
    return avro_workload(
        "clicks", [record("Click", user="string", item="string", price="float")], rows, messages
    )


@contextmanager
def _dataset(stage: Stage, workload: Workload) -> Iterator[Path]:
    with stage.topic(workload, workload.messages) as topic:
        output = {"path": str(stage.folder / "vocabulary")}
        assert Service(
            load_config(topic.config | {"output": output, "http": {"port": 0}}), until_end=True
        ).run()
    yield stage.folder / "vocabulary" / topic.name
    shutil.rmtree(output["path"])


def _count(contender: str, dataset: Path) -> Sample:
    out = dataset.with_suffix(".json")
    command = [
        sys.executable,
        "-m",
        "benchmarks.peers.count_words",
        contender,
        str(dataset),
        str(SIZE),
        str(out),
    ]
    sample = sample_from(command)
    assert json.loads(out.read_text()) == list(map(_word, range(SIZE))), contender
    return sample


def _compare_encoding(dataset: Path, rounds: int) -> None:
    items = list(map(_word, range(ITEMS)))
    numbers = tf.lookup.KeyValueTensorInitializer(items, tf.range(1, ITEMS + 1, dtype=tf.int64))
    table = tf.lookup.StaticHashTable(numbers, 0)

    def by_hand(batch: dict[str, Any]) -> dict[str, Any]:
        user = tf.strings.to_hash_bucket_fast(batch["user"], BUCKETS)
        return batch | {"item": table.lookup(batch["item"]), "user": user}

    encoded: dict[str, Any] = {"batch_size": BATCH_SIZE, "encode": {"item": items, "user": BUCKETS}}
    plain = headrace.shard_dataset(dataset, batch_size=BATCH_SIZE)
    contenders = {
        "shard_dataset, encode": headrace.shard_dataset(dataset, **encoded),
        "shard_dataset, then TensorFlow's table and hash": plain.map(by_hand, tf.data.AUTOTUNE),
        "shard_dataset, strings": plain,
        "read_shards, encode": headrace.read_shards(dataset, **encoded),
        "read_shards, strings": headrace.read_shards(dataset, batch_size=BATCH_SIZE),
    }
    ours, theirs, *_ = (np.concatenate([batch["item"] for batch in each]) for each in contenders.values())
    assert np.array_equal(np.sort(ours), np.sort(theirs))
    results = alternate(
        {name: partial(timed, partial(count_rows, each)) for name, each in contenders.items()}, rounds
    )
    print_results(
        f"Encoding with {ITEMS:,} words and {BUCKETS:,} buckets, batches of {BATCH_SIZE:,}", results
    )
