"""Turns `start`, `stop` and `shard` into offsets."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from headrace.errors import ConfigError, HeadraceError
from headrace.kafka.cluster import Cluster, Topic, Watermarks
from headrace.text import counted
from headrace.training.moments import Moment, as_datetime
from headrace.training.position import Cursor, Cursors, Position, cursors_for
from headrace.training.selection import Worker

Start = Moment | Mapping[int, int] | Position
Stop = Moment | Mapping[int, int] | None

_STARTS = '"earliest", "latest", a time, {partition: offset} or a Position'
_STOPS = '"end", None, a time or {partition: offset}'


@dataclass(frozen=True)
class Extent:
    """One worker's part of a topic."""

    topic: Topic
    worker: Worker
    starts: Cursors
    stops: Mapping[int, int] | None
    """None follows the topic for ever."""
    watermarks: Mapping[int, Watermarks]
    """Of every partition, when the extent was resolved."""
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
        marks = cluster.watermarks(name, topic.partitions)
        starts = _starts(cluster, topic, marks, start, worker)
        stops = _stops(cluster, topic, marks, stop)
        mine = [each for each in (topic.partitions if stops is None else stops) if owns(worker, each)]
        if stops is not None:
            stops = {each: stops[each] for each in mine}
        starts = {each: starts[each] for each in mine}
        return cls(topic, worker, starts, stops, marks, isinstance(start, Position))

    def check(self, cluster: Cluster) -> None:
        """Raise unless the topic is still the one that was resolved, and still reaches the stops."""
        name, now = self.topic.name, cluster.topic(self.topic.name)
        if self.topic.id and now.id and self.topic.id != now.id:
            raise HeadraceError(f"topic {name!r} was deleted and made again after this dataset was made")
        stops = self.stops or {}
        marks = cluster.watermarks(name, stops.keys() & now.partitions)
        for partition, stop in stops.items():
            if (high := marks[partition].high if partition in marks else 0) < stop:
                raise HeadraceError(
                    f"{name}[{partition}] now ends at offset {high}, before the range's stop at {stop}: "
                    "it was truncated, or the topic was deleted and made again"
                )

    def ranges(self, cursors: Cursors) -> dict[int, tuple[int, int | None]]:
        """These decide the order of a bounded read, so cursors inside the extent leave them as they are."""
        ranges: dict[int, tuple[int, int | None]] = {}
        for partition, cursor in cursors.items():
            first = min(self.starts.get(partition, cursor).read_from, cursor.read_from)
            ranges[partition] = first, None if self.stops is None else max(first, self.stops[partition])
        return ranges

    def resumed(self, position: Position) -> Cursors:
        """A partition that the position does not know was added later, so all of it is unread."""
        known = cursors_for(position, self.topic, self.worker)
        cursors = {each: known.get(each, Cursor(self.watermarks[each].low)) for each in self.starts}
        # A following read may also have met partitions that are newer than this extent.
        return {**cursors, **known} if self.stops is None else cursors

    def position(self, cursors: Cursors) -> Position:
        return Position(self.topic.name, self.topic.id, self.worker, dict(cursors))


def owns(worker: Worker, partition: int) -> bool:
    return partition % worker.total == worker.number


def _starts(
    cluster: Cluster, topic: Topic, marks: Mapping[int, Watermarks], start: Start, worker: Worker
) -> Cursors:
    earliest = {each: Cursor(low) for each, (low, _) in marks.items()}
    if isinstance(start, Position):
        return {**earliest, **cursors_for(start, topic, worker)}
    if isinstance(start, Mapping):
        offsets = _checked(start, topic, marks, "start")
    elif start in ("earliest", "latest"):
        offsets = {each: low if start == "earliest" else high for each, (low, high) in marks.items()}
    else:
        offsets = cluster.offsets_at(topic.name, topic.partitions, as_datetime(start, "start", _STARTS))
    return earliest | {each: Cursor(offset) for each, offset in offsets.items()}


def _stops(
    cluster: Cluster, topic: Topic, marks: Mapping[int, Watermarks], stop: Stop
) -> dict[int, int] | None:
    if stop is None:
        return None
    if isinstance(stop, Mapping):
        return _checked(stop, topic, marks, "stop")
    if stop == "end":
        return {each: high for each, (_, high) in marks.items()}
    return cluster.offsets_at(topic.name, topic.partitions, as_datetime(stop, "stop", _STOPS))


def _checked(
    offsets: Mapping[Any, Any], topic: Topic, marks: Mapping[int, Watermarks], option: str
) -> dict[int, int]:
    for partition, offset in offsets.items():
        if partition not in marks:
            raise ConfigError(f"{option}: topic {topic.name!r} has no partition {partition!r}")
        if not isinstance(offset, Integral) or not 0 <= int(offset) <= marks[partition].high:
            raise ConfigError(
                f"{option}: expected an offset from 0 to {marks[partition].high} "
                f"for {topic.name}[{partition}], not {offset!r}"
            )
    return {int(partition): int(offset) for partition, offset in sorted(offsets.items())}
