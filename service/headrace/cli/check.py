"""`headrace check`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.text import byte_size, printable

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text

    from headrace.check.findings import FeatureTable, Finding

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_SHOWN_ITEMS = 4
_SHOWN_BYTES = 32
_WIDTH_IN_A_PIPE = 160


def check(config: Annotated[Path, typer.Argument(help="The YAML config file.", show_default=False)]) -> None:
    """Test the config, broker, registry and store, and show each topic's features with sample values."""
    from headrace.config import load_config

    settings = load_config(config)

    from rich.console import Console

    from headrace.check.findings import Finding
    from headrace.check.services import check_all

    logging.getLogger("headrace.decode").setLevel(logging.ERROR)  # Its warnings come as findings.
    console = Console(width=None if Console().is_terminal else _WIDTH_IN_A_PIPE)
    failures = []
    for item in check_all(settings):
        if isinstance(item, Finding):
            console.print(_line(item), soft_wrap=True)
            failures += [item] if item.verdict == "failed" else []
        else:
            console.print(_table(item))
    if failures:
        raise typer.Exit(2 if any(each.is_config_mistake for each in failures) else 1)


def _line(finding: "Finding") -> "Text":
    from rich.text import Text

    verdict = (f"{finding.verdict:<8}", _COLOURS[finding.verdict])
    return Text.assemble(verdict, (f"{finding.subject}: ", "bold"), printable(finding.text))


def _table(features: "FeatureTable") -> "Table":
    from rich import box
    from rich.table import Column, Table
    from rich.text import Text

    columns = (
        Column(title, overflow="fold") for title in ("Feature", "Type", "Shape", "Nullable", "Samples")
    )
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for feature, values in features.samples:
        shape = ", ".join(str(level.size or "*") for level in feature.levels)
        nullable = "yes" if feature.mask and not feature.is_mask else ""
        cells = (feature.name, feature.dtype, f"[{shape}]", nullable, ", ".join(map(_show, values)))
        table.add_row(*(Text(printable(cell)) for cell in cells))  # Text, or Rich would read [x] as markup.
    return table


def _show(value: Any) -> str:
    match value:
        case list():
            more = ["..."] if len(value) > _SHOWN_ITEMS else []
            return f"[{', '.join([*map(_show, value[:_SHOWN_ITEMS]), *more])}]"
        case bytes():
            text = value[:_SHOWN_BYTES].decode(errors="backslashreplace")
            return f'"{text}"' if len(value) <= _SHOWN_BYTES else f'"{text}..." ({byte_size(len(value))})'
        case None:
            return "null"
    return str(value).lower()
