"""Decodes Debezium's change events in two passes: one finds each event's row, and the next reads the rows.

So only one of `before` and `after` is read, and the second pass knows the columns by their own names.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.config import Limits
from headrace.decode.driver import too_large
from headrace.decode.envelope.dialect import Dialect, row_owners
from headrace.decode.format import SKIP, Bodies, BodyDecoder, Plan, Rows, SchemaSource
from headrace.errors import Fault, Reason
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, FeatureSet, LogicalType
from headrace.features.naming import FieldPath
from headrace.kernels.jit import Ints, as_bytes

OP = FieldPath("cdc-op").feature(DType.BYTES, LogicalType.TEXT)

_EVENT_LAYOUT = Layout(
    FeatureSet(
        feature
        for path in map(FieldPath, ("before", "after", "op"))
        for feature in (path.mask_feature(), path.present().feature(DType.BYTES))
    )
)
_DELETE = ord("d")
_ROW_OPS = list(b"cudr")
_NO_OP, _LONGER_OP = -1, -2
_NO_ROW = {
    **dict.fromkeys(_ROW_OPS, "it is a change event whose `after` is null, so it holds no row"),
    _DELETE: "it is a delete whose `before` is null, so it holds no row",
    ord("t"): "it is a truncate event, which holds no row",
    ord("m"): "it is a logical message, which holds no row",
    _NO_OP: "it has no `op`, so it is not a change event; if the messages are rows, set `envelope: connect`",
}
_UNKNOWN_OP = "its `op` is none of c, u, d and r"


@dataclass(frozen=True)
class ChangePlan:
    event: Plan
    row: Plan
    deleted_row: Plan

    @property
    def dropped_fields(self) -> Collection[str]:
        return self.row.dropped_fields

    @property
    def time_units(self) -> Mapping[str, LogicalType]:
        return self.row.time_units


class _Events(NamedTuple):
    """Each array has an entry for each event. An Avro container may hold several."""

    heap: bytes
    owners: Ints
    """The index of its body."""
    ops: Ints
    """The letter's code."""
    row_spans: Ints
    has_row: NDArray[np.bool_]


class ChangeDecoder:
    def __init__(self, dialect: Dialect, rows: BodyDecoder[Any], limits: Limits) -> None:
        self._dialect, self._rows, self._limits = dialect, rows, limits
        self._events = dialect.event_decoder(_EVENT_LAYOUT, limits)

    def compile(self, writer: SchemaSource | None) -> ChangePlan:
        row = self._rows.compile(writer)
        return ChangePlan(self._events.compile(writer), row, self._dialect.for_deletes(row))

    def decode(self, bodies: Bodies, plans: Sequence[ChangePlan]) -> Rows:
        batch, faults, count = self._events.decode(bodies, [plan.event for plan in plans])
        events = _events(batch, row_owners(bodies, count, faults))
        for index in np.flatnonzero(~events.has_row).tolist():
            detail = _NO_ROW.get(int(events.ops[index]), _UNKNOWN_OP)
            faults.setdefault(int(events.owners[index]), Fault(Reason.WRONG_TYPE, detail))
        row_plans = [each for plan in plans for each in (plan.row, plan.deleted_row)]
        plan_indexes = 2 * bodies.plans[events.owners] + (events.ops == _DELETE)
        starts, ends = events.row_spans[:, 0].copy(), events.row_spans.sum(axis=1)
        while True:
            chosen = np.where(_is_of_good_body(events.owners, faults, count), plan_indexes, SKIP)
            records = Bodies(events.heap, starts, ends, chosen, np.ones_like(chosen))
            rows = self._rows.decode(records, row_plans)
            faults = {
                int(events.owners[index]): fault for index, fault in reversed(rows.faults.items())
            } | faults
            if rows.bodies_read < len(records):
                count = min(count, int(events.owners[rows.bodies_read]))
            if count == 0 and len(bodies):  # Its records do not fit even alone.
                count, faults[0] = 1, faults.get(0) or too_large(self._limits)
            kept = np.flatnonzero(_is_of_good_body(events.owners, faults, count))
            if len(kept) == len(rows.batch):  # Or else the batch has a part of a container.
                break
        if (slot := rows.batch.layout.slot_by_source.get(OP.source)) is not None:
            _put_ops(rows.batch, rows.batch.features.names[slot], events.ops[kept])
        return Rows(rows.batch, {index: fault for index, fault in faults.items() if index < count}, count)


def _is_of_good_body(owners: Ints, faults: Collection[int], count: int) -> NDArray[np.bool_]:
    return (owners < count) & np.isin(owners, list(faults), invert=True)


def _events(batch: Batch, owners: Ints) -> _Events:
    op_starts, op_lengths = batch.cells("op").T
    ops = np.where(batch.cells("op-present"), _LONGER_OP, _NO_OP)
    ops[op_lengths == 1] = as_bytes(batch.heap)[op_starts[op_lengths == 1]]
    is_delete = ops == _DELETE
    has_row = np.where(is_delete, batch.cells("before-present"), batch.cells("after-present"))
    row_spans = np.where(is_delete[:, None], batch.cells("before"), batch.cells("after"))
    return _Events(batch.heap, owners, ops, row_spans, has_row & np.isin(ops, _ROW_OPS))


def _put_ops(batch: Batch, name: str, ops: Ints) -> None:
    batch.cells(name)[:] = np.stack([len(batch.heap) + np.arange(len(ops)), np.ones_like(ops)], axis=1)
    batch.heap += ops.astype(np.uint8).tobytes()
