"""The end of a partition counts only while it is known to be the end."""

import pytest

from headrace.ingest.member import Member
from headrace.ingest.writer import RangeWriter, State
from tests.delivery.test_chunks import group, send_pieces
from tests.ingest.rig import events

TIMEOUT_SECONDS = 600


@pytest.fixture
def decodes(monkeypatch, decoder_answers):
    """While the event is clear, partitions read to their end, and then wait as they do for the registry."""
    answers, write = decoder_answers, RangeWriter.write

    def write_at_end(writer):
        return (
            write(writer) if writer._at_end or answers.is_set() or not writer.inbox_bytes else State.READING
        )

    monkeypatch.setattr(RangeWriter, "write", write_at_end)
    return answers


def begin_a_group(rig):
    rig.broker.create_topic(rig.topic)
    rig.topic_settings["chunks"] = {"timeout": f"{TIMEOUT_SECONDS}s"}
    rig.output["roll"] = {"age": "1h"}
    send_pieces(rig, group(1)[:2])
    rig.send(events([0]))


def wait_for_the_group(running):
    running.wait_for(
        lambda: running.metric("uncommitted_records") == 2 or running.metric("bad_messages_total"),
        "the group",
    )


def test_a_group_outlasts_a_pause_at_the_end(rig, decodes):
    begin_a_group(rig)
    with rig.running() as running:
        running.wait_for_metric("paused", 1)
        send_pieces(rig, group(1)[2:])
        rig.clock.advance(TIMEOUT_SECONDS)
        decodes.set()
        wait_for_the_group(running)
    assert (rig.ids(), rig.dead_letters()) == ([0, 1], [])


def test_a_group_outlasts_a_broker_that_is_out_of_reach(rig, monkeypatch):
    begin_a_group(rig)
    with rig.running() as running:
        running.wait_for_metric("uncommitted_records", 1)
        empty_polls = []
        with monkeypatch.context() as outage:
            outage.setattr(Member, "poll", lambda _, seconds: empty_polls.append(running.ended.wait(seconds)))
            running.wait_for(lambda: empty_polls, "polls that bring nothing")
            send_pieces(rig, group(1)[2:])
            rig.clock.advance(TIMEOUT_SECONDS)
            before = len(empty_polls)
            running.wait_for(lambda: len(empty_polls) > before + 5, "ticks past the time-out")
        wait_for_the_group(running)
    assert (rig.ids(), rig.dead_letters()) == ([0, 1], [])


def test_a_bounded_run_passes_a_trailing_marker_after_a_pause(rig, decodes):
    rig.broker.create_topic(rig.topic)
    producer = rig.producer({"transactional.id": rig.topic})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(rig.topic, events([0])[0])
    producer.commit_transaction(60)
    with rig.running(until_end=True) as running:
        running.wait_for_metric("paused", 1)
        decodes.set()
        assert running.result()
    assert (rig.ids(), rig.summary().next_offset) == ([0], rig.end_offset())
