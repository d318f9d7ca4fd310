"""The log of changes, and what a run of them does to the shards that the partitions' logs list."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import count

import msgspec

from headrace.errors import DamagedFile
from headrace.shards.log import paths
from headrace.shards.log.change import Change, ChangeKind, ChangesSummary, Totals
from headrace.shards.log.document import read_document
from headrace.shards.log.entry import DeadLetterFile, Shard
from headrace.shards.log.summary import Summary
from headrace.shards.stores.store import Store

_CHANGES_KEPT_PARSED = 4


class ChangeLog:
    def __init__(self, store: Store) -> None:
        self._store = store

    def change(self, number: int) -> Change:
        try:
            return self._read(number)
        except FileNotFoundError:
            raise self.missing(number) from None

    def after(self, number: int) -> Iterator[Change]:
        """Numbers have no holes, so it stops at the first that is absent, unless that was once finished."""
        for each in count(number + 1):
            try:
                change = self._read(each)
            except FileNotFoundError:
                if not self.is_finished(each):
                    return
                change = self.change(each)  # It may have been made just now.
            yield change

    def missing(self, number: int) -> DamagedFile:
        return DamagedFile(f"{self._store.location}/{paths.change(number)} is missing from the log")

    def is_finished(self, number: int) -> bool:
        return self._store.exists(paths.change_finished(number))

    def summarised_numbers(self) -> list[int]:
        return paths.json_numbers(self._store.files(paths.CHANGES_SUMMARIES))

    def summary(self) -> ChangesSummary | None:
        """The newest. The logs say the same without it, only more slowly."""
        numbers = self.summarised_numbers()
        while numbers:
            with suppress(FileNotFoundError):
                return read_document(self._store, paths.changes_summary(numbers[-1]), ChangesSummary)
            numbers = [each for each in self.summarised_numbers() if each > numbers[-1]]  # It was replaced.
        return None

    def shards_in_full(self, number: int) -> Mapping[str, Shard]:
        return _shards_in_full(self._store, number)

    def _read(self, number: int) -> Change:
        change = read_document(self._store, paths.change(number), Change)
        if change.number != number:
            raise DamagedFile(f"{self._store.location}/{paths.change(number)} is a copy of another change")
        return change


@lru_cache(_CHANGES_KEPT_PARSED)
def _shards_in_full(store: Store, number: int) -> dict[str, Shard]:
    return {shard.path: shard for shard in ChangeLog(store).change(number).shards}


@dataclass(frozen=True)
class Changes:
    """The effect of consecutive changes. Nothing alters it, so threads may share it."""

    number: int = 0
    """Of the last."""
    totals: Totals = field(default_factory=Totals)
    shards: dict[str, Shard] = field(default_factory=dict)
    """By path, as the last change to touch each has left it."""
    replayed: tuple[Shard, ...] = ()
    dead_letters: tuple[DeadLetterFile, ...] = ()
    dropped: dict[str, ChangeKind] = field(default_factory=dict)

    def followed_by(self, later: Iterable[Change]) -> "Changes":
        last, shards, dropped = None, dict[str, Shard](), dict[str, ChangeKind]()
        replayed, dead_letters = list[Shard](), list[DeadLetterFile]()
        for last in later:
            outlines = [shard.outline() for shard in last.shards]
            shards.update((shard.path, shard) for shard in outlines)
            dropped.update(dict.fromkeys(last.dropped, last.kind))
            replayed += outlines if last.kind == "replay" else ()
            dead_letters += last.dead_letters
        if last is None:
            return self
        return replace(
            self,
            number=last.number,
            totals=last.totals,
            shards=self.shards | shards,
            replayed=(*self.replayed, *replayed),
            dead_letters=(*self.dead_letters, *dead_letters),
            dropped=self.dropped | dropped,
        )

    def applied_to(self, log: Summary) -> Summary:
        """`log` starts at its partition's first entry, and shows none of these changes."""
        if not (self.shards or self.dropped):
            return log
        shards = (self.shards.get(each.path, each) for each in log.shards if each.path not in self.dropped)
        added = (each for each in self._dead_letters_of[log.partition] if each.seq <= log.last_seq)
        letters = (each for each in (*log.dead_letters, *added) if each.path not in self.dropped)
        in_order = sorted(letters, key=lambda each: each.seq)
        return msgspec.structs.replace(log, shards=tuple(shards), dead_letters=tuple(in_order))

    def replayed_log(self, earlier: Summary | None) -> Summary:
        """Replayed rows are listed as a partition of their own, whose entries are the changes."""
        return Summary(
            partition=paths.REPLAYED,
            first_seq=0,
            last_seq=self.totals.last_replay,
            first_offset=0,
            next_offset=0,
            skipped={},
            gaps=(),
            shards=(*(earlier.shards if earlier else ()), *self.replayed),
            dead_letters=(),
        )

    @cached_property
    def _dead_letters_of(self) -> Mapping[int, list[DeadLetterFile]]:
        by_partition = defaultdict(list)
        for file in self.dead_letters:
            by_partition[file.partition].append(file)
        return by_partition
