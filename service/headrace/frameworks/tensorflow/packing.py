"""Packs rows of a Batch into a few byte strings, and unpacks them into tensors in the graph.

Every tensor that crosses from Python into TensorFlow has a cost, so a batch crosses as one short vector
of strings, whatever the number of features. Its first string holds the length of every column, and its
last the text of the bytes features. Each one between holds the columns of one kind of cell, end to end.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from headrace.features.batch import Batch, Layout
from headrace.frameworks.tensorflow.tensors import Tensor, Tensors, shaped
from headrace.kernels.columns import (
    BOOL,
    COUNT,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    KIND,
    LEVEL,
    PARENT,
    ROWS,
    SPAN,
    SPLIT,
    SPLITS_SLOT,
    WIDTH,
    WORD,
    cell,
    first_item,
    get_span,
)
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import copy, load, store
from headrace.readers.encoding import EncodedLayout, Encoder

Packed = NDArray[np.object_]
"""Byte strings, with a row for each batch."""

_FIRST, _LAST = range(2)
_PACKED_TYPES = {
    BOOL: tf.bool,
    INT32: tf.int32,
    INT64: tf.int64,
    FLOAT32: tf.float32,
    FLOAT64: tf.float64,
    SPAN: tf.int64,
    SPLIT: tf.int64,
}


class Packer:
    """Packs the named features, or all of them. The column of a bytes feature holds its values' lengths."""

    def __init__(
        self,
        layout: Layout,
        names: Iterable[str] | None = None,
        encoders: Mapping[str, Encoder] | None = None,
    ) -> None:
        names = list(layout.features.names if names is None else names)
        self._encoded = EncodedLayout(layout.features.subset(names), encoders or {})
        self.layout = layout = self._encoded.layout
        self.features = [layout.features[name] for name in names]
        levels = {level for feature in self.features for level in layout.levels_of(feature)}
        slots = [layout.features.index(feature.name) for feature in self.features]
        slots += [int(layout.levels[level, SPLITS_SLOT]) for level in sorted(levels)]
        self.slots_by_kind: dict[int, list[int]] = {}
        for slot in slots:
            self.slots_by_kind.setdefault(int(layout.slots[slot, KIND]), []).append(slot)
        self.strings_per_batch = 1 + len(self.slots_by_kind) + 1
        self._order = np.array([slot for group in self.slots_by_kind.values() for slot in group], np.int64)

    def pack(self, batch: Batch, bounds: Ints | None = None) -> Packed:
        """Batch i holds rows `bounds[i]` up to `bounds[i + 1]`. By default there is one, with every row.

        The batch may have any layout, as long as it has the named features.
        """
        batch = self._encoded.convert(batch)
        bounds = np.array([0, len(batch)] if bounds is None else bounds, np.int64)
        count = len(bounds) - 1
        columns = (batch.arena, batch.slots, batch.levels, as_bytes(batch.heap))
        out = np.empty(_most_bytes(columns, self._order, count), np.uint8)
        edges = np.zeros(count * self.strings_per_batch + 1, np.int64)
        _pack(columns, self._order, bounds, np.empty((len(batch.levels), 2), np.int64), out, edges)
        view = out.data
        # An array of objects, because NumPy's own strings lose their trailing zero bytes.
        strings = np.array([view[start:end].tobytes() for start, end in pairwise(edges.tolist())], object)
        return strings.reshape(count, self.strings_per_batch)


@kernel
def _most_bytes(columns: tuple[Bytes, Ints, Ints, Bytes], order: Ints, batches: int) -> int:
    arena, slots, levels, _ = columns
    total = 0
    for slot in order:
        items = levels[slots[slot, LEVEL], COUNT]
        # In each batch a column states its length, and row splits begin with a zero.
        total += items * slots[slot, WIDTH] + batches * 2 * WORD
        if slots[slot, KIND] == SPAN:
            for item in range(items):
                total += get_span(arena, slots, slot, item)[1]
    return total


