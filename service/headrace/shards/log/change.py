"""One change to a stored dataset: the files that it adds and retires, and what became of their contents."""

from typing import Annotated, Literal

import msgspec

from headrace.shards.log.document import CHANGES_FORMAT, Document
from headrace.shards.log.entry import DeadLetterFile, PublishedPath, Shard, StagedPath
from headrace.shards.log.summary import Summary

ChangeKind = Literal["compaction", "retention", "erasure", "replay"]


class AddedFile(msgspec.Struct, frozen=True, kw_only=True):
    """A file under data/, which holds one or more of the change's shards."""

    path: PublishedPath
    staged: StagedPath
    count: int
    size: int
    crc32: int


class Removed(msgspec.Struct, frozen=True, kw_only=True):
    """What all the changes of one kind have removed so far."""

    rows: dict[int, int] = {}
    """By partition."""
    dead_letters: int = 0
    last_change: int = 0
    """The last that removed rows."""
    latest_ms: int = 0
    """Under retention, no row that is gone has a later time."""


class Totals(msgspec.Struct, frozen=True, kw_only=True):
    erased: Removed = Removed()
    expired: Removed = Removed()
    replayed_rows: int = 0
    last_replay: int = 0
    """The last change that added rows."""
    retain_ms: int = 0
    """As it was when rows last expired. Compaction keeps apart the rows that will expire far apart."""

    @property
    def last_removal(self) -> int:
        return max(self.erased.last_change, self.expired.last_change)

    @property
    def last_removal_text(self) -> str:
        cause = "`headrace erase`" if self.last_removal == self.erased.last_change else "`retain`"
        return f"{cause} (change {self.last_removal})"

    def removed_rows(self, partition: int) -> int:
        return self.erased.rows.get(partition, 0) + self.expired.rows.get(partition, 0)


class Change(Document, frozen=True, kw_only=True):
    format: int = CHANGES_FORMAT
    dataset_id: str
    number: Annotated[int, msgspec.Meta(ge=1)]
    kind: ChangeKind
    written_at_ms: int
    added: tuple[AddedFile, ...] = ()
    retired: tuple[PublishedPath, ...] = ()
    shards: tuple[Shard, ...] = ()
    """Each takes the place of the shard with the same `path`. Those of a replay are new."""
    dead_letters: tuple[DeadLetterFile, ...] = ()
    """New files, each with what is left of a retired one."""
    dropped: tuple[PublishedPath, ...] = ()
    """The shards and dead-letter files that are no longer in the dataset."""
    totals: Totals
    """Of this change and all before it."""

    @property
    def new_files(self) -> tuple[AddedFile | DeadLetterFile, ...]:
        return (*self.added, *self.dead_letters)


class Finished(Document, frozen=True, kw_only=True):
    """Created once a change's files have all been moved."""

    format: int = CHANGES_FORMAT


class ChangesSummary(Document, frozen=True, kw_only=True):
    """What the dataset held after a change, so that readers need nothing that has been removed."""

    format: int = CHANGES_FORMAT
    number: int
    totals: Totals
    partitions: tuple[Summary, ...]
