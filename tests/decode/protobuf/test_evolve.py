"""Each rule by which writers extend a Protobuf reader, and which types are the dataset's."""

import json
import re

import pytest

from headrace.errors import OtherType, SchemaError
from tests.decode.evolving import Evolving
from tests.decode.protobuf.protos import compiled, save_set
from tests.decode.protobuf.texts import PROTO2, body, framed, reader_for, source
from tests.decode.support import decode, messages, reasons

pytestmark = pytest.mark.kernels


@pytest.fixture
def evolving(registry):
    def run(*pairs, **config):
        """Each pair is a schema, or just the fields of its one type, and a message."""
        texts = [
            (text if "message " in text else f"message M {{ {text} }}", fields) for text, fields in pairs
        ]
        return Evolving([framed(registry, *each) for each in texts], registry, format="protobuf", **config)

    return run


def test_added_fields_wherever_they_are(evolving):
    text = """message M { repeated Line lines = 1; map<string, Line> by_name = 2;
            oneof pay { string card = 3; %s } }
        message Line { int32 n = 1; %s } enum Unit { PIECE = 0; KILO = 1; }"""
    old, new = text % ("", ""), text % ("int32 cash = 4;", "Unit unit = 2; repeated float sizes = 3;")
    run = evolving(
        (old, 'lines {n: 1} lines {n: 2} by_name {key: "a"} card: "x"'),
        (new, 'lines {unit: KILO sizes: 0.5} by_name {key: "b" value {unit: KILO}} cash: 0'),
    )
    added = ["lines.unit", "lines.sizes", "by_name.value.unit", "cash-present", "card-present"]
    assert [[row[name] for name in added] for row in run.rows] == [
        [[b"PIECE", b"PIECE"], [[], []], [b"PIECE"], False, True],
        [[b"KILO"], [[0.5]], [b"KILO"], True, False],
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_a_zero_is_present_unless_the_writer_has_presence(evolving, order):
    sent = [("int32 n = 1;", "n: 0"), ("optional int32 n = 1;", ""), ("optional int32 n = 1;", "n: 0")]
    rows = evolving(*sent[::order]).rows
    assert rows == [{"n-present": present, "n": 0} for present in (True, False, True)]


def test_a_dropped_field_is_null_and_a_dropped_array_is_empty(evolving):
    old = "int32 a = 1; repeated int32 b = 2; int32 c = 3;"
    run = evolving((old, "b: 5"), ("int32 a = 1;", ""), (old, "c: 4"))
    assert [(row["b"], row["c-present"], row["c"]) for row in run.rows] == [
        ([5], True, 0),
        ([], False, 0),
        ([], True, 4),
    ]


@pytest.mark.parametrize(
    ("last", "is_dropped"),
    [("", False), ("reserved 2;", True), ("reserved 2 to 5, 9;", True), ("int32 c = 20;", True)],
)
def test_a_writer_that_lacks_an_added_field_is_older_unless_it_shows_otherwise(evolving, last, is_dropped):
    first = "int32 a = 1; int32 z = 10;"
    rows = evolving((first, ""), (first + "int32 b = 2;", "b: 7"), (first + last, "")).rows
    assert [row["b"] for row in rows] == [0, 7, 0]
    assert [row.get("b-present") for row in rows] == ([True, True, False] if is_dropped else [None] * 3)


def test_renaming_and_widening_need_no_new_version(evolving):
    run = evolving(
        ("int32 n = 1; float x = 2;", "n: -1 x: 0.5"),
        ("sint64 count = 1; double y = 2;", f"count: {-(2**40)} y: 2.25"),
    )
    assert run.rows == [{"n": -1, "x": 0.5}, {"n": -(2**40), "x": 2.25}] and len(run.versions) == 1


def test_syntaxes_mix(evolving):
    old = PROTO2 + "message M { optional E e = 1 [default = ON]; } enum E { OFF = 0; ON = 1; }"
    new = "message M { E e = 1; string s = 2; } enum E { OFF = 0; ON = 1; }"
    assert evolving((old, ""), (new, ""), (new, 'e: 7 s: "x"')).rows == [
        {"e-present": False, "e": b"ON", "s": b""},
        {"e-present": True, "e": b"OFF", "s": b""},
        {"e-present": True, "e": b"7", "s": b"x"},
    ]


def test_fields_that_leave_a_oneof_are_both_kept(evolving):
    run = evolving(
        ("oneof o { int32 a = 1; int32 b = 2; }", "a: 1"), ("int32 a = 1; int32 b = 2;", "a: 1 b: 2")
    )
    assert run.rows[1] == {"a-present": True, "a": 1, "b-present": True, "b": 2}


INNER = "message P { int32 x = 1; } message Q { string y = 1; }"
DECIMAL = 'import "confluent/type/decimal.proto";'


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("int32 f = 1;", "string f = 1;", "f (field 1) is written as string and read as int32"),
        ("optional int32 f = 1 [default = 4];", "optional float f = 1;", "written as float"),
        ("bool f = 1;", "int32 f = 1;", "written as int32 and read as bool"),
        ("string f = 1;", "repeated string f = 1;", "written as repeated string"),
        ("int32 f = 1;", "reserved 1; int32 f = 2;", "f is written as field 2 and read as field 1"),
        ("int32 f = 1; int32 g = 2;", "int32 g = 1;", "g is written as field 1 and read as field 2"),
        ("P f = 1;", "int32 f = 1;", "Exclude `f.*` with"),
        ("repeated P f = 1;", "repeated Q f = 1;", "written as Q and read as P, which has other fields"),
        ("map<int32, P> f = 1;", "map<string, P> f = 1;", "f.key (field 1) is written as string"),
        ("confluent.type.Decimal f = 1;", "double f = 1;", "Exclude `f` and `f.*` with"),
    ],
)
def test_a_change_beyond_repair_is_refused_until_its_remedy_is_followed(evolving, old, new, problem):
    template = "%s message M { optional int32 id = 9; %s }"
    texts = [
        template % (PROTO2, each) if "default" in old else template % (DECIMAL, each) + INNER
        for each in (old, new)
    ]
    sent = list(zip(texts, ["id: 1", "id: 2"], strict=True))
    refused = evolving(*sent)
    assert refused.faults[1].reason == "incompatible-schema" and problem in refused.faults[1].detail
    assert len(refused.versions) == 1

    globs = re.findall("`(.*?)`", refused.faults[1].detail)[:-1]
    followed = evolving(*sent, pinned=refused.versions[0], features={"exclude": globs})
    assert [row["id"] for row in followed.rows] == [1, 2]


