"""The faults. Each is held until it has had its effect, so a slow machine makes a run longer, not milder."""

import signal
import time
from contextlib import contextmanager
from itertools import cycle

from confluent_kafka.admin import AdminClient

from tests.delivery.chaos.feed import PARTITIONS
from tests.delivery.chaos.fleet import LOSS
from tests.delivery.chaos.labels import LABEL_PARTITIONS, WITHIN_MS
from tests.servers.slow_proxy import FETCH, LIST_OFFSETS

# The longest outlasts both a session of the classic protocol and the service's own time-out.
_DELAYS_SECONDS = (1, 2, 4)
_SLOW_ROUND_TRIPS = 2


class Faults:
    """Those that need only one broker. The group has the topic's name."""

    def __init__(self, fleet, feed, kafka, registry, store, rng):
        self._fleet, self._feed, self._rng = fleet, feed, rng
        self._kafka, self._registry, self._store = kafka, registry, store
        self._topic = self._group = feed.topic
        self._delays = cycle(_DELAYS_SECONDS)

    @property
    def kinds(self):
        return {
            "kill -9": self._kill,
            "SIGSTOP": self._freeze,
            "SIGTERM": self._terminate,
            "Kafka outage": self._fail_kafka,
            "store outage": self._fail_store,
            "registry outage": self._fail_registry,
            "deleted offsets": self._delete_offsets,
            "slow answers": self._delay_answers,
            "slow offsets": self._delay_offsets,
            "lagging labels": self._hold_labels,
        }

    def _kill(self):
        victim = self._rng.choice(self._fleet.wait_for_busy_replicas())
        victim.kill()
        assert victim.process.returncode == -signal.SIGKILL, victim.log[-4000:]
        self._fleet.replace(victim)

    def _terminate(self):
        victim = self._rng.choice(self._fleet.wait_for_busy_replicas())
        assert victim.terminate() == 0, victim.log[-4000:]
        self._fleet.replace(victim)

    def _freeze(self):
        """It wakes with ranges open, after the other replicas have taken its partitions and written on."""
        self._fleet.wait_until_balanced()
        victims = [self._rng.choice(self._fleet.replicas)]
        with self._fleet.until_each_logged(LOSS, victims):
            self._fleet.wait_for_busy_replicas(among=victims)
            with _frozen(victims):
                self._fleet.wait_for_new_messages()

    def _fail_kafka(self):
        with self._fleet.until_logged("the broker is unavailable"):
            self._stop_kafka()
        self._kafka.start()

    def _stop_kafka(self):
        self._kafka.stop(graceful=self._rng.random() < 0.5)

    def _fail_store(self):
        # A limit on file size would also strike Python's and Numba's caches in a replica that is starting.
        self._fleet.wait_until_balanced()
        with self._fleet.until_each_logged("the store is unavailable", self._fleet.replicas):
            self._store.fail(self._fleet.replicas)
        self._store.mend(self._fleet.replicas)

    def _fail_registry(self):
        self._fleet.wait_until_balanced()  # Or a replica that is starting might be the only one to notice.
        with self._fleet.until_logged("the registry is unavailable"):
            self._registry.stop()
            self._feed.change_schema()
        self._registry.start()

    def _delete_offsets(self):
        """Kafka deletes only an empty group, so all three sleep until their sessions are over."""

        def is_deleted():
            return not admin.delete_consumer_groups([self._group])[self._group].exception()

        # A new client, since one that has seen the broker restart can no longer ask about groups.
        admin = AdminClient(self._kafka.properties)
        with self._fleet.until_logged(LOSS), _frozen(self._fleet.replicas):
            self._fleet.wait_until(is_deleted, "the group to be deleted")

    def _delay_answers(self):
        self._fleet.wait_until_balanced()  # A group may never finish a rebalance under the longest delay.
        seconds = next(self._delays)
        with self._delayed(seconds, None, FETCH):
            end = time.monotonic() + _SLOW_ROUND_TRIPS * seconds
            self._fleet.wait_until(lambda: time.monotonic() > end, "the slow answers to end")

    def _delay_offsets(self):
        """Partitions change hands, and their new owners must learn where they end from slow answers."""
        self._fleet.wait_until_balanced()
        with self._delayed(_DELAYS_SECONDS[0], {LIST_OFFSETS}, LIST_OFFSETS):
            self._terminate()
            self._fleet.wait_for_new_messages()

    def _hold_labels(self):
        """One partition of them, until rows that were sent since are committed and their windows are over."""
        with self._feed.labels.open_transaction(self._rng.randrange(LABEL_PARTITIONS)):
            end = time.monotonic() + WITHIN_MS / 1000
            self._fleet.wait_until(lambda: time.monotonic() > end, "the windows to close")
            for _ in range(2):  # A join that did not wait would need a roll to take those rows.
                unsent = self._feed.unsent_offsets.items()
                self._fleet.wait_for_offsets({key: each for key, each in unsent if key[0] == self._topic})

    @contextmanager
    def _delayed(self, seconds, only, awaited_key):
        slow = self._kafka.slow
        slow.reset()
        slow.delay_only, slow.delay_seconds = only, seconds
        try:
            yield
            self._fleet.wait_until(lambda: slow.delayed[awaited_key], "a delayed answer")
        finally:
            slow.reset()


class ClusterFaults(Faults):
    """Those and the faults that need three brokers."""

    @property
    def kinds(self):
        return super().kinds | {
            "stopped leader": lambda: self._fail_leader(graceful=True),
            "killed leader": lambda: self._fail_leader(graceful=False),
            "killed coordinator": lambda: self._fail_node(lambda: self._kafka.coordinator(self._group)),
            "killed controller": lambda: self._fail_node(self._kafka.controller),
        }

    def _fail_leader(self, graceful):
        partition = self._rng.randrange(PARTITIONS)
        self._fail_node(lambda: self._kafka.leader(self._topic, partition), graceful)

    def _fail_node(self, holder, graceful=False):
        """The node stays down until another has its role, and new messages have gone through without it."""

        def other_than(node):
            return (found := holder()) in self._kafka.nodes.keys() - {node} and found

        victim = self._fleet.wait_until(lambda: other_than(None), "a node to have the role")
        self._kafka.stop(victim, graceful)
        self._fleet.wait_until(lambda: other_than(victim), f"another node to take the role of {victim}")
        self._fleet.wait_for_new_messages()
        self._kafka.start(victim)
        self._restore_leaders()

    def _fail_kafka(self):
        super()._fail_kafka()
        self._restore_leaders()

    def _stop_kafka(self):
        for node in self._kafka.nodes:
            self._kafka.stop(node, graceful=False)  # The last one could not stop cleanly without a quorum.

    def _restore_leaders(self):
        """The next fault must find three replicas in sync, and each node leading some partitions."""
        self._kafka.wait_until_in_sync(*self._feed.partition_counts, "__consumer_offsets")
        self._kafka.elect_preferred_leaders(self._topic)


@contextmanager
def _frozen(replicas):
    for replica in replicas:
        replica.process.send_signal(signal.SIGSTOP)
    yield
    for replica in replicas:
        replica.process.send_signal(signal.SIGCONT)
