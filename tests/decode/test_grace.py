"""How long a 404 is disbelieved, on a clock that the tests move."""

import json
import random

import pytest

from headrace.config import TopicConfig
from headrace.decode.registry import Registry
from headrace.decode.topic import TopicDecoder
from headrace.errors import ConfigError, Outage, SchemaPending
from tests.decode.avro.generate import record
from tests.decode.support import messages, prefixed, reasons
from tests.servers.registry_models import NO_SCHEMA, NO_SUBJECT

SCHEMA = json.dumps(record(id="int"))


class Topic:
    """Decodes as the service does: a prefix at a time, and again a second after each SchemaPending."""

    def __init__(self, registry, monkeypatch):
        self.registry, self.now, self.events = registry, 0, {}
        monkeypatch.setattr("headrace.decode.finder.monotonic", lambda: self.now)
        monkeypatch.setattr("headrace.decode.finder.sleep", self.wait)
        monkeypatch.setattr("headrace.decode.finder.UNKNOWN_ID_SECONDS", 0)
        registry.register("events-value", SCHEMA)

    def start(self, **config):
        self.decoder = TopicDecoder("events", TopicConfig(**config), Registry(self.registry.properties), 16)
        self.decoder.adopt(self.decoder.propose(None))
        return self

    def wait(self, seconds):
        self.now += seconds
        self.events.pop(self.now, lambda: None)()

    def late(self, schema_id, seconds):
        """A message whose schema the registry has only after so long."""
        arrival = {rf"/ids/{schema_id}\b": (200, {"schema": SCHEMA})}
        self.events[self.now + seconds] = lambda: self.registry.overrides.update(arrival)
        return prefixed(schema_id, b"\2")

    def read(self, *values):
        """(The seconds that it took, the rows, the reasons of the bad messages)."""
        rest, began, rows, bad = messages(*values), self.now, 0, []
        while len(rest):
            try:
                decoded = self.decoder.decode(rest)
            except Outage as error:
                assert isinstance(error, SchemaPending) or self.registry.status
                self.wait(1)
            else:
                rest, rows = rest[len(decoded.messages) :], rows + len(decoded.batch)
                bad += reasons(decoded).values()
        return self.now - began, rows, bad


@pytest.fixture
def events(registry, monkeypatch):
    return Topic(registry, monkeypatch)


def junk(ids):
    return [prefixed(each, b"\2") for each in ids]


@pytest.mark.parametrize("schema_id", [2, 500, 100_001])
def test_a_new_id_is_asked_for_through_ten_seconds(events, schema_id):
    assert events.start().read(events.late(schema_id, 10)) == (10, 1, [])


def test_an_id_that_never_comes_costs_one_wait(events):
    assert events.start().read(*junk([2, 1])) == (10, 1, ["unknown-schema"])
    for _ in range(3):
        events.wait(3600)
        assert events.read(*junk([2, 1])) == (0, 1, ["unknown-schema"])


def test_the_ids_of_a_batch_share_one_wait(events):
    assert events.start().read(*junk(range(2, 100)), events.late(5000, 9)) == (10, 1, ["unknown-schema"] * 98)


def test_a_stream_of_junk_waits_once_for_each_range(events):
    events.start()
    rng = random.Random(1)
    ids = [rng.randrange(12, rng.choice([1000, 2**24, 2**32])) for _ in range(300)]
    assert sum(events.read(value)[0] for value in junk(ids)) == 20


def test_a_likely_id_gets_its_wait_after_and_amid_junk(events):
    assert events.start().read(*junk([900_000]))[0] == 10
    assert events.read(events.late(700, 10)) == (10, 1, [])
    assert events.read(*junk([701, 1200]))[0] == 10
    assert events.read(*junk([1300]), events.late(702, 10), *junk([800_000]))[:2] == (10, 1)


def test_a_range_gets_another_wait_after_ten_minutes(events):
    events.start().read(*junk([900_000]))
    assert events.read(*junk([900_001]))[0] == 0
    events.wait(600)
    assert events.read(events.late(900_002, 10)) == (10, 1, [])


def test_ids_that_no_sequence_reaches_get_no_wait(events):
    assert events.start().read(*junk([0, 2**25, 2**31])) == (0, 0, ["unknown-schema"] * 3)
    assert not any(str(2**31) in request for request in events.registry.requests)


def test_guids_get_a_wait_but_not_each_its_own(events):
    events.start()
    assert [events.read(b"\1" + bytes([n]) * 17)[0] for n in range(3)] == [10, 0, 0]


def test_the_wait_starts_again_after_an_outage(events):
    events.start()
    events.events[2] = lambda: setattr(events.registry, "status", 503)
    events.events[30] = lambda: setattr(events.registry, "status", None)
    assert events.read(events.late(2, 40)) == (40, 1, [])


def test_a_topic_that_is_mostly_misframed_from_the_start_is_not_waited_for(events):
    assert events.start().read(*[b"plain"] * 20, *junk([1030]))[:2] == (1, 0)
    assert events.read(*[b"plain"] * 20, events.late(2, 10))[:2] == (10, 1)
    assert events.read(*[b"plain"] * 20, events.late(2000, 10))[:2] == (10, 1)


@pytest.mark.parametrize("comes", [True, False])
def test_a_reference_is_waited_for_and_its_absence_is_not_remembered(events, registry, comes):
    registry.register("Id", json.dumps({"type": "fixed", "name": "Unused", "size": 1}))
    value = prefixed(
        registry.register("a", SCHEMA, references=[{"name": "Id", "subject": "Id", "version": 1}]), b"\2"
    )
    registry.overrides["/subjects/Id"] = NO_SUBJECT
    if comes:
        events.events[10] = registry.overrides.clear
    assert events.start().read(value) == ((10, 1, []) if comes else (10, 0, ["incompatible-schema"]))
    registry.overrides.clear()
    assert events.read(value) == (0, 1, [])


def test_a_configured_subject_is_waited_for(events, registry):
    registry.overrides = {"/subjects/": NO_SUBJECT, "/ids/": NO_SCHEMA}
    events.events[10] = registry.overrides.clear
    assert events.start(subject="events-value").decoder.layout.features.names == ["id"]
    with pytest.raises(ConfigError, match="the registry has no 'misspelt'"):
        events.start(subject="misspelt")
    assert events.now == 20
