"""The readers that need no framework, and the Batches that they return."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from headrace.config import ConfigSource
from headrace.errors import needing_framework
from headrace.frameworks.numpy import NumpyBatch, to_numpy
from headrace.readers.encoding import Encode
from headrace.readers.live.kafka_reader import KafkaReader
from headrace.readers.live.opening import LiveOptions
from headrace.readers.live.ranges import Start, Stop
from headrace.readers.options import Globs, Time, Vocabulary
from headrace.readers.reader import Reader
from headrace.readers.stored.query import StoreOptions
from headrace.readers.stored.reader import StoredReader
from headrace.readers.stored.rows import RowChoice, ShardSource, StoredRows
from headrace.shards.stores.location import Location


class Batches:
    """Batches of a dataset or a topic, as `read_shards` and `read_kafka` return them.

    A loop over it is one epoch, and the next loop is the next epoch. A batch is `{name: array}`, or
    `(features, label)` if there is a label, or `(features, label, weight)`. A dense feature is a NumPy array,
    in which strings are `bytes`. A ragged one is a named tuple of flat `values` and of `row_splits`,
    outermost first.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __iter__(self) -> Iterator[NumpyBatch]:
        return self._reader.batches(partial(to_numpy, self._reader.selection))

    def state_dict(self) -> dict[str, Any]:
        """Describe the position after the last batch that a loop has taken.

        Returns:
            Plain JSON values, which `load_state_dict` reads in this release and in every later one.

        Raises:
            HeadraceError: tf.data or a DataLoader's workers have read the batches, so the position is
                not known here.
        """
        return self._reader.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop give the rest of the epoch in which the state was saved.

        The reader takes over the snapshot, the range of offsets and the seed that the state was saved with,
        so data that has arrived since changes nothing.

        Args:
            state: What `state_dict` returned, in this process or another.

        Raises:
            HeadraceError: The state is for another dataset or topic, other options or another number of
                workers. The text names the difference.
        """
        self._reader.restore(state)

    def to_tensorflow(self) -> Any:
        """Give the same batches to tf.data.

        Returns:
            A `tf.data.Dataset` with the tensors of `shard_dataset`. Each of its passes is the next epoch.
            Each pass over a stream starts at the same place, as in `kafka_dataset`.
        """
        with needing_framework("to_tensorflow"):
            from headrace.frameworks.tensorflow.reader_dataset import reader_dataset
        return reader_dataset(self._reader)

    def to_torch(self) -> Any:
        """Give the same batches to PyTorch.

        Returns:
            An `IterableDataset` of whole batches, for `DataLoader(dataset, batch_size=None)`. It divides
            them between the loader's workers, and between the ranks of `torch.distributed`.

        Raises:
            HeadraceError: The batches cannot be divided safely between the ranks.
        """
        with needing_framework("to_torch"):
            from headrace.frameworks.torch import torch_dataset
        return torch_dataset(self._reader)

    def to_arrow(self) -> Any:
        """Give the next epoch as Arrow, to DuckDB, Polars or pandas.

        Returns:
            A `pyarrow.RecordBatchReader` with a column for each feature, the label and the weight. It has
            nulls in place of masks, lists for arrays, and text, booleans and times under their own types.
        """
        from headrace.frameworks.arrow import record_batch_reader  # pyarrow is loaded only where it is used.

        return record_batch_reader(self._reader)


class ShardBatches(Batches):
    """The Batches of `read_shards`, whose `len()` is the number of batches in an epoch."""

    def __len__(self) -> int:
        return self._reader.batch_count() or 0


def read_shards(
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
) -> ShardBatches:
    """Read the shards that are committed to a dataset at the time of the call. It needs no framework.

    Args:
        dataset: `<output.path>/<topic>`, as a folder or an object store's URL.
        shuffle: Whether to give each epoch a different random order.
        seed: An integer. With the snapshot and the epoch's number, it decides the shuffled order.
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
        `Batches`, whose `len()` is the number of batches in an epoch.

    Raises:
        HeadraceError: An argument is wrong, the dataset cannot be read, or the snapshot's shards have
            expired. A loop raises it too, for a shard that is damaged or cannot be fetched.
    """
    source = ShardSource(dataset, options, snapshot, since, between, split)
    rows = StoredRows(source, RowChoice(features, label, label_vocabulary, encode, weight))
    return ShardBatches(StoredReader(rows, batch_size, shard, shuffle, seed))


def read_kafka(
    config: ConfigSource,
    topic: str,
    *,
    start: Start = "earliest",
    stop: Stop = "end",
    cache: str | os.PathLike[str] | None = None,
    batch_size: int = 256,
    features: Globs | None = None,
    label: str | None = None,
    label_vocabulary: Vocabulary | None = None,
    encode: Encode | None = None,
    weight: str | None = None,
    split: str | None = None,
    shard: tuple[int, int] | None = None,
) -> Batches:
    """Read a topic straight from Kafka. It needs no framework, joins no group and commits no offsets.

    A time is a `datetime`, a `date` or ISO 8601 text, in UTC unless it has a zone.

    Args:
        config: The path of a config file, or a dict of the same form. It needs no `output`.
        topic: A topic in that config.
        start: "earliest", "latest" (which needs `stop=None`), a time, `{partition: offset}`, a `Position`,
            or a value from `snapshot()`, to go on from where those shards end.
        stop: "end" (the topic's end at this call), a time, `{partition: offset}`, or None to follow the
            topic for ever. With a stop, every loop gives the same batches. With None, a new loop goes on
            after the last batch that was taken.
        cache: Where to keep decoded rows between epochs: "memory", or a local folder. The first whole epoch
            fills it. It needs a stop.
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
        shard: `(index, count)`, to read only this worker's partitions.

    Returns:
        `Batches`, which have no `len()`.

    Raises:
        HeadraceError: An argument or the config is wrong, or the topic or its schema cannot be found. A loop
            raises it too, for a message that stops the reader or offsets that Kafka no longer has.
    """
    options = LiveOptions(
        start, stop, cache, batch_size, features, label, label_vocabulary, encode, weight, split, shard
    )
    return Batches(KafkaReader(config, topic, options))
