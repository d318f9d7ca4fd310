import json

import pytest

from headrace import chunked
from tests.cli.desk import record
from tests.decode.protobuf.protos import compiled, message_class, save_set

FILE = compiled("message Other { int32 n = 1; } message Trip { int64 id = 1; string driver = 2; }")
Trip = message_class("Trip", FILE)
TRIPS = [{"id": 2**53 + 1, "driver": "ada"}, {"id": -1, "driver": "bo"}]
STORED = [{"id": 2**53 + 1, "driver": b"ada"}, {"id": -1, "driver": b"bo"}]
JSON_SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "driver": {"type": "string"}},
    "required": ["id", "driver"],
}
SECOND_TYPE = b"\2\2"


def use_protobuf(desk, framing):
    schema = str(save_set(desk.folder / "trip.binpb", FILE))
    desk.topic_settings.update(format="protobuf", framing=framing, schema=schema, message_type="Trip")


@pytest.mark.parametrize(("framing", "prefix"), [("none", b""), ("confluent", b"\0\0\0\0\1" + SECOND_TYPE)])
def test_protobuf_lines(desk, framing, prefix):
    use_protobuf(desk, framing)
    assert desk.produce(desk.write_lines(TRIPS), "--key", "driver").code == 0
    sent = [(each.key(), each.value()) for each in desk.messages()]
    assert sent == [(each["driver"].encode(), prefix + Trip(**each).SerializeToString()) for each in TRIPS]
    assert desk.rows() == STORED


def test_protobuf_lines_take_the_subjects_schema(desk):
    use_protobuf(desk, "confluent")
    assert desk.produce(desk.write_lines(TRIPS[:1])).code == 0
    del desk.topic_settings["schema"]
    assert desk.produce(desk.write_lines(TRIPS[1:])).code == 0
    assert desk.rows() == STORED


@pytest.mark.parametrize("framing", ["none", "confluent"])
def test_pb_and_cpb_files_arrive_whole(desk, framing):
    use_protobuf(desk, framing)
    desk.settings["kafka"]["message.max.bytes"] = 10_000
    chunked.write(desk.folder / "large.v1", Trip(id=1, driver="x" * 50_000), max_size=4000)
    small = desk.write("small.pb", Trip(id=2, driver="bo").SerializeToString())
    outcome = desk.produce(desk.folder / "large.v1.cpb", small)
    assert outcome.code == 0 and "Sent 2 records" in outcome.out and "in chunks: 1 record" in outcome.out
    assert desk.rows() == [{"id": 1, "driver": b"x" * 50_000}, {"id": 2, "driver": b"bo"}]


@pytest.mark.parametrize(
    ("name", "content", "code", "message"),
    [
        ("a.pb", b"\xff", 1, "a.pb"),
        ("a.cpb", b"not riegeli" * 20, 1, "a.cpb"),
        ("a.pb", None, 2, "a.pb: No such file"),
        ("a.jsonl", '{"id": 1}\n{"drive": "x"}', 1, 'line 2: Message type "Trip" has no field named "drive"'),
        ("a.jsonl", "[1]", 1, "line 1, item 1: "),
        ("a.avro", b"Obj\1", 1, "this is an Avro container, and the topic's format is protobuf"),
    ],
)
def test_a_bad_protobuf_file_is_named(desk, name, content, code, message):
    use_protobuf(desk, "none")
    outcome = desk.produce(desk.folder / name if content is None else desk.write(name, content))
    assert (outcome.code, desk.values()) == (code, []) and message in outcome.err


def test_the_file_that_is_named_is_the_one_that_is_sent(desk):
    use_protobuf(desk, "none")
    desk.write("a.pb", Trip(id=2).SerializeToString())
    outcome = desk.produce(desk.folder / "a.cpb")
    assert (outcome.code, desk.values()) == (2, []) and "a.cpb: No such file" in outcome.err


@pytest.mark.parametrize("schema", [JSON_SCHEMA, record("Trip", id="long", driver="string")])
@pytest.mark.parametrize(("framing", "prefix"), [("none", b""), ("confluent", b"\0\0\0\0\1")])
def test_json_lines_go_as_they_are(desk, schema, framing, prefix):
    desk.use_schema(
        schema, "trip.json" if schema is JSON_SCHEMA else "trip.avsc", format="json", framing=framing
    )
    assert desk.produce(desk.write_lines(TRIPS)).code == 0
    assert desk.values() == [prefix + json.dumps(each).encode() for each in TRIPS]
    assert desk.rows() == STORED


def test_json_that_the_service_would_refuse_is_not_sent(desk):
    desk.use_schema(JSON_SCHEMA, "trip.json", format="json")
    outcome = desk.produce(desk.write_lines([*TRIPS, {"id": "x3", "driver": ""}]))
    assert (outcome.code, desk.values()) == (1, []) and "line 3: id" in outcome.err


@pytest.mark.parametrize("count", [1, 20_000])
def test_the_first_bad_line_is_named(desk, count):
    desk.use_schema(JSON_SCHEMA, "trip.json", format="json")
    good = b'{"id": 1, "driver": "ada"}\n' * count
    for rest, cause in [(b'{"id": "x"}\n{}\n\xff\n', "id "), (b"\xff\n{}", "this is not UTF-8")]:
        assert f"line {count + 1}: {cause}" in desk.produce(desk.write("a.jsonl", good + rest)).err


def test_examples_from_lines_and_files(desk):
    import tensorflow as tf

    def example(id, driver):
        ids, drivers = tf.train.Int64List(value=[id]), tf.train.BytesList(value=[driver])
        features = {"id": tf.train.Feature(int64_list=ids), "driver": tf.train.Feature(bytes_list=drivers)}
        return tf.train.Example(features=tf.train.Features(feature=features))

    desk.topic_settings["format"] = "example"
    file = desk.write("one.pb", example(**STORED[1]).SerializeToString())
    assert desk.produce(desk.write_lines(TRIPS[:1]), file).code == 0
    assert list(map(tf.train.Example.FromString, desk.values())) == [example(**each) for each in STORED]
    assert desk.rows() == STORED
