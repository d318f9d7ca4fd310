"""Terminal output for the commands: tables that fit any width, numbers, sample values and findings.

Every cell is a rich `Text`, so that no data is read as markup.
"""

import io
import json
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import msgspec
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from headrace.check.findings import Finding, TopicSample
from headrace.features.batch import Batch
from headrace.features.feature import DType, Feature
from headrace.init.entry import Hint
from headrace.text import byte_size, counted, printable

Row = dict[str, str]
"""A table row's cells, by heading. The first cell names the row."""

COLUMN_GAP = 2

_WIDTH_IN_A_PIPE = 200
_UNLABELLED_HEADINGS = {"type", "notes"}

_PREVIEW_CHARACTERS = 40

_DIGITS, _MAX_DIGITS = 4, 15
_EXPONENT_FROM = 1e8
_MIN_RATIO = 0.001

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red", "hint": "cyan"}
_SHOWN_VALUES = 3
_MIN_SAMPLES_WIDTH = 16


def open_console() -> Console:
    console = Console(highlight=False)
    if isinstance(console.file, io.TextIOWrapper):
        console.file.reconfigure(errors="backslashreplace")
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    return console


def working(task: str) -> AbstractContextManager[object]:
    """A spinner on standard error, if that is a terminal."""
    return Console(stderr=True).status(task) if sys.stderr.isatty() else nullcontext()


def to_json(report: msgspec.Struct) -> str:
    """msgspec turns an overflowed number into null, and then `json` escapes terminal controls."""
    return json.dumps(msgspec.json.decode(msgspec.json.encode(report)), indent=2)


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def width_of(content: str) -> int:
    return cell_len(printable(content))


def table_width(rows: Sequence[Row]) -> int:
    widths = [max(len(heading), *(width_of(row[heading]) for row in rows)) for heading in _headings(rows)]
    return sum(widths) + COLUMN_GAP * (len(widths) - 1)


def fit_table(rows: Sequence[Row], width: int, numeric: Collection[str] = ()) -> RenderableType:
    """Lay the rows out as a table, or as a list if a table would be too wide. No text is cut off."""
    if table_width(rows) > width:
        return Group(*(part for row in rows for part in _list_item(row, numeric)))
    first, *others = headings = _headings(rows)
    columns = (Column(each, justify="right" if each in numeric else "left") for each in headings)
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(text(row[first], "cyan"), *(text(row[each]) for each in others))
    return table


def fit_list(items: Sequence[str], width: int) -> str:
    """Join as many of the items as fit, and at least one."""
    while len(items) > 1 and width_of(", ".join(items)) > width:
        items = items[:-1]
    return ", ".join(items)


def _headings(rows: Sequence[Row]) -> list[str]:
    """Return the headings of the columns that are not empty."""
    return [heading for heading in rows[0] if any(row[heading] for row in rows)]


def _list_item(row: Row, numeric: Collection[str]) -> Iterator[RenderableType]:
    (heading, name), *cells = ((heading, cell) for heading, cell in row.items() if heading != "histogram")
    title = text(f"{heading} {name}" if heading in numeric else name, "cyan")
    yield Text.assemble(title, " " * COLUMN_GAP, row["histogram"]) if row.get("histogram") else title
    details = [
        text(cell) if heading in _UNLABELLED_HEADINGS else Text.assemble((f"{heading} ", "dim"), text(cell))
        for heading, cell in cells
        if cell
    ]
    yield Padding(Text(", ").join(details), (0, 0, 0, COLUMN_GAP), expand=False)


def number(value: float | None, spread: float = 0) -> str:
    """Format with four digits, or with more if the spread is small compared with the value."""
    if value is None or isinstance(value, int):
        return "" if value is None else str(value)
    digits = _DIGITS
    if 1 < abs(value) < 10**_MAX_DIGITS:
        digits = max(digits, len(str(round(abs(value)))))
    if 0 < spread < abs(value):
        digits = max(digits, math.ceil(math.log10(abs(value) / spread)) + 2)
    return f"{value:.{min(digits, _MAX_DIGITS)}g}"


def short_number(value: float | None) -> str:
    """Like `number`, but a large value is written with an exponent."""
    return number(value) if value is None or abs(value) < _EXPONENT_FROM else f"{value:.{_DIGITS}g}"


