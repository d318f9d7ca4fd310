"""A Reader's batches as a tf.data.Dataset. Kernels decode them, and TensorFlow only unpacks them."""

import time
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import tensorflow as tf

from headrace.features.batch import Layout
from headrace.frameworks.tensorflow.generators import ChunkReader, from_generator
from headrace.frameworks.tensorflow.packing import Packed, Packer, unpack
from headrace.frameworks.tensorflow.tensors import (
    Tensor,
    no_autograph,
    to_model_inputs,
    with_cardinality,
    without_auto_sharding,
)
from headrace.readers.batcher import ReadyBatches
from headrace.readers.options import Selection
from headrace.readers.reader import Reader
from headrace.readers.stored.order import window_rows
from headrace.readers.stored.reader import StoredReader
from headrace.readers.stored.rows import StoredRows

_NO_STATE = (
    "tf.data reads ahead, so the position of training is not known here. Loop over the batches themselves, "
    "or use shard_dataset with tf.train.Checkpoint, or kafka_dataset with ResumeCallback"
)
_EMPTY_ELEMENT_SECONDS = 0.05
_ELEMENTS_AHEAD = 2
_CHUNKS_PER_WINDOW = 4
_OPEN_PASSES = 4
_EPOCH_NUMBERS = 2**32


def reader_dataset(reader: Reader) -> Any:
    """Each pass of the dataset is the reader's next."""

    def read() -> Generator[ReadyBatches, None, None]:
        reader.no_state_reason = _NO_STATE
        return reader.read_untracked()

    packer = _packer(reader)
    return _batches_of(reader, packer, packed_dataset(read, packer))


def checkpointable_dataset(
    rows: StoredRows, batch_size: int, shard: Any, shuffle: bool, seed: int | None
) -> Any:
    """Its iterators can be saved, because each element is a function of numbers that tf.data holds.

    As with `tf.data.Dataset.shuffle`, the seed and the count of earlier passes decide a pass's order.
    """
    reader = StoredReader(rows, batch_size, shard, shuffle, seed=0)
    packer = _packer(reader)
    batches_each = max(1, window_rows(rows.stored) // _CHUNKS_PER_WINDOW // reader.batch_size)
    count = -(-reader.batch_count() // batches_each)
    chunks = ChunkReader(partial(_packed_chunks, reader, packer, batches_each), _OPEN_PASSES)

    def get(epoch: int, index: int) -> Any:
        return chunks.get(int(epoch), int(index), is_last=index + 1 == count)

    def chunks_of(random: Tensor) -> Any:
        def chunk(index: Tensor) -> Tensor:
            epoch = random % _EPOCH_NUMBERS
            packed = tf.numpy_function(get, [epoch, index], tf.string, stateful=False)
            return tf.ensure_shape(packed, [None, packer.strings_per_batch])

        return tf.data.Dataset.range(count).map(no_autograph(chunk))

    passes = tf.data.Dataset.random(seed, rerandomize_each_iteration=bool(shuffle)).take(1)
    dataset = _batches_of(reader, packer, passes.flat_map(no_autograph(chunks_of)))
    return refusing_other_checkpoints(dataset, rows)


def packed_dataset(
    read: Callable[..., Generator[ReadyBatches, None, None]], packer: Packer, args: Any = None
) -> Any:
    """A dataset of what `read(*args)` yields. Each element holds the packed batches that were ready together.

    An empty element lets TensorFlow cancel a pass that is waiting. Every element has a cost, so empty ones
    are sent only now and then.
    """

    def elements(*values: Any) -> Generator[Packed, None, None]:
        empty = np.empty((0, packer.strings_per_batch), object)
        with closing(read(*values)) as batches:
            due = time.monotonic() + _EMPTY_ELEMENT_SECONDS
            for ready in batches:
                if ready or time.monotonic() >= due:
                    yield np.concatenate([empty, *(packer.pack(*slices) for slices in ready)])
                    due = time.monotonic() + _EMPTY_ELEMENT_SECONDS

    return from_generator(elements, tf.TensorSpec([None, packer.strings_per_batch], tf.string), args)


def unpacked(packed: Any, packer: Packer, selection: Selection, count: int | None = None) -> Any:
    """The model's inputs, from a dataset whose elements each hold any number of packed batches.

    It prefetches those elements, and not batches. A `take` that ends waits for the prefetch in progress, and
    on a quiet topic only empty elements would come.
    """
    batches = packed.prefetch(_ELEMENTS_AHEAD).unbatch()
    if count is not None:
        batches = with_cardinality(batches, count)
    return to_model_inputs(batches, partial(unpack, packer), selection)


def _packed_chunks(
    reader: StoredReader, packer: Packer, batches_each: int, epoch: int, index: int
) -> Generator[Packed, None, None]:
    with closing(reader.read(epoch, range(index * batches_each, reader.batch_count()))) as groups:
        packed = chain.from_iterable(packer.pack(*slices) for ready in groups for slices in ready)
        while chunk := list(islice(packed, batches_each)):
            yield np.stack(chunk)


def _packer(reader: Reader) -> Packer:
    return Packer(Layout(reader.schema.features), reader.selection.names, reader.selection.encoders)


def _batches_of(reader: Reader, packer: Packer, packed: Any) -> Any:
    dataset = unpacked(packed, packer, reader.selection, reader.batch_count())
    return dataset if reader.options()["shard"] is None else without_auto_sharding(dataset)


def refusing_other_checkpoints(dataset: Any, rows: StoredRows) -> Any:
    """A saved iterator must not serve other options, since it holds batches that are already encoded. Nor
    must it serve once rows have been removed, since its numbers would then be those of other rows.

    It also holds the element that a `flat_map` is working on, which here is the text of its own options.
    """
    options = rows.selection.encode_and_weight()
    if rows.stored.totals.last_removal:
        digest = zlib.crc32("".join(f"{each.path} {each.count}\n" for each in rows.shards).encode())
        options |= {"rows": f"{sum(each.count for each in rows.shards)} after a removal ({digest:08x})"}
    if not options:
        return dataset
    ours = ", ".join(f"{name}={value!r}" for name, value in sorted(options.items()))

    def checked(batch: Any, theirs: Tensor) -> Any:
        text = tf.strings.join(["the checkpoint is for ", theirs, f", and this dataset has {ours}"])
        with tf.control_dependencies([tf.debugging.Assert(tf.equal(theirs, ours), [text])]):
            return tf.nest.map_structure(tf.identity, batch)

    repeated = no_autograph(lambda text: tf.data.Dataset.from_tensors(text).repeat())
    saved = tf.data.Dataset.from_tensors(ours).flat_map(repeated)
    endless = saved.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return tf.data.Dataset.zip((dataset, endless)).map(no_autograph(checked))