@helper
def _put_column(out: Bytes, pos: int, arena: Bytes, slots: Ints, slot: int, first: int, last: int) -> int:
    if slots[slot, KIND] == SPAN:
        for item in range(first, last):
            store(out, pos, np.int64(get_span(arena, slots, slot, item)[1]))
            pos += WORD
    elif slots[slot, KIND] == SPLIT:
        base = load(arena, cell(slots, slot, first - 1), np.int64)
        for item in range(first - 1, last):
            store(out, pos, np.int64(load(arena, cell(slots, slot, item), np.int64) - base))
            pos += WORD
    else:
        size = (last - first) * slots[slot, WIDTH]
        copy(out, pos, arena, cell(slots, slot, first), size)
        pos += size
    return pos


@helper
def _put_text(
    out: Bytes, pos: int, columns: tuple[Bytes, Ints, Ints, Bytes], order: Ints, ranges: Ints
) -> int:
    arena, slots, _, heap = columns
    for slot in order:
        if slots[slot, KIND] == SPAN:
            for item in range(ranges[slots[slot, LEVEL], _FIRST], ranges[slots[slot, LEVEL], _LAST]):
                start, length = get_span(arena, slots, slot, item)
                copy(out, pos, heap, start, length)
                pos += length
    return pos


@kernel
def _pack(
    columns: tuple[Bytes, Ints, Ints, Bytes], order: Ints, bounds: Ints, ranges: Ints, out: Bytes, edges: Ints
) -> None:
    """Write the strings end to end, and record in `edges` where each one ends."""
    arena, slots, levels, _ = columns
    strings = 0
    for batch in range(len(bounds) - 1):
        for edge in (_FIRST, _LAST):
            ranges[ROWS, edge] = bounds[batch + edge]
            for level in range(1, len(levels)):
                parent_item = ranges[levels[level, PARENT], edge]
                ranges[level, edge] = first_item(arena, slots, levels, level, parent_item)
        lengths_at = edges[strings]
        pos, kind = lengths_at + len(order) * WORD, -1
        for index, slot in enumerate(order):
            if slots[slot, KIND] != kind:
                kind = slots[slot, KIND]
                strings += 1
                edges[strings] = pos
            first, last = ranges[slots[slot, LEVEL], _FIRST], ranges[slots[slot, LEVEL], _LAST]
            store(out, lengths_at + index * WORD, np.int64(last - first + (kind == SPLIT)))
            pos = _put_column(out, pos, arena, slots, slot, first, last)
        edges[strings + 1] = pos
        edges[strings + 2] = _put_text(out, pos, columns, order, ranges)
        strings += 2


def unpack(packer: Packer, strings: Tensor) -> Tensors:
    """The tensors of one row of `packer.pack(...)`."""
    if not packer.features:
        return {}
    header, *groups, text = tf.unstack(strings, packer.strings_per_batch)
    group_sizes = [len(slots) for slots in packer.slots_by_kind.values()]
    lengths = tf.split(_numbers(header, tf.int64), group_sizes)
    by_slot: dict[int, Tensor] = {}
    for (kind, slots), group, sizes in zip(packer.slots_by_kind.items(), groups, lengths, strict=True):
        values = _numbers(group, _PACKED_TYPES[kind])
        if kind == SPAN:
            values = tf.strings.substr(text, tf.cumsum(values, exclusive=True), values)
            values.set_shape([None])
        by_slot.update(zip(slots, tf.split(values, sizes, num=len(slots)), strict=True))

    layout = packer.layout
    return {
        feature.name: shaped(
            feature,
            by_slot[layout.features.index(feature.name)],
            [by_slot[layout.levels[level, SPLITS_SLOT]] for level in layout.levels_of(feature)],
        )
        for feature in packer.features
    }


def _numbers(raw: Tensor, dtype: Any) -> Tensor:
    numbers = tf.io.decode_raw(raw, dtype)
    numbers.set_shape([None])
    return numbers
