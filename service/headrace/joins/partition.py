"""One partition of a join: where its log has got to, and the entries of the rows that are still to join."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from headrace.config import RollConfig
from headrace.joins.inputs import NO_SPAN, InputDataset, joined_span
from headrace.joins.plan import Readiness, RowEntry, Step, next_step
from headrace.shards.log.entry import Entry, JoinPosition, Shard
from headrace.shards.writer.dataset import DatasetWriter
from headrace.sink import PartitionFacts

EXPIRED = "expired"
"""The name under which the log counts rows whose shards were removed before they were joined."""


class JoinPartition:
    """Making one fences every earlier writer. After any failure, drop it and make another."""

    def __init__(self, index: int, rows: InputDataset, writer: DatasetWriter) -> None:
        self.index, self._rows, self._log = index, rows, writer.log(index)
        fence = self._log.recover(PartitionFacts(topic_id=rows.dataset.id, earliest_offset=0))
        self.position, self.open = fence.joined or JoinPosition(), writer.begin(fence)
        self._entries: dict[int, RowEntry] = {}
        self._shards_seen = self._rows_seen = 0
        self._unread: dict[int, tuple[int, list[Shard]]] = {}
        """By entry, the number of its first row, and its shards."""

    @property
    def waiting_rows(self) -> int:
        self._follow_rows()
        return max(0, self._rows_seen - self.open.next_offset)

    def waiting(self) -> Iterator[RowEntry]:
        self._follow_rows()
        for seq in self._unread:
            if seq not in self._entries:
                self._entries[seq] = self._describe(seq, *self._unread[seq])
            yield self._entries[seq]

    def next_step(self, ready: Readiness, roll: RollConfig, patience_ms: int) -> Step | None:
        return next_step(self.position, self.waiting, ready, roll, patience_ms)

    def commit(self, step: Step, taken_rows: int) -> Entry:
        """The open range holds what became of the step's rows."""
        next_offset, last = self.open.next_offset + taken_rows, step.entries[-1]
        if step.after.next_seq >= step.after.open_seq:
            # Every earlier row is now accounted for, so those that were never read must have expired.
            self.open.count_skipped(EXPIRED, last.first_row + last.rows - next_offset)
            next_offset = last.first_row + last.rows
        self.open.advance(next_offset)
        self.open.record_join(step.after)
        closed, self.open = self.open, self.open.roll()
        entry, self.position = self._log.commit(closed), step.after
        for each in step.entries:
            if each.seq < step.after.next_seq:
                del self._unread[each.seq], self._entries[each.seq]
        return entry

    def discard(self) -> None:
        self.open.discard()

    def _follow_rows(self) -> None:
        new = self._rows.partition_shards(self.index)[self._shards_seen :]
        for seq, shards in groupby(new, attrgetter("seq")):
            in_order = sorted(shards, key=attrgetter("path"))
            if seq >= self.position.next_seq:
                self._unread[seq] = self._rows_seen, in_order
            self._rows_seen += sum(shard.count for shard in in_order)
        self._shards_seen += len(new)

    def _describe(self, seq: int, first_row: int, shards: list[Shard]) -> RowEntry:
        written_at_ms = self._rows.dataset.entry(self.index, seq).written_at_ms
        span = joined_span(map(self._rows.span, shards))
        first_ms, last_ms = (0, 0) if span == NO_SPAN else span
        return RowEntry(
            seq, shards, first_row, written_at_ms, min(first_ms, written_at_ms), min(last_ms, written_at_ms)
        )
