"""The serialized records of one shard. TensorFlow reads local files itself, and never sees a store's URL."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from headrace.errors import DamagedFile
from headrace.kernels.crc32c import HEADER_BYTES
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard
from headrace.shards.tfrecord.compression import TENSORFLOW_NAMES
from headrace.shards.tfrecord.scan import FRAME_BYTES, scan
from headrace.training.elements import plain
from headrace.training.generators import from_generator
from headrace.training.tensors import Tensor

_BLOCK = (tf.TensorSpec([], tf.string), tf.TensorSpec([None], tf.int64))
_READ_BYTES = 2**18


class Files:
    def __init__(self, view: Dataset, shards: Sequence[Shard]) -> None:
        self._view = view
        self._by_path = {shard.path: shard for shard in shards}
        self.are_local = all(view.local_path(shard) for shard in shards)
        if self.are_local:
            for shard in shards:  # TensorFlow takes a file that is cut between records for a whole one.
                if (size := Path(self.name(shard)).stat().st_size) != shard.size:
                    raise DamagedFile(
                        f"{self.name(shard)} has {size:,} bytes, and the log says {shard.size:,}"
                    )

    def name(self, shard: Shard) -> str:
        local = self._view.local_path(shard)
        return str(Path(local).absolute()) if local else shard.path

    def records(self, name: Tensor) -> Any:
        if not self.are_local:
            return from_generator(self._blocks, _BLOCK, [name]).map(plain(_payloads)).unbatch()
        # tf.data.TFRecordDataset would wrap this op in one more flat_map, which every record pays for.
        compression = TENSORFLOW_NAMES[self._view.compression]
        op = tf.raw_ops.TFRecordDataset(filenames=name, compression_type=compression, buffer_size=_READ_BYTES)
        return tf.data.experimental.from_variant(op, tf.TensorSpec([], tf.string))

    def _blocks(self, name: bytes) -> Generator[tuple[Any, Any], None, None]:
        shard, count = self._by_path[name.decode()], 0
        place = f"{self._view.location}/{shard.path}"
        with self._view.open(shard) as stream:
            for block in scan(stream, place, self._view.compression):
                count += len(block)
                yield np.array(block.data, object), block.bounds
        if count != shard.count:
            raise DamagedFile(f"{place} has {count:,} records, and the log says {shard.count:,}")


def _payloads(data: Tensor, bounds: Tensor) -> Tensor:
    payloads = tf.strings.substr(data, bounds[:-1] + HEADER_BYTES, bounds[1:] - bounds[:-1] - FRAME_BYTES)
    return tf.ensure_shape(payloads, [None])
