"""JSON Schemas as people write them: tags, conditions, additional properties and YAML."""

import json
import logging

import pytest

from headrace.decode.advice import left_out_warnings
from headrace.decode.json.json_schema import parse_json_schema
from headrace.decode.json.render import render_json_schema
from headrace.decode.types import features_of
from headrace.errors import ConfigError, Reason
from tests.decode.evolving import Evolving
from tests.decode.support import decoder_for, messages, prefixed, reasons, save

PLAIN = {"format": "json", "framing": "none"}
INTEGER, NUMBER, STRING = ({"type": each} for each in ("integer", "number", "string"))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def when(kind, **properties):
    return {"if": {"properties": {"type": {"const": kind}}}, "then": {"properties": properties}}


@pytest.fixture
def reader(tmp_path):
    return lambda schema, **config: decoder_for(schema=save(tmp_path, schema, "s.json"), **PLAIN | config)


def decoded(decoder, *values):
    return decoder.decode(messages(*(json.dumps(each).encode() for each in values)))


def rows_of(decoder, *values):
    return list(decoded(decoder, *values).batch.rows())


def tagged(first, second):
    """Only the tag tells which branch a value with both `a` and `b` is in."""
    branches = [
        record(kind=first, a=INTEGER) | {"title": "A"},
        record(kind=second, b=INTEGER) | {"title": "B"},
    ]
    return record(x={"oneOf": branches})


TAGGED = tagged({"enum": ["a1", "a2"]}, {"enum": ["b1", "b2"]})
NULLABLE = record(id=INTEGER, user={"nullable": True, "allOf": [record(age=INTEGER, tags={"items": STRING})]})
CONDITIONAL = record(type=STRING, meta=record(id=INTEGER)) | {
    "allOf": [
        when("paid", data=record(cents=INTEGER, note=STRING), meta=record(card=STRING)),
        when("sent", data=record(cents=NUMBER, note=INTEGER)) | {"else": {"properties": {"why": STRING}}},
    ]
}
ADDITIONAL = record(m=record(total=NUMBER) | {"additionalProperties": NUMBER})


@pytest.mark.parametrize(
    "schema",
    [
        TAGGED,
        tagged({"allOf": [{"enum": ["a1"]}]}, {"allOf": [{"enum": ["b1"]}]}),
        tagged({"anyOf": [{"const": "a1"}, {"const": "a2"}]}, STRING),
    ],
)
def test_an_enum_chooses_the_branch(reader, schema):
    rows = rows_of(reader(schema), *({"x": {"kind": kind, "a": 1, "b": 2}} for kind in ("a1", "b1")))

    assert [(row["x.A-present"], row["x.B-present"]) for row in rows] == [(True, False), (False, True)]


def test_branches_that_differ_only_in_what_the_release_ignored_stay_one(reader):
    one, other = record(kind={"enum": ["a", "b"]}), record(kind={"enum": ["c", "d"]}) | when("c", n=INTEGER)
    decoder = reader(record(x={"oneOf": [one, other]}))

    assert rows_of(decoder, {"x": {"kind": "c"}}) == [{"x.kind": b"c"}]


@pytest.mark.parametrize(
    ("schema", "released", "left_out"),
    [
        (NULLABLE, ["id", "user.age", "user.tags"], "user-present"),
        (CONDITIONAL, ["type", "meta.id"], "meta.card, data.cents, data.note, why"),
        (ADDITIONAL, ["m.total"], "m.key, m.value"),
    ],
)
def test_new_features_appear_only_when_asked_for(reader, schema, released, left_out):
    decoder, names = reader(schema), left_out.split(", ")
    (warning,) = left_out_warnings(decoder, decoder.reader)

    assert decoder.reader.features.names == released
    assert f"left out: {left_out}." in warning
    everything = reader(schema, evolve=True).reader.features
    assert set(everything.names) >= {*released, *names}
    assert reader(schema, features={"include": [*released, *names]}).reader.features == everything


def test_nullable_beside_all_of(reader, tmp_path):
    values = [{"id": 1, "user": {"age": 3, "tags": []}}, {"id": 2, "user": None}]
    unasked = reader(NULLABLE)
    assert reasons(decoded(unasked, *values)) == {1: Reason.WRONG_TYPE}

    bodies = [json.dumps(each).encode() for each in values]
    run = Evolving(bodies, pinned=unasked.reader, schema=tmp_path / "s.json", **PLAIN)

    assert [row["user-present"] for row in run.rows] == [True, False]
    assert run.versions[0].features["user-present"].default is True


