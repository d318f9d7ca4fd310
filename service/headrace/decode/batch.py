"""Decodes a batch of messages under one reader schema: framing, writers' plans, kernel, then metadata."""

import sys

import numpy as np

from headrace.decode.format import SKIP, Bodies, Plan, Reader
from headrace.decode.framing.unframe import unframe
from headrace.decode.framing.unframed import Unframed
from headrace.decode.writers import SchemaOrigin, WriterSchema, WriterSchemas
from headrace.errors import Fault, Reason
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.feature import FeatureSet
from headrace.features.overrides import without_bad_rows
from headrace.features.select import HEADER_PREFIX, METADATA_PREFIX
from headrace.kernels.jit import Ints
from headrace.messages import Messages

_METADATA_COLUMNS = {"partition": "partitions", "offset": "offsets", "timestamp": "timestamps_ms"}


class BatchDecoder:
    """Features that the reader lacks are taken from the messages' metadata and headers.

    It converts numbers to their features' types. Any other override is for `Overrides` to apply afterwards.
    """

    def __init__(self, origin: SchemaOrigin, reader: Reader, features: FeatureSet, lenient: bool) -> None:
        self.layout = Layout(features)
        self._config, self._most_lookups = origin.config, origin.most_lookups
        self._window = sys.maxsize
        """Narrowed after a batch was cut short, or each prefix would unframe all the rest again."""
        self.writers = WriterSchemas(origin, reader, self.layout, lenient)
        self._metadata = [feature for feature in features if feature.source not in reader.features]

    def decode(self, messages: Messages) -> Decoded:
        messages = messages[: self._window]
        unframed = unframe(messages, self._config)
        if (cut := self._first_past_lookups(unframed)) is not None:
            self._window = cut
            return self.decode(messages)
        self._window = min(2 * self._window, sys.maxsize)
        writers, plans = self._find_plans(unframed)
        batch, body_faults, count = self.writers.decoder.decode(unframed.bodies, plans)
        for plan in plans:
            self.writers.log_dropped_fields(plan)

        faults = {index: fault for index, fault in unframed.faults.items() if index < count} | body_faults
        messages, message_schemas = messages[:count], unframed.bodies.plans[:count]
        row_messages = _row_messages(messages, unframed.bodies, faults)
        bad_rows = {}
        if self._config.format != "json":  # Its kernel converts them, knowing which were written as text.
            bad_rows = _convert_times(batch, writers, message_schemas, row_messages)
        self._add_metadata(batch, messages, row_messages)
        faults, schema_ids = dict(sorted(faults.items())), [writer.id for writer in writers]
        decoded = Decoded(messages, batch, row_messages, faults, schema_ids, message_schemas)
        return without_bad_rows(decoded, bad_rows)

    def _first_past_lookups(self, unframed: Unframed) -> int | None:
        """The first message whose writer schema would be one look-up too many."""
        if self._most_lookups is None or len(unframed.keys) <= self._most_lookups:
            return None
        new = [index for key, index in unframed.keys.items() if self.writers.needs_lookup(key)]
        indexes, firsts = np.unique(unframed.bodies.plans, return_index=True)
        firsts = np.sort(firsts[np.isin(indexes, new)])
        return int(firsts[self._most_lookups]) if len(firsts) > self._most_lookups else None

    def _find_plans(self, unframed: Unframed) -> tuple[list[WriterSchema], list[Plan]]:
        """Point each body at its plan, or reject it if its writer schema has none."""
        writers: list[WriterSchema] = []
        plans: list[Plan] = []
        renumbered = np.full(len(unframed.keys) + 1, SKIP)  # SKIP is -1, so it picks the spare at the end.
        faults: dict[int, Fault] = {}
        for key, index in unframed.keys.items():
            writer = self.writers.get(key)
            if isinstance(writer.plan, Fault):
                faults[index] = writer.plan
            else:
                renumbered[index] = len(plans)
                writers.append(writer)
                plans.append(writer.plan)
        if faults:
            unframed.reject_groups(unframed.bodies.plans, faults)
            unframed.bodies.plans = renumbered[unframed.bodies.plans]
        return writers, plans

    def _add_metadata(self, batch: Batch, messages: Messages, row_messages: Ints) -> None:
        for feature in self._metadata:
            if column := _METADATA_COLUMNS.get(feature.source.removeprefix(METADATA_PREFIX)):
                batch.assign({feature.name: getattr(messages, column)[row_messages]})
                continue
            source = feature.source.removesuffix("-present") if feature.is_mask else feature.source
            values = _key_or_header(messages, source)[row_messages].tolist()
            cells = [each is not None if feature.is_mask else each or b"" for each in values]
            batch.assign({feature.name: cells})


def _key_or_header(messages: Messages, source: str) -> np.typing.NDArray[np.object_]:
    """Each is bytes or None."""
    if not source.startswith(HEADER_PREFIX):
        return messages.keys
    values = np.full(len(messages), None, object)
    for index, value in messages.header_values(source.removeprefix(HEADER_PREFIX)):
        values[index] = value
    return values


def _row_messages(messages: Messages, bodies: Bodies, faults: dict[int, Fault]) -> Ints:
    rows_each = np.where(messages.is_tombstone, 0, bodies.record_counts[: len(messages)])
    rows_each[list(faults)] = 0
    return np.repeat(np.arange(len(messages)), rows_each)


def _convert_times(
    batch: Batch, writers: list[WriterSchema], message_schemas: Ints, row_messages: Ints
) -> dict[int, Fault]:
    """Return the rows with a time that is out of range."""
    faults: dict[int, Fault] = {}
    for index, writer in enumerate(writers):
        for change in writer.unit_changes:
            rows = change.apply(batch, message_schemas[row_messages] == index)
            detail = f"{change.feature.name} is too far from 1970 for {change.feature.time_unit}"
            faults |= dict.fromkeys(rows.tolist(), Fault(Reason.OVER_LIMIT, detail))
    return faults
