"""Takes off the `schema` and `payload` that Connect's JSON converter puts around each value."""

from contextlib import suppress

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.decode.format import SKIP
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.decode.json import scanner
from headrace.decode.json.numbers import byte_at, put_byte
from headrace.decode.json.parsing import parse_json
from headrace.decode.json.scanner import COMMA, QUOTE, same_bytes, skip_space
from headrace.errors import Fault, Reason
from headrace.kernels.columns import WORD
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel

NO_SCHEMA = Fault(
    Reason.WRONG_FRAMING,
    "it does not carry Connect's `schema` beside its `payload`; set `schema` to a file that describes it",
)

# The kernel's text has these after the bodies, to compare with.
_SCHEMA_KEY, _PAYLOAD_KEY, _NULL = b'"schema"', b'"payload"', b"null"
_WORDS = bytes(WORD) + _SCHEMA_KEY + _PAYLOAD_KEY + _NULL + bytes(WORD)
_SCHEMA_AT, _PAYLOAD_AT, _NULL_AT = (
    _WORDS.index(each) - len(_WORDS) for each in (_SCHEMA_KEY, _PAYLOAD_KEY, _NULL)
)
_SCHEMA_BYTES, _PAYLOAD_BYTES, _NULL_BYTES = len(_SCHEMA_KEY), len(_PAYLOAD_KEY), len(_NULL)

_NOWHERE = -1
_NO_SPAN = (_NOWHERE, _NOWHERE)


class _Event(msgspec.Struct, gc=False):
    op: str
    before: msgspec.Raw = msgspec.Raw(_NULL)
    after: msgspec.Raw = msgspec.Raw(_NULL)


_parse_event = msgspec.json.Decoder(_Event).decode


def unwrap_payloads(unframed: Unframed) -> None:
    """Each body becomes its payload, under its own schema. A null payload holds no record."""
    bodies = unframed.bodies
    wanted = np.flatnonzero(bodies.plans != SKIP)
    payloads = np.stack([bodies.starts[wanted], bodies.ends[wanted]], axis=1)
    schemas, is_null = np.empty_like(payloads), np.empty(len(wanted), np.bool_)
    _split_all(np.concatenate([as_bytes(bodies.data), as_bytes(_WORDS)]), payloads, schemas, is_null)
    bodies.ends = bodies.ends.copy()  # They were the messages' own.
    bodies.starts[wanted], bodies.ends[wanted] = payloads.T

    unframed.keys.clear()
    firsts = np.flatnonzero(np.diff(schemas[:, 0], prepend=_NOWHERE - 1))
    indexes = [
        unframed.index_of(_writer_key(bodies.data[start:end])) for start, end in schemas[firsts].tolist()
    ]
    bodies.plans[wanted] = np.repeat(indexes, np.diff(firsts, append=len(schemas)))
    bodies.plans[wanted[is_null]], bodies.record_counts[wanted[is_null]] = SKIP, 0


def _writer_key(schema: bytes) -> WriterKey:
    """The key around the schema tells it from one in another language."""
    return WriterKey("inline", b'{"schema":%b}' % schema) if schema else WriterKey("configured")


def row_text(event: bytes) -> bytes | None:
    """The row in one of Debezium's change events."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        parsed = _parse_event(event)
        return bytes(parsed.before if parsed.op == "d" else parsed.after)
    return None


def why_no_schema(body: bytes) -> Fault:
    """The fault of a body that has no schema to be read with."""
    try:
        if parse_json(body) is None:
            return Fault(Reason.WRONG_TYPE, "its payload is null, so it holds no row")
    except Fault as fault:
        return fault.with_traceback(None)
    return NO_SCHEMA


@helper
def _skip_value(text: Bytes, pos: int, end: int) -> int:
    """It goes by quotes and brackets alone. Whoever reads the value checks the rest of its syntax."""
    depth, in_string = 0, False
    while pos < end:
        byte = byte_at(text, pos)
        if in_string:
            in_string, pos = byte != QUOTE, pos + int(byte == scanner.BACKSLASH)
        elif depth == 0 and (byte <= scanner.SPACE or byte in (COMMA, scanner.CLOSE_OBJECT)):
            return pos
        else:
            in_string = byte == QUOTE
            depth += int(byte in (scanner.OPEN_OBJECT, scanner.OPEN_ARRAY))
            depth -= int(byte in (scanner.CLOSE_OBJECT, scanner.CLOSE_ARRAY))
        pos += 1
    return end


@helper
def _is_null(text: Bytes, start: int, end: int) -> bool:
    return end - start == _NULL_BYTES and same_bytes(text, start, len(text) + _NULL_AT, _NULL_BYTES)


@helper
def _split(text: Bytes, pos: int, end: int, last: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the (start, end) of the schema and of the payload. A schema like the `last` gives that one's.

    Connect itself takes these two keys and no others, which tells a wrapper from a row that has them.
    """
    schema = payload = _NO_SPAN
    pos = scanner.skip_byte_order_mark(text, pos)
    for separator in (scanner.OPEN_OBJECT, COMMA):
        pos = skip_space(text, pos)
        if byte_at(text, pos) != separator:
            return _NO_SPAN, _NO_SPAN
        pos = skip_space(text, pos + 1)
        is_schema = same_bytes(text, pos, len(text) + _SCHEMA_AT, _SCHEMA_BYTES)
        if not (is_schema or same_bytes(text, pos, len(text) + _PAYLOAD_AT, _PAYLOAD_BYTES)):
            return _NO_SPAN, _NO_SPAN
        pos = skip_space(text, pos + (_SCHEMA_BYTES if is_schema else _PAYLOAD_BYTES))
        if byte_at(text, pos) != scanner.COLON:
            return _NO_SPAN, _NO_SPAN
        start, length = skip_space(text, pos + 1), last[1] - last[0]
        if is_schema and 0 < length <= end - start and same_bytes(text, start, last[0], length):
            schema, pos = last, start + length
        else:
            pos = _skip_value(text, start, end)
            schema, payload = ((start, pos), payload) if is_schema else (schema, (start, pos))
    pos = skip_space(text, pos)
    is_whole = byte_at(text, pos) == scanner.CLOSE_OBJECT and skip_space(text, pos + 1) == end
    return (schema, payload) if is_whole and min(schema[0], payload[0]) >= 0 else (_NO_SPAN, _NO_SPAN)


@kernel
def _split_all(text: Bytes, spans: Ints, schemas: Ints, is_null: NDArray[np.bool_]) -> None:
    """Each (start, end) becomes that of the payload. A body with no wrapper is all payload."""
    last = _NO_SPAN
    for body in range(len(spans)):
        end = spans[body, 1]
        next_byte = byte_at(text, end)
        put_byte(text, end, 0)  # As in the scanner.
        schema, payload = _split(text, spans[body, 0], end, last)
        put_byte(text, end, next_byte)
        has_schema = schema[0] != _NOWHERE and byte_at(text, schema[0]) == scanner.OPEN_OBJECT
        if has_schema or _is_null(text, schema[0], schema[1]):
            spans[body, 0], spans[body, 1] = payload
        last = schema if has_schema else last
        schemas[body, 0], schemas[body, 1] = schema if has_schema else _NO_SPAN
        is_null[body] = _is_null(text, spans[body, 0], spans[body, 1])
