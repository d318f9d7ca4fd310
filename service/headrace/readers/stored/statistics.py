"""The statistics of just the rows that a reader gives."""

from headrace.features.statistics.accumulator import Accumulator
from headrace.features.statistics.described import FeatureStatistics, describe
from headrace.features.statistics.summary import Statistics
from headrace.readers.options import Time
from headrace.readers.stored.query import ShardQuery, StoreOptions
from headrace.readers.stored.rows import RowFilter
from headrace.shards.log.entry import Shard
from headrace.shards.reader import DatasetReader
from headrace.shards.statistics import read_statistics
from headrace.shards.stores.location import Location


def statistics(
    dataset: Location,
    *,
    split: str | None = None,
    snapshot: str | None = None,
    since: str | None = None,
    between: tuple[Time | None, Time | None] | None = None,
    options: StoreOptions = None,
) -> dict[str, FeatureStatistics]:
    """Describe each feature, over the rows that `shard_dataset` gives with the same arguments.

    The statistics come from the commit log, so few shards are opened, if any. In older shards, a feature that
    was added later counts as its default, or else as null.

    Args:
        dataset: `<output.path>/<topic>`, as a folder or an object store's URL.
        split: The name of the split to describe. The default is every record.
        snapshot: A value from `snapshot()`. Describes the dataset as it was then.
        since: A value from `snapshot()`. Describes only what was committed after it.
        between: `(start, end)`, each a time or None, to choose rows by their `time`, or else by Kafka's.
        options: The object store's settings, as in the config's `output.options`.

    Returns:
        A dict from each feature's name to its statistics. With them,
        `keras.layers.Normalization(**statistics(dataset)[name].normalization)` needs no `adapt`.

    Raises:
        HeadraceError: An argument is wrong, the dataset cannot be read, or the snapshot's shards have
            expired.
    """
    query = ShardQuery(dataset, options, snapshot, since, between)
    stored, shards = query.stored, query.shards(split)
    rows = RowFilter(stored, None, query.time_range)
    merged = read_statistics(stored, (shard for shard in shards if not rows.cuts(shard)))
    reader = rows.reader(stored.features.names)
    for shard in filter(rows.cuts, shards):
        merged = Statistics.merge([merged, _of_kept_rows(reader, rows, shard)])
    return describe(merged, stored.features)


def _of_kept_rows(reader: DatasetReader, rows: RowFilter, shard: Shard) -> Statistics:
    accumulator = Accumulator(reader.features)
    for batch, kept in rows.kept_rows(shard, reader.read(shard)):
        accumulator.add(batch, kept)
    return accumulator.result()
