"""A store that takes no more, as a real process meets it."""

from tests.ingest.replica import Replica
from tests.ingest.rig import events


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
