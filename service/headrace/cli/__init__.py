"""The `headrace` command. Commands import what they need when they run, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from headrace.cli.check import check
from headrace.cli.demo import demo
from headrace.cli.inspect import inspect
from headrace.cli.produce import produce
from headrace.cli.run import run
from headrace.cli.verify import verify
from headrace.errors import ConfigError, HeadraceError
from headrace.text import printable

_FAILED, _WRONG_USAGE = 1, 2

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Rich's tracebacks can show local variables, which hold passwords.
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
app.command()(run)
app.command()(check)
app.command()(produce)
app.command()(inspect)
app.command()(verify)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    """Turn Kafka topics into TensorFlow training data."""


def main() -> None:
    try:
        app(prog_name="headrace")
    except HeadraceError as error:
        typer.echo("error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
        sys.exit(_WRONG_USAGE if isinstance(error, ConfigError) else _FAILED)
