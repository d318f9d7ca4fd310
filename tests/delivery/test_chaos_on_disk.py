import shutil

import numpy as np
import pytest

from tests.delivery.chaos.audit import audit, source_columns
from tests.delivery.chaos.stores import Disk
from tests.delivery.chaos.trial import replicated_cluster, run_trial


@pytest.mark.timeout(600)
def test_on_three_brokers_each_kind_of_fault_loses_and_doubles_nothing(registry, tmp_path):
    store = Disk(tmp_path, "gzip")
    # The run on S3 has the outage, where only one broker must start again. The run on Parquet has the join.
    without = ["Kafka outage", "lagging labels"]
    with replicated_cluster() as cluster:
        outcome = run_trial(
            cluster,
            registry,
            store,
            tmp_path,
            protocol="classic",
            records=50_000,
            faults=12,
            without=without,
            with_join=False,
        )
    count = outcome.count
    assert len(outcome.faults) == 12
    assert count.records > 49_000
    assert outcome.losses > 0

    # The audit can fail: one shard in the place of another is both a loss and a doubling,
    # and every record differs from a source whose speeds are off by the least that they can be.
    dataset = min(store.root.iterdir())
    shutil.copy(*sorted(dataset.glob("data/*"))[:2])
    source = source_columns()
    source["speed"] = np.nextafter(source["speed"], np.float32(np.inf))
    with pytest.raises(AssertionError, match=r"lost=[1-9]\d*, doubled=[1-9]\d*, wrong=[1-9]"):
        audit(store, dataset.name, count.records + count.dead_letters + count.tombstones, source)
