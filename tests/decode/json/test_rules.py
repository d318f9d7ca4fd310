"""Each rule with exact values, through the topic decoder and then TensorFlow's parser."""

import json

import pytest

from headrace.config import TopicConfig
from headrace.decode.topic import TopicDecoder
from headrace.errors import ConfigError
from tests.decode.avro.generate import array, record
from tests.decode.json.schemas import BOOLEAN, INTEGER, NUMBER, STRING, obj
from tests.decode.support import decode, decoder_for, messages, prefixed, save

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    "schema", [obj(n=INTEGER), record("R", n="long")], ids=["json-schema", "avro-schema"]
)
def test_integers_stay_exact(topic_of, schema):
    numbers = [2**53 + 1, 2**63 - 1, -(2**63)]
    topic_of(schema).expect(
        *({"n": n} for n in numbers), b'{"n": 5.0}', rows=[{"n": n} for n in (*numbers, 5)]
    )


def test_missing_optional_keys_are_null(topic_of):
    topic_of(obj(["s", "at"], s=STRING | {"default": "unused"}, at=obj(x=NUMBER))).expect(
        {},
        {"s": None, "at": {"x": 1}},
        {"s": ""},
        rows=[
            {"s-present": False, "s": b"", "at-present": False, "at.x": 0.0},
            {"s-present": False, "s": b"", "at-present": True, "at.x": 1.0},
            {"s-present": True, "s": b"", "at-present": False, "at.x": 0.0},
        ],
    )


def test_extra_keys_are_reported_once_and_within_bounds(topic_of, caplog):
    topic = topic_of(obj(at=obj(x=INTEGER)))
    for _ in range(2):
        topic.expect({"at": {"x": 1, "z": 2}, "note": "hi"}, rows=[{"at.x": 1}])
    assert topic.decoder.writers()[0].dropped_fields == ("note", "at.z")
    assert caplog.text.count("so they are dropped: note, at.z") == 1
    topic.decode(*({"at": {"x": 1}, f"key{n}": 0} for n in range(500)))
    assert len(topic.decoder.writers()[0].dropped_fields) == 100


@pytest.mark.parametrize(
    ("schema", "good", "text", "detail"),
    [
        (INTEGER, 1, '"five"', "is of type string, and the schema says integer"),
        (INTEGER, 1, "true", "is of type boolean, and the schema says integer"),
        (INTEGER, 1, "null", "is missing or null, and the schema says integer"),
        (INTEGER, 1, "1.5", "is not a 64-bit integer"),
        (INTEGER, 1, str(2**63), "is not a 64-bit integer"),
        (INTEGER, 1, "9007199254740993.0", "is not a 64-bit integer"),
        (NUMBER, 1, '"nan"', "is of type string, and the schema says number"),
        (NUMBER, 1, "9" * 400, "is not a number"),
        (BOOLEAN, True, "1", "is of type integer, and the schema says boolean"),
        (STRING, "", "5", "is of type integer, and the schema says string"),
        (array(INTEGER), [1], "1", "is of type integer, and the schema says array"),
        (array(INTEGER), [1], '[1, "x"]', "is of type string, and the schema says integer"),
        ({"type": ["string", "integer"]}, 1, "[]", "is of type array, and the schema says string or integer"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_wrong_type_is_a_bad_message(topic_of, schema, good, text, detail):
    topic = topic_of(obj(v=schema))
    values = [{"v": good}, f'{{"v": {text}}}'.encode(), {"v": good}]
    assert topic.faults(*values) == {1: f"wrong-type: v {detail}"}
    assert list(topic.decode(*values).batch.rows()) == list(topic.decode(values[0]).batch.rows()) * 2


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"", "truncated"),
        (b'{"s": "a', "truncated"),
        (b'{"s": "a"} {}', "trailing-bytes"),
        (b'{"s": "\xff"}', "malformed"),
        (b'{"s": "a", "n": nan}', "malformed"),
        (b'{"s": "a", "n": 01}', "malformed"),
        (b'\0\0\0\0\1{"s": "a"}', "malformed"),
    ],
)
def test_text_that_is_not_json(topic_of, text, reason):
    decoded = topic_of(obj(s=STRING)).decode(text, b' {"s": "b"}\r\n', text)
    assert [(index, fault.reason) for index, fault in decoded.faults.items()] == [(0, reason), (2, reason)]
    assert list(decoded.batch.rows()) == [{"s": b"b"}]


def test_an_excluded_feature_is_not_checked(topic_of):
    topic_of(obj(a=INTEGER, b=INTEGER), features={"exclude": "b"}).expect({"a": 1, "b": "x"}, rows=[{"a": 1}])


def test_arrays_maps_and_their_nulls(topic_of):
    schema = obj(grid=array(array({"type": ["integer", "null"]})), tags={"additionalProperties": BOOLEAN})
    topic_of(schema).expect(
        {"grid": [[1, None], []], "tags": {"b": True, "a": False}},
        rows=[
            {
                "grid-item-item-present": [[True, False], []],
                "grid": [[1, 0], []],
                "tags.key": [b"b", b"a"],
                "tags.value": [1, 0],
            }
        ],
    )


