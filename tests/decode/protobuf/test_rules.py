"""Each rule with exact values, through the topic decoder and then TensorFlow's parser."""

import struct

import pytest

from headrace.errors import ConfigError
from tests.decode.protobuf.generate import DELIMITED, FIXED32, START_GROUP, VARINT, tagged, varint
from tests.decode.protobuf.protos import compiled, message_class, save_set
from tests.decode.stored import through_tensorflow
from tests.decode.support import decode, exactly, messages

pytestmark = pytest.mark.kernels

PROTO2 = 'syntax = "proto2";'


@pytest.fixture
def topic_of(tmp_path):
    class Topic:
        def __init__(self, text, **config):
            file = compiled(text)
            self.type = message_class("M", file)
            schema = save_set(tmp_path / "events.binpb", file)
            self.config = {
                "format": "protobuf",
                "framing": "none",
                "schema": schema,
                "message_type": "M",
            } | config

        def decode(self, *values):
            """Each is a body, or the fields of a message."""
            bodies = [
                self.type(**each).SerializeToString() if isinstance(each, dict) else each for each in values
            ]
            return decode(messages(*bodies), **self.config)

        def expect(self, *values, rows):
            decoded = self.decode(*values)
            assert not decoded.faults
            assert exactly(decoded.batch.rows()) == exactly(rows)
            assert exactly(through_tensorflow(decoded.batch, tmp_path)) == exactly(rows)

    return Topic


def number(field, value):
    return tagged(field, VARINT, varint(value))


def nested(field, *parts):
    return tagged(field, DELIMITED, b"".join(parts))


@pytest.mark.parametrize(
    ("kind", "written", "read"),
    [
        *((kind, [-(2**31), 2**31 - 1], None) for kind in ("int32", "sint32", "sfixed32")),
        *((kind, [-(2**63), 2**53 + 1, 2**63 - 1], None) for kind in ("int64", "sint64", "sfixed64")),
        *((kind, [2**32 - 1], None) for kind in ("uint32", "fixed32")),
        *((kind, [2**53 + 1, 2**63, 2**64 - 1], [2**53 + 1, -(2**63), -1]) for kind in ("uint64", "fixed64")),
        ("bool", [True, False], [1, 0]),
        ("float", [-0.0, 1.5, float("nan")], None),
        ("double", [0.1, 1e300], [0.10000000149011612, float("inf")]),
        ("string", ["", "é"], [b"", b"\xc3\xa9"]),
        ("bytes", [b"\xff\0"], None),
    ],
)
def test_scalars(topic_of, kind, written, read):
    read = read or written
    topic_of(f"message M {{ {kind} one = 1; repeated {kind} all = 2; }}").expect(
        *({"one": each, "all": written} for each in written),
        rows=[{"one": each, "all": read} for each in read],
    )


def test_uint64_as_a_float_keeps_its_magnitude(topic_of):
    topic = topic_of("message M { uint64 n = 1; }", features={"overrides": {"n": {"dtype": "float64"}}})
    topic.expect({"n": 2**64 - 2**11}, {"n": 3}, rows=[{"n": float(2**64 - 2**11)}, {"n": 3.0}])


def test_presence_gives_masks(topic_of):
    topic_of(
        "message M { int32 plain = 1; optional int32 maybe = 2; P at = 3; } message P { float x = 1; }"
    ).expect(
        b"",
        {"maybe": 0, "at": {}},
        rows=[
            {"plain": 0, "maybe-present": False, "maybe": 0, "at-present": False, "at.x": 0.0},
            {"plain": 0, "maybe-present": True, "maybe": 0, "at-present": True, "at.x": 0.0},
        ],
    )


def test_a_oneof_is_nullable_fields_and_its_last_member_wins(topic_of):
    topic = topic_of(
        "message M { oneof pay { string card = 1; C cash = 2; } } message C { repeated int32 coins = 1; }"
    )
    card = {"card-present": True, "card": b"visa", "cash-present": False, "cash.coins": []}
    cash = {"card-present": False, "card": b"", "cash-present": True, "cash.coins": [2]}
    topic.expect(
        {"card": "visa"},
        nested(2, number(1, 1)) + nested(1, b"visa"),
        nested(2, number(1, 1)) + nested(1, b"visa") + nested(2, number(1, 2)),
        rows=[card, card, cash],
    )


