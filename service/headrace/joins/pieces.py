"""The other side of a join, decoded once and kept in a temporary file while the rows pass over it.

Every partition of the rows needs the same labels, and a shard may hold far more time than one step does.
"""

import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.features.arrow import ArrowConverter
from headrace.features.batch import Batch, Layout
from headrace.features.feature import FeatureSet
from headrace.features.gather import gather
from headrace.joins.inputs import InputDataset, Span, span_of
from headrace.kernels.jit import Ints
from headrace.shards.log.entry import Shard
from headrace.shards.stores.local import disk_errors

TIME, PLACE = "time", "place"

_ASSURED_BYTES = 2**28
_SPARE_SHARE = 4
"""The file starts afresh once it is this many times what the last step needed, and past the size above."""


def key_name(index: int) -> str:
    """In place of the feature's own, which then never reaches SQL."""
    return f"key{index}"


class KeyColumns:
    """Gives the keys and times of rows as Arrow. Text is compared as the bytes that it is."""

    def __init__(self, features: FeatureSet, names: Sequence[str]) -> None:
        untyped = [features[name].with_logical_type(None) for name in dict.fromkeys(names)]
        self._converter, self._names = ArrowConverter(untyped, "join", kept=names), names
        keys = [
            (key_name(index), self._converter.schema.field(name).type) for index, name in enumerate(names)
        ]
        self.schema = pa.schema([*keys, (TIME, pa.int64())])

    def of(self, batch: Batch, times_ms: Ints) -> Any:
        keys = self._converter.convert(batch)
        return pa.RecordBatch.from_arrays(
            [*map(keys.column, self._names), _array(times_ms)], schema=self.schema
        )


def with_places(keys: Any, first: int) -> Any:
    return keys.append_column(PLACE, _array(np.arange(first, first + len(keys))))


def _array(values: Ints) -> Any:
    """`pa.array` would import pandas."""
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])


class Piece(NamedTuple):
    """Consecutive rows of a shard, and where the file has them."""

    span: Span
    rows: int
    keys: range
    features: range


class Pieces:
    """For one version of a dataset's features. The file has no name, so a crash leaves nothing behind."""

    def __init__(self, source: InputDataset, key: Sequence[str], wanted: FeatureSet, folder: Path) -> None:
        self._source, self._folder, self._layout = source, folder, Layout(wanted)
        self._keys, self._reader = KeyColumns(source.features, key), source.reader([*key, *wanted.names])
        self.schema = self._keys.schema.append(pa.field(PLACE, pa.int64()))
        with disk_errors(folder):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._by_shard: dict[tuple[str, int], list[Piece]] = {}
        """By path and count, since an erasure changes only the count."""
        self._size = self._needed_bytes = 0

    def close(self) -> None:
        self._file.close()

    def has(self, shard: Shard) -> bool:
        return (shard.path, shard.count) in self._by_shard

    def make_room(self) -> None:
        """Call it before a step chooses its shards."""
        if self._size > max(_ASSURED_BYTES, _SPARE_SHARE * self._needed_bytes):
            self._by_shard, self._size = {}, self._file.truncate(0)

    def of(self, shards: Sequence[Shard]) -> list[Piece]:
        for shard in shards:
            if not self.has(shard):
                batches = self._source.read(self._reader, shard)
                self._by_shard[shard.path, shard.count] = [self._store(*each) for each in batches]
        pieces = [piece for shard in shards for piece in self._by_shard[shard.path, shard.count]]
        self._needed_bytes = sum(len(each.keys) + len(each.features) for each in pieces)
        return pieces

    def keys(self, pieces: Sequence[Piece]) -> Iterator[Any]:
        """Each row has its place among all those of the pieces."""
        place = 0
        for piece in pieces:
            yield with_places(pa.ipc.read_record_batch(self._read(piece.keys), self._keys.schema), place)
            place += piece.rows

    def rows(self, pieces: Sequence[Piece], places: Ints) -> Batch:
        """The places are in order."""
        ends = np.cumsum([0, *(each.rows for each in pieces)])
        edges, parts = places.searchsorted(ends), [Batch.blank(self._layout)]
        for index in np.flatnonzero(np.diff(edges)).tolist():
            batch = Batch(self._layout, *pickle.loads(self._read(pieces[index].features)))
            parts.append(gather([(batch, places[edges[index] : edges[index + 1]] - ends[index])]))
        return gather([(each, np.arange(len(each))) for each in parts])

    def _store(self, batch: Batch, times_ms: Ints) -> Piece:
        own = gather([(batch.select(self._layout), np.arange(len(batch)))])
        keys = self._append(self._keys.of(batch, times_ms).serialize())
        features = self._append(pickle.dumps((own.arena, own.slots, own.levels, own.heap)))
        return Piece(span_of(times_ms), len(batch), keys, features)

    def _append(self, data: Any) -> range:
        start, rest = self._size, memoryview(data)
        with disk_errors(self._folder):
            while rest:
                written = os.pwrite(self._file.fileno(), rest, self._size)
                self._size, rest = self._size + written, rest[written:]
        return range(start, self._size)

    def _read(self, place: range) -> bytes:
        with disk_errors(self._folder):
            return os.pread(self._file.fileno(), len(place), place.start)
