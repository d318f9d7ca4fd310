"""Chooses the rows that a partition's next step joins.

A row is *due* at its time, or at the time of its commit if that is earlier, so that one wrong clock holds
nothing up for long. A step usually takes whole entries of the rows. An entry that spans much time is taken in
parts, by a cutoff on when its rows are due. A JoinPosition says exactly which rows that makes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.config import RollConfig
from headrace.kernels.jit import Ints
from headrace.messages import NO_TIMESTAMP
from headrace.shards.log.entry import JoinPosition, Shard


@dataclass
class RowEntry:
    """An entry of the rows' log that has rows."""

    seq: int
    shards: list[Shard]
    first_row: int
    """How many rows the partition has before it."""
    written_at_ms: int
    first_due_ms: int
    """No row that is still to be joined is due earlier."""
    last_due_ms: int

    @property
    def rows(self) -> int:
        return sum(shard.count for shard in self.shards)

    def due_ms(self, times_ms: Ints) -> Ints:
        return np.where(
            times_ms == NO_TIMESTAMP, self.written_at_ms, np.minimum(times_ms, self.written_at_ms)
        )


class Readiness(NamedTuple):
    """The other datasets are complete for rows that are due by `closed_ms`, in entries below `end_seq`."""

    closed_ms: int
    end_seq: int


class Step(NamedTuple):
    entries: list[RowEntry]
    before: JoinPosition
    after: JoinPosition

    def takes(self, entry: RowEntry, due_ms: Ints) -> NDArray[np.bool_]:
        return _has_joined(self.after, entry.seq, due_ms) & ~_has_joined(self.before, entry.seq, due_ms)


def _has_joined(position: JoinPosition, seq: int, due_ms: Ints) -> NDArray[np.bool_]:
    if position.next_seq <= seq < position.open_seq:
        return due_ms <= position.cutoff_ms
    return np.full(len(due_ms), seq < position.next_seq)


def next_step(
    position: JoinPosition, waiting: Iterable[RowEntry], ready: Readiness, roll: RollConfig, patience_ms: int
) -> Step | None:
    """Each loop over `waiting` gives the entries from `position.next_seq` on.

    It takes a part only if a row would otherwise wait for `patience_ms` past its window, and then some more.
    With no patience, it goes on until `has_joined_all` holds.
    """
    known = partial(_known, waiting, ready)
    if whole := _one_shard_of(takewhile(lambda each: each.last_due_ms <= ready.closed_ms, known()), roll):
        next_seq = whole[-1].seq + 1
        after = JoinPosition(next_seq, max(next_seq, position.open_seq), position.cutoff_ms)
        return Step(whole, position, after)
    head = next(known(), None)
    if head is None or head.last_due_ms - ready.closed_ms <= patience_ms:
        return None
    if position.is_open and (ready.closed_ms < position.cutoff_ms or ready.end_seq < position.open_seq):
        return None
    # Only by the cutoff can another replica, or a join of this one, tell that no row is due.
    must_move = not patience_ms and position.is_open and position.cutoff_ms < ready.closed_ms
    if not must_move and all(each.first_due_ms > ready.closed_ms - patience_ms for each in known()):
        return None
    # The entries that are open share the cutoff, so they all move with it.
    with_due_rows = [each for each in known() if each.first_due_ms <= ready.closed_ms]
    chosen = [each for each in with_due_rows if each.seq < position.open_seq]
    chosen += _one_shard_of(with_due_rows[len(chosen) :], roll)
    open_seq = max([position.open_seq, *(each.seq + 1 for each in chosen)])
    return Step(chosen, position, JoinPosition(position.next_seq, open_seq, ready.closed_ms))


def has_joined_all(position: JoinPosition, waiting: Iterable[RowEntry], ready: Readiness) -> bool:
    """Whether the position is past every row that is ready. It needs no more than the logs say."""
    return all(
        each.first_due_ms > ready.closed_ms
        or (each.seq < position.open_seq and position.cutoff_ms >= ready.closed_ms)
        for each in _known(waiting, ready)
    )


def _known(waiting: Iterable[RowEntry], ready: Readiness) -> Iterator[RowEntry]:
    return takewhile(lambda each: each.seq < ready.end_seq, waiting)


def _one_shard_of(entries: Iterable[RowEntry], roll: RollConfig) -> list[RowEntry]:
    """At least one, and more while they would fit in a shard together."""
    chosen: list[RowEntry] = []
    rows = size_bytes = 0
    for entry in entries:
        rows, size_bytes = rows + entry.rows, size_bytes + sum(shard.size for shard in entry.shards)
        if chosen and (size_bytes > roll.size or rows > (roll.records or rows)):
            break
        chosen.append(entry)
    return chosen