def test_objects_in_a_union_are_told_apart_by_constants_and_required_keys(topic_of):
    definitions = {
        "Card": obj(kind={"const": "card"}, n=INTEGER),
        "Cash": obj(kind={"enum": ["cash"]}, n=INTEGER),
        "Gift": obj(code=STRING),
    }
    choices = [{"$ref": f"#/$defs/{name}"} for name in definitions]
    topic = topic_of(obj(pay={"oneOf": choices}) | {"$defs": definitions})
    batch = topic.decode(
        {"pay": {"kind": "cash", "n": 1}}, {"pay": {"code": "x"}}, {"pay": {"kind": "card", "n": 2}}
    ).batch
    assert batch["pay.Card.n"].to_list() == [0, 0, 2]
    assert batch["pay.Cash.n"].to_list() == [1, 0, 0]
    assert batch["pay.Gift-present"].to_list() == [False, True, False]


def test_a_constant_behind_a_reference_tells_objects_apart(topic_of):
    choices = [obj(kind={"$ref": f"#/$defs/{name}"}) | {"title": name} for name in "AB"]
    topic = topic_of(obj(v={"anyOf": choices}) | {"$defs": {name: {"const": name} for name in "AB"}})
    assert topic.decode({"v": {"kind": "B"}}).batch["v.B-present"].to_list() == [True]


def test_a_branch_is_chosen_by_what_fits_and_never_guessed(topic_of):
    choices = [obj("n", n=INTEGER), obj("n", n=STRING), obj("s", s=STRING, k={"const": 1})]
    topic = topic_of(
        obj(v={"anyOf": [each | {"title": title} for title, each in zip("ABC", choices, strict=True)]})
    )
    batch = topic.decode({"v": {"n": 1}}, {"v": {"n": "1"}}, {"v": {"k": 1}}).batch
    assert [batch[f"v.{title}-present"].to_list().index(True) for title in "ABC"] == [0, 1, 2]
    assert topic.faults({"v": {"n": [], "k": 2}}) == {
        0: "wrong-type: v fits no branch of its union: A or B or C"
    }


@pytest.mark.parametrize(
    "nullable",
    [
        {"type": ["null", "integer"]},
        {"oneOf": [{"type": "null", "title": "Not included"}, INTEGER]},
        {"type": "integer", "nullable": True},
        {"enum": [4, None]},
    ],
)
def test_spellings_of_nullable(topic_of, nullable):
    topic_of(obj(n=nullable)).expect(
        {"n": None}, {"n": 4}, rows=[{"n-present": False, "n": 0}, {"n-present": True, "n": 4}]
    )


def test_all_of_joins_properties_and_constraints_play_no_part(topic_of):
    topic_of({"allOf": [obj(a=INTEGER | {"maximum": 1}), obj(b=STRING | {"pattern": "^x$"})]}).expect(
        {"a": 9, "b": "y"}, rows=[{"a": 9, "b": b"y"}]
    )


def test_open_and_recursive_values_are_json_text(topic_of):
    schema = obj(
        ["next"],
        free={"type": "object"},
        pair={"prefixItems": [INTEGER], "type": "array"},
        next={"$ref": "#"},
    )
    topic_of(schema).expect(
        {"free": {"n": 2**70}, "pair": [1, "é"], "next": {"free": {}}},
        rows=[
            {
                "free": b'{"n":1180591620717411303424}',
                "pair": '[1,"é"]'.encode(),
                "next-present": True,
                "next": b'{"free":{}}',
            }
        ],
    )


def test_a_top_level_that_is_no_object_is_called_value(topic_of):
    topic_of(array(NUMBER)).expect([1, 0.5], rows=[{"value": [1.0, 0.5]}])
    topic_of(array(array(record("R", n="int")))).expect([[{"n": 1}]], rows=[{"value.n": [[1]]}])


