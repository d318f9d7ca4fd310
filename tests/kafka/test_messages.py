"""From the client's Message objects to columns. The consumer is a list, to choose how they interleave."""

import random
import sys
from itertools import groupby

import pytest
from confluent_kafka import KafkaError, Message

from headrace.kafka.messages import consume

pytestmark = pytest.mark.kernels


class ListConsumer:
    def __init__(self, messages):
        self.left = list(messages)

    def consume(self, count, timeout):
        taken, self.left = self.left[:count], self.left[count:]
        return taken


def fetched(rng, runs):
    offset = 0
    for _ in range(runs):
        topic, partition = rng.choice("ab"), rng.randrange(2)
        for _ in range(rng.choice([1, 2, 50, 2500])):
            offset += rng.choice([1] * 500 + [3])
            yield Message(
                topic=topic,
                partition=partition,
                offset=offset,
                key=rng.choice([None, b"", b"key %d" % offset]),
                value=rng.choice([None, b"", b"value %d" % offset]),
                headers=rng.choice([None, [("name", b"%d" % offset)]]),
                timestamp=(1, 2**40 + offset),
                leader_epoch=offset // 3000,
            )
        if rng.random() < 0.3:
            end = KafkaError(KafkaError._PARTITION_EOF)
            yield Message(topic=topic, partition=partition, offset=offset + 1, error=end, value=b"the end")


@pytest.mark.parametrize("seed", range(4))
def test_runs_hold_what_the_messages_do(seed):
    sent = list(fetched(random.Random(seed), 16))
    runs, notices = consume(ListConsumer(sent), ["a", "b"], 10**6, 0)
    real = [each for each in sent if not each.error()]
    assert [each.offset() for each in notices] == [each.offset() for each in sent if each.error()]
    expected = [(key, list(run)) for key, run in groupby(real, lambda each: (each.topic(), each.partition()))]
    assert [key for key, _ in runs] == [key for key, _ in expected]
    for (_, ours), (_, theirs) in zip(runs, expected, strict=True):
        assert ours.values == [each.value() for each in theirs]
        assert ours.keys.tolist() == [each.key() for each in theirs]
        assert ours.headers.tolist() == [each.headers() for each in theirs]
        assert ours.offsets.tolist() == [each.offset() for each in theirs]
        assert ours.partitions.tolist() == [each.partition() for each in theirs]
        assert ours.timestamps_ms.tolist() == [each.timestamp()[1] for each in theirs]
        assert ours.leader_epochs.tolist() == [each.leader_epoch() for each in theirs]


@pytest.mark.parametrize("most", [1, 512, 513, 4096])
def test_no_more_are_taken_than_were_asked_for(most):
    consumer = ListConsumer(Message(topic="a", partition=0, offset=n, value=b"") for n in range(5000))
    [(_, run)], _ = consume(consumer, ["a"], most, 0)
    assert (len(run), len(consumer.left)) == (most, 5000 - most)


@pytest.mark.parametrize(("offset", "epoch"), [(511, 5), (0, 5), (512, 4)])
def test_a_consumer_that_goes_back_between_two_calls_starts_a_new_run(offset, epoch):
    places = [*((n, 5) for n in range(512)), (offset, epoch)]
    sent = [Message(topic="a", partition=0, offset=n, leader_epoch=e, value=b"") for n, e in places]
    runs, _ = consume(ListConsumer(sent), ["a"], 10**4, 0)
    assert [run.offsets.tolist() for _, run in runs] == [list(range(512)), [offset]]


def test_no_reference_is_kept_or_lost():
    parts = {"topic": "to" + "pic" * 2, "key": bytes(3), "value": bytes(4), "headers": [("name", b"")]}
    sent = [Message(partition=0, offset=n, **parts) for n in range(3000)]
    consume(ListConsumer(sent[:1]), ["a", "b"], 1, 0)  # Compiling makes references of its own.
    before, nones = list(map(sys.getrefcount, parts.values())), sys.getrefcount(None)
    consume(ListConsumer(sent), ["a", "b"], 10**6, 0)
    assert list(map(sys.getrefcount, parts.values())) == before
    assert abs(sys.getrefcount(None) - nones) < len(sent) // 2


def test_a_failure_in_pythons_api_is_raised():
    sent = [Message(topic="a", partition=0, offset=0, value=b""), "not a message"]
    with pytest.raises(TypeError, match="descriptor 'error'"):
        consume(ListConsumer(sent), ["a"], 2, 0)
