"""One partition of a join: where its log has got to, and the entries of the rows that are still to join."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from operator import attrgetter

from headrace.config import RollConfig
from headrace.joins.inputs import NO_SPAN, InputDataset, joined_span
from headrace.joins.plan import Readiness, RowEntry, Step, next_step
from headrace.shards.log.entry import Entry, JoinPosition, Shard
from headrace.shards.writer.dataset import DatasetWriter
from headrace.sink import PartitionFacts
from headrace.steps.row_steps import ERASED, EXPIRED


class WaitingRows:
    """A partition's entries from a position on. Each is described only when it is first asked for."""

    def __init__(self, index: int, rows: InputDataset) -> None:
        self._index, self._rows, self.position = index, rows, JoinPosition()
        self._shards_seen = self._rows_seen = self._change = 0
        self._shards: dict[int, tuple[int, list[Shard]]] = {}
        """By entry, the number of its first row, and its shards."""
        self._entries: dict[int, RowEntry] = {}

    def __iter__(self) -> Iterator[RowEntry]:
        self._follow_rows()
        for seq in self._shards:
            if seq not in self._entries:
                self._entries[seq] = self._describe(seq, *self._shards[seq])
            yield self._entries[seq]

    @property
    def end_row(self) -> int:
        """How many rows the partition has, joined or not."""
        self._follow_rows()
        return self._rows_seen

    def move_to(self, position: JoinPosition) -> None:
        self.position = position
        for seq in list(takewhile(lambda each: each < position.next_seq, self._shards)):
            del self._shards[seq]
            self._entries.pop(seq, None)

    def _follow_rows(self) -> None:
        if (dataset := self._rows.dataset).change != self._change:
            # Removed rows count as coming first, so that no row's number ever goes down.
            self._rows_seen, self._change = dataset.totals.removed_rows(self._index), dataset.change
            self._shards, self._entries, self._shards_seen = {}, {}, 0
        new = self._rows.partition_shards(self._index)[self._shards_seen :]
        for seq, shards in groupby(new, attrgetter("seq")):
            in_order = sorted(shards, key=attrgetter("path"))
            if seq >= self.position.next_seq:
                self._shards[seq] = self._rows_seen, in_order
            self._rows_seen += sum(shard.count for shard in in_order)
        self._shards_seen += len(new)

    def _describe(self, seq: int, first_row: int, shards: list[Shard]) -> RowEntry:
        written_at_ms = self._rows.dataset.committed_at_ms(shards[0])
        span = joined_span(map(self._rows.span, shards))
        first_ms, last_ms = (0, 0) if span == NO_SPAN else span
        return RowEntry(
            seq, shards, first_row, written_at_ms, min(first_ms, written_at_ms), min(last_ms, written_at_ms)
        )


class JoinPartition:
    """Making one fences every earlier writer. After any failure, drop it and make another."""

    def __init__(self, index: int, rows: InputDataset, writer: DatasetWriter) -> None:
        self.index, self._rows, self._log = index, rows, writer.log(index)
        fence = self._log.recover(PartitionFacts(topic_id=rows.dataset.id, earliest_offset=0))
        self.waiting, self.open = WaitingRows(index, rows), writer.begin(fence)
        self.waiting.move_to(fence.joined or JoinPosition())

    @property
    def waiting_rows(self) -> int:
        has_entries = next(iter(self.waiting), None) is not None
        return max(0, self.waiting.end_row - self.open.next_offset) if has_entries else 0

    def next_step(self, ready: Readiness, roll: RollConfig, patience_ms: int) -> Step | None:
        return next_step(self.waiting.position, self.waiting, ready, roll, patience_ms)

    def commit(self, step: Step, taken_rows: int) -> Entry:
        """The open range holds what became of the step's rows."""
        self.open.advance(self.open.next_offset + taken_rows)
        if not step.after.is_open:
            # Every earlier row is now accounted for, so those that were never read must have been removed.
            end_row = step.entries[-1].first_row + step.entries[-1].rows
            unread = end_row - self.open.next_offset
            erased = min(unread, self._rows.dataset.totals.erased.rows.get(self.index, 0))
            self.open.count_skipped(ERASED, erased)
            self.open.count_skipped(EXPIRED, unread - erased)
            self.open.advance(end_row)
        self.open.record_join(step.after)
        closed, self.open = self.open, self.open.roll()
        entry = self._log.commit(closed)
        self.waiting.move_to(step.after)
        return entry

    def discard(self) -> None:
        self.open.discard()
