import re

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from headrace import chunked
from headrace.errors import HeadraceError
from headrace.messages import Messages
from tests.chunked.kafka_log import Assembler, Tally, settings
from tests.chunked.samples import Everything, canonical
from tests.docs import examples

PARTITIONS = 4


def partitions_of(broker, topic):
    """The messages of each partition that has any."""
    consumer = Consumer(
        broker.properties | {"group.id": topic, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    )
    consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in range(PARTITIONS)])
    found, ended = {}, 0
    while ended < PARTITIONS:
        message = consumer.poll(60)
        if message.error():
            ended += 1
        else:
            found.setdefault(message.partition(), []).append(message)
    consumer.close()
    return list(found.values())


def assembled(messages):
    values, offsets = [each.value() for each in messages], [each.offset() for each in messages]
    run = Messages.of(values, offsets=offsets, headers=[each.headers() for each in messages])
    return Tally(Assembler(settings(), 0).feed(run))


def test_what_fits_is_an_ordinary_message(broker, topic):
    chunked.produce(Producer(broker.properties), topic, Everything(text="t"), headers={"a": "1"})
    [[sent]] = partitions_of(broker, topic)
    assert (sent.value(), sent.key(), sent.headers()) == (b"\x1a\x01t", None, [("a", b"1")])


@pytest.mark.parametrize("key", [None, b"k"])
def test_pieces_stay_on_one_partition_and_wait_for_a_full_queue(broker, topic, key):
    awkward = {"partitioner": "random", "sticky.partitioning.linger.ms": 0, "queue.buffering.max.messages": 3}
    message = Everything(blobs=[b"b" * 20_000], packed=range(3000))
    producer = Producer(broker.properties | awkward)
    chunked.produce(producer, topic, message, key=key, headers=iter([("a", b"1")]), max_size=1000)
    [sent] = partitions_of(broker, topic)
    assert max(map(len, sent)) == 1000
    [shared_key] = {piece.key() for piece in sent}
    assert shared_key == key if key else shared_key
    whole = assembled(sent).messages
    assert (whole.values, whole.headers.tolist()) == ([canonical(message)], [[("a", b"1")]])


@pytest.mark.parametrize("value", [b"small", b"large" * 100])
def test_sending_again_under_a_group_id_is_harmless(broker, topic, value):
    producer = Producer(broker.properties)
    for _ in range(2):
        chunked.produce(producer, topic, value, group_id="clip-7", max_size=100)
    [sent] = partitions_of(broker, topic)
    assert (assembled(sent).values, assembled(sent).repeated) == ([value], len(sent) // 2)


@pytest.mark.parametrize(
    ("properties", "options", "complaint"),
    [
        ({"message.max.bytes": 1000}, {}, "could not send to .*too large"),
        ({"queue.buffering.max.kbytes": 1}, {}, "queue is smaller than one piece"),
        (
            {"message.timeout.ms": 200, "bootstrap.servers": "", "log_level": 0},
            {},
            "could not send to .*timed out",
        ),
        ({}, {"group_id": "two words"}, "group_id takes"),
        ({}, {"max_size": -1}, "max_size must be"),
    ],
)
def test_a_failure_is_raised(broker, topic, properties, options, complaint):
    with pytest.raises(HeadraceError, match=complaint):
        chunked.produce(Producer(broker.properties | properties), topic, bytes(10**6), **options)


def test_the_manuals_kafka_examples(broker):
    names = {}
    for example in examples("docs/chunked.md", "python"):
        if re.search(r"\bproducer\b|clip = ", example):
            exec(example.replace("localhost:9092", broker.properties["bootstrap.servers"]), names)
    tallies = [assembled(messages) for messages in partitions_of(broker, "clips")]
    clips = [type(names["clip"]).FromString(value) for tally in tallies for value in tally.values]
    assert clips == [names["clip"]] * 2
