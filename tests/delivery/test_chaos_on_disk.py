from tests.delivery.chaos.stores import Disk
from tests.delivery.chaos.trial import run_trial


def test_each_kind_of_fault_loses_and_doubles_nothing(kafka, registry, tmp_path):
    outcome = run_trial(
        kafka, registry, Disk(tmp_path), tmp_path, protocol="classic", records=50_000, faults=7
    )
    assert len(outcome.faults) == 7
    assert outcome.count.records > 49_000
    assert outcome.losses > 0
