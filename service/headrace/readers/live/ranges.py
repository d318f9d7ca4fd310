"""Turns `start`, `stop` and `shard` into offsets, and checks before each pass that Kafka still has them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

from headrace.errors import ConfigError, HeadraceError
from headrace.kafka.cluster import Cluster, TopicMetadata, TopicOffsets, Watermarks
from headrace.kafka.epochs import LeaderEpochs, UnknownEpoch, report_truncation
from headrace.readers.options import Time, Worker, as_datetime
from headrace.readers.position import Cursor, Cursors, Position, cursors_for
from headrace.text import counted

Start = Time | Mapping[int, int] | Position
Stop = Time | Mapping[int, int] | None

_STARTS = '"earliest", "latest", a time, {partition: offset}, a Position or a snapshot'
_STOPS = '"end", None, a time or {partition: offset}'


@dataclass(frozen=True)
class TopicRange:
    """The partitions of a topic that one worker reads, and the offsets where each starts and stops."""

    topic: TopicMetadata
    worker: Worker
    starts: Cursors
    stops: Mapping[int, int] | None
    """None follows the topic for ever."""
    watermarks: Mapping[int, Watermarks]
    """Those of every partition in the topic, at the time when the range was resolved."""
    leader_epochs: Mapping[int, int]
    starts_at_position: bool

    @classmethod
    def resolve(cls, cluster: Cluster, name: str, start: Start, stop: Stop, worker: Worker) -> Self:
        topic = cluster.topic(name)
        if worker.total > len(topic.partitions):
            raise ConfigError(
                f"shard: workers divide a topic by partition, and {name!r} has "
                f"{counted(len(topic.partitions), 'partition')} for {worker.total} of them"
            )
        if start == "latest" and stop is not None:
            raise ConfigError('start="latest" leaves nothing to read before a stop; add stop=None')
        offsets = cluster.offsets(topic)
        watermarks, starts = offsets.watermarks, _starts(cluster, offsets, start, worker)
        stops = _stops(cluster, topic, watermarks, stop)
        owned = [each for each in (topic.partitions if stops is None else stops) if owns(worker, each)]
        if stops is not None:
            stops = {each: stops[each] for each in owned}
        starts = {each: starts[each] for each in owned}
        return cls(
            topic, worker, starts, stops, watermarks, offsets.leader_epochs, isinstance(start, Position)
        )

    def validate(self, cluster: Cluster, cursors: Cursors, allow_data_loss: bool) -> tuple[Self, Cursors]:
        """Check the range and the cursors against the topic as it is now, and return them up to date.

        A truncated log is an error. With `allow_data_loss`, the cursor or the stop moves back to the offset
        where the log diverges.
        """
        name, topic = self.topic.name, cluster.topic(self.topic.name)
        if topic.replaces(self.topic.id):
            raise HeadraceError(f"topic {name!r} was deleted and made again after this dataset was made")
        if gone := cursors.keys() - topic.partitions:
            raise HeadraceError(f"topic {name!r} has no partition {min(gone)}: it was deleted and made again")
        now = cluster.offsets(replace(topic, partitions=tuple(cursors)))
        check = partial(_check_truncation, cluster, now, allow_data_loss)
        stops = self.stops and {
            each: check(each, stop, self.leader_epochs[each], "the range's stop")
            for each, stop in self.stops.items()
        }
        validated = dict(cursors)
        for each, cursor in cursors.items():
            reached = cursor.offset + bool(cursor.rows)
            if (kept := check(each, reached, cursor.epoch, "the position")) < reached:
                validated[each] = Cursor(kept)
        return replace(self, stops=stops, leader_epochs=now.leader_epochs), validated

    def ranges(self, cursors: Cursors) -> dict[int, tuple[int, int | None]]:
        """The offsets to fetch. They decide a bounded read's order, so resuming does not narrow them."""
        ranges: dict[int, tuple[int, int | None]] = {}
        for partition, cursor in cursors.items():
            first = min(self.starts.get(partition, cursor).read_from, cursor.read_from)
            ranges[partition] = first, None if self.stops is None else max(first, self.stops[partition])
        return ranges

    def cursors_at(self, position: Position) -> Cursors:
        """The cursors for resuming. A partition that the position lacks was added later, and is unread."""
        known = cursors_for(position, self.topic, self.worker)
        cursors = {each: known.get(each) or Cursor(self.watermarks[each].low) for each in self.starts}
        # A stream may also have read partitions that were added after this range was resolved.
        return {**cursors, **known} if self.stops is None else cursors

    def position(self, cursors: Cursors) -> Position:
        return Position(self.topic.name, self.topic.id, self.worker, dict(cursors))

    def to_json(self) -> dict[str, Any]:
        stops = {
            str(each): {"offset": stop, "leader_epoch": self.leader_epochs[each]}
            for each, stop in (self.stops or {}).items()
        }
        return {"starts": self.position(self.starts).to_json(), "stops": stops}

    def with_offsets(self, stored: Mapping[str, Any]) -> Self:
        """The range that `to_json` gave, for the same worker."""
        starts = cursors_for(Position.from_json(stored["starts"]), self.topic, self.worker)
        if self.stops is None:
            return replace(self, starts=starts)
        stops = {int(each): int(at["offset"]) for each, at in stored["stops"].items()}
        epochs = {int(each): int(at["leader_epoch"]) for each, at in stored["stops"].items()}
        return replace(self, starts=starts, stops=stops, leader_epochs={**self.leader_epochs, **epochs})


