"""Carries out one step: reads its rows, matches them a chunk at a time, and writes those that are kept."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.config import JoinConfig
from headrace.config.values import MIB
from headrace.errors import Fault
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.feature import FeatureSet
from headrace.features.gather import gather
from headrace.features.row_time import own_times_ms
from headrace.joins.inputs import END_OF_TIME_MS, InputDataset, Span
from headrace.joins.lacking import overlap_any
from headrace.joins.matching import Matcher
from headrace.joins.pieces import KeyColumns, with_places
from headrace.joins.plan import RowEntry, Step
from headrace.joins.schema import NO_MATCH, JoinSchema, Matches
from headrace.kernels.jit import Ints
from headrace.messages import NO_TIMESTAMP, BadMessages
from headrace.shards.log.entry import Shard
from headrace.shards.writer.pending import PendingRange
from headrace.steps.engine import Connection
from headrace.steps.row_steps import UNLABELLED

# Each chunk costs a pass over the other datasets' keys, so chunks are large.
_CHUNK_BYTES, _PART_BYTES = 96 * MIB, 16 * MIB
_SHARDS_FOR_SIZE = 16
_DECODED_PER_STORED_BYTE = 2


class _Part(NamedTuple):
    """Rows of one shard."""

    shard: Shard
    batch: Batch
    times_ms: Ints
    numbers: Ints
    """Of the rows, among all those of their partition."""


@dataclass
class Tally:
    taken: int = 0
    joined: int = 0
    matched: Counter[str] = field(default_factory=Counter)


class StepWriter:
    """For one version of the inputs' features."""

    def __init__(
        self,
        config: JoinConfig,
        schema: JoinSchema,
        stored: FeatureSet,
        inputs: Mapping[str, InputDataset],
        matchers: Mapping[str, Matcher],
    ) -> None:
        """`stored` is the schema's features, as the dataset has pinned them."""
        self._schema, self.layout, self._inputs = schema, Layout(stored), inputs
        self._rows = inputs[config.rows]
        self._keys = {
            name: KeyColumns(self._rows.features, list(each.key)) for name, each in config.others.items()
        }
        keys = (name for each in config.others.values() for name in each.key)
        self._reader = self._rows.reader([*schema.from_rows.names, *keys])
        self._matchers = matchers

    def write(
        self,
        step: Step,
        target: PendingRange,
        connection: Connection,
        lacking: Mapping[str, list[Span]],
        check: Callable[[], None],
    ) -> Tally:
        """`lacking` is by label. `check` raises if the step is no longer wanted."""
        tally, chunk, size_bytes = Tally(), list[_Part](), 0
        match_bytes = sum(_row_bytes(self._inputs[name]) for name in self._matchers)
        for entry in (each for each in step.entries if each.first_due_ms < END_OF_TIME_MS):
            for part in self._parts(step, entry, most_rows=1 + _PART_BYTES // match_bytes):
                check()
                chunk.append(part)
                size_bytes += part.batch.arena.nbytes + len(part.batch.heap) + len(part.batch) * match_bytes
                if size_bytes >= _CHUNK_BYTES:
                    self._write_chunk(chunk, target, connection, lacking, tally)
                    chunk, size_bytes = [], 0
        if chunk:
            self._write_chunk(chunk, target, connection, lacking, tally)
        return tally

    def _parts(self, step: Step, entry: RowEntry, most_rows: int) -> Iterator[_Part]:
        next_row, next_due_ms = entry.first_row, END_OF_TIME_MS
        for shard in entry.shards:
            row, next_row = next_row, next_row + shard.count
            for batch, times_ms in (
                self._rows.read(self._reader, shard) if self._rows.dataset.has(shard) else ()
            ):
                due_ms = entry.due_ms(times_ms)
                taken = np.flatnonzero(step.takes(entry, due_ms))
                next_due_ms = int(due_ms.min(initial=next_due_ms, where=due_ms > step.after.cutoff_ms))
                for start in range(0, len(taken), most_rows):
                    rows = taken[start : start + most_rows]
                    own = batch if len(rows) == len(batch) else gather([(batch, rows)])
                    yield _Part(shard, own, times_ms[rows], row + rows)
                row += len(batch)
        entry.first_due_ms = next_due_ms  # So that it is not read again before then.

    def _write_chunk(
        self,
        chunk: list[_Part],
        target: PendingRange,
        connection: Connection,
        lacking: Mapping[str, list[Span]],
        tally: Tally,
    ) -> None:
        times_ms = np.concatenate([part.times_ms for part in chunk])
        edges = np.cumsum([0, *(len(part.batch) for part in chunk)]).tolist()
        ascending_ms = np.sort(times_ms[times_ms != NO_TIMESTAMP])
        found: dict[str, Matches] = {}
        is_unlabelled = np.zeros(len(times_ms), np.bool_)
        for name, matcher in self._matchers.items():
            keys = (self._keys[name].of(part.batch, part.times_ms) for part in chunk)
            rows = pa.Table.from_batches(map(with_places, keys, edges))
            matches, expired = matcher.find(connection, rows, ascending_ms)
            found[name] = self._schema.prepared(name, matches)
            if matcher.within_ms is not None:
                spans = [*lacking[name], *expired]
                is_unlabelled |= (times_ms == NO_TIMESTAMP) | overlap_any(times_ms, matcher.within_ms, spans)
        target.count_skipped(UNLABELLED, int(is_unlabelled.sum()))
        tally.taken += len(times_ms)
        for part, first in zip(chunk, edges, strict=False):
            kept = np.flatnonzero(~is_unlabelled[first : first + len(part.batch)])
            own = {name: each.of(first + kept) for name, each in found.items()}
            self._write_part(_some_of(part, kept), own, target, tally)

    def _write_part(
        self, part: _Part, matches: dict[str, Matches], target: PendingRange, tally: Tally
    ) -> None:
        rows = self._schema.as_messages(part.batch, part.shard.partition, part.numbers, part.times_ms)
        decoded = self._schema.join(rows, matches)
        tally.joined += len(part.batch)
        tally.matched.update({name: int((each.rows != NO_MATCH).sum()) for name, each in matches.items()})
        for name, dropped in decoded.dropped.items():
            target.count_skipped(name, len(dropped))
        if decoded.faults:
            target.write_dead_letters(self._dead_letters(decoded, part.shard))
        decoded.batch.layout = self.layout
        if time := self._schema.time:
            decoded.own_times_ms = own_times_ms(decoded.batch, time)
        written = 0
        while written < len(decoded.messages):  # A step is one entry, however full that makes it.
            written = target.write_rows(decoded, written, len(decoded.messages))

    def _dead_letters(self, decoded: Decoded, shard: Shard) -> BadMessages:
        """They hold no value, since the row is still in its own dataset."""
        place = f"for a row of {self._rows.name}/{shard.path}"
        placed = {
            each: Fault(each.reason, f"{place}, {each.detail}") for each in set(decoded.faults.values())
        }
        return BadMessages.among(
            decoded.messages, {row: placed[each] for row, each in decoded.faults.items()}
        )


def _some_of(part: _Part, rows: Ints) -> _Part:
    if len(rows) == len(part.batch):
        return part
    return _Part(part.shard, gather([(part.batch, rows)]), part.times_ms[rows], part.numbers[rows])


def _row_bytes(source: InputDataset) -> int:
    """About what one of its rows takes in memory."""
    shards = source.shards[-_SHARDS_FOR_SIZE:]
    stored_bytes = sum(each.size for each in shards) // max(1, sum(each.count for each in shards))
    return 1 + _DECODED_PER_STORED_BYTE * stored_bytes
