"""Turns the pieces in one partition back into whole messages, each exactly once."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from confluent_kafka import Message

from headrace.chunked import envelope
from headrace.chunked.pending import PendingGroup
from headrace.chunked.state import ChunkState, Opening
from headrace.config import TopicConfig
from headrace.errors import Fault, Reason
from headrace.messages import Messages, last_header
from headrace.text import byte_size

# Every log entry lists both kinds of group.
MAX_OPEN_GROUPS = 256
REMEMBERED_GROUPS = 1024

_MS_PER_SECOND = 1000
_NO_GROUPS = ChunkState()

Bad = Sequence[tuple[Message, Fault]]


@dataclass(frozen=True)
class Step:
    """A run of ordinary messages, throughout which `state` holds, or what one piece or time-out did."""

    next_offset: int
    state: ChunkState
    messages: Messages = field(default_factory=lambda: Messages([]))
    bad: Bad = ()
    merged: int = 0
    """Pieces that went into the message in `messages`, besides the one whose offset it has."""
    repeated: int = 0


class Assembler:
    """Pure logic, apart from the clock. Seek to `start_offset`, then feed each message once, in order."""

    def __init__(
        self,
        config: TopicConfig,
        next_offset: int,
        state: ChunkState = _NO_GROUPS,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.start_offset = next_offset if state.replay_from is None else state.replay_from
        self._config, self._clock = config, clock
        self._next_offset, self._state = next_offset, state
        self._pending = OrderedDict((opening.fingerprint, PendingGroup(opening)) for opening in state.open)
        """In the order of their latest pieces."""
        self._held_bytes = 0

    @property
    def has_overdue(self) -> bool:
        """Whether `idle` would time a group out."""
        return bool(self._overdue(reached_timestamp_ms=None))

    def feed(self, messages: Messages) -> list[Step]:
        if messages and _offset(messages.raw[0]) < self._next_offset:
            messages = self._replay(messages)
        if not messages:
            return []
        steps = list(self._steps(messages)) if any(messages.headers) else [self._pass(messages)]
        return steps + self._expire(reached_timestamp_ms=messages.raw[-1].timestamp()[1])

    def idle(self) -> list[Step]:
        """Time out open groups. Call it only when the partition has been read to its end."""
        return self._expire(reached_timestamp_ms=None)

    def _replay(self, messages: Messages) -> Messages:
        """Take back what open groups held below the next offset, and return the messages from there on."""
        old = int(messages.offsets.searchsorted(self._next_offset))
        for position, header in _piece_headers(messages[:old]):
            try:
                group, index = envelope.parse_header(header)
            except Fault:
                continue  # It was reported when it was first read.
            piece, pending = messages.raw[position], self._pending.get(group.fingerprint)
            if pending and _offset(piece) >= pending.opening.offset:
                self._pending.move_to_end(pending.opening.fingerprint)
                if index not in pending.pieces:
                    self._held_bytes += pending.hold(group, index, piece)
        return messages[old:]

    def _steps(self, messages: Messages) -> Iterator[Step]:
        start = 0
        for position, header in _piece_headers(messages):
            if start < position:
                yield self._pass(messages[start:position])
            yield self._take(messages.raw[position], header)
            start = position + 1
        if start < len(messages):
            yield self._pass(messages[start:])

    def _pass(self, messages: Messages) -> Step:
        self._next_offset = _offset(messages.raw[-1]) + 1
        return Step(self._next_offset, self._state, messages)

    def _take(self, piece: Message, header: bytes) -> Step:
        self._next_offset = _offset(piece) + 1
        try:
            group, index = envelope.parse_header(header)
            if pending := self._pending.get(group.fingerprint):
                self._refresh(pending, piece)
            if self._is_repeat(group, index, piece):
                return Step(self._next_offset, self._state, repeated=1)
            self._check_size(group)
        except Fault as fault:
            return self._refuse([(piece, fault.with_traceback(None))])
        pending = pending or self._open(group, piece)
        self._held_bytes += pending.hold(group, index, piece)
        if len(pending.pieces) == group.piece_count:
            return self._complete(pending, group, piece)
        return self._refuse(self._make_room())

    def _is_repeat(self, group: envelope.Group, index: int, piece: Message) -> bool:
        pending = self._pending.get(group.fingerprint)
        if pending is None or index not in pending.pieces:
            return group.fingerprint in self._state.completed
        if pending.pieces[index].value() != piece.value():
            raise Fault(Reason.MALFORMED, f"piece {index} of group {group.id} came again with other contents")
        return True

    def _check_size(self, group: envelope.Group) -> None:
        for key, limit in (
            ("limits.message_size", self._config.limits.message_size),
            ("chunks.pending_size", self._config.chunks.pending_size),
        ):
            if group.body_size > limit:
                detail = f"group {group.id} has {byte_size(group.body_size)}, and {key} is {byte_size(limit)}"
                raise Fault(Reason.OVER_LIMIT, detail)

    def _complete(self, pending: PendingGroup, group: envelope.Group, last: Message) -> Step:
        self._close(pending)
        try:
            whole = pending.merged(group, last, self._config.limits.decoded_size)
        except Fault as fault:
            return self._refuse(pending.failed(fault.with_traceback(None)))
        completed = (*self._state.completed, group.fingerprint)[-REMEMBERED_GROUPS:]
        self._state = replace(self._state, completed=completed)
        return Step(self._next_offset, self._state, Messages([whole]), merged=group.piece_count - 1)

    def _make_room(self) -> Bad:
        """Give up the groups that have been silent longest, as the likeliest to have lost their producer."""
        bad: list[tuple[Message, Fault]] = []
        if len(self._pending) > MAX_OPEN_GROUPS:
            bad += self._close(self._idlest()).abandoned(f"when more than {MAX_OPEN_GROUPS} groups were open")
        while self._held_bytes > (limit := self._config.chunks.pending_size):
            bad += self._close(self._idlest()).abandoned(
                f"when chunks.pending_size ({byte_size(limit)}) ran out"
            )
        return bad

    def _expire(self, reached_timestamp_ms: int | None) -> list[Step]:
        when = f"after chunks.timeout ({self._config.chunks.timeout_seconds:g} s)"
        overdue = self._overdue(reached_timestamp_ms)
        return [self._refuse(self._close(pending).abandoned(when)) for pending in overdue]

    def _overdue(self, reached_timestamp_ms: int | None) -> list[PendingGroup]:
        """The clock is not enough: a reader that is behind has yet to see pieces that came in time."""
        timeout_ms = self._config.chunks.timeout_seconds * _MS_PER_SECOND
        return [
            self._pending[opening.fingerprint]
            for opening in self._state.open
            if self._now_ms() - opening.seen_at_ms >= timeout_ms
            and (reached_timestamp_ms is None or reached_timestamp_ms - opening.timestamp_ms >= timeout_ms)
        ]

    def _open(self, group: envelope.Group, piece: Message) -> PendingGroup:
        opening = Opening(group.fingerprint, _offset(piece), self._now_ms(), piece.timestamp()[1])
        self._state = replace(self._state, open=(*self._state.open, opening))
        return self._pending.setdefault(group.fingerprint, PendingGroup(opening))

    def _refresh(self, pending: PendingGroup, piece: Message) -> None:
        """Repeats count too: they are dropped, so the rest of a resend needs the pieces that are held."""
        pending.opening = pending.opening._replace(
            seen_at_ms=self._now_ms(), timestamp_ms=piece.timestamp()[1]
        )
        self._pending.move_to_end(pending.opening.fingerprint)
        self._list_open()

    def _close(self, pending: PendingGroup) -> PendingGroup:
        del self._pending[pending.opening.fingerprint]
        self._held_bytes -= pending.held_bytes
        self._list_open()
        return pending

    def _list_open(self) -> None:
        openings = sorted((each.opening for each in self._pending.values()), key=attrgetter("offset"))
        self._state = replace(self._state, open=tuple(openings))

    def _idlest(self) -> PendingGroup:
        return next(iter(self._pending.values()))

    def _refuse(self, bad: Bad) -> Step:
        return Step(self._next_offset, self._state, bad=bad)

    def _now_ms(self) -> int:
        return int(self._clock() * _MS_PER_SECOND)


def _piece_headers(messages: Messages) -> Iterator[tuple[int, bytes]]:
    for position, headers in enumerate(messages.headers):
        if headers and (header := last_header(headers, envelope.HEADER)) is not None:
            yield position, header


def _offset(message: Message) -> int:
    return message.offset() or 0
