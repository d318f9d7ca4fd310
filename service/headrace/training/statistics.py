"""A dataset's feature statistics. They come from the log, and need no TensorFlow."""

from headrace.features.statistics.described import FeatureStatistics, describe
from headrace.shards.dataset import Dataset
from headrace.shards.stores.location import Location
from headrace.training.moments import Moment
from headrace.training.snapshot import Snapshot, StoreOptions
from headrace.training.stored.choice import Period, choose_shards


def statistics(
    dataset: Location,
    *,
    split: str | None = None,
    snapshot: str | None = None,
    since: str | None = None,
    between: tuple[Moment | None, Moment | None] | None = None,
    options: StoreOptions = None,
) -> dict[str, FeatureStatistics]:
    """Each feature's statistics, over the shards that `shard_dataset` reads with the same arguments.

    No shard is opened. `keras.layers.Normalization(**statistics(dataset)[name].normalization)` needs no
    `adapt`.
    """
    period = None if between is None else Period.from_option(between)
    pinned = None if snapshot is None else Snapshot.from_text(snapshot, "snapshot")
    earlier = None if since is None else Snapshot.from_text(since, "since")
    view = Dataset(dataset, options, pinned.log if pinned else None)
    return describe(view.statistics(choose_shards(view, split, period, earlier, pinned)), view.features)
