"""Removes for good the rows that hold any of some values, and the dead letters that mention them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from headrace.errors import ConfigError, Conflict, HeadraceError
from headrace.features.feature import DType, Feature
from headrace.features.select import is_from_steps
from headrace.kernels.jit import Flags, Ints
from headrace.maintenance.commit import Changer
from headrace.maintenance.pending import PendingChange, by_file, in_changes
from headrace.maintenance.rewrite import ShardRewriter, rewrite_dead_letters
from headrace.maintenance.values import RowMatcher, Values, is_searchable
from headrace.shards.dataset import Dataset, read_history
from headrace.shards.log import paths
from headrace.shards.log.dead_letter import in_batches
from headrace.shards.log.entry import DeadLetterFile, Shard
from headrace.shards.log.partition import PartitionLog, logged_partitions
from headrace.shards.log.versions import FeaturesFile, History
from headrace.shards.reader import DatasetReader
from headrace.shards.stores.location import open_store
from headrace.text import did_you_mean


@dataclass
class Erased:
    rows: int = 0
    shards: int = 0
    dead_letters: int = 0
    values: int = 0
    values_found: int = 0
    unsearched_letters: int = 0
    """Those that are left, and might hold a value."""
    unsearched_cause: str = ""
    rows_without_feature: int = 0
    """Those of shards from before the feature was added, or after it was excluded."""
    problems: list[str] = field(default_factory=list)


class _FileRows(NamedTuple):
    """The shards of one file, and by path the rows to erase from some."""

    shards: list[Shard]
    rows: dict[str, Ints]


class Erasure:
    """Of one dataset. Making it checks the feature and the values, and changes nothing."""

    def __init__(self, changer: Changer, name: str, values: Values, all_dead_letters: bool) -> None:
        self._changer, self._store, self._name = changer, changer.store, name
        self._values, self._takes_unsearchable = values, all_dead_letters
        self.location, versions = self._store.location, read_history(self._store).versions
        self.version, feature = versions[-1], _feature_named(versions, name, self.location)
        self._matcher, self._is_added = RowMatcher(values, feature), is_from_steps(feature)
        self._result = Erased()
        self._done: set[str] = set()
        self._unsearched: dict[str, int] = {}
        self._last_seqs: dict[int, int] | None = None

    def run(self) -> Erased:
        """A join's inputs come first, or it might join one of their rows afterwards."""
        if self.version.is_join:
            self._fence_join()
        self._changer.run(self._erase_all)
        self._delete_leftovers()
        self._changer.tidy()
        return self._finished()

    def dry_run(self) -> Erased:
        """It only reads."""
        while True:
            view, self._result = Dataset(self._store), Erased()
            self._changer.follow(view)
            self._done.clear()
            with suppress(Conflict):
                wanted = self._to_search(view)
                letters = self._find_letters(view, wanted)
                self._result.dead_letters = sum(int((~kept).sum()) for _, kept in letters)
                for file in self._find_rows(view, wanted):
                    self._count(file)
                return self._finished()

    def _erase_all(self, view: Dataset) -> None:
        """Until a view has nothing new, since a replay beside it turns dead letters into rows."""
        self._last_seqs = self._last_seqs or {
            each: view.position.seqs[each] for each in view.logged_partitions
        }
        while wanted := self._to_search(view):
            for letters in in_changes(self._find_letters(view, wanted), lambda found: [found[0]]):
                self._erase_letters(view, letters)
            for files in in_changes(self._find_rows(view, wanted), lambda file: file.shards):
                rewriter = ShardRewriter(self._changer, view, sum(len(file.shards) for file in files))
                with self._changer.change("erasure") as pending:
                    for file in files:
                        _erase_rows(pending, rewriter, file)
                for file in files:
                    self._count(file)
            view = self._changer.view()
        left = (each.path for each in view.dead_letter_files())
        self._unsearched = {path: self._unsearched.get(path, 0) for path in left}

    def _to_search(self, view: Dataset) -> set[str]:
        """By path. What writers commit meanwhile is left, or it would never end."""
        last_seqs = self._last_seqs if self._last_seqs is not None else view.position.seqs
        logged = set(view.logged_partitions)
        files = (
            each
            for each in (*view.dead_letter_files(), *view.shards())
            if each.path not in self._done and each.stored_path not in self._changer.problems
            if each.partition not in logged or each.seq <= last_seqs.get(each.partition, -1)
        )
        return {each.path for each in view.kept(files)}

    def _find_rows(self, view: Dataset, wanted: set[str]) -> Iterator[_FileRows]:
        all_shards, readers, searched = view.shards(), dict[int, DatasetReader](), 0
        total = sum(each.path in wanted for each in all_shards)
        for shards in by_file(all_shards):
            found = {}
            for shard in (each for each in shards if each.path in wanted):
                if len(rows := self._rows_of(view, readers, shard)):
                    found[shard.path] = rows
                else:
                    self._done.add(shard.path)
                self._changer.progress("Searching shards", searched := searched + 1, total)
            if found:
                yield _FileRows(shards, found)

    def _rows_of(self, view: Dataset, readers: dict[int, DatasetReader], shard: Shard) -> Ints:
        """A shard that lacks the feature only reads as having its default."""
        version, found, done = shard.features_version, [np.empty(0, np.int64)], 0
        if self._name not in view.features_at(version):
            self._result.rows_without_feature += shard.count
            return found[0]
        if version not in readers:
            readers.clear()
            readers[version] = DatasetReader(view, [self._name], version)
        with self._changer.reading(shard):
            for batch in readers[version].read(shard):
                found.append(done + self._matcher.rows(batch, batch.features[self._name]))
                done += len(batch)
        return np.concatenate(found)

    def _count(self, file: _FileRows) -> None:
        self._result.rows += sum(map(len, file.rows.values()))
        self._result.shards += 1
        self._done.update(file.rows)

    def _find_letters(self, view: Dataset, wanted: set[str]) -> Iterator[tuple[DeadLetterFile, Flags]]:
        """Each file that loses any, and which of them it keeps."""
        files = [each for each in view.dead_letter_files() if each.path in wanted]
        for done, file in enumerate(files, 1):
            with self._changer.reading(file):
                is_match, is_unsearched = self._search_letters(view, file)
            is_gone = is_match | (is_unsearched & self._takes_unsearchable)
            self._unsearched[file.path] = int((is_unsearched & ~is_gone).sum())
            self._changer.progress("Searching dead letters", done, len(files))
            if is_gone.any():
                yield file, ~is_gone
            else:
                self._done.add(file.path)

    def _search_letters(self, view: Dataset, file: DeadLetterFile) -> tuple[Flags, Flags]:
        """Whether each holds a value, and whether it might without showing it."""
        if not self._matcher.is_text:  # Each format writes a number in its own way, in a byte or two.
            return np.zeros(file.count, np.bool_), np.ones(file.count, np.bool_)
        matches, unsearched = [np.empty(0, np.bool_)], list[bool]()
        for letters in in_batches(view.dead_letters(file)):
            matches.append(self._values.search.matching(letters))
            unsearched += (self._is_added or not is_searchable(each) for each in letters)
        return np.concatenate(matches), np.array(unsearched, np.bool_)

    def _erase_letters(self, view: Dataset, found: list[tuple[DeadLetterFile, Flags]]) -> None:
        with self._changer.change("erasure") as pending:
            for file, kept in found:
                with self._changer.reading(file):
                    letters = compress(view.dead_letters(file), kept) if kept.any() else ()
                    rewrite_dead_letters(pending, file, letters)
            pending.count_removed(Counter(), count := sum(int((~kept).sum()) for _, kept in found))
        self._result.dead_letters += count

    def _fence_join(self) -> None:
        """A step that read its rows before they were erased must commit before our view, or not at all."""
        for partition in logged_partitions(self._store):
            log = PartitionLog(self._store, partition)
            if (newest := log.newest()) and log.publish(newest):
                log.summarise_through(newest.seq)
                fence = replace(newest, seq=newest.seq + 1, first_offset=newest.next_offset, skipped={})
                fence = replace(fence, shards=(), dead_letters=None, written_at_ms=self._changer.now_ms())
                # If the number is taken, that step is in, and the next one will see the erasure.
                log.append(fence)

    def _delete_leftovers(self) -> None:
        """Every other copy: retired files, staged ones, and any that a slow move has put back."""
        listed = [*self._store.files(paths.DATA), *self._store.files(paths.DEAD_LETTERS)]
        view = self._changer.view()
        live = {each.stored_path for each in (*view.shards(), *view.dead_letter_files())}
        last_seqs = view.position.seqs | {paths.FOR_CHANGES: view.change}

        def is_retired(path: str) -> bool:
            place = paths.committed_by(path)
            return path not in live and place is not None and place[1] <= last_seqs.get(place[0], -1)

        self._changer.delete([*filter(is_retired, listed), *self._store.files(paths.RETIRED)])
        self._changer.delete_staged(view.change)

    def _finished(self) -> Erased:
        result, matcher = self._result, self._matcher
        result.values, result.values_found = len(matcher.values), len(matcher.found)
        result.unsearched_letters = sum(self._unsearched.values())
        if not matcher.is_text:
            result.unsearched_cause = "for a number"
        else:
            result.unsearched_cause = (
                "for an added feature" if self._is_added else "when compressed or in chunks"
            )
        result.problems = list(self._changer.problems.values())
        return result


