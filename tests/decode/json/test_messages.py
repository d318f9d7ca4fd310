"""The forms that producers write, beside plain JSON."""

import io
import json
import math
from decimal import Decimal

import fastavro
import pytest

from headrace.config import Limits, TopicConfig
from headrace.decode.format import Bodies
from headrace.decode.json.decoder import JsonDecoder
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.format import JsonReader
from headrace.decode.types import features_of
from headrace.errors import Fault, HeadraceError, Reason
from headrace.features.batch import Layout
from headrace.messages import Messages
from tests.decode.avro.generate import array, encode, record
from tests.decode.json.schemas import INTEGER, NUMBER, STRING, obj
from tests.decode.support import decode, exactly, messages, prefixed, reasons, save

pytestmark = pytest.mark.kernels


def column(decoded, name):
    assert not decoded.faults
    return decoded.batch[name].to_list()


def register_time(registry, unit):
    at = {"type": "int" if unit in ("date", "time-millis") else "long", "logicalType": unit}
    return registry.register("events-value", json.dumps(record("R", at=at)))


def decode_times(registry, *written):
    """Each is a writer's id and a value."""
    sample = messages(*(prefixed(writer, json.dumps({"at": at}).encode()) for writer, at in written))
    return decode(sample, registry, format="json")


def test_quoted_numbers_are_exact_and_nothing_else_is_a_number(topic_of):
    topic = topic_of(obj(n=INTEGER))
    numbers = [2**63 - 1, -(2**63), 2**53 + 1]
    assert column(topic.decode(*({"n": str(n)} for n in numbers), b'{"n": "\\u0035.0"}'), "n") == [
        *numbers,
        5,
    ]
    texts = ["", " 5", "5 ", "+5", "05", "0x5", "5,0", "true", "null", "1.5", "NaN", str(2**63)]
    assert list(topic.faults(*({"n": text} for text in texts))) == list(range(len(texts)))


def test_in_a_union_a_string_stays_a_string(topic_of):
    decoded = topic_of(obj(a={"type": ["integer", "string"]}, b={"type": ["integer", "number"]})).decode(
        {"a": "5", "b": "5"}, {"a": 5, "b": "5.5"}
    )
    assert column(decoded, "a.string") == [b"5", b""]
    assert (column(decoded, "b.integer"), column(decoded, "b.number")) == ([5, 0], [0, 5.5])


def test_nan_and_infinity(topic_of):
    decoded = topic_of(array(NUMBER)).decode(b'[NaN, Infinity, -Infinity, "NaN", "Infinity", "-Infinity"]')
    assert repr(column(decoded, "value")) == repr([[math.nan, math.inf, -math.inf] * 2])


def test_a_float32_is_the_rounded_float64(topic_of):
    text = "1.00000005960464477539062500000001"  # Rounded once, it would be the next float32.
    assert column(topic_of(NUMBER).decode(text.encode(), b"1e300"), "value") == [1, math.inf]
    as_float32 = topic_of(obj(n=INTEGER), features={"overrides": {"n": {"dtype": "float32"}}})
    numbers = [2**60 + 2**36 + 1, 2**64]
    assert column(as_float32.decode(*({"n": n} for n in numbers)), "n") == [2**60 + 2**37, 2**64]


def test_half_a_surrogate_pair(topic_of):
    decoded = topic_of(array(STRING)).decode(rb'["\ud83d", "\ude00\ud83d\ude00", "\ud83d\u0041\ud83d\n"]')
    assert column(decoded, "value") == [[each.encode() for each in ("\ufffd", "\ufffd😀", "\ufffdA\ufffd\n")]]


@pytest.mark.parametrize("odd", [b"1e999", b'"\xff"', b'"\xed\xa0\x80"', b'[{"\xc0\x80": 1}]'])
def test_only_a_key_that_is_read_can_be_bad(topic_of, odd):
    topic = topic_of(obj(["open"], n=INTEGER, open={}, gone=NUMBER), features={"exclude": "gone"})
    text = b'{"other": %b, "\xff": %b, "gone": %b, "n": %b, "n": 1}' % (odd, b"9" * 5000, odd, odd)
    assert column(topic.decode(text), "n") == [1]
    assert topic.faults(b'{"n": 1, "open": %b}' % odd)[0].startswith("malformed: open has ")


def test_the_last_of_equal_keys_counts(topic_of):
    topic_of(obj(["s"], s=STRING, xs=array(INTEGER), m={"additionalProperties": INTEGER})).expect(
        b'{"s": "a", "xs": [1, 2], "m": {"a": "x", "b": 2, "\\u0061": 3}, "xs": [3], "s": null}',
        rows=[{"s-present": False, "s": b"", "xs": [3], "m.key": [b"a", b"b"], "m.value": [3, 2]}],
    )


