"""A Batch as Arrow: a column for each feature, nulls in place of masks, and lists for arrays.

Nothing is lost, so that a Parquet shard can give the Batch back. Importing this module loads pyarrow.
"""

import logging
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.features.arrow_message import (
    AS_BITS,
    AS_BYTES,
    AS_INT32,
    AS_LISTS,
    AS_THEY_ARE,
    MessageWriter,
    Node,
    TooLarge,
)
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, Feature, Level, LogicalType
from headrace.features.row_time import MS_PER_SECOND
from headrace.kernels.columns import LEVEL, NO_SLOT, PARENT, SPLITS_SLOT
from headrace.kernels.jit import Bytes, Flags, Ints
from headrace.text import printable

logger = logging.getLogger(__name__)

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

_MAX_SECONDS = np.iinfo(np.int64).max // MS_PER_SECOND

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


class ArrowConverter:
    """Converts batches that hold at least these features and the masks around them."""

    def __init__(self, features: Iterable[Feature], source: str, kept: Container[str] = ()) -> None:
        """`source` starts a warning, to say whose data it is about."""
        self.columns = column_features(features, kept)
        self.schema = pa.schema([(each.name, column_type(each)) for each in self.columns])
        self._node_columns = [index for index, each in enumerate(self.columns) for _ in masks_by_depth(each)]
        self._in_seconds = [
            each for each in self.columns if each.logical_type == LogicalType.TIMESTAMP_SECONDS
        ]
        self._may_be_padded = any(_is_padded(array) for each in self.columns for array in each.levels)
        self._writer: tuple[Layout, MessageWriter] | None = None
        self._source = source
        self._warned: set[str] = set()

    def convert(self, batch: Batch) -> Any:
        """A `pyarrow.RecordBatch`. Its columns share one buffer, which holds nothing else."""
        if self._may_be_padded:
            batch = _without_padding(batch)
        if self._in_seconds:
            millis = {each.name: _seconds_as_millis(batch.cells(each.name)) for each in self._in_seconds}
            batch = _with_values(batch, millis)
        converted, highest_bytes = self._record_batch(batch)
        escaped = {}
        for node in (highest_bytes >= _NOT_ASCII.start).nonzero()[0]:
            feature = self.columns[column := self._node_columns[node]]
            if feature.logical_type == LogicalType.TEXT and (
                highest_bytes[node] >= _ESCAPE_LEAD_BYTE or not _is_valid(converted.column(column))
            ):
                escaped[feature.name] = self._escaped(batch, feature)
        return self._record_batch(_with_values(batch, escaped))[0] if escaped else converted

    def _record_batch(self, batch: Batch) -> tuple[Any, Ints]:
        if (known := self._writer) is None or known[0] is not batch.layout:
            nodes = [node for feature in self.columns for node in _nodes(feature, batch.layout)]
            known = self._writer = batch.layout, MessageWriter(nodes)
        try:
            message, highest_bytes = known[1].write(batch)
        except TooLarge as error:
            name = self.columns[self._node_columns[error.node]].name
            raise HeadraceError(
                f"{name!r} is too large for one Arrow array. Take fewer rows at a time"
            ) from None
        return pa.ipc.read_record_batch(message, self.schema), highest_bytes

    def _escaped(self, batch: Batch, feature: Feature) -> list[bytes]:
        originals = batch[feature.name].values
        texts = [each.decode(errors="surrogateescape").translate(_TO_ESCAPES) for each in originals]
        if feature.name not in self._warned and any(map(_ESCAPE.search, texts)):
            self._warned.add(feature.name)
            logger.warning(
                "%s: %s holds text that is not UTF-8. Arrow and Parquet show each such byte as the character "
                "U+%X plus the byte. Batches for training keep the original bytes",
                self._source,
                printable(feature.name),
                _ESCAPES,
            )
        return [each.encode() for each in texts]


def _nodes(feature: Feature, layout: Layout) -> Iterator[Node]:
    *list_masks, mask = (
        NO_SLOT if name is None else layout.features.index(name) for name in masks_by_depth(feature)
    )
    for level, list_mask in zip(layout.levels_of(feature), list_masks, strict=True):
        yield Node(AS_LISTS, layout.levels[level, SPLITS_SLOT], list_mask)
    yield Node(_form(feature), layout.features.index(feature.name), mask)


def _form(feature: Feature) -> int:
    if feature.dtype == DType.BYTES:
        return AS_BYTES
    if feature.dtype == DType.BOOL or feature.logical_type == LogicalType.BOOLEAN:
        return AS_BITS
    if feature.logical_type in (LogicalType.DATE, LogicalType.TIME_MILLIS):
        return AS_INT32  # The schema's `int` held it.
    return AS_THEY_ARE


def _is_padded(array: Level) -> bool:
    return array.size is not None and array.mask is not None


def _without_padding(batch: Batch) -> Batch:
    """Arrow has no items under a null, where a Batch pads an array of fixed size."""
    kept: dict[int, Flags] = {}
    lengths: dict[int, Ints] = {}
    for level, array in enumerate(batch.features.levels, 1):
        kept_parents = kept.get(batch.levels[level, PARENT])
        with_items = batch.cells(array.mask) if array.mask and _is_padded(array) else kept_parents
        lengths[level] = np.diff(batch.row_splits(level))
        if with_items is not None and not with_items.all():
            kept[level] = np.repeat(with_items, lengths[level])
            lengths[level] = _kept(lengths[level] * with_items, kept_parents)
    if not kept:
        return batch
    result = Batch.blank(batch.layout, np.array([len(batch), *(each.sum() for each in lengths.values())]))
    result.heap = batch.heap
    for level, each in lengths.items():
        np.cumsum(each, out=result.row_splits(level)[1:])
    for slot, name in enumerate(batch.features.names):
        result.cells(name)[:] = _kept(batch.cells(name), kept.get(batch.slots[slot, LEVEL]))
    return result


def _kept(values: NDArray[Any], kept: Flags | None) -> NDArray[Any]:
    return values if kept is None else values[kept]


def _with_values(batch: Batch, values_by_name: Mapping[str, Any]) -> Batch:
    changed = replace(batch, arena=batch.arena.copy())
    changed.assign(values_by_name)
    return changed


def _is_valid(array: Any) -> bool:
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def may_hold_escapes(data: Bytes) -> bool:
    """Ordinary text has no byte as high as the first of an escape."""
    return bool(data.max(initial=0) >= _ESCAPE_LEAD_BYTE)


def unescaped(text: str) -> bytes:
    return text.translate(_FROM_ESCAPES).encode(errors="surrogateescape")


def _seconds_as_millis(seconds: Ints) -> Ints:
    """Seconds that would overflow are no real time. To be told from real ones, they lose their last zeros."""
    millis = seconds * MS_PER_SECOND
    for index in np.flatnonzero((seconds > _MAX_SECONDS) | (seconds < -_MAX_SECONDS)):
        millis[index] = seconds[index]
        while millis[index] % MS_PER_SECOND == 0:
            millis[index] //= MS_PER_SECOND
    return millis


def millis_as_seconds(millis: Ints) -> Ints:
    """Undoes `_seconds_as_millis`."""
    seconds = millis // MS_PER_SECOND
    for index in np.flatnonzero(millis % MS_PER_SECOND):
        seconds[index] = millis[index]
        while -_MAX_SECONDS <= seconds[index] <= _MAX_SECONDS:
            seconds[index] *= MS_PER_SECOND
    return seconds
