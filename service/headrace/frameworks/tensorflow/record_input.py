"""The public RecordInput, which adds `as_dataset` to the one that needs no framework."""

from collections.abc import Generator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.shards.tfrecord.record_input import RecordInputBase


class RecordInput(RecordInputBase):
    """An endless iterator over shuffled batches of raw records from local TFRecord files.

    Each batch is a list of `batch_size` bytes objects. An epoch holds every record once, and expands the
    pattern again, so new files join the next one. Several threads may take batches at once.

    Args:
        file_pattern: A glob, several globs joined by commas, or a list. `**` matches any depth of folders.
        file_random_seed: The shuffle's seed. The same seed and files give the same order.
        file_shuffle_shift_ratio: Rotates each epoch's shuffled list of files by this fraction, so that
            workers with the same seed start at different files.
        file_buffer_size: The number of records in the shuffle buffer.
        file_parallelism: The most threads that read at once. It does not affect the order.
        batch_size: The number of records in a batch.
        compression_type: "" for none, "GZIP" or "ZLIB".

    Raises:
        HeadraceError: An argument is wrong. Taking a batch raises it too, if no file matches or a file is
            damaged.
    """

    def as_dataset(self) -> Any:
        """Give the same batches to tf.data. Only this method needs TensorFlow.

        Returns:
            An endless `tf.data.Dataset` of string vectors. Each of its iterators starts at the first batch.
        """
        import tensorflow as tf  # Everything else in this class works without it.

        from headrace.frameworks.tensorflow.generators import from_generator

        epochs, size = self._epochs, self._batch_size

        def batches() -> Generator[NDArray[np.object_], None, None]:
            records = iter(epochs)
            while True:
                # An array of objects, because NumPy's own strings lose their trailing zero bytes.
                yield np.fromiter(islice(records, size), object, size)

        dataset = from_generator(batches, tf.TensorSpec([size], tf.string))
        return dataset.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
