"""A partition's states, as a running service goes through them."""

import threading

from headrace.ingest.writer import State
from headrace.shards.stores.local import LocalStore
from tests.ingest.rig import events


def wait_for_state(running, state):
    def is_in_state():
        loop = running.service._loop
        return loop and getattr(loop.member.partitions.get(key), "state", None) is state

    key = next(iter(running.service.monitor.topics)), 0
    running.wait_for(is_in_state, state.name)


def test_each_wait_has_its_own_state(rig, monkeypatch, decoder_answers):
    store_answers, stage = threading.Event(), LocalStore.stage
    monkeypatch.setattr(LocalStore, "stage", lambda *given: store_answers.wait() and stage(*given))
    rig.output["roll"] = {"records": 1}
    rig.send(events(range(20)))
    with rig.running() as running:
        wait_for_state(running, State.AWAITING_DECODER)
        decoder_answers.set()
        wait_for_state(running, State.AWAITING_COMMIT)
        store_answers.set()
        wait_for_state(running, State.READING)
    assert rig.ids() == list(range(20))


def test_a_range_is_committed_when_the_clock_passes_its_age(rig):
    rig.output["roll"] = {"age": "1h"}
    rig.send(events(range(3)))
    with rig.running() as running:
        running.wait_for_metric("uncommitted_records", 3)
        assert not rig.shards()
        rig.clock.advance(3600)
        running.wait_for_metric("committed_records_total", 3)
