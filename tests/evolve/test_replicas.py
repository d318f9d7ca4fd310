"""Replicas that extend one dataset at once, and rows that are in flight while it is extended."""

import json

import pytest

import headrace
from headrace.config import OutputConfig, TopicConfig
from headrace.decode.registry import Registry
from headrace.decode.topic import SchemaOutgrown, TopicDecoder
from headrace.errors import Conflict
from headrace.messages import Messages
from headrace.shards.dataset import Dataset
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from headrace.shards.writer.dataset import DatasetWriter
from tests.decode.avro.generate import encode, record
from tests.decode.support import prefixed
from tests.shards.writing import FACTS, TOPIC, add, both_formats, write

pytestmark = pytest.mark.usefixtures("no_fsync")

FIRST = record(id="int")


class Replica:
    """The service's decoder and sink, with no broker, so that a test can order every step."""

    def __init__(self, folder, registry, file_format="tfrecord"):
        config, self._registry = TopicConfig(evolve=True), registry
        self.decoder = TopicDecoder(TOPIC, config, Registry(registry.properties), may_extend=True)
        self.sink = DatasetWriter(OutputConfig(path=folder, format=file_format), TOPIC, config, "group")
        self.conflicts = 0
        self.pin(self.decoder.propose(self.sink.pinned))

    def pin(self, proposed):
        try:
            self.decoder.adopt(self.sink.pin(proposed, dict))
        except Conflict:
            self.conflicts += 1
            self.pin(self.decoder.propose(self.sink.pinned))

    def decode(self, offset, schema, **row):
        schema_id = self._registry.register("others", json.dumps(schema), "AVRO")
        try:
            return self.decoder.decode(
                Messages.of([prefixed(schema_id, encode(schema, row))], offsets=offset)
            )
        except SchemaOutgrown as outgrown:
            self.pin(outgrown.proposed)
            return self.decode(offset, schema, **row)


@pytest.fixture(autouse=True)
def subject(registry):
    registry.register(f"{TOPIC}-value", json.dumps(FIRST), "AVRO")


def rows(folder):
    assert verify(LocalStore(folder / TOPIC)).problems == []
    return sorted(
        headrace.read_shards(folder / TOPIC).to_arrow().read_all().to_pylist(), key=lambda row: row["id"]
    )


def test_different_additions_end_as_their_union_and_the_first_of_two_types_wins(tmp_path, registry):
    one, two, three = (Replica(tmp_path, registry) for _ in range(3))
    write(one.sink, one.decode(0, record(id="int", a="int"), id=0, a=1))
    write(two.sink, two.decode(0, record(id="int", b="string"), id=1, b="x"), partition=1)
    write(one.sink, one.decode(1, record(id="int", a="int"), id=2, a=2))
    refused = three.decode(0, record(id="int", a="string"), id=3, a="y")
    assert "a is written as string, which cannot be read as null or int" in refused.faults[0].detail
    assert (one.conflicts, two.conflicts, three.conflicts) == (0, 1, 1)
    assert rows(tmp_path) == [
        {"id": 0, "a": 1, "b": None},
        {"id": 1, "a": None, "b": "x"},
        {"id": 2, "a": 2, "b": None},
    ]
    assert [shard.features_version for shard in Dataset(tmp_path / TOPIC).shards()] == [1, 1, 2]


@both_formats
def test_rows_keep_the_version_that_they_were_decoded_under(tmp_path, registry, file_format):
    replica = Replica(tmp_path, registry, file_format)
    logs = [replica.sink.log(partition) for partition in range(2)]
    queued, waiting = (replica.sink.begin(log.recover(FACTS)) for log in logs)
    add(queued, replica.decode(0, FIRST, id=0), 0)
    decoded_before = replica.decode(0, FIRST, id=1)
    extended = replica.decode(1, record(id="int", a="int"), id=2, a=5)
    assert (add(queued, extended, 0), queued.is_full) == (0, True)
    following = queued.roll()
    assert add(following, extended, 0) == add(waiting, decoded_before, 0) == 1
    following.roll(), waiting.roll()
    entries = [logs[0].commit(queued), logs[0].commit(following), logs[1].commit(waiting)]
    assert [(each.features_version, each.shards[0].features_version) for each in entries] == [
        (0, 0),
        (1, 1),
        (0, 0),
    ]
    assert rows(tmp_path) == [{"id": 0, "a": None}, {"id": 1, "a": None}, {"id": 2, "a": 5}]
