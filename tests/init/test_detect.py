"""What `init` makes of a sample, judged by reading the sample with the config that it would write."""

import json
import random
import re

import pytest

from headrace.check.topic import decode_with_extensions
from headrace.config import load_config
from headrace.decode.example.message import example_class
from headrace.decode.registry import open_registry
from headrace.decode.topic import TopicDecoder
from headrace.init.config_text import config_text
from headrace.init.detect import detect
from headrace.init.trial import Trials
from headrace.messages import Messages
from tests.decode.avro.generate import array, encode, record
from tests.decode.envelope import tables
from tests.decode.framed import FORMS, SCHEMA, Framer, container
from tests.decode.protobuf.protos import compiled, message_class, save_set
from tests.decode.support import prefixed, save

IDS = list(range(1, 21))
TRIPS = [{"id": each, "driver": "ada", "legs": []} for each in IDS]
TEXTS = [json.dumps({"id": each}).encode() for each in IDS]
JUNK = [b"", b"not a record", b"\0\0\0\0\x63junk"]
JSON_SCHEMA = json.dumps({"type": "object", "properties": {"id": {"type": "integer"}}})
PROTO = 'syntax = "proto3"; package shop; message Paid { int64 id = 1; } message Left { string why = 2; }'
PAID = [message_class("shop.Paid", compiled(PROTO))(id=each).SerializeToString() for each in IDS]


class Bench:
    def __init__(self, folder, registry):
        self.folder, self.registry = folder, registry
        self.services = {"kafka": {"bootstrap.servers": "unused"}, "schema_registry": registry.properties}

    def init(self, values, keys=None):
        """Each value may come with its headers."""
        pairs = [each if isinstance(each, tuple) else (each, None) for each in values]
        self.sample = Messages.of([each[0] for each in pairs], keys=keys, headers=[each[1] for each in pairs])
        config = load_config(self.services | {"topics": {"events": {"framing": "container"}}})
        self.entry = detect(Trials(config, "events", self.sample, self.folder), str.__add__)
        self.text = config_text(self.services, {"events": self.entry}, [])
        return {key: value for key, value in self.entry.settings.items() if key != "evolve"}

    def follow(self):
        """Remove the # before each suggested setting."""
        self.text = re.sub(r"^    # (?=\w+: )(?!TODO)", "    ", self.text, flags=re.MULTILINE)

    def read(self):
        for name, text in (self.entry.files | {"headrace.yaml": self.text}).items():
            (self.folder / name).write_text(text)
        config = load_config(self.folder / "headrace.yaml")
        if registry := open_registry(config):
            registry.grace_seconds = 0
        decoder = TopicDecoder("events", config.topic("events"), registry, may_extend=True)
        decoder.adopt(decoder.propose(None, self.sample))
        self.config = config.topic("events")
        return decode_with_extensions(decoder, self.sample).batch

    def column(self, name="id"):
        return self.read()[name].to_list()


@pytest.fixture
def bench(tmp_path, registry):
    return Bench(tmp_path, registry)


def example(**features):
    message = example_class()()
    for name, values in features.items():
        message.features.feature[name].int64_list.value.extend(values)
    return message.SerializeToString()


def with_length(body):
    return bytes([len(body)]) + body


@pytest.mark.parametrize(
    "form", [*(each for each in FORMS if each.startswith(("conf", "api"))), "container-xz"]
)
def test_avro_that_names_its_schema(bench, form):
    framer = Framer(bench.registry)
    settings = bench.init([*JUNK, None, *(framer.frame(form, row) for row in TRIPS)])
    assert settings["format"] == "avro" and bench.entry.settings["evolve"] and not bench.entry.files
    assert bench.column() == IDS


def test_apicurios_global_ids(bench):
    bench.services["schema_registry"] = {"url": f"{bench.registry.url}/apis/ccompat/v7"}
    missing = 404, {"error_code": 40403, "message": "none"}
    bench.registry.overrides = {"globalIds/9": (200, SCHEMA), "ccompat": missing}
    for frame in [
        lambda body: prefixed(9, body),
        lambda body: b"\0" + (9).to_bytes(8) + body,
        lambda body: (body, [("apicurio.value.globalId", (9).to_bytes(8))]),
    ]:
        assert bench.init([frame(encode(SCHEMA, row)) for row in TRIPS])["apicurio"]["id_kind"] == "global"
        assert bench.column() == IDS


