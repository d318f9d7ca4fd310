"""Opens the config's topics, and follows those that its globs match as they come and go."""

import logging
import math
import time
from collections.abc import Callable, Collection
from functools import partial

from headrace.config import TopicConfig
from headrace.decode.formats import load_format
from headrace.errors import AccessDenied, ConfigError, HeadraceError, Outage, SchemaError
from headrace.executors import WorkerPool
from headrace.ingest.member import Member
from headrace.ingest.outages import BackgroundRetry
from headrace.ingest.topic import ServiceContext, Topic
from headrace.ingest.watch import ClusterWatch
from headrace.kafka.errors import TopicDenied

_OPENING_THREADS = 2
# Each change of subscription is a rebalance, so a topic waits this long for others that are being opened.
_GATHER_SECONDS = 2

FirstMatches = Callable[[str, list[str]], list[str]]
"""From a glob and the topics that it matches now, to those that it matched when first run. It blocks."""

logger = logging.getLogger(__name__)


class TopicSet:
    """For the loop's thread. Only `open_first` blocks.

    A matched topic is opened, then subscribed to. Once it is deleted, it is unsubscribed from, and when its
    partitions have been revoked it is forgotten. If its name comes back, it is a new topic.
    """

    def __init__(self, watch: ClusterWatch, context: ServiceContext) -> None:
        self.open: dict[str, Topic] = {}
        self._watch, self._context = watch, context
        self._config, self._stopped = context.config, context.stopped
        self._workers = WorkerPool("open", _OPENING_THREADS)
        self._matched: set[str] = set()
        self._deleted: set[str] = set()
        self._first_matches: set[str] = set()
        self._opening: dict[str, BackgroundRetry] = {}
        self._opened: dict[str, Topic] = {}
        """From the workers to the loop."""
        self._held_back: dict[str, Topic] = {}
        self._changed_at = math.inf
        self._is_closed = False

    @property
    def is_settled(self) -> bool:
        """Whether every topic that has been found is subscribed to, or has stopped."""
        return not self._opening and not self._held_back and self._changed_at == math.inf

    @property
    def has_topic_to_read(self) -> bool:
        return not all(topic.is_stopped for topic in self.open.values())

    def open_first(self, first_matches: FirstMatches) -> None:
        """Open the topics that are named, and those that match now."""
        for glob in self._config.topic_globs:
            check_schema_files(glob, self._config.topics[glob])
        for name in self._config.topic_names:
            self._open_at_start(name)
        matches = self._watch.wait_for_matches()
        for glob in self._config.topic_globs:
            own = [name for name in matches if self._config.entry_for(name) == glob]
            self._begin_glob(glob, own, first_matches)
        for name in sorted(matches):
            self._add(name)
        for name in sorted(matches):
            self._open_at_start(name)
        if "group.instance.id" in self._config.kafka:
            self._hold_back_new_topics()

    def tick(self, member: Member, *, is_finishing: bool) -> None:
        """A run that is finishing keeps the topics that it has."""
        if not is_finishing:
            for name in sorted(self._watch.matches - self._matched):
                self._add(name)
                self._opening[name] = BackgroundRetry(
                    partial(self._try_to_open, name), self._context.outages, self._workers
                )
            self._drop_deleted({name for name, _ in member.partitions} if self._deleted else ())
        self._collect_opened()
        if self._held_back and (member.has_joined or not self.has_topic_to_read):
            self.open |= self._held_back
            self._held_back.clear()
            self._note_change()
        waited_seconds = time.monotonic() - self._changed_at
        if waited_seconds >= (_GATHER_SECONDS if self._opening else 0):
            self._changed_at = math.inf
            member.subscribe([name for name in self.open if name not in self._deleted])

    def close(self) -> None:
        self._is_closed = True
        for topic in [*self.open.values(), *self._held_back.values(), *self._opened.copy().values()]:
            topic.sink.close()

    def _begin_glob(self, glob: str, matches: list[str], first_matches: FirstMatches) -> None:
        if not matches:
            logger.warning("No topic matches %s yet", glob)
        if self._config.topics[glob].start == "latest":
            self._first_matches.update(self._context.outages.retry(partial(first_matches, glob, matches)))

    def _add(self, name: str) -> None:
        logger.info("Topic %s matches %s", name, self._config.entry_for(name))
        self._matched.add(name)
        self._context.monitor.add_topic(name)
        self._watch.add(name, is_newcomer=name not in self._first_matches)

    def _open_at_start(self, name: str) -> None:
        try:
            self.open[name] = Topic(name, self._watch.topics[name], self._context)
        except HeadraceError as error:
            if _ends_start_up(error, is_matched=name in self._matched):
                raise
            self._stopped.add(name, error)

    def _hold_back_new_topics(self) -> None:
        """A static member that restarts gets its old partitions back, whatever it subscribes to.

        So it adds the topics that may be new to the group once it has joined, which forces a rebalance.
        """
        new = [name for name, topic in self.open.items() if topic.sink.is_new]
        for name in new[1:] if len(new) == len(self.open) else new:
            self._held_back[name] = self.open.pop(name)

    def _try_to_open(self, name: str) -> None:
        """On a worker. An outage may be this topic's alone, so it must not keep the worker waiting."""
        with self._context.outages.single_attempts():
            topic = Topic(name, self._watch.topics[name], self._context)
        self._opened[name] = topic
        if self._is_closed:
            topic.sink.close()

    def _collect_opened(self) -> None:
        for name, job in list(self._opening.items()):
            try:
                if not job.poll():
                    continue
            except HeadraceError as error:
                self._stopped.add(name, error)
            else:
                self.open[name] = self._opened.pop(name)
                self._note_change()
            del self._opening[name]

    def _drop_deleted(self, assigned: Collection[str]) -> None:
        for name in self._deleted.difference(assigned) if self._changed_at == math.inf else ():
            self._forget(name)
        for name in self._matched.difference(self._deleted, self._opening):
            if name in self._stopped and (self._stopped.is_deleted(name) or name not in self._watch.matches):
                logger.warning("Topic %s is gone from Kafka. Its dataset stays", name)
                self._deleted.add(name)
                self._note_change()

    def _forget(self, name: str) -> None:
        if topic := self.open.pop(name, None):
            self._context.store_workers.submit(topic.sink.close)
        self._watch.remove(name)
        self._stopped.forget(name)
        self._context.monitor.remove_topic(name)
        self._matched.remove(name)
        self._deleted.remove(name)

    def _note_change(self) -> None:
        self._changed_at = min(self._changed_at, time.monotonic())


def check_schema_files(glob: str, config: TopicConfig) -> None:
    """A mistake in them is no one topic's, and must not wait for a topic to appear."""
    try:
        for part in config.parts:
            load_format(part).configured()
    except SchemaError as error:
        raise ConfigError(f"topics.{glob}: the reader schema cannot be used: {error}") from None


def _ends_start_up(error: HeadraceError, *, is_matched: bool) -> bool:
    """A mistake in the config, or credentials that a service refuses, must not look like a start.

    But a glob's settings may suit every topic except one, and the registry has accepted the credentials.
    """
    if isinstance(error, TopicDenied):
        return False
    if is_matched:
        return isinstance(error, AccessDenied) and error.service != "registry"
    return isinstance(error, ConfigError | Outage)
