"""Decodes a batch of messages under one reader schema: framing, writers' plans, kernel, then overrides."""

import logging
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from headrace.config import TopicConfig
from headrace.decode.finder import SchemaFinder, label
from headrace.decode.format import SKIP, Bodies, BodyDecoder, Plan, Reader, SchemaSource
from headrace.decode.framing.unframe import unframe
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.errors import Fault, IncompatibleSchema, Reason, SchemaError
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.feature import FeatureSet
from headrace.features.gather import gather
from headrace.features.select import METADATA_PREFIX
from headrace.kernels.columns import PARENT, ROWS
from headrace.kernels.jit import Ints
from headrace.messages import NO_MESSAGES, Messages
from headrace.text import counted, printable

log = logging.getLogger(__name__)

_CACHE_BYTES = 32 * 2**20
_LEAST_ENTRY_BYTES = 32 * 2**10
_MOST_LOGGED_FIELDS = 10_000


class WriterSummary(NamedTuple):
    id: str
    dropped_fields: tuple[str, ...]
    problem: str | None


@dataclass
class WriterSchema:
    id: str
    plan: Plan | Fault
    size_bytes: int = 0


class WriterSchemas:
    """A bounded cache of plans for one reader schema."""

    def __init__(self, topic: str, finder: SchemaFinder, decoder: BodyDecoder[Any]) -> None:
        self.compiles = 0
        self._topic, self._finder, self._decoder = topic, finder, decoder
        self._cache: LRUCache[WriterKey, WriterSchema] = LRUCache(
            _CACHE_BYTES, lambda writer: writer.size_bytes
        )
        self._logged_fields: LRUCache[str, None] = LRUCache(_MOST_LOGGED_FIELDS)

    def needs_lookup(self, key: WriterKey) -> bool:
        return key not in self._cache and self._finder.known_fault(key) is None

    def get(self, key: WriterKey) -> WriterSchema:
        if key in self._cache:
            return self._cache[key]
        name = label(key)
        source: SchemaSource | None = None
        try:
            if isinstance(found := self._finder.find(key), Fault):
                return WriterSchema(name, found)
            source = found
            self.compiles += 1
            writer = WriterSchema(name, self._decoder.compile(source))
        except Fault as fault:
            return WriterSchema(name, fault.with_traceback(None))
        except SchemaError as error:
            # A schema inside a message that does not even parse is that message's own damage.
            damaged = key.kind == "inline" and not isinstance(error, IncompatibleSchema)
            reason = Reason.MALFORMED if damaged else Reason.INCOMPATIBLE_SCHEMA
            writer = WriterSchema(name, Fault(reason, f"writer schema {name}: {error}"))
        writer.size_bytes = min(_LEAST_ENTRY_BYTES + (len(source.text) if source else 0), _CACHE_BYTES)
        self._cache[key] = writer
        return writer

    def log_dropped_fields(self, plan: Plan) -> None:
        if new := [name for name in plan.dropped_fields if name not in self._logged_fields]:
            self._logged_fields.update(dict.fromkeys(new))
            names = printable(", ".join(new))
            log.warning(
                "%s: the reader schema lacks these written fields, so they are dropped: %s",
                self._topic,
                names,
            )

    def summaries(self) -> list[WriterSummary]:
        return [
            WriterSummary(writer.id, (), writer.plan.detail)
            if isinstance(writer.plan, Fault)
            else WriterSummary(writer.id, tuple(writer.plan.dropped_fields), None)
            for writer in list(self._cache.values())
        ]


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


