"""A dataset's committed shards as a tf.data.Dataset."""

from functools import partial
from typing import Any

import tensorflow as tf

from headrace.frameworks.tensorflow.parsing import parse
from headrace.frameworks.tensorflow.reader_dataset import checkpointable_dataset, refusing_other_checkpoints
from headrace.frameworks.tensorflow.shard_records import ShardRecords, record_upgrades
from headrace.frameworks.tensorflow.tensors import to_model_inputs, with_cardinality, without_auto_sharding
from headrace.readers.encoding import Encode
from headrace.readers.options import Globs, Time, Vocabulary, Worker, positive
from headrace.readers.stored.query import (
    ShardSlice,
    StoreOptions,
    slices_for_rows,
    worker_rows,
)
from headrace.readers.stored.rows import RowChoice, ShardSource, StoredRows
from headrace.shards.stores.location import Location


def shard_dataset(
    dataset: Location,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    snapshot: str | None = None,
    since: str | None = None,
    between: tuple[Time | None, Time | None] | None = None,
    batch_size: int = 256,
    features: Globs | None = None,
    label: str | None = None,
    label_vocabulary: Vocabulary | None = None,
    encode: Encode | None = None,
    weight: str | None = None,
    split: str | None = None,
    shard: tuple[int, int] | None = None,
    options: StoreOptions = None,
) -> Any:
    """Read the shards that are committed to a dataset at the time of the call.

    Args:
        dataset: `<output.path>/<topic>`, as a folder or an object store's URL.
        shuffle: Whether to give each epoch a different random order.
        seed: An integer that makes the shuffling repeatable.
        snapshot: A value from `snapshot()`. Reads the dataset as it was then.
        since: A value from `snapshot()`. Reads only what was committed after it.
        between: `(start, end)`, to read the rows whose `time`, or else Kafka's, is from `start` up to
            `end`. Each is None, a `datetime`, a `date` or ISO 8601 text, in UTC unless it has a zone.
        batch_size: The number of records in every batch except the last.
        features: A glob or a list of globs that selects features. The default is all of them.
        label: The name of the feature to use as the label. Records whose label is null are skipped.
        label_vocabulary: Turns a string label into an integer. A list numbers its words from 0, and a dict
            gives each word's number.
        encode: Turns string or integer features into int64, by name. A list numbers its words from 1, and
            gives 0 for any other. An integer gives that many hash buckets, from 0. A null is always 0.
        weight: The name of a numeric feature, which makes each batch `(features, label, weight)`. It is
            float32, and needs a label.
        split: The name of the split to read. The default is every record.
        shard: `(index, count)`, to read only this worker's records. All workers get equally many batches.
        options: The object store's settings, as in the config's `output.options`.

    Returns:
        A `tf.data.Dataset` of `{name: tensor}` batches, of `(features, label)` if `label` is given, or of
        `(features, label, weight)`. Its `len()` is known. An error during a pass arrives as a
        `tf.errors.OpError`.

    Raises:
        HeadraceError: An argument is wrong, the dataset cannot be read or is damaged, or the snapshot's
            shards have expired.
    """
    worker, batch_size = Worker.from_option(shard), positive(batch_size, "batch_size")
    source = ShardSource(dataset, options, snapshot, since, between, split)
    chosen = StoredRows(source, RowChoice(features, label, label_vocabulary, encode, weight))
    stored, shards, selection = chosen.stored, chosen.shards, chosen.selection
    # TensorFlow has no op for the hash, and a vocabulary would be a constant of the graph.
    if selection.encoders or (upgrades := record_upgrades(chosen)) is None:
        return checkpointable_dataset(chosen, batch_size, shard, shuffle, seed)

    records, total_rows = ShardRecords(chosen, upgrades), chosen.filter.count(shards)
    chosen.warn_of_null_labels(total_rows)
    rows = worker_rows(total_rows, worker, batch_size)
    if worker.total == 1:
        slices = [ShardSlice(each) for each in shards]
    else:
        slices = slices_for_rows(rows, shards, chosen.filter.count)

    batches = records.dataset(slices, shuffle, seed).batch(batch_size)
    batches = with_cardinality(batches, -(-len(rows) // batch_size))
    to_tensors = partial(parse, stored.features, selection.names)
    result = to_model_inputs(batches, to_tensors, selection, num_parallel_calls=tf.data.AUTOTUNE)
    result = refusing_other_checkpoints(result.prefetch(tf.data.AUTOTUNE), chosen)
    return result if shard is None else without_auto_sharding(result)
