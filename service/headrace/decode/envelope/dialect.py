"""What each format gives the envelopes, and how a row's schema is found in that of a change event."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from headrace.config import Limits
from headrace.decode.envelope.logical_types import only_type
from headrace.decode.format import SKIP, Bodies, BodyDecoder, Plan, Reader, SchemaSource
from headrace.decode.types import Record, Type
from headrace.errors import Fault, OtherType, Reason
from headrace.features.batch import Layout
from headrace.kernels.jit import Ints

ROW_NAME = "Value"
"""What Debezium calls the record of every table's rows."""


@dataclass(frozen=True, kw_only=True)
class RowSchema(SchemaSource):
    """The schema of rows, where that of whole change events would otherwise be expected."""

    original: SchemaSource

    @classmethod
    def of(cls, source: SchemaSource) -> "RowSchema":
        return cls(source.text, source.references, source.message_indexes, original=source)


class Dialect(Protocol):
    """Under `envelope: debezium`, each schema that it is given describes change events or is a RowSchema."""

    def configured(self) -> SchemaSource | None:
        """The config's `schema`, with all that it says about how values are written."""

    def plain(self, writer: SchemaSource) -> SchemaSource:
        """The schema of its rows, in the format's own types. Raises as `check_event_fields` does."""

    def text(self, reader: Reader) -> str:
        """What a dataset stores."""

    def decoder(self, reader: Reader, layout: Layout, limits: Limits, inferred: bool) -> BodyDecoder[Any]:
        """For bodies that are rows."""

    def event_decoder(self, layout: Layout, limits: Limits) -> BodyDecoder[Any]:
        """For change events. It gives `op`, and `before` and `after` as bytes that are not yet decoded."""

    def for_deletes(self, plan: Any) -> Plan:
        """The variant of a row's plan that reads a deleted row."""


def check_event_fields(name: str, fields: Collection[str], has_rows: bool) -> None:
    """Raises Fault for Debezium's events that never hold a row, and OtherType for anything else."""
    if {"op", "source", "message"}.issubset(fields) and "after" not in fields:
        raise Fault(Reason.WRONG_TYPE, "it is a logical message, which holds no row")
    if not (has_rows and {"before", "after", "op"}.issubset(fields)):
        raise OtherType(
            f"{name} is not a Debezium change event, which has `op`, and a row's record in `before` and "
            "`after`; if the messages are rows, set `envelope: connect`"
        )


def row_type(event: Type) -> Record:
    record = only_type(event)
    fields = {field.name: field.type for field in record.fields} if isinstance(record, Record) else {}
    row = only_type(fields["after"]) if "after" in fields else None
    check_event_fields(
        record.full_name if isinstance(record, Record) else event.kind, fields, isinstance(row, Record)
    )
    assert isinstance(row, Record)
    return row


def row_owners(bodies: Bodies, bodies_read: int, faults: Collection[int]) -> Ints:
    """For each row that a decoder gave, the index of its body."""
    rows_each = np.where(bodies.plans == SKIP, 0, bodies.record_counts)[:bodies_read]
    rows_each[list(faults)] = 0
    return np.repeat(np.arange(bodies_read), rows_each)
