"""Finds where a partition's log ends, and checks that Kafka can go on from there."""

import logging
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.ingest.topic import Topic
from headrace.kafka.cluster import Watermarks
from headrace.shards.log.entry import Entry
from headrace.shards.writer.commit import PartitionFacts
from headrace.text import counted

logger = logging.getLogger(__name__)


class Recovered(NamedTuple):
    entry: Entry
    earliest_offset: int


def recover(topic: Topic, partition: int) -> Recovered:
    """Fences whoever wrote the partition before. It blocks, so it is for worker threads."""
    # The hint is read first: one committed after the log was read would seem to be ahead of it.
    hint = topic.around.hints.read((topic.name, partition))
    marks = topic.watch.look_at(partition)
    entry = topic.writer.log(partition).recover(PartitionFacts(topic.watch.id, marks.low, hint))
    if entry.next_offset > marks.high:
        marks = topic.watch.look_at(partition)  # The last owner may have read on in the meantime.
    check_not_past_end(f"{topic.name}[{partition}]", entry.next_offset, marks)
    _check_retention(topic, partition, entry, marks.low)
    return Recovered(entry, marks.low)


def check_not_past_end(place: str, next_offset: int, marks: Watermarks) -> None:
    if next_offset > marks.high:
        raise HeadraceError(
            f"{place} ends at offset {marks.high}, but the dataset has reached {next_offset}: the topic was "
            "made again or truncated, or this is another cluster. Write it to a new output.path"
        )


def _check_retention(topic: Topic, partition: int, entry: Entry, earliest_offset: int) -> None:
    needed = entry.needed_offset
    if needed >= earliest_offset:
        return
    loss = (
        f"{topic.name}[{partition}]: retention removed {counted(earliest_offset - needed, 'offset')} "
        f"({needed} to {earliest_offset - 1}) that the dataset still needed"
    )
    if topic.config.on_data_loss == "stop":
        raise HeadraceError(f"{loss}. To record the gap and go on, set `on_data_loss: continue`")
    logger.warning("%s; going on, as on_data_loss says", loss)
