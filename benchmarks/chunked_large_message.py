"""Writes a message larger than protobuf's 2 GiB limit, reads it back, and reports time and peak memory.

Each step runs in a new process, so that its peak is its own. The peer is a plain write or read of the same
number of bytes.
"""

import argparse
import hashlib
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.descriptor_pb2 import FieldOptions

from headrace import chunked

MIB = 2**20
# One value that needs a chunk of its own, then many that share chunks.
LARGE_VALUE_MIB = 100
SMALL_VALUE_MIB = 1


class Measured(NamedTuple):
    seconds: float
    peak_mib: float
    digest: str = ""


def build(size_mib: int) -> FieldOptions:
    """Any type with repeated bytes would do. This one ships with protobuf."""
    random, message = np.random.default_rng(0), FieldOptions()
    large_mib = min(LARGE_VALUE_MIB, size_mib // 2)
    for value_mib in [large_mib, *[SMALL_VALUE_MIB] * (size_mib - large_mib)]:
        message.uninterpreted_option.add(string_value=random.bytes(value_mib * MIB))
    return message


def digest(message: FieldOptions) -> str:
    total = hashlib.sha256()
    for element in message.uninterpreted_option:
        total.update(hashlib.sha256(element.string_value).digest())
    return total.hexdigest()


def measured(work: Callable[[], object]) -> Measured:
    started = time.perf_counter()
    work()
    return Measured(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def write(prefix: Path, size_mib: int, max_size: int) -> Measured:
    message = build(size_mib)
    cost = measured(lambda: chunked.write(prefix, message, max_size=max_size))
    return cost._replace(digest=digest(message))


def read(prefix: Path) -> Measured:
    message = FieldOptions()
    cost = measured(lambda: chunked.read(prefix, message))
    return cost._replace(digest=digest(message))


def write_plain(path: Path, size_mib: int) -> Measured:
    def work() -> None:
        with path.open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())

    data = b"x" * (size_mib * MIB)
    return measured(work)


def read_plain(path: Path) -> Measured:
    return measured(path.read_bytes)


def alone(step: Callable[..., Measured], *arguments: object) -> Measured:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(step, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2560, help="the size of the message")
    parser.add_argument("--chunk-mib", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prefix, plain = Path(folder, "message"), Path(folder, "plain")
        written = alone(write, prefix, options.mib, options.chunk_mib * MIB)
        merged = alone(read, prefix)
        peers = alone(write_plain, plain, options.mib), alone(read_plain, plain)
    if merged.digest != written.digest:
        raise SystemExit("the merged message differs")
    print(f"A message of {options.mib:,} MiB came back equal.")
    for name, (seconds, peak_mib, _), peer in zip(("write", "read"), (written, merged), peers, strict=True):
        print(
            f"{name}: {seconds:.1f} s, {seconds / peer.seconds:.1f} times plain bytes;"
            f" peak memory {peak_mib:,.0f} MiB, {peak_mib / options.mib:.2f} times the message"
        )


if __name__ == "__main__":
    main()
