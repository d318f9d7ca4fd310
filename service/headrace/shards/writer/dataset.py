"""The Sink that writes a topic as shards and a commit log."""

import time
from typing import Any

from headrace.config import Compression, FileFormat, JoinConfig, OutputConfig, TopicConfig
from headrace.errors import ConfigError
from headrace.features.batch import Decoded
from headrace.features.feature import ReaderSchema
from headrace.features.statistics.accumulator import Accumulator
from headrace.retry import Clock
from headrace.shards.format import ShardFormat
from headrace.shards.log.entry import Entry
from headrace.shards.log.partition import PartitionLog, logged_partitions
from headrace.shards.log.versions import FeaturesFile
from headrace.shards.stores.location import open_store
from headrace.shards.stores.store import Store
from headrace.shards.tfrecord.writer import TFRecordFormat
from headrace.shards.writer.commit import Committer
from headrace.shards.writer.pending import PendingRange, RangePosition, ShardEncoder
from headrace.shards.writer.routing import Router
from headrace.shards.writer.versions import SchemaVersions
from headrace.sink import StartOffsets
from headrace.text import byte_size

# Publishing copies an object in one request, which S3 allows up to 5 GiB. A range may pass its size a little.
MAX_OBJECT_BYTES = 4 * 2**30
# A dataset with no times never records any, so it is searched at every start.
_PARTITIONS_FOR_UNITS, _ENTRIES_FOR_UNITS = 4, 25


class DatasetWriter:
    """headrace/sink.py describes its methods."""

    def __init__(
        self,
        output: OutputConfig,
        topic: str,
        config: TopicConfig | JoinConfig,
        group: str,
        store: Store | None = None,
        clock: Clock = time,
    ) -> None:
        self.location = output.dataset_location(topic)
        self._store = store or open_store(self.location, output.options, output.spool_dir)
        if self._store.local_path("") is None and output.roll.size > MAX_OBJECT_BYTES:
            raise ConfigError(f"output.roll.size: an object store takes up to {byte_size(MAX_OBJECT_BYTES)}")
        self._config, self._group, self._roll, self._clock = config, group, output.roll, clock
        self._versions = SchemaVersions(self._store, topic, config, output)
        self._encoder = ShardEncoder(shard_format(output.format, output.compression, topic), config)
        self._committers: dict[int, Committer] = {}

    @property
    def pinned(self) -> ReaderSchema | None:
        """The newest reader schema, unless the dataset is new and this writer's settings supersede it."""
        return self._versions.pinned

    @property
    def is_new(self) -> bool:
        return self._versions.is_new

    @property
    def version(self) -> FeaturesFile:
        return self._versions.version

    @property
    def dataset_id(self) -> str:
        return self.version.dataset_id

    @property
    def features_version(self) -> int:
        return self.version.number

    def check(self, proposed: ReaderSchema | None) -> None:
        """Refuse what `pin` would refuse, and write nothing."""
        if proposed is not None:
            Router(self._config, proposed.features)
        self._versions.check(proposed)

    def pin(self, proposed: ReaderSchema | None, start_offsets: StartOffsets) -> ReaderSchema | None:
        if proposed is not None:
            Router(self._config, proposed.features)  # A split that cannot work must not be pinned.
        reader = self._versions.pin(proposed, start_offsets)
        if reader is not None:
            self._encoder.add_version(reader.features, self.features_version)
        return reader

    def schemas_for_units(self) -> list[str]:
        partitions = logged_partitions(self._store) if self._versions.lacks_time_units else []
        found = {
            each for partition in partitions[:_PARTITIONS_FOR_UNITS] for each in self._last_schemas(partition)
        }
        return sorted(found, key=lambda each: (len(each), each), reverse=True)

    def warm_up(self, decoded: Decoded) -> None:
        self._encoder.router(decoded.batch.layout).groups(decoded, range(0))
        self._encoder.write(decoded, [])
        Accumulator(decoded.batch.features).add(decoded.batch, range(0))

    def log(self, partition: int) -> Committer:
        committer = Committer(self._store, self._versions, partition, self._group)
        return self._committers.setdefault(partition, committer)

    def begin(self, fence: Entry) -> PendingRange:
        position = RangePosition(
            fence.partition, fence.seq, fence.seq + 1, fence.next_offset, fence.chunk_state
        )
        return self.begin_at(position)

    def begin_at(self, position: RangePosition) -> PendingRange:
        return PendingRange(self._store, self._encoder, self._roll, self._clock, position)

    def close(self) -> None:
        self._store.close()

    def _last_schemas(self, partition: int) -> set[str]:
        log = PartitionLog(self._store, partition)
        last = newest.seq if (newest := log.newest()) else -1
        entries = map(log.entry, range(last, -1, -1)[:_ENTRIES_FOR_UNITS])
        shards = next((entry.shards for entry in entries if entry.shards), ())
        return {each for shard in shards for each in shard.schema_ids}


def shard_format(format: FileFormat, compression: Compression, topic: str) -> ShardFormat[Any]:
    if format == "tfrecord":
        return TFRecordFormat(compression)
    from headrace.shards.parquet.writer import ParquetFormat  # pyarrow is loaded only where it is used.

    return ParquetFormat(compression, topic)
