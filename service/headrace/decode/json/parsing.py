"""Parses one JSON text into Python values, for commands and advice. Messages are decoded without it."""

import json
from typing import Any

from headrace.config import Limits
from headrace.decode.format import Bodies
from headrace.decode.json import scanner
from headrace.decode.json.tape import Tape
from headrace.errors import Fault, Reason


def parse_json(text: bytes) -> Any:
    """The scanner checks it first, so it has the syntax, the limits and the faults of a message."""
    tape, faults = Tape.empty().scan(Bodies.join([text]), Limits(), splits_rows=False)
    if faults:
        raise Fault(faults[0].reason, faults[0].detail)  # The cached one would collect tracebacks.
    if scanner.NOT_UTF8 in tape.tokens[:, scanner.KIND]:
        raise Fault(Reason.MALFORMED, "the JSON is not UTF-8")
    try:
        if scanner.OUT_OF_RANGE not in tape.tokens[:, scanner.KIND]:
            return json.loads(text.decode("utf-8-sig"))
    except ValueError:  # Python limits the digits of an integer.
        pass
    raise Fault(Reason.MALFORMED, "the JSON has a number that is out of range")