@pytest.mark.parametrize(
    ("format", "schema", "bodies"),
    [("protobuf", PROTO, [b"\0" + each for each in PAID]), ("json", JSON_SCHEMA, TEXTS)],
)
def test_the_registry_tells_the_format(bench, format, schema, bodies):
    schema_id = bench.registry.register("other", schema, format.upper())
    values = [*JUNK, *(prefixed(schema_id, each) for each in bodies)]
    assert bench.init(values) == {"format": format, "framing": "confluent"}
    assert bench.column() == IDS

    del bench.services["schema_registry"]
    assert bench.init(values) == {"format": format, "framing": "confluent"}
    assert not bench.entry.is_ready and "--registry" in bench.text


def test_glue(bench, aws):
    bench.services = {"kafka": bench.services["kafka"], "aws": aws.settings}
    version = aws.register("events", SCHEMA).bytes
    assert bench.init([b"\3\0" + version + encode(SCHEMA, row) for row in TRIPS])["framing"] == "glue"
    assert bench.column() == IDS

    del bench.services["aws"]
    assert bench.init(bench.sample.values)["framing"] == "glue"
    assert not bench.entry.is_ready and "AWS_REGION" in bench.text


def test_another_registry_than_the_producers(bench):
    assert bench.init([prefixed(5, encode(SCHEMA, row)) for row in TRIPS])["framing"] == "confluent"
    assert not bench.entry.is_ready and "schema 5 is not in the registry" in bench.entry.notes[0].text


@pytest.mark.parametrize("frame", [bytes, with_length, b"\xef\xbb\xbf".__add__, b"[%b]".__mod__])
def test_plain_json_gets_a_schema_file(bench, frame):
    assert bench.init([*JUNK, *map(frame, TEXTS)])["schema"] == "events.schema.json"
    assert list(json.loads(bench.entry.files["events.schema.json"])["properties"]) == ["id"]
    assert bench.column() == IDS


@pytest.mark.parametrize("frame", [bytes, with_length])
def test_examples(bench, frame):
    assert bench.init([*JUNK[1:], *(frame(example(id=[each])) for each in IDS)])["format"] == "example"
    assert bench.column() == IDS


def test_examples_get_a_schema_file_only_where_the_first_would_mislead(bench):
    assert "schema" not in bench.init([example(id=[each]) for each in IDS])
    assert "schema" in bench.init([example(id=[each], on=range(each)) for each in IDS])
    assert bench.column("on") == [list(range(each)) for each in IDS]


@pytest.mark.parametrize("form", ["none", "single-object", "length-prefixed", "protobuf", "protobuf-length"])
def test_bodies_with_no_schema_are_read_once_the_suggestion_is_followed(bench, form):
    save(bench.folder, SCHEMA, "writer.avsc")
    save_set(bench.folder / "types.binpb", compiled("package package; message Type { int64 id = 1; }"))
    others = {
        "length-prefixed": [with_length(encode(SCHEMA, row)) for row in TRIPS],
        "protobuf": PAID,
        "protobuf-length": list(map(with_length, PAID)),
    }
    bench.init(others.get(form) or [Framer(bench.registry).frame(form, row) for row in TRIPS])
    assert not bench.entry.is_ready and "TODO" in bench.text
    bench.follow()
    assert bench.column() == IDS


def test_what_cannot_be_read_is_not_passed_off_as_proved(bench):
    rng = random.Random(0)
    for values in ([b"GET /index.html 200\n"] * 20, [rng.randbytes(12) for _ in IDS] + TEXTS[:3]):
        bench.init(values)
        assert not bench.entry.is_ready


@pytest.mark.parametrize("converter", tables.CONVERTERS)
@pytest.mark.parametrize("envelope", ["debezium", "connect"])
def test_envelopes_and_their_keys(bench, converter, envelope):
    write = tables.CONVERTERS[converter](bench.registry).write
    columns = {"id": tables.INT, "price": tables.decimal(2)}
    rows = [{"id": each, "price": tables.unscaled("1.25")} for each in IDS]
    schema = tables.event_schema(columns) if envelope == "debezium" else tables.struct("Row", **columns)
    values = [write(schema, tables.event("c", row) if envelope == "debezium" else row) for row in rows]
    keys = [write(tables.struct("Key", id=tables.INT), {"id": each}) for each in IDS]
    assert bench.init([*values, b"junk"], [*keys, None])["envelope"] == envelope and not bench.entry.files
    assert bench.column() == bench.column("kafka-key.id") == IDS and bench.column("price") == [1.25] * 20


def test_change_events_without_their_schema(bench):
    values = [tables.to_json(tables.event("d" if each % 2 else "c", {"id": each})) for each in IDS]
    assert bench.init(values, TEXTS)["envelope"] == "debezium"
    assert bench.column() == bench.column("kafka-key.id") == IDS


