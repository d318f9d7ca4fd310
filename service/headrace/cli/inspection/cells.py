"""Short texts for numbers and histograms."""

import math
from collections.abc import Sequence

BARS = " ▁▂▃▄▅▆▇█"
ASCII_BARS = " .:-=+*#@"

_DIGITS, _MOST_DIGITS = 4, 15
_LONG = 1e8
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


def short_number(value: float | None) -> str:
    """Like `number`, but an exponent takes the place of many digits."""
    return number(value) if value is None or abs(value) < _LONG else f"{value:.{_DIGITS}g}"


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
