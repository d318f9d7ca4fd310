"""Leader epochs, which tell whether Kafka still holds the messages that were read.

Each leader of a partition has a higher epoch, and stamps it on what it appends. After an unclean election
an offset can hold another message, but never under the same epoch.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from headrace.errors import HeadraceError
from headrace.messages import NO_EPOCH, Messages

_SPANS_KEPT = 16

logger = logging.getLogger(__name__)


class EpochSpan(NamedTuple):
    """Offsets that were read under one epoch. An empty span is a position in that leader's log."""

    epoch: int
    first_offset: int
    next_offset: int

    @property
    def is_empty(self) -> bool:
        return self.first_offset == self.next_offset


class EpochEnd(NamedTuple):
    """The newest epoch in the leader's log that is no newer than the one asked about, and where it ends."""

    epoch: int
    offset: int


class UnknownEpoch(Exception):
    """The broker cannot say where an epoch ends."""


@dataclass(frozen=True)
class LeaderEpochs:
    """What has been read of a partition, with the most recent span last."""

    spans: tuple[EpochSpan, ...] = ()

    @classmethod
    def of(cls, spans: Iterable[Sequence[int]]) -> Self:
        return cls(tuple(EpochSpan(*span) for span in spans))

    @property
    def epoch(self) -> int:
        return self.spans[-1].epoch if self.spans else NO_EPOCH

    @property
    def next_offset(self) -> int:
        return self.spans[-1].next_offset if self.spans else 0

    def epoch_for(self, offset: int) -> int:
        """The epoch to seek with. None applies past the offsets that were read under it."""
        return self.epoch if offset <= self.next_offset else NO_EPOCH

    def at(self, offset: int, epoch: int) -> Self:
        """The same, positioned at an offset that the leader of `epoch` has."""
        return self.plus([EpochSpan(epoch, offset, offset)])

    def plus(self, added: Iterable[EpochSpan]) -> Self:
        spans = self.spans
        for span in added:
            if span.epoch == NO_EPOCH:
                continue
            spans = tuple(each for each in spans if not each.is_empty)
            if not span.is_empty and (known := next((s for s in spans if s.epoch == span.epoch), None)):
                spans = tuple(each for each in spans if each != known)
                span = known._replace(next_offset=max(known.next_offset, span.next_offset))
            spans = (*spans, span)
        return type(self)(spans[-_SPANS_KEPT:])

    def is_followed_by(self, span: EpochSpan) -> bool:
        """Within one log, epochs never go down."""
        if not self.spans or self.spans[-1].is_empty or span.first_offset < self.next_offset:
            return True
        return span.epoch == NO_EPOCH or span.epoch >= self.epoch

    def divergence(self, find_end: Callable[[int], EpochEnd]) -> int | None:
        """The first offset of the leader's log that was not read, if that is not where reading stands."""
        if not self.spans:
            return None
        end = find_end(self.epoch)
        if self.spans[-1].is_empty and end.offset >= self.next_offset:
            return None
        offset = self._first_unread(end, find_end)
        return None if offset == self.next_offset else offset

    def _first_unread(self, end: EpochEnd, find_end: Callable[[int], EpochEnd]) -> int:
        """Step back to the newest epoch that both the reader and the leader know."""
        for span in sorted((each for each in self.spans if not each.is_empty), reverse=True):
            if span.epoch < end.epoch:
                end = find_end(span.epoch)
            if span.epoch == end.epoch:
                return min(end.offset, span.next_offset)
        return min(end.offset, *(span.first_offset for span in self.spans))


def report_truncation(place: str, cut: int, reached: int, go_on: bool, note: str = "") -> None:
    """Raise, or warn if `on_data_loss` says to go on."""
    loss = (
        f"{place}: Kafka's log was truncated, as by an unclean leader election. It diverges at offset {cut}, "
        f"and had reached {reached}"
    )
    if not go_on:
        raise HeadraceError(f"{loss}. {note}To go on with what Kafka has now, set `on_data_loss: continue`")
    logger.warning("%s; going on, as on_data_loss says", loss)


def epoch_spans(run: Messages) -> list[EpochSpan]:
    """Of consecutive messages of one partition."""
    epochs, offsets = run.leader_epochs, run.offsets
    changes = [] if epochs[0] == epochs[-1] else (np.diff(epochs).nonzero()[0] + 1).tolist()
    return [
        EpochSpan(int(epochs[start]), int(offsets[start]), int(offsets[stop - 1]) + 1)
        for start, stop in pairwise([0, *changes, len(run)])
    ]
