"""The order of an epoch's rows. It depends only on the log and the seed, and can be entered at any row.

A shuffle deals the shards, in a random order, to a few *lanes*. Each *window* takes the next rows of every
lane, in proportion to its length, and is shuffled in memory. Saved states rely on all of this, so a change
needs a new version of the state.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from headrace.features.feature import DType
from headrace.features.gather import gather, reorder
from headrace.kernels.columns import WORD
from headrace.kernels.jit import Ints, kernel
from headrace.readers.stored.query import ShardSlice
from headrace.readers.stored.rows import Rows
from headrace.shards.dataset import Dataset
from headrace.shards.files import RowsRemoved

ReadSlice = Callable[[ShardSlice], Generator[Rows, None, None]]

LANES = 16
_MAX_WINDOW_ROWS = 2**15
_MAX_WINDOW_BYTES = 32 * 2**20
_SHARD_ORDER, _ROW_ORDER = range(2)
_SEED_BYTES = 8
_RANDOM_BITS = 32


def narrowed(slices: Iterable[ShardSlice], rows: range) -> list[ShardSlice]:
    """The slices that hold these of their rows."""
    kept, before = [], 0
    for shard, skip, take in slices:
        start, stop = max(rows.start - before, 0), min(rows.stop - before, take)
        if start < stop:
            kept.append(ShardSlice(shard, skip + start, stop - start))
        before += take
    return kept


def row_count(slices: Iterable[ShardSlice]) -> int:
    return sum(each.take for each in slices)


def in_order(slices: Sequence[ShardSlice], rows: range, read: ReadSlice) -> Generator[Rows, None, None]:
    for each in narrowed(slices, rows):
        yield from read(each)


def window_rows(stored: Dataset) -> int:
    """How many rows to shuffle at once. It goes by all the features, so the chosen ones change no order."""
    statistics, size_bytes = stored.statistics(stored.shards()), 0.0
    for name, values in statistics.features.items():
        if name not in stored.features:
            continue
        size_bytes += WORD * (values.count + values.nulls)
        if stored.features[name].dtype == DType.BYTES:
            size_bytes += values.count * (values.mean or 0)
    # A power of two, so that rounding errors in the means make no difference.
    row_bytes = 1 << round(size_bytes / max(statistics.rows, 1)).bit_length()
    return max(LANES, min(_MAX_WINDOW_ROWS, _MAX_WINDOW_BYTES // row_bytes))


class Shuffle:
    """One epoch's order."""

    def __init__(self, slices: Sequence[ShardSlice], window_rows: int, seed: int, epoch: int) -> None:
        seed_words = np.frombuffer((seed % 2 ** (8 * _SEED_BYTES)).to_bytes(_SEED_BYTES, "little"), "<u4")
        self._key = [*seed_words.tolist(), epoch]
        self._lanes = _deal([slices[index] for index in self._permutation(len(slices), _SHARD_ORDER)])
        self._lengths = list(map(row_count, self._lanes))
        self._windows = -(-sum(self._lengths) // window_rows)

    def read(self, rows: range, read: ReadSlice, read_remaining: ReadSlice) -> Generator[Rows, None, None]:
        """It opens only the shards that hold rows of the windows around these."""
        if not rows:
            return
        windows = range(self._window_of(rows.start), self._window_of(rows.stop - 1) + 1)
        try:
            with closing(self._read_windows(windows, rows, read)) as parts:
                for part in parts:
                    windows = windows[1:]
                    yield from part
        except RowsRemoved:
            # Rows shift within what is read together, and a window at either end may be shared with another
            # reader. So those are read apart.
            for some in filter(None, (windows[:1], windows[1:-1], windows[1:][-1:])):
                with closing(self._read_windows(some, rows, read_remaining)) as parts:
                    yield from chain.from_iterable(parts)

    def _read_windows(
        self, windows: range, rows: range, read: ReadSlice
    ) -> Generator[list[Rows], None, None]:
        with ExitStack() as stack:
            spans = map(range, self._edges(windows.start), self._edges(windows.stop))
            lanes = [
                _Lane(stack.enter_context(closing(in_order(slices, span, read))))
                for slices, span in zip(self._lanes, spans, strict=True)
            ]
            for window in windows:
                yield self._read_window(window, rows, lanes)

    def _read_window(self, window: int, rows: range, lanes: list["_Lane"]) -> list[Rows]:
        starts, stops = self._edges(window), self._edges(window + 1)
        counts = list(map(int.__sub__, stops, starts))
        taken = [list(lane.take(count)) for lane, count in zip(lanes, counts, strict=True)]
        order = self._permutation(sum(counts), _ROW_ORDER, window)
        order = order[max(rows.start - sum(starts), 0) : rows.stop - sum(starts)]
        if sum(map(_count, taken)) < sum(counts):
            if len(order) < sum(counts):  # The other reader may have had these lanes' rows in other places.
                taken = [
                    each if _count(each) == count else [] for each, count in zip(taken, counts, strict=True)
                ]
            order = _without_missing(order, counts, list(map(_count, taken)))
        if not len(order):
            return []
        # In two steps, because scattering each part's rows would miss the CPU's cache.
        return [(reorder(gather(list(chain.from_iterable(taken))), order), np.arange(len(order)))]

    def _edges(self, window: int) -> list[int]:
        """How many rows each lane has given before a window."""
        return [length * window // self._windows for length in self._lengths]

    def _window_of(self, row: int) -> int:
        return bisect_right(range(self._windows), row, key=lambda window: sum(self._edges(window))) - 1

    def _permutation(self, count: int, *purpose: int) -> Ints:
        """NumPy promises that a seeded PCG64's bits never change, but not what Generator makes of them."""
        order = np.arange(count)
        _shuffle(order, np.random.PCG64([*self._key, *purpose]).random_raw(count).astype(np.uint32))
        return order


@kernel
def _shuffle(order: Ints, randoms: NDArray[np.uint32]) -> None:
    """Fisher and Yates's shuffle."""
    for last in range(1, len(order)):
        other = (np.int64(randoms[last]) * (last + 1)) >> _RANDOM_BITS
        order[last], order[other] = order[other], order[last]


def _count(parts: list[Rows]) -> int:
    return sum(len(rows) for _, rows in parts)


def _without_missing(order: Ints, counts: list[int], found: list[int]) -> Ints:
    """The order of a window's rows, where each lane gave only the first of those that it should have."""
    is_found = np.concatenate([np.arange(count) < each for count, each in zip(counts, found, strict=True)])
    places: Ints = is_found.cumsum() - 1
    return places[order[is_found[order]]]


def _deal(slices: Sequence[ShardSlice]) -> list[list[ShardSlice]]:
    """Each slice goes to the lane with the fewest rows, so that lanes are about equally long."""
    lanes: list[list[ShardSlice]] = [[] for _ in slices[:LANES]]
    lengths = [(0, lane) for lane in range(len(lanes))]
    for each in slices:
        length, lane = lengths[0]
        lanes[lane].append(each)
        heapq.heapreplace(lengths, (length + each.take, lane))
    return lanes


class _Lane:
    """Hands out a sequence of rows, so many at a time."""

    def __init__(self, parts: Iterator[Rows]) -> None:
        self._parts = parts
        self._rest: Rows | None = None

    def take(self, count: int) -> Iterator[Rows]:
        """Fewer if the sequence ends."""
        while count and (part := self._rest or next(self._parts, None)):
            batch, rows = part
            self._rest = (batch, rows[count:]) if len(rows) > count else None
            yield batch, rows[:count]
            count -= min(count, len(rows))
