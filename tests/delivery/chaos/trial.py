"""One chaos run, from an empty topic to an audited dataset."""

import random
import uuid
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

import yaml

from tests.delivery.chaos.audit import (
    Count,
    JoinCount,
    audit,
    audit_added_fields,
    audit_changed,
    audit_join,
    open_dataset,
    source_columns,
)
from tests.delivery.chaos.commands import Operator
from tests.delivery.chaos.faults import ClusterFaults, Faults
from tests.delivery.chaos.feed import Feed
from tests.delivery.chaos.fleet import LOSS, Fleet
from tests.servers.kafka_cluster import KafkaCluster

PROTOCOLS = {
    "classic": {"session.timeout.ms": 3000, "heartbeat.interval.ms": 300},
    "consumer": {"group.protocol": "consumer"},
}


class Outcome(NamedTuple):
    count: Count
    joined: JoinCount | None
    faults: Counter
    losses: int
    """How often a replica found that the group had given its partitions to another."""
    conflicts: int
    """How often the log refused a replica's commit."""
    commands: Counter


def replicated_cluster():
    """Any one node may be down: all three are controllers, and two must have a write."""
    settings = {"min.insync.replicas": 2, "replica.lag.time.max.ms": 30_000, "replica.fetch.wait.max.ms": 500}
    return KafkaCluster(voters=(1, 2, 3), settings=settings)


def run_trial(
    kafka,
    registry,
    store,
    folder,
    *,
    protocol,
    records,
    faults,
    without=(),
    only=(),
    with_join=True,
    with_changes=False,
    seed=0,
    on_fault=print,
):
    name, rng = f"chaos-{uuid.uuid4().hex[:6]}", random.Random(seed)
    feed, seen, dealt = Feed(kafka, registry, name), set(), Counter()
    for topic, partitions in feed.partition_counts.items():
        kafka.create_topic(topic, partitions)
    (topics, joins), join = feed.labels.settings(folder), feed.labels.join_name
    settings = {
        "kafka": kafka.slow.properties | PROTOCOLS[protocol] | {"group.id": name},
        "schema_registry": registry.properties,
        "output": store.output | {"roll": {"records": 1000, "age": "1s"}},
        "http": {"port": 0},
        "shutdown_timeout": "60s",
        "topics": {name: {"evolve": True, "features": {"metadata": ["timestamp"]}}, **topics},
        "joins": joins if with_join else {},
    }
    operator = Operator(settings, store, folder, name, join, seed) if with_changes else None
    config = folder / "config.yaml"
    config.write_text(yaml.safe_dump(settings))

    with Fleet(config, feed) as fleet:
        fault_class = ClusterFaults if isinstance(kafka, KafkaCluster) else Faults
        kinds = fault_class(fleet, feed, kafka, registry, store, rng).kinds
        with feed, operator or nullcontext():
            fleet.wait_for_new_messages()
            for number, fault in enumerate(
                _deal([kind for kind in only or kinds if kind not in without], faults, rng), 1
            ):
                feed.allow(records * number // faults)
                fleet.wait_for_busy_replicas()
                on_fault(fault)
                feed.change_schema()
                kinds[fault]()
                # So no commit that met this fault is still under way, which a SIGTERM would rightly report.
                fleet.wait_for_new_messages()
                dealt[fault] += 1
                if operator:
                    operator.assert_running()
                else:
                    seen |= store.visible(name).items() | store.visible(join).items()
        fleet.wait_until(lambda: _committed(store, name) >= feed.sent, "the replicas to catch up")
        assert (committed := _committed(store, name)) == feed.sent, (
            f"{feed.sent} messages were sent, Kafka holds {feed.count_stored()}, and the log has {committed}"
        )
        if operator:
            operator.replay_the_rest()
        if with_join:
            _wait_for_join(fleet, store, join, _rows_ever(store, name))
        for replica in fleet.replicas:
            replica.wait_for("Joining group")
            assert replica.terminate() == 0, replica.log[-4000:]

    source, joined = source_columns(), None
    if operator:
        count, absent = audit_changed(store, name, feed.labels, operator.erased, source)
    else:
        assert seen <= (store.visible(name) | store.visible(join)).items(), (
            "a visible file changed or went away"
        )
        count, absent = audit(store, name, feed.sent, source), ()
    audit_added_fields(store, name, feed.versions)
    if with_join:
        joined = audit_join(store, feed.labels, source, absent)
        audit_added_fields(store, join, feed.versions)
    losses, conflicts = fleet.count(LOSS), fleet.count("; recovering")
    return Outcome(count, joined, dealt, losses, conflicts, operator.counts if operator else Counter())


def _wait_for_join(fleet, store, join, rows):
    """Its backlog depends on the machine and on the run's length, so only a stall is a failure."""
    joined = 0
    while joined < rows:
        fleet.wait_until(lambda last=joined: _committed(store, join) > last, "the join to commit more")
        joined = _committed(store, join)


def _deal(kinds, count, rng):
    """Every kind comes once before any comes again."""
    dealt = []
    while len(dealt) < count:
        dealt += rng.sample(kinds, len(kinds))
    return dealt[:count]


def _committed(store, name):
    return sum(each.next_offset for each in open_dataset(store, name).partitions.values())


def _rows_ever(store, name):
    dataset = open_dataset(store, name)
    return sum(log.records + dataset.totals.removed_rows(each) for each, log in dataset.partitions.items())
