"""RecordInput against tf.raw_ops.RecordInput, on the same files and with the same options.

Both are called from Python, the op through a session callable, which is its quickest way in.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from benchmarks.measure import Result, Sample, alternate, ratio, timed
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from headrace import RecordInput

FILES = 16
EPOCHS = 3
TOTAL_BYTES = 64 * 2**20
OURS, THEIRS = "Headrace", "tf.raw_ops.RecordInput"


class Case(NamedTuple):
    record_bytes: int
    compression: str
    batch_size: int


CASES = [
    Case(150, "", 32),
    Case(150, "", 1024),
    Case(150, "GZIP", 1024),
    Case(4096, "", 256),
    Case(100_000, "", 32),
]


def run(stage: Stage, scale: float, rounds: int) -> None:
    ratios = []
    for case in CASES:
        with tempfile.TemporaryDirectory(dir=stage.folder) as folder:
            results = _compare(case, Path(folder), round(TOTAL_BYTES * scale), rounds)
        compression = case.compression or "uncompressed"
        print_results(
            f"RecordInput: {case.record_bytes:,} B, {compression}, batches of {case.batch_size:,}", results
        )
        ratios.append(ratio(results, OURS, THEIRS))
    print_goal("RecordInput's least ratio to TensorFlow's op", min(ratios), 1)


def _compare(case: Case, folder: Path, total_bytes: int, rounds: int) -> dict[str, Result]:
    batches = max(1, EPOCHS * _write_files(case, folder, total_bytes) // case.batch_size)
    options: dict[str, Any] = {
        "file_pattern": f"{folder}/*",
        "batch_size": case.batch_size,
        "compression_type": case.compression,
    }

    def ours() -> Sample:
        return timed(partial(_take, RecordInput(**options).__next__, batches))

    def theirs() -> Sample:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return timed(partial(_take, session.make_callable(tf.raw_ops.RecordInput(**options)), batches))

    # Only the kernel is loaded beforehand. Filling the buffer is timed, since both read far ahead for it.
    next(RecordInput(**options, file_buffer_size=1))
    return alternate({OURS: ours, THEIRS: theirs}, rounds)


def _take(next_batch: Callable[[], Any], batches: int) -> int:
    return sum(len(next_batch()) for _ in range(batches))


def _write_files(case: Case, folder: Path, total_bytes: int) -> int:
    random = np.random.default_rng(0)
    per_file = max(1, total_bytes // FILES // case.record_bytes)
    for index in range(FILES):
        with tf.io.TFRecordWriter(str(folder / f"{index}.tfrecord"), case.compression) as writer:
            for record in random.integers(16, size=(per_file, case.record_bytes), dtype=np.uint8):
                writer.write(record.tobytes())
    return per_file * FILES
