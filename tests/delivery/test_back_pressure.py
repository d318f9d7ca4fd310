"""A store that is slow, or takes no more."""

import threading

import pytest

from headrace.errors import HeadraceError
from headrace.shards.stores.local import LocalStore
from tests.ingest.replica import Replica
from tests.ingest.rig import events


@pytest.fixture
def store_answers(monkeypatch):
    """While the event is clear, commits hang."""
    answers, stage = threading.Event(), LocalStore.stage
    monkeypatch.setattr(LocalStore, "stage", lambda *given: answers.wait() and stage(*given))
    yield answers
    answers.set()


def test_a_slow_store_bounds_what_is_read_while_polling_goes_on(rig, store_answers):
    rig.broker.create_topic(rig.topic)
    rig.output["roll"] = {"records": 1000}
    rig.send(events(range(30_000)))
    with rig.running(until_end=True) as running:
        running.wait_for_metric("paused", 1)
        running.wait_for_metric(
            "poll_duration_seconds_count", running.metric("poll_duration_seconds_count") + 9
        )
        assert running.metric("read_messages_total") < 25_000  # A poll holds about 21,000.
        assert running.metric("lag_messages") > 18_000
        store_answers.set()
        assert running.result()
        assert running.metric("read_messages_total") == 30_000
    assert rig.ids() == list(range(30_000))


def test_stop_keeps_its_deadline_when_the_store_hangs(rig, store_answers):
    rig.broker.create_topic(rig.topic)
    rig.settings["shutdown_timeout"] = "1s"
    rig.send(events(range(10)))
    with rig.running() as running:
        running.wait_for_metric("uncommitted_records", 10)
        with pytest.raises(HeadraceError, match=r"without committing .*Nothing is lost"):
            running.stop()
    store_answers.set()  # The abandoned commit now races the next run.
    del rig.settings["shutdown_timeout"]
    rig.run_to_end()
    assert rig.ids() == list(range(10))


def test_a_full_disk_pauses_and_loses_nothing(rig):
    rig.broker.create_topic(rig.topic, 2)
    rig.output["roll"] = {"records": 5000}
    with Replica(rig.write_config()) as replica:
        replica.wait_for("reading from offset", 2)
        replica.limit_file_size(50_000)
        for partition in (0, 1):
            rig.send(events(range(partition * 20_000, (partition + 1) * 20_000)), partition)
        replica.wait_for_metric("dependency_errors_total", 6)
        replica.wait_for_metric("paused", 1)
        assert not rig.shards()
        assert "the store is unavailable" in replica.log
        replica.limit_file_size()
        replica.wait_for_metric("committed_records_total", 40_000)
        assert replica.terminate() == 0, replica.log
    assert "Partitions lost" not in replica.log
    assert rig.ids() == list(range(40_000))
    assert not rig.staged()
