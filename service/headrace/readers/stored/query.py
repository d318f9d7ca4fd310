"""Reads a dataset's commit log: snapshots, and which shards and rows each worker reads."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import filterfalse
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.errors import ConfigError, HeadraceError
from headrace.features.row_time import MS_PER_SECOND
from headrace.readers import versioned
from headrace.readers.options import Worker, as_datetime
from headrace.readers.stored.topic_end import TopicEnd
from headrace.shards.dataset import Dataset, LogPosition
from headrace.shards.log.entry import Shard
from headrace.shards.row_times import RowTimes
from headrace.shards.stores.location import Location
from headrace.text import counted

StoreOptions = Mapping[str, str] | None

_KIND, _VERSION = "snapshot", 1
_ALL_ROWS = -1
_LAST_MS = 2**63 - 1

logger = logging.getLogger(__name__)


def snapshot(dataset: Location, *, options: StoreOptions = None) -> str:
    """Identify everything that is committed to a dataset now.

    Args:
        dataset: `<output.path>/<topic>`, as a folder or an object store's URL.
        options: The object store's settings, as in the config's `output.options`.

    Returns:
        A line of text, which `read_shards`, `shard_dataset` and `statistics` take as `snapshot` or `since`.
        `read_kafka` and `kafka_dataset` take it as `start`, and go on from where those shards end.

    Raises:
        HeadraceError: The dataset cannot be read.
    """
    query = ShardQuery(dataset, options, None)
    return query.snapshot._replace(kafka=TopicEnd.of(query.stored)).to_text()


class ExpiredSnapshot(HeadraceError):
    """Some of a snapshot's shards have been removed since it was taken."""


class Snapshot(NamedTuple):
    """The parsed text of `snapshot()`."""

    log: LogPosition
    expired_shards: int
    """How many had expired when it was taken. If more have since, it cannot be read as it was."""
    kafka: TopicEnd | None = None
    """It follows from the log, and spares a live reader the store. The first release did not write it."""
    last_removal: int = 0
    """The last change that had erased or expired rows when it was taken."""

    @classmethod
    def from_text(cls, text: str, option: str) -> Self:
        with versioned.parsed(_KIND, _VERSION, text, option) as fields:
            kafka = TopicEnd.from_json(fields["kafka"]) if "kafka" in fields else None
            log, last_removal = LogPosition.from_json(fields["log"]), int(fields.get("last_removal", 0))
            return cls(log, int(fields["expired_shards"]), kafka, last_removal)

    def to_text(self) -> str:
        fields = {"log": self.log.to_json(), "expired_shards": self.expired_shards}
        optional = {"kafka": self.kafka and self.kafka.to_json(), "last_removal": self.last_removal}
        return versioned.dump(_KIND, _VERSION, fields | {key: each for key, each in optional.items() if each})


class TimeRange(NamedTuple):
    """The `between` option. It includes its start and excludes its end."""

    start_ms: int
    end_ms: int

    @classmethod
    def from_option(cls, between: Any) -> Self:
        if not isinstance(between, tuple | list) or len(between) != len(cls._fields):
            raise ConfigError(f"between: expected (start, end), where either may be None, not {between!r}")
        start, end = (
            None if each is None else _milliseconds(as_datetime(each, "between")) for each in between
        )
        time_range = cls(start or 0, _LAST_MS if end is None else end)
        if time_range.start_ms >= time_range.end_ms:
            raise ConfigError("between: the start must come before the end")
        return time_range

    def to_option(self) -> list[str | None]:
        """As `from_option` takes it, in one spelling."""
        return [None if each in (0, _LAST_MS) else f"{np.datetime64(each, 'ms')}Z" for each in self]

    def overlaps(self, shard: Shard) -> bool:
        oldest, newest = shard.min_timestamp_ms, shard.max_timestamp_ms
        return oldest is not None and newest is not None and self.start_ms <= newest and oldest < self.end_ms

    def cuts(self, shard: Shard) -> bool:
        """Whether the shard has messages outside this range."""
        return (shard.min_timestamp_ms or 0) < self.start_ms or (shard.max_timestamp_ms or 0) >= self.end_ms


class ShardSlice(NamedTuple):
    """Consecutive rows of a shard, counted after any filtering. The default is all of them."""

    shard: Shard
    skip: int = 0
    take: int = _ALL_ROWS


