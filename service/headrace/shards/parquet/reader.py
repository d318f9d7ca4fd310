"""Reads Parquet shards back into the batches that were written, a row group at a time."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace.config import Compression
from headrace.errors import DamagedFile
from headrace.features.arrow import (
    column_features,
    column_type,
    masks_by_depth,
    may_hold_escapes,
    millis_as_seconds,
    unescaped,
)
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, Feature, FeatureSet, LogicalType
from headrace.features.gather import gather
from headrace.shards.parquet.checksums import CheckedFile
from headrace.text import printable

# Columns that lie this close are read together, since each read may be a request to an object store.
_LARGEST_GAP_BYTES = 256 * 1024
_BYTE_BITS = 8


class ParquetReader:
    """shards/format.py describes it, as a ShardReader."""

    def __init__(self, stored: FeatureSet, wanted: FeatureSet, compression: Compression) -> None:
        self._layout = Layout(wanted)
        columns = column_features(stored)
        self._schema = pa.schema([(each.name, column_type(each)) for each in columns])
        self._values = [each for each in columns if each.name in wanted]
        self._masks = _mask_sources(columns, wanted)
        needed = {each.name for each in self._values} | {column for column, _ in self._masks.values()}
        self._columns = {index: each.name for index, each in enumerate(columns) if each.name in needed}
        self._levels: dict[int, tuple[str, int]] = {}
        for feature in wanted:
            column = self._masks[feature.name][0] if feature.name in self._masks else feature.name
            for depth, level in enumerate(self._layout.levels_of(feature)):
                self._levels[level] = column, depth
        self._filled = [each for each in wanted if each.fill is not None]

    def read(self, file: BinaryIO, name: str, skip: int = 0) -> Generator[Batch, None, None]:
        with _damage_of(name):
            groups = _RowGroups(file)
            if not groups.schema.equals(self._schema):
                raise ValueError("its columns are not the dataset's features")
            for index, rows in enumerate(groups.row_counts):
                if skip < rows:
                    batch = self._to_batch(groups.read(index, self._columns), rows)
                    yield gather([(batch, np.arange(skip, rows))]) if skip else batch
                skip = max(0, skip - rows)

    def _to_batch(self, table: Any, rows: int) -> Batch:
        arrays = {name: _by_depth(table[name]) for name in self._columns.values()}
        lists = {level: arrays[column][depth] for level, (column, depth) in sorted(self._levels.items())}
        if any(len(each[0]) != rows for each in arrays.values()):
            raise ValueError("its columns do not line up")
        counts = [rows, *(len(each.values) for each in lists.values())]
        batch = Batch.blank(self._layout, np.array(counts, np.int64))
        for level, array in lists.items():
            _assign(batch.row_splits(level), _buffer(array, 1, np.int32, len(array) + 1))
        for mask, (column, depth) in self._masks.items():
            _assign(batch.cells(mask), _validity(arrays[column][depth]))
        heap = _Heap()
        for feature in self._values:
            _copy_values(batch, feature, arrays[feature.name][-1], heap)
        batch.heap = b"".join(heap.pieces)
        if _lacks_padding(batch):
            batch = gather([(batch, np.arange(rows))])
        for feature in self._filled:
            batch.fill_nulls(feature)
        return batch


def count_rows(file: BinaryIO, name: str) -> int:
    """Decodes every page, and checks every checksum."""
    with _damage_of(name):
        groups = _RowGroups(file)
        columns = dict(enumerate(groups.schema.names))
        return sum(len(groups.read(index, columns)) for index in range(len(groups.row_counts)))


class _RowGroups:
    def __init__(self, file: BinaryIO) -> None:
        checked = CheckedFile(file)
        self._source = _Prefetching(checked)
        self._metadata = pq.read_metadata(pa.BufferReader(checked.footer))
        self._parquet = pq.ParquetFile(self._source, metadata=self._metadata, pre_buffer=False)
        self.schema = self._parquet.schema_arrow
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self.row_counts: list[int] = [group.num_rows for group in groups]

    def read(self, index: int, names_by_column: dict[int, str]) -> Any:
        group = self._metadata.row_group(index)
        self._source.prefetch([_byte_range(group.column(column)) for column in names_by_column])
        table = self._parquet.read_row_group(index, list(names_by_column.values()), use_threads=False)
        self._source.prefetch([])
        return table


@contextmanager
def _damage_of(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        # pyarrow's own OSErrors have no number.
        if isinstance(error, FileNotFoundError | MemoryError) or getattr(error, "errno", None):
            raise
        raise DamagedFile(f"{name} is damaged: {printable(str(error).strip())}") from None


def _mask_sources(columns: list[Feature], wanted: FeatureSet) -> dict[str, tuple[str, int]]:
    """For each wanted mask that has no column, a column and the depth at which its nulls show the mask."""
    sources = {}
    for column in sorted(columns, key=lambda each: each.name in wanted):  # One that is read anyway wins.
        for depth, mask in enumerate(masks_by_depth(column)):
            if mask is not None and mask in wanted:
                sources[mask] = column.name, depth
    return sources


def _byte_range(chunk: Any) -> range:
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


class _Prefetching:
    """The file that pyarrow reads. pyarrow can join nearby reads by itself, but only on its own threads."""

    closed = False

    def __init__(self, file: CheckedFile) -> None:
        self._file, self._position = file, 0
        self._pieces: list[tuple[int, memoryview]] = []

    def prefetch(self, ranges: list[range]) -> None:
        """Hold these bytes, which are in order, in place of any others."""
        joined: list[range] = []
        for each in ranges:
            is_near = joined and each.start - joined[-1].stop <= _LARGEST_GAP_BYTES
            joined.append(range(joined.pop().start, each.stop) if is_near else each)
        self._pieces = [(each.start, self._file.read(each.start, each.stop)) for each in joined]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._file.size if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> memoryview:
        at, self._position = self._position, self._position + size
        for start, piece in self._pieces:
            if start <= at and at + size <= start + len(piece):
                return piece[at - start : at - start + size]
        return self._file.read(at, at + size)


def _by_depth(column: Any) -> list[Any]:
    """Each of a column's lists, outermost first, and then its values."""
    arrays = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()]
    while isinstance(arrays[-1], pa.ListArray):
        arrays.append(arrays[-1].values)
    return arrays


