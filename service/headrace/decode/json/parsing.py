"""JSON text to Python values. Integers of any size stay exact."""

from typing import Any

import msgspec
import numpy as np

from headrace.decode.format import Bodies
from headrace.errors import Fault, Reason
from headrace.kernels.jit import Ints

_parse = msgspec.json.Decoder().decode
_UNPARSABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_SYNTAX_REASONS = {"truncated": Reason.TRUNCATED, "trailing characters": Reason.TRAILING_BYTES}


def parse_json(text: bytes) -> Any:
    try:
        return _parse(text)
    except _UNPARSABLE as error:
        raise _syntax_fault(error) from None


def parse_bodies(bodies: Bodies, indexes: Ints) -> tuple[Ints, list[Any], dict[int, Fault]]:
    """Return (the indexes of the bodies that parse, their documents, the others' faults)."""
    spans = map(slice, bodies.starts[indexes].tolist(), bodies.ends[indexes].tolist())
    parsed = map(_parse, map(bodies.data.__getitem__, spans))
    documents: list[Any] = []
    faults: dict[int, Fault] = {}
    while True:
        try:
            documents.extend(parsed)  # It keeps what it has so far, and `parsed` goes on after the failure.
            return indexes[np.isin(indexes, list(faults), invert=True)], documents, faults
        except _UNPARSABLE as error:
            faults[int(indexes[len(documents) + len(faults)])] = _syntax_fault(error)


def _syntax_fault(error: Exception) -> Fault:
    if isinstance(error, RecursionError):
        return Fault(Reason.OVER_LIMIT, "the JSON is nested too deeply to parse")
    if isinstance(error, UnicodeDecodeError):
        return Fault(Reason.MALFORMED, "the JSON is not UTF-8")
    reasons = (reason for words, reason in _SYNTAX_REASONS.items() if words in str(error))
    return Fault(next(reasons, Reason.MALFORMED), str(error))
