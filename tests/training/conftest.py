"""Fixtures import TensorFlow on use, so that collecting other tests stays quick."""

from copy import copy
from functools import cache
from types import SimpleNamespace

import pytest


@pytest.fixture
def trips(broker, topic, tmp_path, file_format):
    from tests.training.trips import Trips

    return Trips(broker, topic, tmp_path, file_format=file_format)


@pytest.fixture
def kafka_trips(kafka, topic, tmp_path):
    from tests.training.trips import Trips

    return Trips(kafka, topic, tmp_path, config={"retention.ms": "-1"})  # Trips have old timestamps.


@pytest.fixture(scope="session")
def fleets(tmp_path_factory):
    from headrace.demo.broker import EmbeddedBroker
    from tests.training.trips import Trips

    with EmbeddedBroker() as broker:
        fleet = Trips(broker, "fleet", tmp_path_factory.mktemp("fleet"))
        fleet.settings["splits"] = {"by": "car", "fractions": {"train": 0.7, "eval": 0.3}}
        fleet.send(range(600))

        @cache
        def stored_as(file_format):
            stored = copy(fleet)
            stored.file_format, stored.path = file_format, fleet.folder / file_format / fleet.topic
            stored.config = fleet.config | {"kafka": fleet.config["kafka"] | {"group.id": file_format}}
            return stored.ingest(path=str(stored.path.parent), roll={"records": 70})

        yield stored_as


@pytest.fixture
def fleet(fleets, file_format):
    """600 trips in a topic and in shards, for tests that change neither."""
    return fleets(file_format)


@pytest.fixture
def readers(monkeypatch):
    """How many Kafka readers were `opened`, and those that are `open` still."""
    from headrace.kafka.reader import RangeReader

    seen, begin, close = SimpleNamespace(opened=0, open=set()), RangeReader.__init__, RangeReader.close

    def counted_begin(reader, *arguments, **options):
        begin(reader, *arguments, **options)
        seen.opened += 1
        seen.open.add(reader)

    def counted_close(reader):
        close(reader)
        seen.open.discard(reader)

    monkeypatch.setattr(RangeReader, "__init__", counted_begin)
    monkeypatch.setattr(RangeReader, "close", counted_close)
    return seen