class BatchDecoder:
    def __init__(
        self,
        topic: str,
        config: TopicConfig,
        finder: SchemaFinder,
        reader: Reader,
        features: FeatureSet,
        inferred: bool,
        most_lookups: int | None = None,
    ) -> None:
        self.layout = Layout(features)
        self._config, self._most_lookups = config, most_lookups
        self._window = sys.maxsize
        """Narrowed after a batch was cut short, or each prefix would unframe all the rest again."""
        self._decoder = reader.decoder(self.layout, config.limits, inferred)
        self.writers = WriterSchemas(topic, finder, self._decoder)
        self._filled = [feature for feature in features if feature.fill is not None]
        self._has_shapes = any(level.size for level in features.levels)
        self._metadata = {
            feature.name: feature.source.removeprefix(METADATA_PREFIX)
            for feature in features
            if feature.source not in reader.features
        }

    def warm_up(self) -> None:
        """Load the kernels, which takes seconds the first time on a machine."""
        self.decode(NO_MESSAGES)

    def decode(self, messages: Messages) -> Decoded:
        messages = messages[: self._window]
        unframed = unframe(messages, self._config)
        if (cut := self._first_past_lookups(unframed)) is not None:
            self._window = cut
            return self.decode(messages)
        self._window = min(2 * self._window, sys.maxsize)
        schema_ids, plans = self._find_plans(unframed)
        batch, body_faults, count = self._decoder.decode(unframed.bodies, plans)
        for plan in plans:
            self.writers.log_dropped_fields(plan)

        faults = {index: fault for index, fault in unframed.faults.items() if index < count} | body_faults
        messages = messages[:count]
        row_messages = _row_messages(messages, unframed.bodies, faults)
        if self._has_shapes:
            batch, row_messages = _apply_shapes(batch, row_messages, faults)
        self._add_metadata(batch, messages, row_messages)
        for feature in self._filled:
            batch.fill_nulls(feature)
        faults = dict(sorted(faults.items()))
        return Decoded(messages, batch, row_messages, faults, schema_ids, unframed.bodies.plans[:count])

    def _first_past_lookups(self, unframed: Unframed) -> int | None:
        """The first message whose writer schema would be one look-up too many."""
        if self._most_lookups is None or len(unframed.keys) <= self._most_lookups:
            return None
        new = [index for key, index in unframed.keys.items() if self.writers.needs_lookup(key)]
        indexes, firsts = np.unique(unframed.bodies.plans, return_index=True)
        firsts = np.sort(firsts[np.isin(indexes, new)])
        return int(firsts[self._most_lookups]) if len(firsts) > self._most_lookups else None

    def _find_plans(self, unframed: Unframed) -> tuple[list[str], list[Plan]]:
        """Point each body at its plan, or reject it if its writer schema has none."""
        schema_ids: list[str] = []
        plans: list[Plan] = []
        renumbered = np.full(len(unframed.keys) + 1, SKIP)  # SKIP is -1, so it picks the spare at the end.
        faults: dict[int, Fault] = {}
        for key, index in unframed.keys.items():
            writer = self.writers.get(key)
            if isinstance(writer.plan, Fault):
                faults[index] = writer.plan
            else:
                renumbered[index] = len(plans)
                schema_ids.append(writer.id)
                plans.append(writer.plan)
        if faults:
            unframed.reject_groups(unframed.bodies.plans, faults)
            unframed.bodies.plans = renumbered[unframed.bodies.plans]
        return schema_ids, plans

    def _add_metadata(self, batch: Batch, messages: Messages, row_messages: Ints) -> None:
        for name, source in self._metadata.items():
            if source in ("key", "key-present"):
                keys = messages.keys[row_messages].tolist()
                batch.assign({name: [key or b"" if source == "key" else key is not None for key in keys]})
            else:
                column = {"partition": "partitions", "offset": "offsets", "timestamp": "timestamps_ms"}[
                    source
                ]
                batch.assign({name: getattr(messages, column)[row_messages]})


def _row_messages(messages: Messages, bodies: Bodies, faults: dict[int, Fault]) -> Ints:
    rows_each = np.where(messages.is_tombstone, 0, bodies.record_counts[: len(messages)])
    rows_each[list(faults)] = 0
    return np.repeat(np.arange(len(messages)), rows_each)


def _apply_shapes(batch: Batch, row_messages: Ints, faults: dict[int, Fault]) -> tuple[Batch, Ints]:
    """A message with a misshapen row is bad as a whole, so all of its rows go."""
    misshapen, needs_padding = check_shapes(batch)
    if not misshapen and not needs_padding:
        return batch, row_messages
    for row, fault in misshapen.items():
        faults.setdefault(int(row_messages[row]), fault)
    kept = np.flatnonzero(~np.isin(row_messages, list(faults)))
    return gather([(batch, kept)]), row_messages[kept]
