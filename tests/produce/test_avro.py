import io
import json

import fastavro
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.cli.desk import Desk, array, encode, headrace, record
from tests.needs import public_data

TRIP = record("Trip", id="long", driver=["null", "string"], legs=array("float"))
TRIPS = [{"id": 7, "driver": "Tromsø", "legs": [1.5, 2.0]}, {"id": -1, "driver": None, "legs": []}]
BODIES = [encode(TRIP, each) for each in TRIPS]
FINGERPRINT = fastavro.schema.fingerprint(fastavro.schema.to_parsing_canonical_form(TRIP), "CRC-64-AVRO")
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in TRIPS)


def container(schema=TRIP, rows=TRIPS, codec="null"):
    file = io.BytesIO()
    fastavro.writer(file, schema, rows, codec)
    return file.getvalue()


def deserialized(desk):
    """By Confluent's own deserializer."""
    deserialize = AvroDeserializer(SchemaRegistryClient(desk.settings["schema_registry"]))
    return [deserialize(each, SerializationContext(desk.topic, MessageField.VALUE)) for each in desk.values()]


@pytest.mark.parametrize("content", [LINES, container()], ids=["lines", "container"])
@pytest.mark.parametrize(
    ("settings", "prefix", "headers"),
    [
        ({}, b"\0\0\0\0\1", None),
        ({"framing": "apicurio"}, b"\0\0\0\0\1", None),
        ({"framing": "apicurio", "apicurio": {"id_bytes": 8}}, bytes(8) + b"\1", None),
        (
            {"framing": "apicurio", "apicurio": {"id_in": "header"}},
            b"",
            [("apicurio.value.contentId", bytes(7) + b"\1")],
        ),
        ({"framing": "single-object"}, b"\xc3\x01" + bytes.fromhex(FINGERPRINT), None),
        ({"framing": "none"}, b"", None),
    ],
    ids=["confluent", "apicurio", "apicurio-8", "apicurio-header", "single-object", "none"],
)
def test_each_framing_has_the_bytes_of_its_specification(desk, content, settings, prefix, headers):
    desk.use_schema(TRIP, **settings)
    assert desk.produce(desk.write("trips", content)) == (0, "Sent 2 records to events.\n", "")
    sent = [(each.value(), each.headers()) for each in desk.messages()]
    assert sent == [(prefix + body, headers) for body in BODIES]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_container_framing_sends_a_container_for_each_record(desk, codec):
    desk.topic_settings["framing"] = "container"
    assert desk.produce(desk.write("trips.avro", container(codec=codec))).code == 0
    assert [list(fastavro.reader(io.BytesIO(each))) for each in desk.values()] == [[each] for each in TRIPS]


def test_public_containers_reach_confluents_deserializer(desk):
    paths = [public_data("apache-avro/data/weather-snappy.avro"), public_data("ztf-alerts/ZTF19acihgng.avro")]
    assert desk.produce(*paths).code == 0
    expected = [row for path in paths for row in fastavro.reader(io.BytesIO(path.read_bytes()))]
    assert deserialized(desk) == expected


def test_a_schema_of_bytes_alone_is_framed_as_confluent_does(desk):
    desk.use_schema("bytes")
    assert desk.produce(desk.write_lines(["ab\xff"])).code == 0
    assert desk.values() == [b"\0\0\0\0\1ab\xff"]


def test_lines_take_the_subjects_latest_schema_and_register_nothing(desk, registry):
    registry.register("events-value", json.dumps(record("Trip", id="long")))
    latest = registry.register("events-value", json.dumps(TRIP))
    assert desk.produce(desk.write_lines(TRIPS)).code == 0
    assert desk.values() == [b"\0" + latest.to_bytes(4) + body for body in BODIES]
    assert SchemaRegistryClient(registry.properties).get_versions("events-value") == [1, 2]


def test_schema_files_that_refer_to_each_other_are_registered_whole(desk):
    point = record("Point", x="int") | {"namespace": "geo"}
    files = {"line.avsc": record("Line", a="geo.Point", b="geo.Point"), "point.avsc": point}
    desk.topic_settings["schema"] = [str(desk.write(name, json.dumps(each))) for name, each in files.items()]
    rows = [{"a": {"x": 1}, "b": {"x": 2}}]
    assert desk.produce(desk.write_lines(rows)).code == 0
    assert deserialized(desk) == rows


def test_a_container_is_converted_where_readers_would_not_know_its_schema(desk):
    desk.use_schema(TRIP, framing="none")
    older = record("Trip", legs=array("float"), gone="string", driver=["string", "null"], id="int")
    assert desk.produce(desk.write("a.avro", container(older, [t | {"gone": ""} for t in TRIPS]))).code == 0
    assert desk.values() == BODIES
    refused = desk.produce(desk.write("b.avro", container(record("Trip", id="long"), TRIPS)))
    assert refused.code == 1 and "b.avro: the topic's schema cannot read it" in refused.err


