"""JSON Lines, as `headrace produce` turns them into bodies of the other formats."""

import pytest

from headrace.config import TopicConfig
from headrace.errors import Fault
from headrace.produce.lines import line_encoder
from tests.decode.protobuf.protos import compiled, save_set
from tests.decode.support import decode, messages, save


def encoded(config, line):
    (body,) = line_encoder(TopicConfig(**config), None).encode([line])
    return body


@pytest.fixture
def configs(tmp_path):
    (tmp_path / "keys.yaml").write_text("n: int64\nxs: float32[*]")
    properties = {"n": {"type": "integer"}, "xs": {"items": {"type": "number"}}}
    file = compiled("message A {} message B { message M { int64 n = 1; repeated float xs = 2; } }")
    formats = {
        "protobuf": {"schema": save_set(tmp_path / "set.binpb", file), "message_type": "B.M"},
        "json": {"schema": save(tmp_path, {"properties": properties, "required": ["n", "xs"]}, "event.json")},
        "example": {"schema": tmp_path / "keys.yaml"},
    }
    return {name: {"format": name, "framing": "none", **config} for name, config in formats.items()}


@pytest.mark.parametrize(
    ("format", "line"),
    [
        *(
            (format, b'{"n": 9007199254740993, "xs": [1, 0.5]}\r\n')
            for format in ("protobuf", "json", "example")
        ),
        *(
            (format, b'{"n": "9007199254740993", "xs": [1, "0.5"]}')
            for format in ("protobuf", "json", "example")
        ),
        (
            "example",
            b'{"features": {"feature": {"n": {"int64List": {"value": ["9007199254740993"]}},'
            b' "xs": {"floatList": {"value": [1, 0.5]}}}}}',
        ),
    ],
)
def test_a_line_decodes_to_its_values(configs, format, line):
    body = encoded(configs[format], line)
    assert list(decode(messages(body), **configs[format]).batch.rows()) == [
        {"n": 2**53 + 1, "xs": [1.0, 0.5]}
    ]


@pytest.mark.parametrize(
    ("format", "line", "error"),
    [
        ("protobuf", b"[]", "not a JSON object"),
        ("protobuf", b'{"m": 1}', 'no field named "m"'),
        ("protobuf", b'{"n": 1.5}', "Failed to parse n field"),
        ("protobuf", b'{"n": Infinity}', "nfinity"),
        ("json", b'{"n": "one", "xs": []}', "wrong-type: n "),
        ("example", b'{"n": "0.5"}', "n does not hold int64"),
        ("example", b'{"n": 1, "text": "\\ud800"}', "half a surrogate pair"),
        ("json", b'{"n": 1', "truncated"),
        ("example", b'{"xs": []}', "n has no value"),
        ("example", b'{"n": 0.5}', "n does not hold int64"),
        ("example", b'{"n": 9223372036854775808}', "too large for int64"),
    ],
)
def test_a_line_that_would_be_a_bad_message_is_refused(configs, format, line, error):
    with pytest.raises(Fault, match=error):
        encoded(configs[format], line)


def test_a_nested_type_gets_its_message_indexes(configs):
    assert line_encoder(TopicConfig(**configs["protobuf"]), None).source.message_indexes == (1, 0)


@pytest.mark.parametrize("format", ["protobuf", "json", "example"])
def test_numbers_that_are_not_finite(configs, format):
    line = b'{"n": 1, "xs": [NaN, "NaN", -Infinity, "Infinity"]}'
    body = encoded(configs[format], line)
    (row,) = decode(messages(body), **configs[format]).batch.rows()
    assert repr(row["xs"]) == "[nan, nan, -inf, inf]"


def test_json_with_no_schema_is_checked_only_for_its_syntax():
    config = {"format": "json", "framing": "none"}
    assert encoded(config, b' {"a": [1, "b"]}') == b'{"a": [1, "b"]}'
    with pytest.raises(Fault, match="truncated"):
        encoded(config, b'{"a": ')
