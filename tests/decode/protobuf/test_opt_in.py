"""Extensions and the numbers of decimals, which a dataset has only if asked."""

import math
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry.common.protobuf import decimal_to_protobuf
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field

from tests.decode.evolving import Evolving
from tests.decode.protobuf.protos import compiled, save_set
from tests.decode.protobuf.texts import PROTO2, framed, reader_for
from tests.decode.stored import through_tensorflow
from tests.decode.support import decode, decoder_for, exactly, messages

pytestmark = pytest.mark.kernels

EXTENDED = f"""{PROTO2} package shop;
    message M {{ optional int32 id = 1; extensions 100 to 199, 500 to max; }}
    extend M {{ optional sint32 score = 100; repeated string tags = 500; }}
    message Gift {{ extend M {{ optional Gift gift = 101; optional int32 id = 102; }}
        optional string note = 1; }}"""
FIELDS = 'id: 1 [shop.score]: -2 [shop.tags]: "a" [shop.Gift.gift] { note: "hi" } [shop.Gift.id]: 3'
PRICES = """import "confluent/type/decimal.proto";
    message M { confluent.type.Decimal price = 1; map<string, confluent.type.Decimal> by_name = 2; }"""


def test_extensions_are_fields_under_their_own_names(registry):
    sent = messages(framed(registry, EXTENDED, FIELDS))
    (row,) = decode(sent, registry, format="protobuf", evolve=True).batch.rows()
    values = {name: value for name, value in row.items() if not name.endswith("-present")}
    assert values == {"id": 1, "score": -2, "gift.note": b"hi", "(shop.Gift.id)": 3, "tags": [b"a"]}
    named = decode(sent, registry, format="protobuf", features={"include": ["(shop.Gift.id)"]})
    assert list(named.batch.rows()) == [{"(shop.Gift.id)-present": True, "(shop.Gift.id)": 3}]


def test_unasked_they_are_left_out_and_named(registry):
    sent = messages(framed(registry, EXTENDED, FIELDS))
    decoder = decoder_for(sent, registry, format="protobuf")
    assert list(decoder.decode(sent).batch.rows()) == [{"id-present": True, "id": 1}]
    assert decoder.left_out(decoder.reader) == ["score", "gift.note", "(shop.Gift.id)", "tags"]


def test_a_writers_new_extension_is_reported_or_added(registry):
    plain = f"{PROTO2} package shop; message M {{ optional int32 id = 1; extensions 100 to 199; }}"
    values = [framed(registry, plain, "id: 1"), framed(registry, EXTENDED, FIELDS)]
    fixed = Evolving(values, registry, format="protobuf", evolve=False)
    assert fixed.decoder.writers()[1].dropped_fields == ("score", "gift", "(shop.Gift.id)", "tags")
    rows = Evolving(values, registry, format="protobuf").rows
    assert [(row["score-present"], row["score"]) for row in rows] == [(False, 0), (True, -2)]


def test_an_extension_that_another_file_of_the_set_declares(tmp_path):
    base = compiled(PROTO2 + "message M { optional int32 id = 1; }", "base.proto")
    base.message_type[0].extension_range.add(start=2, end=3)
    addition = compiled(PROTO2 + 'import "base.proto";', "addition.proto")
    addition.extension.add(
        name="more", number=2, extendee=".M", type=Field.TYPE_INT32, label=Field.LABEL_OPTIONAL
    )
    schema = save_set(tmp_path / "m.binpb", base, addition)
    run = Evolving([b"\x10\7"], format="protobuf", framing="none", schema=schema, message_type="M")
    assert run.rows == [{"id-present": False, "id": 0, "more-present": True, "more": 7}]


def test_extensions_never_take_a_schema_past_a_limit(registry):
    chain = " ".join(f"message T{n} {{ optional T{n + 1} a = 1; }}" for n in range(70))
    text = f"""{PROTO2} message M {{ optional int32 id = 1; extensions 2; }}
        extend M {{ optional T0 deep = 2; }} {chain} message T70 {{}}"""
    run = Evolving([framed(registry, text, "id: 1")], registry, format="protobuf")
    assert run.rows == [{"id-present": True, "id": 1}]
    assert run.decoder.writers()[0].dropped_fields == ("deep",)


def price(number):
    """As Confluent's client writes it."""
    number = Decimal(number)
    return text_format.MessageToString(decimal_to_protobuf(number, -number.as_tuple().exponent))


@pytest.mark.parametrize("features", [{}, {"include": ["price", "by_name.value"]}])
def test_a_decimal_gives_the_nearest_number(registry, tmp_path, features):
    numbers = ["12.30", "-0.001", "0", "1234567890123456789012.3456789"]
    texts = [
        f'price {{ {price(each)} }} by_name {{ key: "a" value {{ {price(each)} }} }}' for each in numbers
    ]
    sent = messages(*(framed(registry, PRICES, fields) for fields in [*texts, ""]))
    batch = decode(sent, registry, format="protobuf", evolve=True, features=features).batch
    assert [(row["price-present"], row["price"], row["by_name.value"]) for row in batch.rows()] == [
        *((True, float(each), [float(each)]) for each in numbers),
        (False, 0.0, []),
    ]
    assert ("price.scale" in batch.features) == (not features)
    assert exactly(through_tensorflow(batch, tmp_path)) == exactly(batch.rows())


def test_older_shards_do_not_read_a_decimal_as_zero(registry):
    values = [framed(registry, PRICES, f"price {{ {price('1.5')} }}")]
    (before,) = Evolving(values, registry, format="protobuf", evolve=False).versions
    (after,) = Evolving(values, registry, before, format="protobuf").versions
    added = {each.name: each.default for each in after.features if each.name not in before.features}
    assert added == {"price": "nan", "by_name.value": "nan"} and after.text == before.text


def test_a_decimal_that_a_writer_adds_is_null_in_older_shards(registry):
    values = [framed(registry, "message M { int32 n = 3; }", ""), framed(registry, PRICES, "price {}")]
    older, _ = Evolving(values, registry, format="protobuf").rows
    assert not older["price-present"] and not math.isnan(older["price"])


def test_which_features_are_unsigned():
    reader = reader_for("message M { uint64 a = 1; optional fixed64 b = 2; uint32 c = 3; int64 d = 4; }")
    assert [each.name for each in reader.features if each.unsigned] == ["a", "b"]


def test_a_message_that_has_only_extensions_keeps_its_mask(registry):
    text = f"""{PROTO2} message M {{ optional Extra extra = 1; }}
        message Extra {{ extensions 1; }} extend Extra {{ optional int32 n = 1; }}"""
    decoded = decode(messages(framed(registry, text, "extra {}")), registry, format="protobuf")
    assert list(decoded.batch.rows()) == [{"extra-present": True}]
