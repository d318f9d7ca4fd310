"""`headrace run`."""

from pathlib import Path
from typing import Annotated

import typer


def run(
    config: Annotated[Path, typer.Argument(help="The YAML config file.", show_default=False)],
    until_end: Annotated[
        bool, typer.Option("--until-end", help="Exit once all that the topics hold now is committed.")
    ] = False,
) -> None:
    """Ingest the topics into TFRecord shards."""
    raise NotImplementedError
