"""A live reader's position in a topic: how it is tracked during a pass, and how it is saved."""

import os
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.chunked.state import ChunkState
from headrace.errors import ConfigError
from headrace.kafka.cluster import TopicMetadata
from headrace.kernels.jit import Ints
from headrace.messages import NO_EPOCH
from headrace.readers import versioned
from headrace.readers.options import Worker

CHECKPOINT_FILE = "checkpoint.json"

_KIND, _VERSION = "position", 1
_CHECKPOINT_KIND, _CHECKPOINT_VERSION = "checkpoint", 1


class Cursor(NamedTuple):
    """The next record of one partition."""

    offset: int
    rows: int = 0
    """How many records of the message at that offset have been read. An Avro container holds many."""
    chunks: ChunkState = ChunkState()
    epoch: int = NO_EPOCH
    """The leader epoch of the last message that was read, which shows whether Kafka still has it."""

    @property
    def read_from(self) -> int:
        """The offset to fetch from. It is earlier than `offset` while a chunk group is open."""
        return self.offset if self.chunks.replay_from is None else self.chunks.replay_from


Cursors = Mapping[int, Cursor]


@dataclass(frozen=True)
class Position:
    """A place between two batches of a topic, which `kafka_dataset` takes as `start`.

    Get one from `Position.load` or `Position.from_json`. Its contents are private, because it can point
    inside an Avro container or between the pieces of a large message.
    """

    _topic: str
    _topic_id: str | None
    _worker: Worker
    _cursors: Cursors

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self | None:
        """Read the position that a `ResumeCallback` last saved.

        Args:
            folder: The folder that the callback was given.

        Returns:
            The position, or None if the folder has no checkpoint.

        Raises:
            HeadraceError: The checkpoint is damaged, or needs a newer Headrace.
        """
        checkpoint = Checkpoint.load(Path(folder))
        return cls.from_json(checkpoint.position) if checkpoint else None

    def to_json(self) -> str:
        """Convert the position to text.

        Returns:
            One line of JSON, which `from_json` reads in this release and in every later one.
        """
        partitions = {
            str(partition): {"offset": offset, "rows": rows, "chunks": chunks.to_json()}
            | ({} if epoch == NO_EPOCH else {"leader_epoch": epoch})
            for partition, (offset, rows, chunks, epoch) in self._cursors.items()
        }
        fields = {"topic": self._topic, "topic_id": self._topic_id, "shard": self._worker}
        return versioned.dump(_KIND, _VERSION, {**fields, "partitions": partitions})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read a position from text.

        Args:
            text: What `to_json` returned.

        Returns:
            The position.

        Raises:
            HeadraceError: The text is not a position, or needs a newer Headrace.
        """
        with versioned.parsed(_KIND, _VERSION, text, "Position.from_json") as fields:
            cursors = {
                int(partition): Cursor(
                    int(at["offset"]),
                    int(at["rows"]),
                    ChunkState.from_json(at["chunks"]),
                    int(at.get("leader_epoch", NO_EPOCH)),
                )
                for partition, at in fields["partitions"].items()
            }
            return cls(fields["topic"], fields["topic_id"], Worker.from_option(fields["shard"]), cursors)

    def __repr__(self) -> str:
        offsets = {partition: cursor.offset for partition, cursor in sorted(self._cursors.items())}
        return f"<Position in {self._topic!r} at {offsets}>"


class Checkpoint(NamedTuple):
    """The contents of CHECKPOINT_FILE, which pairs a model's weights with a position."""

    weights: str
    """The name of a file in the same folder."""
    position: str
    epoch: int
    """The epoch that the position lies in, from 0."""
    options: dict[str, Any]
    """The dataset's `encode` and `weight`. The file has them only if there are any."""

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        path = folder / CHECKPOINT_FILE
        if not path.exists():
            return None
        with versioned.parsed(_CHECKPOINT_KIND, _CHECKPOINT_VERSION, path.read_bytes(), str(path)) as fields:
            return cls(
                fields["weights"], fields["position"], int(fields["epoch"]), dict(fields.get("options", {}))
            )

    def to_json(self) -> str:
        fields = {name: value for name, value in self._asdict().items() if name != "options" or value}
        return versioned.dump(_CHECKPOINT_KIND, _CHECKPOINT_VERSION, fields)