def test_keys_come_from_a_field(desk):
    desk.use_schema(record("Outer", trip=TRIP))
    path = desk.write_lines([{"trip": each} for each in TRIPS])
    assert desk.produce(path, "--key", "trip.driver").code == desk.produce(path, "--key", "trip.id").code == 0
    assert [each.key() for each in desk.messages()] == ["Tromsø".encode(), None, b"7", b"-1"]
    assert (
        "line 1: there is no field 'trip.drive' for the key; did you"
        in desk.produce(path, "--key", "trip.drive").err
    )
    assert "trip.legs cannot be a key" in desk.produce(path, "--key", "trip.legs").err


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + LINES,
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", " \n\n"),
        LINES.strip(),
        json.dumps(TRIPS),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(desk, content):
    desk.use_schema(TRIP, framing="none")
    assert desk.produce(desk.write("trips.jsonl", content)).code == 0
    assert desk.values() == BODIES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '\n{"id": "3a"}', ', line 4: id: expected long, not "3a"'),
        (LINES + '{"id": 3,', ", line 3: column 10: "),
        (json.dumps([{"id": "x"}], indent=2), ", line 2, item 1: id: expected long"),
        (json.dumps(TRIPS[0], indent=2), ", line 1: this is indented JSON"),
        (LINES.encode("latin-1"), ", line 1: this is not UTF-8"),
        (LINES.encode("utf-16"), ", line 1: this is not UTF-8"),
        ("[" * 100_000, ", line 1, item 1: its nesting is too deep"),
        (container()[:-20], ": the container is cut short or damaged in a block"),
        (container()[:30], ": the container is cut short or damaged in its header"),
        (container().replace(b"\x08null", b"\x08lz77"), ": the codec 'lz77' is unknown"),
        ('{"\\u001b[2J": 1}', ", line 1: the schema has no field '\\x1b[2J'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value[0] in ",:" else "",
)
def test_a_mistake_is_named_and_nothing_is_sent_or_registered(desk, registry, content, message):
    desk.use_schema(TRIP)
    outcome = desk.produce(desk.write_lines(TRIPS), bad := desk.write("bad", content))
    assert outcome.code == 1 and outcome.err.startswith(f"error: {bad}{message}")
    assert desk.values() == registry.requests == []


def test_a_line_past_the_limit_is_refused(desk):
    desk.use_schema(TRIP, limits={"message_size": "1KiB"})
    assert "line 1: it is past limits.message_size, 1 KiB" in desk.produce(desk.write("a", " " * 2000)).err


def test_an_empty_file_draws_a_warning(desk):
    desk.use_schema(TRIP)
    outcome = desk.produce(empty := desk.write("empty", "\n"), desk.write_lines(TRIPS))
    assert outcome == (0, "Sent 2 records to events.\n", f"warning: {empty} holds no records\n")


def test_wrong_usage_exits_with_2(desk):
    path = desk.write_lines(TRIPS)
    for outcome, message in [
        (desk.produce(path), "JSON Lines need an Avro schema"),
        (desk.produce(desk.folder / "absent"), "absent: No such file"),
        (desk.produce(desk.folder), "Is a directory"),
        (desk.produce(desk.write("a.pb", "")), "is a protobuf file, and the topic's format is avro"),
        (headrace("produce", desk.config, "event", path), "did you mean 'events'?"),
    ]:
        assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize(("status", "message"), [(401, "refused access"), (409, "refused the schema")])
def test_a_registrys_refusal_is_explained(desk, registry, status, message):
    desk.use_schema(TRIP)
    registry.status = status
    outcome = desk.produce(desk.write_lines(TRIPS))
    assert outcome.code == 1 and f"the registry {message}" in outcome.err
    assert desk.values() == []


def test_a_record_too_large_for_a_message_arrives_whole(desk):
    desk.use_schema(TRIP)
    desk.settings["kafka"]["message.max.bytes"] = 10_000
    outcome = desk.produce(desk.write_lines([TRIPS[0] | {"driver": "x" * 30_000}, TRIPS[1]]))
    assert "sent in chunks: 1 record" in outcome.out
    assert [row["driver"] for row in desk.rows()] == [b"x" * 30_000, b""]


@pytest.mark.parametrize("settings", [{}, {"framing": "apicurio", "apicurio": {"id_kind": "global"}}])
def test_a_real_registry_gives_ids_that_the_service_reads(tmp_path, broker, apicurio, topic, settings):
    desk = Desk(tmp_path, broker, topic, registry=apicurio)
    desk.topic_settings.update(settings)
    for _ in range(2):
        assert desk.produce(desk.write("trips.avro", container())).code == 0
    assert [row["id"] for row in desk.rows()] == [7, -1] * 2
