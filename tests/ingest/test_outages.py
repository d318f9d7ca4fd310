"""A registry, store or broker that goes away pauses the service, and never makes a message bad."""

import pytest

from headrace.errors import AccessDenied, Outage
from headrace.kafka.errors import NoSuchTopic
from headrace.shards.stores.local import LocalStore
from tests.ingest.rig import SCHEMA, events


@pytest.mark.parametrize("status", [401, 429, 503])
def test_a_registry_outage_pauses_and_passes(rig, registry, status):
    rig.use_registry(registry)
    rig.send(events(range(10), schema_id=rig.register(registry, SCHEMA)))
    with rig.running() as running:
        running.wait_for_metric("uncommitted_records", 10)
        registry.status = status
        newer = rig.register(
            registry, SCHEMA | {"fields": [each | {"doc": "2"} for each in SCHEMA["fields"]]}
        )
        rig.send(events(range(10, 5000), schema_id=newer))
        running.wait_for_metric("paused", 1)
        running.wait_for_metric("dependency_errors_total", 3, dependency="registry")
        registry.status = None
        running.wait_for_metric("uncommitted_records", 5000)
        assert running.metric("dependency_down") == running.metric("paused") == 0
    assert rig.ids() == list(range(5000))
    assert not rig.dead_letters()


def test_wrong_registry_credentials_at_start_up_are_fatal(rig, registry):
    rig.use_registry(registry)
    registry.require_basic("user", "secret")
    with pytest.raises(AccessDenied, match="registry"):
        rig.run_to_end()


def test_a_missing_topic_is_named(rig):
    rig.settings["topics"] = {rig.topic + "s": rig.topic_settings}
    with pytest.raises(NoSuchTopic, match="did you mean"):
        rig.run_to_end()


def test_it_waits_for_a_broker_that_is_not_up_yet(rig):
    rig.send(events(range(10)))
    rig.broker.stop()
    with rig.running(until_end=True) as running:
        running.wait_for_metric("dependency_down", 1, dependency="broker")
        rig.broker.start()
        assert running.result()
    assert rig.ids() == list(range(10))


def test_a_short_shutdown_commits_without_the_broker(rig):
    rig.settings["shutdown_timeout"] = "4s"
    rig.kafka["session.timeout.ms"] = 60_000
    rig.send(events(range(10)))
    with rig.running() as running:
        running.wait_for_metric("uncommitted_records", 10)
        rig.broker.stop()
        assert running.stop() is False
    assert rig.ids() == list(range(10))


@pytest.mark.parametrize("step", ["workspace", "stage", "create", "move"])
def test_a_store_that_fails_now_and_then_loses_nothing(rig, monkeypatch, step):
    calls, real = iter(range(10**6)), getattr(LocalStore, step)

    def flaky(*given):
        result = real(*given)
        if next(calls) % 7 == 6:
            raise Outage("store", "the answer was lost")
        return result

    monkeypatch.setattr(LocalStore, step, flaky)
    rig.output["roll"] = {"records": 100}
    rig.send(events(range(1000)))
    assert rig.run_to_end().metric("dependency_errors_total", dependency="store") > 0
    assert rig.ids() == list(range(1000))
    assert not rig.staged()
