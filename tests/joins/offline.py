"""A shop with no broker and no service, so that a test decides when each commit and each step happens."""

from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from headrace.config import load_config
from headrace.decode.topic import TopicDecoder
from headrace.joins.join import Join
from headrace.kafka.cluster import TopicMetadata, TopicOffsets, Watermarks
from headrace.messages import NO_EPOCH
from headrace.monitor.monitor import Monitor
from headrace.shards.writer.dataset import DatasetWriter
from headrace.sink import PartitionFacts
from tests.clock import FastForwardClock
from tests.decode.support import messages
from tests.joins.shop import LONG_AGO_MS, Shop


class Topics:
    """What a join asks of a Cluster, over lists of rows."""

    def __init__(self):
        self.properties, self.logs, self.id = {"bootstrap.servers": "127.0.0.1:1"}, {}, "first"

    def create_topic(self, name, partitions):
        self.logs[name] = [[] for _ in range(partitions)]

    def topic(self, name):
        return TopicMetadata(name, self.id, tuple(range(len(self.logs[name]))))

    def high_watermarks(self, topic):
        marks = {index: Watermarks(0, len(log)) for index, log in enumerate(self.logs[topic.name])}
        return TopicOffsets(topic, marks, dict.fromkeys(marks, NO_EPOCH))


class OfflineShop(Shop):
    def __init__(self, folder, connection, partitions=(1, 2, 1)):
        super().__init__(Topics(), "", folder, partitions)
        self._connection, self._writers, self._low_offsets = connection, {}, defaultdict(int)
        self.clock = SimpleNamespace(time=FastForwardClock().time, monotonic=lambda: 0.0)

    def set_time(self, at):
        """From LONG_AGO_MS. The half keeps a float from rounding down."""
        self.clock.time = lambda: (LONG_AGO_MS + at + 0.5) / 1000

    def send_rows(self, role, rows, partition=0):
        self.broker.logs[role][partition] += rows

    def lose_rows(self, role, rows, partition=0):
        """As retention does, before they are committed."""
        self.send_rows(role, rows, partition)
        self._low_offsets[role, partition] = len(self.broker.logs[role][partition])

    def store(self, role, rows, partition=0):
        self.send_rows(role, rows, partition)
        self.commit(role, partition)

    def commit(self, role, partition=0):
        (decoder, writer), low = self._writer(role), self._low_offsets[role, partition]
        log = writer.log(partition)
        pending = writer.begin(log.recover(PartitionFacts(self.broker.id, low)))
        if low > pending.next_offset:
            pending.record_gap(pending.next_offset, low)
            pending.advance(low)
            gap, pending = pending, pending.roll()
            log.commit(gap)
        if rows := self.broker.logs[role][partition][pending.next_offset :]:
            offsets = np.arange(len(rows)) + pending.next_offset
            decoded, written = decoder.decode(replace(messages(*self.values(role, rows)), offsets=offsets)), 0
            while written < len(rows):
                written = pending.write_rows(decoded, written, len(rows))
            pending.advance(pending.next_offset + len(rows))
            pending.roll()
            log.commit(pending)

    def restart(self):
        """The topics take their settings anew."""
        self._writers.clear()

    @contextmanager
    def opened(self, name="ctr"):
        for role in self.names:
            self._writer(role)
        config = load_config(self.settings)
        monitor = Monitor(config).joins[name]
        with closing(Join(name, config, self.broker, monitor, self.folder, self.clock)) as join:
            yield join

    def take_steps(self, join, most=100, is_finishing=False, partitions=None):
        indexes = range(len(self.broker.logs["impressions"])) if partitions is None else partitions
        for _ in range(most):
            join.poll(indexes, is_finishing)
            if not sum(join.advance(each, self._connection, lambda: None) for each in indexes):
                return join.try_to_finish(self.names)
        return None

    def run_join(self, name="ctr", **options):
        """Return whether it has finished."""
        with self.opened(name) as join:
            self.take_steps(join, is_finishing=True, **options)
            return join.has_finished

    def _writer(self, role):
        if role not in self._writers:
            config = load_config(self.settings)
            decoder = TopicDecoder(role, config.topic(role), None)
            writer = DatasetWriter(config.required_output(), role, config.topic(role), "group")
            decoder.adopt(writer.pin(decoder.propose(writer.pinned), dict))
            self._writers[role] = decoder, writer
        return self._writers[role]
