"""Arrow columns as a Batch, which undoes features/arrow.py. Importing this module loads pyarrow."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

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

_BYTE_BITS = 8


class ArrowImporter:
    """Takes the `wanted` features from the columns that the `stored` ones have."""

    def __init__(self, stored: FeatureSet, wanted: FeatureSet) -> None:
        self._layout = Layout(wanted)
        columns = column_features(stored)
        self.schema = pa.schema([(each.name, column_type(each)) for each in columns])
        self._values = [each for each in columns if each.name in wanted]
        self._masks = _mask_sources(columns, wanted)
        needed = {each.name for each in self._values} | {column for column, _ in self._masks.values()}
        self.columns = {index: each.name for index, each in enumerate(columns) if each.name in needed}
        self._levels: dict[int, tuple[str, int]] = {}
        for feature in wanted:
            column = self._masks[feature.name][0] if feature.name in self._masks else feature.name
            for depth, level in enumerate(self._layout.levels_of(feature)):
                self._levels[level] = column, depth
        self._filled = [each for each in wanted if each.fill is not None]

    def convert(self, table: Any, rows: int) -> Batch:
        """`table` gives each of the `columns` by name, and none is a slice. Raises ValueError."""
        arrays = {name: _by_depth(table[name]) for name in self.columns.values()}
        lists = {level: arrays[column][depth] for level, (column, depth) in sorted(self._levels.items())}
        if any(len(each[0]) != rows for each in arrays.values()):
            raise ValueError("its columns do not line up")
        counts = [rows, *(len(each.values) for each in lists.values())]
        batch = Batch.blank(self._layout, np.array(counts, np.int64))
        for level, array in lists.items():
            _assign(batch.row_splits(level), _buffer(array, 1, np.int32, len(array) + 1))
        for mask, (column, depth) in self._masks.items():
            _assign(batch.cells(mask), validity_of(arrays[column][depth]))
        heap = _Heap()
        for feature in self._values:
            _copy_values(batch, feature, arrays[feature.name][-1], heap)
        batch.heap = b"".join(heap.pieces)
        if _lacks_padding(batch):
            batch = gather([(batch, np.arange(rows))])
        for feature in self._filled:
            batch.fill_nulls(feature)
        return batch


def _mask_sources(columns: list[Feature], wanted: FeatureSet) -> dict[str, tuple[str, int]]:
    """For each wanted mask that has no column, a column and the depth at which its nulls show the mask."""
    sources = {}
    for column in sorted(columns, key=lambda each: each.name in wanted):  # One that is read anyway wins.
        for depth, mask in enumerate(masks_by_depth(column)):
            if mask is not None and mask in wanted:
                sources[mask] = column.name, depth
    return sources


def in_one_piece(column: Any) -> Any:
    """With no chunks, `combine_chunks` would import pandas."""
    chunks = column.chunks or [pa.nulls(0, column.type)]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def _by_depth(column: Any) -> list[Any]:
    """Each of a column's lists, outermost first, and then its values."""
    arrays = [in_one_piece(column) if isinstance(column, pa.ChunkedArray) else column]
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


def flags_of(array: Any) -> NDArray[np.bool_]:
    """The values of a boolean array. Under a null there may be either."""
    return _flags(array, 1)


def validity_of(array: Any) -> NDArray[np.bool_]:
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
        values: NDArray[Any] = flags_of(array)
    else:
        values = _buffer(array, 1, f"i{array.type.byte_width}", len(array))
        cells = cells.view(f"i{cells.itemsize}")  # As bits, so that clearing a null clears a NaN too.
    if array.null_count:  # Arrow leaves anything under a null.
        values = values * (batch.cells(feature.mask) if feature.mask else validity_of(array))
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
