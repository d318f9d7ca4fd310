"""Keeps a wrong `framing` or `format` from turning a whole topic into dead letters."""

from confluent_kafka import Message

from headrace.decode.advice import HOPELESS_MESSAGES, BadSample
from headrace.errors import Fault, HeadraceError
from headrace.text import counted


class Probation:
    """A new dataset commits no bad message until it has seen a good one."""

    def __init__(self, topic: str) -> None:
        self.passed = False
        self._topic = topic
        self._counts: dict[int, int] = {}
        self._sample = BadSample()

    @property
    def holds_any(self) -> bool:
        return not self.passed and bool(self._counts)

    def holds(self, partition: int) -> bool:
        return not self.passed and partition in self._counts

    def forget(self, partition: int) -> None:
        """Its messages will be read again."""
        self._counts.pop(partition, None)

    def count(self, partition: int, message: Message, fault: Fault) -> None:
        if self.passed:
            return
        self._counts[partition] = self._counts.get(partition, 0) + 1
        self._sample.add(message, fault)
        if sum(self._counts.values()) >= HOPELESS_MESSAGES:
            raise self.verdict()

    def verdict(self) -> HeadraceError:
        return HeadraceError(
            f"{self._topic}: read {counted(sum(self._counts.values()), 'message')} and none is good, so "
            f"nothing was committed. {self._sample.explain()}"
        )
