"""Reads a dataset as its log describes it: committed, published files and nothing else."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, BinaryIO, Self

import msgspec

from headrace.errors import ConfigError, DamagedFile, HeadraceError, NoDataset
from headrace.features.defaults import FeatureHistory, Upgrade
from headrace.features.feature import FeatureSet, ReaderSchema
from headrace.features.row_time import MS_PER_SECOND
from headrace.features.statistics.summary import Statistics
from headrace.shards.files import DatasetFiles, F, check_count
from headrace.shards.log import paths
from headrace.shards.log.change import Change, ChangesSummary
from headrace.shards.log.changes import ChangeLog, Changes
from headrace.shards.log.dead_letter import DeadLetter
from headrace.shards.log.entry import DeadLetterFile, Entry, File, Shard, merge_statistics, unpack_statistics
from headrace.shards.log.partition import PartitionLog, logged_partitions
from headrace.shards.log.summary import Summary, blocks, outline
from headrace.shards.log.versions import History
from headrace.shards.stores.location import Location, open_store
from headrace.shards.stores.store import Store
from headrace.text import did_you_mean, printable

TimeRange = tuple[datetime | None, datetime | None]

_PARTITIONS_AT_ONCE = 8
_FOLDERS_TO_SUGGEST = 20


@dataclass(frozen=True)
class LogPosition:
    """How far a dataset had got. It names the same shards for ever, less what is removed from them."""

    dataset_id: str
    features_version: int
    seqs: dict[int, Annotated[int, msgspec.Meta(ge=0)]]
    """The last entry of each partition."""

    def to_json(self) -> dict[str, Any]:
        seqs = {str(partition): seq for partition, seq in self.seqs.items()}
        return {"dataset_id": self.dataset_id, "features_version": self.features_version, "seqs": seqs}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        try:
            return msgspec.convert(stored, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise ConfigError(f"not a position in a dataset: {printable(str(error))}") from None


class Dataset:
    """A fixed view, of now or of an earlier position. Writers and changes may go on beside it.

    Whatever the position, it shows every change up to the number `change`, but for later replays.
    """

    def __init__(
        self,
        location: Location | Store,
        options: Mapping[str, str] | None = None,
        at: LogPosition | None = None,
    ) -> None:
        self._store = open_store(location, options) if isinstance(location, str | os.PathLike) else location
        self.location = self._store.location
        self._history: History | None = None
        self._open(at)

    def later(self) -> Self:
        """A view of now. Unless there has been a change, it reads only the entries that this one lacks."""
        later = copy.copy(self)
        vars(later).pop("_feature_history", None)
        if self._store.exists(paths.change(self.change + 1)):
            later._open(None)
        else:
            seqs = self._published_seqs(self.position.seqs)
            numbers = paths.json_numbers(self._store.files(paths.FEATURES))
            if seqs == self.position.seqs and numbers[-1:] == [self.position.features_version]:
                return self
            later._view(seqs, None, self.partitions, Changes(self.change, self.totals))
        seqs = later.position.seqs
        if later.id != self.id or any(seqs.get(each, -1) < seq for each, seq in self.position.seqs.items()):
            raise HeadraceError(f"{self.location} was deleted or rolled back while it was being read")
        return later

    def _open(self, at: LogPosition | None) -> None:
        """The changes come before the entries, so that the view has every shard that they name."""
        log = ChangeLog(self._store)
        summary = self._changes_summary(log)
        changes = Changes(summary.number, summary.totals) if summary else Changes()
        known = {each.partition: each for each in summary.partitions} if summary else {}
        changes = changes.followed_by(self._changes_after(log, changes.number))
        self.change, self.totals = changes.number, changes.totals
        seqs = at.seqs if at else self._published_seqs({key: each.last_seq for key, each in known.items()})
        self._view(seqs, at, known, changes)

    def _changes_summary(self, log: ChangeLog) -> ChangesSummary | None:
        return log.summary()

    def _changes_after(self, log: ChangeLog, number: int) -> Iterator[Change]:
        return log.after(number)

    def _view(
        self, seqs: dict[int, int], at: LogPosition | None, known: dict[int, Summary], changes: Changes
    ) -> None:
        """`known` shows the changes that came before these."""
        # After the log, so that it has every entry's version.
        self._history = read_history(self._store, self._history)
        versions = self._history.versions
        self.id = versions[0].dataset_id
        if at is not None:
            self._refuse_foreign(at)
            versions = [each for each in versions if each.number <= at.features_version] or versions
        newest = versions[-1]
        self.versions = {each.number: each for each in versions}
        self.topic, self.compression, self.folders = newest.topic, newest.compression, newest.folders
        self.format = newest.shard_format
        self.splits = newest.splits_config
        self.position = LogPosition(self.id, newest.number, dict(sorted(seqs.items())))
        self.files = DatasetFiles(self._store, self.change, self.totals)
        if self.totals.last_replay:
            known = known | {paths.REPLAYED: changes.replayed_log(known.get(paths.REPLAYED))}
        with ThreadPoolExecutor(_PARTITIONS_AT_ONCE) as pool:
            outlines = pool.map(self._outline, self.position.seqs, map(known.get, self.position.seqs))
            self.partitions = {each.partition: changes.applied_to(each) for each in outlines}

    @property
    def logged_partitions(self) -> list[int]:
        """All but the one that lists a topic's replayed rows, which has no log of its own."""
        return [each for each in self.partitions if not self._is_replayed(each)]

    @property
    def schema(self) -> ReaderSchema:
        reader = self.versions[self.position.features_version].reader
        if reader is None:
            raise HeadraceError(
                f"{self.location} has no features yet: it awaits the topic's first good message"
            )
        return reader

    @property
    def features(self) -> FeatureSet:
        return self.schema.features

    def features_at(self, version: int) -> FeatureSet:
        reader = self.versions[version].reader
        return reader.features if reader else FeatureSet(())

    def upgrade(self, version: int, wanted: FeatureSet) -> Upgrade:
        """How the shards of a version give some of the newest features."""
        if version not in self.versions:
            raise DamagedFile(f"{self.location}/{paths.features_file(version)} is missing")
        return Upgrade(self.features_at(version), wanted, self._feature_history)

    def shards(
        self, split: str | None = None, between: TimeRange | None = None, since: LogPosition | None = None
    ) -> list[Shard]:
        """In the log's order, expired ones included. `between` takes each shard that it overlaps."""
        shards = [shard for summary in self.partitions.values() for shard in summary.shards]
        if split is not None:
            self._refuse_unknown_split(split)
            shards = [shard for shard in shards if shard.split == split]
        if between is not None:
            shards = _overlapping(shards, between)
        if since is not None:
            self._refuse_foreign(since)
            shards = [shard for shard in shards if shard.seq > since.seqs.get(shard.partition, -1)]
        return sorted(shards, key=lambda shard: (shard.partition, shard.seq, shard.path))

    def last_entries(self) -> list[Entry]:
        """One for each partition that has a log."""
        partitions = self.logged_partitions
        with ThreadPoolExecutor(_PARTITIONS_AT_ONCE) as pool:
            return list(pool.map(self.entry, partitions, map(self.position.seqs.get, partitions)))

    def entry(self, partition: int, seq: int) -> Entry:
        """As it was written, whatever has changed since."""
        return PartitionLog(self._store, partition).entry(seq)

    def committed_at_ms(self, file: File) -> int:
        if self._is_replayed(file.partition):
            return ChangeLog(self._store).change(file.seq).written_at_ms
        return self.entry(file.partition, file.seq).written_at_ms

    def entries_with_gaps(self, partition: int) -> Iterator[Entry]:
        seqs = range(self.position.seqs[partition] + 1)
        return PartitionLog(self._store, partition).entries_with_gaps(blocks(seqs))

    def has(self, file: File) -> bool:
        """False if it has expired."""
        return self.files.has(file)

    def dead_letter_files(self) -> list[DeadLetterFile]:
        return [file for summary in self.partitions.values() for file in summary.dead_letters]

    def kept(self, files: Iterable[F]) -> list[F]:
        """Those that the user has not expired."""
        return self.files.kept(files)

    def statistics(self, shards: Iterable[Shard]) -> Statistics:
        """Of just these shards, each with the features that it stores. None of them is opened."""
        by_partition, changed = defaultdict[int, list[Shard]](list), list[Shard]()
        for shard in shards:
            (changed if shard.described_in else by_partition[shard.partition]).append(shard)
        changed.sort(key=lambda shard: shard.described_in or 0)

        def merge(partition: int) -> Statistics:
            log = PartitionLog(self._store, partition)
            return merge_statistics(log.statistics(by_partition[partition], self.position.seqs[partition]))

        with ThreadPoolExecutor(_PARTITIONS_AT_ONCE) as pool:
            parts = list(pool.map(merge, by_partition))
        return Statistics.merge([*parts, merge_statistics(self.in_full(each).statistics for each in changed)])

    def statistics_of_each(self, shards: Iterable[Shard]) -> Iterator[Statistics]:
        """In the same order. It reads an entry for each, where `statistics` reads summaries."""
        with ThreadPoolExecutor(_PARTITIONS_AT_ONCE) as pool:
            yield from (unpack_statistics(each.statistics) for each in pool.map(self.in_full, shards))

    def in_full(self, shard: Shard) -> Shard:
        """As it was last described, with what summaries leave out."""
        if shard.described_in:
            return ChangeLog(self._store).shards_in_full(shard.described_in)[shard.path]
        return next(each for each in self.entry(shard.partition, shard.seq).shards if each.path == shard.path)

    def local_path(self, file: File) -> str | None:
        path = self._store.local_path(file.stored_path)
        return None if path is None else str(path)

    def open(self, file: File) -> BinaryIO:
        """The file that holds it, which may hold other shards too. Raises FileNotFoundError."""
        return self.files.open(file)

    def dead_letters(self, file: DeadLetterFile) -> Iterator[DeadLetter]:
        """Raises FileNotFoundError if it has expired."""
        number = 0
        with self.open(file) as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield msgspec.json.decode(line, type=DeadLetter)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    raise DamagedFile(f"{self.location}/{file.path} is damaged at line {number}") from None
        check_count(self.files.place(file), number, file, is_end=True)

    @cached_property
    def _feature_history(self) -> FeatureHistory:
        return FeatureHistory(map(self.features_at, self.versions))

    def _is_replayed(self, partition: int) -> bool:
        return partition == paths.REPLAYED and self.totals.last_replay > 0

    def _published_seqs(self, known: dict[int, int]) -> dict[int, int]:
        def published_seq(partition: int) -> int:
            log = PartitionLog(self._store, partition)
            if partition in known and not log.has(known[partition] + 1):
                return known[partition]
            newest = log.newest(known.get(partition))
            return -1 if newest is None else newest.seq - (not self._is_published(log, newest))

        partitions = logged_partitions(self._store)
        with ThreadPoolExecutor(_PARTITIONS_AT_ONCE) as pool:
            seqs = dict(zip(partitions, pool.map(published_seq, partitions), strict=True))
        replayed = {paths.REPLAYED: self.totals.last_replay} if self.totals.last_replay else {}
        return {partition: seq for partition, seq in seqs.items() if seq >= 0} | replayed

    def _is_published(self, log: PartitionLog, newest: Entry) -> bool:
        return log.is_published(newest)

    def _outline(self, partition: int, known: Summary | None) -> Summary:
        seqs = range(known.last_seq + 1 if known else 0, self.position.seqs[partition] + 1)
        if known and not seqs:
            return known.through(self.position.seqs[partition])
        parts = PartitionLog(self._store, partition).parts(blocks(seqs))
        return Summary.join([*filter(None, [known]), *map(outline, parts)])

    def _refuse_foreign(self, position: LogPosition) -> None:
        if position.dataset_id != self.id:
            raise ConfigError(f"the snapshot is of another dataset, not of the one now at {self.location}")

    def _refuse_unknown_split(self, split: str) -> None:
        if self.splits is None:
            raise ConfigError(f"{self.location} was written without `splits`, so it has no split {split!r}")
        if split not in (names := self.splits.fractions):
            hint = did_you_mean(str(split), names) or f"; it has {', '.join(names)}"
            raise ConfigError(f"{self.location} has no split {split!r}{hint}")


def read_history(store: Store, earlier: History | None = None) -> History:
    """Refuse a place that holds no dataset. The usual slip is to name the folder above it."""
    history = History.read(store, earlier)
    if history.newest is None:
        inside = store.folders("")[:_FOLDERS_TO_SUGGEST]
        topics = [name for name in inside if store.files(f"{name}/{paths.FEATURES}")]
        hint = "; try " + " or ".join(f"{store.location}/{name}" for name in topics) if topics else ""
        raise NoDataset(printable(f"there is no dataset at {store.location}{hint}"))
    return history


def _overlapping(shards: list[Shard], between: TimeRange) -> list[Shard]:
    start_ms, end_ms = _milliseconds(between[0], float("-inf")), _milliseconds(between[1], float("inf"))
    return [
        shard
        for shard in shards
        if shard.min_timestamp_ms is not None and shard.max_timestamp_ms is not None
        if start_ms <= shard.max_timestamp_ms and shard.min_timestamp_ms < end_ms
    ]


def _milliseconds(moment: datetime | None, default: float) -> float:
    if moment is None:
        return default
    return round((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * MS_PER_SECOND)