def _buffer(array: Any, index: int, dtype: Any, count: int) -> NDArray[Any]:
    """Straight from a buffer, since `to_numpy` would turn nulls into NaN and import pandas."""
    buffer = array.buffers()[index]
    return np.frombuffer(buffer, dtype, count) if buffer else np.zeros(count, dtype)


def _flags(array: Any, index: int) -> NDArray[np.bool_]:
    bits = _buffer(array, index, np.uint8, -(-len(array) // _BYTE_BITS))
    return np.unpackbits(bits, count=len(array), bitorder="little").view(np.bool_)


def _validity(array: Any) -> NDArray[np.bool_]:
    return _flags(array, 0) if array.null_count else np.ones(len(array), np.bool_)


def _assign(cells: NDArray[Any], values: NDArray[Any]) -> None:
    if len(cells) != len(values):
        raise ValueError("its columns do not line up")
    cells[:] = values


class _Heap:
    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self._size = 0

    def add(self, spans: NDArray[np.int64], offsets: NDArray[Any], data: Any) -> None:
        _assign(spans[:, 0], offsets[:-1] + np.int64(self._size))
        _assign(spans[:, 1], np.diff(offsets))
        self.pieces.append(data)
        self._size += len(data)


def _copy_values(batch: Batch, feature: Feature, array: Any, heap: _Heap) -> None:
    cells = batch.cells(feature.name)
    if feature.dtype == DType.BYTES:
        heap.add(cells, *_offsets_and_data(array))
        return
    if feature.dtype == DType.BOOL or feature.logical_type == LogicalType.BOOLEAN:
        values: NDArray[Any] = _flags(array, 1)
    else:
        values = _buffer(array, 1, f"i{array.type.byte_width}", len(array))
        cells = cells.view(f"i{cells.itemsize}")  # As bits, so that clearing a null clears a NaN too.
    if array.null_count:  # Arrow leaves anything under a null.
        values = values * (batch.cells(feature.mask) if feature.mask else _validity(array))
    is_seconds = feature.logical_type == LogicalType.TIMESTAMP_SECONDS
    _assign(cells, millis_as_seconds(values) if is_seconds else values)


def _offsets_and_data(array: Any) -> tuple[NDArray[Any], Any]:
    offsets = _buffer(array, 1, np.int32, len(array) + 1)
    data = _buffer(array, 2, np.uint8, offsets[-1])
    if isinstance(array, pa.StringArray) and may_hold_escapes(data):
        originals = [unescaped(each or "") for each in array.to_pylist()]
        return np.cumsum([0, *map(len, originals)]), b"".join(originals)
    return offsets, data


def _lacks_padding(batch: Batch) -> bool:
    """Whether an array of fixed size is null somewhere. `gather` pads those."""
    return any(
        array.size and (np.diff(batch.row_splits(level)) != array.size).any()
        for level, array in enumerate(batch.features.levels, 1)
    )
