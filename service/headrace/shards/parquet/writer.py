"""Parquet as a ShardFormat.

A row group is encoded in one piece, so a shard holds rows back until it has enough for one. Each partition,
split and folder has an open shard. So they share a budget of memory, and past it their rows wait in files.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import pyarrow as pa

from headrace.config import Compression
from headrace.config.values import MIB
from headrace.errors import HeadraceError
from headrace.features.arrow import ArrowConverter
from headrace.features.batch import Batch, Layout
from headrace.kernels.columns import COUNT, ITEM_BYTES
from headrace.kernels.jit import Ints
from headrace.shards.format import RECENT_LAYOUTS, Buffer, ScratchFile
from headrace.shards.parquet.encoder import FileEncoder, writer_options

ROW_GROUP_BYTES = 4 * MIB
"""Once decoded. A reader decodes a row group at once, and one that shuffles has many files open."""
PIECES_GROUP_BYTES = MIB
"""The same for small pieces of a merged file. A reader that shuffles them may decode a row group for each."""
HELD_ROWS_BYTES = 32 * MIB
"""The memory for the rows that a topic's open shards hold back."""
FOOTERS_BYTES = 32 * MIB
"""The memory for what their footers will say of finished row groups. Past it, shards end early."""

# What pyarrow keeps for each column: of a record batch, and of a row group that it has written.
_ARRAY_BYTES, _COLUMN_CHUNK_BYTES = 1024, 1024
_SPILLS_AT_ONCE = 32


class ParquetFormat:
    suffix = ".parquet"

    def __init__(self, compression: Compression, topic: str) -> None:
        self._budget = _Budget()
        self._encoding = lru_cache(RECENT_LAYOUTS)(partial(_Encoding, compression=compression, topic=topic))
        self._converted: tuple[weakref.ref[Batch], Any] | None = None

    def open(
        self, append: Callable[[Buffer], None], new_scratch: Callable[[], ScratchFile]
    ) -> "ParquetStream":
        return ParquetStream(self._budget, append, new_scratch)

    def write(self, batch: Batch, parts: Sequence[tuple["ParquetStream", Ints]]) -> int:
        encoding = self._encoding(batch.layout)
        # Kept until its last row, since a batch is written in several calls where it spans several ranges.
        if self._converted is None or self._converted[0]() is not batch:
            self._converted = weakref.ref(batch), encoding.converter.convert(batch)
        whole, total_bytes = self._converted[1], 0
        cell_bytes = int(batch.levels[:, ITEM_BYTES] @ batch.levels[:, COUNT])
        for stream, rows in parts:
            part = _copy_of(whole, rows)
            # A boolean is a bit in Arrow and a word in a Batch, and a null array of fixed size is padded.
            size_bytes = max(part.get_total_buffer_size(), cell_bytes * len(rows) // len(batch))
            stream.write(encoding, part, size_bytes)
            total_bytes += size_bytes
            if rows[-1] == len(batch) - 1:
                self._converted = None
        return total_bytes


def _copy_of(whole: Any, rows: Ints) -> Any:
    """A slice would keep the whole batch in memory. The rows are in order."""
    if len(rows) == len(whole):
        return whole
    if rows[-1] - rows[0] < len(rows):
        return pa.concat_batches([whole.slice(rows[0], len(rows))])
    # `pyarrow.array` would import pandas.
    return whole.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows.copy())]))


class _Encoding:
    """How a topic's features become Parquet."""

    def __init__(self, layout: Layout, compression: Compression, topic: str) -> None:
        self.converter = ArrowConverter(layout.features, topic)
        self.options = writer_options(self.converter.columns, compression)
        self.stored_share = 1.0
        """The last row group's size in its file, over its size once decoded."""


