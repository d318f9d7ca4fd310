"""Removes the shards and the dead letters that are past their age."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from headrace.features.row_time import EARLIEST_MS
from headrace.maintenance.commit import Changer
from headrace.maintenance.pending import PendingChange, by_file, in_changes
from headrace.maintenance.rewrite import ShardRewriter
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import DeadLetterFile, Shard

PERIODS = 10
"""A merged file holds the shards of one such part of `retain`, and goes when the last of them is due."""


@dataclass
class Expired:
    records: int = 0
    dead_letters: int = 0


class Retention:
    """For one dataset. It remembers the dead letters that it has found too young."""

    def __init__(self, retain_ms: int) -> None:
        self._retain_ms = retain_ms
        self._letter_times_ms: dict[str, int] = {}
        """By file, the time of one of its letters."""

    def apply(self, changer: Changer, is_needed: Callable[[Shard], bool] = lambda _: False) -> Expired:
        result, cutoff_ms = Expired(), changer.now_ms() - self._retain_ms

        def remove_all(view: Dataset) -> None:
            shards = view.shards()
            due = {each.path for each in shards if _latest_ms(view, each) < cutoff_ms and not is_needed(each)}
            present = {each.path for each in view.kept(shards)}
            files = (each for each in by_file(shards) if self._is_due(changer, view, each, due, present))
            for some in in_changes(files, lambda file: file, lambda shard: shard.path not in due):
                with changer.change("retention") as pending:
                    records = sum(self._remove_shards(changer, view, pending, each, due) for each in some)
                result.records += records
            for letters in in_changes(
                self._old_letters(changer, view, cutoff_ms), lambda file: [file], lambda _: False
            ):
                with changer.change("retention") as pending:
                    for file in letters:
                        pending.drop(file)
                    pending.count_removed(Counter(), count := sum(file.count for file in letters))
                result.dead_letters += count

        changer.run(remove_all)
        return result

    def _is_due(
        self, changer: Changer, view: Dataset, file: list[Shard], due: set[str], present: set[str]
    ) -> bool:
        """One that was merged without regard to `retain` is divided when its first shard is due."""
        if all(each.path in due for each in file):
            return True
        return (
            any(each.path in due for each in file)
            and len({period_of(view, each, self._retain_ms) for each in file}) > 1
            and file[0].stored_path not in changer.problems
            and file[0].path in present
        )

    def _remove_shards(
        self, changer: Changer, view: Dataset, pending: PendingChange, file: list[Shard], due: set[str]
    ) -> int:
        """Return the number of rows."""
        rows, latest_ms, by_period = Counter[int](), 0, defaultdict(list)
        for shard in file:
            if shard.path in due:
                pending.drop(shard)
                rows[shard.partition] += shard.count
                latest_ms = max(latest_ms, _latest_ms(view, shard))
            else:
                by_period[period_of(view, shard, self._retain_ms)].append(shard)
        for shards in by_period.values():
            ShardRewriter(changer, view, len(shards)).rewrite(pending, shards)
        pending.count_removed(rows, latest_ms=latest_ms)
        pending.totals = replace(pending.totals, retain_ms=self._retain_ms)
        return rows.total()

    def _old_letters(self, changer: Changer, view: Dataset, cutoff_ms: int) -> Iterator[DeadLetterFile]:
        files = view.dead_letter_files()
        present = {file.path for file in view.kept(files)}
        known_ms = {each.path: self._letter_times_ms.get(each.path, 0) for each in files}
        self._letter_times_ms = known_ms
        for done, file in enumerate(files, 1):
            if known_ms[file.path] < cutoff_ms and file.path not in changer.problems:
                with changer.reading(file):
                    is_there = file.path in present
                    times_ms = _letter_times_ms(view, file) if is_there else [view.committed_at_ms(file)]
                    known_ms[file.path] = next((each for each in times_ms if each >= cutoff_ms), 0)
                if not known_ms[file.path]:
                    yield file
            changer.progress("Reading dead letters", done, len(files))


def period_of(view: Dataset, shard: Shard, retain_ms: int) -> int:
    return _latest_ms(view, shard) * PERIODS // retain_ms


def _latest_ms(view: Dataset, shard: Shard) -> int:
    return shard.max_timestamp_ms or view.committed_at_ms(shard)


def _letter_times_ms(view: Dataset, file: DeadLetterFile) -> Iterator[int]:
    """A letter with no usable time has that of its commit, and so has one whose time was yet to come."""
    committed_ms = view.committed_at_ms(file)
    for letter in view.dead_letters(file):
        time_ms = letter.timestamp or 0
        yield min(time_ms, committed_ms) if time_ms >= EARLIEST_MS else committed_ms
