"""Fits rows to a terminal of any width. Every cell is a Text, so none is read as markup."""

import io
from collections.abc import Collection, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from headrace.text import printable

Row = dict[str, str]
"""Cells by their heading. The first names the row."""

GAP = 2

_WIDTH_IN_A_PIPE = 200
_SELF_EVIDENT = {"type", "notes"}


def open_console() -> Console:
    console = Console(highlight=False)
    if isinstance(console.file, io.TextIOWrapper):
        console.file.reconfigure(errors="backslashreplace")
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    return console


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def width_of(content: str) -> int:
    return cell_len(printable(content))


def table_width(rows: Sequence[Row]) -> int:
    widths = [max(len(heading), *(width_of(row[heading]) for row in rows)) for heading in _headings(rows)]
    return sum(widths) + GAP * (len(widths) - 1)


def fitted(rows: Sequence[Row], width: int, numeric: Collection[str] = ()) -> RenderableType:
    """A table, or a list where that would be too wide. Either way nothing is cut."""
    if table_width(rows) > width:
        return Group(*(part for row in rows for part in _list_item(row, numeric)))
    first, *others = headings = _headings(rows)
    columns = (Column(each, justify="right" if each in numeric else "left") for each in headings)
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(text(row[first], "cyan"), *(text(row[each]) for each in others))
    return table


def _headings(rows: Sequence[Row]) -> list[str]:
    return [heading for heading in rows[0] if any(row[heading] for row in rows)]


def _list_item(row: Row, numeric: Collection[str]) -> Iterator[RenderableType]:
    (heading, name), *cells = ((heading, cell) for heading, cell in row.items() if heading != "histogram")
    title = text(f"{heading} {name}" if heading in numeric else name, "cyan")
    yield Text.assemble(title, " " * GAP, row["histogram"]) if row.get("histogram") else title
    details = [
        text(cell) if heading in _SELF_EVIDENT else Text.assemble((f"{heading} ", "dim"), text(cell))
        for heading, cell in cells
        if cell
    ]
    yield Padding(Text(", ").join(details), (0, 0, 0, GAP), expand=False)
