"""TFRecord as a ShardFormat: Examples in frames, optionally in one gzip or zlib stream.

A compressor holds about half a megabyte, and each partition, split and folder has an open stream. So streams
share a few. One that loses its compressor ends a deflate block, and the next compressor starts another.
"""

import struct
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from isal import isal_zlib

from headrace.config import Compression
from headrace.errors import HeadraceError
from headrace.features.batch import Batch
from headrace.kernels.jit import Ints
from headrace.shards.format import RECENT_LAYOUTS, Buffer, ScratchFile
from headrace.shards.tfrecord.compression import SUFFIXES
from headrace.shards.tfrecord.encoder import ExampleEncoder

MAX_COMPRESSORS = 128

_BARE_DEFLATE = -isal_zlib.MAX_WBITS
_GZIP_HEADER = bytes.fromhex("1f8b 08 00 00000000 00 ff")
_ZLIB_HEADER = bytes.fromhex("785e")
_GZIP_SIZE_MODULUS = 2**32


class TFRecordStream:
    """An uncompressed shard, which holds nothing back."""

    pending_bytes = 0
    is_full = False

    def __init__(self, append: Callable[[Buffer], None]) -> None:
        self._append, self._stored_bytes = append, 0

    def write(self, data: Buffer) -> None:
        self._store(data)

    def end_piece(self) -> int:
        return self._stored_bytes

    def finish(self) -> None: ...
    def abandon(self) -> None: ...

    def _store(self, data: Buffer) -> None:
        self._append(data)
        self._stored_bytes += len(data)


class TFRecordFormat:
    def __init__(self, compression: Compression) -> None:
        self.suffix = SUFFIXES[compression]
        self._compression, self._compressors = compression, Compressors()
        self._encoder = lru_cache(RECENT_LAYOUTS)(ExampleEncoder)

    def open(
        self, append: Callable[[Buffer], None], new_scratch: Callable[[], ScratchFile]
    ) -> TFRecordStream:
        if self._compression == "none":
            return TFRecordStream(append)
        return Deflater(self._compressors, self._compression == "gzip", append)

    def write(self, batch: Batch, parts: Sequence[tuple[TFRecordStream, Ints]]) -> int:
        """All the parts are encoded in one call of the kernel."""
        all_rows = np.concatenate([np.arange(0), *(rows for _, rows in parts)])
        records = self._encoder(batch.layout).encode(batch, all_rows)
        data, done = records.data.data, 0
        for stream, rows in parts:
            stream.write(data[records.bounds[done] : records.bounds[done + len(rows)]])
            done += len(rows)
        return len(data)


class Compressors:
    def __init__(self) -> None:
        self._lent: OrderedDict[Deflater, isal_zlib.Compress] = OrderedDict()

    def lend(self, stream: "Deflater") -> "isal_zlib.Compress":
        if stream not in self._lent:
            if len(self._lent) >= MAX_COMPRESSORS:
                idlest, compressor = self._lent.popitem(last=False)
                idlest.suspend(compressor.flush(isal_zlib.Z_FULL_FLUSH))
            self._lent[stream] = isal_zlib.compressobj(wbits=_BARE_DEFLATE)
        self._lent.move_to_end(stream)
        return self._lent[stream]

    def take_back(self, stream: "Deflater") -> None:
        self._lent.pop(stream, None)


class Deflater(TFRecordStream):
    def __init__(self, compressors: Compressors, gzip: bool, append: Callable[[Buffer], None]) -> None:
        super().__init__(append)
        self._compressors, self._gzip = compressors, gzip
        self._update = isal_zlib.crc32 if gzip else isal_zlib.adler32
        self._checksum, self._size = self._update(b""), 0
        self._header = _GZIP_HEADER if gzip else _ZLIB_HEADER
        self._failure: HeadraceError | None = None

    def write(self, data: Buffer) -> None:
        self._checksum = self._update(data, self._checksum)
        self._size += len(data)
        self._emit(self._compressors.lend(self).compress(data))

    def end_piece(self) -> int:
        self._emit(self._compressors.lend(self).flush(isal_zlib.Z_FULL_FLUSH))
        return super().end_piece()

    def finish(self) -> None:
        last_block = self._compressors.lend(self).flush()
        self.abandon()
        if self._gzip:
            self._emit(last_block + struct.pack("<II", self._checksum, self._size % _GZIP_SIZE_MODULUS))
        else:
            self._emit(last_block + struct.pack(">I", self._checksum))

    def suspend(self, held_back: bytes) -> None:
        """Another stream's write causes this, so a failure waits for this stream's own next call."""
        try:
            self._emit(held_back)
        except HeadraceError as error:
            self._failure = error.with_traceback(None)

    def abandon(self) -> None:
        self._compressors.take_back(self)

    def _emit(self, data: bytes) -> None:
        if self._failure:
            raise self._failure
        data, self._header = self._header + data, b""
        if data:
            self._store(data)
