"""The advice for a topic whose messages are all bad, judged by following it."""

import codecs
import json
import re
import zlib
from itertools import product

import pytest
import yaml
from pydantic import ValidationError

from headrace.config import TopicConfig, load_config
from headrace.config.topic import Format, Framing
from headrace.decode.framing.advice import likely_framing
from headrace.decode.registry import open_registry
from headrace.decode.topic import TopicDecoder
from tests.decode.avro.generate import encode
from tests.decode.framed import FORMS, ROWS, SCHEMA, Framer
from tests.decode.support import decode, messages, prefixed, save

ROW = {"id": 7}
JSON_SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}
TEXT, AVRO = json.dumps(ROW).encode(), encode(SCHEMA, ROWS[0])
COLUMNS = {"type": "struct", "optional": True, "fields": [{"field": "id", "type": "int64"}]}
EVENT_COLUMNS = [
    COLUMNS | {"field": "before"},
    COLUMNS | {"field": "after"},
    {"field": "op", "type": "string"},
]
EVENT = {"before": None, "after": ROW, "op": "c"}
AVRO_FORMS = [form for form in FORMS if not form.startswith("container-")] + ["container-snappy"]


def advised(advice):
    return [yaml.safe_load(each) for each in re.findall(r"`(\w+: [^`]+)`", advice)]


def follow(sample, settings):
    """Where the advice offers several formats, the first is taken."""
    advice = likely_framing(sample, TopicConfig(**settings))
    changes = {key: value for each in reversed(advised(advice)) for key, value in each.items()}
    return settings | changes | {"apicurio": settings.get("apicurio", {}) | changes.get("apicurio", {})}


def every_setting(schema):
    ids = [{}, {"id_bytes": 8}, {"id_in": "header"}]
    for format, framing, apicurio in product(Format.__args__, Framing.__args__, ids):
        settings = {"format": format, "framing": framing, "apicurio": apicurio, "schema": schema}
        try:
            TopicConfig(**settings)
        except ValidationError:
            continue
        if framing == "apicurio" or not apicurio:
            yield settings


def sample_of(form, registry):
    json_id = registry.register("texts-value", json.dumps(JSON_SCHEMA), "JSON")
    others = {
        "length-prefixed": bytes([len(AVRO)]) + AVRO,
        "json": TEXT,
        "json-indented": json.dumps(ROW, indent=2).encode(),
        "json-confluent": prefixed(json_id, TEXT),
        "json-length-32": b" " + TEXT.ljust(32),
        "json-length-123": b"{" + TEXT.ljust(123),
        "json-124-bytes": TEXT.ljust(124),
        "json-length-200": b"\xc8\x01" + TEXT.ljust(200),
    }
    return messages(None, others.get(form) or Framer(registry).frame(form, ROWS[0]))


JSON_FORMS = ["", "-indented", "-confluent", "-length-32", "-length-123", "-124-bytes", "-length-200"]


@pytest.mark.parametrize("form", [*AVRO_FORMS, "length-prefixed", *(f"json{each}" for each in JSON_FORMS)])
def test_from_any_settings_it_names_only_changes_and_they_work(form, registry, tmp_path):
    sample, is_json = sample_of(form, registry), form.startswith("json")
    schema = save(tmp_path, JSON_SCHEMA, "s.json") if is_json else save(tmp_path, SCHEMA)
    ends = {}
    for settings in every_setting(schema):
        config = TopicConfig(**settings)
        for ((key, value),) in map(dict.items, advised(likely_framing(sample, config))):
            was = config.model_dump()[key]
            assert not (value.items() & was.items()) if key == "apicurio" else value != was
        followed = TopicConfig(**follow(sample, settings))
        advice = likely_framing(sample, followed)
        assert advice.startswith("The framing looks right. Check ") and not advised(advice)
        if followed.format in ("protobuf", "example"):  # Bytes cannot tell these from Avro.
            assert not is_json and "`format`" in advice
        else:
            ends[followed.model_dump_json()] = follow(sample, settings)
    for settings in ends.values():
        assert [row["id"] for row in decode(sample, registry, **settings).batch.rows()] == [7]
    assert ends


@pytest.mark.parametrize(("body", "schema", "format"), [(AVRO, SCHEMA, "AVRO"), (TEXT, JSON_SCHEMA, "JSON")])
def test_glue(aws, body, schema, format):
    version = aws.register("events", schema, format).bytes
    for sample in map(messages, [b"\3\0" + version + body, b"\3\5" + version + zlib.compress(body)]):
        topics = {"events": follow(sample, {})}
        config = load_config({"kafka": {"bootstrap.servers": "x"}, "aws": aws.settings, "topics": topics})
        decoder = TopicDecoder("events", config.topic("events"), open_registry(config))
        decoder.adopt(decoder.propose(None, sample))
        assert [row["id"] for row in decoder.decode(sample).batch.rows()] == [7]
        assert not advised(likely_framing(sample, decoder.config))


@pytest.mark.parametrize(
    ("document", "envelope"),
    [
        ({"schema": COLUMNS, "payload": ROW}, "connect"),
        ({"schema": {"type": "struct", "fields": EVENT_COLUMNS}, "payload": EVENT}, "debezium"),
        (EVENT, "debezium"),
    ],
)
def test_envelopes(document, envelope, tmp_path):
    sample, schema = messages(json.dumps(document).encode()), save(tmp_path, JSON_SCHEMA, "s.json")
    starts = [
        {"format": "json", "framing": "none", "schema": schema},
        *([{}] if "schema" in document else []),
    ]
    for settings in starts:
        followed = follow(sample, settings)
        assert [row["id"] for row in decode(sample, **followed).batch.rows()] == [7]
        assert followed["envelope"] == envelope
        assert not advised(likely_framing(sample, TopicConfig(**followed)))


def test_json_with_a_byte_order_mark(tmp_path):
    sample = messages(codecs.BOM_UTF8 + TEXT)
    followed = follow(sample, {"schema": save(tmp_path, JSON_SCHEMA, "s.json")})
    assert (followed["format"], followed["framing"]) == ("json", "none")
    assert [row["id"] for row in decode(sample, **followed).batch.rows()] == [7]


@pytest.mark.parametrize(
    ("value", "settings", "advice"),
    [
        (AVRO, {}, "The messages look like `framing: none`, which needs the writer's schema in `schema`."),
        (
            prefixed(1, b"\0\x08\x07"),
            {"format": "protobuf"},
            "The framing looks right. Check `format`, `schema`, `message_type` and that this is the "
            "producers' registry.",
        ),
        (
            TEXT,
            {"format": "json", "framing": "none", "schema": "s.json"},
            "The framing looks right. Check `schema` and `envelope`.",
        ),
        (
            b"\2\x08\x07" * 2,
            {"format": "example", "framing": "length-prefixed"},
            "The framing looks right. Check `format`.",
        ),
        (None, {}, "There are only tombstones."),
    ],
)
def test_the_words(value, settings, advice):
    assert likely_framing(messages(value), TopicConfig(**settings)) == advice
