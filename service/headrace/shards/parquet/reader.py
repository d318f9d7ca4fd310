"""Reads Parquet shards back into the batches that were written, a row group at a time."""

import os
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache

from headrace.config import Compression
from headrace.errors import DamagedFile
from headrace.features.batch import Batch
from headrace.features.feature import FeatureSet
from headrace.features.from_arrow import ArrowImporter
from headrace.features.gather import gather
from headrace.shards.parquet.checksums import CheckedFile
from headrace.text import printable

# Columns that lie this close are read together, since each read may be a request to an object store.
_LARGEST_GAP_BYTES = 256 * 1024
_MERGED_FILES_KEPT = 16
_SHARED_GROUPS_BYTES = 64 * 2**20


class ParquetReader:
    """shards/format.py describes it, as a ShardReader."""

    def __init__(self, stored: FeatureSet, wanted: FeatureSet, compression: Compression) -> None:
        self._importer = ArrowImporter(stored, wanted)
        self._merged_files: LRUCache[str, _RowGroups] = LRUCache(_MERGED_FILES_KEPT)
        self._shared_groups: LRUCache[tuple[str, int], Batch] = LRUCache(_SHARED_GROUPS_BYTES, _memory_bytes)

    def read(
        self, file: BinaryIO, name: str, skip: int = 0, span: range | None = None
    ) -> Generator[Batch, None, None]:
        with _damage_of(name):
            groups = self._merged_files.get(name) or self._open(file)
            if span is not None:
                self._merged_files[name] = groups
            wanted = (range(groups.edges[-1]) if span is None else span)[skip:]
            index = bisect_right(groups.edges, wanted.start) - 1
            while wanted and index + 1 < len(groups.edges):
                first, end = groups.edges[index : index + 2]
                rows, wanted = wanted[: end - wanted.start], wanted[end - wanted.start :]
                is_shared = span is not None and not (span.start <= first and end <= span.stop)
                batch = self._shared_group(groups, name, index) if is_shared else self._group(groups, index)
                index += 1
                is_whole = len(rows) == len(batch)
                yield batch if is_whole else gather([(batch, np.arange(rows.start, rows.stop) - first)])

    def _open(self, file: BinaryIO) -> "_RowGroups":
        groups = _RowGroups(file)
        if not groups.schema.equals(self._importer.schema):
            raise ValueError("its columns are not the dataset's features")
        return groups

    def _group(self, groups: "_RowGroups", index: int) -> Batch:
        rows = groups.edges[index + 1] - groups.edges[index]
        return self._importer.convert(groups.read(index, self._importer.columns), rows)

    def _shared_group(self, groups: "_RowGroups", name: str, index: int) -> Batch:
        """It holds rows of other pieces too."""
        if (batch := self._shared_groups.get((name, index))) is None:
            batch = self._group(groups, index)
            if _memory_bytes(batch) <= _SHARED_GROUPS_BYTES:
                self._shared_groups[name, index] = batch
        return batch


def _memory_bytes(batch: Batch) -> int:
    return batch.arena.nbytes + len(batch.heap)


def count_rows(file: BinaryIO, name: str) -> int:
    """Decodes every page, and checks every checksum."""
    with _damage_of(name):
        groups = _RowGroups(file)
        columns = dict(enumerate(groups.schema.names))
        return sum(len(groups.read(index, columns)) for index in range(len(groups.edges) - 1))


class _RowGroups:
    def __init__(self, file: BinaryIO) -> None:
        checked = CheckedFile(file)
        self._source = _Prefetching(checked)
        self._metadata = pq.read_metadata(pa.BufferReader(checked.footer))
        self._parquet = pq.ParquetFile(self._source, metadata=self._metadata, pre_buffer=False)
        self.schema = self._parquet.schema_arrow
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self.edges: list[int] = [0, *accumulate(group.num_rows for group in groups)]
        """The first row of each group, and then the number of rows."""

    def read(self, index: int, names_by_column: dict[int, str]) -> Any:
        group = self._metadata.row_group(index)
        self._source.prefetch([_byte_range(group.column(column)) for column in names_by_column])
        table = self._parquet.read_row_group(index, list(names_by_column.values()), use_threads=False)
        self._source.prefetch([])
        return table


@contextmanager
def _damage_of(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        # pyarrow's own OSErrors have no number.
        if isinstance(error, FileNotFoundError | MemoryError) or getattr(error, "errno", None):
            raise
        raise DamagedFile(f"{name} is damaged: {printable(str(error).strip())}") from None


def _byte_range(chunk: Any) -> range:
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


class _Prefetching:
    """The file that pyarrow reads. pyarrow can join nearby reads by itself, but only on its own threads."""

    closed = False

    def __init__(self, file: CheckedFile) -> None:
        self._file, self._position = file, 0
        self._pieces: list[tuple[int, memoryview]] = []

    def prefetch(self, ranges: list[range]) -> None:
        """Hold these bytes, which are in order, in place of any others."""
        joined: list[range] = []
        for each in ranges:
            is_near = joined and each.start - joined[-1].stop <= _LARGEST_GAP_BYTES
            joined.append(range(joined.pop().start, each.stop) if is_near else each)
        self._pieces = [(each.start, self._file.read(each.start, each.stop)) for each in joined]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._file.size if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> memoryview:
        at, self._position = self._position, self._position + size
        for start, piece in self._pieces:
            if start <= at and at + size <= start + len(piece):
                return piece[at - start : at - start + size]
        return self._file.read(at, at + size)
