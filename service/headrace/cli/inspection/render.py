"""Shows a report in a terminal of any width. Every cell is a Text, so none is read as markup."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from headrace.cli.inspection.cells import ASCII_BARS, BARS, bars, number, preview, share
from headrace.cli.inspection.report import Report, Totals
from headrace.text import byte_size, counted, printable

Row = dict[str, str]
"""Cells by their heading."""

_GAP = 2
_SAMPLE_WIDTH = 24
_MOST_LISTED = 8
_LEFT_ALIGNED = {"split", "feature", "type", "histogram", "notes", "skipped", "reason", "example", "format"}
_LEFT_ALIGNED |= {"added", "writer schemas"}
_BARE_IN_A_LIST = {"type", "notes"}


def show(report: Report) -> None:
    console = Console(highlight=False)
    if isinstance(console.file, io.TextIOWrapper):
        console.file.reconfigure(errors="backslashreplace")
    heights = ASCII_BARS if console.options.ascii_only else BARS
    sections = {
        f"Splits, by {report.split_by}": _fitted(_splits(report), console.width),
        "Partitions": _fitted(_partitions(report), console.width),
        "Schema versions": _fitted(_versions(report), console.width),
        "Features": _fitted([_feature(*each, heights) for each in report.features.items()], console.width),
        "Sample rows": _samples(report.samples, console.width),
        "Dead letters": _fitted(_dead_letters(report), console.width),
    }
    console.print(_text(report.topic, "bold"), *map(_text, _overview(report)), sep="\n")
    for title, section in sections.items():
        if section is not None:
            console.print(Text(), _text(title, "bold"), sep="\n")
            console.print(section)
    for problem in report.problems:
        console.print(Text(), _text(f"warning: {problem}. Run `headrace verify`.", "yellow"), sep="\n")


def _overview(report: Report) -> Iterator[str]:
    yield report.location
    stored = byte_size(report.bytes) + ("" if report.compression == "none" else f", {report.compression}")
    folders = "" if report.folders == "none" else f", in folders by {report.folders}"
    yield f"{counted(report.records, 'record')} in {counted(report.shards, 'shard')} ({stored}){folders}"
    if report.first_time and report.last_time:
        yield f"From {report.first_time:%Y-%m-%d %H:%M:%S} to {report.last_time:%Y-%m-%d %H:%M:%S} UTC"
    if report.expired_shards:
        yield f"Left out: {counted(report.expired_shards, 'expired shard')}"
    if not report.versions:
        yield "No features yet: the dataset awaits the topic's first good message"
    if not report.dead_letters:
        yield "No dead letters"


def _amounts(totals: Totals) -> Row:
    return {"records": f"{totals.records:,}", "shards": f"{totals.shards:,}", "size": byte_size(totals.bytes)}


def _splits(report: Report) -> list[Row]:
    return [
        {
            "split": split.name,
            "share": share(split.records / report.records) if report.records else "",
            "target": share(split.fraction),
            **_amounts(split),
        }
        for split in report.splits
    ]


def _partitions(report: Report) -> list[Row]:
    rows = []
    for each in report.partitions:
        skipped = each.skipped | {"lost to retention": sum(end - start for start, end in each.gaps)}
        offsets = f"{each.first_offset} to {each.next_offset - 1}"
        rows.append(
            {
                "partition": str(each.partition),
                "offsets": offsets if each.first_offset < each.next_offset else "none",
                **_amounts(each),
                "skipped": ", ".join(f"{count:,} {kind}" for kind, count in skipped.items() if count),
            }
        )
    return rows


def _versions(report: Report) -> list[Row]:
    return [
        {
            "version": str(each.version),
            "format": each.format,
            "features": f"{each.features:,}",
            "records": f"{each.records:,}",
            "writer schemas": _listed(each.writer_schemas),
            "added": _listed(each.added),
        }
        for each in report.versions
    ]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _feature(name: str, fields: dict[str, Any], heights: str) -> Row:
    low, high, variance, histogram = (fields[key] for key in ("min", "max", "variance", "histogram"))
    spread = 0 if low is None else high - low
    return {
        "feature": name,
        "type": fields["type"].replace(" or null", "?"),
        "null": share(fields["null_ratio"]) if fields["null_ratio"] else "",
        "min": number(low, spread),
        "mean": number(fields["mean"], spread),
        "max": number(high, spread),
        "std": "" if variance is None else number(math.sqrt(variance)),
        "histogram": bars(histogram["counts"], heights) if spread else "",
        "notes": ", ".join(_notes(fields)),
    }


def _notes(fields: dict[str, Any]) -> Iterator[str]:
    if fields["nans"]:
        yield f"{fields['nans']:,} NaN"
    if fields["infinities"]:
        yield f"{fields['infinities']:,} infinite"
    sizes = [(each, "item") for each in fields["lengths"] if "*" in fields["type"]]
    for lengths, unit in [*sizes, (fields["byte_lengths"], "byte")]:
        if lengths and lengths["count"]:
            least = "" if lengths["min"] == lengths["max"] else f"{lengths['min']:,} to "
            yield least + counted(lengths["max"], unit)


def _dead_letters(report: Report) -> list[Row]:
    rows = []
    for group in report.dead_letters:
        letter = group.example
        example = f"partition {letter.partition} offset {letter.offset}: {letter.detail}" if letter else ""
        rows.append({"reason": group.reason, "count": f"{group.count:,}", "example": example})
    return rows


def _samples(samples: list[dict[str, Any]], width: int) -> Table | None:
    """A column for each row, as many as there is room for."""
    if not samples or not samples[0]:
        return None
    name_width = min(max(cell_len(printable(name)) for name in samples[0]), width // 2)
    shown = samples[: max((width - name_width) // (_SAMPLE_WIDTH + _GAP), 1)]
    most = (width - name_width) // len(shown) - _GAP
    columns = [Column(no_wrap=True, max_width=most) for _ in shown]
    table = Table.grid(Column(overflow="fold", width=name_width), *columns, padding=(0, _GAP))
    for name in samples[0]:
        table.add_row(
            _text(name, "cyan"), *(_text(preview(row[name]) if name in row else "") for row in shown)
        )
    return table


def _fitted(rows: list[Row], width: int) -> RenderableType | None:
    """A table, or a list where that would be too wide. Either way nothing is cut."""
    if not rows:
        return None
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    widths = [max(len(heading), *(cell_len(printable(row[heading])) for row in rows)) for heading in headings]
    if sum(widths) + _GAP * (len(widths) - 1) > width:
        return Group(*(part for row in rows for part in _list_item(row)))
    columns = (Column(each, justify="left" if each in _LEFT_ALIGNED else "right") for each in headings)
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(_text(row[headings[0]], "cyan"), *(_text(row[each]) for each in headings[1:]))
    return table


def _list_item(row: Row) -> Iterator[RenderableType]:
    (heading, name), *cells = ((heading, cell) for heading, cell in row.items() if heading != "histogram")
    title = _text(name if heading in _LEFT_ALIGNED else f"{heading} {name}", "cyan")
    yield Text.assemble(title, "  ", row["histogram"]) if row.get("histogram") else title
    details = [cell if heading in _BARE_IN_A_LIST else f"{heading} {cell}" for heading, cell in cells if cell]
    yield Padding(_text(", ".join(details)), (0, 0, 0, _GAP), expand=False)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
