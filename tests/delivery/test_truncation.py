"""Unclean leader elections on three Apache Kafka nodes. One election serves several topics, to save time."""

import json
import subprocess
from contextlib import ExitStack
from itertools import product

import pytest
import tensorflow as tf

import headrace
from headrace.errors import HeadraceError
from headrace.frameworks.tensorflow.kafka_dataset import resumable
from headrace.kafka.cluster import Cluster
from headrace.kafka.epochs import LeaderEpochs
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from tests.ingest.replica import HEADRACE
from tests.ingest.rig import Rig, events
from tests.servers.kafka_cluster import KafkaCluster
from tests.servers.process import wait_until

KEPT, LOST, NEW = list(range(30)), list(range(30, 40)), list(range(100, 125))
DIVERGES = r"truncated.* diverges at offset 30, and had reached 40\. "


@pytest.fixture(scope="module")
def cluster():
    with KafkaCluster() as nodes:
        yield nodes


@pytest.fixture
def make_rig(cluster, topic, tmp_path):
    def make(name, **settings):
        (tmp_path / name).mkdir()
        rig = Rig(cluster, f"{topic}-{name}", tmp_path / name)
        rig.kafka["session.timeout.ms"] = 30_000
        rig.topic_settings |= settings
        cluster.create_topic(rig.topic, replicas=[[1, 2]])
        send(rig, KEPT)
        return rig

    return make


def send(rig, ids, partitions=(0,)):
    producer = rig.producer({"compression.type": "lz4", "enable.idempotence": False, "acks": "all"})
    for partition, value in product(partitions, events(ids)):
        producer.produce(rig.topic, value, partition=partition)
    assert producer.flush(60) == 0


def losing_writes(*rigs):
    return rigs[0].broker.losing_writes(*(rig.topic for rig in rigs))


def command(*arguments):
    done = subprocess.run([HEADRACE, *arguments], capture_output=True, text=True)
    return done.returncode, " ".join(done.stdout.split())


def entries(rig):
    return [json.loads(path.read_text()) for path in sorted(rig.path.glob("_log/*/*.json"))]


def formats(rig):
    return [json.loads(path.read_text())["format"] for path in sorted(rig.path.glob("_features/*.json"))]


def test_a_running_service_commits_nothing_past_the_cut_and_skips_nothing(make_rig):
    rigs = {
        (policy, state): make_rig(f"{policy}-{state}", on_data_loss=policy)
        for policy in ("stop", "continue")
        for state in ("committed", "uncommitted")
    }
    with ExitStack() as services:
        running = {}
        for (policy, state), rig in rigs.items():
            rig.output["roll"] = {"records": 5} if state == "committed" else {}
            running[policy, state] = services.enter_context(rig.running())
        with losing_writes(*rigs.values()):
            for key, rig in rigs.items():
                send(rig, LOST)
                running[key].wait_for_metric("read_offset", 40)
                running[key].wait_for_metric("committed_records_total", 40 * (key[1] == "committed"))
        for rig in rigs.values():
            send(rig, NEW)
        with pytest.raises(HeadraceError, match=DIVERGES + "Committed rows stay.*on_data_loss: continue"):
            running["stop", "committed"].result()
        with pytest.raises(HeadraceError, match=DIVERGES + "No lost message was committed"):
            running["stop", "uncommitted"].result()
        for state in ("committed", "uncommitted"):
            running["continue", state].wait_for_metric("read_offset", 55)
            assert running["continue", state].metric("truncations_total") == 1

    assert rigs["stop", "committed"].ids() == KEPT + LOST
    assert rigs["stop", "uncommitted"].ids() == []
    assert rigs["continue", "committed"].ids() == KEPT + LOST + NEW
    rig = rigs["continue", "uncommitted"]
    assert (rig.ids(), rig.summary().gaps, formats(rig)) == (KEPT + NEW, ((30, 40),), [1])
    assert verify(open_store(str(rig.path))).problems == []
    rigs["stop", "uncommitted"].run_to_end()
    assert rigs["stop", "uncommitted"].ids() == KEPT + NEW