def percent(ratio: float) -> str:
    """Format a ratio. One that is close to 0% or 100% is never rounded to it."""
    if 0 < ratio < _MIN_RATIO:
        return f"<{_MIN_RATIO:.1%}"
    if 1 - _MIN_RATIO < ratio < 1:
        return f">{1 - _MIN_RATIO:.1%}"
    return f"{round(100 * ratio, 1):g}%"


class Binary(msgspec.Struct):
    """Bytes that are not UTF-8."""

    content: bytes = msgspec.field(name="base64")


def plain_values(batch: Batch, feature: Feature) -> list[Any]:
    """Return a Python value for each row. Arrays are lists, and a null that has no `fill` is None."""

    def masked(values: list[Any], mask: str | None) -> list[Any]:
        if mask is None or feature.fill is not None:
            return values
        present = batch.cells(mask).tolist()
        return [value if kept else None for value, kept in zip(values, present, strict=True)]

    values, row_splits = batch[feature.name]
    if feature.dtype == DType.FLOAT32:  # Through text, or a float32 0.1 would show as 0.10000000149.
        values = values.astype(str).astype(float)
    nested = masked(list(map(_plain, values.tolist())), feature.mask)
    for level, splits in reversed(list(zip(feature.levels, row_splits, strict=True))):
        nested = masked([nested[start:end] for start, end in pairwise(splits.tolist())], level.mask)
    return nested


def _plain(value: bytes | float) -> Binary | str | float:
    if not isinstance(value, bytes):
        return value if math.isfinite(value) else str(value)  # JSON has no such numbers.
    try:
        return value.decode()
    except UnicodeDecodeError:
        return Binary(value)


def preview(value: Any) -> str:
    """Return the start of a value as text. The whole of it may be megabytes long."""
    match value:
        case list():
            text = ""
            for item in value:
                if len(text) > _PREVIEW_CHARACTERS:
                    return f"[{text}, ...]"
                text += (", " if text else "") + preview(item)
            return f"[{text}]"
        case Binary():
            return f"<{byte_size(len(value.content))}>"
        case str():
            return value[:_PREVIEW_CHARACTERS] + "..." * (len(value) > _PREVIEW_CHARACTERS) or '""'
        case None:
            return "null"
    return str(value).lower()


def show_findings(items: Iterable[Finding | TopicSample | Hint]) -> list[Finding]:
    """Print each result of `check` as it arrives, then a count. Return the failures."""
    console, findings = open_console(), []
    for item in items:
        if isinstance(item, Finding):
            findings.append(item)
            console.print(_status_line(item.status, item), soft_wrap=True)
        elif isinstance(item, Hint):
            console.print(_status_line("hint", item), soft_wrap=True)
        else:
            console.print(Text(), fit_table(_feature_rows(item.batch, console.width), console.width), Text())
    failures = [each for each in findings if each.status == "failed"]
    warnings = counted(sum(each.status == "warning" for each in findings), "warning")
    console.print(Text(), text(f"{counted(len(failures), 'failure')} and {warnings}.", "bold"), sep="\n")
    return failures


def _status_line(status: str, item: Finding | Hint) -> Text:
    return Text.assemble(
        (f"{status:<8}", _COLOURS[status]), text(f"{item.subject}: ", "bold"), text(item.text)
    )


def _feature_rows(batch: Batch, width: int) -> list[Row]:
    """Return a row for each feature, with as many sample values as fit.

    A mask that is named after its feature gets no row. It shows as "yes" under `nullable`.
    """
    own_masks = {f"{each.name}-present" for each in batch.features}
    features = [each for each in batch.features if not (each.is_mask and each.name in own_masks)]
    samples = [_distinct_previews(batch, feature) for feature in features]
    rows = [_feature_row(feature) for feature in features]
    room = max(width - table_width(rows) - COLUMN_GAP, _MIN_SAMPLES_WIDTH)
    for row, values in zip(rows, samples, strict=True):
        cell = text(fit_list(values, room))
        cell.truncate(room, overflow="ellipsis")
        row["samples"] = cell.plain
    return rows


def _feature_row(feature: Feature) -> Row:
    is_nullable = not feature.is_mask and any([feature.mask, *(level.mask for level in feature.levels)])
    return {
        "feature": feature.name,
        "type": feature.dtype,
        "shape": f"[{', '.join(str(level.size or '*') for level in feature.levels)}]",
        "nullable": "yes" if is_nullable else "no",
    }


def _distinct_previews(batch: Batch, feature: Feature) -> list[str]:
    return list(dict.fromkeys(map(preview, plain_values(batch, feature))))[:_SHOWN_VALUES]
