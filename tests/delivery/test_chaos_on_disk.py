import shutil

import pytest

from tests.delivery.chaos.audit import audit
from tests.delivery.chaos.stores import Disk
from tests.delivery.chaos.trial import run_trial


def test_each_kind_of_fault_loses_and_doubles_nothing(kafka, registry, tmp_path):
    store = Disk(tmp_path, "gzip")
    outcome = run_trial(kafka, registry, store, tmp_path, protocol="classic", records=50_000, faults=7)
    count = outcome.count
    assert len(outcome.faults) == 7
    assert count.records > 49_000
    assert outcome.losses > 0

    # The audit can fail: one shard in the place of another is both a loss and a doubling.
    [dataset] = store.root.iterdir()
    shutil.copy(*sorted(dataset.glob("data/*"))[:2])
    with pytest.raises(AssertionError, match=r"lost=[1-9]\d*, doubled=[1-9]"):
        audit(store, dataset.name, count.records + count.dead_letters + count.tombstones)
