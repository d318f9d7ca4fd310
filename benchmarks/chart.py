"""Draws records per CPU-second as bars, a panel for each workload."""

from collections.abc import Iterator, Mapping

from benchmarks.measure import Result

_PANEL_WIDTH, _PANEL_HEIGHT, _COLUMNS = 455, 126, 2
_LABEL_WIDTH, _LONGEST_BAR, _ROW_HEIGHT, _MARGIN = 104, 240, 22, 16
_OURS, _THEIRS = "#0b7a8a", "#a9b7bd"


def chart(workloads: Mapping[str, Mapping[str, Result]]) -> str:
    """An SVG. Each panel has a scale of its own, and its first contender stands out."""
    width, height = _COLUMNS * _PANEL_WIDTH, -(-len(workloads) // _COLUMNS) * _PANEL_HEIGHT + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13" fill="#1c2b31">',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
    ]
    for index, (name, results) in enumerate(workloads.items()):
        row, column = divmod(index, _COLUMNS)
        corner = f"{column * _PANEL_WIDTH + _MARGIN} {row * _PANEL_HEIGHT + 2 * _MARGIN}"
        parts += [f'<g transform="translate({corner})">', *_panel(name, results), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(title: str, results: Mapping[str, Result]) -> Iterator[str]:
    yield f'<text><tspan font-weight="bold">{title}</tspan>, records per CPU-second</text>'
    rates = {name: result.per_cpu_second.median for name, result in results.items()}
    for row, (name, rate) in enumerate(rates.items(), 1):
        y, length = row * _ROW_HEIGHT, max(1, round(_LONGEST_BAR * rate / max(rates.values())))
        colour = _OURS if row == 1 else _THEIRS
        yield f'<text y="{y}">{name}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{y - 12}" width="{length}" height="15" rx="2" fill="{colour}"/>'
        yield f'<text x="{_LABEL_WIDTH + length + 6}" y="{y}">{float(f"{rate:.3g}"):,.0f}</text>'
