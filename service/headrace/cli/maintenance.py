"""The commands that change a stored dataset. Each imports what it needs when it runs."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli.commands import ConfigArg, DatasetArg
from headrace.errors import ConfigError, HeadraceError
from headrace.text import byte_size, counted, printable

if TYPE_CHECKING:
    from headrace.maintenance.commit import Progress
    from headrace.maintenance.erase import Erased

_SECONDS_PER_LINE = 5


def replay(
    config: ConfigArg,
    topic: Annotated[str, typer.Argument(help="The topic whose dead letters to decode.", show_default=False)],
) -> None:
    """Decode a topic's dead letters again. Those that are now good become records."""
    from headrace.config import load_config
    from headrace.maintenance.commit import Changer
    from headrace.maintenance.replay import Replay
    from headrace.shards.stores.location import open_store

    settings = load_config(config)
    output = settings.required_output()
    if topic in settings.joins:
        raise ConfigError(f"{topic!r} is a join, and its dead letters hold no message to decode")
    store = open_store(output.dataset_location(topic), output.options, output.spool_dir)
    with closing(store), _showing_progress() as progress:
        changer = Changer(store, progress)
        result = Replay(changer, settings, topic).run()
    typer.echo(f"Replayed {counted(result.letters, 'dead letter')} as {counted(result.records, 'record')}.")
    for step, count in result.dropped.items():
        typer.echo(f"Dropped by `{step}`: {counted(count, 'row')}.")
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in result.remaining.most_common())
    typer.echo(printable(f"Still bad: {reasons}.") if reasons else "No dead letters are left.")
    _fail_on(changer.problems.values(), "not replayed")


def compact(
    dataset: DatasetArg,
    size: Annotated[
        str, typer.Option("--size", metavar="SIZE", help="The size to merge towards.")
    ] = "128MiB",
) -> None:
    """Merge small shards into larger files. Writers and readers may go on meanwhile."""
    from pydantic import TypeAdapter, ValidationError

    from headrace.config.values import Size
    from headrace.maintenance.commit import Changer
    from headrace.maintenance.compact import compact as compact_dataset
    from headrace.shards.stores.location import open_store
    from headrace.shards.writer.dataset import MAX_OBJECT_BYTES

    try:
        size_bytes = TypeAdapter(Size).validate_python(size)
    except ValidationError:
        raise ConfigError(f"--size: {size!r} is not a size such as 128MiB") from None
    with closing(open_store(dataset)) as store, _showing_progress() as progress:
        if store.local_path("") is None and size_bytes > MAX_OBJECT_BYTES:
            raise ConfigError(f"--size: an object store takes up to {byte_size(MAX_OBJECT_BYTES)}")
        changer = Changer(store, progress)
        result = compact_dataset(changer, size_bytes)
        changer.tidy()
    merged = f"{counted(result.merged_files, 'shard')} with {counted(result.records, 'record')}"
    done = f"Merged {merged} into {result.new_files:,}." if result.new_files else "Nothing is worth merging."
    typer.echo(f"{done} The dataset has {counted(result.files_now, 'shard')}.")
    _fail_on(changer.problems.values(), "not merged")


def erase(
    dataset: Annotated[list[str], typer.Argument(help="The datasets' folders or URLs.", show_default=False)],
    by: Annotated[
        str, typer.Option("--by", metavar="FEATURE", help="A text or integer feature.", show_default=False)
    ],
    value: Annotated[
        list[str] | None,
        typer.Option("--value", metavar="VALUE", help="A value to erase. It can be repeated."),
    ] = None,
    values: Annotated[
        Path | None, typer.Option("--values", metavar="FILE", help="A file with one value on each line.")
    ] = None,
    all_dead_letters: Annotated[
        bool, typer.Option("--all-dead-letters", help="Also remove dead letters that cannot be searched.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would be removed.")] = False,
) -> None:
    """Remove for good the rows that hold any of these values, and the dead letters that contain one."""
    from headrace.maintenance.commit import Changer
    from headrace.maintenance.erase import Erasure, in_join_order, unnamed_joins
    from headrace.maintenance.values import Values, given_values
    from headrace.shards.stores.location import open_store

    wanted, problems = Values(given_values(value or [], values)), []
    with ExitStack() as cleanup:
        progress = cleanup.enter_context(_showing_progress())
        stores = {each.location: cleanup.enter_context(closing(each)) for each in map(open_store, dataset)}
        erasures = [
            Erasure(Changer(each, progress), by, wanted, all_dead_letters) for each in stores.values()
        ]
        for erasure in in_join_order(erasures):
            result = erasure.dry_run() if dry_run else erasure.run()
            for line in _erased_lines(erasure.location, result, dry_run):
                print(printable(line), flush=True)
            problems += result.problems
    for join, inputs in unnamed_joins(erasures).items():
        warning = f"warning: {join} is joined from {' and '.join(inputs)}, and may hold the same rows"
        typer.echo(printable(f"{warning}. Erase from it too"), err=True)
    _fail_on(problems, "not searched, and may still hold the values")


def _erased_lines(location: str, result: "Erased", is_dry_run: bool) -> Iterator[str]:
    rows = f"{counted(result.rows, 'row')} from {counted(result.shards, 'shard')}"
    verb = "would erase" if is_dry_run else "erased"
    yield f"{location}: {verb} {rows}, and {counted(result.dead_letters, 'dead letter')}."
    if absent := result.values - result.values_found:
        yield f"  No row has {absent:,} of the {counted(result.values, 'value')}."
    if result.rows_without_feature:
        yield f"  Rows that were stored without this feature, and stay: {result.rows_without_feature:,}."
    if result.unsearched_letters:
        letters = f"Dead letters that cannot be searched {result.unsearched_cause}"
        yield f"  {letters}: {result.unsearched_letters:,}. --all-dead-letters removes them."


def _fail_on(problems: Iterable[str], outcome: str) -> None:
    if problems := list(problems):
        remedy = "Restore each from a backup, or delete it and lose what it holds. Then run this again"
        raise HeadraceError("\n".join([f"these files were {outcome}. {remedy}:", *problems]))


@contextmanager
def _showing_progress() -> Iterator["Progress"]:
    """A bar in a terminal, and otherwise a line now and then."""
    from rich import progress
    from rich.console import Console

    console, shown_at = Console(stderr=True), time.monotonic()

    def show_line(doing: str, done: int, total: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _SECONDS_PER_LINE:
            shown_at = time.monotonic()
            typer.echo(f"{doing}: {done:,} of {total:,}", err=True)

    if not console.is_terminal:
        yield show_line
        return
    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("Reading the log", total=None)
        yield lambda doing, done, total: bar.update(task, description=doing, completed=done, total=total)
