"""A group's consumer whose topics change while it runs."""

from collections.abc import Callable, Mapping, Sequence

from headrace.kafka.group import GroupConsumer, RebalanceListener, _keys
from headrace.kafka.messages import Key

_NO_TOPIC = "^$"  # librdkafka refuses an empty list of topics, and takes this as a pattern.


class Subscriber(GroupConsumer):
    """It subscribes by name, since a pattern would bring partitions before their topic has been opened."""

    def __init__(
        self,
        properties: Mapping[str, str],
        group: str,
        topics: Sequence[str],
        listener: RebalanceListener,
        end_offset: Callable[[Key], int],
    ) -> None:
        super().__init__(properties, group, topics or [_NO_TOPIC], listener, end_offset)
        self._listener = listener
        if not topics:
            self.subscribe(topics)

    def subscribe(self, topics: Sequence[str]) -> None:
        """Replace the topics, which makes the group rebalance. With none, it leaves the group."""
        # Messages of a topic that is dropped can arrive until its partitions are revoked.
        self._topics = list(dict.fromkeys([*self._topics, *topics]))
        if not topics:
            self._consumer.unsubscribe()
            return
        self._consumer.subscribe(
            list(topics),
            on_assign=lambda _, partitions: self._listener.on_assign(_keys(partitions)),
            on_revoke=lambda _, partitions: self._listener.on_revoke(_keys(partitions)),
            on_lost=lambda _, partitions: self._listener.on_lost(_keys(partitions)),
        )
