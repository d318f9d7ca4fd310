"""The Reader behind `read_kafka`: its epochs, its saved state, and its share of a topic."""

import hashlib
import json
import threading
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from datetime import UTC
from typing import Any, NamedTuple

from headrace.config import ConfigSource
from headrace.errors import ConfigError
from headrace.readers.batcher import ReadyBatches
from headrace.readers.live.cache import BlockSource, Cache, FolderCache, MemoryCache, Place
from headrace.readers.live.cache_folder import MEMORY, schema_from_json, schema_to_json
from headrace.readers.live.handover import as_snapshot
from headrace.readers.live.opening import LiveOptions, plan_reading
from headrace.readers.live.ranges import Start, Stop
from headrace.readers.live.ranks import RoundTracker, own_batches
from headrace.readers.live.read_pass import ReadPlan, Tracker
from headrace.readers.live.reader import LiveReader
from headrace.readers.options import Worker, as_datetime
from headrace.readers.position import Position, PositionTracker
from headrace.readers.reader import Json, Reader, Share
from headrace.text import counted

# Not the error policies, the limits or `schema`: changing one of those is the remedy for a pass that stopped.
_DECIDING_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("format", "framing", "subject", "message_type", "apicurio", "envelope"), True),
    "avro_encoding": True,
    **dict.fromkeys(("features", "where", "sample"), True),
    "splits": True,
    "key": {"format", "framing", "subject", "message_type"},
}
_NO_WORKERS_IN_A_STREAM = (
    "a stream cannot be read in a DataLoader's workers, since the rows that they fetch ahead would be lost "
    "when a loop ends. Pass num_workers=0: read_kafka already reads ahead on a thread"
)
_NO_SHARD_IN_LOCK_STEP = (
    "shard: it divides a topic by partition, so ranks would take unequal steps and wait for each other for "
    "ever. Leave it out, and the rows are divided evenly between the ranks"
)


class _Saved(NamedTuple):
    """A place inside an epoch, and the rank that had got there."""

    place: Place
    rank: Worker


class KafkaReader(Reader):
    function = "read_kafka"

    def __init__(self, config: ConfigSource, topic: str, options: LiveOptions) -> None:
        plan = plan_reading(config, topic, options)
        self._options = _saved_options(plan, options)
        # The caller's own objects may change later, or be of a kind that cannot be pickled.
        self._given = replace(
            options,
            start="earliest",
            stop=None,
            label_vocabulary=plan.selection.vocabulary,
            encode=plan.selection.encoders,
        )
        self._pass: _Pass | None = None
        self._saved: _Saved | None = None
        """The position while there is no pass to ask."""
        self._is_restored = False
        self.no_workers_reason = _NO_WORKERS_IN_A_STREAM if plan.is_stream else None
        self._open(plan)

    def __getstate__(self) -> Json:
        return vars(self) | {"_pass": None, "_saved": self._current()}

    def start_pass(self) -> "_Pass":
        self._check_rank(saved := self._next_start())
        start = saved.place if saved else Place(self._plan.topic_range.starts)
        self._pass, self._is_restored = _Pass(self._source(start), self.share), False
        return self._pass

    def read_untracked(self) -> Generator[ReadyBatches, None, None]:
        """A stream stays where it is. If it went on, the batches that were read ahead would be lost."""
        current = self.start_pass()
        self._pass, self._saved = None, current.saved() if self._plan.is_stream else None
        return current.read_and_advance()

    def batch_count(self) -> None:
        return None

    def rows_done(self) -> int:
        return saved.place.row if (saved := self._next_start()) else 0

    def divide(self, share: Share) -> None:
        """Ranks divide the rows. Of a rank's loaders only the first reads, since each would fetch it all."""
        if share.rank.total > 1 and self._plan.topic_range.worker.total > 1:
            raise ConfigError(_NO_SHARD_IN_LOCK_STEP)
        if share.rank != self.share.rank and not self._is_restored and self._next_start():
            raise ConfigError("a loop has already taken batches from this stream. Use a new reader")
        earlier, self.share = self.share, share
        if share.rank.total != earlier.rank.total:
            self._reader = self._new_reader()
        if share.rank.total > 1 and self._is_restored:
            self._check_rank(self._saved)

    def options(self) -> Json:
        return self._options

    def extent(self) -> Json:
        topic_range, schema = self._plan.topic_range, schema_to_json(self.schema)
        return {"shard": list(topic_range.worker), "range": topic_range.to_json(), "schema": schema}

    def set_extent(self, extent: Json) -> None:
        """Only ranks in lock step share an extent between shards, and they cannot read a topic that way."""
        plan = self._plan
        if Worker.from_option(extent["shard"]) != plan.topic_range.worker:
            raise ConfigError(_NO_SHARD_IN_LOCK_STEP)
        schema = plan.schema if plan.topic_config.has_fixed_schema else schema_from_json(extent["schema"])
        selection = self._given.select_from(schema.features)
        topic_range = plan.topic_range.with_offsets(extent["range"])
        if (theirs := replace(plan, topic_range=topic_range, schema=schema, selection=selection)) != plan:
            self._open(theirs)

    def position(self) -> Json:
        if (saved := self._current()) is None:
            return {"row": 0}
        place, offsets = saved.place, self._plan.topic_range.position(saved.place.cursors).to_json()
        return {
            "row": place.row,
            "offsets": offsets,
            "rows_past_offsets": place.rows_past_cursors,
            "rank": saved.rank,
        }

    def set_position(self, position: Json) -> None:
        saved = None
        if row := int(position["row"]):
            cursors = self._plan.topic_range.cursors_at(Position.from_json(position["offsets"]))
            place = Place(cursors, row, int(position["rows_past_offsets"]))
            saved = _Saved(place, Worker.from_option(position["rank"]))
        if self.share.rank.total > 1:
            self._check_rank(saved)
        self._saved, self._pass, self._is_restored = saved, None, True

    def _open(self, plan: ReadPlan) -> None:
        self._plan, self.schema, self.selection = plan, plan.schema, plan.selection
        self._reader = self._new_reader()
        self._cache: Cache | None = None
        if (cache := self._given.cache) is not None:
            self._cache = MemoryCache() if cache == MEMORY else FolderCache(cache, plan)

    def _new_reader(self) -> LiveReader:
        """Each of its batches holds a batch for every rank."""
        return LiveReader(replace(self._plan, batch_size=self._plan.batch_size * self.share.rank.total))

    def _source(self, start: Place) -> "BlockSource | _TopicSource":
        if self._cache or start.rows_past_cursors:
            return BlockSource(self._reader, self._cache, start)
        if self._plan.is_stream and (ranks := self.share.rank.total) > 1:
            return _TopicSource(self._reader, RoundTracker(start.cursors, ranks), start)
        return _TopicSource(self._reader, PositionTracker(start.cursors), start)

    def _current(self) -> _Saved | None:
        """None at the start of an epoch."""
        return self._pass.saved() if self._pass else self._saved

    def _next_start(self) -> _Saved | None:
        return self._current() if self._is_restored or self._plan.is_stream else None

    def _check_rank(self, saved: _Saved | None) -> None:
        """In a bounded range the position of one rank is that of all."""
        if saved is None:
            return
        theirs, ours = saved.rank, self.share.rank
        if theirs.total != ours.total:
            raise ConfigError(
                f"the state is for {counted(theirs.total, 'rank')}, and this reader has {ours.total}. "
                "Resume with as many, or make a new reader and load no state"
            )
        if self._plan.is_stream and theirs != ours:
            raise ConfigError(
                f"the state is for rank {theirs.number}, and this is rank {ours.number}. In a stream the "
                "ranks take partitions in different orders, so each must save and load its own state"
            )


