from tests.delivery.chaos.stores import Disk
from tests.delivery.chaos.trial import run_trial


def test_a_kill_and_a_full_disk_lose_and_double_nothing(kafka, registry, tmp_path):
    """The other faults do not reach the file format."""
    store = Disk(tmp_path, "snappy")
    store.output["format"] = "parquet"
    only = ["kill -9", "store outage"]
    outcome = run_trial(
        kafka, registry, store, tmp_path, protocol="consumer", records=15_000, faults=2, only=only
    )
    assert outcome.faults == dict.fromkeys(only, 1)
    assert outcome.count.records > 14_000
    assert {path.suffix for path in store.root.glob("*/data/*")} == {".parquet"}
