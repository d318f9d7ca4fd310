"""Merges small files towards a full size, without copying any row many times."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from headrace.maintenance.commit import Changer
from headrace.maintenance.pending import by_file, in_changes
from headrace.maintenance.retain import period_of
from headrace.maintenance.rewrite import ShardRewriter
from headrace.shards.dataset import Dataset
from headrace.shards.log import paths
from headrace.shards.log.entry import Shard

_File = list[Shard]

MAX_PIECES = 2**15
"""A change lists all those of a file that it rewrites."""
FREE_REWRITES, GROWTH = 2, 8
"""Once a file's rows have been copied so often, it is merged only into one that is so many times as large."""


@dataclass
class Compacted:
    merged_files: int = 0
    new_files: int = 0
    """A file that is made and then merged again counts as neither."""
    records: int = 0
    files_now: int = 0


def compact(changer: Changer, size_bytes: int, retain_ms: int | None = None) -> Compacted:
    """`retain_ms` keeps rows that expire far apart in different files. By default it is as last applied."""
    result, made, last_seqs = Compacted(), set[int](), dict[int, int]()

    def plan(view: Dataset) -> list[list[Shard]]:
        """What is committed meanwhile is left, or it might never end."""
        if not last_seqs:
            last_seqs.update(view.position.seqs)
        files = by_file(view.kept(view.shards()))
        result.files_now = len(files)
        own = [
            file
            for file in files
            if file[0].seq <= last_seqs.get(file[0].partition, -1)
            and file[0].stored_path not in changer.problems
        ]
        return _plan(view, own, size_bytes, view.totals.retain_ms if retain_ms is None else retain_ms)

    def merge_all(view: Dataset) -> None:
        while merges := plan(view):
            rewriter = ShardRewriter(changer, view, sum(map(len, merges)))
            for some in in_changes(merges, lambda shards: shards):
                with changer.change("compaction") as pending:
                    for shards in some:
                        rewriter.rewrite(pending, shards)
                _count(result, some, made)
                made.add(pending.number)
            view = changer.view()

    changer.run(merge_all)
    return result


def _count(result: Compacted, merges: list[list[Shard]], made: set[int]) -> None:
    """`made` has the changes of this run."""
    result.new_files += len(merges)
    for file in by_file(shard for shards in merges for shard in shards):
        partition, number = paths.committed_by(file[0].stored_path) or (0, 0)
        if partition == paths.FOR_CHANGES and number in made:
            result.new_files -= 1
        else:
            result.merged_files += 1
            result.records += _rows(file)


def _plan(view: Dataset, files: list[_File], size_bytes: int, retain_ms: int) -> list[list[Shard]]:
    """The shards of each new file, in the log's order."""
    groups, columns = defaultdict(list), _column_sets(view)
    for file in (each for each in files if not _is_full(_size(each), len(each), size_bytes)):
        first = file[0]
        period = period_of(view, first, retain_ms) if retain_ms else None
        groups[paths.folder_of(first.stored_path), columns.get(first.features_version), period].append(file)
    chosen = (
        _worth_merging(some, size_bytes) for files in groups.values() for some in _packed(files, size_bytes)
    )
    return [
        sorted((shard for file in files for shard in file), key=lambda each: (each.partition, each.seq))
        for files in chosen
        if len(files) > 1
    ]


def _column_sets(view: Dataset) -> dict[int, int]:
    """For each features version, the first that has the same columns. A Parquet file has just one set."""
    firsts, columns = dict[Hashable, int](), {}
    for version in view.versions if view.format == "parquet" else ():
        features = view.features_at(version)
        columns[version] = firsts.setdefault((features, *features.logical_types.items()), version)
    return columns


def _packed(files: list[_File], size_bytes: int) -> Iterator[list[_File]]:
    some, filled_bytes, pieces = list[_File](), 0, 0
    for file in files:
        if filled_bytes + _size(file) > size_bytes or pieces + len(file) > MAX_PIECES:
            yield some
            some, filled_bytes, pieces = [], 0, 0
        some.append(file)
        filled_bytes, pieces = filled_bytes + _size(file), pieces + len(file)
    yield some


def _worth_merging(files: list[_File], size_bytes: int) -> list[_File]:
    """It goes by rows, since a small Parquet file is mostly footer."""
    chosen, rows = [], sum(map(_rows, files))
    row_bytes = min((_size(file) / _rows(file) for file in files), default=0)
    if _is_full(rows * row_bytes, sum(map(len, files)), size_bytes):
        return files
    for file in sorted(files, key=_rows, reverse=True):
        rewrites = max(shard.piece.rewrites if shard.piece else 0 for shard in file)
        if rewrites < FREE_REWRITES or rows >= GROWTH * _rows(file):
            chosen.append(file)
        else:
            rows -= _rows(file)
    return chosen


def _is_full(file_bytes: float, pieces: int, size_bytes: int) -> bool:
    """Past half of either limit, two would not fit in one."""
    return 2 * file_bytes > size_bytes or 2 * pieces > MAX_PIECES


def _size(file: _File) -> int:
    return file[0].piece.file_size if file[0].piece else file[0].size


def _rows(file: _File) -> int:
    return sum(shard.count for shard in file)
