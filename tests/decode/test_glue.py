import json
import socket
import sys
import time
import uuid
import zlib

import pytest

from headrace import aws as aws_module
from headrace.config import load_config
from headrace.decode.registry import open_registry
from headrace.decode.topic import TopicDecoder
from headrace.errors import AccessDenied, ConfigError, Outage, SchemaPending
from headrace.messages import Messages
from tests.cli.desk import encode, record
from tests.decode.protobuf.protos import compiled, message_class
from tests.decode.support import messages, prefixed, reasons, save
from tests.servers.http_proxy import Answer
from tests.servers.moto import ACCESS_KEY, ENVIRONMENT, SECRET_KEY, refusal

pytestmark = pytest.mark.kernels

OLD, NEW = record("Trip", id="long"), record("Trip", id="long", driver="string")
NEW["fields"][1]["default"] = "nobody"
KAFKA = {"bootstrap.servers": "127.0.0.1:1"}

# In Glue's order: B, B.A, B.A.D, B.C, B.TagsEntry, Z.
PROTO = """
message Z { int32 z = 1; }
message B {
  message C { int32 c = 1; }
  message A { message D { int32 d = 1; } int32 a = 1; }
  int32 b = 1;
  map<string, int32> tags = 2;
}
"""
POSITIONS = {"B": 0, "B.A": 1, "B.A.D": 2, "B.C": 3, "Z": 5}


def framed(version, body, compressed=False):
    return b"\3\5" + version.bytes + zlib.compress(body) if compressed else b"\3\0" + version.bytes + body


def trip(version, number=1, compressed=False):
    return framed(version, encode(OLD, {"id": number}), compressed)


def decoder_for(aws, sample=None, grace_seconds=0, top=None, **topic):
    settings = {"kafka": KAFKA, "aws": aws.settings, "topics": {"trips": {"framing": "glue", **topic}}}
    config = load_config(settings | (top or {}))
    registry = open_registry(config)
    registry.grace_seconds = grace_seconds
    decoder = TopicDecoder("trips", config.topic("trips"), registry)
    if reader := decoder.propose(None, sample):
        decoder.adopt(reader)
    return decoder


def decode(aws, *values, **options):
    return decoder_for(aws, messages(*values), **options).decode(messages(*values))


def test_versions_mix_and_the_latest_is_the_reader(aws):
    old, new = aws.register("trips", OLD), aws.register("trips", NEW)
    ada = encode(NEW, {"id": 2, "driver": "ada"})
    decoded = decode(aws, trip(old), None, framed(new, ada, True), trip(old, 3, True), framed(new, ada))
    rows = [(row["id"], row["driver"]) for row in decoded.batch.rows()]
    assert rows == [(1, b"nobody"), (2, b"ada"), (3, b"nobody"), (2, b"ada")]
    assert decoded.schema_ids == [str(old), str(new)] and len(aws.requests) == 3


def test_the_subject_names_a_schema_in_the_configured_registry(aws):
    old = aws.register("rides", OLD)
    aws.register("rides", NEW, registry="fleet")
    assert decode(aws, trip(old)).batch.features.names == ["id"]
    in_fleet = {"aws": aws.settings | {"glue_registry": "fleet"}}
    assert decode(aws, trip(old), subject="rides", top=in_fleet).batch.features.names == ["id", "driver"]
    for subject in ("ride", "no such name"):
        with pytest.raises(ConfigError, match=f"Glue's registry 'fleet' in eu-west-1 has no '{subject}'"):
            decoder_for(aws, subject=subject, top=in_fleet)


def test_a_version_that_glue_refused_is_not_the_latest(aws):
    aws.register("trips", OLD)
    aws.register("trips", NEW)

    def second_failed(request):
        answer = json.loads(aws.forward(request).body)
        status = "FAILURE" if answer["VersionNumber"] == 2 else "AVAILABLE"
        return Answer(200, json.dumps(answer | {"Status": status}).encode())

    aws.answer = second_failed
    assert decoder_for(aws).reader.features.names == ["id"]


