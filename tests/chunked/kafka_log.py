"""A partition as a list of messages, and a tally of what an assembler made of them."""

import time
from types import SimpleNamespace

from headrace.chunked.envelope import HEADER, Group
from headrace.chunked.sending import pieces
from headrace.chunked.state import ChunkState
from headrace.config import TopicConfig
from headrace.messages import Messages
from headrace.pipeline.reassembly import Reassembler


def settings(**keys):
    return TopicConfig.model_validate({"format": "example", **keys})


def group(value, group_id, max_size=10):
    """The (value, headers) of each piece."""
    return [(piece, [(HEADER, header)]) for header, piece in pieces(value, group_id, max_size)]


def as_group(chunks, manifest):
    """One piece with a correct header, whatever the body holds."""
    body = b"".join([*chunks, manifest])
    return [(body, [(HEADER, Group.of("g", [body], len(manifest), len(body) + 1).header(0))])]


def ordinary(value):
    return [(value, None)]


def log(sent, start=0, timestamp_ms=0):
    values, headers = [value for value, _ in sent], [headers for _, headers in sent]
    offsets, keys = range(start, start + len(sent)), [b"k"] * len(sent)
    return Messages.of(
        values, partitions=3, offsets=offsets, timestamps_ms=timestamp_ms, keys=keys, headers=headers
    )


class Assembler:
    """Partition 3 of a Reassembler. Each step says what a commit just after it would hold."""

    def __init__(self, config, next_offset, state=None, clock=time.time, **options):
        self._next_offset, self._state = next_offset, state or ChunkState()
        self.start_offset = self._state.replay_from if self._state.open else next_offset
        starts = {3: (next_offset, self._state)}
        self._reassembler = Reassembler(config, starts, clock=SimpleNamespace(time=clock), **options)

    def feed(self, messages):
        return list(map(self._step, self._reassembler.feed(messages)))

    def idle(self):
        return list(map(self._step, self._reassembler.expire()))

    def _step(self, done):
        self._next_offset = done.consumed.next_offset if done.consumed else self._next_offset
        self._state = done.chunks.states.get(3, self._state)
        counts = {"merged": done.chunks.merged_pieces, "repeated": done.chunks.repeated_pieces}
        return SimpleNamespace(
            next_offset=self._next_offset, state=self._state, messages=done.to_decode, bad=done.bad, **counts
        )


class Tally:
    def __init__(self, steps):
        self.messages = Messages.concat(step.messages for step in steps)
        self.values = self.messages.values
        self.bad = {offset: str(fault) for step in steps for _, offset, fault in step.bad}
        self.repeated = sum(step.repeated for step in steps)
        self.accounted = sum(
            len(step.messages) + len(step.bad) + step.merged + step.repeated for step in steps
        )


def assemble(sent, **keys):
    return Tally(Assembler(settings(**keys), 0).feed(log(sent)))
