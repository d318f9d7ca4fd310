import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from headrace.decode.avro.schema import parse_schema
from headrace.decode.format import SchemaSource
from headrace.errors import Fault
from headrace.produce import avro_json
from tests.cli.desk import array, encode, record

PRICE = {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2}
GEAR = {"type": "enum", "name": "Gear", "symbols": ["LOW", "DRIVE"]}
PAIR = {"type": "fixed", "name": "Pair", "size": 2}
PETS = [record("Cat", lives="int"), record("Dog", tricks="int")]
DEFAULTED = {"type": "record", "name": "R", "fields": [{"name": "a", "type": "int", "default": 5}]}


def timed(logical_type, kind="long"):
    return {"type": kind, "logicalType": logical_type}


DATE, NOON = timed("date", "int"), datetime(2026, 1, 31, 12, tzinfo=UTC)


def from_line(schema, line):
    parsed = parse_schema(SchemaSource(json.dumps(schema)))
    return avro_json.encode(parsed, avro_json.parse_json(line.encode()))


@pytest.mark.parametrize(
    ("schema", "line", "value"),
    [
        ("long", "9007199254740993", 2**53 + 1),
        ("int", "3.0", 3),
        ("double", "NaN", float("nan")),
        ("float", "-Infinity", float("-inf")),
        ("float", "3.4028235e38", 3.4028234663852886e38),
        (["null", "double"], '{"double": 21}', 21.0),
        (["float", "double", "long"], "1", ("long", 1)),
        (["float", "double", "long"], "0.1", ("double", 0.1)),
        (PETS, '{"tricks": 2}', ("Dog", {"tricks": 2})),
        (PETS, '{"Cat": {"lives": 9}}', ("Cat", {"lives": 9})),
        (["null", {"type": "map", "values": "int"}], '{"map": 1}', {"map": 1}),
        (record("R", a=["int", "null"]), "{}", {"a": None}),
        (DEFAULTED, "{}", {"a": 5}),
        (PRICE, "-1.5", Decimal("-1.50")),
        (PRICE | PAIR | {"precision": 4}, "12", Decimal("12.00")),
        (PAIR, '"\\u0000\\u00ff"', b"\0\xff"),
        (array(GEAR), '["DRIVE"]', ["DRIVE"]),
        ("long", '"-9007199254740993"', -(2**53) - 1),
        ("int", '"3.0"', 3),
        ("double", '"1e-3"', 0.001),
        ("double", '"-Infinity"', float("-inf")),
        ("double", "18446744073709551616", 2.0**64),
        (["long", "string"], '"3"', ("string", "3")),
        (["null", "long"], '{"long": "3"}', 3),
        (PRICE, '"1.25"', Decimal("1.25")),
        ([PRICE, "string"], '"1.25"', "1.25"),
        (DATE, '"1969-12-31"', date(1969, 12, 31)),
        (timed("time-millis", "int"), '"12:30:45.5"', time(12, 30, 45, 500_000)),
        (timed("time-micros"), '"00:30:00+01:00"', time(23, 30)),
        (timed("timestamp-millis"), '"2026-01-31T14:00:00.1239+02:00"', NOON.replace(microsecond=123_000)),
        (timed("timestamp-millis"), '"1969-12-31t23:59:59.9995z"', -1),
        (timed("timestamp-micros"), '"2026-01-31 12:00:00"', NOON),
        (timed("local-timestamp-micros"), '"2026-01-31T12:00:00"', NOON.replace(tzinfo=None)),
        (timed("timestamp-nanos"), '"1970-01-01T00:00:01.000000007Z"', 10**9 + 7),
    ],
)
def test_a_line_gives_the_bytes_that_fastavro_writes(schema, line, value):
    assert from_line(schema, line) == encode(schema, value)


@pytest.mark.parametrize(
    ("schema", "line", "message"),
    [
        ("int", "2147483648", "expected int, not 2147483648"),
        ("int", "1.5", "expected int, not 1.5"),
        ("int", "true", "expected int, not true"),
        ("long", "1e999999999", "expected long"),
        ("float", "1e39", "expected float, not 1E"),
        ("float", "1" + "0" * 39, "expected float"),
        ("double", "1e999", "expected double"),
        ("string", '"\\ud800"', "expected string"),
        ("bytes", '"€"', "expected bytes"),
        (PRICE, "1.234", "5 digits, 2 after the point"),
        (PRICE, "1000", "5 digits, 2 after the point"),
        (PRICE, '"1.234"', "5 digits, 2 after the point"),
        (array(PRICE), '["1.25", "5"]', r"\[1\]: some decimals are quoted numbers"),
        (array(PRICE), '["\\u0001", "12"]', "with no quotes"),
        ("long", '"007"', 'expected long, not "007"'),
        ("long", '"1,000"', "expected long"),
        ("long", '"NaN"', "expected long"),
        ("long", '"9223372036854775808"', "expected long"),
        ("double", '"1e999"', "expected double"),
        ("double", '"1e99999999999999999999"', "expected double"),
        ("long", '"2026-01-31T12:00:00Z"', "expected long, not"),
        (DATE, '"2026-02-30"', "as a number or as text such as 2026-01-31,"),
        (DATE, '"2026-01-31T12:00:00Z"', "such as 2026-01-31,"),
        (["null", timed("timestamp-millis")], '"31/01/2026"', "such as 2026-01-31T12:00:00Z"),
        (timed("timestamp-nanos"), '"2300-01-01T00:00:00Z"', "expected long"),
        (GEAR, '"DRIV"', "did you mean 'DRIVE'"),
        (record("R", a=array(record("S", b="int"))), '{"a": [{"b": 1}, {}]}', r"a\[1\].b is missing"),
        (record("R", speed="int"), '{"sped": 1}', "no field 'sped'; did you mean 'speed'"),
        (record("R", a="int"), '{"a": 1, "a": 2}', "'a' appears twice"),
        (record("R", a=["null", "R"]), '{"a":' * 70 + "null" + "}" * 70, "nested past the limit"),
    ],
)
def test_what_does_not_fit_is_named(schema, line, message):
    with pytest.raises(Fault, match=message):
        from_line(schema, line)
