"""What the consumer loop asks of storage.

The loop must keep polling Kafka, so each method says whether it may block:

- "Blocks" means that it may wait for the store, for as long as a request takes. The loop calls it on a
  worker. Calls on one partition's log come one at a time, in order.
- All others are called on the loop's thread. They may append to a local file, and wait for nothing else.

Any method may raise Outage if the store fails, or Conflict if another writer has taken the partition. After
either, the caller discards the partition's uncommitted ranges and recovers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol, Self, TypeVar

from headrace.chunked.state import ChunkState
from headrace.features.batch import Decoded
from headrace.features.feature import ReaderSchema
from headrace.messages import BadMessages

EpochSpans = tuple[tuple[int, int, int], ...]
"""Leader epochs that were read, as (epoch, first offset, next offset), with the most recent last."""

StartOffsets = Callable[[], Mapping[int, int]]
"""Asks the broker where each partition of a new dataset starts."""


@dataclass(frozen=True)
class PartitionFacts:
    """What the broker says. Ask before the log is read, or a fresh group offset would seem ahead of it."""

    topic_id: str | None
    earliest_offset: int
    hint_metadata: str | None = None
    """The metadata of the group's committed offset."""
    leader: tuple[int, int] | None = None
    """The end of the leader's log, and its epoch."""
    offset_at: Callable[[datetime], int] | None = None


class CommittedFile(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def count(self) -> int: ...
    @property
    def size(self) -> int: ...


class Commit(Protocol):
    """One entry of a partition's log."""

    @property
    def next_offset(self) -> int: ...
    @property
    def needed_offset(self) -> int:
        """Below `next_offset` if unfinished chunked messages must be read again."""

    @property
    def leader_epochs(self) -> EpochSpans: ...
    @property
    def hint(self) -> str:
        """The metadata to commit with the group's offset."""

    @property
    def shards(self) -> Sequence[CommittedFile]: ...
    @property
    def dead_letters(self) -> CommittedFile | None: ...


class OffsetRange(Protocol):
    """Consecutive offsets of one partition, and what they gave. It is committed whole or not at all."""

    next_offset: int
    chunk_state: ChunkState
    records: int
    leader_epochs: EpochSpans

    @property
    def size_bytes(self) -> int: ...
    @property
    def age_seconds(self) -> float: ...
    @property
    def is_empty(self) -> bool: ...
    @property
    def is_due(self) -> bool:
        """It is old enough to commit."""

    @property
    def is_full(self) -> bool:
        """It should be rolled before more is written."""

    def write_rows(self, decoded: Decoded, start: int, stop: int) -> int:
        """Take the rows of messages `start` to `stop`, or until it may be full. Return where it stopped.

        Its first rows bind it to their features version, and rows of another version find it full.
        """

    def write_dead_letters(self, bad: BadMessages) -> None: ...
    def count_skipped(self, kind: str, count: int) -> None: ...
    def record_gap(self, first_offset: int, next_offset: int) -> None:
        """Offsets whose messages Kafka has lost."""

    def advance(self, next_offset: int, chunk_state: ChunkState | None = None) -> None:
        """Everything below this offset is accounted for."""

    def roll(self, leader_epochs: EpochSpans) -> Self:
        """Close it for its commit, and return the range after it."""

    def discard(self) -> None:
        """Safe from any thread. Once its commit has begun, this does nothing."""


_Range = TypeVar("_Range", bound=OffsetRange, contravariant=True)


class CommitLog(Protocol[_Range]):
    """One partition's record of what is committed. Every method blocks."""

    def recover(self, facts: PartitionFacts) -> Commit:
        """Fence every earlier writer, and return where to go on."""

    def rewind(self, offset: int, leader_epochs: EpochSpans) -> Commit:
        """Right after a recovery, go back to where Kafka's log was truncated."""

    def commit(self, pending: _Range) -> Commit:
        """Make a rolled range durable and visible. Ranges come in order."""

    def committed_offset(self) -> int | None:
        """How far any writer has got. It only reads."""

    def leader_epochs(self) -> EpochSpans:
        """Those of the newest commit, by any writer. It only reads."""


class Sink(Protocol):
    """Where one topic goes. Opening one blocks. Call `pin`, then for each partition `recover` and `begin`."""

    @property
    def location(self) -> str:
        """For log lines."""

    @property
    def is_new(self) -> bool:
        """Nothing had been committed when the store was last asked."""

    @property
    def pinned(self) -> ReaderSchema | None:
        """The reader schema that the dataset already has."""

    @property
    def features_version(self) -> int: ...

    def pin(self, proposed: ReaderSchema | None, start_offsets: StartOffsets) -> ReaderSchema | None:
        """Blocks. Agree on a schema with the other replicas, and return the one to decode with.

        Under `evolve`, raises Conflict if `pinned` has changed. Propose again, from what it is then.
        """

    def schemas_for_units(self) -> list[str]:
        """Blocks. If it never recorded the units of its times, its latest rows' writers, highest id first."""

    def warm_up(self, decoded: Decoded) -> None:
        """Blocks, to compile what writing needs. An empty batch will do."""

    def log(self, partition: int) -> CommitLog[Any]: ...

    def begin(self, fence: Any) -> OffsetRange:
        """Open the first range after the commit that `recover` or `rewind` returned."""

    def close(self) -> None:
        """Blocks."""
