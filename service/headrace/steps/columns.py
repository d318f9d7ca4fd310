"""The Arrow columns that expressions read."""

from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.features.arrow import ArrowConverter, value_type
from headrace.features.batch import Batch
from headrace.features.feature import Feature
from headrace.features.from_arrow import validity_of

_DAY_SECONDS = 86_400
_YEAR_ONE, _YEAR_TEN_THOUSAND = -719_162, 2_932_897  # In days since 1970.
_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_LARGEST = 2**63 - 1  # DuckDB's infinity.


class SqlColumns(ArrowConverter):
    """A time that no calendar or clock has is null, since DuckDB would refuse the whole batch for it."""

    def __init__(self, features: Iterable[Feature], source: str, kept: Container[str] = ()) -> None:
        super().__init__(features, source, kept)
        self._times = [i for i, each in enumerate(self.columns) if pa.types.is_temporal(value_type(each))]

    def convert(self, batch: Batch) -> Any:
        converted = super().convert(batch)
        for index in self._times:
            column = converted.column(index)
            if (real := _real_times(column)) is not column:
                converted = converted.set_column(index, self.schema.field(index), real)
        return converted


def _real_times(array: Any) -> Any:
    """It is this very array if all its times are real."""
    if pa.types.is_list(array.type):
        items = array.values
        if (real := _real_times(items)) is items:
            return array
        return pa.Array.from_buffers(array.type, len(array), array.buffers()[:2], children=[real])
    if not len(array):
        return array
    values = np.frombuffer(array.buffers()[1], f"i{array.type.byte_width}", len(array))
    first, end = _limits(array.type)
    if (is_real := (values >= first) & (values < end)).all():
        return array
    buffers = np.packbits(is_real & validity_of(array), bitorder="little"), values * is_real
    return pa.Array.from_buffers(array.type, len(array), list(map(pa.py_buffer, buffers)))


def _limits(arrow_type: Any) -> tuple[int, int]:
    per_day = 1 if pa.types.is_date(arrow_type) else _DAY_SECONDS * _PER_SECOND[arrow_type.unit]
    if pa.types.is_time(arrow_type):
        return 0, per_day
    return max(_YEAR_ONE * per_day, 1 - _LARGEST), min(_YEAR_TEN_THOUSAND * per_day, _LARGEST)