def test_avro_types(topic_of):
    schema = record(
        "R",
        small="int",
        raw={"type": "fixed", "name": "F", "size": 2},
        state={"type": "enum", "name": "E", "symbols": ["ON"]},
        price={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    )
    schema["fields"].append({"name": "tags", "type": array("string"), "default": ["new"]})
    topic, good = topic_of(schema), {"small": 1, "raw": "ÿa", "state": "ON", "price": 0.1}
    topic.expect(good, rows=[{"small": 1, "raw": b"\xffa", "state": b"ON", "price": 0.1, "tags": [b"new"]}])
    assert topic.faults(good | {"small": 2**31}, good | {"raw": "a"}, good | {"state": "OFF"}) == {
        0: "wrong-type: small is not a 32-bit integer",
        1: "wrong-type: raw is not a string of 2 bytes",
        2: "wrong-type: state is not one of its enum's symbols",
    }


def test_references_to_other_files(tmp_path):
    paths = [
        save(tmp_path, {"definitions": {"point": obj(x=NUMBER)}}, "shapes.json"),
        save(
            tmp_path, obj(at={"$ref": "shapes.json#/definitions/point"}) | {"$id": "urn:event"}, "event.json"
        ),
    ]
    decoded = decode(messages(b'{"at": {"x": 2}}'), format="json", framing="none", schema=paths)
    assert list(decoded.batch.rows()) == [{"at.x": 2.0}]


def test_versions_in_a_registry(registry):
    schemas = [
        obj(n=STRING),
        obj(other=INTEGER),
        obj(n=INTEGER, gone=STRING),
        obj(["added"], n=NUMBER, added=STRING),
    ]
    ids = [registry.register("events-value", json.dumps(schema), "JSON") for schema in schemas]
    sent = messages(*(prefixed(schema_id, b'{"n": 1}') for schema_id in ids))
    decoder = decoder_for(sent, registry, format="json")
    decoded = decoder.decode(sent)
    assert list(decoded.batch.rows()) == [{"n": 1.0, "added-present": False, "added": b""}] * 2
    assert "incompatible-schema: writer schema 1: n is written as string and read as" in str(
        decoded.faults[0]
    )
    assert "incompatible-schema: writer schema 2: n is required, and the writer lacks" in str(
        decoded.faults[1]
    )
    assert [writer.dropped_fields for writer in decoder.writers()] == [(), (), ("gone",), ()]


def test_added_keys_have_defaults_for_older_shards(tmp_path):
    def propose(fields, pinned=None):
        schema = record("R", n="long")
        schema["fields"] += fields
        config = TopicConfig(format="json", framing="none", schema=save(tmp_path, schema))
        return TopicDecoder("events", config, None).propose(pinned)

    added = [{"name": "s", "type": ["null", "string"]}, {"name": "xs", "type": array("int"), "default": [3]}]
    features = propose(added, propose([])).features
    assert {each.name: each.default for each in features} == {
        "n": None,
        "s-present": False,
        "s": "",
        "xs": [3],
    }


def doubling(levels):
    definitions = {f"d{n}": obj(**dict.fromkeys("ab", {"$ref": f"#/$defs/d{n + 1}"})) for n in range(levels)}  # noqa: RUF024
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{levels}": INTEGER}}


def nested(levels):
    return obj(a=nested(levels - 1)) if levels else INTEGER


@pytest.mark.parametrize(
    ("schema", "error"),
    [
        (doubling(40), "limit of 10,000 features"),
        ({"allOf": [{"anyOf": [obj(a=INTEGER), obj(b=INTEGER)]}] * 40}, "limit of 10,000 features"),
        (nested(65), "nested past the limit of 64"),
        (nested(250), "nested past the limit of 64"),
        ({"$ref": "#"}, "form a loop"),
        (obj(a={"$ref": "https://example.invalid/a.json"}), "is never fetched"),
        (obj(a=obj(b={"type": "int"})), "at a.b: 'int' is not a JSON Schema type"),
        ({"id": 7, "note": "a message"}, "event.json gives no `type` or `properties`"),
        (obj(["a"], **{"a": INTEGER, "a-present": BOOLEAN}), "would both be the feature 'a-present'"),
        (
            obj(**{"a.b": array(obj(x=INTEGER)), "a": obj(b=array(obj(y=INTEGER)))}),
            r"the arrays at \['a.b'\] and \['a', 'b'\] would both be named 'a.b'",
        ),
        (obj(**{"a": array(array(INTEGER)), "a-item": array(INTEGER)}), "would both be named 'a-item'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_used(topic_of, schema, error):
    with pytest.raises(ConfigError, match=error):
        topic_of(schema)


def test_messages_may_nest_64_levels(topic_of):
    def lists(depth):
        return b"[" * depth + b"]" * depth

    wide, quoted = [[]] * 100, ['\\"' + "[{" * 100]
    faults = topic_of({"type": "array"}).faults(lists(64), lists(65), wide, quoted, b'{"a":' * 100_000)
    assert faults == dict.fromkeys([1, 4], "over-limit: the JSON is nested past the limit of 64 levels")


@pytest.mark.parametrize(
    ("fields", "large"),
    [
        ([{"name": f"f{n}", "type": ["null", "long"]} for n in range(200)], [{}] * 500),
        ([{"name": "s", "type": "string", "default": "x" * 1000}], [{}] * 500),
        ([{"name": "s", "type": ["null", "string"]}], [{"s": "x" * 70_000}]),
    ],
    ids=["wide items", "long default", "long string"],
)
def test_a_message_that_decodes_to_a_great_size(topic_of, fields, large):
    topic = topic_of(array(record("R") | {"fields": fields}), limits={"decoded_size": "64KiB"})
    assert topic.decode([{}], large).row_messages.tolist() == [0]
    assert topic.faults(large, [{}]) == {0: "over-limit: it decodes to more than limits.decoded_size, 64 KiB"}


def test_a_message_that_would_be_large_once_parsed(topic_of):
    topic = topic_of(obj(s=STRING), limits={"decoded_size": "64KiB"})
    faults = topic.faults(
        {"s": "", "extra": [{}] * 1000}, {"s": "{}," * 1000}, {"s": "", "extra": [{}] * 600}
    )
    assert faults == {0: "over-limit: it decodes to more than limits.decoded_size, 64 KiB"}
