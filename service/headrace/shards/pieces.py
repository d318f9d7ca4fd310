"""Opens shards for reading, be they whole files or pieces of merged ones."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from cachetools import LRUCache

from headrace.config import Compression
from headrace.errors import DamagedFile
from headrace.shards.files import DatasetFiles, check_count, check_size
from headrace.shards.log.entry import Shard
from headrace.shards.tfrecord.scan import Block, scan_shard

# Pieces are mostly small, and often read in order. Each read may be a request to an object store.
_BLOCK_BYTES = 256 * 1024
_BLOCKS_KEPT = 32


class ShardOpener:
    """One thread uses it at a time. It holds no file open between two shards."""

    def __init__(self, files: DatasetFiles) -> None:
        self.files = files
        self._blocks: LRUCache[tuple[str, int], bytes] = LRUCache(_BLOCKS_KEPT)

    @contextmanager
    def open(self, shard: Shard) -> Iterator[BinaryIO]:
        """The whole file that holds it. Raises FileNotFoundError."""
        if shard.piece and shard.span:
            yield cast(BinaryIO, _MergedFile(self.files, shard, shard.piece.file_size, self._blocks))
            return
        with self.files.open(shard) as file:
            check_size(self.files.place(shard), file.seek(0, os.SEEK_END), shard)
            file.seek(0)
            yield file

    def records(self, shard: Shard, compression: Compression, skip: int = 0) -> Generator[Block, None, None]:
        """Those of a TFRecord shard, checked and not decoded. Raises ShardRemoved."""

        def read(current: Shard, skip: int) -> Generator[Block, None, None]:
            place, count = self.files.place(current), 0
            with self.open(current) as file:
                for block in scan_shard(file, current.span, place, compression):
                    first, count = max(skip - count, 0), count + len(block)
                    check_count(place, count, shard, is_end=False)
                    if first < len(block):
                        yield block.split(first)[1]
            check_count(place, count, shard, is_end=True)

        return self.files.read(shard, skip, read)


class _MergedFile:
    """Reads by ranges, so it needs no closing, and a reader may keep it for the file's other pieces."""

    def __init__(
        self, files: DatasetFiles, shard: Shard, size: int, blocks: LRUCache[tuple[str, int], bytes]
    ) -> None:
        self._files, self._shard, self._size, self._blocks, self._position = files, shard, size, blocks, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._size if whence == os.SEEK_END else 0)
        return self._position

    def read(self, size: int) -> bytes:
        start, stop = self._position, min(self._position + size, self._size)
        first, self._position = start - start % _BLOCK_BYTES, stop
        if stop > first + _BLOCK_BYTES:
            return self._fetch(start, stop)
        if (key := (self._shard.stored_path, first)) not in self._blocks:
            self._blocks[key] = self._fetch(first, min(first + _BLOCK_BYTES, self._size))
        return self._blocks[key][start - first : stop - first]

    def _fetch(self, start: int, stop: int) -> bytes:
        data = self._files.read_range(self._shard, start, stop)
        if len(data) < stop - start:
            raise DamagedFile(
                f"{self._files.place(self._shard)} is shorter than the log's {self._size:,} bytes"
            )
        return data
