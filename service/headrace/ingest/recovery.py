"""Finds where a partition's log ends, and checks that Kafka can go on from there."""

import logging
from functools import partial
from typing import Any, NamedTuple

from headrace.errors import HeadraceError
from headrace.ingest.topic import Topic
from headrace.kafka.cluster import TopicOffsets, Watermarks
from headrace.kafka.epochs import LeaderEpochs, UnknownEpoch, report_truncation
from headrace.messages import NO_EPOCH
from headrace.sink import Commit, CommitLog, PartitionFacts
from headrace.text import counted

logger = logging.getLogger(__name__)


class Recovered(NamedTuple):
    fence: Commit
    epochs: LeaderEpochs
    expired: range
    """Offsets that retention removed while the dataset still needed them."""
    truncated: range
    """Offsets that had been read and not committed when Kafka lost them."""


def recover(
    topic: Topic,
    partition: int,
    log: CommitLog[Any],
    offsets: TopicOffsets,
    hint: str | None,
    read: LeaderEpochs | None,
) -> Recovered:
    """Fences whoever wrote the partition before. It blocks, so it is for worker threads.

    `read` is how far this replica had got, if it was reading the partition.
    """
    watch, name, (low, high) = topic.watch, f"{topic.name}[{partition}]", offsets.watermarks[partition]
    leader = high, offsets.leader_epochs[partition]
    fence = log.recover(PartitionFacts(watch.id, low, hint, leader, partial(watch.offset_at, partition)))
    if fence.next_offset > high:
        offsets = watch.ask_again(offsets, partition)  # The last owner may have read on meanwhile.
    marks, current = offsets.watermarks[partition], offsets.leader_epochs[partition]
    epochs, truncated = LeaderEpochs.of(fence.leader_epochs), range(0)
    try:
        cut = watch.find_truncation(offsets, partition, epochs, insist=read is not None)
        # A newer epoch in the log means that another replica has dealt with it.
        if read and read.next_offset > fence.next_offset and read.epoch >= epochs.epoch:
            truncated = _uncommitted_past(watch.find_truncation(offsets, partition, read), fence, read)
    except UnknownEpoch:
        logger.warning("%s: the broker does not know leader epoch %d", name, epochs.epoch)
        cut, epochs, current = None, LeaderEpochs(), NO_EPOCH
    _apply_truncation_policy(topic, name, fence, cut, truncated)
    if cut is not None:
        fence = log.rewind(cut, epochs.at(cut, current).spans)
    else:
        check_not_past_end(name, fence.next_offset, marks)
    expired = range(fence.needed_offset, marks.low)
    _apply_retention_policy(topic, name, expired)
    return Recovered(fence, epochs.at(max(fence.next_offset, marks.low), current), expired, truncated)


def check_not_past_end(place: str, next_offset: int, marks: Watermarks) -> None:
    if next_offset > marks.high:
        raise HeadraceError(
            f"{place} ends at offset {marks.high}, but the dataset has reached {next_offset}: the topic was "
            "made again or truncated, or this is another cluster. Write it to a new output.path"
        )


def _uncommitted_past(cut: int | None, fence: Commit, read: LeaderEpochs) -> range:
    return range(0) if cut is None else range(max(cut, fence.next_offset), read.next_offset)


def _apply_truncation_policy(
    topic: Topic, name: str, fence: Commit, cut: int | None, truncated: range
) -> None:
    if cut is None and not truncated:
        return
    note = "No lost message was committed, so a restart goes on. " if cut is None else "Committed rows stay. "
    report_truncation(
        name,
        cut=truncated.start if cut is None else cut,
        reached=max(fence.next_offset, truncated.stop),
        go_on=topic.config.on_data_loss == "continue",
        note=note,
    )
    topic.monitor.truncated()


def _apply_retention_policy(topic: Topic, name: str, expired: range) -> None:
    if not expired:
        return
    loss = (
        f"{name}: retention removed {counted(len(expired), 'offset')} "
        f"({expired[0]} to {expired[-1]}) that the dataset still needed"
    )
    if topic.config.on_data_loss == "stop":
        raise HeadraceError(f"{loss}. To record the gap and go on, set `on_data_loss: continue`")
    logger.warning("%s; going on, as on_data_loss says", loss)
