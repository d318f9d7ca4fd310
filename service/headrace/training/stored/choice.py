"""Chooses the shards to read, and each worker's share of their rows. It needs no TensorFlow."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self

from headrace.errors import ConfigError, HeadraceError
from headrace.features.feature import FeatureSet
from headrace.features.select import METADATA_PREFIX
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard
from headrace.text import counted
from headrace.training.moments import as_datetime
from headrace.training.selection import Worker
from headrace.training.snapshot import Snapshot

ALL_ROWS = -1

_MS_PER_SECOND = 1000
_LAST_MS = 2**63 - 1

logger = logging.getLogger(__name__)


class Period(NamedTuple):
    """The `between` option. It takes in its start, and not its end."""

    start_ms: int
    end_ms: int

    @classmethod
    def from_option(cls, between: Any) -> Self:
        if not isinstance(between, tuple | list) or len(between) != len(cls._fields):
            raise ConfigError(f"between: expected (start, end), where either may be None, not {between!r}")
        start, end = (
            None if each is None else _milliseconds(as_datetime(each, "between")) for each in between
        )
        period = cls(start or 0, _LAST_MS if end is None else end)
        if period.start_ms >= period.end_ms:
            raise ConfigError("between: the start must come before the end")
        return period

    def touches(self, shard: Shard) -> bool:
        oldest, newest = shard.min_timestamp_ms, shard.max_timestamp_ms
        return oldest is not None and newest is not None and self.start_ms <= newest and oldest < self.end_ms

    def cuts(self, shard: Shard) -> bool:
        return (shard.min_timestamp_ms or 0) < self.start_ms or (shard.max_timestamp_ms or 0) >= self.end_ms


class Part(NamedTuple):
    """Some of the rows that a shard gives."""

    shard: Shard
    skip: int = 0
    take: int = ALL_ROWS


def timestamp_name(features: FeatureSet) -> str | None:
    return next((each.name for each in features if each.source == f"{METADATA_PREFIX}timestamp"), None)


def choose_shards(
    view: Dataset, split: str | None, period: Period | None, since: Snapshot | None, pinned: Snapshot | None
) -> list[Shard]:
    shards = view.shards(split, since=since.log if since else None)
    if period is not None:
        shards = _within(view, shards, period)
    everything = view.shards()
    present = {shard.path for shard in view.kept(everything)}
    if gone := [shard for shard in shards if shard.path not in present]:
        if pinned and len(everything) - len(present) != pinned.expired_shards:
            raise HeadraceError(
                f"{view.location}: shards have been removed since the snapshot, so it cannot be read as it "
                f"was. The last that is missing is {gone[-1].path}"
            )
        logger.warning("%s: passing over %s", view.location, counted(len(gone), "expired shard"))
    return [shard for shard in shards if shard.path in present]


def _within(view: Dataset, shards: list[Shard], period: Period) -> list[Shard]:
    shards = list(filter(period.touches, shards))
    if timestamp_name(view.features) or not (cut := sum(map(period.cuts, shards))):
        return shards
    logger.warning(
        "%s: `between` cuts through %s, and each goes whole to the side of its oldest message. "
        "For an exact cut, use times on the edges of `folders`, or store `features.metadata: [timestamp]`",
        view.location,
        counted(cut, "shard"),
    )
    return [shard for shard in shards if (shard.min_timestamp_ms or 0) >= period.start_ms]


def share_of(total_rows: int, worker: Worker, batch_size: int) -> range:
    """Shares differ by one row at most. Where that row would be a step of its own, it is left out."""
    least, extra = divmod(total_rows, worker.total)
    if extra and least % batch_size == 0:
        logger.warning("leaving out %s, so that all workers take equal steps", counted(extra, "record"))
        extra = 0
    first = worker.number * least + min(worker.number, extra)
    return range(first, first + least + (worker.number < extra))


def parts_holding(
    rows: range, shards: Sequence[Shard], count: Callable[[Sequence[Shard]], int]
) -> list[Part]:
    """`count` may have to read the log, so it is asked only as often as a binary search needs."""

    def rows_before(index: int) -> int:
        return count(shards[:index])

    edges = range(len(shards) + 1)
    first = bisect_right(edges, rows.start, key=rows_before) - 1
    end = bisect_left(edges, rows.stop, key=rows_before)
    parts = [Part(shard) for shard in shards[first:end]] if rows else []
    if parts:
        parts[-1] = parts[-1]._replace(take=rows.stop - max(rows.start, rows_before(end - 1)))
        parts[0] = parts[0]._replace(skip=rows.start - rows_before(first))
    return parts


def _milliseconds(moment: datetime) -> int:
    return round(moment.timestamp() * _MS_PER_SECOND)
