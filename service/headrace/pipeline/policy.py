"""What happens to a bad message: the topic's error policy, and the guard against wrong settings."""

from collections import Counter
from typing import Literal

from headrace.config import TopicConfig
from headrace.decode.framing.advice import likely_framing
from headrace.errors import BadMessage, HeadraceError, Reason
from headrace.messages import BadMessages
from headrace.text import counted, printable

Action = Literal["stop", "dead-letter", "skip"]

MAX_BAD_AT_START = 1000
"""So many bad messages before any good one mean that the settings are wrong."""

_SAMPLE_MESSAGES = 20


class ErrorPolicy:
    """Applies `on_error` and `on_schema_error`."""

    def __init__(self, topic: str, config: TopicConfig, *, for_dataset: bool = True) -> None:
        self._topic, self._config, self._for_dataset = topic, config, for_dataset

    def action(self, reason: Reason) -> Action:
        if reason == Reason.OTHER_TYPE and self._config.other_types:
            return self._config.other_types
        return self._config.on_schema_error if reason == Reason.INCOMPATIBLE_SCHEMA else self._config.on_error

    def first_stop(self, bad: BadMessages) -> tuple[int, BadMessage | None]:
        """How many of the messages may pass, and the error for the next, if it may not."""
        stopping = {reason for reason in bad.reasons if self.action(reason) == "stop"}
        for index, (partition, offset, fault) in enumerate(bad if stopping else ()):
            if fault.reason in stopping:
                return index, BadMessage(self._topic, partition, offset, fault, self._remedy(fault.reason))
        return len(bad), None

    def divide(self, bad: BadMessages) -> tuple[BadMessages, dict[Reason, int]]:
        """Those that become dead letters, and the counts of those that are skipped."""
        skipped = {reason: n for reason, n in bad.reasons.items() if self.action(reason) == "skip"}
        if skipped:
            bad = bad[[index for index, fault in enumerate(bad.faults) if fault.reason not in skipped]]
        return bad, skipped

    def _remedy(self, reason: Reason) -> str:
        remedy = "Reading stopped just before it. To "
        if reason != Reason.INCOMPATIBLE_SCHEMA:
            return remedy + "get past it, run with `on_error: dead-letter` or `on_error: skip`"
        remedy += "set such messages aside instead, run with `on_schema_error: dead-letter`"
        if self._for_dataset:
            return remedy
        return f"{remedy}. A live reader follows `evolve` only once `headrace run` has got past the message"


class StartupGuard:
    """Stops a run that finds no good message, so that a wrong `framing` does not discard a whole topic.

    A new dataset counts bad messages, and commits none of them until it has seen a good one. A live reader
    stores nothing, so it does not count those that show the framing to be right. Neither counts the
    messages that `other_types` expects.
    """

    def __init__(self, topic: str, config: TopicConfig, *, for_dataset: bool) -> None:
        self._topic, self._config, self._for_dataset = topic, config, for_dataset
        self._is_active = True
        self._counts: Counter[int] = Counter()
        self._sample = BadMessages()

    @property
    def is_active(self) -> bool:
        return self._is_active

    @property
    def blocks_any(self) -> bool:
        return self._is_active and bool(self._counts)

    def blocks(self, partition: int) -> bool:
        """Whether the partition has read bad messages that must not be committed yet."""
        return self._is_active and partition in self._counts

    def deactivate(self) -> None:
        """The settings have proved right. Safe from any thread."""
        self._is_active = False

    def forget(self, partition: int) -> None:
        """Its messages will be read again."""
        self._counts.pop(partition, None)

    def count(self, bad: BadMessages, *, are_chunks: bool = False) -> None:
        """Take messages that no good one precedes. Raises at the limit."""
        if not self._is_active or (are_chunks and not self._for_dataset):
            return
        expected = (
            {Reason.OTHER_TYPE} if self._for_dataset else {Reason.OTHER_TYPE, Reason.INCOMPATIBLE_SCHEMA}
        )
        if expected & bad.reasons.keys():
            bad = bad[[index for index, fault in enumerate(bad.faults) if fault.reason not in expected]]
        if not bad:
            return
        bad = bad[: MAX_BAD_AT_START - self._counts.total()]
        self._counts.update(bad.messages.partitions.tolist())
        self._sample = BadMessages.concat([self._sample, bad[: _SAMPLE_MESSAGES - len(self._sample)]])
        if self._counts.total() >= MAX_BAD_AT_START:
            raise self.error()

    def error(self) -> HeadraceError:
        count = self._counts.total()
        if self._for_dataset:
            finding = f"read {counted(count, 'message')} and none is good, so nothing was committed"
        else:
            finding = f"the first {count:,} messages are bad"
        partition, offset, fault = next(iter(self._sample))
        is_decoded = fault.reason == Reason.FAILED_EXPRESSION
        advice = "" if is_decoded else f". {likely_framing(self._sample.messages, self._config)}"
        example = f"Partition {partition}, offset {offset}: {printable(str(fault))}"
        return HeadraceError(f"{self._topic}: {finding}. {example}{advice}")
