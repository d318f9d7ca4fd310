"""The protocol by which a change is made exactly once, beside writers, readers and other changes.

A change is planned on a view that shows changes 1 to n, and takes effect only if it creates change n + 1.
It names only files that are published, which no writer touches again. Whoever comes next finishes it, so it
may be killed at any step. Nothing rests on a clock or a lease.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import msgspec

from headrace.errors import Conflict, DamagedFile, ShardRemoved
from headrace.features.row_time import DAY_MS, MS_PER_SECOND
from headrace.maintenance.pending import PendingChange
from headrace.retry import Clock
from headrace.shards.dataset import Dataset
from headrace.shards.log import paths
from headrace.shards.log.change import Change, ChangeKind, ChangesSummary, Finished, Totals
from headrace.shards.log.changes import ChangeLog
from headrace.shards.log.document import CHANGES_FORMAT, Document, create_document
from headrace.shards.log.entry import Entry, File
from headrace.shards.log.partition import PartitionLog
from headrace.shards.stores.store import Store
from headrace.shards.writer.versions import raise_format

Progress = Callable[[str, int, int], None]
"""Takes what is being done, how many files are done, and their total. It may raise, to stop the work."""

RETIRED_MS = DAY_MS
"""How long a retired file waits, for readers that opened the dataset before."""

_MOVES_AT_ONCE = 8


class _PublishingDataset(Dataset):
    """A view of all that is committed. It publishes what a writer has yet to, and what a killed one left."""

    def _is_published(self, log: PartitionLog, newest: Entry) -> bool:
        log.publish(newest)
        return True


class Changer:
    """Makes changes to one dataset, one after another."""

    def __init__(self, store: Store, progress: Progress = lambda *_: None, clock: Clock = time) -> None:
        self.store, self.progress, self._clock, self._log = store, progress, clock, ChangeLog(store)
        self.problems: dict[str, str] = {}
        """By path, the files that could not be read. Plans leave them out."""
        self._number, self._totals, self._dataset_id = 0, Totals(), ""
        self._view: Dataset | None = None

    def run(self, work: Callable[[Dataset], object]) -> None:
        """`work` plans and makes changes. It starts again from a new view whenever another comes first."""
        while True:
            with suppress(Conflict):
                work(self.view())
                return

    @contextmanager
    def change(self, kind: ChangeKind) -> Iterator[PendingChange]:
        """Commit what the block puts into the change, if anything. Raises Conflict."""
        pending = PendingChange(self.store, kind, self._number + 1, self._totals)
        try:
            yield pending
            if pending.is_empty:
                return
            if not self._number:
                raise_format(self.store, CHANGES_FORMAT)
            pending.stage()
        except BaseException:
            pending.discard()
            raise
        change = pending.describe(self._dataset_id, self.now_ms())
        if not self._append(change):  # The commit point. From here on, only `_finish` deletes its files.
            pending.discard()
            raise Conflict("another change came first")
        self._number, self._totals = change.number, change.totals
        self._finish(change)

    def _finish(self, change: Change) -> None:
        """Anyone may, any number of times. Files go before others come, so that a glob doubles no row."""
        self.store.sync([paths.change(change.number)])
        self._for_each(change.retired, self.store.delete if change.kind == "erasure" else self._retire)
        self.store.sync([*change.retired, *map(paths.retired, change.retired)])
        for file in change.new_files:
            self.store.move(file.staged, file.path)
        self.store.sync(file.path for file in change.new_files)
        self.delete_staged(change.number)
        self.store.remove_empty_folders(map(paths.folder_of, change.retired))
        self._create(paths.change_finished(change.number), Finished(), change.number)

    def view(self) -> Dataset:
        """The next change follows it. Its newest change is finished, as each must be before the next."""
        self._view = view = self._view.later() if self._view else _PublishingDataset(self.store)
        self.follow(view)
        if view.change and not self._log.is_finished(view.change):
            self._finish(self._log.change(view.change))
        return view

    def follow(self, view: Dataset) -> None:
        self._number, self._totals, self._dataset_id = view.change, view.totals, view.id

    @contextmanager
    def reading(self, file: File) -> Iterator[None]:
        """A file that cannot be read is a problem, unless another change is the cause.

        Either way the plan no longer holds, so it raises Conflict, for `run` to plan again.
        """
        try:
            yield
        except (DamagedFile, ShardRemoved, FileNotFoundError) as error:
            if file.stored_path in self.problems:  # Or a plan that cannot do without it would never end.
                raise DamagedFile(self.problems[file.stored_path]) from None
            if not self.store.exists(paths.change(self._number + 1)):
                missing = f"{self.store.location}/{file.stored_path} is missing"
                self.problems[file.stored_path] = missing if isinstance(error, OSError) else str(error)
            raise Conflict(f"{file.stored_path} could not be read") from None

    def tidy(self) -> None:
        """After a run of changes: summarise them, and delete the retired files that have had their time."""
        retired, summarised = self.store.files(paths.RETIRED), self._log.summarised_numbers()
        if self._number > max(summarised, default=0):
            view = self.view()
            summary = ChangesSummary(
                number=view.change, totals=view.totals, partitions=tuple(view.partitions.values())
            )
            self._create(paths.changes_summary(view.change), summary, view.change)
            self._for_each(map(paths.changes_summary, summarised), self.store.delete)
        if retired:
            self.delete(set(retired) - set(map(paths.retired, self._recently_retired())))

    def delete(self, files: Iterable[str]) -> None:
        files = list(files)
        self._for_each(files, self.store.delete)
        self.store.sync(files)
        self.store.remove_empty_folders(map(paths.folder_of, files))

    def delete_staged(self, number: int) -> None:
        """The files of changes that lost, or were killed. One with a later number may still be committed."""
        staged = paths.staged_seqs(self.store.files(paths.staging_folder(paths.FOR_CHANGES)))
        self._for_each((path for path, each in staged.items() if each <= number), self.store.delete)

    def now_ms(self) -> int:
        return int(self._clock.time() * MS_PER_SECOND)

    def _append(self, change: Change) -> bool:
        """An object store may say that the file exists because an earlier try of this call made it."""
        path = paths.change(change.number)
        is_created = self._create(path, change, change.number)
        return is_created or self.store.read(path).rstrip() == msgspec.json.encode(change)

    def _create(self, path: str, document: Document, number: int) -> bool:
        return create_document(self.store, path, document, paths.new_staged(paths.FOR_CHANGES, number))

    def _retire(self, path: str) -> None:
        self.store.move(path, paths.retired(path))

    def _recently_retired(self) -> Iterator[str]:
        for change in self._log.after(self._number):
            yield from change.retired
        for change in map(self._log.change, range(self._number, 0, -1)):
            if self.now_ms() - change.written_at_ms >= RETIRED_MS:
                return
            yield from change.retired

    def _for_each(self, files: Iterable[str], act: Callable[[str], None]) -> None:
        """Each is a few requests to an object store."""
        files = list(files)
        with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
            each = map if self.store.local_path("") else pool.map
            for done, _ in enumerate(each(act, files), 1):
                self.progress("Removing old files", done, len(files))
