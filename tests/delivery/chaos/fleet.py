"""Three replicas, and what their logs say of their partitions and commits."""

import re
from collections import Counter, defaultdict
from contextlib import contextmanager

from tests.ingest.replica import Replica
from tests.servers.process import wait_until

REPLICAS = 3
# A replica whose heartbeat has timed out may rejoin before it hears that the group has dropped it.
LOSS = "Partitions lost|A heartbeat timed out"
_COMMIT = re.compile(r"([\w-]+)\[(\d+)\]: committed .* up to offset (\d+)")
_REBALANCE = re.compile(r"Partitions (assigned|revoked|lost): ")


class Fleet:
    """Every wait fails as soon as a replica has exited. Leaving the block puts the logs beside the config."""

    def __init__(self, config, feed):
        self._config, self._feed = config, feed
        self.replicas = [Replica(config) for _ in range(REPLICAS)]
        self._everyone = list(self.replicas)
        self._lines_read, self._commits, self._offsets = Counter(), Counter(), Counter()
        self._owned = defaultdict(set)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for number, replica in enumerate(self._everyone):
            replica.kill()
            self._config.with_name(f"replica-{number}.log").write_text(replica.log)

    def replace(self, replica):
        self._everyone.append(Replica(self._config))
        self.replicas[self.replicas.index(replica)] = self._everyone[-1]

    def count(self, pattern, among=None):
        return sum(len(re.findall(pattern, replica.log)) for replica in among or self._everyone)

    def wait_until(self, condition, what):
        def check():
            self._feed.assert_sending()
            for replica in self.replicas:
                replica.assert_running()
            self._read_logs()
            return condition()

        return wait_until(check, what, seconds=200)

    @contextmanager
    def until_logged(self, pattern):
        before = self.count(pattern)
        yield
        self.wait_until(lambda: self.count(pattern) > before, repr(pattern))

    @contextmanager
    def until_each_logged(self, pattern, replicas):
        before = {replica: self.count(pattern, [replica]) for replica in replicas}
        yield
        self.wait_until(lambda: all(self.count(pattern, [r]) > n for r, n in before.items()), repr(pattern))

    def wait_for_busy_replicas(self, among=None):
        """Those that have only just committed, and so are amid their work."""
        self._read_logs()
        before = {replica: self._commits[replica] for replica in among or self.replicas}
        return self.wait_until(
            lambda: [each for each in before if self._commits[each] > before[each]], "a commit"
        )

    def wait_for_new_messages(self):
        """Until every partition of the messages and their labels has committed one that is not sent yet."""
        self.wait_for_offsets(self._feed.unsent_offsets)

    def wait_for_offsets(self, offsets):
        self.wait_until(
            lambda: all(self._offsets[key] > offset for key, offset in offsets.items()),
            f"commits past {offsets}",
        )

    def wait_until_balanced(self):
        total = sum(self._feed.partition_counts.values())

        def is_balanced():
            shares = [self._owned[replica] for replica in self.replicas]
            return len(set().union(*shares)) == total and {*map(len, shares)} == {total // REPLICAS}

        self.wait_until(is_balanced, "each replica to have its share of the partitions")

    def _read_logs(self):
        for replica in self._everyone:
            for line in replica.lines[self._lines_read[replica] :]:
                self._lines_read[replica] += 1
                self._note(replica, line)

    def _note(self, replica, line):
        if commit := _COMMIT.search(line):
            partition, offset = (commit[1], int(commit[2])), int(commit[3])
            self._commits[replica] += 1
            self._offsets[partition] = max(self._offsets[partition], offset)
        elif rebalance := _REBALANCE.search(line):
            partitions = set(re.findall(r"[\w-]+\[\d+\]", line))
            if rebalance[1] == "assigned":
                self._owned[replica] |= partitions
            else:
                self._owned[replica] -= partitions
