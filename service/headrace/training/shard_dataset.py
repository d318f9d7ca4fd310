"""A dataset's committed shards as a tf.data.Dataset."""

import logging
from functools import partial
from typing import Any

import tensorflow as tf

from headrace.shards.dataset import Dataset
from headrace.shards.stores.location import Location
from headrace.text import counted
from headrace.training.elements import finished, with_cardinality, without_auto_sharding
from headrace.training.moments import Moment
from headrace.training.parsing import parse
from headrace.training.selection import Globs, Selection, Vocabulary, Worker, positive
from headrace.training.snapshot import Snapshot, StoreOptions
from headrace.training.stored.choice import Part, Period, choose_shards, parts_holding, share_of
from headrace.training.stored.rows import Rows

logger = logging.getLogger(__name__)


def shard_dataset(
    dataset: Location,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    snapshot: str | None = None,
    since: str | None = None,
    between: tuple[Moment | None, Moment | None] | None = None,
    batch_size: int = 256,
    features: Globs | None = None,
    label: str | None = None,
    label_vocabulary: Vocabulary | None = None,
    split: str | None = None,
    shard: tuple[int, int] | None = None,
    options: StoreOptions = None,
) -> Any:
    """Batches of `{name: tensor}`, or of `(features, label)`, from what is committed when it is called.

    `dataset` is `<output.path>/<topic>`, a folder or a store's URL. `snapshot` and `since` take what
    `headrace.snapshot` returned: the first reads the dataset as it was then, the second what came later.
    """
    worker, batch_size = Worker.from_option(shard), positive(batch_size, "batch_size")
    period = None if between is None else Period.from_option(between)
    pinned = None if snapshot is None else Snapshot.from_text(snapshot, "snapshot")
    earlier = None if since is None else Snapshot.from_text(since, "since")
    view = Dataset(dataset, options, pinned.log if pinned else None)
    selection = Selection.from_options(view.features, features, label, label_vocabulary)
    shards = choose_shards(view, split, period, earlier, pinned)

    rows = Rows(view, shards, selection, period)
    total_rows = rows.count(shards)
    if selection.label_mask:
        unlabelled = Rows(view, shards, Selection(selection.inputs), period).count(shards) - total_rows
        if unlabelled:
            logger.warning("%s: skipping %s with a null label", view.location, counted(unlabelled, "record"))
    share = share_of(total_rows, worker, batch_size)
    parts = list(map(Part, shards)) if worker.total == 1 else parts_holding(share, shards, rows.count)

    batches = rows.dataset(parts, shuffle, seed).batch(batch_size)
    batches = with_cardinality(batches, -(-len(share) // batch_size))
    to_tensors = partial(parse, view.features, selection.names)
    result = finished(batches, to_tensors, selection, num_parallel_calls=tf.data.AUTOTUNE)
    return result if shard is None else without_auto_sharding(result)