class _TopicSource:
    """The batches of one pass, straight from Kafka. It has the methods of BlockSource."""

    def __init__(self, reader: LiveReader, tracker: Tracker, start: Place) -> None:
        self._reader, self._tracker, self._cursors, self._row = reader, tracker, start.cursors, start.row

    def read(self) -> Generator[ReadyBatches, None, None]:
        return self._reader.read(self._cursors, self._tracker)

    def advance(self) -> None:
        self._row += self._tracker.advance(self._reader.plan.batch_size)

    def place(self) -> Place:
        return Place(self._tracker.cursors(), self._row)


class _Pass:
    """`advance` only counts, and the source follows later.

    So a signal handler that saves the state, or that raises, never finds the source half moved.
    """

    def __init__(self, source: BlockSource | _TopicSource, share: Share) -> None:
        self._source, self._share, self._place = source, share, source.place()
        self._batches_taken = self._batches_followed = 0
        self._has_finished = self._is_following = False
        self._lock = threading.RLock()

    def read(self) -> Generator[ReadyBatches, None, None]:
        if self._share.loader.number == 0:
            with closing(self._source.read()) as groups:
                for ready in groups:
                    self._follow()  # Or the source would keep the offset of every message.
                    yield own_batches(ready, self._share.rank)

    def read_and_advance(self) -> Generator[ReadyBatches, None, None]:
        with closing(self.read()) as groups:
            for ready in groups:
                self._batches_taken += sum(len(slices.bounds) - 1 for slices in ready)
                yield ready

    def advance(self) -> None:
        self._batches_taken += 1

    def finish(self) -> None:
        self._has_finished = True

    def saved(self) -> _Saved | None:
        self._follow()
        return _Saved(self._place, self._share.rank) if self._place.row and not self._has_finished else None

    def _follow(self) -> None:
        with self._lock:
            # A signal handler that interrupts this gets the place from before it.
            if self._is_following or self._batches_followed == self._batches_taken:
                return
            self._is_following = True
            try:
                while self._batches_followed < self._batches_taken:
                    self._source.advance()
                    self._batches_followed += 1
                self._place = self._source.place()
            finally:
                self._is_following = False


def _saved_options(plan: ReadPlan, options: LiveOptions) -> Json:
    settings = plan.topic_config.model_dump(mode="json", include=_DECIDING_SETTINGS, exclude_defaults=True)
    if plan.split is None:
        settings.pop("splits", None)
    return {
        "topic": plan.topic,
        "shard": None if options.shard is None else list(plan.topic_range.worker),
        "start": _saved_bound(options.start),
        "stop": _saved_bound(options.stop),
        "batch_size": plan.batch_size,
        **plan.selection.to_options(),
        "features": options.features,  # As they were given, since a glob may match more by now.
        "split": plan.split,
        **{f"topics.{plan.topic}.{key}": value for key, value in settings.items()},
    }


def _saved_bound(bound: Start | Stop) -> Any:
    """A position or a snapshot may be long, so a digest stands for it."""
    if bound is None or bound in ("earliest", "latest", "end"):
        return bound
    if isinstance(bound, Mapping):
        return {str(partition): int(offset) for partition, offset in bound.items()}
    if isinstance(bound, Position):
        return f"position {_digest(bound.to_json())}"
    if snapshot := as_snapshot(bound):
        return f"snapshot {_digest(json.dumps(snapshot.log.to_json(), sort_keys=True))}"
    return as_datetime(bound, "start").astimezone(UTC).isoformat()


def _digest(text: str) -> str:
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
