"""The Reader of a dataset's shards. Its position is just the number of an epoch and of a batch."""

import secrets
from collections.abc import Generator
from contextlib import closing
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from headrace.errors import ConfigError, HeadraceError
from headrace.readers.batcher import Batcher, ReadyBatches
from headrace.readers.options import Worker, positive
from headrace.readers.reader import Json, Reader, Share
from headrace.readers.stored.order import Shuffle, in_order, narrowed, row_count, window_rows
from headrace.readers.stored.query import ExpiredSnapshot, ShardQuery, Snapshot, worker_rows
from headrace.readers.stored.rows import StoredRows

_SEED_BITS = 53  # All that some JSON parsers keep of a number.


class _Position(NamedTuple):
    epoch: int
    rest: range | None = None
    """The batches that are left, by their numbers in the rank's epoch. None if it has not begun."""


class StoredPass:
    """The Pass of a StoredReader."""

    def __init__(self, reader: "StoredReader", epoch: int, batches: range) -> None:
        self._reader, self._epoch, self._batches = reader, epoch, batches
        self.position = _Position(epoch, batches)

    def read(self) -> Generator[ReadyBatches, None, None]:
        return self._reader.read(self._epoch, self._batches)

    def advance(self) -> None:
        assert self.position.rest is not None
        self.position = _Position(self._epoch, self.position.rest[1:])

    def finish(self) -> None:
        self.position = _Position(self._epoch + 1)


