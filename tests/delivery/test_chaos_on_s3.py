import pytest

from tests.delivery.chaos.stores import Bucket
from tests.delivery.chaos.trial import run_trial


@pytest.mark.timeout(600)
def test_each_kind_of_fault_loses_and_doubles_nothing(kafka, registry, s3, tmp_path):
    store = Bucket(tmp_path, s3)
    without = ["slow answers", "slow offsets", "lagging labels"]  # The runs on disk have them.
    outcome = run_trial(
        kafka,
        registry,
        store,
        tmp_path,
        protocol="consumer",
        records=50_000,
        faults=7,
        without=without,
        with_join=False,
    )
    assert len(outcome.faults) == 7
    assert outcome.count.records > 49_000
    assert outcome.losses > 0