@pytest.mark.parametrize(
    ("unit", "text", "expected"),
    [
        ("timestamp-millis", "1969-12-31T23:59:59.9999Z", -1),
        ("timestamp-micros", "1970-01-01t01:00:00.000002+01:00", 2),
        ("timestamp-nanos", "2026-01-31T12:00:00.123456789z", 1_769_860_800_123_456_789),
        ("timestamp-millis", "2016-12-31T23:59:60Z", 1_483_228_800_000),
        ("local-timestamp-millis", "1970-01-01 00:00:01", 1000),
        ("date", "1970-02-01", 31),
        ("time-millis", "00:01:00.5", 60_500),
    ],
)
def test_a_time_may_be_text(registry, unit, text, expected):
    writer = register_time(registry, unit)
    decoded = decode_times(registry, *((writer, at) for at in (text, 7, "7", "soon")))
    assert decoded.batch["at"].to_list() == [expected, 7, 7]
    assert decoded.faults[3].detail == "at is a string that is neither an integer nor a time in RFC 3339"


def test_only_a_number_is_converted_from_the_writers_unit(registry):
    millis, nanos = (register_time(registry, f"timestamp-{unit}") for unit in ("millis", "nanos"))
    good, far = [5, "5", "1970-01-01T00:00:00.005000001Z"], [2**60, "2300-01-01T00:00:00Z"]
    decoded = decode_times(registry, (nanos, 5), *((millis, at) for at in good + far))
    assert decoded.batch["at"].to_list() == [5, 5_000_000, 5_000_000, 5_000_001]
    assert [str(fault) for fault in decoded.faults.values()] == [
        "over-limit: at is too far from 1970 for timestamp-nanos"
    ] * 2


def test_an_avro_file_gives_its_times_and_is_stored_as_before(topic_of, tmp_path):
    timed = record("R", at={"type": "long", "logicalType": "timestamp-millis"})
    assert column(topic_of(timed).decode({"at": "1970-01-01T00:00:01Z"}), "at") == [1000]
    stored = {
        SchemaDocuments.from_paths([save(tmp_path, each)], None).to_text()
        for each in (timed, record("R", at="long"))
    }
    assert len(stored) == 1 and "stored_text" not in stored.pop()


def test_produce_checks_a_line_in_avros_encoding():
    reader = JsonReader(SchemaDocuments(True, json.dumps(record("R", n=["null", "int"]))))
    lines = reader.checked([b'{"n": {"int": 1}}', b'{"n": {"int": 1.5}}', b"{"])
    assert next(lines) == b'{"n": {"int": 1}}'
    with pytest.raises(Fault, match="32-bit"):
        next(lines)


def test_one_message_may_be_several_rows(topic_of):
    decoded = topic_of(obj(n=INTEGER), features={"metadata": ["offset"]}).decode(
        [{"n": n} for n in range(40)],
        [],
        b'{"n": 1}\r\n\n{"n": 2}\n',
        [{"n": 1}, {"n": "x"}],
        b'{"n": 1}\n{"n":',
        b'{"n": 1}\nend',
        {"n": 3},
    )
    assert reasons(decoded) == {3: Reason.WRONG_TYPE, 4: Reason.TRUNCATED, 5: Reason.TRAILING_BYTES}
    assert decoded.batch["n"].to_list() == [*range(40), 1, 2, 3]
    assert decoded.batch["kafka-offset"].to_list() == [100] * 40 + [102, 102, 106]


def test_a_key_is_one_row(tmp_path):
    settings = {"format": "json", "framing": "none", "schema": save(tmp_path, obj(n=INTEGER), "n.json")}
    keys = [b'{"n": 1}', b'[{"n": 1}, {"n": 2}]', b"[]"]
    decoded = decode(Messages.of([b'[{"n": 5}, {"n": 6}]'] * 3, keys=keys), **settings, key=settings)
    assert list(decoded.faults) == [1, 2] and decoded.batch["kafka-key.n"].to_list() == [1, 1]


def test_avros_json_encoding_reads_as_its_binary_one(tmp_path):
    place = record(
        "geo.Place", lat=["null", "double"], tags=["null", {"type": "map", "values": ["null", "int"]}]
    )
    state = {"type": "enum", "name": "State", "symbols": ["ON"]}
    schema = record(
        "R", at=["null", place], any=array(["null", "long", "string", "bytes", state, array("int")])
    )
    rows = [
        {"at": None, "any": [None, 5, "x", b"\xff", ("State", "ON"), [1]]},
        {"at": {"lat": 1.5, "tags": {"map": 1, "int": None}}, "any": []},
        {"at": {"lat": None, "tags": {}}, "any": ["5"]},
    ]
    fastavro.json_writer(text := io.StringIO(), schema, rows)
    settings = {"framing": "none", "schema": save(tmp_path, schema)}
    from_json = decode(messages(*text.getvalue().encode().splitlines()), format="json", **settings)
    from_binary = decode(messages(*(encode(schema, row) for row in rows)), **settings)
    assert not from_json.faults and exactly(from_json.batch.rows()) == exactly(from_binary.batch.rows())


