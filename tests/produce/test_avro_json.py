import json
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
        (PRICE, '"1.25"', "write 1.25 with no quotes"),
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
