"""RecordInput against tf.raw_ops.RecordInput, on the same files and with the same options.

Both are called from Python, the op through a session callable, which is its quickest way in.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

from headrace.training.record_input import RecordInput

FILES = 16
EPOCHS = 3
ROUNDS = 3
# (bytes in a record, compression, batch size)
CASES = [(150, "", 32), (150, "", 1024), (150, "GZIP", 1024), (4096, "", 256), (100_000, "", 32)]


def write_files(folder: Path, record_bytes: int, compression: str, total_bytes: int) -> int:
    random = np.random.default_rng(0)
    per_file = max(1, total_bytes // FILES // record_bytes)
    for index in range(FILES):
        with tf.io.TFRecordWriter(str(folder / f"{index}.tfrecord"), compression) as writer:
            for record in random.integers(16, size=(per_file, record_bytes), dtype=np.uint8):
                writer.write(record.tobytes())
    return per_file * FILES


def rates(next_batch, batches: int, batch_size: int) -> np.ndarray:
    """Records per second and per CPU-second, over all threads."""
    next_batch()
    before = np.array([time.perf_counter(), time.process_time()])
    for _ in range(batches):
        next_batch()
    return batches * batch_size / (np.array([time.perf_counter(), time.process_time()]) - before)


def tensorflow_rates(pattern: str, batches: int, options: dict) -> np.ndarray:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        next_batch = session.make_callable(tf.raw_ops.RecordInput(file_pattern=pattern, **options))
        return rates(next_batch, batches, options["batch_size"])


def compare(record_bytes: int, compression: str, batch_size: int, total_bytes: int) -> str:
    options = {"batch_size": batch_size, "compression_type": compression}
    with tempfile.TemporaryDirectory() as folder:
        records = write_files(Path(folder), record_bytes, compression, total_bytes)
        pattern, batches = f"{folder}/*", max(1, EPOCHS * records // batch_size)
        rounds = [
            (
                rates(RecordInput(pattern, **options).__next__, batches, batch_size),
                tensorflow_rates(pattern, batches, options),
            )
            for _ in range(ROUNDS)
        ]
    ours, theirs = np.median(rounds, axis=0)
    wall, cpu = ours / theirs
    case = f"{record_bytes:,} B | {compression or 'none'} | {batch_size}"
    return f"| {case} | {ours[0]:,.0f} | {theirs[0]:,.0f} | {wall:.2f} | {cpu:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=64, help="of records, in each case")
    total_bytes = parser.parse_args().mebibytes * 2**20
    print("| Record | Compression | Batch | Headrace /s | TensorFlow /s | Ratio | Ratio per CPU-second |")
    print("|---|---|---|---|---|---|---|")
    for case in CASES:
        print(compare(*case, total_bytes), flush=True)


if __name__ == "__main__":
    main()