def test_a_wrapped_decimal_is_bytes(topic_of):
    decimal = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    decoded = topic_of(record("R", d=["null", decimal])).decode(
        {"d": {"bytes": "\xff5"}}, {"d": "5"}, {"d": 0.5}
    )
    assert column(decoded, "d") == [-2.03, 5, 0.5]


def test_avro_encoding_settles_what_could_be_plain_json(tmp_path):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    fee = {"type": "fixed", "name": "Fee", "size": 2, "logicalType": "decimal", "precision": 4, "scale": 1}
    maps = {"type": "map", "values": {"type": "map", "values": "int"}}
    schema = record("R", price=price, fees=array(fee), tip=["null", price], m=["null", maps])
    # The bytes of some, such as 0.53 and 125.94, are digits.
    rows = [
        {"price": Decimal(n) / 100, "fees": [Decimal(n % 9999) / 10], "tip": Decimal(n) / 100, "m": {}}
        for n in [*range(-300, 300), 0x3132, 0x2D31]
    ]
    fastavro.json_writer(text := io.StringIO(), schema, rows)
    lines = messages(*text.getvalue().encode().splitlines())
    settings = {"framing": "none", "schema": save(tmp_path, schema)}
    assert "set `avro_encoding: true`" in decode(lines, format="json", **settings).faults[0].detail

    from_json = decode(lines, format="json", avro_encoding=True, **settings)
    from_binary = decode(messages(*(encode(schema, row) for row in rows)), **settings)
    assert not from_json.faults and exactly(from_json.batch.rows()) == exactly(from_binary.batch.rows())


def test_avro_encoding_needs_an_avro_schema(topic_of):
    with pytest.raises(HeadraceError, match="is a JSON Schema"):
        topic_of(obj(n=INTEGER), avro_encoding=True)
    with pytest.raises(ValueError, match="with an Avro schema"):
        TopicConfig(format="json", framing="none", avro_encoding=True)


def test_a_json_schema_under_the_default_format_is_told_the_remedy(topic_of):
    with pytest.raises(HeadraceError, match="set `format: json`"):
        topic_of(obj(n=INTEGER), format="avro")
    assert column(topic_of(obj(n=INTEGER), format="json").decode({"n": 1}), "n") == [1]


def test_plain_json_may_have_a_key_that_names_a_branch(topic_of):
    inner = record("Geo", Geo=["null", record("Inner", x=["null", "int"])])
    topic = topic_of(record("R", m=["null", {"type": "map", "values": "string"}], g=["null", inner]))
    decoded = topic.decode(
        {"m": {"map": "a"}, "g": {"Geo": {"x": 1}}},
        {"m": {"map": {"k": "b"}}, "g": {"Geo": {"Geo": {"Inner": {"x": {"int": 2}}}}}},
    )
    assert (column(decoded, "m.key"), column(decoded, "g.Geo.x")) == ([[b"map"], [b"k"]], [1, 2])


def test_a_bad_wrapped_value_is_no_null(topic_of):
    topic = topic_of(record("R", g=["null", record("Geo", lat=["null", "double"])]))
    assert topic.faults({"g": {"Geo": {"lat": {"string": "x"}}}}) == {
        0: "wrong-type: g.lat is of type object, and the schema says number"
    }


def test_a_json_schema_has_no_wrapped_values(topic_of):
    assert list(topic_of(obj(["s"], s=STRING)).faults({"s": {"string": "x"}})) == [0]


def test_nested_unions_take_time_in_proportion(topic_of):
    """Each level could be plain or wrapped. Trying both at each would take 2**30 steps."""
    schema, value = "int", "x"
    for _ in range(30):
        schema, value = ["null", {"type": "map", "values": schema}], {"map": {"map": value}}
    assert list(topic_of(record("R", v=schema)).faults(*[{"v": value["map"]}] * 200)) == list(range(200))


def test_unknown_keys_are_asked_about_until_they_are_let_by():
    schema, asked = SchemaDocuments(False, json.dumps(obj(n=INTEGER))).parse(), []

    def ask(text):
        asked.append(json.loads(text)["n"])
        return Fault(Reason.INCOMPATIBLE_SCHEMA, "new") if b"new" in text else None

    decoder = JsonDecoder(schema, Layout(features_of(schema)), Limits(), False, False, ask)
    values = [{"n": 0, "old": 1}, {"n": 1, "old": 1}, {"n": 2, "new": None}, {"n": 3, "new": 1}, {"new": 1}]
    for _ in range(2):
        bodies = Bodies.join([json.dumps(value).encode() for value in values])
        batch, faults, _ = decoder.decode(bodies, [decoder.compile(None)])
        assert batch["n"].to_list() == [0, 1, 2] and sorted(faults) == [3, 4]
    assert asked == [0, 3, 3]