def test_a_configured_schema_extends_the_datasets(tmp_path):
    def run(text, fields, pinned=None):
        schema = save_set(tmp_path / "m.binpb", compiled(text))
        return Evolving([body(text, fields)], None, pinned, format="protobuf", framing="none", schema=schema)

    first = run("message M { int32 a = 1; int32 b = 2; }", "a: 1")
    second = run("message M { int32 renamed = 1; string c = 3; }", 'c: "x"', first.versions[-1])
    assert second.rows == [{"a": 0, "b-present": False, "b": 0, "c": b"x"}]


def test_only_an_extended_schema_is_stored_in_the_newer_form():
    reader = reader_for("message M { int32 a = 1; }", evolve=True)
    extended = reader.extended(source("message M { int32 a = 1; int32 b = 2; }"))
    assert [json.loads(each.text)["version"] for each in (reader, extended)] == [1, 2]


def test_an_extension_past_the_limit_is_refused():
    doubling = " ".join(f"message T{n} {{ T{n + 1} a = 1; T{n + 1} b = 2; }}" for n in range(40))
    with pytest.raises(SchemaError, match="limit of 10,000 features"):
        reader_for("message M { int32 a = 1; }").extended(
            source(f"message M {{ T0 t = 2; }} {doubling} message T40 {{}}")
        )


BILLING = "package billing; message Created { int64 cents = 1; string currency = 2; }"


@pytest.mark.parametrize(
    ("fields", "is_same"),
    [
        ("int64 cents = 1; int32 more = 3;", True),
        ("int64 user_id = 1; string locale = 2;", False),
        ("int64 cents = 1; string locale = 2;", False),
        ("string locale = 3;", False),
    ],
)
def test_a_namesake_in_another_package_must_agree(registry, fields, is_same):
    other = f"package accounts; message Created {{ {fields} }}"
    sent = messages(framed(registry, BILLING, ""), framed(registry, other, ""))
    decoded = decode(sent, registry, format="protobuf", other_types="skip")
    assert reasons(decoded) == ({} if is_same else {1: "other-type"})
    if not is_same:
        with pytest.raises(OtherType, match=r"accounts\.Created, and the dataset holds billing\.Created"):
            reader_for(BILLING).extended(source(other))


def test_message_type_passes_over_other_types_until_its_own_comes(registry):
    other = framed(registry, "package accounts; message Created { int64 user_id = 1; }", "user_id: 9")
    sent = messages(other, framed(registry, BILLING, "cents: 250"))
    config = {"format": "protobuf", "message_type": "billing.Created", "other_types": "skip"}
    assert reasons(decode(sent[:1], registry, **config)) == {0: "other-type"}
    assert list(decode(sent, registry, **config).batch.rows()) == [{"cents": 250, "currency": b""}]


@pytest.mark.parametrize(("inner", "faults"), [("cents", {}), ("user_id", {1: "incompatible-schema"})])
def test_a_nested_namesake_must_agree_too(registry, inner, faults):
    text = "package %s; message M { Part part = 1; } message Part { int64 %s = 1; }"
    sent = messages(framed(registry, text % ("v1", "cents"), ""), framed(registry, text % ("v2", inner), ""))
    assert reasons(decode(sent, registry, format="protobuf", other_types="skip")) == faults
