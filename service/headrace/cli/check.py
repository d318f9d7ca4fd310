"""`headrace check`."""

import logging
from pathlib import Path
from typing import Annotated

import typer


def check(config: Annotated[Path, typer.Argument(help="The YAML config file.", show_default=False)]) -> None:
    """Test the config, broker, registry and store, and show each topic's features with sample values."""
    from headrace.config import load_config

    settings = load_config(config)

    from headrace.check.services import check_all
    from headrace.cli.display.findings import show

    logging.getLogger("headrace.decode").setLevel(logging.ERROR)  # Its warnings come as findings.
    if failures := show(check_all(settings)):
        raise typer.Exit(2 if any(each.is_config_mistake for each in failures) else 1)
