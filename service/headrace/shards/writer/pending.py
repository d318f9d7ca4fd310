"""The range of one partition that has been read and is not yet committed."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from msgspec import UNSET, UnsetType

from headrace.chunked.state import ChunkState
from headrace.config import RowSettings
from headrace.config.service import RollConfig
from headrace.config.values import MIB
from headrace.features.batch import Decoded, Layout
from headrace.features.feature import FeatureSet
from headrace.features.statistics.accumulator import MAX_ELEMENTS
from headrace.kernels.jit import Ints
from headrace.messages import BadMessages
from headrace.retry import Clock
from headrace.shards.format import ShardFormat
from headrace.shards.log.entry import JoinPosition
from headrace.shards.stores.store import Store
from headrace.shards.writer.files import OpenDeadLetters, OpenShard, StagedFile
from headrace.shards.writer.routing import Destination, Router
from headrace.sink import EpochSpans

MAX_PERIODS = 100
"""The days or hours that one range may have shards open for."""
ASSURED_PERIODS = 3
"""Those that it may have even when the topic's open shards have used up their memory."""
OPEN_SHARDS_BYTES = 64 * MIB
"""The memory that a topic's open shards may take before its ranges are held to a few periods each."""

# What an open shard holds, nearly all of it running statistics.
_SHARD_BYTES, _FEATURE_BYTES, _ELEMENT_BYTES = 4096, 256, 32
# A compressor holds bytes back, so near `roll.size` the room seems not to shrink. Steps stay this large.
_LEAST_STEP_OF_SIZE = 1 / 64


class ShardEncoder:
    """Routes and encodes rows for all the open ranges of a topic, so that a partition costs little memory."""

    def __init__(self, format: ShardFormat[Any], config: RowSettings) -> None:
        self._format, self._config = format, config
        self._open_shards: weakref.WeakSet[OpenShard] = weakref.WeakSet()
        self._router: tuple[Layout, Router] | None = None
        self._versions: dict[FeatureSet, int] = {}
        self._newest_version = 0
        self.record_bytes: float | None = None
        """The mean size of the records last encoded."""

    def add_version(self, features: FeatureSet, number: int) -> None:
        self._versions[features] = self._newest_version = number

    def version_of(self, features: FeatureSet) -> int:
        """Not always the newest, since rows that were decoded before a change may be written after it."""
        return self._versions.get(features, self._newest_version)

    def router(self, layout: Layout) -> Router:
        if self._router is None or self._router[0] is not layout:
            self._router = layout, Router(self._config, layout.features)
        return self._router[1]

    def spare_shards(self, features: FeatureSet) -> int:
        """How many more fit in the topic's memory."""
        elements = sum(min(math.prod(each.shape), MAX_ELEMENTS) for each in features if each.shape)
        shard_bytes = _SHARD_BYTES + _FEATURE_BYTES * len(features) + _ELEMENT_BYTES * elements
        return OPEN_SHARDS_BYTES // shard_bytes - len(self._open_shards)

    def open(self, file: StagedFile, destination: Destination) -> OpenShard:
        self._open_shards.add(shard := OpenShard(file, destination, self._format))
        return shard

    def write(self, decoded: Decoded, parts: list[tuple[OpenShard, Ints]]) -> int:
        """Return the number of rows."""
        size_bytes = self._format.write(decoded.batch, [(shard.stream, rows) for shard, rows in parts])
        for shard, rows in parts:
            shard.count(decoded, rows)
        count = sum(len(rows) for _, rows in parts)
        self.record_bytes = size_bytes / count if count else None
        return count


@dataclass(frozen=True)
class RangePosition:
    """Where in its partition's log a range belongs."""

    partition: int
    fence_seq: int
    """The entry with which this writer took the partition. A recovery voids all ranges begun before it."""
    seq: int
    first_offset: int
    chunk_state: ChunkState


