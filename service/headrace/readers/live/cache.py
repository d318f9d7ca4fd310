"""The cache of `read_kafka`: a range's decoded rows, in blocks that each know their place in the topic.

In a folder, `batches.data` has the blocks' arenas and heaps, and `batches.index` a line of JSON for each.
"""

import os
import zlib
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from headrace.errors import DamagedFile, HeadraceError
from headrace.features.batch import Batch
from headrace.features.gather import gather
from headrace.kernels.columns import COUNT, ROWS
from headrace.readers import versioned
from headrace.readers.batcher import Batcher, ReadyBatches
from headrace.readers.live.cache_folder import PREFIX, CacheFolder
from headrace.readers.live.read_pass import ReadPlan
from headrace.readers.live.reader import LiveReader
from headrace.readers.position import Cursors, Position, PositionTracker

_KIND, _VERSION = "cached block", 1
_DATA, _INDEX = f"{PREFIX}.data", f"{PREFIX}.index"


class Place(NamedTuple):
    """A place between two rows of an epoch."""

    cursors: Cursors
    row: int = 0
    """How many rows of the epoch come before the place."""
    rows_past_cursors: int = 0
    """A cache has cursors only for the start of each block."""


class Block(NamedTuple):
    first_row: int
    cursors: Cursors
    batch: Batch


Blocks = Generator[list[Block], None, None]
"""While it waits it yields empty lists."""


class MemoryCache:
    def __init__(self) -> None:
        self._blocks: list[Block] | None = None

    def blocks(self, row: int) -> Blocks | None:
        """The blocks from the one that holds this row, or None if the cache is not filled."""
        if self._blocks is None:
            return None
        return ([block] for block in self._blocks if block.first_row + len(block.batch) > row)

    def fill(self, reader: LiveReader) -> Blocks:
        """Read the whole range from Kafka. The cache is filled only if this gets to the end."""
        kept = []
        for blocks in _fetch(reader, Place(reader.plan.topic_range.starts)):
            kept += blocks
            yield blocks
        self._blocks = kept


class FolderCache:
    """Has the methods of MemoryCache."""

    def __init__(self, folder: str | os.PathLike[str], plan: ReadPlan) -> None:
        self._folder, self._plan = CacheFolder(folder, plan.config, plan.topic_range), plan
        # An arena is stored as it is, so a release that lays it out differently must get other keys.
        slots = Batch.blank(plan.layout, np.ones(len(plan.layout.levels), np.int64)).slots.tolist()
        contents = [_KIND, _VERSION, plan.layout.features.names, slots, plan.selection.label_mask, plan.split]
        self._wanted = self._entry = self._folder.entry(plan.schema, contents)

    def blocks(self, row: int) -> Blocks | None:
        return self._read(self._entry, row) if self._folder.has(self._entry) else None

    def fill(self, reader: LiveReader) -> Blocks:
        with self._file_errors(), self._folder.staging() as staging:
            with (staging / _DATA).open("wb") as data, (staging / _INDEX).open("w") as index:
                for blocks in _fetch(reader, Place(reader.plan.topic_range.starts)):
                    index.writelines(f"{self._write_block(block, data)}\n" for block in blocks)
                    yield blocks
            self._entry = self._folder.publish(staging, self._wanted, reader.skipped or {})

    def _write_block(self, block: Block, data: BinaryIO) -> str:
        """Return its line of the index."""
        batch = block.batch
        fields = {
            "first_row": block.first_row,
            "position": self._plan.topic_range.position(block.cursors).to_json(),
            "counts": batch.levels[:, COUNT].tolist(),
            "start_byte": data.tell(),
            "heap_bytes": len(batch.heap),
            "crc32": _checksum(batch),
        }
        data.writelines([batch.arena.data, batch.heap])
        return versioned.dump(_KIND, _VERSION, fields)

    def _read(self, entry: Path, row: int) -> Blocks:
        place = f"cache: {entry} is damaged, so delete it"
        with self._file_errors(), (entry / _DATA).open("rb") as data, (entry / _INDEX).open("rb") as index:
            for line in index:
                with versioned.parsed(_KIND, _VERSION, line, place) as fields:
                    if fields["first_row"] + fields["counts"][ROWS] <= row:
                        continue
                    block = self._read_block(fields, data)
                    if _checksum(block.batch) != fields["crc32"]:  # Kernels trust a batch's spans.
                        raise DamagedFile(f"{place}: a block fails its checksum")
                yield [block]

    def _read_block(self, fields: Any, data: BinaryIO) -> Block:
        batch = Batch.blank(self._plan.layout, np.array(fields["counts"], np.int64))
        data.seek(fields["start_byte"])
        batch.arena[:] = np.frombuffer(data.read(len(batch.arena)), np.uint8)
        batch.heap = data.read(fields["heap_bytes"])
        cursors = self._plan.topic_range.cursors_at(Position.from_json(fields["position"]))
        return Block(fields["first_row"], cursors, batch)

    @contextmanager
    def _file_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HeadraceError(f"cache: {error.filename or self._entry.parent}: {error.strerror}") from None


Cache = MemoryCache | FolderCache


class BlockSource:
    """The batches of one pass: from the cache if it is filled, and otherwise from Kafka."""

    def __init__(self, reader: LiveReader, cache: Cache | None, start: Place) -> None:
        self._reader, self._cache, self._start = reader, cache, start
        self._row = self._rows_read = start.row
        self._block_starts = deque([(start.row - start.rows_past_cursors, start.cursors)])

    def read(self) -> Generator[ReadyBatches, None, None]:
        batcher = Batcher(self._reader.plan.batch_size)
        with closing(self._blocks()) as groups:
            for blocks in groups:
                ready = []
                for first_row, cursors, batch in blocks:
                    self._block_starts.append((first_row, cursors))
                    self._rows_read = first_row + len(batch)
                    batcher.add(batch, np.arange(max(0, self._start.row - first_row), len(batch)))
                    ready += batcher.full_batches()
                yield ready
        yield batcher.remainder()

    def advance(self) -> None:
        self._row = min(self._row + self._reader.plan.batch_size, self._rows_read)
        while len(self._block_starts) > 1 and self._block_starts[1][0] <= self._row:
            self._block_starts.popleft()

    def place(self) -> Place:
        first_row, cursors = self._block_starts[0]
        return Place(cursors, self._row, self._row - first_row)

    def _blocks(self) -> Blocks:
        if self._cache and (cached := self._cache.blocks(self._start.row)):
            return cached
        if self._cache and not self._start.row:
            return self._cache.fill(self._reader)
        return _fetch(self._reader, self._start)


def _fetch(reader: LiveReader, start: Place) -> Blocks:
    """Each block is a copy, which keeps nothing else of its messages in memory."""
    tracker, row = PositionTracker(start.cursors), start.row - start.rows_past_cursors
    with closing(reader.read(start.cursors, tracker)) as groups:
        for ready in groups:
            blocks = []
            for batch, bounds in ready:
                rows = np.arange(bounds[0], bounds[-1])
                blocks.append(Block(row, tracker.cursors(), gather([(batch, rows)])))
                row += tracker.advance(len(rows))
            yield blocks


def _checksum(batch: Batch) -> int:
    return zlib.crc32(batch.heap, zlib.crc32(batch.arena.data))
