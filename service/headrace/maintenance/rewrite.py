"""Copies shards or dead letters into a change's new files, with or without some of their rows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, pairwise
from typing import Any

import msgspec
import numpy as np

from headrace.features.row_time import own_times_ms, time_span
from headrace.features.statistics.accumulator import Accumulator
from headrace.kernels.jit import Flags, Ints
from headrace.maintenance.commit import Changer
from headrace.maintenance.pending import PendingChange
from headrace.messages import NO_TIMESTAMP
from headrace.shards.dataset import Dataset
from headrace.shards.log.dead_letter import DeadLetter
from headrace.shards.log.entry import DeadLetterFile, Shard, pack_statistics, pack_times
from headrace.shards.pieces import ShardOpener
from headrace.shards.reader import DatasetReader
from headrace.shards.row_times import RowTimes
from headrace.shards.tfrecord.scan import Block
from headrace.shards.writer.dataset import shard_format
from headrace.shards.writer.files import StagedFile

_APPEND_BYTES = 2**19


class ShardRewriter:
    """For the shards of one view."""

    def __init__(self, changer: Changer, view: Dataset, total: int) -> None:
        """`total` is how many it will be given, for its progress."""
        self._changer, self._view, self._total, self._copied = changer, view, total, count(1)
        self._format = shard_format(view.format, view.compression, view.topic)
        self._opener, self._times = ShardOpener(view.files), RowTimes(view)
        self._reader: tuple[int, DatasetReader] | None = None

    def rewrite(
        self, pending: PendingChange, shards: Sequence[Shard], erased: Mapping[str, Ints] | None = None
    ) -> None:
        """Put the shards in one new file, and retire theirs. `erased` has, by path, rows to leave out.

        They share a folder, and for Parquet their columns. Each keeps at least one row.
        """
        file = pending.new_file()
        stream = self._format.open(file.append, file.sibling)
        try:
            copies, edges = [], [stream.end_piece()]
            for shard in shards:
                kept = _all_but(erased[shard.path], shard.count) if erased and shard.path in erased else None
                with self._changer.reading(shard):
                    self._copy(shard, kept, stream)
                    copies.append(shard if kept is None else self._described(shard, kept))
                edges.append(stream.end_piece())
                pending.retire(shard)
                self._changer.progress("Copying shards", next(self._copied), self._total)
            stream.finish()
        finally:
            stream.abandon()
        pending.add_shards(file, copies, edges)

    def _copy(self, shard: Shard, kept: Flags | None, stream: Any) -> None:
        """TFRecord records are copied as they are."""
        done = 0
        if self._view.format == "tfrecord":
            for block in self._opener.records(shard, self._view.compression):
                stream.write(
                    block.framed if kept is None else _some_of(block, kept[done : done + len(block)])
                )
                done += len(block)
            return
        for batch in self._reader_of(shard).read(shard):
            rows = np.arange(len(batch)) if kept is None else np.flatnonzero(kept[done : done + len(batch)])
            self._format.write(batch, [(stream, rows)] if len(rows) else [])
            done += len(batch)

    def _described(self, shard: Shard, kept: Flags) -> Shard:
        """With the statistics and the times of the rows that are left."""
        reader, times = self._reader_of(shard), self._times
        times_of = times.reader(shard) if times.are_stored(shard) else None
        accumulator, done = Accumulator(reader.features), 0
        edges_ms, fallbacks_ms = tuple[int, ...](), [np.empty(0, np.int64)]
        for batch in reader.read(shard):
            rows, done = np.flatnonzero(kept[done : done + len(batch)]), done + len(batch)
            accumulator.add(batch, rows)
            if times_of and len(times_ms := times_of(batch)[rows]):
                edges_ms += time_span(times_ms)
                if shard.fallback_rows:
                    time = reader.features[self._view.versions[shard.features_version].steps["time"]]
                    fallbacks_ms.append(times_ms[own_times_ms(batch, time)[rows] == NO_TIMESTAMP])
        described = msgspec.structs.replace(
            shard, count=int(kept.sum()), statistics=pack_statistics(accumulator.result())
        )
        if times_of is None:
            return described
        all_fallbacks_ms = np.concatenate(fallbacks_ms)
        return msgspec.structs.replace(
            described,
            min_timestamp_ms=min(edges_ms, default=None),
            max_timestamp_ms=max(edges_ms, default=None),
            fallback_rows=len(all_fallbacks_ms),
            fallback_times=pack_times(all_fallbacks_ms) if len(all_fallbacks_ms) else b"",
        )

    def _reader_of(self, shard: Shard) -> DatasetReader:
        version = shard.features_version
        if self._reader is None or self._reader[0] != version:
            self._reader = version, DatasetReader(self._view, self._view.features_at(version).names, version)
        return self._reader[1]


def _all_but(rows: Ints, total: int) -> Flags:
    kept = np.ones(total, np.bool_)
    kept[rows] = False
    return kept


def _some_of(block: Block, kept: Flags) -> bytes:
    """Each run of kept records is one slice."""
    edges = block.bounds[np.flatnonzero(np.diff(kept, prepend=False, append=False))].tolist()
    return b"".join(block.data[start:stop] for start, stop in list(pairwise(edges))[::2])


def rewrite_dead_letters(pending: PendingChange, old: DeadLetterFile, letters: Iterable[DeadLetter]) -> None:
    """These letters take the file's place."""
    file: StagedFile | None = None
    encoder, lines, reasons = msgspec.json.Encoder(), bytearray(), Counter[str]()
    for letter in letters:
        file = file or pending.new_file()
        if len(lines) >= _APPEND_BYTES:
            file.append(bytes(lines))
            lines.clear()
        lines += encoder.encode(letter) + b"\n"
        reasons[letter.reason] += 1
    pending.drop(old)
    if file:
        file.append(bytes(lines))
        pending.add_dead_letters(file, old, reasons)
