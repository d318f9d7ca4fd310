"""Holds a decoded Batch, of any format, to the `shape` and `fill` overrides."""

import numpy as np

from headrace.errors import Fault, Reason
from headrace.features.batch import Batch
from headrace.features.feature import DType, Feature
from headrace.kernels.columns import PARENT, ROWS
from headrace.kernels.jit import Ints
from headrace.text import counted


def check_shapes(batch: Batch) -> tuple[dict[int, Fault], bool]:
    """Return the rows that have an array of the wrong length, and whether a null array needs padding."""
    faults: dict[int, Fault] = {}
    needs_padding = False
    for level, array in enumerate(batch.features.levels, 1):
        if array.size is None:
            continue
        lengths = np.diff(batch.row_splits(level))
        wrong = np.flatnonzero(lengths != array.size)
        if array.mask is not None:
            present = batch.cells(array.mask)[wrong]
            needs_padding |= not present.all()
            wrong = wrong[present]
        rows = _rows_holding(batch, int(batch.levels[level, PARENT]), wrong)
        for row, length in zip(rows.tolist(), lengths[wrong].tolist(), strict=True):
            if row not in faults:
                detail = f"{array.name} has {counted(length, 'item')}, and its shape says {array.size:,}"
                faults[row] = Fault(Reason.WRONG_SHAPE, detail)
    return faults, needs_padding


def _rows_holding(batch: Batch, level: int, items: Ints) -> Ints:
    while level != ROWS:
        items = np.searchsorted(batch.row_splits(level), items, side="right") - 1
        level = batch.levels[level, PARENT]
    return items


def fill_nulls(batch: Batch, feature: Feature) -> None:
    cells, nulls = batch.cells(feature.name), batch.nulls(feature)
    if feature.dtype == DType.BYTES:
        filler = str(feature.fill).encode()
        cells[nulls] = len(batch.heap), len(filler)
        batch.heap += filler
    else:
        cells[nulls] = np.array(feature.fill).astype(cells.dtype)
