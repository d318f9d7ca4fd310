"""The entry point of the `headrace` command."""

import os
import sys
from typing import Annotated

import typer

from headrace.cli.commands import check, demo, drift, exit_code, init, inspect, produce, run, verify
from headrace.cli.maintenance import compact, erase, replay
from headrace.cli.notice import announcing_compiles
from headrace.errors import HeadraceError
from headrace.executors import is_any_job_running
from headrace.text import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Rich's tracebacks can show local variables, which hold passwords.
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, init, run, check, produce, inspect, drift, verify, replay, erase, compact):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    """Turn Kafka topics into training data."""
    if context.invoked_subcommand != run.__name__:  # The service says it in its log, in the log's format.
        context.with_resource(announcing_compiles())


def main() -> None:
    try:
        run_command()
    except SystemExit as ending:
        # Python's shutdown would end that job's thread inside DuckDB or pyarrow, which aborts the process.
        if is_any_job_running():
            sys.stdout.flush()
            os._exit(int(ending.code or 0))
        raise


def run_command() -> None:
    try:
        app(prog_name="headrace")
    except HeadraceError as error:
        typer.echo("error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
        sys.exit(exit_code(error))
