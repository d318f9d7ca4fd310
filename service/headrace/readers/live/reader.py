"""Reads a range of a topic, one pass after another, with a reader schema that is chosen once."""

import os
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from headrace.config import Config
from headrace.decode.registry import open_registry
from headrace.decode.topic import TopicDecoder
from headrace.readers.batcher import ReadyBatches
from headrace.readers.live.read_pass import ReadPass, ReadPlan, Tracker
from headrace.readers.position import Cursors


class LiveReader:
    """Makes passes over one range. Several may run at once, on different threads."""

    def __init__(self, plan: ReadPlan) -> None:
        self.plan = plan
        self.skipped: dict[str, int] | None = None
        """What the last complete pass left out. None until there has been one."""
        self._idle_decoders: defaultdict[int, list[TopicDecoder]] = defaultdict(list)
        """By process, since a forked one must not use its parent's connection to the registry."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.plan,)

    def read(
        self, cursors: Cursors | None = None, tracker: Tracker | None = None
    ) -> Generator[ReadyBatches, None, None]:
        """Make one pass, from `cursors` or else from the start of the range."""
        if cursors is None:
            cursors = self.plan.topic_range.starts
        with self._decoder() as decoder:
            read_pass = ReadPass(self.plan, decoder, cursors, tracker)
            yield from read_pass.read()
            self.skipped = dict(read_pass.skips.counts)

    @contextmanager
    def _decoder(self) -> Iterator[TopicDecoder]:
        """Passes reuse a decoder and its compiled schemas. Passes that overlap each have their own."""
        idle = self._idle_decoders[os.getpid()]
        try:
            decoder = idle.pop()
        except IndexError:
            decoder = new_decoder(self.plan.config, self.plan.topic)
            decoder.adopt(self.plan.schema)
        try:
            yield decoder
        finally:
            idle.append(decoder)


def new_decoder(config: Config, topic: str) -> TopicDecoder:
    return TopicDecoder(topic, config.topic(topic), open_registry(config))
