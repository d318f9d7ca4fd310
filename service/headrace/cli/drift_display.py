"""Shows the report of `drift` in a terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from headrace.cli.display import COLUMN_GAP, Row, fit_table, number, open_console, percent, preview, text
from headrace.drift.compare import (
    CATEGORIES,
    DECIMALS,
    ONE_VALUE,
    DriftReport,
    FeatureDrift,
    Measure,
    time_text,
)
from headrace.text import counted

_NUMERIC = {"distance", "limit", "baseline", "now"}
_MEDIAN = "p50"


def show_drift(report: DriftReport) -> None:
    console = open_console()
    console.print(text(report.topic, "bold"), *map(text, _overview(report)), sep="\n")
    for feature in report.features:
        for part in _drifted_measures(feature, console.width):
            console.print(part)
    if steady := [_summary(each) for each in report.features if each.measures and not each.drifted]:
        console.print(Text(), text("Within their limits", "bold"), sep="\n")
        console.print(fit_table(steady, console.width, _NUMERIC))
    notes = [*map(text, _notes(report)), *(text(f"warning: {each}", "yellow") for each in report.warnings)]
    if notes:
        console.print(Text(), *notes, sep="\n", soft_wrap=not console.is_terminal)
    console.print(Text(), _verdict(report), sep="\n", soft_wrap=not console.is_terminal)


def _overview(report: DriftReport) -> Iterator[str]:
    until = f", up to {time_text(report.baseline_last_time)}" if report.baseline_last_time else ""
    since = f", since {time_text(report.start_time)}" if report.start_time else ""
    yield report.location
    sampled = counted(report.baseline_sampled_rows, "sampled row")
    yield f"Baseline: {sampled} of {report.baseline_topic}{until}"
    yield f"Now: {counted(report.sampled_rows, 'sampled row')}{since}"


def _drifted_measures(feature: FeatureDrift, width: int) -> Iterator[RenderableType]:
    drifted = {each.name: each for each in feature.measures if each.drifted}
    if CATEGORIES in drifted:
        drifted.pop(ONE_VALUE, None)  # It has the same table.
    for measure in drifted.values():
        yield Text()
        finding = f": {measure.name}, distance {measure.distance:.2f} (limit {measure.limit:.2f})"
        yield Text.assemble(text(feature.name, "bold red"), finding)
        table = fit_table(_side_by_side(measure), width - COLUMN_GAP, _NUMERIC)
        yield Padding(table, (0, 0, 0, COLUMN_GAP), expand=False)


def _has_percentiles(measure: Measure) -> bool:
    return measure.name not in (CATEGORIES, ONE_VALUE) and _MEDIAN in measure.baseline


def _side_by_side(measure: Measure) -> list[Row]:
    sides = {"baseline": measure.baseline, "now": measure.current}
    spreads = {heading: max(side.values()) - min(side.values()) for heading, side in sides.items()}

    def cell(heading: str, key: str) -> str:
        value = sides[heading][key]
        return number(value, spreads[heading]) if _has_percentiles(measure) else percent(value)

    return [
        {"": preview(key)} | {heading: cell(heading, key) for heading in sides} for key in measure.baseline
    ]


def _summary(feature: FeatureDrift) -> Row:
    """The worst measure, with the median or the share that has changed most."""
    measure = feature.measures[0]
    keys = list(measure.baseline)
    if _has_percentiles(measure):
        key = _MEDIAN
    else:
        key = max(keys, key=lambda each: round(abs(measure.baseline[each] - measure.current[each]), DECIMALS))
    row = _side_by_side(measure)[keys.index(key)]
    return {
        "feature": feature.name,
        "measure": measure.name,
        "distance": f"{measure.distance:.2f}",
        "limit": f"{measure.limit:.2f}",
        "at": "" if keys == [measure.name] else row.pop(""),
        "baseline": row["baseline"],
        "now": row["now"],
    }


def _notes(report: DriftReport) -> Iterator[str]:
    lists = {
        "Removed": report.removed,
        "Changed type": [f"{name} ({was} to {now})" for name, (was, now) in report.retyped.items()],
        "Added, and so not compared": report.added,
        "Always moving, so their values are not compared": [
            f"{each.name} ({each.moving})" for each in report.features if each.moving
        ],
        "Ignored": report.ignored,
    }
    return (f"{title}: {', '.join(names)}" for title, names in lists.items() if names)


def _verdict(report: DriftReport) -> Text:
    if not report.drifted:
        return text("No feature has drifted.", "bold green")
    return text(
        f"Drift in {counted(len(report.drifted), 'feature')}: {', '.join(report.drifted)}", "bold red"
    )
