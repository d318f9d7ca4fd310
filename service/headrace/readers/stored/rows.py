"""Which rows a reader gives: those of the chosen shards that have a label, and lie in the range of time."""

import logging
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import DamagedFile
from headrace.features.batch import Batch
from headrace.features.feature import Feature
from headrace.features.statistics.added import NullRows
from headrace.kernels.jit import Ints
from headrace.readers.encoding import Encode
from headrace.readers.options import Globs, Selection, Vocabulary, as_patterns
from headrace.readers.stored.query import (
    ShardQuery,
    ShardSlice,
    StoreOptions,
    TimeRange,
)
from headrace.shards.dataset import Dataset
from headrace.shards.files import RowsRemoved
from headrace.shards.log.entry import Shard
from headrace.shards.reader import DatasetReader
from headrace.shards.row_times import RowTimes
from headrace.shards.stores.location import Location
from headrace.text import counted

Rows = tuple[Batch, Ints]
"""Some rows of a batch, in order."""

logger = logging.getLogger(__name__)


class RowFilter:
    """Chooses rows, and counts them: from the log where it can, and otherwise by reading the shard."""

    def __init__(self, stored: Dataset, label: Feature | None, time_range: TimeRange | None) -> None:
        self._stored = stored
        self.label_mask = label.row_mask if label else None
        self.times, self.time_range = RowTimes(stored), time_range
        self.names = [*filter(None, [self.label_mask]), *(self.times.names if time_range else ())]
        self._read_counts: dict[str, int] = {}
        self._null_rows: dict[int, NullRows | None] = {}
        self._has_warned = False

    def cuts(self, shard: Shard) -> bool:
        return self.time_range is not None and self.time_range.cuts(shard) and self.times.are_stored(shard)

    def reader(self, names: Iterable[str]) -> DatasetReader:
        """A reader for `read`, of the named features and of those that the filter needs."""
        return DatasetReader(self._stored, [*names, *self.names])

    def read_remaining(self, reader: DatasetReader, part: ShardSlice) -> Generator[Rows, None, None]:
        """As `read`, but it comes up short where rows have been removed. It never gives another slice's."""
        shard, skip, take = part
        while take > 0:
            try:
                with closing(self.read(reader, ShardSlice(shard, skip, take))) as parts:
                    for batch, rows in parts:
                        skip, take = skip + len(rows), take - len(rows)
                        yield batch, rows
            except RowsRemoved as removal:
                self._warn_once(removal)
                if (remaining := removal.remaining) is None:
                    return
                # Each row has moved forward by at most so many places, so the last ones may not be ours.
                shard, take = remaining, take - (shard.count - remaining.count)

    def read(self, reader: DatasetReader, part: ShardSlice) -> Generator[Rows, None, None]:
        """Raises RowsRemoved."""
        shard, skip, take = part
        # Where no row is left out, those to skip need no decoding.
        is_filtered = (self.label_mask or self.cuts(shard)) and skip + take < shard.count
        unread, skip = (0, skip) if is_filtered else (skip, 0)
        with closing(reader.read(shard, unread)) as batches:
            whole = ((batch, np.arange(len(batch))) for batch in batches)
            for batch, kept in self.kept_rows(shard, batches) if is_filtered else whole:
                rows, skip = kept[skip : skip + take], max(skip - len(kept), 0)
                yield batch, rows
                if not (take := take - len(rows)):
                    return
        raise DamagedFile(f"{self._stored.location}/{shard.path} has fewer labels than the log says")

    def kept_rows(self, shard: Shard, batches: Iterable[Batch]) -> Iterator[Rows]:
        """The batches are the shard's, from its first row."""
        times_of = self.times.reader(shard) if self.cuts(shard) else None
        for batch in batches:
            is_kept = batch.cells(self.label_mask) if self.label_mask else np.ones(len(batch), np.bool_)
            if self.time_range and times_of:
                times_ms, (start_ms, end_ms) = times_of(batch), self.time_range
                is_kept = is_kept & (times_ms >= start_ms) & (times_ms < end_ms)
            yield batch, np.flatnonzero(is_kept)

    def count(self, shards: Sequence[Shard]) -> int:
        """Of all the shards together, for which the log's summaries serve."""
        total = 0
        for nulls, some in self._by_null_labels(shards).items():
            if nulls is None:
                total += sum(self._count_by_reading(some).values())
            else:
                total += sum(shard.count for shard in some) - self._null_count(nulls, some)
        return total

    def slices(self, shards: Sequence[Shard]) -> list[ShardSlice]:
        """Each shard that gives any rows, with their number."""
        counts: dict[str, int] = {}
        for nulls, some in self._by_null_labels(shards).items():
            counts |= self._count_by_reading(some) if nulls is None else self._count_in_log(nulls, some)
        return [ShardSlice(shard, 0, counts[shard.path]) for shard in shards if counts[shard.path]]

    def _by_null_labels(self, shards: Sequence[Shard]) -> dict[NullRows | None, list[Shard]]:
        """By how the log tells their null labels. None is for those that have to be read."""
        groups = defaultdict(list)
        for shard in shards:
            groups[None if self.cuts(shard) else self._null_labels(shard.features_version)].append(shard)
        return groups

    def _null_labels(self, version: int) -> NullRows | None:
        if self.label_mask is None:
            return NullRows()
        if version not in self._null_rows:
            upgrade = self._stored.upgrade(version, self._stored.features.subset([self.label_mask]))
            self._null_rows[version] = NullRows.find(upgrade, self.label_mask)
        return self._null_rows[version]

    def _null_count(self, nulls: NullRows, shards: Sequence[Shard]) -> int:
        if nulls.column:
            return nulls.column.of(self._stored.statistics(shards)).nulls
        return sum(shard.count for shard in shards) if nulls.are_all else 0

    def _count_in_log(self, nulls: NullRows, shards: Sequence[Shard]) -> dict[str, int]:
        if not (nulls.column and self._null_count(nulls, shards)):
            return {shard.path: 0 if nulls.are_all else shard.count for shard in shards}
        shards = sorted(shards, key=lambda each: each.described_in or 0)  # So each change is read once.
        statistics = zip(shards, self._stored.statistics_of_each(shards), strict=True)
        return {shard.path: shard.count - nulls.column.of(each).nulls for shard, each in statistics}

    def _count_by_reading(self, shards: Sequence[Shard]) -> dict[str, int]:
        if unread := [shard for shard in shards if shard.path not in self._read_counts]:
            reader = self.reader([])
            for shard in unread:
                self._read_counts[shard.path] = self._count_of(reader, shard)
        return {shard.path: self._read_counts[shard.path] for shard in shards}

    def _count_of(self, reader: DatasetReader, shard: Shard) -> int:
        try:
            return sum(len(rows) for _, rows in self.kept_rows(shard, reader.read(shard)))
        except RowsRemoved as removal:
            return self._count_of(reader, removal.remaining) if removal.remaining else 0

    def _warn_once(self, removal: RowsRemoved) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s, so epochs come up short. Open it again to read all that is left", removal)


