"""Draws a repeatable sample of a dataset's rows, in bounded time and memory.

Shards are cut into blocks of rows. A small dataset is read whole, and a large one in blocks that are spread
evenly over it. Each row that is read gets a seeded random key, and the lowest keys are kept. So every row has
the same chance, and the order in which threads finish makes no difference.
"""

import math
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.config.values import MIB
from headrace.errors import DamagedFile, HeadraceError, ShardRemoved
from headrace.features.batch import Batch, Layout
from headrace.features.gather import gather, reorder
from headrace.kernels.columns import COUNT, ITEM_BYTES
from headrace.kernels.jit import Ints
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard
from headrace.shards.reader import DatasetReader
from headrace.shards.row_times import RowTimes

MAX_ROWS = 10_000
MAX_SAMPLE_BYTES = 64 * MIB
BLOCK_BYTES = 2 * MIB
MAX_BLOCKS = 1000
MAX_READ_BYTES = 256 * MIB
MAX_SCANNED_BYTES = 2048 * MIB
"""A TFRecord file has no index, so the way to a block leads through all the bytes before it."""

_MAX_COLUMN_READS = 100_000  # Each column of a Parquet shard takes about 60 microseconds, however small.
_MIN_BLOCKS = 16
_MEAN_SHARDS_PER_BLOCK = 8
_FEWER_BLOCKS = 0.9
_THREADS = 8

_ROW = np.dtype([(name, np.int64) for name in ("key", "size", "series", "block", "row")])
_KEYS = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Sample:
    batch: Batch
    """The rows of each series in turn, in the log's order."""
    series: Ints
    """For each row, a number that stands for its split and partition."""
    blocks: Ints
    """For each row, the number of its block."""
    share_read: float
    """The share of the blocks that was read."""
    estimated_shards: int
    """How many shards the start time cuts through that do not store their rows' times."""
    errors: list[HeadraceError]
    """One for each shard that is damaged, or was removed meanwhile."""


class _Source(NamedTuple):
    """The rows of a shard that may be sampled."""

    shard: Shard
    rows: range
    is_filtered: bool = False
    """Whether each row's time has to be tested, for which the shard is decoded from its first row."""

    @property
    def size(self) -> float:
        return self.shard.size * len(self.rows) / self.shard.count


class _Read(NamedTuple):
    """One pass over part of a shard."""

    source: _Source
    series: int
    blocks: dict[int, range]


def draw_sample(dataset: Dataset, shards: Sequence[Shard], start_ms: int | None = None) -> Sample:
    """Sample the rows of these shards, or those whose time is `start_ms` or later."""
    times = RowTimes(dataset)
    in_order = sorted(shards, key=lambda each: (each.split or "", each.partition, each.seq, each.path))
    sources = [each for shard in in_order if (each := _source(shard, times, start_ms)).rows]
    reads, share_read = _plan(sources, dataset)
    reservoir, readers = _Reservoir(Layout(dataset.features)), threading.local()

    def run(read: _Read) -> HeadraceError | None:
        if not hasattr(readers, "own"):
            readers.own = DatasetReader(dataset, dataset.features.names)
        try:
            _read_blocks(read, readers.own, times, start_ms or 0, reservoir)
        except (DamagedFile, ShardRemoved) as error:
            return error
        return None

    with ThreadPoolExecutor(_THREADS) as pool:
        errors = {str(error): error for error in pool.map(run, reads) if error}
    batch, rows = reservoir.result()
    estimated = sum(_is_cut(each.shard, start_ms) and not each.is_filtered for each in sources)
    return Sample(batch, rows["series"], rows["block"], share_read, estimated, list(errors.values()))


def spread(total: int, count: int) -> Ints:
    """Up to `count` numbers below `total`, one from each equal part. A fixed step could match a cycle."""
    if total <= count:
        return np.arange(total)
    edges = np.arange(count + 1) * total // count
    return edges[:-1] + _random(np.random.PCG64(total), count) % np.diff(edges)


def _random(source: np.random.PCG64, count: int) -> Ints:
    """NumPy keeps a bit generator's raw output stable across releases, unlike Generator's methods."""
    return (source.random_raw(count) % np.uint64(_KEYS)).astype(np.int64)


def _is_cut(shard: Shard, start_ms: int | None) -> bool:
    return start_ms is not None and (shard.min_timestamp_ms or 0) < start_ms


def _source(shard: Shard, times: RowTimes, start_ms: int | None) -> _Source:
    oldest_ms, newest_ms = shard.min_timestamp_ms or 0, shard.max_timestamp_ms or 0
    if start_ms is None or not _is_cut(shard, start_ms):
        return _Source(shard, range(shard.count))
    if newest_ms < start_ms:
        return _Source(shard, range(0))
    if times.are_stored(shard):
        return _Source(shard, range(shard.count), is_filtered=True)
    # Taking all of the shard would dilute a change with old rows, and taking none could leave nothing.
    first = (shard.count - 1) * (start_ms - oldest_ms) / (newest_ms - oldest_ms)
    return _Source(shard, range(math.ceil(first), shard.count))


