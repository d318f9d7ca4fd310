"""The files of a range that is still open. None holds a descriptor or a buffer between writes."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from isal import isal_zlib

from headrace.errors import Conflict, Reason
from headrace.features.batch import Decoded
from headrace.features.row_time import time_span
from headrace.features.statistics.accumulator import Accumulator
from headrace.kernels.jit import Ints
from headrace.messages import BadMessages
from headrace.shards.format import Buffer, ShardFormat
from headrace.shards.log import paths
from headrace.shards.log.dead_letter import encode_dead_letters
from headrace.shards.log.entry import DeadLetterFile, Shard, pack_statistics, pack_times
from headrace.shards.stores.local import disk_errors
from headrace.shards.stores.store import Store
from headrace.shards.writer.routing import Destination

_READ_WRITE_FOR_ALL = 0o666  # Less the umask, as for any file.
_ENCODED_AT_ONCE_BYTES = 2**19  # Encoding makes several copies of each dead letter.
_WRITE_BEHIND_BYTES = 4 * 2**20


class StagedFile:
    def __init__(self, store: Store, partition: int, seq: int) -> None:
        self._store, self.partition, self.seq = store, partition, seq
        self.path = paths.new_staged(partition, seq)
        self.size = self._crc32 = 0
        self._workspace = store.workspace(self.path)
        self._is_uploaded = store.local_path(self.path) is None

    def append(self, data: Buffer) -> None:
        """Opening takes a few microseconds, and spares a descriptor for each partition, split and folder."""
        flags = os.O_WRONLY | os.O_APPEND | (0 if self.size else os.O_CREAT)
        with self._errors():
            descriptor = os.open(self._workspace, flags, _READ_WRITE_FOR_ALL)
            try:
                _write_all(descriptor, memoryview(data))
                if not self._is_uploaded:
                    _write_behind(descriptor, self.size, self.size + len(data))
            finally:
                os.close(descriptor)
        self.size += len(data)
        self._crc32 = isal_zlib.crc32(data, self._crc32)

    def read(self) -> bytes:
        with self._errors():
            data = self._workspace.read_bytes()
        if isal_zlib.crc32(data) != self._crc32:
            raise Conflict(f"{self.path} was changed while it was being written")
        return data

    def sibling(self) -> "StagedFile":
        """Another file for the same entry."""
        return StagedFile(self._store, self.partition, self.seq)

    def delete(self) -> None:
        with suppress(OSError):  # The next publish deletes it in the end.
            self._workspace.unlink()

    def facts(self) -> dict[str, Any]:
        """The fields that an entry has for every kind of file."""
        place = {"staged": self.path, "partition": self.partition, "seq": self.seq}
        return place | {"size": self.size, "crc32": self._crc32}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with disk_errors(self._workspace, FileNotFoundError):
                yield
        except FileNotFoundError:
            raise Conflict(f"{self.path} was deleted while it was being written") from None


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _write_behind(descriptor: int, old_size: int, size: int) -> None:
    """Write the file out as it grows, so that its pages are reused: fresh ones took a quarter of the CPU."""
    settled_bytes = size - size % _WRITE_BEHIND_BYTES
    if sys.platform == "linux" and settled_bytes > old_size:
        os.posix_fadvise(descriptor, 0, settled_bytes, os.POSIX_FADV_DONTNEED)


class OpenShard:
    """A shard's file, and what the log will say of it."""

    def __init__(self, file: StagedFile, destination: Destination, format: ShardFormat[Any]) -> None:
        self.file, self._split = file, destination.split
        self._path = paths.shard(destination.folders, file.partition, file.seq, format.suffix)
        self.stream = format.open(file.append, file.sibling)
        self._count = 0
        self._schema_ids: set[str] = set()
        self._span_ms: tuple[int, ...] = ()
        self._fallback_rows = self._last_fallback_ms = 0
        self._fallback_times = bytearray()
        self._accumulator: Accumulator | None = None

    def count(self, decoded: Decoded, rows: Ints) -> None:
        """Take note of rows that went into the stream."""
        self._count += len(rows)
        self._note_times(decoded, rows)
        self._note_schemas(decoded, decoded.row_messages[rows])
        if self._accumulator is None:
            self._accumulator = Accumulator(decoded.batch.features)
        self._accumulator.add(decoded.batch, rows)

    def describe(self, features_version: int) -> Shard:
        assert self._accumulator is not None, "a shard is opened for its first rows"
        return Shard(
            **self.file.facts(),
            path=self._path,
            count=self._count,
            features_version=features_version,
            split=self._split,
            schema_ids=tuple(sorted(self._schema_ids)),
            min_timestamp_ms=min(self._span_ms, default=None),
            max_timestamp_ms=max(self._span_ms, default=None),
            statistics=pack_statistics(self._accumulator.result()),
            fallback_rows=self._fallback_rows,
            fallback_times=bytes(self._fallback_times),
        )

    def _note_times(self, decoded: Decoded, rows: Ints) -> None:
        if edges := self._span_ms + time_span(decoded.times_ms(rows)):
            self._span_ms = min(edges), max(edges)
        if len(fallbacks_ms := decoded.fallback_times_ms(rows)):
            self._fallback_rows += len(fallbacks_ms)
            self._fallback_times += pack_times(fallbacks_ms, self._last_fallback_ms)
            self._last_fallback_ms = int(fallbacks_ms[-1])

    def _note_schemas(self, decoded: Decoded, messages: Ints) -> None:
        if not self._schema_ids.issuperset(decoded.schema_ids):
            used = np.unique(decoded.message_schemas[messages])
            self._schema_ids.update(decoded.schema_ids[index] for index in used)


class OpenDeadLetters:
    def __init__(self, file: StagedFile) -> None:
        self.file = file
        self._reasons: Counter[Reason] = Counter()

    def write(self, bad: BadMessages) -> None:
        step = max(1, len(bad) * _ENCODED_AT_ONCE_BYTES // bad.messages.memory_bytes)
        for start in range(0, len(bad), step):
            self.file.append(encode_dead_letters(bad[start : start + step]))
        self._reasons.update(bad.reasons)

    def describe(self) -> DeadLetterFile:
        path = paths.dead_letters(self.file.partition, self.file.seq)
        count, reasons = self._reasons.total(), {reason.value: n for reason, n in self._reasons.items()}
        return DeadLetterFile(**self.file.facts(), path=path, count=count, reasons=reasons)
