"""`headrace run`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli.signals import stop_on_signals
from headrace.errors import ConfigError, HeadraceError

if TYPE_CHECKING:
    from headrace.config import Config


def run(
    config: Annotated[Path, typer.Argument(help="The YAML config file.", show_default=False)],
    until_end: Annotated[
        bool, typer.Option("--until-end", help="Exit once all that the topics hold now is committed.")
    ] = False,
) -> None:
    """Ingest the topics into TFRecord shards."""
    from headrace.config import load_config

    settings = load_config(config)
    settings.required_output()
    try:
        _ingest(settings, until_end)
    except HeadraceError as error:
        if settings.log.format != "json":
            raise
        logging.getLogger(__name__).error("%s", error)  # A collector would drop a line of plain text.
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None


def _ingest(settings: "Config", until_end: bool) -> None:
    from headrace.ingest.service import Service
    from headrace.monitor.logs import configure_logging

    service = Service(settings, until_end=until_end)
    stop_on_signals(service.stop)
    shows_progress = until_end and settings.log.format == "text" and sys.stderr.isatty()
    with _progress_bar() if shows_progress else nullcontext() as on_progress:
        configure_logging(settings.log)  # Inside, where standard error prints above the bar.
        reached_end = service.run(on_progress)
    if until_end and not reached_end:
        raise HeadraceError("stopped before the end. What was read is committed; run again for the rest")


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.completed:,} offsets"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda read, total: bar.update(task, completed=read, total=total)