def test_a_truncation_between_runs_is_caught_however_the_log_has_regrown(make_rig):
    regrown = {"shorter": NEW[:3], "as-long": NEW[:10], "longer": NEW}
    rigs = {name: make_rig(name) for name in regrown}
    latest, untouched = make_rig("latest", start="latest"), make_rig("untouched")
    untouched.run_to_end()
    with losing_writes(*rigs.values(), latest, untouched):
        for rig in [*rigs.values(), latest]:
            send(rig, LOST)
            rig.run_to_end()

    for name, rig in rigs.items():
        send(rig, regrown[name])
        with pytest.raises(HeadraceError, match=DIVERGES):
            rig.run_to_end()
        assert (rig.ids(), formats(rig)) == (KEPT + LOST, [1])
    code, findings = command("check", rig.write_config())
    assert code == 1
    assert "truncated partition 0 at offset 30, and the dataset has reached 40" in findings

    for name, rig in rigs.items():
        rig.topic_settings["on_data_loss"] = "continue"
        rig.run_to_end()
        assert (rig.ids(), formats(rig)) == (KEPT + LOST + regrown[name], [1, 2])
        [rewind] = [entry for entry in entries(rig) if entry["rewound_from"] is not None]
        assert (rewind["rewound_from"], rewind["first_offset"], rewind["next_offset"]) == (40, 30, 30)
    rig.topic_settings["on_data_loss"] = "stop"
    send(rig, [200])
    rig.run_to_end()
    assert ids_of(headrace.shard_dataset(rig.path)) == [*KEPT, *LOST, *NEW, 200]
    code, report = command("verify", rig.path)
    assert code == 0
    assert "truncated partition 0, and reading went from offset 40 to 30" in report

    latest.topic_settings["on_data_loss"] = "continue"
    for rig in (latest, untouched):
        send(rig, NEW)
        rig.run_to_end()
    assert (latest.ids(), untouched.ids(), formats(untouched)) == (NEW, KEPT + NEW, [1])


def test_partitions_that_no_longer_start_at_0_are_all_rewound(cluster, topic, tmp_path):
    rig, partitions = Rig(cluster, topic, tmp_path), range(12)
    rig.kafka["session.timeout.ms"], rig.topic_settings["on_data_loss"] = 30_000, "continue"
    cluster.create_topic(topic, replicas=[[1, 2]] * len(partitions))
    send(rig, KEPT, partitions)
    for partition in partitions:
        cluster.delete_records(topic, partition, 2)
    with losing_writes(rig):
        send(rig, LOST, partitions)
        rig.run_to_end()
    send(rig, NEW, partitions)
    rig.run_to_end()
    assert rig.ids() == (KEPT[2:] + LOST + NEW) * len(partitions)


def test_an_epoch_whose_messages_are_all_gone_is_no_truncation(cluster, make_rig):
    """So looks a replica that was copied from a compacted log. An aborted transaction makes the same hole."""
    hollow, replaced = make_rig("hollow"), make_rig("replaced")
    producer = hollow.producer({"transactional.id": hollow.topic})
    producer.init_transactions(60)
    producer.begin_transaction()
    for value in events(LOST):
        producer.produce(hollow.topic, value)
    assert producer.flush(60) == 0
    producer.abort_transaction(60)
    wait_until(lambda: hollow.end_offset() == 41, "the transaction's marker")
    send(replaced, LOST)
    with losing_writes(hollow, replaced):
        pass  # Node 2 leads, and appends nothing.
    cluster.elect_preferred_leaders(hollow.topic, replaced.topic)

    def find_cut(rig):
        send(rig, NEW)
        with Cluster(cluster.properties) as client:
            offsets = client.offsets(client.topic(rig.topic))
            return client.find_truncation(offsets, 0, LeaderEpochs.of([(0, 0, 30), (1, 30, 40)]))

    assert (find_cut(hollow), find_cut(replaced)) == (None, 30)


def ids_of(dataset):
    return [each for batch in dataset for each in batch["id"].numpy().tolist()]


def take(iterator, count):
    return [int(next(iterator)["id"][0]) for _ in range(count)]


def test_live_reading_follows_on_data_loss(make_rig):
    rig = make_rig("live")

    def live(policy, **options):
        rig.topic_settings["on_data_loss"] = policy
        return headrace.kafka_dataset(rig.settings, rig.topic, batch_size=1, **options)

    with losing_writes(rig):
        send(rig, LOST)
        wait_until(lambda: rig.end_offset() == 40, "the messages to be readable")
        bounded = {policy: live(policy) for policy in ("stop", "continue")}
        following = {policy: iter(live(policy, stop=None)) for policy in ("stop", "continue")}
        assert take(following["stop"], 40) == take(following["continue"], 40) == KEPT + LOST
        source = resumable[tracked := live("stop")]
        journal = source.track([source.plan.topic_range.starts])
        journal.advance(len(ids_of(tracked)))
        position = headrace.Position.from_json(source.plan.topic_range.position(journal.cursors()).to_json())
        rig.run_to_end()
        snapshot = headrace.snapshot(rig.path)
    send(rig, NEW)

    with pytest.raises(HeadraceError, match=DIVERGES + "To go on.*on_data_loss: continue"):
        live("stop", start=snapshot)
    assert ids_of(live("continue", start=snapshot)) == NEW
    assert take(following["continue"], len(NEW)) == NEW
    assert ids_of(bounded["continue"]) == KEPT
    assert ids_of(live("continue", start=position)) == NEW
    for stopping in (following["stop"], bounded["stop"], live("stop", start=position)):
        with pytest.raises(tf.errors.OpError, match=DIVERGES + "To go on.*on_data_loss: continue"):
            next(iter(stopping))
