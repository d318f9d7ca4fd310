"""Turns rows of a Batch into the NumPy arrays that a model takes."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.features.batch import Batch, Column
from headrace.features.feature import Feature
from headrace.kernels.jit import Ints
from headrace.readers.batcher import BatchSlices
from headrace.readers.options import Selection

Array = NDArray[Any] | Column
"""A dense feature, or a ragged one."""
Arrays = dict[str, Array]
NumpyBatch = Arrays | tuple[Arrays, Array] | tuple[Arrays, Array, Array]


def to_numpy(selection: Selection, slices: BatchSlices) -> list[NumpyBatch]:
    """Each array is a copy, so that keeping one does not keep the rows that were read with it."""
    batch, bounds = slices
    columns = [
        _cut(batch.features[name], _input(selection, batch, name), bounds) for name in selection.inputs
    ]
    inputs = [dict(zip(selection.inputs, arrays, strict=True)) for arrays in zip(*columns, strict=True)]
    if selection.label is None:
        return list(inputs)
    labels = _cut(selection.label, batch[selection.label.name], bounds)
    if selection.vocabulary:
        labels = [_with_numbers(label, selection.vocabulary) for label in labels]
    if selection.weight is None:
        return list(zip(inputs, labels, strict=True))
    weights = _cut(selection.weight, Column(row_weights(batch, selection.weight)), bounds)
    return list(zip(inputs, labels, weights, strict=True))


def row_weights(batch: Batch, weight: Feature) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):  # A double beyond float32 becomes infinite, as in TensorFlow.
        return batch.cells(weight.name).astype(np.float32)


def _input(selection: Selection, batch: Batch, name: str) -> Column:
    if (encoder := selection.encoders.get(name)) is None:
        return batch[name]
    feature = batch.features[name]
    row_splits = tuple(map(batch.row_splits, batch.layout.levels_of(feature)))
    return Column(encoder.numbers(batch, feature), row_splits)


def _number_words(words: NDArray[np.object_], vocabulary: dict[bytes, int]) -> Ints:
    try:
        numbers = map(vocabulary.__getitem__, words.ravel().tolist())
        return np.fromiter(numbers, np.int64, words.size).reshape(words.shape)
    except KeyError as unknown:
        raise HeadraceError(f"label_vocabulary lacks the label {unknown.args[0]!r}") from None


def _with_numbers(label: Array, vocabulary: dict[bytes, int]) -> Array:
    if isinstance(label, Column):
        return label._replace(values=_number_words(label.values, vocabulary))
    return _number_words(label, vocabulary)


def _cut(feature: Feature, column: Column, bounds: Ints) -> list[Array]:
    """Dense where every array around the feature has a fixed size, and otherwise ragged throughout."""
    edges = pairwise(bounds.tolist())
    if feature.shape is None:
        return [_ragged_rows(column, start, end) for start, end in edges]
    rows = column.values.reshape(-1, *feature.shape)
    return [rows[start:end].copy() for start, end in edges]


def _ragged_rows(column: Column, start: int, end: int) -> Column:
    row_splits = []
    for splits in column.row_splits:
        part = splits[start : end + 1]
        start, end = part[0], part[-1]
        row_splits.append(part - start)
    return Column(column.values[start:end].copy(), tuple(row_splits))
