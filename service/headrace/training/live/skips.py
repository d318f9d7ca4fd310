"""Applies a topic's error policies where there is no dead-letter folder, and says what was left out."""

import logging
from collections import Counter

from confluent_kafka import Message

from headrace.config import TopicConfig
from headrace.errors import BadMessage, Fault, Reason
from headrace.text import printable

NULL_LABEL, UNFINISHED_GROUP = "null label", "chunk group that ends after the range"

_NAMED_MESSAGES = 10
_REPORT_GROWTH = 10

logger = logging.getLogger(__name__)


class Skips:
    """A stream may never end, so the totals are also logged each time they grow tenfold."""

    def __init__(self, topic: str, config: TopicConfig) -> None:
        self._topic, self._config = topic, config
        self.counts: Counter[str] = Counter()
        self._bad_messages = 0
        self._reported = 0

    def refusal(self, message: Message, fault: Fault) -> BadMessage | None:
        """The error to stop with, if the policy says so. Otherwise the message is counted as skipped."""
        partition, offset = message.partition() or 0, message.offset() or 0
        if fault.reason == Reason.INCOMPATIBLE_SCHEMA:
            stops, remedy = self._config.on_schema_error == "stop", "on_schema_error: dead-letter"
        else:
            stops, remedy = self._config.on_error == "stop", "on_error: skip"
        if stops:
            return BadMessage(self._topic, partition, offset, fault, f"Set `{remedy}` to read past it")
        self._bad_messages += 1
        if self._bad_messages <= _NAMED_MESSAGES:
            logger.warning(
                "%s[%d] offset %d skipped: %s", self._topic, partition, offset, printable(str(fault))
            )
        self.count(bad_kind(fault.reason), 1)
        return None

    def count(self, kind: str, number: int) -> None:
        if number:
            self.counts[kind] += number
            if self.counts.total() >= _REPORT_GROWTH * max(_NAMED_MESSAGES, self._reported):
                self.report()

    def report(self) -> None:
        if self.counts.total() > self._reported:
            self._reported = self.counts.total()
            report_skips(self._topic, self.counts)


def bad_kind(reason: Reason) -> str:
    return f"bad message ({reason})"


def report_skips(topic: str, counts: dict[str, int]) -> None:
    if counts:
        logger.warning(
            "%s: skipped so far: %s", topic, "; ".join(f"{kind}: {n:,}" for kind, n in counts.items())
        )
