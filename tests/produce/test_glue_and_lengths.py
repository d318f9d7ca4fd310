import io

import fastavro
import pytest

from headrace import read_kafka
from tests.cli.desk import Desk, encode, record
from tests.decode.protobuf.protos import compiled, message_class, save_set
from tests.servers.moto import refusal

TRIP = record("Trip", id="long")
PROTO = "message Trip { int64 id = 1; string driver = 2; } message Other { int32 n = 1; }"


@pytest.fixture
def desk(tmp_path, broker, aws):
    desk = Desk(tmp_path, broker)
    desk.settings["aws"] = aws.settings
    desk.topic_settings["framing"] = "glue"
    return desk


def container(desk, schema, rows):
    file = io.BytesIO()
    fastavro.writer(file, schema, rows)
    return desk.write("rows.avro", file.getvalue())


def ids(desk):
    return [each for batch in read_kafka(desk.config, desk.topic) for each in batch["id"].tolist()]


def test_avro_takes_glues_latest_version_and_is_read_by_every_command(desk, aws):
    desk.use_schema(record("Trip", id="double"))
    lines = desk.write_lines([{"id": 1}])
    outcome = desk.produce(lines)
    assert (outcome.code, desk.values()) == (2, []) and "has no schema 'events'" in outcome.err
    version = aws.register("events", TRIP)
    assert (
        desk.produce(
            lines, container(desk, record("Trip", more="string", id="int"), [{"more": "", "id": 2}])
        ).code
        == 0
    )
    assert desk.values() == [b"\3\0" + version.bytes + encode(TRIP, {"id": number}) for number in (1, 2)]
    assert ids(desk) == [1.0, 2.0]
    desk.ingest()
    assert list(desk.dataset.rglob("*.tfrecord"))
    assert (outcome := desk.check()).code == 0 and "it answers" in outcome.out
    aws.answer = lambda _: refusal(400, "UnrecognizedClientException")
    assert (outcome := desk.check()).code == 1 and "check the AWS credentials" in outcome.out


def test_protobuf_gets_its_position_in_glues_order(desk, aws):
    version = aws.register("events", f'syntax = "proto3"; {PROTO}', "PROTOBUF")
    desk.topic_settings.update(format="protobuf", message_type="Trip")
    assert desk.produce(desk.write_lines([{"id": 5}])).code == 0
    assert desk.values() == [b"\3\0" + version.bytes + b"\1\x08\5"]


def test_protobuf_gets_its_length(desk):
    file, trip = compiled(PROTO), {"id": 5, "driver": "x" * 200}
    schema = str(save_set(desk.folder / "trip.binpb", file))
    desk.topic_settings.update(
        format="protobuf", framing="length-prefixed", schema=schema, message_type="Trip"
    )
    body = message_class("Trip", file)(**trip).SerializeToString()
    assert desk.produce(desk.write_lines([trip]), desk.write("trip.pb", body)).code == 0
    assert desk.values() == [b"\xcd\1" + body] * 2 and ids(desk) == [5, 5]


def test_a_container_is_converted_to_the_schema_that_readers_of_lengths_know(desk):
    desk.use_schema(TRIP, framing="length-prefixed")
    assert (
        desk.produce(container(desk, record("Trip", more="int", id="int"), [{"more": 9, "id": 2}])).code == 0
    )
    assert desk.values() == [b"\1\4"]