class StoredReader(Reader):
    """readers/reader.py describes its methods."""

    function = "read_shards"

    def __init__(self, rows: StoredRows, batch_size: int, shard: Any, shuffle: bool, seed: Any) -> None:
        if seed is not None and not isinstance(seed, Integral):
            raise ConfigError(f"seed: expected an integer, not {seed!r}")
        self._source, self._shuffles = rows.source, bool(shuffle)
        self.batch_size = positive(batch_size, "batch_size")
        self._worker = None if shard is None else Worker.from_option(shard)
        self._given_seed = int(seed) if shuffle and seed is not None else None
        self._seed = secrets.randbits(_SEED_BITS) if shuffle and seed is None else self._given_seed
        self._next = _Position(0)
        self._pass: StoredPass | None = None
        self._restored_share: Share | None = None
        self._use(rows, self._window_of(rows))

    def read(self, epoch: int, batches: range) -> Generator[ReadyBatches, None, None]:
        """Read these batches of an epoch, whatever the position. Several threads may do so at once."""
        slices, size = self._rank_slices, self.batch_size
        rows = range(row_count(slices))[batches.start * size : batches.stop * size]
        chosen, reader = self._rows.filter, self._rows.filter.reader(self.selection.names)
        read, read_remaining = partial(chosen.read, reader), partial(chosen.read_remaining, reader)
        if self._seed is None:
            parts = in_order(slices, rows, read_remaining)
        else:
            parts = Shuffle(slices, self._window_rows, self._seed, epoch).read(rows, read, read_remaining)
        batcher = Batcher(size)
        with closing(parts):
            for part in parts:
                batcher.add(*part)
                yield batcher.full_batches()
        yield batcher.remainder()

    def start_pass(self) -> StoredPass:
        self._check_share(self.share)
        epoch, batches = self._next
        loader = self.share.loader
        if batches is None or (self._restored_share or Share()).loader != loader:
            batches = _part(range(self.batch_count()) if batches is None else batches, loader)
        self._next, self._restored_share = _Position(epoch + 1), None
        self._pass = StoredPass(self, epoch, batches)
        return self._pass

    def batch_count(self) -> int:
        return -(-row_count(self._rank_slices) // self.batch_size)

    def rows_done(self) -> int:
        return 0 if self._next.rest is None else self._next.rest.start * self.batch_size

    def divide(self, share: Share) -> None:
        self._check_share(share, loaders_are_known=share.loader.total > 1)
        changes_rank, self.share = share.rank != self.share.rank, share
        if changes_rank:
            self._take_rank_slices()

    def options(self) -> Json:
        source, time_range = self._source, self._rows.query.time_range
        return {
            "dataset": self._rows.stored.id,
            **self.selection.to_options(),
            "features": self._rows.choice.features,  # As they were given, since a glob may match more by now.
            "batch_size": self.batch_size,
            "shuffle": self._shuffles,
            "seed": self._given_seed,
            "since": source.since and Snapshot.from_text(source.since, "since").log.to_json(),
            "between": time_range and time_range.to_option(),
            "split": source.split,
            "shard": self._worker and list(self._worker),
        }

    def extent(self) -> Json:
        return {"snapshot": self._rows.query.snapshot.to_text(), "seed": self._seed, "sizes": self._own_sizes}

    def set_extent(self, extent: Json, is_stale: bool = False) -> None:
        theirs, ours = Snapshot.from_text(extent["snapshot"], "snapshot"), self._rows.query.snapshot
        if self._source.snapshot is not None and theirs.log != ours.log:
            raise ConfigError(
                "snapshot: the state is for another snapshot than this reader's. Leave `snapshot` out to "
                "take the state's"
            )
        if theirs != ours or is_stale:
            self._reopen(extent)
        self._seed = int(extent["seed"]) if self._shuffles else None

    def position(self) -> Json:
        epoch, rest = self._pass.position if self._pass else self._next
        share = self._restored_share or self.share
        batches = None if rest is None else [rest.start, rest.stop]
        return {"epoch": epoch, "batches": batches, "ranks": share.rank.total, "loader": share.loader}

    def set_position(self, position: Json) -> None:
        epoch, batches = int(position["epoch"]), position["batches"]
        rest = None if batches is None else range(*batches)
        if epoch < 0 or (rest is not None and rest.start < 0):
            raise ValueError
        # Ranks take equal steps, so the position of one is the position of all.
        restored = Share(Worker(0, int(position["ranks"])), Worker.from_option(position["loader"]))
        if self.share.rank.total > 1:
            _check_ranks(restored, self.share)
        self._next, self._pass, self._restored_share = _Position(epoch, rest), None, restored

    def _move_to(self, extent: Json, position: Json) -> None:
        """Between two epochs it can do without rows that are gone, as a new reader does."""
        try:
            stored = self._rows.stored
            self.set_extent(extent, stored.files.totals_now().last_removal != stored.totals.last_removal)
        except ExpiredSnapshot as error:
            if position["batches"] and range(*position["batches"]):
                raise HeadraceError(
                    f"load_state_dict: the epoch in which the state was saved cannot be finished. {error}. "
                    "Load no state, to begin a new epoch"
                ) from None
            left = ShardQuery(self._source.dataset, self._source.options, extent["snapshot"]).snapshot
            self.set_extent(extent | {"snapshot": left.to_text(), "sizes": None})
        self.set_position(position)

    def _reopen(self, extent: Json) -> None:
        """Shards only ever lose rows, so if the same number are left then they are the same ones."""
        rows = StoredRows(self._source._replace(snapshot=extent["snapshot"]), self._rows.choice)
        totals, window = rows.stored.totals, self._window_of(rows)
        has_lost_rows = Snapshot.from_text(extent["snapshot"], "snapshot").last_removal != totals.last_removal
        if has_lost_rows and extent.get("sizes", []) not in (None, _sizes(rows, window)):
            raise ExpiredSnapshot(
                f"{rows.stored.location}: rows have been removed since, most recently by "
                f"{totals.last_removal_text}"
            )
        self._use(rows, window)

    def _window_of(self, rows: StoredRows) -> int:
        return window_rows(rows.stored) if self._shuffles else 0

    def _use(self, rows: StoredRows, window: int) -> None:
        slices = rows.filter.slices(rows.shards)
        rows.warn_of_null_labels(row_count(slices))
        self._window_rows, self._own_sizes = window, _sizes(rows, window)
        self._rows, self.schema, self.selection = rows, rows.stored.schema, rows.selection
        worker = self._worker or Worker()
        self._slices = narrowed(slices, worker_rows(row_count(slices), worker, self.batch_size))
        self._take_rank_slices()

    def _take_rank_slices(self) -> None:
        """A rank keeps the same rows in every epoch, so none is read twice even if ranks differ in epoch."""
        rows = worker_rows(row_count(self._slices), self.share.rank, self.batch_size)
        self._rank_slices = narrowed(self._slices, rows)

    def _check_share(self, share: Share, loaders_are_known: bool = True) -> None:
        """The rest of an epoch that one process was reading can still be divided between loaders."""
        if (restored := self._restored_share) is None:
            return
        _check_ranks(restored, share)
        if loaders_are_known and restored.loader not in (Worker(), share.loader):
            raise ConfigError(
                f"the state is for worker {restored.loader.number} of num_workers={restored.loader.total}, "
                f"and this is worker {share.loader.number} of {share.loader.total}"
            )


def _sizes(rows: StoredRows, window: int) -> list[int]:
    """All that a removal can alter, and that the order depends on."""
    return [sum(shard.count for shard in rows.shards), window]


def _check_ranks(restored: Share, share: Share) -> None:
    if restored.rank.total != share.rank.total:
        raise ConfigError(
            f"the state is for world_size={restored.rank.total}, and this reader has {share.rank.total}"
        )


def _part(batches: range, worker: Worker) -> range:
    start, stop = (len(batches) * edge // worker.total for edge in (worker.number, worker.number + 1))
    return batches[start:stop]
