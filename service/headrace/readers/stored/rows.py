"""Which rows a reader gives: those of the chosen shards that have a label, and lie in the range of time."""

import logging
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import DamagedFile
from headrace.features.batch import Batch
from headrace.features.feature import Feature
from headrace.kernels.jit import Ints
from headrace.readers.options import Globs, Selection, Vocabulary, as_patterns
from headrace.readers.stored.query import ShardQuery, ShardSlice, StoreOptions, TimeRange, timestamp_name
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard
from headrace.shards.reader import DatasetReader
from headrace.shards.stores.location import Location
from headrace.text import counted

Rows = tuple[Batch, Ints]
"""Some rows of a batch, in order."""

logger = logging.getLogger(__name__)


class RowFilter:
    """Chooses rows, and counts them: from the log where it can, and otherwise by reading the shard."""

    def __init__(self, stored: Dataset, label: Feature | None, time_range: TimeRange | None) -> None:
        self._stored, self._label = stored, label
        self.label_mask = label.row_mask if label else None
        self.timestamp = timestamp_name(stored.features) if time_range else None
        self.time_range = time_range if self.timestamp else None
        """Without a stored timestamp, a shard is read whole or not at all."""
        self.names = [name for name in (self.label_mask, self.timestamp) if name]
        self._read_counts: dict[str, int] = {}

    def cuts(self, shard: Shard) -> bool:
        return self.time_range is not None and self.time_range.cuts(shard)

    def reader(self, names: Iterable[str], version: int | None = None) -> DatasetReader:
        """A reader for `read`, of the named features and of those that the filter needs."""
        return DatasetReader(self._stored, [*names, *self.names], version)

    def read(self, reader: DatasetReader, part: ShardSlice) -> Generator[Rows, None, None]:
        shard, skip, take = part
        # Where no row is left out, those to skip need no decoding.
        is_filtered = (self.label_mask or self.cuts(shard)) and skip + take < shard.count
        unread, skip = (0, skip) if is_filtered else (skip, 0)
        with closing(reader.read(shard, unread)) as batches:
            for batch in batches:
                kept = self.kept_rows(shard, batch)
                rows, skip = kept[skip : skip + take], max(skip - len(kept), 0)
                yield batch, rows
                if not (take := take - len(rows)):
                    return
        raise DamagedFile(f"{self._stored.location}/{shard.path} has fewer labels than the log says")

    def kept_rows(self, shard: Shard, batch: Batch) -> Ints:
        is_kept = batch.cells(self.label_mask) if self.label_mask else None
        if self.time_range and self.timestamp and self.cuts(shard):
            times, (start_ms, end_ms) = batch.cells(self.timestamp), self.time_range
            is_kept = (times >= start_ms) & (times < end_ms) & (True if is_kept is None else is_kept)
        return np.arange(len(batch)) if is_kept is None else np.flatnonzero(is_kept)

    def count(self, shards: Sequence[Shard]) -> int:
        """Of all the shards together, for which the log's summaries serve."""
        in_log = [shard for shard in shards if self._is_counted_in_log(shard)]
        read = self._count_by_reading([shard for shard in shards if not self._is_counted_in_log(shard)])
        return sum(shard.count for shard in in_log) - self._null_labels(in_log) + sum(read.values())

    def slices(self, shards: Sequence[Shard]) -> list[ShardSlice]:
        """Each shard that gives any rows, with their number."""
        in_log = [shard for shard in shards if self._is_counted_in_log(shard)]
        counts = {shard.path: shard.count for shard in in_log}
        if self._label and self._null_labels(in_log):
            for shard, statistics in zip(in_log, self._stored.statistics_of_each(in_log), strict=True):
                counts[shard.path] -= statistics.features[self._label.name].nulls
        counts |= self._count_by_reading([shard for shard in shards if shard.path not in counts])
        return [ShardSlice(shard, 0, counts[shard.path]) for shard in shards if counts[shard.path]]

    def _null_labels(self, in_log: Sequence[Shard]) -> int:
        if not (self._label and self.label_mask and in_log):
            return 0
        return self._stored.statistics(in_log).features[self._label.name].nulls

    def _is_counted_in_log(self, shard: Shard) -> bool:
        label = self._label
        if self.cuts(shard) or label is None or self.label_mask is None:
            return not self.cuts(shard)
        is_scalar = not (label.levels or label.is_mask)
        return is_scalar and label.name in self._stored.features_at(shard.features_version)

    def _count_by_reading(self, shards: Sequence[Shard]) -> dict[str, int]:
        if unread := [shard for shard in shards if shard.path not in self._read_counts]:
            reader = self.reader([])
            for shard in unread:
                kept = (len(self.kept_rows(shard, batch)) for batch in reader.read(shard))
                self._read_counts[shard.path] = sum(kept)
        return {shard.path: self._read_counts[shard.path] for shard in shards}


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


class StoredRows:
    """The rows that the options choose in one snapshot, in the log's order."""

    def __init__(self, source: ShardSource, choice: RowChoice) -> None:
        choice = choice._replace(features=as_patterns(choice.features))
        self.source, self.choice = source, choice
        query = ShardQuery(source.dataset, source.options, source.snapshot, source.since, source.between)
        self.query, self.stored = query, query.stored
        self.selection = Selection.from_options(self.stored.features, *choice)
        self.shards = query.shards(source.split)
        self.filter = RowFilter(self.stored, self.selection.label, query.time_range)

    def warn_of_null_labels(self, labelled_rows: int) -> None:
        if self.filter.label_mask:
            all_rows = RowFilter(self.stored, None, self.query.time_range).count(self.shards)
            if skipped := all_rows - labelled_rows:
                place = self.stored.location
                logger.warning("%s: skipping %s with a null label", place, counted(skipped, "record"))
