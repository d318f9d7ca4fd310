"""The Arrow columns that expressions read."""

from typing import Any

import numpy as np
import pyarrow as pa

from headrace.features.arrow import ArrowConverter, Flags
from headrace.features.batch import Batch
from headrace.features.feature import Feature
from headrace.features.from_arrow import validity_of

_DAY_SECONDS = 86_400
_YEAR_ONE, _YEAR_TEN_THOUSAND = -719_162, 2_932_897  # In days since 1970.
_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_LARGEST = 2**63 - 1  # DuckDB's infinity.


class SqlColumns(ArrowConverter):
    """A time that no calendar or clock has is null, since DuckDB would refuse the whole batch for it."""

    def _values(self, batch: Batch, feature: Feature, arrow_type: Any, kept: Flags | None) -> Any:
        array = super()._values(batch, feature, arrow_type, kept)
        if not (pa.types.is_temporal(arrow_type) and len(array)):
            return array
        values = np.frombuffer(array.buffers()[1], f"i{arrow_type.byte_width}", len(array))
        first, end = _limits(arrow_type)
        if (is_real := (values >= first) & (values < end)).all():
            return array
        buffers = np.packbits(is_real & validity_of(array), bitorder="little"), values * is_real
        return pa.Array.from_buffers(arrow_type, len(array), list(map(pa.py_buffer, buffers)))


def _limits(arrow_type: Any) -> tuple[int, int]:
    per_day = 1 if pa.types.is_date(arrow_type) else _DAY_SECONDS * _PER_SECOND[arrow_type.unit]
    if pa.types.is_time(arrow_type):
        return 0, per_day
    return max(_YEAR_ONE * per_day, 1 - _LARGEST), min(_YEAR_TEN_THOUSAND * per_day, _LARGEST)
