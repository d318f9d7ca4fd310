"""Parses JSON bodies into Python values, within the limits. Integers of any size stay exact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from headrace.config import Limits
from headrace.decode.driver import too_large
from headrace.decode.format import Bodies
from headrace.errors import Fault, Reason
from headrace.features.naming import MAX_NESTING
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import load

_parse = msgspec.json.Decoder().decode
_UNPARSABLE = (msgspec.DecodeError, UnicodeDecodeError)
_SYNTAX_REASONS = {"truncated": Reason.TRUNCATED, "trailing characters": Reason.TRAILING_BYTES}

_OK, _TOO_DEEP, _TOO_LARGE = range(3)

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'"\\,{}'
_BRACKET_TO_BRACE = ord("{") - ord("[")

# About what Python takes for a parsed value, and for a list or a dict besides.
_VALUE_BYTES, _CONTAINER_BYTES = 32, 64

Conversion = Callable[[list[Any]], list[Any]]
"""From parsed values to as many others."""


@dataclass
class ConvertedBodies(Bodies):
    """Bodies whose writers spell some values in their own way."""

    conversions: Sequence[Conversion | None]
    """For each plan, what its documents go through once they are parsed."""

    def convert(self, indexes: Ints, documents: list[Any]) -> None:
        plans = self.plans[indexes]
        for plan, conversion in enumerate(self.conversions):
            if conversion and (places := np.flatnonzero(plans == plan).tolist()):
                converted = conversion([documents[place] for place in places])
                for place, document in zip(places, converted, strict=True):
                    documents[place] = document


def parse_json(text: bytes) -> Any:
    _, documents, faults = parse_bodies(Bodies.join([text]), np.arange(1), Limits())
    if faults:
        raise Fault(faults[0].reason, faults[0].detail)  # The cached one would collect tracebacks.
    return documents[0]


def parse_bodies(bodies: Bodies, indexes: Ints, limits: Limits) -> tuple[Ints, list[Any], dict[int, Fault]]:
    """Return (the indexes of the bodies that parse, their documents, the others' faults)."""
    over_limit = _limit_faults(bodies, indexes, limits)
    indexes = _without(indexes, over_limit)
    spans = map(slice, bodies.starts[indexes].tolist(), bodies.ends[indexes].tolist())
    parsed = map(_parse, map(bodies.data.__getitem__, spans))
    documents: list[Any] = []
    faults: dict[int, Fault] = {}
    while True:
        try:
            documents.extend(parsed)  # It keeps what it has so far, and `parsed` goes on after the failure.
            break
        except _UNPARSABLE as error:
            faults[int(indexes[len(documents) + len(faults)])] = _syntax_fault(error)
    indexes = _without(indexes, faults)
    if isinstance(bodies, ConvertedBodies):
        bodies.convert(indexes, documents)
    return indexes, documents, faults | over_limit


def _without(indexes: Ints, faults: dict[int, Fault]) -> Ints:
    return indexes[np.isin(indexes, list(faults), invert=True)] if faults else indexes


def _syntax_fault(error: Exception) -> Fault:
    if isinstance(error, UnicodeDecodeError):
        return _cached_fault("the JSON is not UTF-8")
    return _cached_fault(str(error))


@lru_cache(maxsize=1024)
def _cached_fault(detail: str) -> Fault:
    """Making a Fault costs more than failing to parse, and bad messages tend to fail alike."""
    reasons = (reason for words, reason in _SYNTAX_REASONS.items() if words in detail)
    return Fault(next(reasons, Reason.MALFORMED), detail)


def _limit_faults(bodies: Bodies, indexes: Ints, limits: Limits) -> dict[int, Fault]:
    """Find the bodies that are too deep or too large, before they are parsed.

    The parser's own limit on nesting is what is left of Python's stack, which differs from one caller to the
    next. It has none on memory, though a text such as `[{},{},...]` takes many times its size once parsed.
    """
    statuses = np.empty(len(indexes), np.int64)
    starts, ends = bodies.starts[indexes], bodies.ends[indexes]
    _check_limits(as_bytes(bodies.data), starts, ends, int(limits.decoded_size), statuses)
    too_deep = Fault(Reason.OVER_LIMIT, f"the JSON is nested past the limit of {MAX_NESTING} levels")
    return {
        int(indexes[at]): too_deep if statuses[at] == _TOO_DEEP else too_large(limits)
        for at in np.flatnonzero(statuses != _OK)
    }


@helper
def _count_openings(data: Bytes, start: int, end: int) -> int:
    count = 0
    for pos in range(start, end):
        count += load(data, pos, np.uint8) | _BRACKET_TO_BRACE == _OPEN
    return count


@helper
def _scan(data: Bytes, pos: int, end: int, bytes_left: int) -> int:
    depth, in_string = 0, False
    while pos < end and depth <= MAX_NESTING and bytes_left >= 0:
        byte = load(data, pos, np.uint8)
        pos += 1 + (byte == _BACKSLASH)
        in_string ^= byte == _QUOTE
        if not in_string:
            opens = int(byte | _BRACKET_TO_BRACE == _OPEN)
            depth += opens - int(byte | _BRACKET_TO_BRACE == _CLOSE)
            bytes_left -= opens * _CONTAINER_BYTES + int(byte == _COMMA) * _VALUE_BYTES
    return _TOO_DEEP if depth > MAX_NESTING else _TOO_LARGE if bytes_left < 0 else _OK


@kernel
def _check_limits(data: Bytes, starts: Ints, ends: Ints, limit_bytes: int, statuses: Ints) -> None:
    for body in range(len(starts)):
        start, end = starts[body], ends[body]
        # Counting brackets is many times quicker than a full scan, and is enough for most messages.
        is_small = (end - start) * _CONTAINER_BYTES <= limit_bytes
        is_safe = is_small and _count_openings(data, start, end) <= MAX_NESTING
        statuses[body] = _OK if is_safe else _scan(data, start, end, limit_bytes)
