"""protoc judges the parser: googleapis-common-protos ships .proto files beside the code made from them."""

import importlib
import random
from contextlib import suppress
from importlib.metadata import files

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from headrace.decode.format import SchemaSource
from headrace.decode.protobuf.descriptors import ProtoFiles
from headrace.errors import SchemaError
from tests.fuzz.mutate import mutated

AWKWARD = r"""// A comment, with message M { and a quote ".
    syntax = 'proto2'; package a.b; /* message Hidden {} */
    import public "google/protobuf/" "duration.proto";
    option (custom).inner = { text: "}" list: [1, 2] nested { a: ';' } };
    service S { rpc Call (M) returns (stream M) { option (x) = { y: 1 }; } }
    message M {
      map<string, .a.b.M> by_name = 1;
      message Inner { optional int32 message = 1; };
      enum E { option allow_alias = true; reserved 5 to max; A = 0; B = -1 [deprecated = true]; C = -0x1; }
      reserved 20 to 29, 31; reserved "old"; extensions 100 to 199;
      extend M { optional int32 more = 100; }
      optional sint64 octal = 2 [default = -017, (custom) = "]"];
      optional double real = 0x3 [default = -1.5e-3];
      optional float endless = 4 [default = -inf];
      optional string text = 5 [default = "é\n//" '\x41', json_name = "Words"];
      optional bytes raw = 6 [default = "\377\"\\"];
      optional E symbol = 7 [default = B];
      optional bool flag = 8 [default = true];
      repeated group Part = 9 { required int32 n = 1; }
      oneof choice { option (o) = 1; google.protobuf.Duration wait = 10; Inner inner = 11; }
    }"""


def described(message):
    def field(each):
        target = each.message_type or each.enum_type
        symbols = each.enum_type and [(value.name, value.number) for value in each.enum_type.values]
        oneof = each.containing_oneof and each.containing_oneof.name
        names = each.name, each.json_name, oneof, target and target.full_name
        return names, each.number, each.type, each.has_presence, each.default_value, symbols

    return list(map(field, message.fields)), {each.name: described(each) for each in message.nested_types}


def imported(file):
    for each in file.dependencies:
        yield from imported(each)
        yield FileDescriptorProto.FromString(each.serialized_pb)


def test_googles_common_protos_come_out_as_protoc_made_them():
    compared = 0
    for path in files("googleapis-common-protos"):
        if path.suffix == ".proto" and path.parts[1] in ("api", "rpc", "type"):
            made = importlib.import_module(".".join(path.with_suffix("").parts) + "_pb2").DESCRIPTOR
            imports = ProtoFiles(
                [
                    *imported(made),
                    FileDescriptorProto(name="none", dependency=[each.name for each in made.dependencies]),
                ]
            )
            parsed = ProtoFiles.from_source(SchemaSource(path.read_text("utf-8")), imports)
            for message in made.message_types_by_name.values():
                assert described(parsed.by_name(message.full_name)) == described(message)
                compared += 1
    assert compared > 80


def test_the_corners_of_the_language():
    parsed = ProtoFiles.from_source(SchemaSource(AWKWARD))
    fields = parsed.by_name("M").fields_by_name
    assert {name: field.default_value for name, field in fields.items() if field.has_default_value} == {
        "octal": -15,
        "real": -0.0015,
        "endless": float("-inf"),
        "text": "é\n//A",
        "raw": b'\xff"\\',
        "symbol": -1,
        "flag": True,
    }
    assert [field.number for field in fields.values()] == list(range(1, 12))
    assert (fields["part"].type, fields["text"].json_name) == (fields["part"].TYPE_GROUP, "Words")
    assert fields["by_name"].message_type.fields_by_name["value"].message_type.full_name == "a.b.M"
    assert fields["wait"].containing_oneof.name == "choice"
    assert (parsed.top_level_names(), parsed.by_indexes([0, 0]).name) == (["a.b.M"], "Inner")


def test_an_editions_features_decide_presence():
    text = """edition = "2023"; option features.field_presence = IMPLICIT;
        message M { int32 a = 1; int32 b = 2 [features = { field_presence: EXPLICIT }]; }"""
    fields = ProtoFiles.from_source(SchemaSource(text)).by_name("M").fields
    assert [field.has_presence for field in fields] == [False, True]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("message M {\n  int32 a = 1\n}", "line 3: expected ';', and found '}'"),
        ("message M { int32 a = 4294967296; }", "to fit 32 bits"),
        ("message M { /* " * 50_000, "expected a name"),
        ("message M {" * 1000, "no more than 64 levels"),
        ('{"type": "record"}', "line 1: expected a declaration"),
        ("message M { optional Nowhere a = 1; }", "invalid.*Nowhere"),
    ],
    ids=range(6),
)
def test_what_is_not_a_schema_is_refused(text, error):
    with pytest.raises(SchemaError, match=error):
        ProtoFiles.from_source(SchemaSource(text))


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_damaged_text_gives_a_schema_or_a_schema_error():
    rng, parsed = random.Random(1), 0
    for _ in range(1500):
        with suppress(SchemaError):
            ProtoFiles.from_source(SchemaSource(mutated(rng, AWKWARD.encode()).decode(errors="replace")))
            parsed += 1
    assert 0 < parsed < 1500
