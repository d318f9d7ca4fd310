"""Three replicas, and the faults that they are put through."""

import signal
from contextlib import contextmanager

from confluent_kafka.admin import AdminClient

from tests.ingest.replica import Replica
from tests.servers.process import wait_until

REPLICAS = 3


class Fleet:
    """A fault is held until it has had its effect, so a slow machine makes the run longer but no milder."""

    def __init__(self, config, group, kafka, registry, store, feed, rng):
        self._config, self._group, self._rng = config, group, rng
        self._kafka, self._registry, self._store, self._feed = kafka, registry, store, feed
        self.replicas = [Replica(config) for _ in range(REPLICAS)]
        self.everyone = list(self.replicas)
        self.faults = {
            "kill -9": self._kill,
            "SIGSTOP": self._freeze,
            "SIGTERM": self._terminate,
            "broker restart": self._restart_broker,
            "store outage": self._fail_store,
            "registry outage": self._fail_registry,
            "deleted offsets": self._delete_offsets,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for number, replica in enumerate(self.everyone):
            replica.kill()
            self._config.with_name(f"replica-{number}.log").write_text(replica.log)

    def count(self, text):
        return sum(replica.log.count(text) for replica in self.everyone)

    def wait_until(self, condition, what):
        def check():
            for replica in self.replicas:
                replica.assert_running()
            return condition()

        return wait_until(check, what, seconds=200)

    @contextmanager
    def until_logged(self, text):
        before = self.count(text)
        yield
        self.wait_until(lambda: self.count(text) > before, repr(text))

    def _busy_replica(self):
        """One that has only just committed, and so holds partitions and is amid its work."""
        before = {replica: replica.log.count(": committed") for replica in self.replicas}

        def busy():
            return [replica for replica, count in before.items() if replica.log.count(": committed") > count]

        return self._rng.choice(self.wait_until(busy, "a commit"))

    def _replace(self, replica):
        self.everyone.append(Replica(self._config))
        self.replicas[self.replicas.index(replica)] = self.everyone[-1]

    def _kill(self):
        victim = self._busy_replica()
        victim.kill()
        self._replace(victim)

    def _terminate(self):
        victim = self._busy_replica()
        assert victim.terminate() == 0, victim.log[-4000:]
        self._replace(victim)

    def _freeze(self):
        """It wakes with ranges open, after another replica has taken its partitions and written on."""
        victim = self._busy_replica()
        victim.process.send_signal(signal.SIGSTOP)
        before = {replica: len(replica.log) for replica in self.replicas}
        place = (
            [line for line in victim.lines if ": committed" in line][-1].split(": committed")[0].split()[-1]
        )
        self.wait_until(
            lambda: any(f"{place}: committed" in each.log[start:] for each, start in before.items()),
            f"another replica to take {place}",
        )
        victim.process.send_signal(signal.SIGCONT)

    def _restart_broker(self):
        self._kafka.stop(graceful=self._rng.random() < 0.5)
        self._kafka.start()

    def _fail_store(self):
        self._wait_until_all_started()
        with self.until_logged("the store is unavailable"):
            self._store.fail(self.replicas)
        self._store.mend(self.replicas)

    def _fail_registry(self):
        with self.until_logged("the registry is unavailable"):
            self._registry.stop()
            self._feed.change_schema()
        self._registry.start()

    def _delete_offsets(self):
        """Kafka deletes only an empty group, so all three sleep until their sessions are over."""

        def is_deleted():
            return not admin.delete_consumer_groups([self._group])[self._group].exception()

        # A new client, since one that has seen the broker restart can no longer ask about groups.
        admin = AdminClient(self._kafka.properties)
        for replica in self.replicas:
            replica.process.send_signal(signal.SIGSTOP)
        self.wait_until(is_deleted, "the group to be deleted")
        for replica in self.replicas:
            replica.process.send_signal(signal.SIGCONT)

    def _wait_until_all_started(self):
        """A limit on file size would also strike Python's and Numba's caches."""
        for replica in self.replicas:
            replica.wait_for("Joining group")
