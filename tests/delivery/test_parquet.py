from tests.delivery.chaos.stores import Disk
from tests.delivery.chaos.trial import run_trial


def test_a_kill_a_full_disk_and_lagging_labels_leave_a_topic_and_its_join_exact(kafka, registry, tmp_path):
    """The other faults do not reach the file format."""
    store = Disk(tmp_path, "snappy")
    store.output["format"] = "parquet"
    only = ["kill -9", "store outage", "lagging labels"]
    outcome = run_trial(
        kafka, registry, store, tmp_path, protocol="consumer", records=15_000, faults=3, only=only
    )
    assert outcome.faults == dict.fromkeys(only, 1)
    assert outcome.joined.rows == outcome.count.records > 14_000
    assert outcome.joined.positives > 2000
    assert {path.suffix for path in store.root.glob("*/data/*")} == {".parquet"}
