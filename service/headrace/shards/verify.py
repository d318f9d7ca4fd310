"""Checks a dataset against its log. It only reads, and writers and changes may go on beside it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePosixPath
from typing import BinaryIO

from isal import isal_zlib

from headrace.errors import DamagedFile
from headrace.shards.dataset import read_history
from headrace.shards.log import paths
from headrace.shards.log.change import AddedFile, Totals
from headrace.shards.log.entry import (
    DeadLetterFile,
    Entry,
    File,
    Shard,
    lost_offsets,
    unpack_statistics,
    unpack_times,
)
from headrace.shards.log.partition import PartitionLog, logged_partitions
from headrace.shards.log.summary import Summary, blocks_ending_at, outline
from headrace.shards.stores.store import Store
from headrace.shards.tfrecord.compression import PIECE_BYTES
from headrace.shards.tfrecord.scan import scan
from headrace.shards.verify_changes import ChangesCheck

_AnyFile = File | AddedFile


@dataclass
class VerifyResult:
    partitions: int = 0
    entries: int = 0
    shards: int = 0
    records: int = 0
    dead_letters: int = 0
    size_bytes: int = 0
    expired: int = 0
    unpublished: int = 0
    """Files of a newest entry that a writer has yet to move into place."""
    lost_offsets: int = 0
    """Recorded gaps: Kafka deleted them before they were read."""
    rewinds: list[Entry] = field(default_factory=list)
    """Entries with which reading went on past a truncation of Kafka's log."""
    changes: int = 0
    retired: int = 0
    """Files that changes have merged, rewritten or removed."""
    totals: Totals = field(default_factory=Totals)
    is_change_unfinished: bool = False
    """The newest change has yet to move all its files."""
    problems: list[str] = field(default_factory=list)


def verify(store: Store, progress: Callable[[VerifyResult], None] = lambda _: None) -> VerifyResult:
    """Check every log entry and every file. `progress` gets the result so far after each entry."""
    return _Verifier(store, progress).run()


