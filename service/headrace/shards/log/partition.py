"""The files of one partition's log."""

from collections.abc import Callable, Iterable, Iterator

import msgspec

from headrace.errors import DamagedFile
from headrace.shards.log import paths
from headrace.shards.log.document import create_document, read_document
from headrace.shards.log.entry import Entry, File, Shard
from headrace.shards.log.summary import Summary, blocks, blocks_ending_at, inner_blocks, summarise
from headrace.shards.stores.store import Store


def logged_partitions(store: Store) -> list[int]:
    return sorted(int(name) for name in store.folders(paths.LOG) if name.isdecimal())


class PartitionLog:
    def __init__(self, store: Store, partition: int) -> None:
        self._store, self.partition = store, partition

    def has(self, seq: int) -> bool:
        return self._store.exists(paths.entry(self.partition, seq))

    def entry(self, seq: int) -> Entry:
        path = paths.entry(self.partition, seq)
        try:
            entry = read_document(self._store, path, Entry)
        except FileNotFoundError:
            raise DamagedFile(f"{self._store.location}/{path} is missing from the log") from None
        if (entry.partition, entry.seq) != (self.partition, seq):
            raise DamagedFile(f"{self._store.location}/{path} is a copy of another entry")
        return entry

    def newest(self, known_seq: int | None = None) -> Entry | None:
        """Look on from an entry that is known to exist, or else from the last summary's."""
        seq = self._recent_seq() if known_seq is None else known_seq
        if seq is None:
            return None
        # Numbers have no holes, so stride out to one that is absent, and then close in.
        stride = 1
        while self.has(seq + stride):
            seq, stride = seq + stride, stride * 2
        while stride := stride // 2:
            seq += stride if self.has(seq + stride) else 0
        return self.entry(seq)

    def is_published(self, entry: Entry) -> bool:
        """A file that is in neither place was published, and has expired since."""
        return all(
            self._store.exists(file.path) or not self._store.exists(file.staged) for file in entry.files
        )

    def append(self, entry: Entry) -> bool:
        """False if the number is taken, perhaps by this very entry."""
        scratch = paths.new_staged(self.partition, entry.seq)
        return create_document(self._store, paths.entry(self.partition, entry.seq), entry, scratch)

    def publish(self, entry: Entry, on_unstaged: Callable[[File], None] = lambda _: None) -> bool:
        """Anyone may, whoever wrote the entry. False if the log has gone on, and so has published it."""
        if self.has(entry.seq + 1):
            return False
        self._store.sync([paths.entry(self.partition, entry.seq)])
        staged = paths.staged_seqs(self._store.files(paths.staging_folder(self.partition)))
        for file in entry.files:
            # A listing can come back empty by mistake, and the next commit would then delete the file.
            if staged.pop(file.staged, None) is not None or self._store.exists(file.staged):
                self._store.move(file.staged, file.path)
            else:
                on_unstaged(file)
        self._store.sync(file.path for file in entry.files)
        for path, seq in staged.items():
            if seq <= entry.seq:  # No entry can name it any more. A later one may be a live writer's.
                self._store.delete(path)
        return True

    def parts(self, spans: Iterable[range]) -> Iterator[Entry | Summary]:
        """Cover blocks with as few files as there are summaries for."""
        for block in spans:
            if len(block) == 1:
                yield self.entry(block.start)
            elif summary := self.summary(block):
                yield summary
            else:
                yield from self.parts(inner_blocks(block))

    def entries_with_gaps(self, spans: Iterable[range]) -> Iterator[Entry]:
        for part in self.parts(spans):
            if part.gaps and isinstance(part, Summary):
                yield from self.entries_with_gaps(inner_blocks(range(part.first_seq, part.last_seq + 1)))
            elif part.gaps and isinstance(part, Entry):
                yield part

    def summary(self, block: range) -> Summary | None:
        """A summary may be missing. The entries say the same, only more slowly."""
        try:
            return read_document(self._store, paths.summary(self.partition, block), Summary)
        except FileNotFoundError:
            return None

    def summarise_through(self, seq: int) -> None:
        """Write the summaries that end at a published entry."""
        for block in blocks_ending_at(seq):
            path = paths.summary(self.partition, block)
            if not self._store.exists(path):
                summary = summarise(self.parts(inner_blocks(block)))
                create_document(self._store, path, summary, paths.new_staged(self.partition, seq))

    def statistics(self, shards: list[Shard], last_seq: int) -> Iterator[msgspec.Raw]:
        """Statistics that together describe just these shards."""
        for block in blocks(range(last_seq + 1)):
            yield from self._statistics_in(block, shards)

    def _statistics_in(self, block: range, shards: list[Shard]) -> Iterator[msgspec.Raw]:
        shards = [shard for shard in shards if shard.seq in block]
        wanted, splits = {shard.path for shard in shards}, {shard.split for shard in shards}
        if not shards:
            return
        if len(block) == 1:
            yield from (shard.statistics for shard in self.entry(block.start).shards if shard.path in wanted)
            return
        summary = self.summary(block)
        if summary and wanted == {shard.path for shard in summary.shards if shard.split in splits}:
            yield from (packed for split, packed in summary.statistics.items() if (split or None) in splits)
            return
        for inner in inner_blocks(block):
            yield from self._statistics_in(inner, shards)

    def listed_seqs(self) -> list[int]:
        return paths.json_numbers(self._store.files(paths.log_folder(self.partition)))

    def summarised_seqs(self) -> list[int]:
        """The entries at which a summary ends."""
        return paths.summary_last_seqs(self._store.files(paths.summaries_folder(self.partition)))

    def _recent_seq(self) -> int | None:
        """A log with no summary is short enough to list."""
        seqs = self.summarised_seqs() or self.listed_seqs()
        return seqs[-1] if seqs else None