def test_packed_and_unpacked_items_mix_in_any_order(topic_of):
    half = struct.pack("<f", 0.5)
    body = nested(2, half * 2) + number(1, 1) + tagged(2, FIXED32, half) + nested(1, b"\2\3") + number(1, 4)
    topic_of("message M { repeated int32 a = 1; repeated float b = 2; }").expect(
        body, rows=[{"a": [1, 2, 3, 4], "b": [0.5, 0.5, 0.5]}]
    )


def test_the_last_scalar_wins_and_messages_merge(topic_of):
    topic = topic_of("message M { int32 n = 1; P p = 2; } message P { int32 x = 1; repeated int32 ys = 2; }")
    body = number(1, 1) + nested(2, number(1, 5), number(2, 6)) + number(1, 2) + nested(2, number(2, 7))
    topic.expect(body, rows=[{"n": 2, "p-present": True, "p.x": 5, "p.ys": [6, 7]}])


def test_unknown_fields_and_wrong_wire_types_are_skipped(topic_of):
    unknown = nested(9, b"\xff") + tagged(8, START_GROUP, number(1, 99)) + tagged(1, FIXED32, b"abcd")
    topic_of("message M { int32 n = 1; }").expect(number(1, 3) + unknown, rows=[{"n": 3}])


def test_a_map_keeps_written_order_and_each_keys_last_value(topic_of):
    entries = [(b"b", 1), (b"a", 2), (b"b", 3)]
    body = b"".join(nested(1, number(2, value), nested(1, key)) for key, value in entries) + nested(1)
    topic_of("message M { map<string, int32> m = 1; }").expect(
        body, rows=[{"m.key": [b"a", b"b", b""], "m.value": [2, 3, 0]}]
    )


def test_a_map_larger_than_the_first_table(topic_of):
    body = b"".join(nested(1, number(1, key % 3000), number(2, key)) for key in range(6000))
    topic_of("message M { map<int32, int32> m = 1; }").expect(
        body, rows=[{"m.key": list(range(3000)), "m.value": list(range(3000, 6000))}]
    )


def test_repeated_messages_stay_aligned(topic_of):
    topic = topic_of(
        "message M { repeated L legs = 1; } message L { optional int32 km = 1; repeated string via = 2; }"
    )
    topic.expect(
        {"legs": [{"via": ["a", "b"]}, {"km": 4}]},
        rows=[{"legs.km-present": [False, True], "legs.km": [0, 4], "legs.via": [[b"a", b"b"], []]}],
    )


def test_an_open_enum_gives_its_symbol_or_else_the_number(topic_of):
    topic_of("enum E { NONE = 0; ON = 1; YES = 1; } message M { E e = 1; }").expect(
        b"", {"e": 1}, {"e": -40}, rows=[{"e": b"NONE"}, {"e": b"ON"}, {"e": b"-40"}]
    )


def test_a_closed_enum_skips_an_unknown_number(topic_of):
    topic = topic_of(PROTO2 + "enum E { ON = 1; } message M { optional E e = 1; repeated E all = 2; }")
    topic.expect(
        number(1, 7) + nested(2, b"\1\7\1"), rows=[{"e-present": False, "e": b"", "all": [b"ON", b"ON"]}]
    )


def test_a_proto2_default_stands_beside_a_false_mask(topic_of):
    topic = topic_of(
        PROTO2 + "message M { optional int32 n = 1 [default = -7]; optional P p = 2; }"
        'message P { optional string s = 1 [default = "none"]; }'
    )
    topic.expect(
        {"p": {}},
        {"n": 0},
        rows=[
            {"n-present": False, "n": -7, "p-present": True, "p.s-present": False, "p.s": b"none"},
            {"n-present": True, "n": 0, "p-present": False, "p.s-present": False, "p.s": b""},
        ],
    )


def test_a_group_is_a_message(topic_of):
    topic_of(PROTO2 + "message M { repeated group Stop = 1 { required int32 at = 2; } }").expect(
        {"stop": [{"at": 1}, {"at": 2}]}, rows=[{"stop.at-present": [True, True], "stop.at": [1, 2]}]
    )


