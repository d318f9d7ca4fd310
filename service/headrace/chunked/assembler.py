"""Turns the pieces in one partition back into whole messages, each exactly once."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter

from headrace.chunked import envelope
from headrace.chunked.manifest import merge_body
from headrace.chunked.state import ChunkState, Opening
from headrace.config import TopicConfig
from headrace.errors import Fault, Reason
from headrace.messages import NO_MESSAGES, BadMessages, Messages
from headrace.text import byte_size

# About what a held message costs besides its bytes, so that empty pieces count against the limit too.
_PIECE_OVERHEAD_BYTES = 512


@dataclass
class PendingGroup:
    opening: Opening
    group: envelope.Group | None = None  # Not known after a restart, until a piece has been read again.
    pieces: dict[int, Messages] = field(default_factory=dict)
    """One message each."""
    held_bytes: int = 0

    def hold(self, group: envelope.Group, index: int, piece: Messages) -> int:
        """Return the number of bytes that this adds."""
        header_bytes = sum(len(name) + len(value or b"") for name, value in piece.headers[0])
        size = len(piece.data) + len(piece.keys[0] or b"") + header_bytes + _PIECE_OVERHEAD_BYTES
        self.group, self.pieces[index] = group, piece
        self.held_bytes += size
        return size

    def merged(self, group: envelope.Group, last: Messages, max_parsed_bytes: int) -> Messages:
        """The message that the producer could not send, in the place of the last piece. Raises a Fault."""
        body = group.join(self.pieces[index].data for index in range(group.piece_count))
        return Messages.of(
            [merge_body(body, group.manifest_size, max_parsed_bytes) if group.manifest_size else body],
            partitions=last.partitions,
            offsets=last.offsets,
            timestamps_ms=last.timestamps_ms,
            leader_epochs=last.leader_epochs,
            keys=last.keys,
            headers=[[header for header in last.headers[0] if header[0] != envelope.HEADER] or None],
        )

    def failed(self, fault: Fault) -> BadMessages:
        return BadMessages(Messages.concat(self.pieces.values()), [fault] * len(self.pieces))

    def abandoned(self, when: str) -> BadMessages:
        if self.group is None:
            return BadMessages()
        detail = f"group {self.group.id} had {len(self.pieces):,} of {self.group.piece_count:,} pieces {when}"
        return self.failed(Fault(Reason.INCOMPLETE_CHUNKS, detail))


# Every log entry lists both kinds of group.
MAX_OPEN_GROUPS = 256
REMEMBERED_GROUPS = 1024

_MS_PER_SECOND = 1000
_NO_GROUPS = ChunkState()


@dataclass(frozen=True)
class Step:
    """What one piece or one time-out did."""

    state: ChunkState
    messages: Messages = NO_MESSAGES
    bad: BadMessages = field(default_factory=BadMessages)
    merged: int = 0
    """Pieces that went into the message in `messages`, besides the one whose offset it has."""
    repeated: int = 0


class Assembler:
    """Pure logic, apart from the clock. A piece is one message, whose `data` is just its value."""

    def __init__(
        self, config: TopicConfig, clock: Callable[[], float], state: ChunkState = _NO_GROUPS
    ) -> None:
        self._config, self._clock, self._state = config, clock, state
        self._pending = OrderedDict((opening.fingerprint, PendingGroup(opening)) for opening in state.open)
        """In the order of their latest pieces."""
        self._held_bytes = 0

    @property
    def has_overdue(self) -> bool:
        """By the clock alone."""
        return bool(self._overdue(reached_timestamp_ms=None))

    def restore(self, piece: Messages, header: bytes) -> None:
        """Take back a piece that was read before a restart, if an open group held it."""
        try:
            group, index = envelope.parse_header(header)
        except Fault:
            return  # It was reported when it was first read.
        if (pending := self._pending.get(group.fingerprint)) and piece.offsets[0] >= pending.opening.offset:
            self._pending.move_to_end(pending.opening.fingerprint)
            if index not in pending.pieces:
                self._held_bytes += pending.hold(group, index, piece)

    def expire(self, reached_timestamp_ms: int | None) -> list[Step]:
        """Time out open groups, given the partition's newest timestamp, or None at its end."""
        when = f"after chunks.timeout ({self._config.chunks.timeout_seconds:g} s)"
        return [self._step(self._close(each).abandoned(when)) for each in self._overdue(reached_timestamp_ms)]

    def add(self, piece: Messages, header: bytes) -> Step:
        try:
            group, index = envelope.parse_header(header)
            if pending := self._pending.get(group.fingerprint):
                self._refresh(pending, piece)
            if self._is_repeat(group, index, piece):
                return Step(self._state, repeated=1)
            self._check_size(group)
        except Fault as fault:
            return self._step(BadMessages(piece, [fault.with_traceback(None)]))
        pending = pending or self._open(group, piece)
        self._held_bytes += pending.hold(group, index, piece)
        if len(pending.pieces) == group.piece_count:
            return self._complete(pending, group, piece)
        return self._step(self._make_room())

    def _is_repeat(self, group: envelope.Group, index: int, piece: Messages) -> bool:
        pending = self._pending.get(group.fingerprint)
        if pending is None or index not in pending.pieces:
            return group.fingerprint in self._state.completed
        if pending.pieces[index].data != piece.data:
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

    def _complete(self, pending: PendingGroup, group: envelope.Group, last: Messages) -> Step:
        self._close(pending)
        try:
            whole = pending.merged(group, last, self._config.limits.decoded_size)
        except Fault as fault:
            return self._step(pending.failed(fault.with_traceback(None)))
        completed = (*self._state.completed, group.fingerprint)[-REMEMBERED_GROUPS:]
        self._state = replace(self._state, completed=completed)
        return Step(self._state, whole, merged=group.piece_count - 1)

    def _make_room(self) -> BadMessages:
        """Give up the groups that have been silent longest, as the likeliest to have lost their producer."""
        bad = []
        if len(self._pending) > MAX_OPEN_GROUPS:
            bad.append(
                self._close(self._idlest()).abandoned(f"when more than {MAX_OPEN_GROUPS} groups were open")
            )
        while self._held_bytes > (limit := self._config.chunks.pending_size):
            when = f"when chunks.pending_size ({byte_size(limit)}) ran out"
            bad.append(self._close(self._idlest()).abandoned(when))
        return BadMessages.concat(bad)

    def _overdue(self, reached_timestamp_ms: int | None) -> list[PendingGroup]:
        """The clock is not enough: a reader that is behind has yet to see pieces that came in time."""
        timeout_ms = self._config.chunks.timeout_seconds * _MS_PER_SECOND
        return [
            self._pending[opening.fingerprint]
            for opening in self._state.open
            if self._now_ms() - opening.seen_at_ms >= timeout_ms
            and (reached_timestamp_ms is None or reached_timestamp_ms - opening.timestamp_ms >= timeout_ms)
        ]

    def _open(self, group: envelope.Group, piece: Messages) -> PendingGroup:
        opening = Opening(
            group.fingerprint, int(piece.offsets[0]), self._now_ms(), int(piece.timestamps_ms[0])
        )
        self._state = replace(self._state, open=(*self._state.open, opening))
        return self._pending.setdefault(group.fingerprint, PendingGroup(opening))

    def _refresh(self, pending: PendingGroup, piece: Messages) -> None:
        """Repeats count too: they are dropped, so the rest of a resend needs the pieces that are held."""
        pending.opening = pending.opening._replace(
            seen_at_ms=self._now_ms(), timestamp_ms=int(piece.timestamps_ms[0])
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

    def _step(self, bad: BadMessages) -> Step:
        return Step(self._state, bad=bad)

    def _now_ms(self) -> int:
        return int(self._clock() * _MS_PER_SECOND)
