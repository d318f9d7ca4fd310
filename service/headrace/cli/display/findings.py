"""Shows what `headrace check` finds, as it finds it."""

from collections.abc import Iterable

from rich.text import Text

from headrace.check.findings import Finding, Sample
from headrace.cli.display.terminal import GAP, Row, fitted, open_console, table_width, text, width_of
from headrace.cli.display.values import plain_values, preview
from headrace.features.batch import Batch
from headrace.features.feature import Feature
from headrace.text import counted

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_SHOWN_VALUES = 3
_LEAST_ROOM = 16


def show(items: Iterable[Finding | Sample]) -> list[Finding]:
    """Return the failures."""
    console, findings = open_console(), []
    for item in items:
        if isinstance(item, Finding):
            findings.append(item)
            verdict = (f"{item.verdict:<8}", _COLOURS[item.verdict])
            line = Text.assemble(verdict, text(f"{item.subject}: ", "bold"), text(item.text))
            console.print(line, soft_wrap=True)
        else:
            console.print(Text(), fitted(_rows(item.batch, console.width), console.width), Text())
    failures = [each for each in findings if each.verdict == "failed"]
    warnings = counted(sum(each.verdict == "warning" for each in findings), "warning")
    console.print(Text(), text(f"{counted(len(failures), 'failure')} and {warnings}.", "bold"), sep="\n")
    return failures


def _rows(batch: Batch, width: int) -> list[Row]:
    """With as many samples as there is room for. A mask named after its feature is just a "yes"."""
    own_masks = {f"{each.name}-present" for each in batch.features}
    features = [each for each in batch.features if not (each.is_mask and each.name in own_masks)]
    samples = [_different_values(batch, feature) for feature in features]
    rows = [_described(feature) for feature in features]
    room = max(width - table_width(rows) - GAP, _LEAST_ROOM)
    for row, values in zip(rows, samples, strict=True):
        while len(values) > 1 and width_of(", ".join(values)) > room:
            values.pop()
        cell = text(", ".join(values))
        cell.truncate(room, overflow="ellipsis")
        row["samples"] = cell.plain
    return rows


def _described(feature: Feature) -> Row:
    is_nullable = not feature.is_mask and any([feature.mask, *(level.mask for level in feature.levels)])
    return {
        "feature": feature.name,
        "type": feature.dtype,
        "shape": f"[{', '.join(str(level.size or '*') for level in feature.levels)}]",
        "nullable": "yes" if is_nullable else "no",
    }


def _different_values(batch: Batch, feature: Feature) -> list[str]:
    return list(dict.fromkeys(map(preview, plain_values(batch, feature))))[:_SHOWN_VALUES]
