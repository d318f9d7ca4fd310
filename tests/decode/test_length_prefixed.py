import io
import json

import pytest
from google.protobuf import proto
from hypothesis import given
from hypothesis import strategies as st

from headrace.decode.example.message import example_class
from tests.decode.avro.generate import encode
from tests.decode.framed import FEATURES, ROWS, SCHEMA
from tests.decode.protobuf.protos import compiled, message_class, save_set
from tests.decode.support import decode, decoder_for, messages, reasons, save

pytestmark = pytest.mark.kernels

FILE = compiled("message Flow { uint32 kind = 1; uint64 bytes = 2; string host = 3; }")
Flow = message_class("Flow", FILE)


def delimited(*records):
    """By the protobuf library's own writer."""
    out = io.BytesIO()
    for record in records:
        proto.serialize_length_prefixed(record, out)
    return out.getvalue()


@pytest.fixture(scope="module")
def flows(tmp_path_factory):
    schema = save_set(tmp_path_factory.mktemp("flows") / "flow.binpb", FILE)
    return decoder_for(format="protobuf", framing="length-prefixed", schema=schema)


def test_lengths_of_any_size(flows):
    hosts = ["", "h", "h" * 125, "h" * 126, "h" * 20_000]
    sent = [bytes.fromhex("08080110dc0b1a0168"), None, *(delimited(Flow(host=host)) for host in hosts)]
    decoded = flows.decode(messages(*sent))
    first, *others = decoded.batch.rows()
    assert first == {"kind": 1, "bytes": 1500, "host": b"h"} and not decoded.faults
    assert [row["host"].decode() for row in others] == hosts


@pytest.mark.parametrize(
    ("value", "reason", "detail"),
    [
        (b"", "truncated", "inside its length prefix"),
        (b"\x80", "truncated", "inside its length prefix"),
        (b"\3\x08\1", "truncated", "fewer bytes"),
        (b"\xff" * 9 + b"\1", "truncated", "fewer bytes"),
        (b"\xff" * 11, "malformed", "more than 64 bits"),
        (b"\2\x08\1\x10\5", "trailing-bytes", "more bytes"),
        (delimited(Flow(kind=1), Flow(kind=2), Flow()), "trailing-bytes", "several length-prefixed records"),
    ],
)
def test_a_wrong_length_is_a_bad_message(flows, value, reason, detail):
    good = delimited(Flow(kind=7))
    decoded = flows.decode(messages(good, value, good))
    assert reasons(decoded) == {1: reason} and detail in decoded.faults[1].detail
    assert decoded.batch["kind"].to_list() == [7, 7]


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=3), st.integers(0, 20))
def test_no_message_is_read_in_part(flows, kinds, size):
    value = delimited(*(Flow(kind=kind) for kind in kinds))[:size]
    is_one_record = value == delimited(Flow(kind=kinds[0]))
    assert flows.decode(messages(value)).batch["kind"].to_list() == (kinds[:1] if is_one_record else [])


def test_avro(tmp_path):
    bodies = [encode(SCHEMA, row) for row in ROWS]
    sent = messages(*(bytes([len(body)]) + body for body in bodies))
    decoded = decode(sent, framing="length-prefixed", schema=save(tmp_path, SCHEMA))
    assert list(decoded.batch.rows()) == FEATURES


def test_json(tmp_path):
    schema = save(tmp_path, {"type": "object", "properties": {"n": {"type": "integer"}}}, "n.json")
    body = json.dumps({"n": 5}).encode().ljust(32)  # Its length is a space, which JSON would allow.
    decoded = decode(messages(b" " + body, body), format="json", framing="length-prefixed", schema=schema)
    assert decoded.batch["n"].to_list() == [5] and list(decoded.faults) == [1]


def test_examples_need_no_schema():
    example = example_class()()
    example.features.feature["n"].int64_list.value.append(5)
    decoded = decode(messages(b"\x7f", delimited(example)), format="example", framing="length-prefixed")
    assert decoded.batch["n"].to_list() == [5] and reasons(decoded) == {0: "truncated"}
