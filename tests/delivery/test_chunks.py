"""Chunked messages through the service, on Apache Kafka at its default size limit."""

import random

import pytest
from confluent_kafka import KafkaException

from headrace import chunked
from headrace.chunked.envelope import HEADER
from headrace.chunked.sending import DEFAULT_PIECE_BYTES, pieces
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from tests.ingest.replica import Replica
from tests.ingest.rig import encode, events

NOTE_BYTES, PIECE_BYTES = 5000, 2000


def group(number):
    """Three pieces of one event."""
    return list(pieces(encode({"id": number, "note": "x" * NOTE_BYTES}), f"group-{number}", PIECE_BYTES))


def send_pieces(rig, parts, partition=0):
    producer = rig.producer()
    for header, piece in parts:
        producer.produce(rig.topic, piece, partition=partition, headers=[(HEADER, header)])
    assert producer.flush(60) == 0


def test_groups_interleave_repeat_and_straddle_commits_and_restarts(rig):
    rig.broker.create_topic(rig.topic)
    rig.output["roll"] = {"records": 3}
    rng = random.Random(0)
    parts = [part for number in range(40) for part in group(number)]
    parts += rng.sample(parts, 30) + group(0)
    rng.shuffle(parts)
    for start in range(0, len(parts), 40):
        send_pieces(rig, parts[start : start + 40])
        rig.send(events([1000 + start]))
        rig.run_to_end()
    assert sorted(rig.ids()) == [*range(40), 1000, 1040, 1080, 1120]
    assert rig.summary().skipped == {"merged-chunks": 80, "repeated-chunks": 33}
    assert not rig.dead_letters()


def test_groups_straddle_a_rebalance(rig):
    rig.broker.create_topic(rig.topic, 2)
    for partition in (0, 1):
        send_pieces(rig, group(partition)[:2], partition)
        rig.send(events([10 + partition]), partition)
    with rig.running() as first:
        first.wait_for_metric("uncommitted_records", 2)
        with rig.running() as second:
            second.wait_for_metric("assigned_partitions", 1)
            for partition in (0, 1):
                send_pieces(rig, group(partition)[1:], partition)
            first.wait_for_metric("decoded_records_total", 3)
            second.wait_for_metric("decoded_records_total", 1)
    assert sorted(rig.ids()) == [0, 1, 10, 11]


def test_a_group_that_never_completes_is_dead_lettered_once_and_can_be_sent_again(rig):
    rig.broker.create_topic(rig.topic)
    send_pieces(rig, group(1)[:2])
    rig.send(events([0]))
    rig.run_to_end()
    assert not rig.dead_letters()
    rig.topic_settings["chunks"] = {"timeout": "1ms"}
    rig.run_to_end()
    del rig.topic_settings["chunks"]
    send_pieces(rig, group(1))
    rig.run_to_end()
    assert rig.ids() == [0, 1]
    letters = [(each["offset"], each["reason"]) for each in rig.dead_letters()]
    assert letters == [(0, "incomplete-chunks"), (1, "incomplete-chunks")]


@pytest.mark.parametrize(("earliest", "dead_offsets"), [(1, [1]), (3, []), (4, [])])
def test_held_pieces_that_retention_took_are_recorded_once(rig, earliest, dead_offsets):
    rig.broker.create_topic(rig.topic)
    rig.topic_settings["on_data_loss"] = "continue"
    send_pieces(rig, group(9)[:2])
    rig.send(events([0]))
    rig.run_to_end()
    rig.send(events([1, 2]))
    rig.broker.delete_records(rig.topic, 0, earliest)
    assert rig.run_to_end().metric("lost_offsets_total") == earliest
    rig.topic_settings |= {"on_data_loss": "stop", "chunks": {"timeout": "1ms"}}
    rig.run_to_end()
    report = verify(open_store(str(rig.path)))
    assert (report.lost_offsets, report.problems) == (earliest, [])
    assert [each["offset"] for each in rig.dead_letters()] == dead_offsets


def test_an_example_of_50_mb_survives_kill_9_between_its_pieces(rig):
    import tensorflow as tf

    def example(video):
        made = tf.train.Example()
        made.features.feature["video"].bytes_list.value.append(video)
        return made

    rig.broker.create_topic(rig.topic)
    rig.topic_settings.clear()
    rig.topic_settings["format"] = "example"
    rig.output["roll"] = {"age": "100ms"}
    small, large = example(b"short"), example(random.Random(0).randbytes(50_000_000))
    with pytest.raises(KafkaException, match="too large"):
        rig.send([large.SerializeToString()])
    parts = list(pieces(large, "clip", DEFAULT_PIECE_BYTES))
    with Replica(rig.write_config()) as replica:
        rig.send([small.SerializeToString()])
        send_pieces(rig, parts[:20])
        replica.wait_for("up to offset 21")
        send_pieces(rig, parts[20:40])
    assert rig.summary().records == 1
    chunked.produce(rig.producer(), rig.topic, large, group_id="clip")  # The sender's retry, in full.
    rig.run_to_end()
    stored = tf.data.TFRecordDataset(list(map(str, rig.shards()))).as_numpy_iterator()
    is_equal = list(map(tf.train.Example.FromString, stored)) == [small, large]
    assert is_equal  # Apart, so that a failure does not print 50 MB.
    assert rig.summary().skipped == {"merged-chunks": len(parts) - 1, "repeated-chunks": 40}
