"""Shows the report of `inspect` in a terminal."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from headrace.cli.display import (
    COLUMN_GAP,
    Row,
    fit_list,
    fit_table,
    number,
    open_console,
    percent,
    preview,
    short_number,
    table_width,
    text,
    width_of,
)
from headrace.cli.inspect_report import ChangeTotals, DatasetReport, JoinInputs, Totals
from headrace.config.values import SECONDS_PER_UNIT
from headrace.drift.baseline import SHOWN_PERCENTILES
from headrace.shards.log.entry import lost_offsets
from headrace.shards.log.paths import REPLAYED
from headrace.steps.row_steps import DROPPING_STEPS
from headrace.text import byte_size, counted

_SAMPLE_WIDTH = 24
_MAX_LISTED = 8
_FREQUENT_VALUES = 5
_NUMERIC = {"share", "target", "partition", "offsets", "records", "shards", "size", "version", "features"}
_NUMERIC |= {"rows taken", "null", "min", "mean", "max", "std", "count", "distinct"}
_NUMERIC |= {f"p{each}" for each in SHOWN_PERCENTILES}

_BARS = " ▁▂▃▄▅▆▇█"
_ASCII_BARS = " .:-=+*#@"


def show_report(report: DatasetReport) -> None:
    console = open_console()
    width, heights = console.width, _ASCII_BARS if console.options.ascii_only else _BARS

    def table(rows: list[Row]) -> RenderableType | None:
        return fit_table(rows, width, _NUMERIC) if rows else None

    rows = report.baseline.sampled_rows if report.baseline else 0
    sampled = f", in a sample of {counted(rows, 'row')}" if rows < report.records else ""
    sections = {
        "Join": table(_join(report.join)) if report.join else None,
        f"Splits, by {report.split_by}": table(_splits(report)),
        "Partitions": table(_partitions(report)),
        "Schema versions": table(_versions(report)),
        "Row steps": table(_steps(report)),
        "Features": table(_features(report, width, heights)),
        f"Percentiles{sampled}": table(_percentiles(report, width)),
        f"Frequent values{sampled}": table(_frequent_values(report, width)),
        "Sample rows": _samples(report.samples, width),
        "Dead letters": table(_dead_letters(report)),
    }
    console.print(text(report.topic, "bold"), *map(text, _overview(report)), sep="\n")
    for title, section in sections.items():
        if section is not None:
            console.print(Text(), text(title, "bold"), sep="\n")
            console.print(section)
    for problem in report.problems:
        console.print(Text(), text(f"warning: {problem}. Run `headrace verify`.", "yellow"), sep="\n")


def _overview(report: DatasetReport) -> Iterator[str]:
    yield report.location
    unusual = [each for each in (report.file_format, report.compression) if each not in ("tfrecord", "none")]
    stored = ", ".join([byte_size(report.bytes), *unusual])
    folders = "" if report.folders == "none" else f", in folders by {report.folders}"
    yield f"{counted(report.records, 'record')} in {counted(report.shards, 'shard')} ({stored}){folders}"
    if report.first_time and report.last_time:
        by = f", by {report.time}" if report.time else ""
        yield f"From {report.first_time:%Y-%m-%d %H:%M:%S} to {report.last_time:%Y-%m-%d %H:%M:%S} UTC{by}"
    if report.time_fallbacks:
        yield f"{counted(report.time_fallbacks, 'record')} took Kafka's time, for want of a usable one"
    if report.dropped_rows:
        dropped = (
            f"{counted(count, 'row')} {'by' if cause in DROPPING_STEPS else 'as'} `{cause}`"
            for cause, count in report.dropped_rows.items()
        )
        yield f"Dropped: {', '.join(dropped)}"
    if changes := ", ".join(_changes(report.changes)):
        yield f"Changes: {changes}"
    if report.expired_shards:
        yield f"Left out: {counted(report.expired_shards, 'expired shard')}"
    if not report.versions:
        yield "No features yet: the dataset awaits the topic's first good message"
    if not report.dead_letters:
        yield "No dead letters"


def _changes(changes: ChangeTotals) -> Iterator[str]:
    counts = {
        "replayed": (changes.replayed_records, 0),
        "erased": (changes.erased_records, changes.erased_dead_letters),
        "past `retain`": (changes.expired_records, changes.expired_dead_letters),
    }
    for outcome, (records, letters) in counts.items():
        nouns = {"record": records, "dead letter": letters}
        if parts := [counted(count, noun) for noun, count in nouns.items() if count]:
            yield f"{' and '.join(parts)} {outcome}"


def _total_cells(totals: Totals) -> Row:
    return {"records": f"{totals.records:,}", "shards": f"{totals.shards:,}", "size": byte_size(totals.bytes)}


def _join(join: JoinInputs) -> list[Row]:
    rows = [{"input": join.rows, "role": "rows", "key": "", "within": ""}]
    for role, inputs in (("label", join.labels), ("lookup", join.lookups)):
        for name, each in inputs.items():
            key = ", ".join(own if own == other else f"{own} = {other}" for own, other in each["key"].items())
            within = _duration(each["within_seconds"]) if "within_seconds" in each else ""
            rows.append({"input": name, "role": role, "key": key, "within": within})
    return rows


def _duration(seconds: float) -> str:
    """As a config would give it."""
    unit = next((name for name in ("d", "h", "m") if seconds % SECONDS_PER_UNIT[name] == 0), "s")
    return f"{seconds / SECONDS_PER_UNIT[unit]:.12g}{unit}"


def _splits(report: DatasetReport) -> list[Row]:
    return [
        {
            "split": split.name,
            "share": percent(split.records / report.records) if report.records else "",
            "target": percent(split.fraction),
            **_total_cells(split),
        }
        for split in report.splits
    ]


def _partitions(report: DatasetReport) -> list[Row]:
    rows = []
    for each in report.partitions:
        skipped = each.skipped | {"lost by Kafka": lost_offsets(each.gaps), "rewinds": len(each.rewinds)}
        taken = each.next_offset - each.first_offset
        offsets = f"{each.first_offset} to {each.next_offset - 1}" if taken > 0 else "none"
        rows.append(
            {
                "partition": "replayed" if each.partition == REPLAYED else str(each.partition),
                **({"rows taken": f"{taken:,}"} if report.join else {"offsets": offsets}),
                **_total_cells(each),
                "skipped": ", ".join(f"{kind}: {count:,}" for kind, count in skipped.items() if count),
            }
        )
    return rows


def _versions(report: DatasetReport) -> list[Row]:
    return [
        {
            "version": str(each.version),
            "format": each.format,
            "features": f"{each.features:,}",
            "records": f"{each.records:,}",
            "writer schemas": _abbreviated_list(each.writer_schemas),
            "added": _abbreviated_list(each.added),
            "made nullable": _abbreviated_list(each.made_nullable),
            "removed": _abbreviated_list(each.removed),
            "steps": ", ".join(each.steps),
        }
        for each in report.versions
    ]


def _steps(report: DatasetReport) -> list[Row]:
    """Those of the newest version."""
    steps = report.versions[-1].steps if report.versions else {}
    settings = {f"features.add.{name}": sql for name, sql in steps.get("add", {}).items()}
    settings |= {"where": steps.get("where")} | {
        f"sample.{key}": each for key, each in steps.get("sample", {}).items()
    }
    return [{"key": key, "value": " ".join(str(each).split())} for key, each in settings.items() if each]


def _abbreviated_list(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


def _features(report: DatasetReport, width: int, heights: str) -> list[Row]:
    """Return the most detailed table that fits. If none does, return the first, to be shown as a list."""
    rows = [_feature(name, fields, heights) for name, fields in report.features.items()]
    shortened = [
        row | {key: short_number(fields[key]) for key in ("min", "mean", "max")}
        for row, fields in zip(rows, report.features.values(), strict=True)
    ]
    tables = (rows, list(_stack_notes(rows)), list(_stack_notes(shortened)))
    return next((each for each in tables if each and table_width(each) <= width), rows)


def _stack_notes(rows: list[Row]) -> Iterator[Row]:
    """Narrow the table by moving the notes under the histogram, one to a line."""
    for row in rows:
        first, *others = [each for each in (row["histogram"], *row["notes"].split(", ")) if each] or [""]
        yield row | {"histogram": first, "notes": ""}
        yield from (dict.fromkeys(row, "") | {"histogram": each} for each in others)


def _feature(name: str, fields: dict[str, Any], heights: str) -> Row:
    low, high, variance, histogram = (fields[key] for key in ("min", "max", "variance", "histogram"))
    spread = 0 if low is None else high - low
    return {
        "feature": name,
        "type": fields["type"].replace(" or null", "?"),
        "null": percent(fields["null_ratio"]) if fields["null_ratio"] else "",
        "min": number(low, spread),
        "mean": number(fields["mean"], spread),
        "max": number(high, spread),
        "std": "" if variance is None else short_number(math.sqrt(variance)),
        "histogram": _histogram_bars(histogram["counts"], heights) if spread else "",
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


def _percentiles(report: DatasetReport, width: int) -> list[Row]:
    """With shorter numbers, if that is what makes the table fit."""
    exact, shortened = [], []
    for name, fields in report.features.items():
        if found := fields["percentiles"]:
            spread = max(found.values()) - min(found.values())
            exact.append({"feature": name} | {key: number(each, spread) for key, each in found.items()})
            shortened.append({"feature": name} | {key: short_number(each) for key, each in found.items()})
    return shortened if exact and table_width(shortened) <= width < table_width(exact) else exact


def _frequent_values(report: DatasetReport, width: int) -> list[Row]:
    """With as many values as fit, and at least one."""
    features = {name: fields for name, fields in report.features.items() if fields["top_values"]}
    rows = [{"feature": name, "distinct": f"{each['distinct']:,}"} for name, each in features.items()]
    room = width - table_width(rows) - COLUMN_GAP if rows else 0
    for row, fields in zip(rows, features.values(), strict=True):
        top = fields["top_values"][:_FREQUENT_VALUES]
        if top[0]["count"] == 1 and fields["distinct"] > len(top):
            row["most frequent"] = "(no value repeats)"
        else:
            row["most frequent"] = fit_list(
                [f"{preview(each['value'])} {percent(each['share'])}" for each in top], room
            )
    return rows


def _dead_letters(report: DatasetReport) -> list[Row]:
    rows, place = [], "row" if report.join else "offset"
    for group in report.dead_letters:
        letter = group.example
        example = f"partition {letter.partition} {place} {letter.offset}: {letter.detail}" if letter else ""
        rows.append({"reason": group.reason, "count": f"{group.count:,}", "example": example})
    return rows


def _samples(samples: list[dict[str, Any]], width: int) -> Table | None:
    """Show each sample row as a column, for as many rows as fit."""
    if not samples or not samples[0]:
        return None
    name_width = min(max(width_of(name) for name in samples[0]), width // 2)
    shown = samples[: max((width - name_width) // (_SAMPLE_WIDTH + COLUMN_GAP), 1)]
    most = (width - name_width) // len(shown) - COLUMN_GAP
    columns = [Column(no_wrap=True, max_width=most) for _ in shown]
    table = Table.grid(Column(overflow="fold", width=name_width), *columns, padding=(0, COLUMN_GAP))
    for name in samples[0]:
        table.add_row(text(name, "cyan"), *(text(preview(row[name])) for row in shown))
    return table


def _histogram_bars(counts: Sequence[int], heights: str) -> str:
    """Draw a character for each bin. Only an empty bin is blank, so that outliers show."""
    return "".join(heights[math.ceil(count / max(counts) * (len(heights) - 1))] for count in counts)
