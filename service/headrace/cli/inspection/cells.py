"""Short texts for numbers, values and histograms."""

import math
from collections.abc import Sequence
from typing import Any

from headrace.text import printable

BARS = " ▁▂▃▄▅▆▇█"
ASCII_BARS = " .:-=+*#@"

_DIGITS, _MOST_DIGITS = 4, 15
_PREVIEW_CHARACTERS = 60
_LEAST_SHARE = 0.001


def number(value: float | None, spread: float = 0) -> str:
    """Four digits, or as many more as it takes to show a spread that is small beside the value."""
    if value is None or isinstance(value, int):
        return "" if value is None else str(value)
    digits = _DIGITS
    if 1 < abs(value) < 10**_MOST_DIGITS:
        digits = max(digits, len(str(round(abs(value)))))
    if 0 < spread < abs(value):
        digits = max(digits, math.ceil(math.log10(abs(value) / spread)) + 2)
    return f"{value:.{min(digits, _MOST_DIGITS)}g}"


def share(ratio: float) -> str:
    """A share that is nearly none or nearly all is not rounded to either."""
    if 0 < ratio < _LEAST_SHARE:
        return f"<{_LEAST_SHARE:.1%}"
    if 1 - _LEAST_SHARE < ratio < 1:
        return f">{1 - _LEAST_SHARE:.1%}"
    return f"{round(100 * ratio, 1):g}%"


def bars(counts: Sequence[int], heights: str) -> str:
    """Only an empty bin is blank, so that outliers show."""
    return "".join(heights[math.ceil(count / max(counts) * (len(heights) - 1))] for count in counts)


def preview(value: Any) -> str:
    """The start of a sample value, which may be megabytes long."""
    if isinstance(value, list):
        text = ""
        for item in value:
            if len(text) > _PREVIEW_CHARACTERS:
                return f"[{text}, ...]"
            text += (", " if text else "") + preview(item)
        return f"[{text}]"
    if isinstance(value, str):
        return printable(value[:_PREVIEW_CHARACTERS]) + ("..." if len(value) > _PREVIEW_CHARACTERS else "")
    if value is None:
        return "null"
    return str(value) if isinstance(value, int) else f"{value:.7g}"