def _plan(sources: Sequence[_Source], dataset: Dataset) -> tuple[list[_Read], float]:
    """Return the reads, and the share of all blocks that they cover."""
    if not sources:
        return [], 1.0
    can_seek, counts = dataset.format == "parquet", _block_counts(sources)
    columns = max(len(dataset.features), 1)
    max_blocks = min(MAX_BLOCKS, _MAX_COLUMN_READS // columns) if can_seek else MAX_BLOCKS
    ends, total = np.cumsum(counts), int(counts.sum())
    chosen = spread(total, _affordable_blocks(sources, counts, max_blocks, can_seek))
    series: dict[tuple[str | None, int], int] = {}
    reads: list[_Read] = []
    for block, index in zip(chosen.tolist(), np.searchsorted(ends, chosen, "right").tolist(), strict=True):
        source, count = sources[index], int(counts[index])
        is_same_pass = bool(reads) and reads[-1].source is source
        if is_same_pass and can_seek and not source.is_filtered:
            skipped = block - next(reversed(reads[-1].blocks)) - 1
            is_same_pass = skipped * source.size / count < BLOCK_BYTES
        if not is_same_pass:
            number = series.setdefault((source.shard.split, source.shard.partition), len(series))
            reads.append(_Read(source, number, {}))
        place, rows = block - int(ends[index]) + count, len(source.rows)
        reads[-1].blocks[block] = source.rows[rows * place // count : rows * (place + 1) // count]
    return reads, len(chosen) / total


def _block_counts(sources: Sequence[_Source]) -> Ints:
    """Among thousands of tiny shards, a large one needs small blocks. It could otherwise be missed whole."""
    rows, sizes = np.array([len(each.rows) for each in sources]), np.array([each.size for each in sources])
    counts = np.ceil(np.maximum(sizes / BLOCK_BYTES, rows / (_MEAN_SHARDS_PER_BLOCK * rows.mean())))
    return np.asarray(np.minimum(counts, rows), np.int64)


def _affordable_blocks(sources: Sequence[_Source], counts: Ints, max_blocks: int, can_seek: bool) -> int:
    total = int(counts.sum())
    scanned = np.array([each.shard.size * (each.is_filtered or not can_seek) for each in sources])
    # Most of a filtered shard may be too old, and then only a larger read finds enough rows.
    limit = MAX_SCANNED_BYTES if any(each.is_filtered for each in sources) else MAX_READ_BYTES
    share = min(1, max_blocks / total, limit / sum(each.size for each in sources))
    # On average, a block lies half-way through its shard.
    while scanned @ np.minimum(1, share * (counts + 1) / 2) > MAX_SCANNED_BYTES:
        share *= _FEWER_BLOCKS
    return max(round(share * total), _MIN_BLOCKS)


def _read_blocks(
    read: _Read, reader: DatasetReader, times: RowTimes, start_ms: int, reservoir: "_Reservoir"
) -> None:
    shard, numbers = read.source.shard, np.array(list(read.blocks))
    starts, stops = np.array([(each.start, each.stop) for each in read.blocks.values()]).T
    random = np.random.PCG64([zlib.crc32(shard.path.encode()), int(starts[0])])
    times_of = times.reader(shard) if read.source.is_filtered else None
    position = 0 if times_of else int(starts[0])
    with closing(reader.read(shard, position)) as batches:
        for batch in batches:
            places = position + np.arange(len(batch))
            blocks = np.searchsorted(starts, places, "right") - 1
            is_wanted = (blocks >= 0) & (places < stops[blocks])
            if times_of:
                is_wanted &= times_of(batch) >= start_ms
            wanted = np.flatnonzero(is_wanted)
            rows = np.empty(len(wanted), _ROW)
            rows["key"], rows["size"] = _random(random, len(wanted)), _mean_row_bytes(batch)
            rows["series"], rows["block"], rows["row"] = read.series, numbers[blocks[wanted]], places[wanted]
            reservoir.add(batch, wanted, rows)
            if (position := position + len(batch)) >= stops[-1]:
                return


def _mean_row_bytes(batch: Batch) -> int:
    """Not by the arena's size, whose spare room depends on what the same reader decoded before."""
    return (int(batch.levels[:, COUNT] @ batch.levels[:, ITEM_BYTES]) + len(batch.heap)) // max(len(batch), 1)


class _Reservoir:
    """Keeps the rows with the lowest keys, as many as the limits allow. Several threads may add."""

    def __init__(self, layout: Layout) -> None:
        self._parts: list[tuple[Batch, NDArray[np.void]]] = [(Batch.blank(layout), np.empty(0, _ROW))]
        self._key_limit, self._new_rows, self._new_bytes = _KEYS, 0, 0
        self._lock = threading.Lock()

    def add(self, batch: Batch, indexes: Ints, rows: NDArray[np.void]) -> None:
        with self._lock:
            if len(low := np.flatnonzero(rows["key"] < self._key_limit)):
                self._parts.append((gather([(batch, indexes[low])]), rows[low]))
                self._new_rows += len(low)
                self._new_bytes += int(rows["size"][low].sum())
            if self._new_rows > MAX_ROWS or self._new_bytes > MAX_SAMPLE_BYTES // 2:
                self._shrink()

    def result(self) -> tuple[Batch, NDArray[np.void]]:
        self._shrink()
        ((batch, rows),) = self._parts
        order = np.lexsort((rows["row"], rows["block"]))
        return reorder(batch, order), rows[order]

    def _shrink(self) -> None:
        rows = np.concatenate([each for _, each in self._parts])
        order = np.argsort(rows["key"])
        fitting = int(np.searchsorted(np.cumsum(rows["size"][order]), MAX_SAMPLE_BYTES, "right"))
        if (count := min(max(fitting, 1), MAX_ROWS)) < len(rows):
            self._key_limit = rows["key"][order[count]]
        kept = [(batch, np.flatnonzero(each["key"] < self._key_limit)) for batch, each in self._parts]
        self._parts = [(gather(kept), rows[rows["key"] < self._key_limit])]
        self._new_rows = self._new_bytes = 0
