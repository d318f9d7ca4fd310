"""Messages from each format's own serializer, through the service, into both datasets."""

import json

import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

import headrace
from tests.decode.protobuf.protos import compiled, message_class
from tests.decode.stored import example
from tests.ingest.rig import Rig

BIG = 2**53 + 1
IN_HEADER = {"schema.id.serializer": header_schema_id_serializer}
UNITS = compiled("package units; enum Currency { EUR = 0; NOK = 1; }", "units.proto")
MONEY = compiled(
    'package money; import "units.proto"; message Money { int64 cents = 1; units.Currency currency = 2; }',
    "shop/money.proto",
)
SHOP = """
    package shop; import "shop/money.proto"; import "google/protobuf/timestamp.proto";
    message Other { string s = 1; }
    message Events {
      message Order { int64 id = 1; repeated money.Money prices = 2; %s }
    }
"""


@pytest.fixture
def rig(broker, topic, tmp_path):
    broker.create_topic(topic, 1)
    return Rig(broker, topic, tmp_path)


def send(rig, serializer, value):
    context = SerializationContext(rig.topic, MessageField.VALUE, [])
    rig.send([serializer(value, context)], headers=context.headers)
    return context.headers


def ingested(rig):
    """The one batch that both datasets give."""
    rig.run_to_end()
    live, stored = headrace.kafka_dataset(rig.settings, rig.topic), headrace.shard_dataset(rig.path)
    assert live.element_spec == stored.element_spec
    (from_kafka,), (from_shards,) = ([*map(as_lists, each)] for each in (live, stored))
    assert from_kafka == from_shards
    return from_shards


def as_lists(batch):
    return {
        name: each.to_list() if hasattr(each, "to_list") else each.numpy().tolist()
        for name, each in batch.items()
    }


def test_protobuf(rig, registry):
    rig.use_registry(registry)
    rig.topic_settings |= {"format": "protobuf", "message_type": "Events.Order"}
    client = SchemaRegistryClient(registry.properties)
    old, new = (
        message_class("shop.Events.Order", UNITS, MONEY, compiled(SHOP % field))
        for field in ("string note = 3;", "google.protobuf.Timestamp at = 4;")
    )
    prices = [{"cents": 5, "currency": "NOK"}, {"cents": -1}]
    send(rig, ProtobufSerializer(old, client), old(id=BIG, prices=prices, note="dropped"))
    assert send(rig, ProtobufSerializer(new, client, IN_HEADER), new(id=2, at={"seconds": 7}))
    rig.send([ProtobufSerializer(new, client)(new(id=BIG), SerializationContext(rig.topic, "value"))[:-1]])
    send(rig, ProtobufSerializer(new, client), new())

    assert ingested(rig) == {
        "id": [BIG, 2, 0],
        "prices.cents": [[5, -1], [], []],
        "prices.currency": [[b"NOK", b"EUR"], [], []],
        "at-present": [False, True, False],
        "at.seconds": [0, 7, 0],
        "at.nanos": [0, 0, 0],
    }
    assert [letter["offset"] for letter in rig.dead_letters()] == [2]


def test_json(rig, registry):
    rig.use_registry(registry)
    rig.topic_settings["format"] = "json"
    client = SchemaRegistryClient(registry.properties)
    money = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}
    client.register_schema("money", Schema(json.dumps(money), "JSON"))
    properties = {"id": {"type": "integer"}, "prices": {"type": "array", "items": {"$ref": "money.json"}}}
    order = {"title": "Order", "type": "object", "properties": properties, "required": ["id"]}
    schema = Schema(json.dumps(order), "JSON", [SchemaReference("money.json", "money", 1)])
    send(rig, JSONSerializer(schema, client), {"id": BIG, "prices": [{"cents": 5}], "note": "dropped"})
    assert send(rig, JSONSerializer(schema, client, conf=IN_HEADER), {"id": 2})
    send(rig, JSONSerializer(schema, client, conf={"validate": False}), {"id": "three"})

    assert ingested(rig) == {"id": [BIG, 2], "prices-present": [True, False], "prices.cents": [[5], []]}
    (letter,) = rig.dead_letters()
    assert letter["offset"] == 2 and "id is of type string" in json.dumps(letter)


def test_examples(rig):
    import tensorflow as tf

    rig.topic_settings.clear()
    rig.topic_settings["format"] = "example"
    # In this order of keys, which Headrace's own encoding would not keep.
    keys = b"".join(example(each)[2:] for each in ({"xs": [0.5, 1.5]}, {"id": [BIG]}))
    good = [bytes([0x0A, len(keys)]) + keys, example({"id": [2], "xs": [2.5]})]
    rig.send([good[0], example({"id": [b"3"]}), good[1]])

    assert ingested(rig) == {"id": [BIG, 2], "xs": [[0.5, 1.5], [2.5]]}
    assert list(tf.data.TFRecordDataset([str(each) for each in rig.shards()]).as_numpy_iterator()) == good
    assert [letter["offset"] for letter in rig.dead_letters()] == [1]