class ShardSource(NamedTuple):
    """The options that choose shards."""

    dataset: Location
    options: StoreOptions
    snapshot: str | None
    since: str | None
    between: Any
    split: str | None


class RowChoice(NamedTuple):
    """The options that choose features."""

    features: Globs | None
    label: str | None
    label_vocabulary: Vocabulary | None
    encode: Encode | None = None
    weight: str | None = None


class StoredRows:
    """The rows that the options choose in one snapshot, in the log's order."""

    def __init__(self, source: ShardSource, choice: RowChoice) -> None:
        choice = choice._replace(features=as_patterns(choice.features))
        query = ShardQuery(source.dataset, source.options, source.snapshot, source.since, source.between)
        self.query, self.stored = query, query.stored
        self.selection = Selection.from_options(self.stored.features, *choice)
        # The caller's lists may change later, and would be pickled for every worker.
        self.source, self.choice = source, choice._replace(encode=self.selection.encoders)
        self.shards = query.shards(source.split)
        self.filter = RowFilter(self.stored, self.selection.label, query.time_range)

    def warn_of_null_labels(self, labelled_rows: int) -> None:
        if self.filter.label_mask:
            all_rows = RowFilter(self.stored, None, self.query.time_range).count(self.shards)
            if skipped := all_rows - labelled_rows:
                place = self.stored.location
                logger.warning("%s: skipping %s with a null label", place, counted(skipped, "record"))
