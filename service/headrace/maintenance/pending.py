"""A change that is being put together, and the work that one change takes on."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeVar

from msgspec.structs import replace

from headrace.config.values import MIB
from headrace.errors import Conflict, Outage
from headrace.shards.log import paths
from headrace.shards.log.change import AddedFile, Change, ChangeKind, Removed, Totals
from headrace.shards.log.entry import DeadLetterFile, File, Piece, Shard
from headrace.shards.stores.store import Store
from headrace.shards.writer.files import StagedFile

_Task = TypeVar("_Task")

# A change that loses to another is made again, so each is a few seconds' work.
_BYTES_PER_CHANGE, _FILES_PER_CHANGE = 128 * MIB, 4096


class PendingChange:
    def __init__(self, store: Store, kind: ChangeKind, number: int, totals: Totals) -> None:
        """`totals` are those of the change before."""
        self._store, self.kind, self.number, self.totals = store, kind, number, totals
        self._staged: list[StagedFile] = []
        self._added: list[AddedFile] = []
        self._shards: list[Shard] = []
        self._dead_letters: list[DeadLetterFile] = []
        self._retired: dict[str, None] = {}
        self._dropped: list[str] = []

    @property
    def is_empty(self) -> bool:
        return not self._retired

    @property
    def dead_letter_paths(self) -> list[str]:
        return [file.path for file in self._dead_letters]

    def new_file(self) -> StagedFile:
        return self.adopt(StagedFile(self._store, paths.FOR_CHANGES, self.number))

    def adopt(self, file: StagedFile) -> StagedFile:
        self._staged.append(file)
        return file

    def new_path(self, beside: str) -> str:
        return paths.added_beside(beside, self.number, len(self._added) + len(self._dead_letters))

    def add_shards(self, file: StagedFile, shards: Sequence[Shard], edges: Sequence[int] = ()) -> None:
        """`edges` are where each starts in the file, and where the last one ends."""
        facts, path = file.facts(), self.new_path(shards[0].stored_path)
        count = sum(shard.count for shard in shards)
        self._added.append(
            AddedFile(path=path, staged=file.path, count=count, size=file.size, crc32=facts["crc32"])
        )
        spans = list(pairwise(edges)) if len(shards) > 1 else [None]
        for shard, span, size in zip(shards, spans, _shares(file.size, edges or (0, 1)), strict=True):
            piece = Piece(
                file=path,
                file_size=file.size,
                span=span,
                rewrites=(shard.piece.rewrites if shard.piece else 0) + (self.kind == "compaction"),
                described_in=self.number if shard.has_statistics else shard.described_in,
            )
            self._shards.append(
                replace(shard, staged=file.path, size=size, crc32=facts["crc32"], piece=piece)
            )

    def add_replayed(self, file: StagedFile, shard: Shard) -> None:
        path = self.new_path(shard.path)
        self.add_shards(file, [replace(shard, path=path, partition=paths.REPLAYED)])
        rows = self.totals.replayed_rows + shard.count
        self.totals = replace(self.totals, replayed_rows=rows, last_replay=self.number)

    def add_dead_letters(self, file: StagedFile, old: DeadLetterFile, reasons: Counter[str]) -> None:
        facts: dict[str, Any] = file.facts() | {"partition": old.partition, "seq": old.seq}
        new = DeadLetterFile(
            **facts, path=self.new_path(old.path), count=reasons.total(), reasons=dict(reasons)
        )
        self._dead_letters.append(new)

    def retire(self, file: File) -> None:
        """The file that holds it. Whatever else that holds must be added again, or dropped."""
        self._retired[file.stored_path] = None

    def drop(self, file: File) -> None:
        self.retire(file)
        self._dropped.append(file.path)

    def count_removed(self, rows: Counter[int], dead_letters: int = 0, latest_ms: int = 0) -> None:
        """`rows` is by partition."""
        name = "erased" if self.kind == "erasure" else "expired"
        before: Removed = getattr(self.totals, name)
        after = Removed(
            rows=dict(Counter(before.rows) + rows),
            dead_letters=before.dead_letters + dead_letters,
            last_change=self.number if rows.total() else before.last_change,
            latest_ms=max(before.latest_ms, latest_ms),
        )
        self.totals = replace(self.totals, **{name: after})

    def stage(self) -> None:
        try:
            self._store.stage(file.path for file in self._staged)
        except FileNotFoundError:
            raise Conflict("another change came first") from None

    def discard(self) -> None:
        with suppress(Outage):  # The next change deletes them in the end.
            for file in self._staged:
                file.delete()
            for file in self._staged:
                self._store.delete(file.path)

    def describe(self, dataset_id: str, now_ms: int) -> Change:
        return Change(
            dataset_id=dataset_id,
            number=self.number,
            kind=self.kind,
            written_at_ms=now_ms,
            added=tuple(self._added),
            retired=tuple(self._retired),
            shards=tuple(self._shards),
            dead_letters=tuple(self._dead_letters),
            dropped=tuple(self._dropped),
            totals=self.totals,
        )


def _shares(size: int, edges: Sequence[int]) -> list[int]:
    """Each piece's share of a file's bytes. They add up exactly."""
    ends = [size * (edge - edges[0]) // (edges[-1] - edges[0]) for edge in edges]
    return list(map(int.__sub__, ends[1:], ends))


def by_file(shards: Iterable[Shard]) -> list[list[Shard]]:
    """The shards of each file, in their order."""
    files: dict[str, list[Shard]] = {}
    for shard in shards:
        files.setdefault(shard.stored_path, []).append(shard)
    return list(files.values())


def in_changes(
    tasks: Iterable[_Task],
    files_of: Callable[[_Task], Sequence[File]],
    is_copied: Callable[[File], bool] = lambda _: True,
) -> Iterator[list[_Task]]:
    """Divide tasks between changes."""
    some, size_bytes, count = list[_Task](), 0, 0
    for task in tasks:
        some.append(task)
        size_bytes += sum(each.size for each in files_of(task) if is_copied(each))
        count += len(files_of(task))
        if size_bytes >= _BYTES_PER_CHANGE or count >= _FILES_PER_CHANGE:
            yield some
            some, size_bytes, count = [], 0, 0
    if some:
        yield some
