"""The one path from fetched messages to rows: reassemble, decode, apply the error policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from headrace.errors import BadMessage
from headrace.features.batch import Decoded
from headrace.messages import BadMessages, Messages
from headrace.pipeline.policy import ErrorPolicy, StartupGuard
from headrace.pipeline.reassembly import ChunkProgress, Reassembled, Reassembler


@dataclass(frozen=True)
class Output:
    """What became of some consecutive messages."""

    messages: Messages
    """Reading has now got past these."""
    decoded: Decoded | None
    """None for a chunk that completes no message. Only its first `len(messages)` messages count."""
    bad: BadMessages
    """Those that the policy lets pass. They are among `messages`, or else are chunks that were given up."""
    chunks: ChunkProgress
    """It holds once `messages` are behind."""


class Pipeline:
    """Call `feed`, then `next_output` until it gives None."""

    def __init__(
        self,
        reassembler: Reassembler,
        decode: Callable[[Messages], Decoded],
        policy: ErrorPolicy,
        guard: StartupGuard,
    ) -> None:
        """`decode` covers at least the first message that it is given."""
        self.reassembler, self.policy = reassembler, policy
        self._decode, self._guard = decode, guard
        self._queue: Iterator[Reassembled] = iter(())
        self._current: Reassembled | None = None
        self._error: BadMessage | None = None

    def feed(self, messages: Messages) -> None:
        self._queue = self.reassembler.feed(messages)

    def feed_end(self) -> None:
        """Every partition has been read to its end, so chunk groups that are overdue time out."""
        self._queue = self.reassembler.expire()

    def next_output(self) -> Output | None:
        """Raises BadMessage once all before that message has been given out, or the start-up guard's error.

        If `decode` raises, as in an outage, nothing is lost: the next call goes on from the same message.
        """
        if self._error:
            raise self._error
        reassembled = self._current = self._current or next(self._queue, None)
        if reassembled is None:
            return None
        if not reassembled.to_decode:
            return self._pass_chunks(reassembled)
        decoded = self._decode(reassembled.to_decode)
        rest = reassembled.to_decode[len(decoded.messages) :]
        self._current = replace(reassembled, to_decode=rest) if rest else None
        return self._apply_error_policy(decoded, reassembled)

    def _pass_chunks(self, reassembled: Reassembled) -> Output:
        _, self._error = self.policy.first_stop(reassembled.bad)
        if self._error:
            raise self._error
        self._guard.count(reassembled.bad, are_chunks=True)
        self._current = None
        return Output(reassembled.consumed, None, reassembled.bad, reassembled.chunks)

    def _apply_error_policy(self, decoded: Decoded, reassembled: Reassembled) -> Output:
        messages, bad = decoded.messages, BadMessages.among(decoded.messages, decoded.faults)
        passing, self._error = self.policy.first_stop(bad)
        if self._error:
            messages, bad = messages[: list(decoded.faults)[passing]], bad[:passing]
            if not messages:
                raise self._error
        if self._guard.is_active:
            self._check_all_bad(decoded, len(messages), bad)
        return Output(messages, decoded, bad, reassembled.chunks)

    def _check_all_bad(self, decoded: Decoded, count: int, bad: BadMessages) -> None:
        is_good = ~decoded.messages.is_tombstone
        is_good[list(decoded.faults)] = False
        good = np.flatnonzero(is_good[:count])
        first_good = good[0] if len(good) else count
        self._guard.count(bad[: sum(index < first_good for index in decoded.faults)])
        if len(good):
            self._guard.deactivate()
