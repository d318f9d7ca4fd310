"""The public RecordInput, which adds the way into tf.data."""

from collections.abc import Generator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.shards.tfrecord import record_input


class RecordInput(record_input.RecordInput):
    __doc__ = record_input.RecordInput.__doc__

    def as_dataset(self) -> Any:
        """An endless tf.data.Dataset of string vectors. Each of its iterators starts at the first batch."""
        import tensorflow as tf  # Everything else in this class works without it.

        from headrace.training.generators import from_generator

        epochs, size = self._epochs, self._batch_size

        def batches() -> Generator[NDArray[np.object_], None, None]:
            records = iter(epochs)
            while True:
                # An array of objects, because NumPy's own strings lose their trailing zero bytes.
                yield np.fromiter(islice(records, size), object, size)

        dataset = from_generator(batches, tf.TensorSpec([size], tf.string))
        return dataset.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