class ShardQuery:
    """Opens a dataset, and chooses its shards by the `snapshot`, `since` and `between` options."""

    def __init__(
        self,
        dataset: Location,
        options: StoreOptions,
        snapshot: str | None,
        since: str | None = None,
        between: Any = None,
    ) -> None:
        self.time_range = None if between is None else TimeRange.from_option(between)
        self._snapshot = None if snapshot is None else Snapshot.from_text(snapshot, "snapshot")
        self._since = None if since is None else Snapshot.from_text(since, "since")
        self.stored = Dataset(dataset, options, self._snapshot.log if self._snapshot else None)

    @property
    def snapshot(self) -> Snapshot:
        """Of the dataset as this query sees it."""
        return Snapshot(self.stored.position, len(self._expired), None, self.stored.totals.last_removal)

    def shards(self, split: str | None) -> list[Shard]:
        """The chosen shards, without those that have expired."""
        stored = self.stored
        shards = stored.shards(split, since=self._since.log if self._since else None)
        if self.time_range is not None:
            shards = _in_time_range(stored, shards, self.time_range)
        then = self._snapshot
        if then and then.last_removal < stored.totals.last_removal:
            logger.warning(
                "%s: reading the snapshot without the rows that have been removed since, most recently by %s",
                stored.location,
                stored.totals.last_removal_text,
            )
            # A change may have dropped shards that had expired.
            then = then._replace(expired_shards=min(then.expired_shards, len(self._expired)))
        if expired := [shard for shard in shards if shard.path in self._expired]:
            if then and len(self._expired) != then.expired_shards:
                raise ExpiredSnapshot(
                    f"{stored.location}: shards have been removed since the snapshot, so it cannot be read "
                    f"as it was. The last that is missing is {expired[-1].path}"
                )
            logger.warning("%s: passing over %s", stored.location, counted(len(expired), "expired shard"))
        return [shard for shard in shards if shard.path not in self._expired]

    @cached_property
    def _expired(self) -> set[str]:
        shards = self.stored.shards()
        return {shard.path for shard in shards} - {shard.path for shard in self.stored.kept(shards)}


def _in_time_range(stored: Dataset, shards: list[Shard], time_range: TimeRange) -> list[Shard]:
    shards = list(filter(time_range.overlaps, shards))
    cut = [shard for shard in shards if time_range.cuts(shard)]
    if not (cut := cut and list(filterfalse(RowTimes(stored).are_stored, cut))):
        return shards
    logger.warning(
        "%s: `between` cuts through %s, and each goes whole to the side of its oldest message. "
        "For an exact cut, use times on the edges of `folders`, or store `time` or "
        "`features.metadata: [timestamp]`",
        stored.location,
        counted(len(cut), "shard"),
    )
    earlier = {shard.path for shard in cut if (shard.min_timestamp_ms or 0) < time_range.start_ms}
    return [shard for shard in shards if shard.path not in earlier]


def worker_rows(total_rows: int, worker: Worker, batch_size: int) -> range:
    """A worker's rows. Workers differ by one row at most, which is left out if it would be an extra step."""
    least, extra = divmod(total_rows, worker.total)
    if extra and least % batch_size == 0:
        logger.warning("leaving out %s, so that all workers take equal steps", counted(extra, "record"))
        extra = 0
    first = worker.number * least + min(worker.number, extra)
    return range(first, first + least + (worker.number < extra))


def slices_for_rows(
    rows: range, shards: Sequence[Shard], count: Callable[[Sequence[Shard]], int]
) -> list[ShardSlice]:
    """The slices that hold `rows`. `count` may have to read the log, so this uses a binary search."""

    def rows_before(index: int) -> int:
        return count(shards[:index])

    edges = range(len(shards) + 1)
    first = bisect_right(edges, rows.start, key=rows_before) - 1
    end = bisect_left(edges, rows.stop, key=rows_before)
    slices = [ShardSlice(shard) for shard in shards[first:end]] if rows else []
    if slices:
        slices[-1] = slices[-1]._replace(take=rows.stop - max(rows.start, rows_before(end - 1)))
        slices[0] = slices[0]._replace(skip=rows.start - rows_before(first))
    return slices


def _milliseconds(time: datetime) -> int:
    return round(time.timestamp() * MS_PER_SECOND)
