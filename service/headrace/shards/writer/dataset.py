"""The way in for a process that writes one topic's dataset."""

import numpy as np

from headrace.config import OutputConfig, TopicConfig
from headrace.errors import ConfigError
from headrace.features.decoded import Decoded
from headrace.features.feature import ReaderSchema
from headrace.features.statistics.accumulator import Accumulator
from headrace.shards.log.entry import Entry
from headrace.shards.log.versions import FeaturesFile
from headrace.shards.stores.location import open_store
from headrace.shards.stores.store import Store
from headrace.shards.writer.commit import Committer
from headrace.shards.writer.pending import PendingRange, Place
from headrace.shards.writer.pinning import Pinning, StartOffsets
from headrace.shards.writer.routing import Router
from headrace.shards.writer.tools import Tools
from headrace.text import byte_size

# Publishing copies an object in one request, which S3 allows up to 5 GiB. A range may pass its size a little.
_MAX_OBJECT_ROLL_BYTES = 4 * 2**30


class DatasetWriter:
    """Call `pin` first. Then, for each partition: `log().recover`, `begin`, fill, roll and `log().commit`."""

    def __init__(
        self, output: OutputConfig, topic: str, config: TopicConfig, group: str, store: Store | None = None
    ) -> None:
        self._store = store or open_store(output.dataset_location(topic), output.options, output.spool_dir)
        if self._store.local_path("") is None and output.roll.size > _MAX_OBJECT_ROLL_BYTES:
            raise ConfigError(
                f"output.roll.size: an object store takes up to {byte_size(_MAX_OBJECT_ROLL_BYTES)}"
            )
        self._config, self._group = config, group
        self._pinning = Pinning(self._store, topic, config, output.compression)
        self._tools = Tools(self._store, output, config)
        self._committers: dict[int, Committer] = {}

    @property
    def pinned(self) -> ReaderSchema | None:
        """The newest reader schema, unless the dataset is new and this writer's settings supersede it."""
        return self._pinning.pinned

    @property
    def is_new(self) -> bool:
        return self._pinning.is_new

    @property
    def version(self) -> FeaturesFile:
        return self._pinning.version

    @property
    def dataset_id(self) -> str:
        return self.version.dataset_id

    def check(self, proposed: ReaderSchema | None) -> None:
        """Refuse what `pin` would refuse, and write nothing."""
        if proposed is not None:
            Router(self._config, proposed.features)
        self._pinning.check(proposed)

    def pin(self, proposed: ReaderSchema | None, start_offsets: StartOffsets) -> ReaderSchema | None:
        """Settle on a features file, and return the schema to decode with: the proposal, or a rival's."""
        if proposed is not None:
            Router(self._config, proposed.features)  # A split that cannot work must not be pinned.
        return self._pinning.pin(proposed, start_offsets)

    def warm_up(self, decoded: Decoded) -> None:
        """Compile the kernels that writing needs. An empty batch will do."""
        self._tools.router(decoded.batch.layout).groups(decoded, range(0))
        self._tools.encode(decoded.batch, np.arange(0))
        Accumulator(decoded.batch.features).add(decoded.batch, range(0))

    def log(self, partition: int) -> Committer:
        committer = Committer(self._store, self._pinning, partition, self._group)
        return self._committers.setdefault(partition, committer)

    def begin(self, fence: Entry) -> PendingRange:
        """Open the first range after a recovery."""
        place = Place(fence.partition, fence.seq, fence.seq + 1, fence.next_offset, fence.chunk_state)
        return PendingRange(self._tools, place)

    def close(self) -> None:
        self._store.close()
