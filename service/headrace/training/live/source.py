"""Starts each pass of a live dataset."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager

from headrace.decode.registry import Registry
from headrace.decode.topic import TopicDecoder
from headrace.errors import HeadraceError
from headrace.features.feature import ReaderSchema
from headrace.training.live.journal import Journal
from headrace.training.live.reading import Plan, Reading
from headrace.training.packing import Packed
from headrace.training.position import Cursors

# Time for a leftover iterator that is between two passes to begin the next.
_SETTLE_SECONDS = 0.2


class Source:
    def __init__(self, plan: Plan, reader: ReaderSchema, registry: Registry | None) -> None:
        self.plan, self.reader, self._registry = plan, reader, registry
        self.skipped: dict[str, int] | None = None
        """What the last complete pass left out. None until there has been one."""
        self._idle_decoders: list[TopicDecoder] = []
        self._journal: Journal | None = None
        self._next_passes: list[Cursors] = []

    def track(self, next_passes: list[Cursors]) -> Journal:
        """Keep a journal from now on. The next iterator makes the given passes, one after the other."""
        self.untrack()  # A fit that raised never did.
        self._journal, self._next_passes = Journal(self.plan.batch_size), next_passes
        return self._journal

    def untrack(self) -> None:
        if self._journal:
            self._journal.closed = True
            time.sleep(_SETTLE_SECONDS)
        self._journal, self._next_passes = None, []

    def blocks(self) -> Generator[Packed, None, None]:
        journal, passes = self._journal, self._next_passes or [self.plan.extent.starts]
        self._next_passes = []
        with self._decoder() as decoder:
            for cursors in passes:
                reading = Reading(self.plan, decoder, cursors, journal.begin(cursors) if journal else None)
                yield from reading.blocks()
                self.skipped = dict(reading.skips.counts)
        if journal and journal.closed:
            # If it ended, a `repeat` that is still prefetching would take the passes of the next fit.
            raise HeadraceError("this iterator belongs to a call of fit that has ended")

    @contextmanager
    def _decoder(self) -> Iterator[TopicDecoder]:
        """Epochs reuse a decoder and its compiled schemas. Iterators that overlap each have their own."""
        try:
            decoder = self._idle_decoders.pop()
        except IndexError:
            decoder = TopicDecoder(self.plan.topic, self.plan.topic_config, self._registry)
            decoder.adopt(self.reader)
        try:
            yield decoder
        finally:
            self._idle_decoders.append(decoder)
