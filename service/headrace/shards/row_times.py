"""The time of each stored row, as the writer saw it."""

from collections.abc import Callable

import numpy as np

from headrace.errors import DamagedFile
from headrace.features.batch import Batch
from headrace.features.row_time import own_times_ms
from headrace.features.select import METADATA_PREFIX
from headrace.kernels.jit import Ints
from headrace.messages import NO_TIMESTAMP
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard, unpack_times
from headrace.shards.reader import DatasetReader


class RowTimes:
    """A shard has those of its own version: from `time`, or else Kafka's if they are among the features."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        kafka = (each.name for each in dataset.features if each.source == f"{METADATA_PREFIX}timestamp")
        self.kafka_name = next(kafka, None)
        names = {number: each.steps.get("time", self.kafka_name) for number, each in dataset.versions.items()}
        self._names: dict[int, str] = {
            number: name for number, name in names.items() if name and name in dataset.features_at(number)
        }

    @property
    def names(self) -> list[str]:
        """Those of the newest features that any shard's times come from."""
        return [name for name in dict.fromkeys(self._names.values()) if name in self._dataset.features]

    def are_stored(self, shard: Shard) -> bool:
        return shard.features_version in self._names

    def are_kafkas(self, shard: Shard) -> bool:
        return "time" not in self._dataset.versions[shard.features_version].steps

    def reader(self, shard: Shard) -> Callable[[Batch], Ints]:
        """Call it with each of the shard's batches in turn, from its first row. They hold the `names`."""
        name = self._names[shard.features_version]
        times_of = self._from_batches(shard, name)
        if name in self._dataset.features:
            return times_of
        # A later version has dropped the feature, so the caller's batches lack it.
        own_batches = DatasetReader(self._dataset, [name], shard.features_version).read(shard)
        remaining_ms = np.concatenate([times_of(batch) for batch in own_batches])

        def next_times_ms(batch: Batch) -> Ints:
            nonlocal remaining_ms
            times_ms, remaining_ms = remaining_ms[: len(batch)], remaining_ms[len(batch) :]
            return times_ms

        return next_times_ms

    def _from_batches(self, shard: Shard, name: str) -> Callable[[Batch], Ints]:
        if self.are_kafkas(shard):
            return lambda batch: batch.cells(name)
        feature = self._dataset.features_at(shard.features_version)[name]
        fallbacks_ms = unpack_times(
            self._dataset.in_full(shard).fallback_times if shard.fallback_rows else b""
        )

        def times_ms(batch: Batch) -> Ints:
            nonlocal fallbacks_ms
            own_ms = own_times_ms(batch, feature)
            lacking = np.flatnonzero(own_ms == NO_TIMESTAMP)
            if len(lacking) > len(fallbacks_ms):
                raise DamagedFile(f"{self._dataset.location}/{shard.path} lacks more times than the log says")
            own_ms[lacking], fallbacks_ms = np.split(fallbacks_ms, [len(lacking)])
            return own_ms

        return times_ms