def owns(worker: Worker, partition: int) -> bool:
    return partition % worker.total == worker.number


def _check_truncation(
    cluster: Cluster,
    now: TopicOffsets,
    allow_data_loss: bool,
    partition: int,
    offset: int,
    epoch: int,
    what: str,
) -> int:
    """Return `offset`, which was seen under leader `epoch`, or the earlier one where the log diverges."""
    place, high = f"{now.topic.name}[{partition}]", now.watermarks[partition].high
    with suppress(UnknownEpoch):
        if (
            diverges_at := cluster.find_truncation(now, partition, LeaderEpochs().at(offset, epoch))
        ) is not None:
            report_truncation(place, diverges_at, offset, allow_data_loss)
            return diverges_at
    if high < offset:
        raise HeadraceError(
            f"{place} now ends at offset {high}, before {what} at {offset}: "
            "it was truncated, or the topic was deleted and made again"
        )
    return offset


def _starts(cluster: Cluster, now: TopicOffsets, start: Start, worker: Worker) -> Cursors:
    topic, watermarks = now.topic, now.watermarks
    earliest = {each: Cursor(low) for each, (low, _) in watermarks.items()}
    if isinstance(start, Position):
        return {**earliest, **cursors_for(start, topic, worker)}
    if start == "earliest":
        return earliest
    if start == "latest":
        return {each: Cursor(high, epoch=now.leader_epochs[each]) for each, (_, high) in watermarks.items()}
    if isinstance(start, Mapping):
        offsets = _checked_offsets(start, topic, watermarks, "start")
    else:
        offsets = cluster.offsets_at(topic.name, topic.partitions, as_datetime(start, "start", _STARTS))
    return earliest | {each: Cursor(offset) for each, offset in offsets.items()}


def _stops(
    cluster: Cluster, topic: TopicMetadata, watermarks: Mapping[int, Watermarks], stop: Stop
) -> dict[int, int] | None:
    if stop is None:
        return None
    if isinstance(stop, Mapping):
        return _checked_offsets(stop, topic, watermarks, "stop")
    if stop == "end":
        return {each: high for each, (_, high) in watermarks.items()}
    return cluster.offsets_at(topic.name, topic.partitions, as_datetime(stop, "stop", _STOPS))


def _checked_offsets(
    offsets: Mapping[Any, Any], topic: TopicMetadata, watermarks: Mapping[int, Watermarks], option: str
) -> dict[int, int]:
    for partition, offset in offsets.items():
        if partition not in watermarks:
            raise ConfigError(f"{option}: topic {topic.name!r} has no partition {partition!r}")
        if not isinstance(offset, Integral) or not 0 <= int(offset) <= watermarks[partition].high:
            raise ConfigError(
                f"{option}: expected an offset from 0 to {watermarks[partition].high} "
                f"for {topic.name}[{partition}], not {offset!r}"
            )
    return {int(partition): int(offset) for partition, offset in sorted(offsets.items())}
