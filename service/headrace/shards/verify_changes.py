"""The part of `verify` that checks the log of changes, and follows it while the files are checked."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise, takewhile

from headrace.errors import DamagedFile
from headrace.shards.dataset import Dataset, LogPosition
from headrace.shards.log import paths
from headrace.shards.log.change import AddedFile, Change, ChangesSummary
from headrace.shards.log.changes import ChangeLog, Changes
from headrace.shards.log.entry import DeadLetterFile, Shard
from headrace.shards.log.versions import FeaturesFile
from headrace.shards.stores.store import Store


class _Unsummarised(Dataset):
    """What a summary of changes should say, from the logs alone."""

    def __init__(self, store: Store, version: FeaturesFile, summary: ChangesSummary) -> None:
        self._last_change = summary.number
        seqs = {each.partition: each.last_seq for each in summary.partitions}
        super().__init__(store, at=LogPosition(version.dataset_id, version.number, seqs))

    def _changes_summary(self, log: ChangeLog) -> None:
        return None

    def _changes_after(self, log: ChangeLog, number: int) -> Iterator[Change]:
        return takewhile(lambda change: change.number <= self._last_change, log.after(number))


class ChangesCheck:
    def __init__(
        self,
        store: Store,
        version: FeaturesFile,
        shard_problem: Callable[[Shard], str | None],
        report: Callable[[str], None],
    ) -> None:
        self._store, self._log, self._version = store, ChangeLog(store), version
        self._shard_problem, self._report = shard_problem, report
        self._listed = [*paths.json_numbers(store.files(paths.CHANGES)), *self._log.summarised_numbers()]
        self.is_broken = False
        """A change cannot be read, so nothing is known of those from there on."""
        self.changes = Changes()
        self.added: dict[str, AddedFile | DeadLetterFile] = {}
        """The files that changes have added, and have not retired."""
        self.retired: dict[str, int] = {}
        """By path, the change that retired it."""

    def refresh(self) -> None:
        self.changes = self.changes.followed_by(() if self.is_broken else self._checked_changes())

    def finish(self) -> bool:
        """Check what takes all the changes to tell. Return whether the newest has moved its files."""
        if not self.is_broken and max(self._listed, default=0) > self.changes.number:
            self.is_broken = True
            self._report(f"{paths.change(self.changes.number + 1)} is missing from the log")
        for shard in self.changes.shards.values():
            if shard.path not in self.changes.dropped and shard.stored_path not in self.added:
                self._report(
                    f"{shard.stored_path} was retired, and no change says what became of {shard.path}"
                )
        if not self.is_broken:
            self._check_summary()
        return not self.changes.number or self._log.is_finished(self.changes.number)

    def _checked_changes(self) -> Iterator[Change]:
        try:
            for change in self._log.after(self.changes.number):
                for problem in dict.fromkeys(self._problems(change)):
                    self._report(f"{paths.change(change.number)} {problem}")
                self.added |= {file.path: file for file in change.new_files}
                for path in change.retired:
                    self.added.pop(path, None)
                    self.retired[path] = change.number
                yield change
        except DamagedFile as error:
            self.is_broken = True
            self._report(str(error).removeprefix(f"{self._store.location}/"))

    def _problems(self, change: Change) -> Iterator[str]:
        if change.dataset_id != self._version.dataset_id:
            yield "belongs to another dataset"
        described = (each for each in change.shards if each.described_in == change.number)
        yield from filter(None, map(self._shard_problem, described))
        counts = Counter[str]()
        for shard in change.shards:
            counts[shard.stored_path] += shard.count
        if counts != {file.path: file.count for file in change.added}:
            yield "has shards whose records do not add up to those of its files"
        for one, other in pairwise(change.shards):
            if one.stored_path == other.stored_path and not (
                one.span and other.span and one.span.stop == other.span.start
            ):
                yield f"has pieces of {one.stored_path} that do not follow each other"

    def _check_summary(self) -> None:
        numbers = self._log.summarised_numbers()
        try:
            if (summary := self._log.summary()) is None:
                return
            numbers = [summary.number]
            view = _Unsummarised(self._store, self._version, summary)
            is_valid = (view.change, view.totals) == (summary.number, summary.totals)
            is_valid = is_valid and tuple(view.partitions.values()) == summary.partitions
        except DamagedFile as error:
            is_valid = paths.CHANGES_SUMMARIES not in str(error)  # Damage to a log is reported by itself.
        if not is_valid:
            path = paths.changes_summary(numbers[-1])
            self._report(
                f"{path} does not match the logs. If they are sound, delete it: readers can do without"
            )
