"""The end of a partition counts only while it is known to be the end."""

import threading
import time

import pytest

from headrace.ingest.intake import Intake
from headrace.ingest.member import Member
from headrace.ingest.topic import Topic
from tests.delivery.test_chunks import group, send_pieces
from tests.ingest.rig import events


@pytest.fixture
def decodes(monkeypatch):
    """While the event is clear, partitions read to their end, and then wait as they do for the registry."""
    answers, decode, work = threading.Event(), Topic.decode, Intake.work
    monkeypatch.setattr(Intake, "work", lambda intake: (intake._at_end or answers.is_set()) and work(intake))
    monkeypatch.setattr(Topic, "decode", lambda *given: decode(*given) if answers.is_set() else None)
    return answers


def begin_a_group(rig, timeout):
    rig.broker.create_topic(rig.topic)
    rig.topic_settings["chunks"] = {"timeout": timeout}
    send_pieces(rig, group(1)[:2])
    rig.send(events([0]))


def wait_for_the_group(running):
    running.wait_for(
        lambda: running.metric("uncommitted_records") == 2 or running.metric("bad_messages_total"),
        "the group",
    )


def test_a_group_outlasts_a_pause_at_the_end(rig, decodes):
    begin_a_group(rig, timeout="300ms")
    with rig.running() as running:
        running.wait_for_metric("paused", 1)
        send_pieces(rig, group(1)[2:])
        time.sleep(0.3)
        decodes.set()
        wait_for_the_group(running)
    assert (rig.ids(), rig.dead_letters()) == ([0, 1], [])


def test_a_group_outlasts_a_broker_that_is_out_of_reach(rig, monkeypatch):
    begin_a_group(rig, timeout="1500ms")
    with rig.running() as running:
        running.wait_for_metric("uncommitted_records", 1)
        with monkeypatch.context() as outage:
            outage.setattr(Member, "poll", lambda _, seconds: time.sleep(seconds))
            time.sleep(0.1)
            send_pieces(rig, group(1)[2:])
            time.sleep(1.5)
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