def cursors_for(position: Position, topic: TopicMetadata, worker: Worker) -> Cursors:
    """Return a position's cursors, after checking that it belongs to this topic and this worker."""
    if position._topic != topic.name:
        raise ConfigError(f"the position is in topic {position._topic!r}, not {topic.name!r}")
    if topic.replaces(position._topic_id):
        raise ConfigError(
            f"the position is in another topic named {topic.name!r}: "
            "it was deleted and made again, or this is another cluster"
        )
    if position._worker != worker:
        raise ConfigError(f"the position belongs to shard={tuple(position._worker)}, not {tuple(worker)}")
    return position._cursors


@dataclass(frozen=True)
class OffsetSpan:
    """Consecutive messages, and the rows that they gave."""

    partitions: Ints
    offsets: Ints
    epochs: Ints
    row_messages: Ints
    """For each decoded row, the index of its message."""
    kept: Ints
    """The decoded rows that go into batches."""
    chunks: Mapping[int, ChunkState]
    """Each partition's chunk state after the last of these messages."""


class PositionTracker:
    """Turns a count of consumed rows into a position, however far ahead the pass has read.

    The reading thread appends spans, and the consuming thread advances through them.
    """

    def __init__(self, cursors: Cursors) -> None:
        self.has_ended = False
        """Whether the pass has read its last message."""
        self._cursors = dict(cursors)
        self._spans: deque[OffsetSpan] = deque()
        self._rows_into_first = 0
        self._lock = threading.Lock()

    def append(self, span: OffsetSpan) -> None:
        with self._lock:
            self._spans.append(span)

    def finish(self) -> None:
        self.has_ended = True

    def advance(self, rows: int) -> int:
        """Move forward by `rows`, or by all the rows read if those are fewer. Return the number moved."""
        with self._lock:
            self._rows_into_first += rows
            while self._spans and len(self._spans[0].kept) <= self._rows_into_first:
                span = self._spans.popleft()
                self._rows_into_first -= len(span.kept)
                _move_past(self._cursors, span, len(span.offsets))
                for partition, state in span.chunks.items():
                    self._cursors[partition] = self._cursors[partition]._replace(chunks=state)
            if not self._spans:
                rows, self._rows_into_first = rows - self._rows_into_first, 0
            return rows

    def cursors(self) -> Cursors:
        with self._lock:
            cursors = dict(self._cursors)
            if self._rows_into_first:
                span = self._spans[0]
                row = int(span.kept[self._rows_into_first])
                message = int(span.row_messages[row])
                _move_past(cursors, span, message)
                rows_read = row - int(span.row_messages.searchsorted(message))
                _set_cursor(cursors, span, message, int(span.offsets[message]), rows_read)
            return cursors


def _move_past(cursors: dict[int, Cursor], span: OffsetSpan, messages: int) -> None:
    """Move the cursors past the first `messages` messages of a span."""
    partitions = span.partitions[:messages]
    last_messages = np.full(partitions.max(initial=0) + 1, -1)
    np.maximum.at(last_messages, partitions, np.arange(messages))  # Several times quicker than `np.unique`.
    for message in last_messages[last_messages >= 0].tolist():
        _set_cursor(cursors, span, message, int(span.offsets[message]) + 1, 0)


def _set_cursor(cursors: dict[int, Cursor], span: OffsetSpan, message: int, offset: int, rows: int) -> None:
    partition = int(span.partitions[message])
    before = cursors.get(partition, Cursor(0))
    chunks = before.chunks if offset >= before.offset else ChunkState()  # Reading went back to a truncation.
    cursors[partition] = Cursor(offset, rows, chunks, int(span.epochs[message]))
