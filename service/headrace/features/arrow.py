"""A Batch as Arrow: a column for each feature, nulls in place of masks, and lists for arrays.

Nothing is lost, so that a Parquet shard can give the Batch back. Importing this module loads pyarrow.
"""

import logging
import re
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.features.batch import Batch
from headrace.features.feature import DType, Feature, LogicalType
from headrace.features.strings import copy_spans
from headrace.kernels.jit import Bytes, Ints, as_bytes
from headrace.text import printable

logger = logging.getLogger(__name__)

Flags = NDArray[np.bool_]

_PLAIN_TYPES = {
    DType.BOOL: pa.bool_(),
    DType.INT32: pa.int32(),
    DType.INT64: pa.int64(),
    DType.FLOAT32: pa.float32(),
    DType.FLOAT64: pa.float64(),
    DType.BYTES: pa.binary(),
}
_LOGICAL_TYPES = {
    LogicalType.TEXT: pa.string(),
    LogicalType.BOOLEAN: pa.bool_(),
    LogicalType.DATE: pa.date32(),
    LogicalType.TIME_MILLIS: pa.time32("ms"),
    LogicalType.TIME_MICROS: pa.time64("us"),
    LogicalType.TIMESTAMP_SECONDS: pa.timestamp("ms", "UTC"),  # Parquet has no coarser unit.
    LogicalType.TIMESTAMP_MILLIS: pa.timestamp("ms", "UTC"),
    LogicalType.TIMESTAMP_MICROS: pa.timestamp("us", "UTC"),
    LogicalType.TIMESTAMP_NANOS: pa.timestamp("ns", "UTC"),
    LogicalType.LOCAL_TIMESTAMP_MILLIS: pa.timestamp("ms"),
    LogicalType.LOCAL_TIMESTAMP_MICROS: pa.timestamp("us"),
    LogicalType.LOCAL_TIMESTAMP_NANOS: pa.timestamp("ns"),
}
_MAX_OFFSET = np.iinfo(np.int32).max

_MS_PER_SECOND = 1000
_MAX_SECONDS = np.iinfo(np.int64).max // _MS_PER_SECOND

# A byte that is not part of valid UTF-8 becomes the private-use character _ESCAPES + byte.
_ESCAPES = 0x10FE00
_SURROGATES = 0xDC00  # Where Python's `surrogateescape` puts such bytes.
_NOT_ASCII = range(0x80, 0x100)
_ESCAPE_LEAD_BYTE = chr(_ESCAPES).encode()[0]
_ESCAPE = re.compile(f"[{chr(_ESCAPES + _NOT_ASCII[0])}-{chr(_ESCAPES + _NOT_ASCII[-1])}]")
_TO_ESCAPES = {_SURROGATES + byte: chr(_ESCAPES + byte) for byte in _NOT_ASCII} | {
    # Text that already holds such a character has that character's bytes escaped.
    _ESCAPES + byte: "".join(chr(_ESCAPES + each) for each in chr(_ESCAPES + byte).encode())
    for byte in _NOT_ASCII
}
_FROM_ESCAPES = {_ESCAPES + byte: _SURROGATES + byte for byte in _NOT_ASCII}


def masks_by_depth(feature: Feature) -> list[str | None]:
    """The mask that gives the nulls of each of a column's lists, outermost first, and then of its values."""
    return [*(level.mask for level in feature.levels), feature.mask]


def column_features(features: Iterable[Feature], kept: Container[str] = ()) -> list[Feature]:
    """All but the masks that another column shows as its nulls. Those in `kept` stay even so.

    The mask of a record whose fields are all nullable stays, or it would look like a record of nulls.
    """
    columns: list[Feature] = []
    shown: set[str | None] = set()
    for feature in reversed(list(features)):  # A mask comes before all that it covers.
        if feature.name not in shown or feature.name in kept:
            columns.append(feature)
            shown.update(masks_by_depth(feature))
    return columns[::-1]


def value_type(feature: Feature) -> Any:
    return _LOGICAL_TYPES[feature.logical_type] if feature.logical_type else _PLAIN_TYPES[feature.dtype]


def column_type(feature: Feature) -> Any:
    """An array of fixed size is a plain list too, since not every tool takes nulls in fixed-size lists."""
    arrow_type = value_type(feature)
    for _ in feature.levels:
        arrow_type = pa.list_(arrow_type)
    return arrow_type


class _Lists(NamedTuple):
    """One array, as every column inside it has it."""

    length: int
    buffers: list[Any]
    kept_items: Flags | None
    """Arrow has no items under a null, so padding is left out. None if there is none."""


