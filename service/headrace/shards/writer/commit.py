"""The protocol that puts each offset of a partition in the dataset exactly once.

Each entry number has one winner, and entry n + 1 exists only once n is published. Nothing rests on a clock
or a lease, and after any doubt a writer recovers: it never has to know whether its own write landed.
"""

import logging
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from headrace.errors import Conflict, HeadraceError, Outage
from headrace.shards.log import paths
from headrace.shards.log.changes import ChangeLog
from headrace.shards.log.document import REWIND_FORMAT
from headrace.shards.log.entry import Entry, File, Hint
from headrace.shards.log.partition import PartitionLog, logged_partitions
from headrace.shards.stores.store import Store
from headrace.shards.writer.pending import PendingRange
from headrace.shards.writer.versions import SchemaVersions
from headrace.sink import EpochSpans, PartitionFacts
from headrace.text import counted

logger = logging.getLogger(__name__)

MAX_LOSSES_TO_ANOTHER_GROUP = 3
_FENCING_TRIES = 5
_NS_PER_MS = 1_000_000


class Committer:
    """Writes one partition's log. Calls may come from any thread, one at a time."""

    def __init__(self, store: Store, versions: SchemaVersions, partition: int, group: str) -> None:
        self._store, self._versions, self._partition, self._group = store, versions, partition, group
        self._log = PartitionLog(store, partition)
        self._known_seq: int | None = None
        self._fence_seq: int | None = None
        self._last: Entry | None = None
        """This writer's last entry, or None while it must recover."""
        self._losses: set[int] = set()
        """The entries with which other groups have fenced this writer since it last committed twice."""

    def commit(self, pending: PendingRange) -> Entry:
        entry = self._stage(pending)
        if not self._log.append(entry):  # The commit point. From here on, only `_publish` deletes files.
            self._publish_newest()
            raise self._fenced()
        if not self._publish(entry, self._check_not_lost):
            raise self._fenced()
        self._last, self._known_seq = entry, entry.seq
        if entry.seq - 1 != self._fence_seq:  # Two groups that take turns each get one commit in.
            self._losses.clear()
        return entry

    def recover(self, facts: PartitionFacts) -> Entry:
        """Fence every earlier writer. The caller has dropped what it buffered, and seeks to the result."""
        self._last = None
        self._versions.confirm()
        self._follow_hint(Hint.parse(facts.hint_metadata))
        for _ in range(_FENCING_TRIES):
            newest = self._publish_newest()
            if newest is not None:
                self._check_identity(newest, facts)
            elif not self._versions.is_new and not self._has_any_log():
                raise self._log_deleted(paths.LOG)
            fence = self._fence_after(newest, facts)
            if self._append_fence(fence):
                return fence
        raise self._fenced()

    def rewind(self, offset: int, leader_epochs: EpochSpans) -> Entry:
        """Right after a recovery, go on from where Kafka's log diverges. Chunked messages start afresh."""
        last, self._last = self._last, None
        assert last is not None, "recover() comes first"
        self._versions.raise_format(REWIND_FORMAT)
        rewind = self._entry(
            format=REWIND_FORMAT,
            seq=last.seq + 1,
            first_offset=offset,
            next_offset=offset,
            rewound_from=last.next_offset,
            leader_epochs=leader_epochs,
            topic_id=last.topic_id,
            start_version=last.start_version,
        )
        if not self._append_fence(rewind):
            raise self._fenced()
        return rewind

    def _append_fence(self, fence: Entry) -> bool:
        if not (self._log.append(fence) and self._publish(fence)):
            return False
        self._last, self._known_seq, self._fence_seq = fence, fence.seq, fence.seq
        return True

    def _has_any_log(self) -> bool:
        """Partition 0 nearly always has one, which spares each new partition a listing of all the others."""
        return PartitionLog(self._store, 0).has(0) or bool(logged_partitions(self._store))

    def _publish(self, entry: Entry, on_unstaged: Callable[[File], None] = lambda _: None) -> bool:
        """False if the log has gone on."""
        if is_newest := self._log.publish(entry, on_unstaged):
            self._summarise(entry.seq)
        return is_newest

    def _check_not_lost(self, file: File) -> None:
        """Only the writer can tell a file that the store has dropped from one that a user has deleted."""
        if self._store.exists(file.path) or self._log.has(file.seq + 1):
            return
        if not any(file.path in change.retired for change in ChangeLog(self._store).after(0)):
            raise HeadraceError(
                f"{self._name}: the store has lost a file that it had accepted, so {self._store.location} "
                f"lacks the {counted(file.count, 'record')} of {file.path}. Repair the store. "
                "Then restart to go on without them, or write to a new output.path"
            )

    def committed_offset(self) -> int | None:
        """How far the log's files are in place, whoever wrote them. It only reads."""
        if (newest := self._newest()) is None:
            return None
        return newest.next_offset if self._log.is_published(newest) else newest.first_offset

    def leader_epochs(self) -> EpochSpans:
        """Those of the newest entry, whoever wrote it. It only reads."""
        return newest.leader_epochs if (newest := self._newest()) else ()

    def _publish_newest(self) -> Entry | None:
        while (newest := self._newest()) is not None and not self._publish(newest):
            continue
        return newest

    def _newest(self) -> Entry | None:
        newest = self._log.newest(self._known_seq)
        if newest is not None:
            self._known_seq = newest.seq
        return newest

    def _stage(self, pending: PendingRange) -> Entry:
        last, position = self._last, pending.position
        if not pending.claim():
            raise Conflict(f"the range was discarded before entry {position.seq} could be made of it")
        try:
            if last is None or (position.fence_seq, position.seq) != (self._fence_seq, last.seq + 1):
                raise Conflict(f"the range before entry {position.seq} was not committed")
            self._last = None
            try:
                self._store.stage(file.path for file in pending.files)
            except FileNotFoundError:
                raise self._fenced() from None
            if not self._log.has(last.seq):
                raise self._log_deleted(paths.entry(self._partition, last.seq))
            if not pending.is_empty:
                self._versions.begin()
            return self._entry_of(pending, last)
        except Exception:
            pending.delete_files()
            raise

    def _entry_of(self, pending: PendingRange, last: Entry) -> Entry:
        version = (
            self._versions.version.number if pending.features_version is None else pending.features_version
        )
        return self._entry(
            features_version=version,
            seq=last.seq + 1,
            first_offset=last.next_offset,
            next_offset=pending.next_offset,
            topic_id=last.topic_id,
            start_version=last.start_version if pending.is_empty else None,
            skipped=dict(pending.skipped),
            gaps=tuple(pending.gaps),
            leader_epochs=pending.leader_epochs,
            replay_from=pending.chunk_state.replay_from,
            chunks=pending.chunk_state.to_json(),
            shards=tuple(shard.describe(version) for shard in pending.shards.values()),
            dead_letters=pending.dead_letters.describe() if pending.dead_letters else None,
            joined=pending.joined,
        )

    def _fence_after(self, newest: Entry | None, facts: PartitionFacts) -> Entry:
        start = self._versions.version.start
        if newest is None or newest.start_version not in (None, start.version) or newest.next_offset < 0:
            offset = self._start_offset(facts)
            carried: dict[str, Any] = {"start_version": start.version}
        else:
            offset = newest.next_offset
            keys = ("start_version", "replay_from", "chunks", "leader_epochs", "joined")
            carried = {key: getattr(newest, key) for key in keys}
        end_offset, epoch = facts.leader or (-1, -1)
        if not carried.get("leader_epochs") and epoch >= 0 and offset <= end_offset:
            carried["leader_epochs"] = ((epoch, offset, offset),)
        seq, known_id = (0, None) if newest is None else (newest.seq + 1, newest.topic_id)
        topic_id = facts.topic_id or known_id
        return self._entry(seq=seq, first_offset=offset, next_offset=offset, topic_id=topic_id, **carried)

    def _start_offset(self, facts: PartitionFacts) -> int:
        """A negative one is a broker's time-out that was taken for an offset, so it is found again.

        What `latest` meant then cannot be known, and only the earliest offset is sure to lose nothing.
        """
        start = self._versions.version.start
        offset = start.offsets.get(self._partition, facts.earliest_offset)
        if offset >= 0:
            return offset
        is_time = start.setting not in ("earliest", "latest")
        offset = (
            facts.offset_at(datetime.fromisoformat(start.setting))
            if is_time and facts.offset_at
            else facts.earliest_offset
        )
        logger.warning("%s: the dataset has no valid start offset, so it starts at %d", self._name, offset)
        return offset

    def _entry(self, **fields: Any) -> Entry:
        return Entry(
            dataset_id=self._versions.version.dataset_id,
            partition=self._partition,
            group=self._group,
            written_at_ms=time.time_ns() // _NS_PER_MS,
            **{"features_version": self._versions.version.number, **fields},
        )

    def _summarise(self, seq: int) -> None:
        try:
            self._log.summarise_through(seq)
        except HeadraceError as error:  # Readers do without, so this is no reason to drop the next range.
            level = logging.INFO if isinstance(error, Outage) else logging.WARNING
            logger.log(level, "%s: wrote no summary up to entry %d: %s", self._name, seq, error)

    def _follow_hint(self, hint: Hint | None) -> None:
        if hint is None:
            return
        if hint.dataset_id != self._versions.version.dataset_id:
            logger.warning(
                "%s: ignoring an offset that group %r committed for another dataset. If that one is still "
                "being written, each gets only some partitions: give each its own group.id",
                self._name,
                self._group,
            )
        elif self._log.has(hint.seq):
            self._known_seq = max(hint.seq, self._known_seq or 0)
        else:
            raise HeadraceError(
                f"{self._name}: group {self._group!r} has committed entry {hint.seq}, which is not in "
                f"{self._store.location}/{paths.log_folder(self._partition)}. Going on could double records. "
                "Restore the log or, if you rolled the whole dataset back, delete the group's offsets"
            )

    def _check_identity(self, newest: Entry, facts: PartitionFacts) -> None:
        if newest.dataset_id != self._versions.version.dataset_id:
            raise HeadraceError(
                f"{self._store.location} holds the log of one dataset and the features files of another. "
                f"Restore {paths.FEATURES}/, or write to a new output.path"
            )
        if newest.topic_id and facts.topic_id and newest.topic_id != facts.topic_id:
            raise HeadraceError(
                f"{self._name}: the topic was deleted and made again, or this is another cluster (its id was "
                f"{newest.topic_id} and is {facts.topic_id}), so the dataset's offsets mean nothing in it. "
                "Write to a new output.path"
            )
        if self._fence_seq is not None and newest.group != self._group:
            self._losses.add(newest.seq)
        if len(self._losses) >= MAX_LOSSES_TO_ANOTHER_GROUP:
            raise HeadraceError(
                f"{self._name}: group {newest.group!r} is also writing to {self._store.location}, and keeps "
                f"fencing out group {self._group!r}. Stop one, or give both the same group.id"
            )

    def _log_deleted(self, path: str) -> HeadraceError:
        return HeadraceError(
            f"{self._store.location}/{path} has been deleted, and going on could double records. "
            "Restore it, or delete the whole dataset and start again"
        )

    def _fenced(self) -> Conflict:
        return Conflict("another writer has added to the log")

    @property
    def _name(self) -> str:
        return f"{self._versions.version.topic}[{self._partition}]"