class _Budget:
    """The memory of a topic's open shards. Hold the lock to use it or them: any thread may abandon one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.held_bytes = self.footers_bytes = 0
        self.holders: dict[ParquetStream, None] = {}
        """The streams with rows in memory, from the one that has had them longest."""
        self.footers = 0
        """How many streams have written a row group."""

    def make_room(self) -> None:
        while self.held_bytes > HELD_ROWS_BYTES:
            next(iter(self.holders)).spill()


class ParquetStream:
    def __init__(
        self, budget: _Budget, append: Callable[[Buffer], None], new_scratch: Callable[[], ScratchFile]
    ) -> None:
        self._budget, self._append, self._new_scratch = budget, append, new_scratch
        self._encoding: _Encoding | None = None
        self._held: list[Any] = []
        self._spilled: ScratchFile | None = None
        self._group_bytes = 0
        """Of the rows that are held or spilled."""
        self._held_bytes = self._footer_bytes = self._rows = 0
        self._file: FileEncoder | None = None
        self._failure: HeadraceError | None = None

    @property
    def pending_bytes(self) -> int:
        return round(self._group_bytes * self._encoding.stored_share) if self._encoding else 0

    @property
    def is_full(self) -> bool:
        """Only a stream with at least the average footer is, so that a new one is not cut short."""
        total_bytes = self._budget.footers_bytes
        return total_bytes > FOOTERS_BYTES and self._footer_bytes * self._budget.footers >= total_bytes

    def write(self, encoding: _Encoding, rows: Any, size_bytes: int) -> None:
        with self._budget.lock:
            if self._failure:
                raise self._failure
            memory_bytes = size_bytes + _ARRAY_BYTES * rows.num_columns
            self._encoding = encoding
            self._held.append(rows)
            self._rows += len(rows)
            self._group_bytes += size_bytes
            self._held_bytes += memory_bytes
            self._budget.held_bytes += memory_bytes
            self._budget.holders[self] = None
            if self._group_bytes >= ROW_GROUP_BYTES:
                self._write_row_groups()
            self._budget.make_room()

    def end_piece(self) -> int:
        with self._budget.lock:
            if self._group_bytes >= PIECES_GROUP_BYTES:
                self._write_row_groups()
            return self._rows

    def spill(self) -> None:
        """Another stream's write may cause this, so a failure waits for this stream's own next call."""
        joined = pa.Table.from_batches(self._take_held()).combine_chunks()
        try:
            self._spilled = self._spilled or self._new_scratch()
            for rows in joined.to_batches():
                self._spilled.append(memoryview(rows.serialize()).cast("B"))
        except HeadraceError as error:
            self._failure = error.with_traceback(None)

    def finish(self) -> None:
        with self._budget.lock:
            if self._failure:
                raise self._failure
            if self._held or self._spilled:
                self._write_row_groups()
            if self._file:
                self._append(self._file.footer())
            self.abandon()

    def abandon(self) -> None:
        with self._budget.lock:
            self._take_held()
            self._delete_spilled()
            self._budget.footers_bytes -= self._footer_bytes
            self._budget.footers -= self._file is not None
            self._file = None
            self._group_bytes = self._footer_bytes = 0

    def _write_row_groups(self) -> None:
        """Usually one. It is several where a single batch was that large."""
        assert self._encoding is not None, "write() comes first"
        schema = self._encoding.converter.schema
        table = pa.Table.from_batches([*self._take_spilled(schema), *self._take_held()], schema)
        if self._file is None:
            self._file = FileEncoder()
            self._budget.footers += 1
        groups = min(max(1, self._group_bytes // ROW_GROUP_BYTES), len(table))
        self._append(data := self._file.row_groups(table, -(-len(table) // groups), self._encoding.options))
        self._encoding.stored_share = min(1, len(data) / max(1, self._group_bytes))
        self._group_bytes = 0
        footer_bytes = groups * len(schema) * _COLUMN_CHUNK_BYTES
        self._footer_bytes += footer_bytes
        self._budget.footers_bytes += footer_bytes

    def _take_held(self) -> list[Any]:
        self._budget.holders.pop(self, None)
        self._budget.held_bytes -= self._held_bytes
        held, self._held, self._held_bytes = self._held, [], 0
        return held

    def _take_spilled(self, schema: Any) -> list[Any]:
        if self._spilled is None:
            return []
        messages = pa.ipc.MessageReader.open_stream(self._spilled.read())
        self._delete_spilled()
        spills, joined = (pa.ipc.read_record_batch(message, schema) for message in messages), []
        while some := list(islice(spills, _SPILLS_AT_ONCE)):  # Each takes _ARRAY_BYTES for every column.
            joined += pa.Table.from_batches(some).combine_chunks().to_batches()
        return joined

    def _delete_spilled(self) -> None:
        if self._spilled is not None:
            self._spilled.delete()
            self._spilled = None