class _Verifier:
    def __init__(self, store: Store, progress: Callable[[VerifyResult], None]) -> None:
        self._store, self._progress = store, progress
        self._result = VerifyResult()
        self._problem = self._result.problems.append
        # A file is visible only after its entry, and an entry only after its features. So read in that order.
        self._strays = {*store.files(paths.DATA), *store.files(paths.DEAD_LETTERS)}
        self._listed = frozenset(self._strays)
        logs = [PartitionLog(store, partition) for partition in logged_partitions(store)]
        self._seqs = {log: sorted({*log.summarised_seqs(), *log.listed_seqs()}) for log in logs}
        self._history = read_history(store)
        self._dataset = self._history.versions[-1]
        self._value_names: dict[int, set[str]] = {}
        self._changes = ChangesCheck(store, self._dataset, self._shard_problem, self._problem)
        self._sound: list[_AnyFile] = []

    def run(self) -> VerifyResult:
        self._check_versions()
        self._changes.refresh()
        for log, seqs in self._seqs.items():
            if seqs:
                self._result.partitions += 1
                self._check_partition(log, seqs)
        self._check_added_files()
        self._check_changes()
        for path in sorted(self._strays - self._changes.added.keys() - self._changes.retired.keys()):
            if not (_is_ignored_dotfile(path) or paths.is_from_change(path)):
                self._problem(f"{path} is a stray: no entry names it")
            elif paths.is_from_change(path) and not self._changes.is_broken:
                self._problem(f"{path} is from a change that is not in {paths.CHANGES}/. Restore that folder")
        if self._history.is_new and self._result.shards:
            self._problem(f"{paths.BEGUN} is missing, so a writer with other settings would not be refused")
        return self._result

    def _check_added_files(self) -> None:
        """A change that comes meanwhile may put what has been checked into a new file."""
        checked, changes = set[str](), self._changes
        changes.refresh()
        while unchecked := [file for file in changes.added.values() if file.path not in checked]:
            for file in unchecked:
                checked.add(file.path)
                if not any(self._check_contents(file, path) for path in (file.path, file.staged, file.path)):
                    changes.refresh()
                    if file.path in changes.added:
                        self._problem(f"{file.path} is missing, and no change has retired it")
                self._progress(self._result)
            changes.refresh()

    def _check_changes(self) -> None:
        result, retired, last = self._result, self._changes.retired, self._changes.changes
        result.changes, result.retired, result.totals = last.number, len(retired), last.totals
        result.is_change_unfinished = not self._changes.finish()
        for file in (each for each in self._sound if each.path in retired):
            self._add_to_totals(file, -1)
        for path in sorted(self._listed & retired.keys()):
            is_moving = result.is_change_unfinished and retired[path] == last.number
            if not is_moving and self._store.exists(path):
                self._problem(f"{path} was retired by change {retired[path]}, and is back. Delete it")

    def _check_versions(self) -> None:
        for version in self._history.versions:
            try:
                features = version.reader.features if version.reader else ()
            except DamagedFile as error:
                self._problem(str(error))
            else:
                self._value_names[version.number] = {each.name for each in features if not each.is_mask}

    def _existing_seqs(self, log: PartitionLog, listed: list[int]) -> Iterator[int]:
        """Yield the sequence number of each entry, and report the missing ones.

        A listing may miss an entry that is being created, so the store is asked again for each gap.
        """
        for before, seq in pairwise([-1, *listed]):
            while before + 1 < seq and log.has(before + 1):
                yield (before := before + 1)
            if before + 1 < seq:
                later = f", and so are the next {seq - before - 2:,}" if before + 2 < seq else ""
                self._problem(f"{paths.entry(log.partition, before + 1)} is missing from the log{later}")
            yield seq

    def _check_partition(self, log: PartitionLog, listed: list[int]) -> None:
        previous = None
        outlines: dict[int, Summary] = {}
        last_kept: dict[PurePosixPath, str] = {}
        for seq in self._existing_seqs(log, listed):
            try:
                entry = log.entry(seq)
            except DamagedFile as error:
                self._problem(str(error).removeprefix(f"{self._store.location}/"))
                continue
            for problem in self._entry_problems(entry, previous):
                self._problem(f"{paths.entry(log.partition, seq)} {problem}")
            for file in entry.files:
                self._check_file(file, seq == listed[-1], last_kept)
            outlines[seq], previous = outline(entry), entry
            self._check_summaries(log, seq, outlines)
            self._result.entries += 1
            self._result.lost_offsets += lost_offsets(entry.gaps)
            if entry.rewound_from is not None:
                self._result.rewinds.append(entry)
            self._progress(self._result)

    def _entry_problems(self, entry: Entry, previous: Entry | None) -> Iterator[str]:
        if entry.dataset_id != self._dataset.dataset_id:
            yield "belongs to another dataset"
        if entry.next_offset < entry.first_offset:
            yield f"runs backwards, from offset {entry.first_offset} to {entry.next_offset}"
        if entry.shards and all(each.number != entry.features_version for each in self._history.versions):
            yield f"names features version {entry.features_version}, which the dataset does not have"
        yield from dict.fromkeys(filter(None, map(self._shard_problem, entry.shards)))
        if previous is None or previous.seq != entry.seq - 1:
            return
        start_moved = None not in (previous.start_version, entry.start_version)
        start = entry.first_offset if entry.rewound_from is None else entry.rewound_from
        if start != previous.next_offset and not start_moved and previous.next_offset >= 0:
            yield f"starts at offset {start}, and the one before ends at {previous.next_offset}"
        if previous.topic_id and entry.topic_id != previous.topic_id:
            yield "has another topic id than the one before"

    def _shard_problem(self, shard: Shard) -> str | None:
        return self._statistics_problem(shard) or self._times_problem(shard)

    def _times_problem(self, shard: Shard) -> str | None:
        with suppress(DamagedFile):
            if len(unpack_times(shard.fallback_times)) == shard.fallback_rows:
                return None
        return "has damaged times"

    def _statistics_problem(self, shard: Shard) -> str | None:
        try:
            statistics = unpack_statistics(shard.statistics)
        except DamagedFile:
            statistics = None
        if statistics is None or statistics.rows != shard.count:
            return "has damaged statistics"
        # They were gathered from the shard's rows, so they tell which features it holds.
        names = self._value_names.get(shard.features_version)
        if names is not None and names != statistics.features.keys():
            return f"names features version {shard.features_version} for a shard that holds other features"
        return None

    def _check_file(self, file: File, is_newest: bool, last_kept: dict[PurePosixPath, str]) -> None:
        folder = PurePosixPath(file.path).parent
        self._strays.discard(file.path)
        if self._has_changed(file, last_kept):
            return
        # Two tries, with staging between them: a file that is moving could be missed in both places.
        found = self._check_contents(file, file.path)
        is_staged = not found and self._store.exists(file.staged)
        if found or self._check_contents(file, file.path):
            last_kept[folder] = file.path
            return
        self._changes.refresh()
        if self._has_changed(file, last_kept):
            return
        if is_staged and is_newest:
            self._result.unpublished += 1
        elif is_staged:
            self._problem(f"{file.path} was never published; it is still at {file.staged}")
        # The older shard is looked for again, since an expiry may be running just now.
        elif isinstance(file, Shard) and folder in last_kept and self._store.exists(last_kept[folder]):
            self._problem(f"{file.path} is missing, though older shards of its partition remain beside it")
        else:
            self._result.expired += 1

    def _has_changed(self, file: File, last_kept: dict[PurePosixPath, str]) -> bool:
        changes = self._changes.changes
        if file.path in changes.shards and file.path not in changes.dropped:
            last_kept[PurePosixPath(file.path).parent] = changes.shards[file.path].stored_path
        return file.path in changes.shards or file.path in changes.dropped

    def _check_contents(self, file: _AnyFile, path: str) -> bool:
        """Compare a file with what the log says of it. Return False if it is not at this path."""
        try:
            with self._store.open(path) as opened:
                stream = _ChecksummedStream(opened)
                count = self._count_records(file, stream)
        except FileNotFoundError:
            return False
        except DamagedFile as error:
            self._problem(str(error))
            return True
        except OSError as error:
            self._problem(f"{file.path} cannot be read: {error.strerror}")
            return True
        damaged = f"{file.path} is damaged"
        if stream.size != file.size:
            self._problem(f"{damaged}: it has {stream.size:,} bytes, and the log says {file.size:,}")
        elif count != file.count:
            self._problem(f"{damaged}: it has {count:,} records, and the log says {file.count:,}")
        elif stream.crc32 != file.crc32:
            self._problem(f"{damaged}: its checksum is not the log's")
        else:
            self._sound.append(file.outline() if isinstance(file, Shard) else file)
            self._add_to_totals(file, 1)
        return True

    def _count_records(self, file: _AnyFile, stream: "_ChecksummedStream") -> int:
        pieces = iter(lambda: stream.read(PIECE_BYTES), b"")
        if isinstance(file, DeadLetterFile):
            return sum(piece.count(b"\n") for piece in pieces)
        if self._dataset.shard_format == "tfrecord":
            return sum(map(len, scan(stream, file.path, self._dataset.compression)))
        from headrace.shards.parquet.reader import count_rows  # pyarrow is loaded only where it is used.

        deque(pieces, maxlen=0)  # For the checksum, since Parquet is not read from start to end.
        return count_rows(stream.file, file.path)

    def _add_to_totals(self, file: _AnyFile, sign: int) -> None:
        self._result.size_bytes += sign * file.size
        if isinstance(file, DeadLetterFile):
            self._result.dead_letters += sign * file.count
        else:
            self._result.shards += sign
            self._result.records += sign * file.count

    def _check_summaries(self, log: PartitionLog, seq: int, outlines: dict[int, Summary]) -> None:
        """Check that each summary matches its entries, because readers use it in their place."""
        for block in blocks_ending_at(seq):
            if any(each not in outlines for each in block):
                continue
            try:
                summary = log.summary(block)
                is_valid = summary is None or outline(summary) == Summary.join([outlines[n] for n in block])
            except DamagedFile:
                is_valid = False
            if not is_valid:
                path = paths.summary(log.partition, block)
                self._problem(f"{path} does not match its entries. Delete it: readers can do without")


class _ChecksummedStream:
    """Keeps the size and CRC-32 of all that is read through it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = self.crc32 = 0

    def read(self, size: int, /) -> bytes:
        data = self.file.read(size)
        self.size += len(data)
        self.crc32 = isal_zlib.crc32(data, self.crc32)
        return data


def _is_ignored_dotfile(path: str) -> bool:
    """Ignore files such as .DS_Store, but not a hidden shard: some tools' globs match dotfiles."""
    name = PurePosixPath(path).name
    return name.startswith(".") and ".tfrecord" not in name and not name.endswith(".parquet")
