"""Writes batches as one Parquet shard, and reads it back."""

import io

import numpy as np

from headrace.features.gather import gather
from headrace.shards.parquet.reader import ParquetReader
from headrace.shards.parquet.writer import ParquetFormat


def shard_of(*batches, compression="snappy"):
    file, format = io.BytesIO(), ParquetFormat(compression, "events")
    stream = format.open(file.write, None)
    for batch in batches:
        format.write(batch, [(stream, np.arange(len(batch)))])
    stream.finish()
    return file.getvalue()


def read_back(data, stored, wanted=None, skip=0):
    batches = list(ParquetReader(stored, wanted or stored, "snappy").read(io.BytesIO(data), "shard", skip))
    return batches[0] if len(batches) == 1 else gather([(each, np.arange(len(each))) for each in batches])


def contents(batch, names=None):
    """Every bit of each feature, so that NaN equals itself and 0.0 differs from -0.0."""

    def bits(column):
        values = column.values.tolist() if column.values.dtype == object else column.values.tobytes()
        return column.values.dtype, values, [splits.tolist() for splits in column.row_splits]

    return {name: bits(batch[name]) for name in names or batch.features.names}