def test_conditional_properties_are_nullable_and_hold_the_values_of_every_condition(reader):
    values = [
        {"type": "paid", "meta": {"id": 1, "card": "c"}, "data": {"cents": 5, "note": "n"}},
        {"type": "sent", "meta": {"id": 2}, "data": {"cents": 0.5, "note": 7}},
        {"type": "lost", "meta": {"id": 3}, "data": {}, "why": "w"},
    ]

    rows = rows_of(reader(CONDITIONAL, evolve=True), *values)

    assert [(row["meta.card"], row["data.cents"], row["data.note"], row["why"]) for row in rows] == [
        (b"c", 5.0, b'"n"', b""),
        (b"", 0.5, b"7", b""),
        (b"", 0.0, b"", b"w"),
    ]


def test_what_the_release_ignored_cannot_make_a_schema_unusable(reader):
    broken = record(id=INTEGER) | when("a", x={"$ref": "elsewhere.json"})
    looping = record(id=INTEGER) | {"then": {"$ref": "#"}}
    clashing = record(m=record(key=STRING) | {"additionalProperties": NUMBER})

    assert reader(broken).reader.features.names == reader(looping).reader.features.names == ["id"]
    assert rows_of(reader(clashing, evolve=True), {"m": {"key": "k", "eu": 1}}) == [
        {"m.key": b"k", "m.other.key": [b"eu"], "m.other.value": [1.0]}
    ]


@pytest.mark.parametrize("schema", [TAGGED, NULLABLE, CONDITIONAL, ADDITIONAL])
def test_a_rendered_schema_gives_the_same_features_and_tags(schema):
    parsed = parse_json_schema([("", schema)])
    rendered = render_json_schema(parsed)

    again = parse_json_schema([("", rendered)])

    assert (features_of(again), render_json_schema(again)) == (features_of(parsed), rendered)
    assert ('"enum": ["b1", "b2"]' in json.dumps(rendered)) == (schema is TAGGED)


def test_a_writer_adds_a_tag_and_additional_properties(registry):
    newer = tagged({"enum": ["a1", "a2"]}, {"enum": ["b1", "b2", "b3"]}) | {"additionalProperties": INTEGER}
    first = registry.register("events-value", json.dumps(TAGGED), "JSON")
    second = registry.register("other-value", json.dumps(newer), "JSON")
    values = [
        prefixed(first, b'{"x": {"kind": "a1", "a": 1}}'),
        prefixed(second, b'{"x": {"kind": "b3", "a": 1, "b": 2}, "n": 3}'),
    ]

    run = Evolving(values, registry, format="json")

    assert [(row["x.B.b"], row["value.key"]) for row in run.rows] == [(0, []), (2, [b"n"])]


def test_a_writer_with_another_title_gets_one_warning(registry, caplog):
    ours = registry.register("events-value", json.dumps(record(id=INTEGER) | {"title": "Opened"}), "JSON")
    theirs = registry.register("Closed", json.dumps(record(id=INTEGER) | {"title": "Closed"}), "JSON")
    sample = messages(*(prefixed(each, b'{"id": 1}') for each in (ours, theirs, theirs)))
    decoder = decoder_for(sample, registry, format="json")

    with caplog.at_level(logging.WARNING):
        assert len(decoder.decode(sample).batch) == 3

    (warning,) = decoder.warnings
    assert "are Closed, and are stored as Opened" in warning
    assert caplog.text.count(warning) == 1
    remedied = decoder_for(sample, registry, format="json", other_types="skip")
    assert reasons(remedied.decode(sample)) == {1: Reason.OTHER_TYPE, 2: Reason.OTHER_TYPE}


YAML = """\
title: 2026-01-31
properties:
  on: &flag {type: [boolean, null]}
  404: {<<: *flag, description: no}
  country: {enum: [NO, SE]}
  price: {$ref: money.yml}
required: [on, country, price]
"""


@pytest.mark.parametrize("name", ["s.yaml", "1.0.0"])
def test_yaml(tmp_path, name):
    (tmp_path / "money.yml").write_text("type: number")
    (tmp_path / name).write_bytes(YAML.replace("\n", "\r\n").encode("utf-8-sig"))
    decoder = decoder_for(schema=[tmp_path / "money.yml", tmp_path / name], **PLAIN)

    assert rows_of(decoder, {"on": None, "404": True, "country": "NO", "price": 1}) == [
        {"on-present": False, "on": 0, "404-present": True, "404": 1, "country": b"NO", "price": 1.0}
    ]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("type: object\n  properties: [", r"s\.yaml, line 2"),
        ("a: &a [*a]", "alias inside"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "past the limit",
        ),
        ("", "neither JSON nor"),
        ("id: 1", "gives no `type`"),
    ],
    ids=["syntax", "loop", "aliases", "empty", "message"],
)
def test_bad_yaml_is_refused(tmp_path, text, problem):
    (tmp_path / "s.yaml").write_text(text)

    with pytest.raises(ConfigError, match=problem):
        decoder_for(schema=tmp_path / "s.yaml", **PLAIN)