class PendingRange:
    """The sink's OffsetRange. The polling thread fills and rolls it. A worker may then commit it."""

    def __init__(
        self, store: Store, encoder: ShardEncoder, roll: RollConfig, clock: Clock, position: RangePosition
    ) -> None:
        self._store, self._encoder, self._roll, self._clock, self.position = (
            store,
            encoder,
            roll,
            clock,
            position,
        )
        self.first_offset = self.next_offset = position.first_offset
        self.chunk_state = position.chunk_state
        self.records = 0
        self.skipped: Counter[str] = Counter()
        self.gaps: list[tuple[int, int]] = []
        self.leader_epochs: EpochSpans = ()
        self.shards: dict[int, OpenShard] = {}
        self.dead_letters: OpenDeadLetters | None = None
        self.joined: JoinPosition | UnsetType = UNSET
        self.files: list[StagedFile] = []
        self.features_version: int | None = None
        """That of its rows, once it has some."""
        self._layout: Layout | None = None
        self._opened_at: float | None = None
        self._refuses_rows = self._is_rolled = False
        self._claim = threading.Lock()  # Taken once and for all, by a commit or by a discard.

    @property
    def size_bytes(self) -> int:
        pending_bytes = sum(shard.stream.pending_bytes for shard in self.shards.values())
        return sum(file.size for file in self.files) + pending_bytes

    @property
    def age_seconds(self) -> float:
        return 0.0 if self._opened_at is None else self._clock.monotonic() - self._opened_at

    @property
    def is_empty(self) -> bool:
        return self._opened_at is None

    @property
    def is_due(self) -> bool:
        return self.age_seconds >= self._roll.age_seconds

    @property
    def is_full(self) -> bool:
        roll = self._roll
        return (
            self._refuses_rows
            or self.records >= (roll.records or math.inf)
            or self.size_bytes >= roll.size
            or any(shard.stream.is_full for shard in self.shards.values())
        )

    def write_rows(self, decoded: Decoded, start: int, stop: int) -> int:
        with self._discarding_on_failure():
            return self._write_rows(decoded, start, stop)

    def write_dead_letters(self, bad: BadMessages) -> None:
        if bad:
            with self._discarding_on_failure():
                self.dead_letters = self.dead_letters or OpenDeadLetters(self._new_file())
                self.dead_letters.write(bad)

    def count_skipped(self, kind: str, count: int) -> None:
        if count:
            self.skipped[kind] += count
            self._note_content()

    def record_gap(self, first_offset: int, next_offset: int) -> None:
        self.gaps.append((first_offset, next_offset))
        self._note_content()

    def advance(self, next_offset: int, chunk_state: ChunkState | None = None) -> None:
        if next_offset > self.next_offset:
            self.next_offset = next_offset
            self._note_content()
        if chunk_state is not None and chunk_state != self.chunk_state:
            self.chunk_state = chunk_state
            self._note_content()

    def record_join(self, position: JoinPosition) -> None:
        self.joined = position
        self._note_content()

    def roll(self, leader_epochs: EpochSpans = ()) -> Self:
        with self._discarding_on_failure():
            for shard in self.shards.values():
                shard.stream.finish()
        self._is_rolled, self.leader_epochs = True, leader_epochs
        seq, offset, state = self.position.seq + 1, self.next_offset, self.chunk_state
        following = replace(self.position, seq=seq, first_offset=offset, chunk_state=state)
        return type(self)(self._store, self._encoder, self._roll, self._clock, following)

    def discard(self) -> None:
        """Once a commit has begun this does nothing, since the log may name the files."""
        if self._claim.acquire(blocking=False):
            for shard in self.shards.values():
                shard.stream.abandon()
            self.delete_files()

    def claim(self) -> bool:
        """Take the files for a commit. False if they were discarded, or another commit has them."""
        assert self._is_rolled, "roll() comes before a commit"
        return self._claim.acquire(blocking=False)

    def delete_files(self) -> None:
        for file in self.files:
            file.delete()

    def _write_rows(self, decoded: Decoded, start: int, stop: int) -> int:
        rows = _indexes_between(decoded.row_messages, start, stop)
        if not rows:
            return stop
        if not self._bind(decoded.batch.layout):
            self._refuses_rows = True
            return start
        router = self._encoder.router(decoded.batch.layout)
        if not self.is_full:  # A caller that cannot roll just now must still get on.
            stop = self._message_limit(decoded, rows, stop)
            rows = _indexes_between(decoded.row_messages, start, stop)
        groups = router.groups(decoded, rows)
        if not self.is_full and (row := self._first_row_past_periods(decoded, groups)) is not None:
            self._refuses_rows = True
            stop = int(decoded.row_messages[row])
            groups = {route: kept for route, rows in groups.items() if len(kept := rows[rows < row])}
        if groups:
            self._write_groups(decoded, router, groups)
        return stop

    def _bind(self, layout: Layout) -> bool:
        """Return whether rows of this layout belong in the range."""
        if layout is not self._layout:
            version = self._encoder.version_of(layout.features)
            if self.features_version not in (None, version):
                return False
            self._layout, self.features_version = layout, version
        return True

    def _message_limit(self, decoded: Decoded, rows: range, stop: int) -> int:
        """Stop after the message that reaches `roll.records`, or is expected to reach `roll.size`."""
        roll, record_bytes = self._roll, self._encoder.record_bytes
        room_bytes = max(roll.size - self.size_bytes, roll.size * _LEAST_STEP_OF_SIZE)
        room = math.ceil(room_bytes / record_bytes) if record_bytes else 1
        if roll.records:
            room = min(room, roll.records - self.records)
        return stop if room >= len(rows) else int(decoded.row_messages[rows[room - 1]]) + 1

    def _first_row_past_periods(self, decoded: Decoded, groups: dict[int, Ints]) -> int | None:
        if groups.keys() <= self.shards.keys():
            return None
        router = self._encoder.router(decoded.batch.layout)
        periods = set(map(router.period, self.shards))
        spare_shards = self._encoder.spare_shards(decoded.batch.features)
        new_routes = sorted(groups.keys() - self.shards.keys(), key=lambda route: groups[route][0])
        for opened, route in enumerate(new_routes):
            periods.add(router.period(route))
            if len(periods) > (MAX_PERIODS if opened < spare_shards else ASSURED_PERIODS):
                return int(groups[route][0])
        return None

    def _write_groups(self, decoded: Decoded, router: Router, groups: dict[int, Ints]) -> None:
        for route in groups:
            if route not in self.shards:
                self.shards[route] = self._encoder.open(self._new_file(), router.destination(route))
        self.records += self._encoder.write(
            decoded, [(self.shards[route], groups[route]) for route in groups]
        )

    def _new_file(self) -> StagedFile:
        self.files.append(StagedFile(self._store, self.position.partition, self.position.seq))
        self._note_content()
        return self.files[-1]

    def _note_content(self) -> None:
        if self._opened_at is None:
            self._opened_at = self._clock.monotonic()

    @contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        """A file that was half written must never be committed."""
        try:
            yield
        except BaseException:
            self.discard()
            raise


def _indexes_between(ascending: Ints, start: int, stop: int) -> range:
    return range(*ascending.searchsorted((start, stop)).tolist())