def _erase_rows(pending: PendingChange, rewriter: ShardRewriter, file: _FileRows) -> None:
    counts, left = Counter[int](), []
    for shard in file.shards:
        counts[shard.partition] += (count := len(file.rows.get(shard.path, ())))
        if count == shard.count:
            pending.drop(shard)
        else:
            left.append(shard)
    if left:
        rewriter.rewrite(pending, left, file.rows)
    pending.count_removed(counts)


def _feature_named(versions: list[FeaturesFile], name: str, location: str) -> Feature:
    """Older shards may hold a feature that has been excluded since."""
    features = {each.name: each for version in versions if version.reader for each in version.reader.features}
    if not features:  # It awaits its first good message, and may have dead letters already.
        return Feature(name, name, DType.BYTES)
    if name not in features:
        raise ConfigError(f"--by: {location} has no feature {name!r}{did_you_mean(name, features)}")
    if (feature := features[name]).dtype not in (DType.BYTES, DType.INT64):
        raise ConfigError(f"--by: {name!r} is {feature.type_text} in {location}, and not text or an integer")
    return feature


def in_join_order(erasures: Sequence[Erasure]) -> list[Erasure]:
    """Each join comes after the datasets that it reads."""
    by_place = {_place(each.location, each.version.topic): each for each in erasures}
    inputs = {
        each: [
            by_place[place]
            for place in map(partial(_place, each.location), each.version.inputs)
            if place in by_place
        ]
        for each in sorted(erasures, key=lambda each: each.version.is_join)
    }
    return list(TopologicalSorter(inputs).static_order())


def unnamed_joins(erasures: Sequence[Erasure]) -> dict[str, list[str]]:
    """By location, the joins that lie beside these datasets and are not among them, with those they read."""
    named, found = {_place(each.location, each.version.topic) for each in erasures}, {}
    for parent in dict.fromkeys(paths.folder_of(each.location) for each in erasures):
        with suppress(HeadraceError):  # Credentials may reach only the datasets themselves.
            for place in (f"{parent}/{name}" for name in open_store(parent).folders("")):
                version = None if place in named else History.read(open_store(place)).newest
                if version and (read := [each for each in version.inputs if _place(place, each) in named]):
                    found[place] = read
    return found


def _place(beside: str, name: str) -> str:
    return f"{paths.folder_of(beside)}/{name}"
