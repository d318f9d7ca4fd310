import threading
import time
from itertools import islice

import pytest
from confluent_kafka import Producer

from headrace.errors import HeadraceError, Outage
from headrace.kafka import reader as reader_module
from headrace.kafka.cluster import Cluster
from headrace.kafka.reader import RangeReader
from headrace.kafka.sender import Sender


def fill(server, topic, counts, size=10):
    server.create_topic(topic, len(counts))
    with Sender(server.properties, topic) as sender:
        for partition, count in enumerate(counts):
            for _ in range(count):
                sender.send(bytes(size), partition=partition)
    return {partition: (0, count) for partition, count in enumerate(counts)}


def places(reader):
    for batch in reader:
        assert len(batch) > 0
        yield from zip(batch.partitions.tolist(), batch.offsets.tolist(), strict=True)


def in_turn(ranges):
    ranked = (
        ((o - start) / (stop - start), p, o)
        for p, (start, stop) in ranges.items()
        for o in range(start, stop)
    )
    return [(partition, offset) for _, partition, offset in sorted(ranked)]


def test_a_bounded_range_is_interleaved_in_one_order(any_broker, topic):
    fill(any_broker, topic, [3000, 0, 700, 1500])
    ranges = {0: (10, 2500), 1: (0, 0), 2: (0, 700), 3: (1499, 1500)}
    assert list(places(RangeReader(any_broker.properties, topic, ranges))) == in_turn(ranges)


def test_resuming_continues_the_same_order(broker, topic):
    ranges = fill(broker, topic, [900, 50, 333])
    whole = in_turn(ranges)
    for cut in (1, 500, len(whole)):
        resume = {partition: offset + 1 for partition, offset in whole[:cut]}
        assert list(places(RangeReader(broker.properties, topic, ranges, resume=resume))) == whole[cut:]


def test_partitions_ahead_of_their_turn_are_paused_and_lose_nothing(kafka, topic, monkeypatch):
    monkeypatch.setattr(reader_module, "_WAITING_BYTES", 3 * 2**20)
    ranges = fill(kafka, topic, [12_000, 4000, 4000], size=1000)
    reader, seen, ever_paused = RangeReader(kafka.properties, topic, ranges), [], set()
    for place in places(reader):
        seen.append(place)
        ever_paused |= reader._paused
    assert seen == in_turn(ranges)
    assert ever_paused


def test_no_ranges_end_at_once(broker, topic):
    assert list(RangeReader(broker.properties, topic, {})) == []


def test_transactions_and_no_trace(kafka, topic):
    kafka.create_topic(topic)
    producer = Producer(kafka.properties | {"transactional.id": topic, "log_level": 0})
    producer.init_transactions(60)
    for value, end in [(b"kept", producer.commit_transaction), (b"aborted", producer.abort_transaction)]:
        producer.begin_transaction()
        producer.produce(topic, value)
        producer.flush()
        end(60)
    producer.begin_transaction()
    producer.produce(topic, b"open")
    producer.flush()
    with Cluster(kafka.properties) as cluster:
        assert cluster.watermarks(topic, [0]) == {0: (0, 4)}
    reader = RangeReader(kafka.properties | {"group.id": topic, "group.instance.id": "a"}, topic, {0: (0, 4)})
    assert [value for batch in reader for value in batch.values] == [b"kept"]
    producer.abort_transaction(60)
    assert topic not in [group.group_id for group in kafka.admin.list_consumer_groups().result().valid]


def test_a_stall_past_the_poll_interval_is_harmless(broker, topic):
    ranges = fill(broker, topic, [3000])
    impatient = broker.properties | {"max.poll.interval.ms": "300", "session.timeout.ms": "300"}
    stream = places(RangeReader(impatient, topic, ranges))
    first = next(stream)
    time.sleep(1.5)
    assert [first, *stream] == in_turn(ranges)


def test_following_survives_an_outage_and_closes_from_another_thread(broker, topic):
    fill(broker, topic, [2, 1])
    reader = RangeReader(broker.properties, topic, {0: (0, None), 1: (0, None)})
    stream = places(reader)
    assert sorted(islice(stream, 3)) == [(0, 0), (0, 1), (1, 0)]
    broker.stop()
    broker.start()
    with Sender(broker.properties, topic) as sender:
        sender.send(b"late", partition=1)
    assert next(stream) == (1, 1)
    threading.Timer(0.2, reader.close).start()
    assert list(stream) == []


def test_following_adopts_added_partitions(kafka, topic, monkeypatch):
    monkeypatch.setattr(reader_module, "_PROBE_INTERVAL_SECONDS", 0.2)
    kafka.create_topic(topic)
    with RangeReader(
        kafka.properties, topic, {0: (0, None)}, follows_new=lambda partition: partition == 2
    ) as reader:
        kafka.add_partitions(topic, 3)
        with Sender(kafka.properties, topic) as sender:
            sender.send(b"not ours", partition=1)
            sender.send(b"ours", partition=2)
        assert next(places(reader)) == (2, 0)


def test_an_outage_times_out(broker, topic):
    ranges = fill(broker, topic, [5])
    broker.stop()
    with pytest.raises(Outage, match="Connection refused"):
        list(RangeReader(broker.properties, topic, ranges, timeout_seconds=0.2))


def test_expired_offsets_are_an_error(kafka, topic):
    ranges = fill(kafka, topic, [10])
    kafka.delete_records(topic, 0, 5)
    with pytest.raises(HeadraceError, match=r"\[0\] does not have offset 0: retention"):
        list(RangeReader(kafka.properties, topic, ranges))


def test_skipping_expired_offsets_keeps_the_order_and_does_not_excuse_one_past_the_end(broker, topic):
    ranges = fill(broker, topic, [12, 2], size=900_000)  # The embedded broker keeps 5 MiB of a partition.
    with Cluster(broker.properties) as cluster:
        low = cluster.watermarks(topic, [0])[0].low
    left = [(partition, offset) for partition, offset in in_turn(ranges) if partition or offset >= low]
    assert low > 0
    assert list(places(RangeReader(broker.properties, topic, ranges, skip_expired=True))) == left
    assert list(RangeReader(broker.properties, topic, {0: (0, 1)}, skip_expired=True)) == []
    with pytest.raises(HeadraceError, match="does not have offset 9"):
        list(RangeReader(broker.properties, topic, {1: (9, None)}, skip_expired=True))
