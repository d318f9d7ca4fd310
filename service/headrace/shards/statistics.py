"""The statistics of shards, as the dataset's newest features read them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from headrace.errors import HeadraceError
from headrace.features.statistics.accumulator import Accumulator
from headrace.features.statistics.added import added_statistics
from headrace.features.statistics.summary import Statistics
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard
from headrace.shards.reader import DatasetReader

OnError = Callable[[HeadraceError], None] | None


def read_statistics(dataset: Dataset, shards: Iterable[Shard], on_error: OnError = None) -> Statistics:
    """From the log. A shard is opened only if a feature's default lies under a mask that the log omits.

    With `on_error`, a shard that cannot be read is reported there, and counts only as far as it was read.
    """
    by_version = defaultdict(list)
    for shard in shards:
        by_version[shard.features_version].append(shard)
    return Statistics.merge(_of_version(dataset, *each, on_error) for each in by_version.items())


def _of_version(dataset: Dataset, version: int, shards: Sequence[Shard], on_error: OnError) -> Statistics:
    upgrade, logged = dataset.upgrade(version, dataset.features), dataset.statistics(shards)
    parts, unknown = [logged], list[str]()
    for addition in upgrade.additions:
        if (added := added_statistics(addition, upgrade.stored, logged)) is None:
            unknown += addition.defaults
        else:
            parts.append(added)
    if unknown:
        parts.append(_by_reading(DatasetReader(dataset, unknown), shards, on_error))
    return Statistics(
        logged.rows,
        {name: each for part in parts for name, each in part.features.items()},
        {name: each for part in parts for name, each in part.arrays.items()},
    )


def _by_reading(reader: DatasetReader, shards: Sequence[Shard], on_error: OnError) -> Statistics:
    accumulator = Accumulator(reader.features)
    for shard in shards:
        try:
            for batch in reader.read(shard):
                accumulator.add(batch)
        except HeadraceError as error:
            if on_error is None:
                raise
            on_error(error)
    return accumulator.result()
