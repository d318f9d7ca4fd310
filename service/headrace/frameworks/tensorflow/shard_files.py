"""Gives the serialized records of one TFRecord shard as a tf.data.Dataset."""

import threading
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from headrace.frameworks.tensorflow.generators import ChunkReader
from headrace.frameworks.tensorflow.tensors import Tensor, no_autograph
from headrace.kernels.crc32c import HEADER_BYTES
from headrace.kernels.jit import Ints
from headrace.shards.dataset import Dataset
from headrace.shards.files import check_size
from headrace.shards.log.entry import Shard
from headrace.shards.pieces import ShardOpener
from headrace.shards.tfrecord.compression import TENSORFLOW_NAMES
from headrace.shards.tfrecord.scan import FRAME_BYTES, Block

_Chunk = tuple[Any, Ints]
"""Framed records as one string, and their bounds in it."""

_READ_BYTES = 2**18
_CHUNK_BYTES, _CHUNK_RECORDS = 2**19, 8192
_OPEN_SHARDS = 64
_SMALL_BYTES, _SMALL_AT_ONCE = 2**16, 64


class ShardFiles:
    """TensorFlow reads local files itself. Python reads an object store's, and those that changes move."""

    def __init__(self, stored: Dataset, shards: Sequence[Shard]) -> None:
        self._stored, self._by_path = stored, {shard.path: shard for shard in shards}
        # TensorFlow takes a file that is cut between records for a whole one.
        self._are_native = not stored.change and all(map(self._is_whole_on_disk, shards))
        record_bytes = 1 + sum(each.size for each in shards) // max(1, sum(each.count for each in shards))
        self._chunk_records = max(1, min(_CHUNK_RECORDS, _CHUNK_BYTES // record_bytes))
        self._opener = ShardOpener(stored.files)
        self._chunks = ChunkReader(self._read_chunks, _OPEN_SHARDS)
        self._lock = threading.Lock()

    def name(self, shard: Shard) -> str:
        return str(self._stored.local_path(shard)) if self._are_native else shard.path

    def with_contents(self, files: Any) -> Any:
        """Fill in the `contents` of these files, for `records`. Small ones are read now, many at a time.

        A call into Python for each would cost more than its records do.
        """
        if self._are_native:
            return files

        def read(some: Any) -> Any:
            parts = tf.numpy_function(
                self._contents, [some.name], (tf.int64, tf.string, tf.string), stateful=False
            )
            return some._replace(contents=tuple(tf.ensure_shape(each, [None]) for each in parts))

        return files.batch(_SMALL_AT_ONCE).map(no_autograph(read)).unbatch()

    def records(self, name: Tensor, contents: tuple[Tensor, ...]) -> Any:
        if self._are_native:
            # tf.data.TFRecordDataset would wrap this op in one more flat_map, which every record pays for.
            compression = TENSORFLOW_NAMES[self._stored.compression]
            op = tf.raw_ops.TFRecordDataset(
                filenames=name, compression_type=compression, buffer_size=_READ_BYTES
            )
            return tf.data.experimental.from_variant(op, tf.TensorSpec([], tf.string))

        count, data, bounds = contents

        def chunk(first: Tensor) -> Tensor:
            return _payloads(
                *tf.numpy_function(self._chunk, [name, first], (tf.string, tf.int64), stateful=False)
            )

        def in_chunks() -> Any:
            """Each is a function of numbers that tf.data holds, so its iterators can be saved."""
            return tf.data.Dataset.range(0, count, self._chunk_records).map(no_autograph(chunk)).unbatch()

        def at_once() -> Any:
            return tf.data.Dataset.from_tensor_slices(_payloads(data, tf.io.decode_raw(bounds, tf.int64)))

        return tf.cond(tf.equal(bounds, b""), in_chunks, at_once)

    def _contents(self, names: Any) -> tuple[Ints, Any, Any]:
        """Each shard's count, its data, and its bounds as bytes. Only a small one has the last two."""
        shards = [self._by_path[name.decode()] for name in names]
        data, bounds = np.full((2, len(shards)), b"", object)
        with self._lock:
            for index, shard in enumerate(shards):
                if shard.size <= _SMALL_BYTES:
                    joined, edges = _joined(list(self._opener.records(shard, self._stored.compression)))
                    data[index], bounds[index] = joined.item(), edges.astype("<i8").tobytes()
        return np.array([shard.count for shard in shards]), data, bounds

    def _is_whole_on_disk(self, shard: Shard) -> bool:
        """Raises DamagedFile."""
        if (path := self._stored.local_path(shard)) is None:
            return False
        try:
            size = Path(path).stat().st_size
        except FileNotFoundError:  # The first change has just moved it.
            return False
        check_size(path, size, shard)
        return True

    def _chunk(self, name: bytes, first: int) -> Any:
        path, first = name.decode(), int(first)
        is_last = first + self._chunk_records >= self._by_path[path].count
        with self._lock:
            return self._chunks.get(path, first // self._chunk_records, is_last)

    def _read_chunks(self, path: str, index: int) -> Generator[_Chunk, None, None]:
        shard, first = self._by_path[path], index * self._chunk_records
        held, count = list[Block](), 0
        with closing(self._opener.records(shard, self._stored.compression, first)) as blocks:
            for rest in blocks:
                while count + len(rest) >= self._chunk_records:
                    last, rest = rest.split(self._chunk_records - count)
                    yield _joined([*held, last])
                    held, count = [], 0
                held, count = [*held, rest], count + len(rest)
        if count:
            yield _joined(held)


def _payloads(data: Tensor, bounds: Tensor) -> Tensor:
    starts, sizes = bounds[:-1] + HEADER_BYTES, bounds[1:] - bounds[:-1] - FRAME_BYTES
    return tf.ensure_shape(tf.strings.substr(data, starts, sizes), [None])


def _joined(blocks: list[Block]) -> _Chunk:
    sizes = np.concatenate([[0], *(np.diff(each.bounds) for each in blocks)])
    return np.array(b"".join(each.framed for each in blocks), object), sizes.cumsum()
