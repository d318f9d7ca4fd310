"""Surveys the topics at the broker: that each is still the same log, and where its partitions end."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime

from headrace.config import Config
from headrace.errors import Conflict, HeadraceError, Outage
from headrace.executors import SerialExecutor
from headrace.ingest.outages import Outages
from headrace.kafka.cluster import Cluster, TopicOffsets, Watermarks
from headrace.kafka.epochs import LeaderEpochs, UnknownEpoch
from headrace.kafka.errors import TopicDenied
from headrace.messages import NO_EPOCH
from headrace.retry import Backoff, Clock

_WATCH_SECONDS = 2
_RETRY_SECONDS = 2
_STOP_CHECK_SECONDS = 0.1
# A survey costs about a tenth of this, so surveys that commits keep asking for take little of the CPU.
_REST_SECONDS_PER_PARTITION = 0.0005
# Listing a large cluster's topics is costly, so the next listing waits for this many times as long.
_REST_PER_LISTING = 20
_LONGEST_LISTING_REST_SECONDS = 30


class ClusterWatch:
    """One thread surveys all the topics, every few seconds and when a fresher answer is wanted.

    It also matches the config's globs against the cluster's topics.
    """

    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        outages: Outages,
        clock: Clock,
        commit_wait_seconds: float,
    ) -> None:
        """`commit_wait_seconds` is how long a commit waits for each of the broker's answers."""
        self._cluster, self._outages, self._clock = cluster, outages, clock
        self._config, self._commit_wait_seconds = config, commit_wait_seconds
        self._changed = threading.Condition()
        self._requested_since = self._asked_at = 0.0
        self._closed = threading.Event()
        self.is_answering = True
        self.topics = {name: self._watch_of(name) for name in config.topic_names}
        """It is replaced and never changed, since other threads loop over it."""
        self.matches = frozenset[str]()
        """The topics that fell under a glob at the last listing."""
        self._has_listed = not config.topic_globs
        self._list_at = math.inf if self._has_listed else -math.inf
        self._executor = SerialExecutor("watch")
        self._job = self._executor.submit(self._run)

    def check(self) -> None:
        """Raise what has ended the watch, such as refused credentials at start-up."""
        if self._job.done():
            self._job.result()

    def close(self) -> Future[None]:
        """The cluster is closed too, once the survey that is under way has ended."""
        self._closed.set()
        self.request_survey(math.inf)  # Wakes the thread.
        return self._executor.submit(self._cluster.close)

    def add(self, name: str, *, is_newcomer: bool) -> None:
        """A newcomer is a topic that appeared after the glob that matches it was first run."""
        self.topics = self.topics | {name: self._watch_of(name, is_newcomer=is_newcomer)}

    def remove(self, name: str) -> None:
        """It matches again only if a later listing has it."""
        with self._changed:
            self.topics = {key: each for key, each in self.topics.items() if key != name}
            self.matches -= {name}

    def request_survey(self, since: float) -> None:
        """Ask for a survey that begins after a moment on the monotonic clock."""
        with self._changed:
            if since > max(self._requested_since, self._asked_at):
                self._requested_since = since
                self._changed.notify_all()

    def wait(self, topic: "TopicWatch", since: float, seconds: float) -> None:
        """Until the topic has been surveyed since then, or is known to be out of reach."""
        self.request_survey(since)
        with self._changed:
            self._changed.wait_for(
                lambda: topic.asked_at >= since or topic.error or not self.is_answering, seconds
            )

    def wait_for_first_survey(self, topic: "TopicWatch") -> None:
        """Raises why the topic cannot be read, or Cancelled."""
        if topic.asked_at < 0:
            self.request_survey(self._clock.monotonic())
        self._wait_until(lambda: topic.asked_at >= 0 or topic.error)
        if topic.error:
            raise topic.error

    def wait_for_matches(self) -> frozenset[str]:
        """Raises Cancelled."""
        self._wait_until(lambda: self._has_listed)
        return self.matches

    def _wait_until(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self.check()
            self._outages.raise_if_stopping()
            with self._changed:
                self._changed.wait_for(is_done, _STOP_CHECK_SECONDS)

    def _watch_of(self, name: str, *, is_newcomer: bool = False) -> "TopicWatch":
        return TopicWatch(name, self._cluster, self, self._clock, self._commit_wait_seconds, is_newcomer)

    def _run(self) -> None:
        backoff = Backoff()
        while not self._closed.is_set():
            if self._survey():
                backoff.reset()
                partitions = sum(len(topic.watermarks) for topic in self.topics.values())
                self._closed.wait(_REST_SECONDS_PER_PARTITION * partitions)
                with self._changed:
                    self._changed.wait_for(lambda: self._requested_since > self._asked_at, _WATCH_SECONDS)
            else:
                backoff.lengthen(_RETRY_SECONDS)
                self._closed.wait(backoff.seconds_left)

    def _survey(self) -> bool:
        self._asked_at = asked_at = self._clock.monotonic()
        topics = {name: each for name, each in self.topics.items() if not each.error}
        try:
            # With no topic to survey, only a listing shows that the broker answers.
            if time.monotonic() >= self._list_at or (self._config.topic_globs and not topics):
                self._match_globs()
            found = self._cluster.survey(list(topics))
        except Outage as error:
            with self._changed:
                self.is_answering = False
                self._changed.notify_all()
            self._outages.failed(error)
            return False
        with self._changed:
            outages = [self._apply(topics[name], each, asked_at) for name, each in found.items()]
            self.is_answering = True
            self._changed.notify_all()
        if outage := next(filter(None, outages), None):
            self._outages.failed(outage)
        else:
            self._outages.answered("broker")
        return True

    def _match_globs(self) -> None:
        began, config = time.monotonic(), self._config
        unnamed = (name for name in self._cluster.topic_names() if name not in config.topics)
        matches = frozenset(filter(config.entry_for, unnamed))
        rest_seconds = max(_WATCH_SECONDS, _REST_PER_LISTING * (time.monotonic() - began))
        self._list_at = began + min(rest_seconds, _LONGEST_LISTING_REST_SECONDS)
        with self._changed:
            self.matches, self._has_listed = matches, True
            self._changed.notify_all()

    def _apply(
        self, topic: "TopicWatch", found: TopicOffsets | HeadraceError, asked_at: float
    ) -> Outage | None:
        if isinstance(found, TopicOffsets):
            topic.update(found, asked_at)
            return found.outage
        if isinstance(found, TopicDenied) and not self._outages.is_starting:
            return found
        topic.fail(found)
        return None


class TopicWatch:
    """What the surveys have found of one topic, and further questions about it."""

    def __init__(
        self,
        name: str,
        cluster: Cluster,
        watch: ClusterWatch,
        clock: Clock,
        commit_wait_seconds: float,
        is_newcomer: bool,
    ) -> None:
        self._name, self._cluster, self._watch, self._is_newcomer = name, cluster, watch, is_newcomer
        self._clock, self._commit_wait_seconds = clock, commit_wait_seconds
        self.find_truncation = cluster.find_truncation
        self.id: str | None = None
        self.error: HeadraceError | None = None
        """Why the topic cannot be read any more."""
        self.watermarks: dict[int, Watermarks] = {}
        """Each partition's latest, however old."""
        self._watermarks_asked_at: dict[int, float] = {}
        self.asked_at = self._unanswered_at = -math.inf
        self._latest: TopicOffsets | None = None
        self._replaced = False

    def update(self, found: TopicOffsets, asked_at: float) -> None:
        if found.topic.replaces(self.id):
            self._replaced = True
            self.error = HeadraceError(
                f"topic {self._name!r} was deleted and made again, so the dataset's offsets mean nothing in "
                "it. Write the new topic to a new output.path"
            )
            return
        self.id, self.watermarks = self.id or found.topic.id, self.watermarks | found.watermarks
        self._watermarks_asked_at.update(dict.fromkeys(found.watermarks, asked_at))
        self._latest, self.asked_at = found, asked_at

    def watermarks_age_seconds(self, partition: int) -> float:
        return self._clock.monotonic() - self._watermarks_asked_at.get(partition, -math.inf)

    def wait_for_first_survey(self) -> None:
        self._watch.wait_for_first_survey(self)

    def fail(self, error: HeadraceError) -> None:
        self.error = error

    def offsets(self, since: float) -> TopicOffsets | None:
        """As they were after a moment on the monotonic clock, or None until that is known."""
        if self.asked_at >= since:
            return self._latest
        self._watch.request_survey(since)
        return None

    def ask_again(self, earlier: TopicOffsets, partition: int) -> TopicOffsets:
        """Ask the broker about one partition, now. It blocks."""
        return self._cluster.offsets(replace(earlier.topic, partitions=(partition,)))

    def ask_watermarks(self) -> dict[int, Watermarks]:
        """Ask the broker about every partition, now. It blocks."""
        return self._cluster.watermarks(self._name, list(self.watermarks))

    def offset_at(self, partition: int, moment: datetime) -> int:
        """It blocks."""
        return self._cluster.offsets_at(self._name, [partition], moment)[partition]

    def start_offsets(self, start: datetime | str) -> dict[int, int]:
        """Each partition's offset at a time, or else its end. It blocks.

        A newcomer has none for `latest`, and so is read from its beginning: all its messages are new.
        """
        if self._is_newcomer and start == "latest":
            return {}
        partitions = self._cluster.topic(self._name).partitions
        if isinstance(start, datetime):
            return self._cluster.offsets_at(self._name, partitions, start)
        return {each: marks.high for each, marks in self._cluster.watermarks(self._name, partitions).items()}

    def check_before_commit(self, partition: int, epochs: LeaderEpochs, closed_at: float) -> None:
        """Refuse messages of a new topic with the same name, or those that Kafka has lost since.

        A consumer carries its offsets over to such a topic without a word, and is late to notice a
        truncation. A broker that is away must not hold up a commit, so each of two questions has a limit.
        """
        seconds = self._commit_wait_seconds
        self._watch.wait(self, closed_at, closed_at + seconds - self._clock.monotonic())
        if self._replaced and self.error:
            raise self.error
        offsets = self._latest
        if offsets is None or offsets.leader_epochs.get(partition, NO_EPOCH) in (NO_EPOCH, epochs.epoch):
            return
        if self.error or not self._watch.is_answering or self._unanswered_at > self.asked_at:
            return
        try:
            cut = self._cluster.find_truncation(offsets, partition, epochs, timeout_seconds=seconds)
        except (Outage, UnknownEpoch):
            self._unanswered_at = self._clock.monotonic()
            return
        if cut is not None:
            raise Conflict("Kafka no longer has the messages that were read")