class ArrowConverter:
    """Converts batches that hold at least these features and the masks around them."""

    def __init__(self, features: Iterable[Feature], source: str, kept: Container[str] = ()) -> None:
        """`source` starts a warning, to say whose data it is about."""
        self.columns = column_features(features, kept)
        self.schema = pa.schema([(each.name, column_type(each)) for each in self.columns])
        self._types = [value_type(each) for each in self.columns]
        self._source = source
        self._warned: set[str] = set()

    def convert(self, batch: Batch) -> Any:
        """A `pyarrow.RecordBatch`, which shares the batch's numbers."""
        arrays = []
        lists_by_level: dict[int, _Lists] = {}
        for feature, arrow_type in zip(self.columns, self._types, strict=True):
            around = _lists_around(batch, feature, lists_by_level)
            array = self._values(batch, feature, arrow_type, around[-1].kept_items if around else None)
            for lists in reversed(around):
                array = pa.Array.from_buffers(
                    pa.list_(array.type), lists.length, lists.buffers, children=[array]
                )
            arrays.append(array)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _values(self, batch: Batch, feature: Feature, arrow_type: Any, kept: Flags | None) -> Any:
        values, validity = _kept(batch.cells(feature.name), kept), _validity(batch, feature.mask, kept)
        if feature.dtype == DType.BYTES:
            offsets, data = _packed(feature, values, batch.heap)
            buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(data)]
            array = pa.Array.from_buffers(arrow_type, len(values), buffers)
            is_text = feature.logical_type == LogicalType.TEXT
            return self._escaped(feature, array) if is_text and _may_need_escapes(array, data) else array
        return pa.Array.from_buffers(arrow_type, len(values), [validity, _numbers(feature, values)])

    def _escaped(self, feature: Feature, array: Any) -> Any:
        originals = array.view(pa.binary()).to_pylist()
        texts = [each and each.decode(errors="surrogateescape").translate(_TO_ESCAPES) for each in originals]
        if feature.name not in self._warned and any(each and _ESCAPE.search(each) for each in texts):
            self._warned.add(feature.name)
            logger.warning(
                "%s: %s holds text that is not UTF-8. Arrow and Parquet show each such byte as the character "
                "U+%X plus the byte. Batches for training keep the original bytes",
                self._source,
                printable(feature.name),
                _ESCAPES,
            )
        return pa.array(texts, pa.string())


def _lists_around(batch: Batch, feature: Feature, known: dict[int, _Lists]) -> list[_Lists]:
    around: list[_Lists] = []
    for array, level in zip(feature.levels, batch.layout.levels_of(feature), strict=True):
        if level not in known:
            splits, kept = batch.row_splits(level), around[-1].kept_items if around else None
            is_padded = array.size is not None and array.mask is not None
            with_items = batch.cells(array.mask) if array.mask and is_padded else kept
            kept_items = None
            if with_items is not None and not with_items.all():
                lengths = np.diff(splits)
                kept_items = np.repeat(with_items, lengths)
                splits = np.concatenate([[0], np.cumsum(_kept(lengths * with_items, kept))])
            buffers = [_validity(batch, array.mask, kept), pa.py_buffer(_offsets(feature, splits))]
            known[level] = _Lists(len(splits) - 1, buffers, kept_items)
        around.append(known[level])
    return around


def _kept(values: NDArray[Any], kept: Flags | None) -> NDArray[Any]:
    return values if kept is None else values[kept]


def _validity(batch: Batch, mask: str | None, kept: Flags | None) -> Any:
    return None if mask is None else _bits(_kept(batch.cells(mask), kept))


def _bits(flags: Flags) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _numbers(feature: Feature, values: NDArray[Any]) -> Any:
    if feature.dtype == DType.BOOL or feature.logical_type == LogicalType.BOOLEAN:
        return _bits(values.astype(np.bool_, copy=False))
    if feature.logical_type in (LogicalType.DATE, LogicalType.TIME_MILLIS):
        return pa.py_buffer(values.astype(np.int32, copy=False))  # The schema's `int` held it.
    if feature.logical_type == LogicalType.TIMESTAMP_SECONDS:
        return pa.py_buffer(_seconds_as_millis(values))
    return pa.py_buffer(values)


def _offsets(feature: Feature, splits: Ints) -> NDArray[np.int32]:
    if splits[-1] > _MAX_OFFSET:
        raise HeadraceError(f"{feature.name!r} is too large for one Arrow array. Take fewer rows at a time")
    return splits.astype(np.int32)


def _packed(feature: Feature, spans: Ints, heap: bytes) -> tuple[NDArray[np.int32], Bytes]:
    """Return (offsets, data), with the spans' bytes one after another."""
    splits = np.zeros(len(spans) + 1, np.int64)
    np.cumsum(spans[:, 1], out=splits[1:])
    offsets, data = _offsets(feature, splits), np.empty(splits[-1], np.uint8)
    copy_spans(data, splits, as_bytes(heap), spans)
    return offsets, data


def _may_need_escapes(text: Any, data: Bytes) -> bool:
    if data.max(initial=0) < _NOT_ASCII.start:
        return False
    if may_hold_escapes(data):
        return True
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        return True
    return False


def may_hold_escapes(data: Bytes) -> bool:
    """Ordinary text has no byte as high as the first of an escape."""
    return bool(data.max(initial=0) >= _ESCAPE_LEAD_BYTE)


def unescaped(text: str) -> bytes:
    return text.translate(_FROM_ESCAPES).encode(errors="surrogateescape")


def _seconds_as_millis(seconds: Ints) -> Ints:
    """Seconds that would overflow are no real time. To be told from real ones, they lose their last zeros."""
    millis = seconds * _MS_PER_SECOND
    for index in np.flatnonzero((seconds > _MAX_SECONDS) | (seconds < -_MAX_SECONDS)):
        millis[index] = seconds[index]
        while millis[index] % _MS_PER_SECOND == 0:
            millis[index] //= _MS_PER_SECOND
    return millis


def millis_as_seconds(millis: Ints) -> Ints:
    """Undoes `_seconds_as_millis`."""
    seconds = millis // _MS_PER_SECOND
    for index in np.flatnonzero(millis % _MS_PER_SECOND):
        seconds[index] = millis[index]
        while -_MAX_SECONDS <= seconds[index] <= _MAX_SECONDS:
            seconds[index] *= _MS_PER_SECOND
    return seconds
