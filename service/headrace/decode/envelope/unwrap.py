"""Takes off the `schema` and `payload` that Connect's JSON converter puts around each value."""

from contextlib import suppress
from dataclasses import replace

import msgspec
import numpy as np

from headrace.config import TopicConfig
from headrace.decode.format import SKIP, Bodies
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.decode.json.parsing import parse_json
from headrace.errors import Fault, Reason

_NULL = b"null"

NO_SCHEMA = Fault(
    Reason.WRONG_FRAMING,
    "it does not carry Connect's `schema` beside its `payload`; set `schema` to a file that describes it",
)


class _Wrapper(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Connect itself takes these two keys and no others, which tells a wrapper from a row that has them."""

    schema: msgspec.Raw
    payload: msgspec.Raw


class _Event(msgspec.Struct, gc=False):
    op: str
    before: msgspec.Raw = msgspec.Raw(_NULL)
    after: msgspec.Raw = msgspec.Raw(_NULL)


_parse_wrapper = msgspec.json.Decoder(_Wrapper).decode
_parse_event = msgspec.json.Decoder(_Event).decode


def unwrap_payloads(unframed: Unframed, config: TopicConfig) -> None:
    """Each body becomes its payload, under its own schema. A null payload holds no record."""
    bodies, data = unframed.bodies, memoryview(unframed.bodies.data)
    payloads = [b""] * len(bodies)
    indexes: dict[bytes, int] = {}
    unframed.keys.clear()
    starts, ends = bodies.starts.tolist(), bodies.ends.tolist()
    for message in np.flatnonzero(bodies.plans != SKIP).tolist():
        schema, payload = _split(data[starts[message] : ends[message]])
        if (index := indexes.get(schema)) is None:
            index = indexes[schema] = unframed.index_of(_writer_key(schema))
        bodies.plans[message], payloads[message] = index, payload
        if payload == _NULL:
            bodies.plans[message], bodies.record_counts[message] = SKIP, 0
    unframed.bodies = replace(Bodies.join(payloads), plans=bodies.plans, record_counts=bodies.record_counts)


def _split(body: memoryview) -> tuple[bytes, bytes]:
    """Return (schema, payload). A body with no wrapper is all payload."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        wrapper = _parse_wrapper(body)
        if (schema := bytes(wrapper.schema)).startswith((b"{", _NULL)):
            return schema, bytes(wrapper.payload)
    return _NULL, bytes(body)


def _writer_key(schema: bytes) -> WriterKey:
    """The key around the schema tells it from one in another language."""
    return WriterKey("configured") if schema == _NULL else WriterKey("inline", b'{"schema":%b}' % schema)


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