def test_json(aws):
    version = aws.register("trips", {"type": "object", "properties": {"id": {"type": "integer"}}}, "JSON")
    sent = framed(version, b'{"id": 1}', True), framed(version, b"{"), framed(version, b'{"id": 2}')
    decoded = decode(aws, *sent, format="json")
    assert decoded.batch["id"].to_list() == [1, 2] and list(decoded.faults) == [1]


@pytest.mark.parametrize("name", POSITIONS)
def test_protobuf_types_are_counted_in_the_order_of_their_names(aws, name):
    version, field = aws.register("trips", f'syntax = "proto3"; {PROTO}', "PROTOBUF"), name[-1].lower()
    body = bytes([POSITIONS[name]]) + message_class(name, compiled(PROTO))(**{field: 9}).SerializeToString()
    bad = [b"", b"\6", b"\xff" * 5 + b"\1", b"\xff" * 11]
    sent = [framed(version, body), framed(version, body, True), *(framed(version, each) for each in bad)]
    decoded = decode(aws, *sent, format="protobuf")
    assert decoded.batch[field].to_list() == [9, 9]
    assert reasons(decoded) == {2: "truncated", 3: "bad-index", 4: "bad-index", 5: "bad-index"}


def test_bad_messages_leave_their_neighbours_whole(aws):
    version, other = aws.register("trips", OLD), aws.register("other", {"type": "object"}, "JSON")
    packed = trip(version, compressed=True)
    bad = {
        b"": "truncated",
        packed[:17]: "truncated",
        prefixed(1, bytes(20)): "wrong-framing",
        b"\3\1" + packed[2:]: "wrong-framing",
        packed[:18]: "truncated",
        packed[:-1]: "truncated",
        packed[:-1] + b"\xff": "malformed",
        packed + b"\0": "trailing-bytes",
        trip(version) + b"\0": "trailing-bytes",
        trip(uuid.UUID(int=7)): "unknown-schema",
        trip(other): "incompatible-schema",
    }
    decoded = decode(aws, *(each for value in bad for each in (value, packed)))
    assert reasons(decoded) == {2 * index: reason for index, reason in enumerate(bad.values())}
    assert decoded.batch["id"].to_list() == [1] * len(bad)


def test_inflating_stops_at_the_limit_for_a_message_and_for_a_batch(aws):
    version = aws.register("trips", schema := record("Trip", text="string"))
    decoder = decoder_for(aws, limits={"message_size": "100 kB"})
    sent = [framed(version, encode(schema, {"text": "x" * size}), True) for size in (10**7, *[60_000] * 3)]
    decoded = decoder.decode(messages(*sent))
    assert reasons(decoded) == {0: "over-limit"} and len(decoded.messages) == 1
    decoded = decoder.decode(messages(*sent[1:]))
    assert decoded.batch["text"].to_list() == [b"x" * 60_000] * 2 and len(decoded.messages) == 2


def test_keys_and_values_use_different_registries(aws, registry):
    version, key_id = (
        aws.register("trips", OLD),
        registry.register("trips-key", json.dumps(record("Key", k="int"))),
    )
    sent = Messages.of([trip(version)], keys=[prefixed(key_id, b"\x08")])
    top = {"schema_registry": registry.properties}
    decoder = decoder_for(aws, sent, top=top, key={"framing": "confluent"})
    (row,) = decoder.decode(sent).batch.rows()
    assert (row["id"], row["kafka-key.k"]) == (1, 4)
    with pytest.raises(ConfigError, match=r"trips\.key: framing confluent needs schema_registry\.url"):
        decoder_for(aws, key={"framing": "confluent"})


