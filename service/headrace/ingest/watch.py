"""Keeps an eye on a topic at the broker: that it is still the same topic, and where its partitions end."""

import time

from headrace.errors import HeadraceError, Outage
from headrace.ingest.outages import Outages
from headrace.kafka.cluster import Cluster, Watermarks
from headrace.kafka.trouble import NoSuchTopic


class TopicWatch:
    """Every call asks the broker, so none is for the loop's thread."""

    def __init__(self, name: str, cluster: Cluster, outages: Outages) -> None:
        self._name, self._cluster, self._outages = name, cluster, outages
        self._confirmed_at = time.monotonic()
        self._replaced = False
        topic = cluster.topic(name)
        self.id = topic.id
        self.watermarks = cluster.watermarks(name, topic.partitions)

    def look(self) -> dict[int, Watermarks]:
        self.watermarks = watermarks = self._cluster.watermarks(self._name, self._confirm())
        return watermarks

    def look_at(self, partition: int) -> Watermarks:
        """For a call that each partition makes, which must not ask about all the others."""
        if partition not in self._confirm():
            raise Outage("broker", f"it does not list the new partition {self._name}[{partition}] yet")
        found = self._cluster.watermarks(self._name, [partition])
        self.watermarks = self.watermarks | found
        return found[partition]

    def vouch_for(self, read_at: float) -> None:
        """Refuse messages read by then if they may belong to a new topic of the same name.

        A consumer carries its offsets over to such a topic without a word. A broker that is away cannot
        be asked, and must not hold up a commit.
        """
        if read_at < self._confirmed_at:
            return
        if self._replaced:
            raise self._replacement()
        try:
            if not self._outages.is_down("broker"):
                self._confirm()
        except NoSuchTopic:
            pass  # These are the last messages of the topic that was deleted.
        except Outage as error:
            self._outages.failed(error)

    def _confirm(self) -> tuple[int, ...]:
        asked_at = time.monotonic()
        topic = self._cluster.topic(self._name)
        if self.id and topic.id and topic.id != self.id:
            self._replaced = True
            raise self._replacement()
        self._confirmed_at = asked_at
        return topic.partitions

    def _replacement(self) -> HeadraceError:
        return HeadraceError(
            f"topic {self._name!r} was deleted and made again, so the dataset's offsets mean nothing in it. "
            "Write the new topic to a new output.path"
        )
