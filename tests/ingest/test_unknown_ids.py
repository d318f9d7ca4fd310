"""Ids that the registry does not know: good ones that it is late with, and those of unframed messages."""

from itertools import pairwise

import pytest

from headrace.decode import batch
from headrace.decode.registry import Registry
from headrace.ingest import topic
from headrace.ingest.member import Member
from tests.ingest.rig import SCHEMA, events
from tests.servers.process import wait_until
from tests.servers.registry_models import NO_SCHEMA

STRANGERS = 200


@pytest.mark.parametrize("subject", [None, "other"], ids=["with-reader", "without-reader"])
def test_polling_goes_on_between_look_ups(rig, registry, monkeypatch, subject):
    rig.use_registry(registry)
    schema_id = rig.register(registry, SCHEMA, subject)
    strangers = [b"\0" + (1000 + each).to_bytes(4) for each in range(STRANGERS)]
    rig.send(strangers + events(range(500), schema_id=schema_id))
    requests, unframed, poll, unframe = [], [], Member.poll, batch.unframe
    monkeypatch.setattr(Registry, "grace_seconds", 0)
    monkeypatch.setattr(topic, "_DECODE_SECONDS_PER_TICK", 1e-9)
    monkeypatch.setattr(
        Member, "poll", lambda *given: requests.append(len(registry.requests)) or poll(*given)
    )
    monkeypatch.setattr(batch, "unframe", lambda *given: unframed.append(len(given[0])) or unframe(*given))
    rig.run_to_end()
    assert max(after - before for before, after in pairwise(requests)) < 40
    assert sum(unframed) < 4 * (STRANGERS + 500)
    assert rig.ids() == list(range(500))
    assert [each["reason"] for each in rig.dead_letters()] == ["unknown-schema"] * STRANGERS


@pytest.mark.parametrize("subject", [None, "other"], ids=["with-reader", "without-reader"])
def test_a_registry_that_is_behind_loses_no_message(rig, registry, subject):
    rig.use_registry(registry)
    rig.send(events(range(50), schema_id=rig.register(registry, SCHEMA, subject)))
    registry.overrides["/ids/1"] = NO_SCHEMA
    with rig.running() as running:
        wait_until(lambda: sum("/ids/1" in each for each in registry.requests) > 2, "repeated requests")
        assert running.metric("dependency_down") == 0
        registry.overrides.clear()
        running.wait_for_metric("uncommitted_records", 50)
    assert (rig.ids(), rig.dead_letters()) == (list(range(50)), [])
