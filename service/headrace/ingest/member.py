"""This process as a member of the consumer group: it gives each partition its messages and its rebalances."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial

from headrace.config import Config
from headrace.errors import Outage
from headrace.ingest.outages import Outages
from headrace.ingest.partition import Partition
from headrace.ingest.topic import Topic
from headrace.ingest.writer import State
from headrace.kafka import group
from headrace.kafka.errors import InstanceIdInUse, NoSuchGroup, TopicDenied
from headrace.kafka.group import GroupConsumer
from headrace.kafka.messages import Key
from headrace.kafka.properties import group_id
from headrace.monitor.monitor import Monitor
from headrace.monitor.state import Rebalance
from headrace.retry import Clock

# Each batch has a fixed cost that about 500 small messages would equal, so polls are large.
_POLL_BYTES = 4 * 2**20
# A partition keeps its share of a poll while it waits, so polls shrink as those shares near this total.
_WAITING_BYTES = 32 * 2**20
_LEAST_POLL_BYTES = 2**16
_REJOIN_SECONDS = 1

_INSTANCE_ID_IN_USE = (
    "another member holds this group.instance.id. After a crash, that ends with the old member's session. "
    "If it lasts, two replicas have the same id: give each its own"
)

logger = logging.getLogger(__name__)


class Member:
    def __init__(
        self,
        config: Config,
        topics: Mapping[str, Topic],
        offsets: group.GroupOffsets,
        outages: Outages,
        monitor: Monitor,
        stopping: threading.Event,
        clock: Clock,
    ) -> None:
        """`topics` may change between calls. It has every topic that is subscribed to or has partitions."""
        self.partitions: dict[Key, Partition] = {}
        self._subscription = list(topics)
        self._unopened: set[Key] = set()
        """Assigned for an earlier subscription, as after a static member's restart. They stay paused."""
        self._properties, self._group = config.kafka, group_id(config)
        self._revoke_seconds = config.shutdown_timeout_seconds
        self._topics, self._offsets, self._outages, self._monitor = topics, offsets, outages, monitor
        self._stopping, self._clock = stopping, clock
        self._has_joined, self._may_rejoin = False, True
        self._fetched_topics: set[str] = set()
        self._message_bytes: int | None = None
        self._consumer = self._join()
        if topics:
            logger.info("Joining group %s", self._group)

    @property
    def has_joined(self) -> bool:
        return self._has_joined

    def subscribe(self, names: Sequence[str]) -> None:
        """It does not block. The rebalance comes in a later poll."""
        if list(names) != self._subscription:
            if not self._subscription:
                logger.info("Joining group %s", self._group)
            self._fetched_topics.intersection_update(names)
            self._subscription = list(names)
            self._consumer.subscribe(self._subscription)
            self._open_partitions()

    def poll(self, timeout_seconds: float) -> None:
        try:
            with self._monitor.polling():
                events = self._consumer.poll(self._poll_size(), timeout_seconds)
            if runs := [event.messages for event in events if isinstance(event, group.Fetched)]:
                self._message_bytes = sum(run.memory_bytes for run in runs) // sum(map(len, runs))
            for event in events:
                self._handle(event)
            if self._consumer.should_rejoin:
                logger.warning("A heartbeat timed out, so the assignment may be out of date; joining again")
                self.on_revoke([*self.partitions, *self._unopened])
                self._rejoin()
        except NoSuchGroup:
            if not self._may_rejoin:  # Joining makes the group, so something else is wrong with its name.
                raise
            logger.warning("Group %s was deleted", self._group)
            self._may_rejoin = False
            self._rejoin()
        except InstanceIdInUse:
            self._outages.group_refused(Outage("broker", _INSTANCE_ID_IN_USE))
            if not self._stopping.wait(_REJOIN_SECONDS):
                self._rejoin()

    def sync_fetch_positions(self) -> None:
        """Pause the partitions that cannot take messages, and send the others to their own offsets."""
        reading = {key: each for key, each in self.partitions.items() if each.state is State.READING}
        self._consumer.pause(self.partitions.keys() - reading.keys())
        if positions := {key: each.fetch_position for key, each in reading.items() if not each.is_positioned}:
            for key in self._consumer.seek(positions):
                self.partitions[key].on_seek()
            for key in self._consumer.reassign_stuck(positions):
                self.partitions[key].on_position_lost()
        self._offsets.send(self._consumer)

    def commit(self, partitions: Iterable[Partition], deadline: float) -> list[Partition]:
        """Commit what the partitions have written so far. Return those that the store failed or kept waiting.

        A partition that another writer has fenced is not among them: its messages are that writer's now.
        """
        holding = [each for each in partitions if each.read_offset is not None]
        for partition in holding:
            partition.commit_now()
        while (
            commits := [c for each in holding if (c := each.oldest_commit)]
        ) and time.monotonic() < deadline:
            wait(commits, deadline - time.monotonic(), FIRST_COMPLETED)
            for partition in holding:
                partition.collect_commits()
        self._offsets.send(self._consumer)
        return [each for each in holding if each.oldest_commit or each.store_has_failed]

    def release(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            partition.release()
            del self.partitions[partition.key]
            self._consumer.forget(partition.key)

    def close(self) -> None:
        """Leave the group. With the broker away, this can block for as long as a session lasts."""
        self._consumer.close()

    def on_assign(self, keys: list[Key]) -> None:
        self._unopened.update(keys)
        self._open_partitions()
        self._consumer.assign(keys)
        self._has_joined = self._may_rejoin = True
        self._outages.group_joined()
        self._rebalanced("assigned", keys)

    def on_revoke(self, keys: list[Key]) -> None:
        partitions = self._take_back(keys)
        try:
            for partition in self.commit(partitions, time.monotonic() + self._revoke_seconds):
                logger.warning(
                    "%s: could not commit; its next owner will read those messages again", partition
                )
        finally:
            self.release(partitions)
        self._rebalanced("revoked", keys if partitions else [])

    def on_lost(self, keys: list[Key]) -> None:
        partitions = self._take_back(keys)
        self.release(partitions)  # Another member may be writing these offsets already.
        self._rebalanced("lost", keys if partitions else [])

    def _open_partitions(self) -> None:
        for name, index in sorted(self._unopened):
            if topic := self._topics.get(name):
                self._unopened.remove((name, index))
                partition = Partition(topic, index, topic.sink, self._offsets, self._outages, self._clock)
                self.partitions[name, index] = partition

    def _join(self) -> GroupConsumer:
        return GroupConsumer(self._properties, self._group, self._subscription, self, self._end_offset)

    def _rejoin(self) -> None:
        self.on_lost([*self.partitions, *self._unopened])
        self.close()
        self._consumer = self._join()

    def _end_offset(self, key: Key) -> int:
        topic = self._topics.get(key[0])
        marks = topic.watch.watermarks.get(key[1]) if topic else None
        return marks.high if marks else 0

    def _poll_size(self) -> int:
        if self._message_bytes is None:
            return 1
        held_bytes = sum(each.held_bytes for each in self.partitions.values())
        room_bytes = max(_WAITING_BYTES - held_bytes, _LEAST_POLL_BYTES)
        return 1 + min(room_bytes, _POLL_BYTES) // self._message_bytes

    def _handle(self, event: group.Event) -> None:
        match event:
            case group.Fetched(key, messages) if partition := self._positioned(key):
                self._fetched_topics.add(key[0])
                partition.on_messages(messages)
            case group.EndReached(key, offset) if partition := self._positioned(key):
                self._fetched_topics.add(key[0])
                self._consumer.note_idle(key)
                partition.on_end(offset, partial(self._consumer.epoch_before, key, offset))
            case group.OffsetMissing(key) if partition := self._positioned(key):
                partition.restart()
            case group.Truncated(key) if key in self.partitions:
                self.partitions[key].abandon()
            case group.Unreadable(topic, error) if topic in self._topics:
                self._topics[topic].stop(error)
            case group.ReadDenied(topic) if topic in self._topics:
                self._on_denied(self._topics[topic])
            case group.Failed(Outage() as outage):
                self._outages.failed(outage)
            case group.Failed(error):
                if not self._has_joined:
                    raise error
                logger.warning("%s", error)

    def _on_denied(self, topic: Topic) -> None:
        """A permission that was never there is a mistake. One that was taken away may come back."""
        if topic.name not in self._fetched_topics:
            topic.stop(TopicDenied(topic.name))
        elif not topic.is_stopped:
            self._outages.failed(TopicDenied(topic.name))

    def _positioned(self, key: Key) -> Partition | None:
        partition = self.partitions.get(key)
        return partition if partition and partition.is_positioned else None

    def _take_back(self, keys: list[Key]) -> list[Partition]:
        """Forget those that were never opened, and return the partitions of the rest."""
        for key in self._unopened.intersection(keys):
            self._unopened.remove(key)
            self._consumer.forget(key)
        return [self.partitions[key] for key in keys if key in self.partitions]

    def _rebalanced(self, kind: Rebalance, keys: list[Key]) -> None:
        # A rebalance makes librdkafka drop and refetch messages of the partitions that stay, too.
        for partition in self.partitions.values():
            partition.on_position_lost()
        if keys:
            self._monitor.rebalanced(kind)
            names = ", ".join(f"{topic}[{index}]" for topic, index in keys)
            logger.log(logging.WARNING if kind == "lost" else logging.INFO, "Partitions %s: %s", kind, names)