def test_a_timestamp_gives_its_integers(topic_of):
    topic_of(
        'import "google/protobuf/timestamp.proto"; message M { google.protobuf.Timestamp at = 1; }'
    ).expect(
        {"at": {"seconds": 253402300799, "nanos": 999999999}},
        rows=[{"at-present": True, "at.seconds": 253402300799, "at.nanos": 999999999}],
    )


@pytest.mark.parametrize(
    ("kind", "value", "zero"),
    [
        *((kind, 5, 0) for kind in ("Int32", "Int64", "UInt32", "UInt64")),
        *((kind, 0.5, 0.0) for kind in ("Float", "Double")),
        *((kind, b"x", b"") for kind in ("String", "Bytes")),
        ("Bool", 1, 0),
    ],
)
def test_a_wrapper_is_a_nullable_scalar(topic_of, kind, value, zero):
    topic = topic_of(
        f'import "google/protobuf/wrappers.proto"; message M {{ google.protobuf.{kind}Value w = 1; }}'
    )
    topic.expect(
        b"",
        {"w": {}},
        {"w": {"value": True if kind == "Bool" else value}},
        rows=[
            {"w-present": False, "w": zero},
            {"w-present": True, "w": zero},
            {"w-present": True, "w": value},
        ],
    )


def test_a_message_inside_itself_is_bytes_however_deep(topic_of):
    inner = b""
    for _ in range(500):
        inner = nested(2, inner)
    topic_of("message M { int32 n = 1; M next = 2; }").expect(
        nested(2, inner) + nested(2, number(1, 9)),
        rows=[{"n": 0, "next-present": True, "next": inner + b"\x08\x09"}],
    )


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (b"\x08", "truncated: the bytes end inside n"),
        (b"\x12\x05ab", "truncated: the bytes end inside p"),
        (nested(2, b"\x0a\x03abc"), "truncated: the bytes end inside p.xs"),
        (b"\x12" + varint(2**62), "truncated: the bytes end inside p"),
        (b"\x08" + b"\xff" * 10, "malformed: n has a number of more than 64 bits"),
        (b"\0\0\0\0\1", "malformed: the message has a tag that is not valid Protobuf"),
        (b"\x4c", "malformed: the message has a tag that is not valid Protobuf"),
        (b"\x4b" * 65 + b"\x4c" * 65, "over-limit: the message has groups nested past the limit of 64"),
    ],
)
def test_a_bad_message_leaves_its_neighbours_alone(topic_of, body, fault):
    topic = topic_of("message M { int32 n = 1; P p = 2; } message P { repeated float xs = 1; }")
    decoded = topic.decode({"n": 1}, topic.type(p={"xs": [9]}).SerializeToString() + body, {"n": 2})
    assert {index: str(each) for index, each in decoded.faults.items()} == {1: fault}
    assert list(decoded.batch.rows()) == [{"n": n, "p-present": False, "p.xs": []} for n in (1, 2)]


@pytest.mark.parametrize("field", ["repeated W items = 1;", "map<int32, int32> items = 1;"])
def test_a_small_message_that_decodes_to_a_great_size(topic_of, field):
    wide = " ".join(f"int64 f{n} = {n};" for n in range(1, 200))
    topic = topic_of(f"message M {{ {field} }} message W {{ {wide} }}", limits={"decoded_size": "64KiB"})
    decoded = topic.decode(b"".join(nested(1, number(1, n)) for n in range(5000)), b"")
    assert str(decoded.faults[0]) == "over-limit: it decodes to more than limits.decoded_size, 64 KiB"
    assert len(decoded.batch) == 1


def test_a_batch_ends_early_at_the_decoded_size(topic_of):
    decoded = topic_of("message M { bytes b = 1; }", limits={"decoded_size": "1KiB"}).decode(
        *[{"b": bytes(600)}] * 5
    )
    assert (len(decoded.messages), len(decoded.batch), decoded.faults) == (2, 2, {})


@pytest.mark.parametrize(
    ("fields", "levels", "error"),
    [("T a = 1;", 70, "nested past the limit of 64"), ("T a = 1; T b = 2;", 40, "limit of 10,000 features")],
)
def test_a_schema_past_a_limit(topic_of, fields, levels, error):
    types = "".join(f"message T{n} {{ {fields.replace('T', f'T{n + 1}')} }}" for n in range(levels))
    with pytest.raises(ConfigError, match=error):
        topic_of(f"message M {{ T0 t = 1; }} {types} message T{levels} {{}}").decode(b"")
