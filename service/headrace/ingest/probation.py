"""Keeps a wrong `framing` or `format` from turning a whole topic into dead letters."""

from confluent_kafka import Message

from headrace.decode.advice import likely_framing
from headrace.errors import Fault, HeadraceError
from headrace.messages import Messages
from headrace.text import counted

_MOST_BAD_MESSAGES = 1000
_SAMPLE_MESSAGES = 20


class Probation:
    """A new dataset commits no bad message until it has seen a good one."""

    def __init__(self, topic: str) -> None:
        self.passed = False
        self._topic = topic
        self._counts: dict[int, int] = {}
        self._sample: list[tuple[Message, Fault]] = []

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
        if len(self._sample) < _SAMPLE_MESSAGES:
            self._sample.append((message, fault))
        if sum(self._counts.values()) >= _MOST_BAD_MESSAGES:
            raise self.verdict()

    def verdict(self) -> HeadraceError:
        first, fault = self._sample[0]
        advice = likely_framing(Messages([message for message, _ in self._sample]))
        return HeadraceError(
            f"{self._topic}: read {counted(sum(self._counts.values()), 'message')} and none is good, so "
            f"nothing was committed. Partition {first.partition()}, offset {first.offset()}: {fault}. "
            + advice
        )
