"""Endless, shuffled batches of raw records."""

import glob
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Self, TypeVar

import numpy as np

from headrace.config.service import Compression
from headrace.errors import ConfigError, HeadraceError
from headrace.shards.tfrecord.arguments import Paths, listed_paths, whole_number
from headrace.shards.tfrecord.compression import named_compression
from headrace.shards.tfrecord.scan import Block, MissingFile, scan_file
from headrace.text import counted

# Fixed, so that the order follows from the seed alone and not from the number of threads.
FILES_MIXED = 16
RECORDS_PER_TURN = 64

_READ_AHEAD_BYTES = 4 * 2**20
_SLOTS_PER_DRAW = 4096
_SEEDS = 2**64

_Item = TypeVar("_Item")


class RecordInput:
    """An endless iterator over shuffled batches of records, each a list of `batch_size` bytes objects.

    An epoch holds every record once, and expands the pattern afresh, so new files join the next one.
    The same seed and files give the same order. Several threads may take batches at once.
    """

    def __init__(
        self,
        file_pattern: Paths,
        *,
        file_random_seed: int = 301,
        file_shuffle_shift_ratio: float = 0,
        file_buffer_size: int = 10000,
        file_parallelism: int = 16,
        batch_size: int = 32,
        compression_type: str | None = "",
    ) -> None:
        if not isinstance(file_shuffle_shift_ratio, int | float | np.floating):
            raise ConfigError(f"file_shuffle_shift_ratio must be a number, not {file_shuffle_shift_ratio!r}")
        self._epochs = _Epochs(
            globs=_globs(file_pattern),
            seed=whole_number("file_random_seed", file_random_seed) % _SEEDS,
            shift_ratio=float(file_shuffle_shift_ratio),
            buffer_size=whole_number("file_buffer_size", file_buffer_size, least=1),
            threads=whole_number("file_parallelism", file_parallelism, least=1),
            compression=named_compression(compression_type),
        )
        self._batch_size = whole_number("batch_size", batch_size, least=0)
        self._records = iter(self._epochs)
        self._failure: Exception | None = None
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[bytes]:
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                return list(islice(self._records, self._batch_size))
            except BaseException as error:
                # Records in hand are lost, so going on would break the promise of once an epoch.
                interrupted = HeadraceError("this RecordInput was interrupted inside a batch; make a new one")
                self._failure = error if isinstance(error, Exception) else interrupted
                raise


def _globs(file_pattern: Paths) -> list[str]:
    """Only a string is split at commas, so a list or a Path can name a file that has one."""
    return file_pattern.split(",") if isinstance(file_pattern, str) else listed_paths(file_pattern)


@dataclass(frozen=True)
class _Epochs:
    globs: list[str]
    seed: int
    shift_ratio: float
    buffer_size: int
    threads: int
    compression: Compression

    def __iter__(self) -> Iterator[bytes]:
        # The pool's threads end once it is dropped.
        pool = ThreadPoolExecutor(min(self.threads, FILES_MIXED, os.cpu_count() or 1), "headrace-records")
        return chain.from_iterable(self._epoch(number, pool) for number in count())

    def _epoch(self, number: int, pool: Executor) -> Iterator[bytes]:
        # NumPy keeps a bit generator's raw output stable across releases, unlike Generator's methods.
        random = np.random.PCG64([self.seed, number])
        files = _rotated(_permuted(self._matches(), random), self.shift_ratio)
        records = _mixed(_read_ahead(scan_file(file, self.compression), pool) for file in files)
        buffer = list(islice(records, self.buffer_size))
        if not buffer:
            raise HeadraceError(f"{self._pattern!r} matches {counted(len(files), 'file')} but no record")
        return _shuffled(buffer, records, random)

    def _matches(self) -> list[str]:
        expanded = (glob.glob(pattern, recursive=True, include_hidden=True) for pattern in self.globs)  # noqa: PTH207
        if files := [path for paths in expanded for path in sorted(paths) if not os.path.isdir(path)]:  # noqa: PTH112
            return files
        raise MissingFile(f"no local file matches {self._pattern!r}")

    @property
    def _pattern(self) -> str:
        return ",".join(self.globs)


def _permuted(items: list[_Item], random: np.random.PCG64) -> list[_Item]:
    return [items[index] for index in np.argsort(random.random_raw(len(items)), kind="stable").tolist()]


def _rotated(files: list[str], ratio: float) -> list[str]:
    """TensorFlow's rule, to its 32-bit arithmetic."""
    shift = int(np.float32(ratio) * np.float32(len(files))) if 0 <= ratio < 1 else 0
    return files[shift:] + files[:shift]


def _read_ahead(blocks: Iterator[Block], pool: Executor) -> Iterator[bytes]:
    """A file's records. From this call on, the pool keeps about one turn ahead of the caller."""

    def fetch() -> list[bytes]:
        records: list[bytes] = []
        size = 0
        while len(records) < RECORDS_PER_TURN and size < _READ_AHEAD_BYTES and (block := next(blocks, None)):
            records += block.payloads()
            size += len(block.data)
        return records

    def fetched(coming: Future[list[bytes]]) -> Iterator[list[bytes]]:
        while records := coming.result():
            coming = pool.submit(fetch)
            yield records

    return chain.from_iterable(fetched(pool.submit(fetch)))


def _mixed(files: Iterable[Iterator[bytes]]) -> Iterator[bytes]:
    """The open files take turns, and one that ends makes room for the next."""

    def turns(waiting: Iterator[Iterator[bytes]]) -> Iterator[list[bytes]]:
        reading = deque(islice(waiting, FILES_MIXED))
        while reading:
            file = reading.popleft()
            turn = list(islice(file, RECORDS_PER_TURN))
            reading.extend([file] if len(turn) == RECORDS_PER_TURN else islice(waiting, 1))
            yield turn

    return chain.from_iterable(turns(iter(files)))


def _shuffled(buffer: list[bytes], records: Iterator[bytes], random: np.random.PCG64) -> Iterator[bytes]:
    """Each new record takes the place of a random one in the buffer."""
    size = np.uint64(len(buffer))
    slots = chain.from_iterable((random.random_raw(_SLOTS_PER_DRAW) % size).tolist() for _ in count())
    for record, slot in zip(records, slots, strict=False):
        yield buffer[slot]
        buffer[slot] = record
    yield from _permuted(buffer, random)
