"""Endless, shuffled batches of raw records. RecordReader shares the argument checks at the end."""

import glob
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, count, islice
from numbers import Integral
from typing import Self, TypeVar

import numpy as np

from headrace.config.service import Compression
from headrace.errors import ConfigError, HeadraceError
from headrace.shards.tfrecord.compression import named_compression
from headrace.shards.tfrecord.scan import Block, MissingFile, scan_file
from headrace.text import counted

# Fixed, so that the order follows from the seed alone and not from the number of threads.
FILES_INTERLEAVED = 16
RECORDS_PER_TURN = 64

_READ_AHEAD_BYTES = 4 * 2**20
_SLOTS_PER_DRAW = 4096
_SEEDS = 2**64

_Item = TypeVar("_Item")

PathName = str | bytes | os.PathLike[str]
Paths = PathName | Iterable[PathName]


class RecordInputBase:
    """An endless iterator over shuffled batches of records from local TFRecord files.

    Each batch is a list of exactly `batch_size` bytes objects. An epoch gives every record once, and a batch
    can span two epochs. Several threads may take batches. After an error, every later call raises it again.

    Args:
        file_pattern: A glob, several joined by commas, or a list of them. `**` reaches into folders. It is
            expanded again for each epoch, so new files join the next one.
        file_random_seed: The same seed and files give the same order, in every release.
        file_shuffle_shift_ratio: Rotates each epoch's shuffled files by this share, so that workers with one
            seed start apart. Outside 0 to 1 it does nothing.
        file_buffer_size: How many records the shuffle buffer holds.
        file_parallelism: The most threads that read. It does not affect the order.
        batch_size: How many records a batch has.
        compression_type: "", "GZIP" or "ZLIB", for all the files.

    Raises:
        ValueError: An argument is invalid.
        FileNotFoundError: While iterating, if no file matches.
        HeadraceError: While iterating, if a file is damaged or the files hold no record.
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
                # The records of this batch are lost, so going on would leave them out of the epoch.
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
        pool = ThreadPoolExecutor(
            min(self.threads, FILES_INTERLEAVED, os.cpu_count() or 1), "headrace-records"
        )
        return chain.from_iterable(self._epoch(number, pool) for number in count())

    def _epoch(self, number: int, pool: Executor) -> Iterator[bytes]:
        # NumPy keeps a bit generator's raw output stable across releases, unlike Generator's methods.
        random = np.random.PCG64([self.seed, number])
        files = _rotated(_permuted(self._matches(), random), self.shift_ratio)
        records = _interleaved(_read_ahead(scan_file(file, self.compression), pool) for file in files)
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
    """Rotate as TensorFlow does, with the same 32-bit arithmetic."""
    shift = int(np.float32(ratio) * np.float32(len(files))) if 0 <= ratio < 1 else 0
    return files[shift:] + files[:shift]


def _read_ahead(blocks: Iterator[Block], pool: Executor) -> Iterator[bytes]:
    """Iterate over a file's records. From this call on, the pool reads about one turn ahead."""

    def fetch() -> list[bytes]:
        records: list[bytes] = []
        size = 0
        while len(records) < RECORDS_PER_TURN and size < _READ_AHEAD_BYTES and (block := next(blocks, None)):
            records += block.payloads()
            size += len(block.data)
        return records

    def fetched(future: Future[list[bytes]]) -> Iterator[list[bytes]]:
        while records := future.result():
            future = pool.submit(fetch)
            yield records

    return chain.from_iterable(fetched(pool.submit(fetch)))


def _interleaved(files: Iterable[Iterator[bytes]]) -> Iterator[bytes]:
    """Take records from the open files in turn. When one ends, the next file opens."""

    def turns(waiting: Iterator[Iterator[bytes]]) -> Iterator[list[bytes]]:
        reading = deque(islice(waiting, FILES_INTERLEAVED))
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


def path_name(path: PathName) -> str:
    try:
        return os.fsdecode(path)
    except TypeError:
        raise ConfigError(f"expected a file's name, not {path!r}") from None


def listed_paths(paths: Paths) -> list[str]:
    if isinstance(paths, str | bytes) or not isinstance(paths, Iterable):
        return [path_name(paths)]
    return list(map(path_name, paths))


def whole_number(name: str, value: object, least: int | None = None) -> int:
    if not isinstance(value, Integral):
        raise ConfigError(f"{name} must be a whole number, not {value!r}")
    if least is not None and value < least:
        raise ConfigError(f"{name} must be at least {least}, not {value}")
    return int(value)
