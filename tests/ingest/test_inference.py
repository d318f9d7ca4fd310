"""The sample from which the service, `check` and live readers infer the features of plain JSON."""

import json

import headrace
from headrace.config import OutputConfig, TopicConfig
from headrace.decode.topic import TopicDecoder
from headrace.ingest.sample import SampleWait, oldest_ranges
from headrace.kafka.cluster import Watermarks
from headrace.shards.writer.dataset import DatasetWriter
from tests.clock import FastForwardClock
from tests.decode.support import messages


def texts(values):
    return [json.dumps(each).encode() for each in values]


def sizes(*counts):
    return {partition: Watermarks(10, 10 + count) for partition, count in enumerate(counts)}


def test_the_sample_has_every_partition_and_the_newest_messages(rig):
    rig.topic_settings.clear()
    rig.topic_settings |= {"format": "json", "key": {"format": "json"}}
    rig.send(texts([*[{"kg": 1}] * 3000, {"kg": 2.5}]), key=b'{"user": 7}')
    rig.send(texts([{"kg": 3, "city": "Oslo"}]), partition=1)
    live = headrace.read_kafka(rig.settings, rig.topic, shard=(0, 2))

    rig.run_to_end()

    (batch,) = headrace.read_shards(rig.path, batch_size=4000)
    assert (batch["kg"].sum(), batch["city-present"].sum(), batch["kafka-key.user"].max()) == (3005.5, 1, 7)
    assert next(iter(live)).keys() == batch.keys()
    assert not rig.dead_letters()


def test_an_empty_topic_gets_its_features_from_the_first_messages_and_then_grows(rig):
    rig.topic_settings.clear()
    rig.topic_settings |= {"format": "json", "evolve": True}

    with rig.running() as running:
        rig.send(texts([{"id": 1}]))
        running.wait_for(lambda: rig.clock.advance(1) or running.metric("decoded_records_total"), "a record")
        rig.send(texts([{"id": 2, "kg": 0.5}]))
        running.wait_for_metric("decoded_records_total", 2)
        running.stop()

    (batch,) = headrace.read_shards(rig.path)
    assert sorted(zip(batch["id"].tolist(), batch["kg"].tolist(), strict=True)) == [(1, 0), (2, 0.5)]


def test_the_first_features_file_wins(tmp_path):
    config, output = TopicConfig(format="json", framing="none"), OutputConfig(path=str(tmp_path))
    writers = [DatasetWriter(output, "events", config, "group") for _ in range(2)]
    samples = [messages(b'{"a": 1}'), messages(b'{"a": "x", "b": 1}')]

    first, second = (
        writer.pin(TopicDecoder("events", config, None).propose(None, sample), dict)
        for writer, sample in zip(writers, samples, strict=True)
    )

    assert (first, first.features.names) == (second, ["a-present", "a"])


def test_the_wait_for_a_sample_ends_when_the_topic_is_full_or_quiet_or_it_has_been_long():
    clock = FastForwardClock()
    full, quiet, slow = (SampleWait(clock, sizes(0)) for _ in range(3))
    assert full.is_over(sizes(600, 400), clock.monotonic())
    assert not quiet.is_over(sizes(1), clock.monotonic())

    ended = []
    for count in range(1, 13):
        ended.append(slow.is_over(sizes(count), clock.monotonic()))
        clock.advance(1)

    assert ended == [False] * 10 + [True] * 2
    assert quiet.is_over(sizes(1), clock.monotonic())


def test_a_live_reader_samples_the_same_offsets_as_the_topic_grows():
    assert (
        oldest_ranges(sizes(600, 0, 900))
        == oldest_ranges(sizes(7000, 0, 501))
        == {0: (10, 510), 2: (10, 510)}
    )
    assert oldest_ranges(sizes(1, 5000)) == {0: (10, 11), 1: (10, 1009)}
