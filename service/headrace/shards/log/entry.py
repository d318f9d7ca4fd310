"""One entry of a partition's log: a range of offsets, and the files that it became."""

import gzip
import re
import zlib
from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from headrace.chunked.state import ChunkState
from headrace.errors import DamagedFile
from headrace.features.statistics.summary import Statistics
from headrace.kernels.jit import Ints
from headrace.shards.log import paths
from headrace.shards.log.document import Document
from headrace.sink import EpochSpans

NO_STATISTICS = msgspec.Raw(b"null")

# A log is input like any other: it must not send a reader or a writer outside the dataset.
_PARTS = r"(/[\w=-][\w=.-]*)+\Z"
PublishedPath = Annotated[str, msgspec.Meta(pattern=rf"\A(data|dead-letters){_PARTS}")]
StagedPath = Annotated[str, msgspec.Meta(pattern=rf"\A_staging{_PARTS}")]

_MERGED_AT_ONCE = 32
_HINT = re.compile(r"headrace/1 dataset=(\w+) seq=(\d+)")


class File(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    path: PublishedPath
    staged: StagedPath
    partition: int
    seq: int
    count: int
    size: int
    crc32: int
    """Of the stored bytes, as zlib computes it."""

    @property
    def stored_path(self) -> str:
        """Of the file that holds it."""
        return self.path

    @property
    def is_from_change(self) -> bool:
        return paths.is_from_change(self.stored_path)


class Piece(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """Where a change has put a shard. The shard keeps its `path` as its name."""

    file: PublishedPath
    file_size: int
    span: tuple[Annotated[int, msgspec.Meta(ge=0)], int] | None
    """Its bytes in a TFRecord file, or its rows in a Parquet file. None if it has the file to itself."""
    rewrites: int
    """How many times compaction has copied it."""
    described_in: int | None
    """The change that has its statistics, if its entry's do not hold."""


class Shard(File, frozen=True, kw_only=True, omit_defaults=True):
    features_version: int
    split: str | None
    schema_ids: tuple[str, ...]
    min_timestamp_ms: int | None
    max_timestamp_ms: int | None
    statistics: msgspec.Raw = NO_STATISTICS
    """Left as JSON until it is asked for, since it is most of an entry."""
    fallback_rows: int = 0
    """Under `time`, the rows whose own is null or absurd."""
    fallback_times: bytes = b""
    """Kafka's times for those rows, which the shard may not hold. Summaries leave them out."""
    piece: Piece | None = None

    @property
    def stored_path(self) -> str:
        return self.piece.file if self.piece else self.path

    @property
    def span(self) -> range | None:
        """Its place in a merged file."""
        return range(*self.piece.span) if self.piece and self.piece.span else None

    @property
    def described_in(self) -> int | None:
        return self.piece.described_in if self.piece else None

    @property
    def has_statistics(self) -> bool:
        return self.statistics != NO_STATISTICS

    def outline(self) -> Self:
        return msgspec.structs.replace(self, statistics=NO_STATISTICS, fallback_times=b"")


class DeadLetterFile(File, frozen=True, kw_only=True):
    reasons: dict[str, int]


class JoinPosition(msgspec.Struct, frozen=True):
    """Which rows of a partition are joined: all those of entries below `next_seq`, and those of further
    entries below `open_seq` that are due by `cutoff_ms`."""

    next_seq: int = 0
    open_seq: int = 0
    cutoff_ms: int = 0

    @property
    def is_open(self) -> bool:
        """Whether some entries are joined in part."""
        return self.next_seq < self.open_seq


class Entry(Document, frozen=True, kw_only=True):
    dataset_id: str
    partition: int
    seq: int
    first_offset: int
    next_offset: int
    topic_id: str | None
    group: str
    features_version: int
    written_at_ms: int
    start_version: int | None = None
    """Until the partition's first non-empty entry, the features file whose `start` gave the offset."""
    skipped: dict[str, int] = {}  # noqa: RUF012 - msgspec copies an empty default.
    gaps: tuple[tuple[int, int], ...] = ()
    """Offsets that Kafka deleted while the dataset still needed them, as (first, next) offsets."""
    leader_epochs: EpochSpans = ()
    """The latest leader epochs that were read, as (epoch, first, next), and the most recent last."""
    rewound_from: int | None = None
    """Where the entry before ended, if Kafka's log was truncated and reading goes on elsewhere."""
    replay_from: int | None = None
    chunks: dict[str, Any] | None = None
    shards: tuple[Shard, ...] = ()
    dead_letters: DeadLetterFile | None = None
    joined: JoinPosition | UnsetType = UNSET
    """Only in a join's log, whose offsets count the rows that it has taken."""

    @property
    def files(self) -> tuple[File, ...]:
        return (*self.shards, self.dead_letters) if self.dead_letters else self.shards

    @property
    def records(self) -> int:
        return sum(shard.count for shard in self.shards)

    @property
    def chunk_state(self) -> ChunkState:
        return ChunkState.from_json(self.chunks)

    @property
    def needed_offset(self) -> int:
        """The first offset that the next reader needs from Kafka."""
        replay_from = self.chunk_state.replay_from
        return self.next_offset if replay_from is None else replay_from

    @property
    def hint(self) -> str:
        """The metadata to commit with the group's offset."""
        return f"headrace/1 dataset={self.dataset_id} seq={self.seq}"


class Hint(NamedTuple):
    dataset_id: str
    seq: int

    @classmethod
    def parse(cls, metadata: str | None) -> Self | None:
        """None for what another program committed, such as a reset of the group's offsets."""
        match = _HINT.fullmatch(metadata or "")
        return cls(match[1], int(match[2])) if match else None


def lost_offsets(gaps: Iterable[tuple[int, int]]) -> int:
    """A gap that starts below 0 is from a broker's time-out that was taken for an offset."""
    return sum(max(end, 0) - max(first, 0) for first, end in gaps)


def pack_times(times_ms: Ints, previous_ms: int = 0) -> bytes:
    """The differences between them, as a gzip member. Further members may follow it."""
    return gzip.compress(np.diff(times_ms, prepend=previous_ms).astype("<i8").tobytes(), mtime=0)


def unpack_times(packed: bytes) -> Ints:
    try:
        return np.frombuffer(gzip.decompress(packed), "<i8").cumsum()
    except (EOFError, OSError, ValueError, zlib.error):
        raise DamagedFile("the log holds damaged times; `headrace verify` says where") from None


def pack_statistics(statistics: Statistics) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(statistics.to_json()))


def unpack_statistics(packed: msgspec.Raw) -> Statistics:
    try:
        return Statistics.from_json(msgspec.json.decode(packed))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DamagedFile("the log holds damaged statistics; `headrace verify` says where") from None


def merge_statistics(packed: Iterable[msgspec.Raw]) -> Statistics:
    """A few at a time, because parsed statistics are many times the size of their JSON."""
    merged, parts = Statistics(), map(unpack_statistics, packed)
    while some := list(islice(parts, _MERGED_AT_ONCE)):
        merged = Statistics.merge([merged, *some])
    return merged
