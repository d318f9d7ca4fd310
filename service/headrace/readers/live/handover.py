"""What a live reader takes over from a dataset: the place where a snapshot ends, and the reader schema."""

from contextlib import closing, suppress
from typing import NamedTuple

from headrace.chunked.state import ChunkState
from headrace.config import Config
from headrace.errors import ConfigError
from headrace.features.feature import ReaderSchema
from headrace.kafka.cluster import Cluster, TopicMetadata, TopicOffsets
from headrace.kafka.epochs import LeaderEpochs, UnknownEpoch, report_truncation
from headrace.readers.live.ranges import Start, owns
from headrace.readers.options import Worker
from headrace.readers.position import Cursor, Position
from headrace.readers.stored.query import Snapshot
from headrace.readers.stored.topic_end import PartitionEnd, TopicEnd
from headrace.shards.dataset import Dataset
from headrace.shards.log.partition import PartitionLog, logged_partitions
from headrace.shards.log.versions import History
from headrace.shards.stores.location import open_store
from headrace.shards.stores.store import Store

# A trainer may have no route to the store, and can do without it. Each request is tried four times.
_SHORT_TIMEOUTS = {"connect_timeout": "1s", "timeout": "2s"}
_SCHEMA_CHOOSING_KEYS = ("subject", "message_type")


def as_snapshot(start: Start) -> Snapshot | None:
    """None for any other kind of `start`."""
    is_json = isinstance(start, str) and start.lstrip("\ufeff \t\r\n").startswith("{")
    return Snapshot.from_text(str(start), "start") if is_json else None


def position_after(
    snapshot: Snapshot, config: Config, cluster: Cluster, name: str, worker: Worker
) -> Position:
    """Retention is checked only by a pass, since a saved state may yet move the reader further on."""
    end, topic = snapshot.kafka or _end_from_log(snapshot, config, name), cluster.topic(name)
    if end.topic != name:
        raise ConfigError(f"start: the snapshot is of topic {end.topic!r}, not {name!r}")
    if topic.replaces(end.topic_id) or end.partitions.keys() - topic.partitions:
        raise ConfigError(
            f"start: the snapshot is of another topic named {name!r}: "
            "it was deleted and made again, or this is another cluster"
        )
    now, allow_data_loss = cluster.offsets(topic), config.topic(name).on_data_loss == "continue"
    cursors = {
        partition: _cursor_at(at, partition, cluster, now, allow_data_loss)
        for partition, at in end.partitions.items()
        if owns(worker, partition)
    }
    return Position(name, topic.id, worker, cursors)


class DatasetSchema(NamedTuple):
    reader: ReaderSchema
    later: frozenset[str]
    """Its features from after the snapshot. Under `evolve`, only the newest schema reads every writer."""


def dataset_schema(config: Config, topic: TopicMetadata, snapshot: Snapshot | None) -> DatasetSchema | None:
    """That of the config's dataset, as it was at the snapshot or else as it is now.

    None if the config alone gives the schema, or there is no such dataset. Raises if the store cannot be
    read, or if the dataset is of another topic with this name.
    """
    settings = config.topic(topic.name)
    if config.output is None or settings.has_fixed_schema:
        return None
    location, options = config.output.dataset_location(topic.name), config.output.options | _SHORT_TIMEOUTS
    with closing(open_store(location, options)) as store:
        versions = [each for each in History.read(store).versions if each.reader]
        if versions and topic.replaces(_topic_id(store)):
            raise ConfigError(
                f"{store.location} is of another topic with this name: "
                "it was deleted and made again, or this is another cluster"
            )
    if not versions:
        return None
    newest = versions[-1]
    if snapshot and snapshot.log.dataset_id == versions[0].dataset_id:
        versions = [each for each in versions if each.number <= snapshot.log.features_version] or versions
    version = newest if settings.evolve else versions[-1]
    reads_the_same = all(version.settings.get(key) == getattr(settings, key) for key in _SCHEMA_CHOOSING_KEYS)
    if not (reads_the_same and version.reader and (then := versions[-1].reader)):
        return None
    return DatasetSchema(version.reader, frozenset(version.reader.features.names) - set(then.features.names))


def _topic_id(store: Store) -> str | None:
    entries = (PartitionLog(store, partition).newest() for partition in logged_partitions(store))
    return next((entry.topic_id for entry in entries if entry), None)


def _end_from_log(snapshot: Snapshot, config: Config, topic: str) -> TopicEnd:
    if config.output is None:
        raise ConfigError(
            "start: this snapshot is from an earlier Headrace and has no offsets, so they must be read from "
            "its dataset. Give the config the `output` with which the dataset was written"
        )
    return TopicEnd.of(Dataset(config.output.dataset_location(topic), config.output.options, snapshot.log))


def _cursor_at(
    end: PartitionEnd, partition: int, cluster: Cluster, now: TopicOffsets, allow_data_loss: bool
) -> Cursor:
    """After a truncation offsets repeat, so only the leader epochs show that an offset is the same place."""
    epochs = LeaderEpochs.of(end.leader_epochs)
    with suppress(UnknownEpoch):
        if (cut := cluster.find_truncation(now, partition, epochs)) is not None:
            report_truncation(f"{now.topic.name}[{partition}]", cut, end.offset, allow_data_loss)
            return Cursor(cut, epoch=now.leader_epochs[partition])
    return Cursor(end.offset, chunks=ChunkState.from_json(end.chunks), epoch=epochs.epoch_for(end.offset))
