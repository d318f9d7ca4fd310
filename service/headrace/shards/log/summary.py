"""A block of entries of a partition's log in one file, so that readers need not open every entry."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec
from msgspec.structs import replace

from headrace.shards.log.document import Document
from headrace.shards.log.entry import (
    DeadLetterFile,
    Entry,
    Shard,
    merge_statistics,
    pack_statistics,
)

# Summaries cover fixed blocks, so an entry is repeated once for each width and the log grows in proportion.
WIDTHS = (1024, 32)


class Summary(Document, frozen=True, kw_only=True):
    partition: int
    first_seq: int
    last_seq: int
    first_offset: int
    next_offset: int
    skipped: dict[str, int]
    gaps: tuple[tuple[int, int], ...]
    rewinds: tuple[tuple[int, int], ...] = ()
    """As (from, to) offsets."""
    shards: tuple[Shard, ...]
    """Without their statistics."""
    dead_letters: tuple[DeadLetterFile, ...]
    statistics: dict[str, msgspec.Raw] = {}  # noqa: RUF012 - msgspec copies an empty default.
    """Merged by split. A dataset without splits has the one key ""."""

    @property
    def records(self) -> int:
        return sum(shard.count for shard in self.shards)

    def through(self, seq: int) -> Self:
        """Without the files of later entries. Its offsets and counts stay those of all its entries."""
        if seq >= self.last_seq:
            return self
        shards = tuple(each for each in self.shards if each.seq <= seq)
        letters = tuple(each for each in self.dead_letters if each.seq <= seq)
        return replace(self, last_seq=seq, shards=shards, dead_letters=letters)

    @classmethod
    def of(cls, entry: Entry) -> Self:
        """Statistics are left out."""
        return cls(
            partition=entry.partition,
            first_seq=entry.seq,
            last_seq=entry.seq,
            first_offset=entry.first_offset,
            next_offset=entry.next_offset,
            skipped=entry.skipped,
            gaps=entry.gaps,
            rewinds=() if entry.rewound_from is None else ((entry.rewound_from, entry.next_offset),),
            shards=tuple(shard.outline() for shard in entry.shards),
            dead_letters=(entry.dead_letters,) if entry.dead_letters else (),
        )

    @classmethod
    def join(cls, parts: Sequence["Summary"]) -> Self:
        """Statistics are left out."""
        # A changed `start` moves a log that is still empty, so empty parts do not say where it begins.
        first = next((part for part in parts if part.first_offset != part.next_offset), parts[-1])
        return cls(
            partition=first.partition,
            first_seq=parts[0].first_seq,
            last_seq=parts[-1].last_seq,
            first_offset=first.first_offset,
            next_offset=parts[-1].next_offset,
            skipped=dict(sum((Counter(part.skipped) for part in parts), Counter())),
            gaps=tuple(gap for part in parts for gap in part.gaps),
            rewinds=tuple(rewind for part in parts for rewind in part.rewinds),
            shards=tuple(shard for part in parts for shard in part.shards),
            dead_letters=tuple(file for part in parts for file in part.dead_letters),
        )


def outline(part: Entry | Summary) -> Summary:
    """What a part of the log says, less its statistics."""
    return Summary.of(part) if isinstance(part, Entry) else replace(part, statistics={})


def summarise(parts: Iterator[Entry | Summary]) -> Summary:
    outlines = []
    by_split = defaultdict(list)
    for part in parts:
        outlines.append(outline(part))
        for split, packed in _statistics_by_split(part):
            by_split[split].append(packed)
    merged = {split: pack_statistics(merge_statistics(packed)) for split, packed in by_split.items()}
    return replace(Summary.join(outlines), statistics=merged)


def _statistics_by_split(part: Entry | Summary) -> list[tuple[str, msgspec.Raw]]:
    if isinstance(part, Summary):
        return list(part.statistics.items())
    return [(shard.split or "", shard.statistics) for shard in part.shards]


def blocks(seqs: range) -> Iterator[range]:
    """Divide entries into the widest blocks that may have a summary, and single entries."""
    start = seqs.start
    while start < seqs.stop:
        width = next(width for width in (*WIDTHS, 1) if start % width == 0 and start + width <= seqs.stop)
        yield range(start, start + width)
        start += width


def inner_blocks(block: range) -> list[range]:
    width = next(width for width in (*WIDTHS, 1) if width < len(block))
    return [range(start, start + width) for start in block[::width]]


def blocks_ending_at(seq: int) -> list[range]:
    """Narrowest first, since a wider summary is made from them."""
    return [range(seq + 1 - width, seq + 1) for width in reversed(WIDTHS) if (seq + 1) % width == 0]
