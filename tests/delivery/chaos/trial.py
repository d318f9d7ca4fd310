"""One chaos run, from an empty topic to an audited dataset."""

import random
import uuid
from collections import Counter
from typing import NamedTuple

import yaml

from headrace.shards.dataset import Dataset
from tests.delivery.chaos.audit import Count, audit
from tests.delivery.chaos.feed import PARTITIONS, Feed
from tests.delivery.chaos.fleet import Fleet

PROTOCOLS = {
    "classic": {"session.timeout.ms": 3000, "heartbeat.interval.ms": 300},
    "consumer": {"group.protocol": "consumer"},
}


class Outcome(NamedTuple):
    count: Count
    faults: Counter
    losses: int
    """How often a replica found that the group had given its partitions to another."""
    conflicts: int
    """How often the log refused a replica's commit."""


def run_trial(kafka, registry, store, folder, *, protocol, records, faults, seed=0, on_fault=lambda _: None):
    name, rng = f"chaos-{uuid.uuid4().hex[:6]}", random.Random(seed)
    kafka.create_topic(name, PARTITIONS)
    settings = {
        "kafka": kafka.properties | PROTOCOLS[protocol] | {"group.id": name},
        "schema_registry": registry.properties,
        "output": store.output | {"roll": {"records": 1000, "age": "1s"}},
        "http": {"port": 0},
        "shutdown_timeout": "60s",
        "topics": [name],
    }
    config = folder / "config.yaml"
    config.write_text(yaml.safe_dump(settings))
    feed, seen, dealt = Feed(kafka, registry, name), set(), Counter()

    with Fleet(config, name, kafka, registry, store, feed, rng) as fleet:
        with feed:
            for number, fault in enumerate(_deal(list(fleet.faults), faults, rng), 1):
                with fleet.until_logged(": committed"):
                    feed.allow(records * number // faults)
                on_fault(fault)
                fleet.faults[fault]()
                dealt[fault] += 1
                seen |= store.visible(name).items()
        fleet.wait_until(lambda: _committed(store, name) >= feed.sent, "the replicas to catch up")
        for replica in fleet.replicas:
            replica.wait_for("Joining group")
            assert replica.terminate() == 0, replica.log[-4000:]

    assert not seen - store.visible(name).items(), "a visible file changed or went away"
    return Outcome(
        audit(store, name, feed.sent), dealt, fleet.count("Partitions lost"), fleet.count("; recovering")
    )


def _deal(kinds, count, rng):
    """Every kind comes once before any comes again."""
    dealt = []
    while len(dealt) < count:
        dealt += rng.sample(kinds, len(kinds))
    return dealt[:count]


def _committed(store, topic):
    dataset = Dataset(f"{store.output['path']}/{topic}", store.output.get("options"))
    return sum(each.next_offset for each in dataset.partitions.values())
