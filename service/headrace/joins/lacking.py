"""The time for which a label's dataset lacks messages. A row whose window overlaps it has no known label."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from headrace.joins.inputs import InputDataset, Span
from headrace.messages import NO_TIMESTAMP
from headrace.shards.log.entry import Shard, lost_offsets
from headrace.shards.log.summary import Summary

_FIRST, _LAST = 0, -1
_SEQ = attrgetter("seq")


class LackingTime:
    """Before a topic's dataset starts, and in its gaps. The rows on both sides say when that was.

    A partition that is stored from offset 0 lacks nothing before its first row, however late that is.
    """

    def __init__(self, source: InputDataset, lateness_ms: int) -> None:
        """Messages are out of order by up to `lateness_ms`, so a hole reaches that much further each way."""
        self._source, self._lateness_ms = source, lateness_ms
        self._holes: dict[tuple[int, int, int], list[tuple[int, int]]] = {}
        self._logged_shards: dict[tuple[int, int], Sequence[Shard]] = {}
        self._edges_ms: dict[tuple[str, int], int] = {}

    def expired_spans(self) -> list[Span]:
        """What `retain` has removed."""
        latest_ms = self._source.dataset.totals.expired.latest_ms
        return [Span(0, latest_ms)] if latest_ms else []

    def spans(self) -> Iterator[Span]:
        yield from self.expired_spans()
        for log in self._source.dataset.partitions.values():
            for seq, found_at_ms in self._holes_in(log):
                before_ms = self._edge_ms(self._entry_beside(log, seq, _LAST), _LAST)
                after_ms = self._edge_ms(self._entry_beside(log, seq, _FIRST), _FIRST)
                first_ms = before_ms - self._lateness_ms if before_ms else 0
                # What is missing was in Kafka before the hole was found.
                last_ms = min(after_ms + self._lateness_ms, found_at_ms) if after_ms else found_at_ms
                yield Span(min(first_ms, last_ms), max(first_ms, last_ms))

    def _holes_in(self, log: Summary) -> list[tuple[int, int]]:
        """The entry that follows each, and the time of that entry."""
        if log.first_offset <= 0 and not log.gaps:
            return []
        key = log.partition, log.first_offset, len(log.gaps)
        if key not in self._holes:
            dataset = self._source.dataset
            gaps = (each for each in dataset.entries_with_gaps(log.partition) if lost_offsets(each.gaps))
            entries = (dataset.entry(log.partition, seq) for seq in range(log.last_seq + 1))
            start = (each for each in entries if each.first_offset == log.first_offset)
            holes = [*([next(start)] if log.first_offset > 0 else []), *gaps]
            self._holes[key] = [(each.seq, each.written_at_ms) for each in holes]
        return self._holes[key]

    def _entry_beside(self, log: Summary, seq: int, end: int) -> Sequence[Shard]:
        """The shards of the first entry with any from a hole on, or of the last before it, even if gone."""
        edge, dataset = bisect_left(log.shards, seq, key=_SEQ), self._source.dataset
        kept = _entry_around(log.shards, edge if end == _FIRST else edge - 1)
        if end == _FIRST:
            nearer = range(seq, kept[0].seq if kept else log.last_seq + 1)
        else:
            nearer = range(seq - 1, kept[0].seq if kept else -1, -1)
        for key in ((log.partition, each) for each in nearer if dataset.totals.removed_rows(log.partition)):
            if key not in self._logged_shards:
                self._logged_shards[key] = Summary.of(dataset.entry(*key)).shards
            if self._logged_shards[key]:
                return self._logged_shards[key]
        return kept

    def _edge_ms(self, shards: Sequence[Shard], end: int) -> int | None:
        """The time of the first or the last of these rows. A least or greatest time may be a straggler's."""
        times_ms = [each for shard in shards if (each := self._shard_edge_ms(shard, end)) != NO_TIMESTAMP]
        return (min if end == _FIRST else max)(times_ms, default=None)

    def _shard_edge_ms(self, shard: Shard, end: int) -> int:
        source, key = self._source, (shard.path, end)
        if key not in self._edges_ms:
            # If it cannot be read, the end that makes the hole widest.
            edges_ms = [(shard.max_timestamp_ms if end == _FIRST else shard.min_timestamp_ms) or NO_TIMESTAMP]
            if source.dataset.has(shard):
                known = (each[each != NO_TIMESTAMP] for _, each in source.read(source.reader(()), shard))
                edges_ms = [int(each[end]) for each in known if len(each)] or edges_ms
            self._edges_ms[key] = edges_ms[end]
        return self._edges_ms[key]


def _entry_around(shards: Sequence[Shard], index: int) -> Sequence[Shard]:
    """The shards that were committed with that one, if there is one."""
    if not 0 <= index < len(shards):
        return ()
    seq = shards[index].seq
    return shards[bisect_left(shards, seq, key=_SEQ) : bisect_left(shards, seq + 1, key=_SEQ)]


def overlap_any(times_ms: np.ndarray, within_ms: int, spans: list[Span]) -> np.ndarray:
    """Whether each window from a time overlaps one of the spans."""
    if not spans:
        return np.zeros(len(times_ms), np.bool_)
    firsts_ms, lasts_ms = np.array(sorted(spans)).T
    begun = np.searchsorted(firsts_ms, times_ms + within_ms, side="right")
    return np.asarray((begun > 0) & (np.maximum.accumulate(lasts_ms)[begun - 1] >= times_ms))