@pytest.mark.parametrize("kind", ["string", "json", "avro", "avro-header", "protobuf", "opaque"])
def test_keys(bench, kind):
    avro_id = bench.registry.register("keys", json.dumps(SCHEMA))
    proto_id = bench.registry.register("proto-keys", PROTO, "PROTOBUF")
    keys = {
        "string": [b"%d" % each for each in IDS],
        "json": TEXTS,
        "avro": [prefixed(avro_id, encode(SCHEMA, row)) for row in TRIPS],
        "avro-header": [encode(SCHEMA, row) for row in TRIPS],
        "protobuf": [prefixed(proto_id, b"\0" + each) for each in PAID],
        "opaque": [each.to_bytes(8) for each in IDS],
    }[kind]
    headers = [("__key_schema_id", prefixed(avro_id, b""))] if kind == "avro-header" else None
    settings = bench.init([(each, headers) for each in TEXTS], keys)
    assert settings.get("key", {"format": "opaque"})["format"] == kind.removesuffix("-header")
    if kind == "opaque":
        assert bench.column() == IDS and "features.metadata" in bench.text
    else:
        assert bench.column("kafka-key") == keys if kind == "string" else bench.column("kafka-key.id") == IDS


@pytest.mark.parametrize("format", ["avro", "protobuf", "json"])
def test_of_several_types_the_commonest_is_kept(bench, format):
    if format == "avro":
        paid, left = record("shop.Paid", id="long"), record("shop.Left", why="string")
        paid_id, left_id = (
            bench.registry.register("events-value", json.dumps(each)) for each in (paid, left)
        )
        values = [prefixed(left_id, b"\0")] * 5 + [prefixed(paid_id, encode(paid, row)) for row in TRIPS]
    elif format == "json":
        paid_id, left_id = (
            bench.registry.register(
                "events-value", json.dumps({"title": title, "properties": {key: {"type": "integer"}}}), "JSON"
            )
            for title, key in [("shop.Paid", "id"), ("shop.Left", "why")]
        )
        values = [prefixed(left_id, b'{"why": 1}')] * 5 + [prefixed(paid_id, each) for each in TEXTS]
    else:
        schema_id = bench.registry.register("events-value", PROTO, "PROTOBUF")
        values = [prefixed(schema_id, body) for body in [b"\2\2"] * 5 + [b"\0" + each for each in PAID]]
    settings = bench.init(values)
    assert settings["other_types"] == "dead-letter"
    assert settings.get("message_type") == (None if format == "json" else "shop.Paid")
    assert "shop.Paid (20), shop.Left (5)" in bench.text and bench.column() == IDS


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"city": "Köln"}'.encode("latin-1"), "not UTF-8"),
        (b'{"city": "Ulm', "truncated"),
        (b'{"a": null}', "no field's type"),
    ],
)
def test_json_that_gives_no_features_is_told_why(bench, body, cause):
    assert bench.init([body] * 20)["format"] == "json"
    (note,) = bench.entry.notes
    assert cause in note.text and ("JSON Schema" in note.text) == (b"null" in body)


def test_an_empty_topic_goes_by_its_subject(bench):
    assert bench.init([None])["format"] == "avro" and "a guess" in bench.text
    bench.registry.register("events-value", JSON_SCHEMA, "JSON")
    assert bench.init([])["format"] == "json" and "a guess" not in bench.text


def test_the_suggestions_work_when_followed(bench):
    schema = record(id="long", userId="long", at="double", ratio="double", xs=array("float"), ys=array("int"))
    rows = [
        {"id": n, "userId": n // 2, "at": 1.7e9 + n, "ratio": n / 7, "xs": [n, 1], "ys": [0] * n} for n in IDS
    ]
    bench.init([container(schema, [row]) for row in rows])
    assert bench.read().features["xs"].shape is None and bench.config.splits is None
    bench.follow()
    assert bench.read().features["xs"].shape == (2,) and bench.column("at") == [row["at"] for row in rows]
    assert bench.config.splits.by == "userId" and bench.config.features.overrides.keys() == {"xs", "at"}


@pytest.mark.parametrize(
    "name", ["a: b # c", "x\nstart: latest", "\x1b[2J\u2028\u202e", "null", "<<", "*é'\"}", "k" * 300]
)
def test_a_fields_name_stays_text(bench, name):
    schema = {"properties": {name: {"items": {"type": "integer"}}, f"{name}_id": {"type": "integer"}}}
    schema_id = bench.registry.register("events-value", json.dumps(schema), "JSON")
    bench.init([prefixed(schema_id, json.dumps({name: [1, 2], f"{name}_id": n}).encode()) for n in IDS])
    assert all(line.isprintable() for line in bench.text.split("\n"))
    bench.follow()
    assert bench.read().features[name].shape == (2,) and bench.config.splits.by == f"{name}_id"
