"""What the open ranges of one topic share, so that a partition costs next to no memory."""

import math
import weakref

from headrace.config import OutputConfig, TopicConfig
from headrace.config.values import MIB
from headrace.features.batch import Batch
from headrace.features.example import ExampleEncoder, Records
from headrace.features.feature import FeatureSet
from headrace.features.layout import Layout
from headrace.features.statistics.accumulator import MAX_ELEMENTS
from headrace.kernels.jit import Ints
from headrace.shards.stores.store import Store
from headrace.shards.writer.deflate import Compressors
from headrace.shards.writer.files import OpenShard
from headrace.shards.writer.routing import Router

OPEN_SHARDS_BYTES = 64 * MIB
"""The memory that a topic's open shards may take before its ranges are held to a few periods each."""

# What an open shard holds, nearly all of it running statistics.
_SHARD_BYTES, _FEATURE_BYTES, _ELEMENT_BYTES = 4096, 256, 32


class Tools:
    """For the polling thread alone."""

    def __init__(self, store: Store, output: OutputConfig, config: TopicConfig) -> None:
        self.store, self.output, self.config = store, output, config
        self.compressors = Compressors()
        self.open_shards: weakref.WeakSet[OpenShard] = weakref.WeakSet()
        self.record_bytes: float | None = None
        """The mean size of the records last encoded."""
        self._fitted: tuple[Layout, Router, ExampleEncoder] | None = None

    def router(self, layout: Layout) -> Router:
        return self._fit(layout)[1]

    def spare_shards(self, features: FeatureSet) -> int:
        """How many more fit in the topic's memory."""
        elements = sum(min(math.prod(each.shape), MAX_ELEMENTS) for each in features if each.shape)
        shard_bytes = _SHARD_BYTES + _FEATURE_BYTES * len(features) + _ELEMENT_BYTES * elements
        return OPEN_SHARDS_BYTES // shard_bytes - len(self.open_shards)

    def encode(self, batch: Batch, rows: Ints) -> Records:
        records = self._fit(batch.layout)[2].encode(batch, rows)
        self.record_bytes = len(records.data) / len(rows) if len(rows) else None
        return records

    def _fit(self, layout: Layout) -> tuple[Layout, Router, ExampleEncoder]:
        if self._fitted is None or self._fitted[0] is not layout:
            self._fitted = layout, Router(self.config, layout.features), ExampleEncoder(layout)
        return self._fitted
