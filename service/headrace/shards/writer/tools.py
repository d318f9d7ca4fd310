"""What the open ranges of one topic share, so that a partition costs next to no memory."""

from headrace.config import OutputConfig, TopicConfig
from headrace.features.batch import Batch
from headrace.features.example import ExampleEncoder, Records
from headrace.features.layout import Layout
from headrace.kernels.jit import Ints
from headrace.shards.stores.store import Store
from headrace.shards.writer.deflate import Compressors
from headrace.shards.writer.routing import Router


class Tools:
    """For the polling thread alone."""

    def __init__(self, store: Store, output: OutputConfig, config: TopicConfig) -> None:
        self.store, self.output, self.config = store, output, config
        self.compressors = Compressors()
        self.record_bytes: float | None = None
        """The mean size of the records last encoded."""
        self._fitted: tuple[Layout, Router, ExampleEncoder] | None = None

    def router(self, layout: Layout) -> Router:
        return self._fit(layout)[1]

    def encode(self, batch: Batch, rows: Ints) -> Records:
        records = self._fit(batch.layout)[2].encode(batch, rows)
        self.record_bytes = len(records.data) / len(rows) if len(rows) else None
        return records

    def _fit(self, layout: Layout) -> tuple[Layout, Router, ExampleEncoder]:
        if self._fitted is None or self._fitted[0] is not layout:
            self._fitted = layout, Router(self.config, layout.features), ExampleEncoder(layout)
        return self._fitted