def test_keys_do_not_take_the_schema_that_has_the_topics_name(aws):
    version, key = aws.register("trips", OLD), aws.register("Key", record("Key", k="int"))
    sent = Messages.of([trip(version)], keys=[framed(key, b"\x08")])
    assert decoder_for(aws, sent, key={"format": "avro"}).decode(sent).batch["kafka-key.k"].to_list() == [4]


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        (refusal(400, "ThrottlingException"), Outage, "with ThrottlingException"),
        (refusal(500, "InternalServiceException"), Outage, "with InternalServiceException"),
        (Answer(404, b"<html>"), Outage, "HTTP 404"),
        (Answer(200, b"<html>"), Outage, "not a schema"),
        (Answer(200, b"[]"), Outage, "unavailable"),
        (refusal(400, "AccessDeniedException"), AccessDenied, "allow glue:GetSchemaVersion"),
        (refusal(400, "UnrecognizedClientException"), AccessDenied, "check the AWS credentials"),
        (refusal(400, "ExpiredTokenException"), AccessDenied, "check the AWS credentials"),
        (refusal(400, "InvalidSignatureException", SECRET_KEY), AccessDenied, "clock"),
    ],
)
def test_trouble_with_glue_makes_no_message_bad(aws, answer, kind, cause):
    sent, decoder = messages(trip(aws.register("trips", OLD))), decoder_for(aws)
    asked = []
    aws.answer = lambda request: asked.append(request) or answer
    with pytest.raises(kind, match=cause) as raised:
        decoder.decode(sent)
    assert isinstance(raised.value, AccessDenied) == (kind is AccessDenied)
    assert len(asked) == 1 and SECRET_KEY not in str(raised.value)
    del aws.answer
    assert decoder.decode(sent).batch["id"].to_list() == [1]


def test_a_silent_endpoint_is_soon_an_outage(aws, monkeypatch):
    monkeypatch.setattr(aws_module, "_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        top = {"aws": aws.settings | {"glue_endpoint": f"http://127.0.0.1:{silent.getsockname()[1]}"}}
        started = time.monotonic()
        with pytest.raises(Outage, match="Read timeout"):
            decoder_for(aws, top=top)
    assert time.monotonic() - started < 30  # botocore's own time-out is 60 s.


def test_an_unknown_version_is_waited_for(aws):
    sent, decoder = messages(trip(aws.register("trips", OLD))), decoder_for(aws, grace_seconds=600)
    aws.answer = lambda _: refusal(400, "EntityNotFoundException")
    with pytest.raises(SchemaPending):
        decoder.decode(sent)
    del aws.answer
    assert decoder.decode(sent).batch["id"].to_list() == [1]


def test_the_environment_is_enough_and_each_remedy_leads_there(aws, monkeypatch):
    sent = trip(aws.register("trips", OLD))
    for names, kind in [(["AWS_REGION"], ConfigError), (list(ENVIRONMENT)[1:], AccessDenied)]:
        with pytest.raises(kind, match=" and ".join(names)):
            decode(aws, sent, top={"aws": None})
        for name in names:
            monkeypatch.setenv(name, ENVIRONMENT[name])
    assert decode(aws, sent, top={"aws": None}).batch["id"].to_list() == [1]


def test_replaced_keys_are_used_without_a_restart(aws, tmp_path):
    file = tmp_path / "AWS_SHARED_CREDENTIALS_FILE"
    topics = {"trips": {"framing": "glue"}}
    registry = open_registry(load_config({"kafka": KAFKA, "aws": {"region": "eu-west-1"}, "topics": topics}))
    for key in ("FIRST", "SECOND"):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=s\n")
        registry.ping()
        assert f"Credential={key}/" in aws.requests[-1].headers["Authorization"]


def test_a_role_is_assumed_once_and_signs_the_requests(aws):
    sent = trip(aws.register("other", OLD))
    top = {"aws": aws.settings | {"role_arn": "arn:aws:iam::123456789012:role/glue"}}
    assert decode(aws, sent, top=top).batch["id"].to_list() == [1]
    assuming, *others = aws.requests
    assert b"RoleSessionName=headrace" in assuming.body and ACCESS_KEY in assuming.headers["Authorization"]
    assert others and all(each.headers["X-Amz-Security-Token"] for each in others)


def test_the_extra_is_named_when_it_is_missing_and_only_glue_needs_it(aws, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(ConfigError, match="framing glue needs botocore: install Headrace's `aws` extra"):
        decoder_for(aws)
    topics = {"trips": {"framing": "none", "schema": save(tmp_path, OLD)}, "other": {"framing": "glue"}}
    assert decode(aws, b"\2", top={"topics": topics}).batch["id"].to_list() == [1]
